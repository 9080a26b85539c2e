/* vocabulary.h - the tables behind the tokenizer: each token's bytes, and which pairs merge.
 * Loading checks the file's arrays against each other and undoes GPT-2's byte alphabet, so that
 * everything else works on plain bytes. Read-only once loaded. */
#ifndef SLUICE_TEXT_VOCABULARY_H
#define SLUICE_TEXT_VOCABULARY_H

#include "text/tokenizer.h"

enum { VOCABULARY_MAX_CONTROLS = 1024 };

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* from 1; the lowest merges first; 0 marks a free slot */
} merge_rule;

typedef struct {
    int32_t size;
    buffer bytes;         /* of every token, end to end */
    uint32_t *offsets;    /* [size + 1], into `bytes` */
    uint8_t *kinds;       /* [size], token_kind */
    size_t longest_bytes; /* of any token; at least 1 */

    /* Two hash tables with linear probing, each at most half full. */
    int32_t *text_slots; /* the text tokens, by their bytes */
    size_t text_mask;
    merge_rule *merge_slots; /* by (left, right) */
    size_t merge_mask;

    int32_t byte_tokens[256]; /* TOKEN_NONE where the file has none */
    int32_t controls[VOCABULARY_MAX_CONTROLS];
    int control_count;
} vocabulary;

/* `v` starts as {0}. Free it after a failure too. */
sluice_status vocabulary_load(vocabulary *v, const gguf *file, sluice_error *err);
void vocabulary_free(vocabulary *v);

static inline span vocabulary_bytes(const vocabulary *v, int32_t id) {
    return (span){buffer_span(&v->bytes).data + v->offsets[id], v->offsets[id + 1] - v->offsets[id]};
}

/* The text token with these bytes, or TOKEN_NONE. Never a control token. */
int32_t vocabulary_find(const vocabulary *v, span bytes);

/* NULL if the two do not merge. */
const merge_rule *vocabulary_merge(const vocabulary *v, int32_t left, int32_t right);

#endif

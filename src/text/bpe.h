/* bpe.h - byte-pair encoding of one word: merge the adjacent pair of lowest rank, leftmost first,
 * until none is left. A heap keeps that at O(n log n), since a "word" may be a megabyte of one letter. */
#ifndef SLUICE_TEXT_BPE_H
#define SLUICE_TEXT_BPE_H

#include "text/vocabulary.h"

/* Working memory, kept from word to word by one thread. Starts as {0}. */
typedef struct {
    struct bpe_symbol *symbols;
    uint64_t *heap;
    size_t heap_size, capacity_bytes;
} bpe_scratch;

/* Appends the tokens of `word`, which has from 1 to 2^30 bytes. */
sluice_status bpe_encode(const vocabulary *v, span word, bpe_scratch *scratch, token_list *out,
                         sluice_error *err);
void bpe_scratch_free(bpe_scratch *scratch);

#endif

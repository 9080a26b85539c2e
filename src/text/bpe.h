/* bpe.h - byte-pair encoding of one word: merge the adjacent pair of lowest rank, leftmost first,
 * until none is left. A "word" may be megabytes of one letter, so a long one is merged a window at a time,
 * which gives the same tokens in linear time and with little memory. */
#ifndef SLUICE_TEXT_BPE_H
#define SLUICE_TEXT_BPE_H

#include "text/vocabulary.h"

/* Working memory, kept from word to word by one thread. Starts as {0}. */
typedef struct {
    struct bpe_symbol *symbols;
    uint64_t *heap;
    size_t heap_size, capacity_bytes;
    span merged; /* the text whose tokens `symbols` holds; it must outlive the scratch */
} bpe_scratch;

/* Appends the tokens of `word`, which has from 1 to 2^30 bytes. It may stop early with SLUICE_E_CONTEXT
 * if they cannot fit the limit of `out`. */
sluice_status bpe_encode(const vocabulary *v, span word, bpe_scratch *scratch, token_list *out,
                         sluice_error *err);
void bpe_scratch_free(bpe_scratch *scratch);

#endif

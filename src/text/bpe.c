#include "text/bpe.h"

#include <stdlib.h>

#include "base/arith.h"

enum { NO_SYMBOL = -1 };

/* One per byte of the word, in a linked list. A merge keeps the left symbol and unlinks the right. */
typedef struct bpe_symbol {
    int32_t id; /* TOKEN_NONE once unlinked */
    int32_t previous, next;
} symbol;

static void heap_push(bpe_scratch *s, uint64_t key) {
    size_t i = s->heap_size++;
    for (; i > 0 && s->heap[(i - 1) / 2] > key; i = (i - 1) / 2) s->heap[i] = s->heap[(i - 1) / 2];
    s->heap[i] = key;
}

static uint64_t heap_pop(bpe_scratch *s) {
    const uint64_t least = s->heap[0], last = s->heap[--s->heap_size];
    size_t i = 0;
    for (size_t child = 1; child < s->heap_size; i = child, child = 2 * child + 1) {
        if (child + 1 < s->heap_size && s->heap[child + 1] < s->heap[child]) child++;
        if (s->heap[child] >= last) break;
        s->heap[i] = s->heap[child];
    }
    s->heap[i] = last;
    return least;
}

/* The rule that merges the symbol at `position` with the next, if any. */
static const merge_rule *rule_at(const vocabulary *v, const symbol *symbols, int32_t position) {
    if (position == NO_SYMBOL) return NULL;
    const symbol left = symbols[position];
    if (left.id == TOKEN_NONE || left.next == NO_SYMBOL) return NULL;
    return vocabulary_merge(v, left.id, symbols[left.next].id);
}

static void offer_pair(const vocabulary *v, bpe_scratch *s, int32_t position) {
    const merge_rule *rule = rule_at(v, s->symbols, position);
    if (rule) heap_push(s, (uint64_t)rule->rank << 32 | (uint32_t)position);
}

static void merge_all(const vocabulary *v, bpe_scratch *s) {
    while (s->heap_size) {
        const uint64_t key = heap_pop(s);
        const int32_t position = (int32_t)(key & UINT32_MAX);
        const merge_rule *rule = rule_at(v, s->symbols, position);
        if (!rule || rule->rank != key >> 32) continue; /* one of the pair has merged since it was offered */
        symbol *left = &s->symbols[position], *right = &s->symbols[left->next];
        left->id = rule->merged;
        left->next = right->next;
        right->id = TOKEN_NONE;
        if (left->next != NO_SYMBOL) s->symbols[left->next].previous = position;
        offer_pair(v, s, left->previous);
        offer_pair(v, s, position);
    }
}

static sluice_status reserve(bpe_scratch *s, size_t word_bytes, sluice_error *err) {
    if (word_bytes <= s->capacity_bytes) return SLUICE_OK;
    const size_t capacity = MAX_OF(word_bytes, 256);
    bpe_scratch_free(s);
    s->symbols = calloc(capacity, sizeof *s->symbols);
    /* The heap starts with fewer than n pairs, and each of fewer than n merges adds one at most. */
    s->heap = calloc(2 * capacity, sizeof *s->heap);
    if (!s->symbols || !s->heap)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for a word of %zu bytes", word_bytes);
    s->capacity_bytes = capacity;
    return SLUICE_OK;
}

sluice_status bpe_encode(const vocabulary *v, span word, bpe_scratch *scratch, token_list *out,
                         sluice_error *err) {
    /* GLM's "ignore_merges": a word that is a token stays whole, even if no merges lead to it. */
    const int32_t whole = vocabulary_find(v, word);
    if (whole != TOKEN_NONE) return token_list_push(out, whole, err);

    TRY(reserve(scratch, word.size, err));
    const int32_t count = (int32_t)word.size;
    for (int32_t i = 0; i < count; i++) {
        const uint8_t byte = (uint8_t)word.data[i];
        if (v->byte_tokens[byte] == TOKEN_NONE)
            return FAIL(err, SLUICE_E_UNSUPPORTED, "the model's vocabulary has no token for the byte 0x%02x",
                        byte);
        scratch->symbols[i] = (symbol){v->byte_tokens[byte], i - 1, i + 1 < count ? i + 1 : NO_SYMBOL};
    }
    for (int32_t i = 0; i < count; i++) offer_pair(v, scratch, i);
    merge_all(v, scratch);
    for (int32_t i = 0; i != NO_SYMBOL; i = scratch->symbols[i].next)
        TRY(token_list_push(out, scratch->symbols[i].id, err));
    return SLUICE_OK;
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
    *scratch = (bpe_scratch){0};
}

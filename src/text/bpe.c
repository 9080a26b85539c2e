#include "text/bpe.h"

#include <stdlib.h>

#include "base/arith.h"

enum { NO_SYMBOL = -1, WINDOW_BYTES = 4096, OVERLAP_BYTES = 16 };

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

static sluice_status merge_text(const vocabulary *v, span text, bpe_scratch *s, sluice_error *err) {
    TRY(reserve(s, text.size, err));
    s->merged = (span){0};
    const int32_t count = (int32_t)text.size;
    for (int32_t i = 0; i < count; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        if (v->byte_tokens[byte] == TOKEN_NONE)
            return FAIL(err, SLUICE_E_UNSUPPORTED, "the model's vocabulary has no token for the byte 0x%02x",
                        byte);
        s->symbols[i] = (symbol){v->byte_tokens[byte], i - 1, i + 1 < count ? i + 1 : NO_SYMBOL};
    }
    for (int32_t i = 0; i < count; i++) offer_pair(v, s, i);
    merge_all(v, s);
    s->merged = text;
    return SLUICE_OK;
}

/* The tokens at the end of `out` are those of the word's first `done` bytes, as if it ended there. */
typedef struct {
    const vocabulary *v;
    span word;
    size_t done;
    bpe_scratch *scratch;
    token_list *out;
} word_prefix;

/* Moves `done` to `end`, which is above 0, by merging only the text near it.
 *
 * A row of tokens is the encoding of its bytes exactly if each two neighbours are the encoding of theirs: the
 * first merge across a boundary would also happen with those two alone. So the last few tokens are dropped,
 * and the text from there is merged afresh. If it begins with the token that was there before, every pair is
 * known to be right. Otherwise the new text has changed more than was dropped, and twice as much is. */
static sluice_status encode_prefix(word_prefix *p, size_t end, sluice_error *err) {
    bpe_scratch *s = p->scratch;
    const size_t shared = MIN_OF(p->done, end);
    int32_t dropped = TOKEN_NONE;
    for (size_t overlap = OVERLAP_BYTES;; overlap *= 2) {
        while (p->done > 0 && p->done + overlap > shared) {
            dropped = p->out->ids[--p->out->count];
            p->done -= vocabulary_bytes(p->v, dropped).size;
        }
        const span window = {p->word.data + p->done, end - p->done};
        /* In a run of one character, which has the longest tokens, each window is like the last. */
        if (!span_equal(window, s->merged)) TRY(merge_text(p->v, window, s, err));
        if (p->done == 0 || s->symbols[0].id == dropped) break;
    }
    for (int32_t i = 0; i != NO_SYMBOL; i = s->symbols[i].next)
        TRY(token_list_push(p->out, s->symbols[i].id, err));
    p->done = end;
    return SLUICE_OK;
}

/* Fails if the word is over the limit whatever follows. One of its tokens must end within the longest token's
 * length before `done`, and those up to there are the encoding of that prefix. So if each such prefix is over
 * the limit, the word is too. */
static sluice_status check_prefixes(word_prefix *p, sluice_error *err) {
    const size_t last = p->done;
    for (size_t end = last - p->v->longest_bytes + 1; end <= last; end++) {
        TRY(encode_prefix(p, end, err));
        if (p->out->count <= p->out->limit) return SLUICE_OK;
    }
    return token_list_check(p->out, 0, err);
}

sluice_status bpe_encode(const vocabulary *v, span word, bpe_scratch *scratch, token_list *out,
                         sluice_error *err) {
    /* GLM's "ignore_merges": a word that is a token stays whole, even if no merges lead to it. */
    const int32_t whole = word.size <= v->longest_bytes ? vocabulary_find(v, word) : TOKEN_NONE;
    if (whole != TOKEN_NONE) return token_list_push(out, whole, err);

    word_prefix p = {.v = v, .word = word, .scratch = scratch, .out = out};
    const size_t window_bytes = MAX_OF(WINDOW_BYTES, 2 * v->longest_bytes);
    while (word.size - p.done > window_bytes) {
        TRY(encode_prefix(&p, p.done + window_bytes, err));
        if (out->limit && out->count > out->limit) TRY(check_prefixes(&p, err));
    }
    return encode_prefix(&p, word.size, err);
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
    *scratch = (bpe_scratch){0};
}

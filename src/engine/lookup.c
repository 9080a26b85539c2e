#include "engine/lookup.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

enum { TOKENS_PER_BUCKET = 2, MOST_TRIES = 32 /* in a chain */ };

static const int NGRAM_TOKENS[NGRAM_INDEXES] = {8, SHORTEST_MATCH};

static int buckets_for(int context) {
    return CEIL_DIV(context, TOKENS_PER_BUCKET);
}

uint64_t lookup_bytes(int context) {
    return NGRAM_INDEXES * ((uint64_t)buckets_for(context) + context) * sizeof(int32_t);
}

sluice_status lookup_open(lookup *l, int context, sluice_error *err) {
    *l = (lookup){.buckets = buckets_for(context)};
    for (ngram_index *x = l->index; x < l->index + NGRAM_INDEXES; x++) {
        x->latest = calloc(l->buckets, sizeof *x->latest);
        x->earlier = calloc(context, sizeof *x->earlier);
        if (!x->latest || !x->earlier)
            return FAIL(err, SLUICE_E_MEMORY, "no memory for an index of %d tokens", context);
    }
    return SLUICE_OK;
}

void lookup_close(lookup *l) {
    for (ngram_index *x = l->index; x < l->index + NGRAM_INDEXES; x++) {
        free(x->latest);
        free(x->earlier);
    }
    *l = (lookup){0};
}

void lookup_reset(lookup *l) {
    for (int i = 0; i < NGRAM_INDEXES && l->indexed > 0; i++)
        memset(l->index[i].latest, 0, l->buckets * sizeof(int32_t));
    l->indexed = l->length = l->match = 0;
}

/* The start of the chain for the n-gram before `position`. */
static int32_t *chain_of(const lookup *l, int index, const int32_t *tokens, int position) {
    uint64_t hash = 0;
    for (int i = position - NGRAM_TOKENS[index]; i < position; i++)
        hash = (hash + (uint32_t)tokens[i]) * 0x9e3779b97f4a7c15u;
    return &l->index[index].latest[(hash >> 32) * (uint64_t)l->buckets >> 32];
}

static void index_positions(lookup *l, const int32_t *tokens, int end) {
    for (int i = 0; i < NGRAM_INDEXES; i++)
        for (int position = MAX_OF(l->indexed, NGRAM_TOKENS[i]); position < end; position++) {
            int32_t *latest = chain_of(l, i, tokens, position);
            l->index[i].earlier[position] = *latest;
            *latest = position;
        }
    l->indexed = end;
}

bool lookup_follow(lookup *l, const int32_t *tokens) {
    assert(l->match > 0);
    const bool held = tokens[l->source++] == tokens[l->length++];
    l->match = held ? MIN_OF(l->match + 1, LONGEST_MATCH) : 0;
    return held;
}

/* A chain also holds other n-grams with the same hash, which match for less than `least`. */
static void try_source(lookup *l, const int32_t *tokens, int source, int least) {
    const int most = MIN_OF(source, LONGEST_MATCH);
    int match = 0;
    while (match < most && tokens[source - 1 - match] == tokens[l->length - 1 - match]) match++;
    if (match < least || match <= l->match) return;
    l->source = source;
    l->match = match;
}

void lookup_search(lookup *l, const int32_t *tokens, int length) {
    assert(length >= l->length);
    if (length > l->length) l->match = 0;
    l->length = length;
    index_positions(l, tokens, MIN_OF(length, l->indexed + INDEXED_AT_ONCE));
    for (int i = 0; i < NGRAM_INDEXES; i++) {
        int source = length >= NGRAM_TOKENS[i] ? *chain_of(l, i, tokens, length) : 0;
        for (int tries = 0; source > 0 && tries < MOST_TRIES && l->match < LONGEST_MATCH; tries++) {
            try_source(l, tokens, source, NGRAM_TOKENS[i]);
            source = l->index[i].earlier[source];
        }
    }
}

void lookup_copy(const lookup *l, const int32_t *tokens, int32_t *drafts, int count) {
    assert(l->match > 0);
    for (int i = 0, at = l->source; i < count; i++, at++)
        drafts[i] = at < l->length ? tokens[at] : drafts[at - l->length];
}

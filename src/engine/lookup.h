/* lookup.h - prompt lookup: finds where a sequence's last tokens came before, and so what may follow them.
 *
 *     ... static int count_rows( const batch *b) { ...        ... static int count_rows(
 *         |<------ match ----->| ^ source                         |<------ match ----->| the end
 *
 * As in LZ77, a hash of the n tokens before a position leads to a chain of such positions, latest first. Only
 * a chain's first few are tried, so the time for a token is bounded. Short runs such as indentation fill
 * their chains, so there is an index for a short n and another for a longer one. Engine thread only. */
#ifndef SLUICE_ENGINE_LOOKUP_H
#define SLUICE_ENGINE_LOOKUP_H

#include <stdint.h>

#include "base/error.h"

enum {
    SHORTEST_MATCH = 3,
    LONGEST_MATCH = 32, /* a longer one counts as this long */
    NGRAM_INDEXES = 2,
    /* So that a long prompt holds up no step, each search indexes at most so many more tokens. */
    INDEXED_AT_ONCE = 32768
};

/* Positions are those of the token after an n-gram, so 0 is free to mean none. */
typedef struct {
    int32_t *latest;  /* [buckets] */
    int32_t *earlier; /* [context]: the next in a position's chain */
} ngram_index;

typedef struct {
    ngram_index index[NGRAM_INDEXES];
    int buckets;
    int indexed; /* positions */
    int length;  /* of the sequence, when it was last seen */
    /* The `match` tokens before `source` equal the last of those. `match` is 0 if none was found. */
    int source, match;
} lookup;

/* What opening allocates: at most 12 bytes a token. */
uint64_t lookup_bytes(int context);

/* Closing is safe after a failure, and on {0}. */
sluice_status lookup_open(lookup *l, int context, sluice_error *err);
void lookup_close(lookup *l);

/* Forgets the sequence. Between resets it may only grow. */
void lookup_reset(lookup *l);

/* Takes the token at l->length, where l->match is not 0. Returns whether the copy foretold it. */
bool lookup_follow(lookup *l, const int32_t *tokens);

/* Finds the longest match for the end of `tokens`, and of equals the latest. A match that has been followed
 * to there stays, unless another is longer. */
void lookup_search(lookup *l, const int32_t *tokens, int length);

/* The `count` tokens that follow the match. A copy that reaches the end goes on with its own tokens. */
void lookup_copy(const lookup *l, const int32_t *tokens, int32_t *drafts, int count);

#endif

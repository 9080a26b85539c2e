/* kpool_host.h - Flash's token selection done by the host, as a rival for the device's. Only the
 * benchmark uses it. Pages lie in order, so a token's cache slot is its position.
 *
 * Every core scores a fixed share of the keys, which therefore stay in its cache if they fit, and notes
 * the best score of each tile. Those bound the cut from below, so little is left for one core to rank. */
#ifndef SLUICE_BENCH_KPOOL_HOST_H
#define SLUICE_BENCH_KPOOL_HOST_H

#include <stdatomic.h>
#include <stdint.h>

#include "ops/shapes.h"

enum {
    INDEX_HEADS = 32,
    TOP_TOKENS = 2048,
    TOP_POOLS = TOP_TOKENS / INDEX_POOL,
    MOST_TOKENS = 1 << 20,
    MOST_POOLS = MOST_TOKENS / INDEX_POOL,
    TILE_POOLS = 32
};

typedef struct {
    float q[INDEX_HEADS][INDEX_DIM];
    float head_weights[INDEX_HEADS];
} index_query;

/* F16 keys, transposed so that a vector holds one channel of many pools. None is zero or subnormal. */
typedef struct {
    uint16_t key[INDEX_DIM][TILE_POOLS];
} key_tile;

/* Starts as zeros, but for `threads`. */
typedef struct {
    _Alignas(64) atomic_int round; /* rises to start the workers; negative sends them away */
    int threads;                   /* the caller of host_select() counts */
    const index_query *query;
    const key_tile *keys;
    int tiles;
    _Alignas(64) atomic_int working;
    _Alignas(64) uint32_t ranks[MOST_POOLS]; /* rank_key() of each pool's score in the latest selection */
    uint32_t tile_best[MOST_POOLS / TILE_POOLS];
    uint32_t candidate_ranks[MOST_POOLS];
    int32_t candidates[MOST_POOLS];
} host_selector;

/* Workers 1 to threads - 1 spin in here until host_dismiss(). `round` must be 0 before they come. */
void host_work(host_selector *h, int worker);
void host_dismiss(host_selector *h);

/* Writes TOP_TOKENS slots, oldest first. `pools` is a multiple of TILE_POOLS, and at least TOP_POOLS. */
void host_select(host_selector *h, const index_query *query, const key_tile *keys, int pools,
                 int32_t *selection);

#endif

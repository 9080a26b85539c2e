#include "kpool_host.h"

#include "formats/quant/half.h"
#include "ops/rank.h"

/* The loops are plain C, shaped for the compiler to vectorise for the CPU that runs them. */
#if defined(__x86_64__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

enum { HEADS_AT_ONCE = 4 }; /* so that their sums fill the registers */

static float widen(uint16_t normal_half) {
    return float_from_bits(((uint32_t)(int16_t)normal_half << 13 & 0x8fffffffu) + (112u << 23));
}

/* Returns the best of the ranks. */
VECTORISED static uint32_t score_tile(const index_query *query, const key_tile *tile, uint32_t *ranks) {
    _Alignas(64) float keys[INDEX_DIM][TILE_POOLS], scores[TILE_POOLS] = {0};
    for (int c = 0; c < INDEX_DIM; c++)
        for (int p = 0; p < TILE_POOLS; p++) keys[c][p] = widen(tile->key[c][p]);
    for (int first = 0; first < INDEX_HEADS; first += HEADS_AT_ONCE) {
        float dots[HEADS_AT_ONCE][TILE_POOLS] = {0};
        for (int c = 0; c < INDEX_DIM; c++)
            for (int p = 0; p < TILE_POOLS; p++)
                for (int h = 0; h < HEADS_AT_ONCE; h++) dots[h][p] += query->q[first + h][c] * keys[c][p];
        for (int h = 0; h < HEADS_AT_ONCE; h++)
            for (int p = 0; p < TILE_POOLS; p++)
                scores[p] += query->head_weights[first + h] * (dots[h][p] > 0 ? dots[h][p] : 0);
    }
    uint32_t best = 0;
    for (int p = 0; p < TILE_POOLS; p++) {
        ranks[p] = rank_key(scores[p]);
        best = ranks[p] > best ? ranks[p] : best;
    }
    return best;
}

static void score_share(host_selector *h, int worker) {
    const int64_t tiles = h->tiles, end = tiles * (worker + 1) / h->threads;
    for (int64_t t = tiles * worker / h->threads; t < end; t++)
        h->tile_best[t] = score_tile(h->query, &h->keys[t], &h->ranks[t * TILE_POOLS]);
}

/* Leaves the core's units to the thread that shares it. */
static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

void host_work(host_selector *h, int worker) {
    for (int done = 0, round; (round = atomic_load(&h->round)) >= 0; done = round) {
        if (round == done) {
            relax();
        } else {
            score_share(h, worker);
            atomic_fetch_sub(&h->working, 1);
        }
    }
}

void host_dismiss(host_selector *h) {
    atomic_store(&h->round, -1);
}

/* The TOP_POOLS-th highest of `ranks`, found one bit at a time; 0 if there are fewer. */
VECTORISED static uint32_t find_cut(const uint32_t *ranks, int count) {
    uint32_t cut = 0;
    for (uint32_t bit = 1u << 31; bit != 0; bit >>= 1) {
        int reaching = 0;
        for (int i = 0; i < count; i++) reaching += ranks[i] >= (cut | bit);
        if (reaching >= TOP_POOLS) cut |= bit;
    }
    return cut;
}

static int gather_candidates(host_selector *h) {
    const uint32_t bound = find_cut(h->tile_best, h->tiles);
    int count = 0;
    for (int t = 0; t < h->tiles; t++) {
        if (h->tile_best[t] < bound) continue;
        for (int p = t * TILE_POOLS; p < (t + 1) * TILE_POOLS; p++) {
            h->candidates[count] = p;
            h->candidate_ranks[count] = h->ranks[p];
            count += h->ranks[p] >= bound;
        }
    }
    return count;
}

void host_select(host_selector *h, const index_query *query, const key_tile *keys, int pools,
                 int32_t *selection) {
    h->query = query;
    h->keys = keys;
    h->tiles = pools / TILE_POOLS;
    atomic_store(&h->working, h->threads - 1);
    atomic_fetch_add(&h->round, 1);
    score_share(h, 0);
    while (atomic_load(&h->working) > 0) relax();

    const int count = gather_candidates(h);
    const uint32_t *ranks = h->candidate_ranks, cut = find_cut(ranks, count);
    int ties = TOP_POOLS;
    for (int i = 0; i < count; i++) ties -= ranks[i] > cut;
    for (int i = 0; i < count; i++) {
        if (ranks[i] < cut || (ranks[i] == cut && ties-- <= 0)) continue;
        for (int token = 0; token < INDEX_POOL; token++) *selection++ = h->candidates[i] * INDEX_POOL + token;
    }
}

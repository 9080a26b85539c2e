/* indexer.cuh - the two instructions of the indexer, made of the parts in indexer_topk.cuh. A block with
 * nothing to do goes on at once, so in a short context they cost next to nothing.
 *
 * SCORE also notes each tile's best score. The best k pools lie in the k best tiles, so in a long context
 * SELECT finds those first, and reads no others. */
#ifndef SLUICE_OPS_CUDA_DECODE_INDEXER_CUH
#define SLUICE_OPS_CUDA_DECODE_INDEXER_CUH

#include "ops/cuda/decode/block.cuh"
#include "ops/cuda/indexer_topk.cuh"

/* ---- SCORE */

/* Each worker puts eight heads in shared memory, and then scores whole tiles. Neighbouring tiles go to
 * different stripes, so that even a few thousand keys spread over the GPU. */
DEVICE void score_stripe(const worker &w, const score_operands &a, int index, int stripe) {
    constexpr int AT_ONCE = 4;
    eight_heads(*prepared)[WARP] = (eight_heads(*)[WARP])work_area();
    static_assert(WORKERS * sizeof *prepared <= LEAST_WORK_BYTES, "they lie in the work area");
    const step s = step_with(w, a.rotations);
    const int row = a.first_row + index, lane = lane_id(), stride = a.stripes * WORKERS * TILE_POOLS;
    const step_row at = s.row[row];
    const int pools = agreed(pools_to_score(&a.op, at.position));
    if (stripe * TILE_POOLS >= pools) return;

    /* The first workers have the queries to read, so the last get the first tiles. */
    const int first_pool = (stripe + a.stripes * (WORKERS - 1 - w.warp)) * TILE_POOLS;
    uint32_t *ranks = a.ranks + index * a.stride;
#pragma unroll 1
    for (int first_head = 0; first_head < a.op.heads; first_head += 8 * WORKERS) {
        const int eights = ROUND_UP(min(CEIL_DIV(a.op.heads - first_head, 8), (int)WORKERS), AT_ONCE);
        const uint4 *keys = tile_at(s, a.op, at, first_pool),
                    *next = tile_at(s, a.op, at, first_pool + stride);
        if (first_pool < pools) prefetch_to_l2(keys + 8 * lane);
        w.wait_for(a.after);
        if (w.warp < eights) prepared[w.warp][lane] = read_queries(s, a.op, row, first_head + 8 * w.warp);
        sync_workers();
#pragma unroll 1
        for (int pool = first_pool; pool < pools; pool += stride) {
            const key_tile tile = read_tile(a.op, keys);
            if (pool + stride < pools) prefetch_to_l2(next + 8 * lane);
            keys = next, next = tile_at(s, a.op, at, pool + 2 * stride);
            float2 score = make_float2(0, 0);
#pragma unroll 1
            for (int first = 0; first < eights; first += AT_ONCE)
                add_scores<AT_ONCE>(score, tile,
                                    [&](int n) -> const eight_heads & { return prepared[first + n][lane]; });
            const uint32_t best = __reduce_max_sync(
                ALL_LANES, store_ranks(s, row, ranks + pool, pools - pool, score, first_head == 0));
            if (lane < (pool + TILE_POOLS < pools ? 1 : (int)TILE_POOLS))
                ranks[a.tiles_at + pool / TILE_POOLS + lane] = lane == 0 ? best : 0;
        }
        sync_workers();
    }
}

DEVICE void prefetch_score(const program &, const score_operands &) {}

DEVICE void run_score(const worker &w, const score_operands &a) {
    w.begin();
#pragma unroll 1
    for (int item = blockIdx.x; item < a.rows * a.stripes; item += gridDim.x) {
        const int stripe = agreed(small_quotient(item, a.rows));
        score_stripe(w, a, item - stripe * a.rows, stripe);
    }
    w.end();
}

/* ---- SELECT */

enum { MOST_BEST_TILES = 8192 };

struct select_work {
    rank_memory rank;
    int best_tiles[MOST_BEST_TILES];
};
static_assert(sizeof(select_work) <= LEAST_WORK_BYTES, "it lies in the work area");

DEVICE void select_pools(const worker &w, const select_operands &a, int index) {
    select_work &work = *(select_work *)work_area();
    const step &s = w.p.s;
    const int row = a.first_row + index;
    const step_row at = s.row[row];
    const int pools = agreed(pools_to_score(&a.op, at.position)), tiles = CEIL_DIV(pools, TILE_POOLS),
              wanted = a.op.keys.pool == 1 ? a.op.top_tokens : a.op.top_tokens / INDEX_POOL;
    if (pools == 0 && a.op.lists_pools) return;
    w.wait_for(a.after);
    write_unscored<all_workers>(s, a.op, row, at);
    if (pools == 0) return;

    const uint32_t *ranks = a.ranks + index * a.stride;
    const bool sifts = tiles > 2 * max(wanted, (int)WORKER_THREADS) && wanted <= MOST_BEST_TILES;
    if (sifts) {
        keep_best<all_workers>(
            ranks + a.tiles_at, CEIL_DIV(tiles, TILE_POOLS), wanted, work.rank, [](int i) { return i; },
            [](int tile) { return tile * TILE_POOLS; },
            [&](int place, int first, int i) { work.best_tiles[place] = first + i; });
        sync_workers();
    }
    write_best<all_workers>(s, a.op, row, at, ranks, sifts ? wanted : tiles, work.rank,
                            [&](int i) { return sifts ? work.best_tiles[i] : i; });
    sync_workers();
}

DEVICE void prefetch_select(const program &, const select_operands &) {}

DEVICE void run_select(const worker &w, const select_operands &a) {
    w.begin();
#pragma unroll 1
    for (int index = last_blocks_first(); index < a.items; index += gridDim.x) select_pools(w, a, index);
    w.end();
}

#endif

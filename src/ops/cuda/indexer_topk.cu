/* The indexer of a prefill step. As many rows are scored at once as scratch memory holds. */
#include "ops/cuda/indexer_topk.cuh"

enum { SCORE_WARPS = 8, PASS_HEADS = 32, TOPK_THREADS = 256 };

struct indexer_topk_args {
    step s;
    indexer_topk_op op;
    int first_row, rows; /* of this round */
    int64_t stride;
    uint32_t *ranks; /* [rows][stride] */
};

/* A warp keeps one row's queries in registers and runs through tiles of keys. A block's warps have
 * neighbouring rows, so all but one find each tile in the cache. */
static __global__ void __launch_bounds__(SCORE_WARPS *WARP, 2)
    prefill_score_kernel(KERNEL_PARAMETERS(indexer_topk_args)) {
    const int index = blockIdx.y * SCORE_WARPS + warp_id(), row = a.first_row + min(index, a.rows - 1);
    const step_row at = a.s.row[row];
    const int pools = pools_to_score(&a.op, at.position), first_pool = blockIdx.x * TILE_POOLS,
              stride = gridDim.x * TILE_POOLS;
    begin_kernel(stamp);
    if (index >= a.rows || first_pool >= pools) return;

    for (int first_head = 0; first_head < a.op.heads; first_head += PASS_HEADS) {
        const uint4 *keys = tile_at(a.s, a.op, at, first_pool),
                    *next = tile_at(a.s, a.op, at, first_pool + stride);
        eight_heads share[PASS_HEADS / 8];
#pragma unroll
        for (int n = 0; n < PASS_HEADS / 8; n++) share[n] = read_queries(a.s, a.op, row, first_head + 8 * n);
        for (int pool = first_pool; pool < pools; pool += stride) {
            const uint4 *later = tile_at(a.s, a.op, at, pool + 2 * stride);
            float2 score = make_float2(0, 0);
            add_scores<PASS_HEADS / 8>(score, read_tile(a.op, keys),
                                       [&](int n) -> const eight_heads & { return share[n]; });
            keys = next, next = later;
            store_ranks(a.s, row, a.ranks + index * a.stride + pool, pools - pool, score, first_head == 0);
        }
    }
}

static __global__ void __launch_bounds__(TOPK_THREADS, 4)
    indexer_topk_kernel(KERNEL_PARAMETERS(indexer_topk_args)) {
    __shared__ rank_memory shared;
    const int row = a.first_row + blockIdx.x;
    const step_row at = a.s.row[row];
    const int pools = pools_to_score(&a.op, at.position);
    begin_kernel(stamp);
    write_unscored<whole_block>(a.s, a.op, row, at);
    if (pools > 0)
        write_best<whole_block>(a.s, a.op, row, at, a.ranks + blockIdx.x * a.stride,
                                CEIL_DIV(pools, TILE_POOLS), shared, [](int i) { return i; });
}

static void launch_scores(cuda_backend *cuda, const indexer_topk_args &a, int most_pools) {
    const int row_blocks = CEIL_DIV(a.rows, SCORE_WARPS);
    const int stripes = MIN_OF(CEIL_DIV(8 * cuda->gpu->multiprocessors, row_blocks),
                               CEIL_DIV(most_pools, SCORE_WARPS * TILE_POOLS));
    launch(cuda, prefill_score_kernel, {dim3(stripes, row_blocks), SCORE_WARPS * WARP, 0}, a);
}

void prefill_indexer_topk(cuda_backend *cuda, const step *s, const indexer_topk_op *op) {
    indexer_topk_args a = {*s, *op};
    a.stride = score_stride(s->max_length, op->keys.pool);
    a.ranks = (uint32_t *)cuda->scratch;
    const int rows_at_once = rows_in_scratch(cuda, s, a.stride * sizeof *a.ranks);
    const int most_pools = pools_to_score(op, s->max_length - 1);
    for (; a.first_row < s->rows; a.first_row += rows_at_once) {
        a.rows = MIN_OF(rows_at_once, s->rows - a.first_row);
        if (most_pools > 0) launch_scores(cuda, a, most_pools);
        launch(cuda, indexer_topk_kernel, {dim3(a.rows), TOPK_THREADS, 0}, a);
    }
}

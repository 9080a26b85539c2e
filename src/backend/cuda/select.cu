/* The indexer: scores on tensor cores, then an exact top-k. Reference: cpu_select().
 * Rows that can see no more pools than they may keep are not scored. */
#include "backend/cuda/collective.cuh"

enum { SCORE_WARPS = 8, TILE_POOLS = 16, PASS_HEADS = 32, KEY_PIECES = INDEX_DIM / 32 };
static_assert(PAGE_TOKENS / INDEX_POOL % TILE_POOLS == 0, "a tile of keys lies in one page");

struct select_args {
    step s;
    select_op op;
    int first_row, rows; /* of this round */
    int row_warps;       /* of a block that share a row: 1 or SCORE_WARPS */
    int64_t stride;
    float *scores; /* [rows][stride] */
};

/* 32 heads' queries as right operands. Lane (g, t) has channels 32c + 8t and on, of head 8n + g. */
struct query_share {
    uint4 q[PASS_HEADS / 8][KEY_PIECES];
    float2 weight[PASS_HEADS / 8]; /* of heads 8n + 2t and 8n + 2t + 1, whose products it gets */
};

DEVICE query_share read_queries(const step &s, const select_op &op, int64_t row, int first_head) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    query_share share;
#pragma unroll
    for (int n = 0; n < PASS_HEADS / 8; n++) {
        const float *q = op.q + (row * op.heads + min(first_head + 8 * n + g, op.heads - 1)) * INDEX_DIM;
        float4 x[2 * KEY_PIECES];
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < 2 * KEY_PIECES; i++) {
            const int channel = i / 2 * 32 + 8 * t + i % 2 * 4;
            x[i] = load4(q + channel);
            if (i / 2 * 32 < ROPE_DIMS && s.rotations) x[i] = rotated4(x[i], s, row, channel);
            largest = max(largest, magnitude_bits(x[i]));
        }
        const f16_range range = f16_range_for(warp_reduce<4>(largest, larger_value()));
#pragma unroll
        for (int c = 0; c < KEY_PIECES; c++) {
            const uint2 low = to_f16x4(x[2 * c] * range.shrink), high = to_f16x4(x[2 * c + 1] * range.shrink);
            share.q[n][c] = make_uint4(low.x, low.y, high.x, high.y);
        }
        const int head = first_head + 8 * n + g;
        const float weight = head < op.heads ? op.head_weights[row * op.heads + head] * range.restore : 0;
        share.weight[n] =
            make_float2(__shfl_sync(ALL_LANES, weight, 8 * t), __shfl_sync(ALL_LANES, weight, 8 * t + 4));
    }
    return share;
}

/* The scores of keys g and g + 8 of a tile. */
DEVICE float2 score_tile(const query_share &share, const uint4 *keys) {
    constexpr int ROW_PIECES = INDEX_DIM / 8;
    keys += lane_id() / 4 * ROW_PIECES + lane_id() % 4;
    float c[PASS_HEADS / 8][4] = {};
#pragma unroll
    for (int piece = 0; piece < KEY_PIECES; piece++) {
        const uint4 u = keys[4 * piece], l = keys[8 * ROW_PIECES + 4 * piece];
#pragma unroll
        for (int n = 0; n < PASS_HEADS / 8; n++) {
            mma(c[n], u.x, l.x, u.y, l.y, share.q[n][piece].x, share.q[n][piece].y);
            mma(c[n], u.z, l.z, u.w, l.w, share.q[n][piece].z, share.q[n][piece].w);
        }
    }
    float2 score = make_float2(0, 0);
#pragma unroll
    for (int n = 0; n < PASS_HEADS / 8; n++) {
        score.x = fmaf(share.weight[n].y, max_or_nan(c[n][1], 0),
                       fmaf(share.weight[n].x, max_or_nan(c[n][0], 0), score.x));
        score.y = fmaf(share.weight[n].y, max_or_nan(c[n][3], 0),
                       fmaf(share.weight[n].x, max_or_nan(c[n][2], 0), score.y));
    }
    return make_float2(warp_sum<4>(score.x), warp_sum<4>(score.y));
}

/* A warp keeps one row's queries in registers and runs through tiles of keys. In prefill a block's warps
 * have neighbouring rows, so all but one find each tile in the cache. */
static __global__ void __launch_bounds__(SCORE_WARPS *WARP, 2) score_kernel(KERNEL_PARAMETERS(select_args)) {
    const select_op &op = a.op;
    const int index = (blockIdx.y * SCORE_WARPS + warp_id()) / a.row_warps,
              row = a.first_row + min(index, a.rows - 1);
    const step_row at = a.s.row[row];
    const int size = op.keys.pool, pools = complete_pools(at.position, size);
    const int first_pool = (blockIdx.x * a.row_warps + warp_id() % a.row_warps) * TILE_POOLS,
              stride = gridDim.x * a.row_warps * TILE_POOLS;
    const auto keys_of = [&](int pool) {
        const int64_t slot = cache_slot(&a.s, at.sequence, min(pool * size, at.position));
        return (const uint4 *)op.keys.data + slot / size * (INDEX_DIM / 8);
    };
    const bool scores_any = index < a.rows && pools * size > op.top_tokens && first_pool < pools;
    const uint4 *first_keys = keys_of(first_pool);
    if (scores_any) prefetch_to_l2(first_keys + 8 * lane_id());
    begin_kernel(stamp);
    if (!scores_any) return;

    float *scores = a.scores + index * a.stride + lane_id() / 4;
    for (int first_head = 0; first_head < op.heads; first_head += PASS_HEADS) {
        const query_share share = read_queries(a.s, op, row, first_head);
        const uint4 *keys = first_keys;
        for (int pool = first_pool; pool < pools; pool += stride) {
            const uint4 *next = keys_of(pool + stride);
            const float2 score = score_tile(share, keys);
            keys = next;
            if (lane_id() % 4 != 0) continue;
            scores[pool] = first_head > 0 ? scores[pool] + score.x : score.x;
            scores[pool + 8] = first_head > 0 ? scores[pool + 8] + score.y : score.y;
        }
    }
}

/* Writes the slots of the pools that reach the threshold, in order. Each thread takes a run of pools: it
 * counts, learns how many the threads before it keep, and writes. */
DEVICE void write_best(const select_args &a, int row, const float *scores, int pools, int32_t *out) {
    const int size = a.op.keys.pool, sequence = a.s.row[row].sequence;
    const rank_threshold lowest = block_find_rank(scores, pools, a.op.top_tokens / size);
    const int run = ROUND_UP(CEIL_DIV(pools, (int)blockDim.x), 4), first = threadIdx.x * run,
              end = min(first + run, pools);
    const auto each_score = [&](auto visit) {
#pragma unroll 4
        for (int pool = first; pool < end; pool += 4) {
            const float4 four = load4(scores + pool);
            visit(pool, four.x);
            if (pool + 1 < end) visit(pool + 1, four.y);
            if (pool + 2 < end) visit(pool + 2, four.z);
            if (pool + 3 < end) visit(pool + 3, four.w);
        }
    };

    int above = 0, ties = 0;
    bool finite = true;
    each_score([&](int, float score) {
        above += rank_key(score) > lowest.key;
        ties += rank_key(score) == lowest.key;
        finite &= isfinite(score);
    });
    if (!finite) raise_fault(a.s, row, FAULT_NOT_FINITE);
    ties = block_sum_before(ties);
    int kept = block_sum_before(above) + min(ties, lowest.ties);
    each_score([&](int pool, float score) {
        if (rank_key(score) > lowest.key || (rank_key(score) == lowest.key && ties++ < lowest.ties))
            out[size * kept++] = pool;
    });
    __syncthreads();
    for (int i = threadIdx.x * size; i < a.op.top_tokens; i += blockDim.x * size) {
        const int32_t slot = cache_slot(&a.s, sequence, out[i] * size);
        for (int k = 0; k < size; k++) out[i + k] = slot + k;
    }
}

/* Half of a multiprocessor, where that is 1,024 threads, so that the next kernel can start beside it. */
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000)
#define SELECT_BLOCKS 2
#else
#define SELECT_BLOCKS 1
#endif

static __global__ void __launch_bounds__(1024, SELECT_BLOCKS) select_kernel(KERNEL_PARAMETERS(select_args)) {
    const select_op &op = a.op;
    const int row = a.first_row + blockIdx.x, size = op.keys.pool;
    const step_row at = a.s.row[row];
    const int pools = complete_pools(at.position, size),
              selected = selected_tokens(at.position, size, op.top_tokens);
    int32_t *out = op.selection + (int64_t)row * most_selected_tokens(size, op.top_tokens);
    begin_kernel(stamp);
    const bool scored = pools * size > op.top_tokens;
    for (int i = (scored ? op.top_tokens : 0) + threadIdx.x; i < selected; i += blockDim.x)
        out[i] = cache_slot(&a.s, at.sequence, at.position + 1 - selected + i);
    if (scored) write_best(a, row, a.scores + blockIdx.x * a.stride, pools, out);
}

void cuda_select(backend *be, const step *s, const select_op *op) {
    assert(op->keys.type == QUANT_F16);
    cuda_backend *cuda = cuda_of(be);
    select_args a = {*s, *op};
    a.row_warps = s->decode ? SCORE_WARPS : 1;
    a.stride = score_stride(s->max_length, op->keys.pool);
    a.scores = (float *)be->scratch;
    const int rows_at_once = (int)MIN_OF((uint64_t)s->rows, be->scratch_bytes / (a.stride * sizeof(float)));
    const int most_pools = s->max_length / op->keys.pool;
    for (; a.first_row < s->rows; a.first_row += rows_at_once) {
        a.rows = MIN_OF(rows_at_once, s->rows - a.first_row);
        if (most_pools * op->keys.pool > op->top_tokens) {
            const int row_blocks = CEIL_DIV(a.rows * a.row_warps, SCORE_WARPS);
            const int wanted = CEIL_DIV((s->decode ? 2 : 8) * cuda->multiprocessors, row_blocks);
            const int ways = MIN_OF(wanted, CEIL_DIV(most_pools, SCORE_WARPS * TILE_POOLS));
            launch(cuda, score_kernel, {dim3(ways, row_blocks), SCORE_WARPS * WARP, 0}, a);
        }
        launch(cuda, select_kernel, {dim3(a.rows), s->decode ? 1024 : 256, 0}, a);
    }
}

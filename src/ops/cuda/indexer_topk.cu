/* The indexer: scores on tensor cores, then an exact top-k. Reference: cpu_indexer_topk().
 * Rows that can see no more pools than they may keep are not scored. */
#include "ops/cuda/collective.cuh"

enum { SCORE_WARPS = 8, TILE_POOLS = 16, PASS_HEADS = 32, KEY_FRAGMENTS = INDEX_DIM / 32 };
static_assert(PAGE_TOKENS / INDEX_POOL % TILE_POOLS == 0, "a tile of keys lies in one page");

struct indexer_topk_args {
    step s;
    indexer_topk_op op;
    int first_row, rows; /* of this round */
    int64_t stride;
    float *scores; /* [rows][stride] */
};

/* Eight heads' queries as right operands. Lane (g, t) has channels 32c + 8t and on, of head g. */
struct eight_heads {
    uint4 q[KEY_FRAGMENTS];
    float2 weight; /* of heads 2t and 2t + 1, whose products it gets */
};

typedef eight_heads query_share[PASS_HEADS / 8];

DEVICE eight_heads read_queries(const step &s, const indexer_topk_op &op, int64_t row, int first_head) {
    const int head = first_head + lane_id() / 4, t = lane_id() % 4;
    const float *q = op.q + (row * op.heads + min(head, op.heads - 1)) * INDEX_DIM;
    const float head_weight = head < op.heads ? op.head_weights[row * op.heads + head] : 0;
    float4 x[2 * KEY_FRAGMENTS];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * KEY_FRAGMENTS; i++) x[i] = load4(q + i / 2 * 32 + 8 * t + i % 2 * 4);
    if (s.rotations)
#pragma unroll
        for (int i = 0; i < ROPE_DIMS / 16; i++)
            x[i] = rotated4(x[i], s, row, i / 2 * 32 + 8 * t + i % 2 * 4);
#pragma unroll
    for (int i = 0; i < 2 * KEY_FRAGMENTS; i++) largest = max(largest, magnitude_bits(x[i]));
    const f16_range range = f16_range_for(warp_reduce<4>(largest, larger_value()));
    eight_heads out;
#pragma unroll
    for (int c = 0; c < KEY_FRAGMENTS; c++) {
        const uint2 low = to_f16x4(x[2 * c] * range.shrink), high = to_f16x4(x[2 * c + 1] * range.shrink);
        out.q[c] = make_uint4(low.x, low.y, high.x, high.y);
    }
    const float weight = head < op.heads ? head_weight * range.restore : 0;
    out.weight =
        make_float2(__shfl_sync(ALL_LANES, weight, 8 * t), __shfl_sync(ALL_LANES, weight, 8 * t + 4));
    return out;
}

/* If all of a block's warps have one row, they share the work. */
template <int ROW_WARPS>
DEVICE void read_share(query_share &share, const step &s, const indexer_topk_op &op, int64_t row,
                       int first_head) {
    if constexpr (ROW_WARPS == 1) {
#pragma unroll
        for (int n = 0; n < PASS_HEADS / 8; n++) share[n] = read_queries(s, op, row, first_head + 8 * n);
    } else {
        __shared__ eight_heads prepared[PASS_HEADS / 8][WARP];
        if (first_head > 0) __syncthreads();
        if (warp_id() < PASS_HEADS / 8)
            prepared[warp_id()][lane_id()] = read_queries(s, op, row, first_head + 8 * warp_id());
        __syncthreads();
#pragma unroll
        for (int n = 0; n < PASS_HEADS / 8; n++) share[n] = prepared[n][lane_id()];
    }
}

/* The scores of keys g and g + 8 of a tile. */
DEVICE float2 score_tile(const query_share &share, const uint4 *keys) {
    constexpr int ROW_LOADS = INDEX_DIM / 8;
    keys += lane_id() / 4 * ROW_LOADS + lane_id() % 4;
    float c[PASS_HEADS / 8][4] = {};
#pragma unroll
    for (int fragment = 0; fragment < KEY_FRAGMENTS; fragment++) {
        const uint4 u = keys[4 * fragment], l = keys[8 * ROW_LOADS + 4 * fragment];
#pragma unroll
        for (int n = 0; n < PASS_HEADS / 8; n++) {
            mma(c[n], u.x, l.x, u.y, l.y, share[n].q[fragment].x, share[n].q[fragment].y);
            mma(c[n], u.z, l.z, u.w, l.w, share[n].q[fragment].z, share[n].q[fragment].w);
        }
    }
    float2 score = make_float2(0, 0);
#pragma unroll
    for (int n = 0; n < PASS_HEADS / 8; n++) {
        score.x = fmaf(share[n].weight.y, max_or_nan(c[n][1], 0),
                       fmaf(share[n].weight.x, max_or_nan(c[n][0], 0), score.x));
        score.y = fmaf(share[n].weight.y, max_or_nan(c[n][3], 0),
                       fmaf(share[n].weight.x, max_or_nan(c[n][2], 0), score.y));
    }
    return make_float2(warp_sum<4>(score.x), warp_sum<4>(score.y));
}

/* A warp keeps one row's queries in registers and runs through tiles of keys. In prefill a block's warps
 * have neighbouring rows, so all but one find each tile in the cache. In decode they share a row. */
template <int ROW_WARPS>
static __global__ void __launch_bounds__(SCORE_WARPS *WARP, 2)
    score_kernel(KERNEL_PARAMETERS(indexer_topk_args)) {
    begin_small_kernel(a.s);
    const indexer_topk_op &op = a.op;
    const int index = (blockIdx.y * SCORE_WARPS + warp_id()) / ROW_WARPS,
              row = a.first_row + min(index, a.rows - 1);
    const step_row at = a.s.row[row];
    const int size = op.keys.pool, pools = complete_pools(at.position, size);
    const int first_pool = (blockIdx.x * ROW_WARPS + warp_id() % ROW_WARPS) * TILE_POOLS,
              stride = gridDim.x * ROW_WARPS * TILE_POOLS;
    const auto keys_of = [&](int pool) {
        const int64_t slot = cache_slot(&a.s, at.sequence, min(pool * size, at.position));
        return (const uint4 *)op.keys.data + slot / size * (INDEX_DIM / 8);
    };
    const bool scores_any =
        index < a.rows && pools * size > op.top_tokens && (int)blockIdx.x * ROW_WARPS * TILE_POOLS < pools;
    const uint4 *first_keys = keys_of(first_pool), *second_keys = keys_of(first_pool + stride);
    if (scores_any) prefetch_to_l2(first_keys + 8 * lane_id()), prefetch_to_l2(second_keys + 8 * lane_id());
    begin_kernel(stamp);
    if (!scores_any) return;

    float *scores = a.scores + index * a.stride + lane_id() / 4;
    for (int first_head = 0; first_head < op.heads; first_head += PASS_HEADS) {
        query_share share;
        read_share<ROW_WARPS>(share, a.s, op, row, first_head);
        const uint4 *keys = first_keys, *next = second_keys;
        for (int pool = first_pool; pool < pools; pool += stride) {
            const uint4 *later = keys_of(pool + 2 * stride);
            const float2 score = score_tile(share, keys);
            if (ROW_WARPS > 1) prefetch_to_l2(later + 8 * lane_id());
            keys = next, next = later;
            if (lane_id() % 4 != 0) continue;
            scores[pool] = first_head > 0 ? scores[pool] + score.x : score.x;
            scores[pool + 8] = first_head > 0 ? scores[pool + 8] + score.y : score.y;
        }
    }
}

enum { OWN_POOLS = 16 }; /* that a thread compares at a time */

/* A bit for each pool. */
struct comparison {
    uint32_t above, tied;
    bool finite;
};

DEVICE comparison compare(const float *scores, int first, int pools, uint32_t threshold) {
    static_assert(PAGE_TOKENS % OWN_POOLS == 0, "a row of scores has room for all that is read");
    float4 four[OWN_POOLS / 4];
#pragma unroll
    for (int i = 0; i < OWN_POOLS / 4; i++) four[i] = load4(scores + first + 4 * i);
    uint32_t above = 0, tied = 0, faulty = 0;
#pragma unroll
    for (int i = 0; i < OWN_POOLS; i++) {
        const float score = component(four[i / 4], i % 4);
        if (rank_key(score) > threshold) above |= 1 << i;
        if (rank_key(score) == threshold) tied |= 1 << i;
        if (!isfinite(score)) faulty |= 1 << i;
    }
    const uint32_t inside = (1 << min(pools - first, OWN_POOLS)) - 1;
    return {above & inside, tied & inside, (faulty & inside) == 0};
}

/* Writes the slots of the best pools, in order. */
DEVICE void write_best(const indexer_topk_args &a, int row, const float *scores, int pools, int32_t *out) {
    const int size = a.op.keys.pool, sequence = a.s.row[row].sequence;
    const rank_threshold lowest = block_find_rank(scores, pools, a.op.top_tokens / size);
    for (int from = 0, above = 0, ties = 0; from < pools; from += OWN_POOLS * blockDim.x) {
        const int first = from + OWN_POOLS * threadIdx.x;
        const comparison own =
            first < pools ? compare(scores, first, pools, lowest.key) : comparison{0, 0, true};
        if (!own.finite) raise_fault(a.s, row, FAULT_NOT_FINITE);
        const block_sums counts = block_scan(__popc(own.above) | __popc(own.tied) << 16);
        int tie = ties + (counts.before >> 16),
            kept = above + (counts.before & 0xffff) + min(tie, lowest.ties);
        for (uint32_t left = own.above | own.tied; left != 0; left &= left - 1) {
            const int i = __ffs(left) - 1;
            if (own.above >> i & 1 || tie++ < lowest.ties) out[size * kept++] = first + i;
        }
        above += counts.all & 0xffff, ties += counts.all >> 16;
    }
    __syncthreads();
    for (int i = threadIdx.x * size; i < a.op.top_tokens; i += blockDim.x * size) {
        const int32_t slot = cache_slot(&a.s, sequence, out[i] * size);
        for (int k = 0; k < size; k++) out[i + k] = slot + k;
    }
}

/* Half of a multiprocessor, where that is 1,024 threads, so that the next kernel can start beside it. */
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000)
#define TOPK_BLOCKS 2
#else
#define TOPK_BLOCKS 1
#endif

static __global__ void __launch_bounds__(1024, TOPK_BLOCKS)
    indexer_topk_kernel(KERNEL_PARAMETERS(indexer_topk_args)) {
    begin_small_kernel(a.s);
    const indexer_topk_op &op = a.op;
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

void cuda_indexer_topk(backend *be, const step *s, const indexer_topk_op *op) {
    assert(op->keys.type == QUANT_F16);
    cuda_backend *cuda = cuda_of(be);
    indexer_topk_args a = {*s, *op};
    a.stride = score_stride(s->max_length, op->keys.pool);
    a.scores = (float *)be->scratch;
    const int rows_at_once = (int)MIN_OF((uint64_t)s->rows, be->scratch_bytes / (a.stride * sizeof(float)));
    const int most_pools = s->max_length / op->keys.pool;
    for (; a.first_row < s->rows; a.first_row += rows_at_once) {
        a.rows = MIN_OF(rows_at_once, s->rows - a.first_row);
        if (most_pools * op->keys.pool > op->top_tokens) {
            const int row_blocks = s->decode ? a.rows : CEIL_DIV(a.rows, SCORE_WARPS);
            const int wanted = CEIL_DIV((s->decode ? 1 : 8) * cuda->gpu->multiprocessors, row_blocks);
            const int ways = MIN_OF(wanted, CEIL_DIV(most_pools, SCORE_WARPS * TILE_POOLS));
            launch(cuda, s->decode ? score_kernel<SCORE_WARPS> : score_kernel<1>,
                   {dim3(ways, row_blocks), SCORE_WARPS * WARP, 0}, a);
        }
        launch(cuda, indexer_topk_kernel, {dim3(a.rows), s->decode ? 1024 : 256, 0}, a);
    }
}

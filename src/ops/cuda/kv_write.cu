/* What an MLA layer remembers of each token. Reference: cpu_kv_write().
 * Two blocks a row: one normalises the query; in the other, a warp each for the latent and the index key. */
#include "ops/cuda/collective.cuh"

enum { THREADS = 256 };
static_assert(INDEX_DIM == 4 * WARP && ROPE_DIMS == 2 * WARP, "how lanes divide a key");

struct kv_write_args {
    step s;
    kv_write_op op;
};

DEVICE void normalize_query(const kv_write_op &op, int64_t row) {
    float *q = op.q + row * op.q_rank;
    float squares = 0;
#pragma unroll 2
    for (int c = 4 * threadIdx.x; c < op.q_rank; c += 4 * THREADS)
        squares = dot4(load4(q + c), load4(q + c), squares);
    const float scale = rsqrtf(block_sum(squares) / (float)op.q_rank + op.norm_eps);
#pragma unroll 2
    for (int c = 4 * threadIdx.x; c < op.q_rank; c += 4 * THREADS)
        store4(q + c, load4(q + c) * scale * load4(op.q_norm + c));
}

DEVICE void write_latent(const step &s, const kv_write_op &op, int64_t row, int64_t slot) {
    constexpr int QUADS = LATENT_DIM / 4 / WARP;
    const int lane = lane_id(), width = LATENT_DIM + op.latents.rope_dims;
    const float *kv = op.kv + row * width;
    uint16_t *out = (uint16_t *)op.latents.data + slot * width;
    float4 x[QUADS];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        x[i] = load4(kv + 4 * (i * WARP + lane));
        squares = dot4(x[i], x[i], squares);
        x[i] = x[i] * load4(op.kv_norm + 4 * (i * WARP + lane));
    }
    const float scale = rsqrtf(warp_sum(squares) / LATENT_DIM + op.norm_eps);
#pragma unroll
    for (int i = 0; i < QUADS; i++) ((uint2 *)out)[i * WARP + lane] = to_f16x4(x[i] * scale);
    if (op.latents.rope_dims == 0) return;
    const float2 pair = rotated(((const float2 *)(kv + LATENT_DIM))[lane], s, row, lane);
    ((f16x2 *)(out + LATENT_DIM))[lane] = f16x2_pack(pair.x, pair.y);
}

DEVICE float4 make_key(const step &s, const kv_write_op &op, int64_t row) {
    const int c = 4 * lane_id();
    float4 key = load4(op.key + row * INDEX_DIM + c);
    key = key + splat4(warp_sum(dot4(key, splat4(1))) / -(float)INDEX_DIM);
    const float scale = rsqrtf(warp_sum(dot4(key, key)) / INDEX_DIM + op.key_norm_eps);
    key = fma4(key * load4(op.key_norm + c), scale, load4(op.key_norm_bias + c));
    return op.latents.rope_dims > 0 ? rotated4(key, s, row, c) : key;
}

/* The key of the pool that ends at `row`. Its tokens from before this step come from the ring. */
DEVICE float4 pool_key(const step &s, const kv_write_op &op, int64_t row, int position, int start,
                       const index_ring *ring) {
    const int c = 4 * lane_id();
    float4 key[INDEX_POOL], logit[INDEX_POOL], top = splat4(-INFINITY);
#pragma unroll
    for (int i = 0; i < INDEX_POOL; i++) {
        const int back = INDEX_POOL - 1 - i, entry = (position - back) % RING_TOKENS;
        const bool fresh = position - back >= start;
        key[i] = fresh ? make_key(s, op, row - back) : load4(&ring->key[entry][c]);
        logit[i] = load4(fresh ? op.pool_gate + (row - back) * INDEX_DIM + c : &ring->gate[entry][c]) +
                   load4(op.pool_bias + i * INDEX_DIM + c);
        top = make_float4(fmaxf(top.x, logit[i].x), fmaxf(top.y, logit[i].y), fmaxf(top.z, logit[i].z),
                          fmaxf(top.w, logit[i].w));
    }
    float4 total = splat4(0), sum = splat4(0);
#pragma unroll
    for (int i = 0; i < INDEX_POOL; i++) {
        const float4 weight = map4(fma4(top, -1, logit[i]), [](float x) { return __expf(x); });
        total = total + weight;
        sum = sum + weight * key[i];
    }
    return sum * map4(total, [](float x) { return 1.0f / x; });
}

DEVICE void store_key(const step &s, const kv_write_op &op, int64_t row, int64_t slot, float4 key) {
    if (!isfinite(dot4(key, key))) raise_fault(s, row, FAULT_NOT_FINITE);
    ((uint2 *)op.keys.data)[slot / op.keys.pool * WARP + lane_id()] = to_f16x4(key);
}

DEVICE void write_ring(const step &s, const kv_write_op &op, const step_segment &segment) {
    if (segment.tentative) return;
    index_ring *ring = index_ring_of(&op, segment.sequence);
    for (int i = max(segment.count - RING_TOKENS, 0); i < segment.count; i++) {
        const int entry = (segment.start + i) % RING_TOKENS, c = 4 * lane_id();
        store4(&ring->gate[entry][c], load4(op.pool_gate + (int64_t)(segment.first_row + i) * INDEX_DIM + c));
        store4(&ring->key[entry][c], make_key(s, op, segment.first_row + i));
    }
}

/* Only the row that closes a segment's first pool reads the ring, so that row also renews it. If no pool
 * closes, the last row does. */
DEVICE void write_pooled(const step &s, const kv_write_op &op, int64_t row, const step_row &at,
                         const step_segment &segment, int64_t slot) {
    const index_ring *ring = index_ring_of(&op, at.sequence);
    if (at.position % INDEX_POOL == INDEX_POOL - 1)
        store_key(s, op, row, slot, pool_key(s, op, row, at.position, segment.start, ring));
    if (at.position == min(segment.start | (INDEX_POOL - 1), segment.start + segment.count - 1))
        write_ring(s, op, segment);
}

static __global__ void __launch_bounds__(THREADS) kv_write_kernel(KERNEL_PARAMETERS(kv_write_args)) {
    begin_small_kernel(a.s);
    const kv_write_op &op = a.op;
    const int64_t row = blockIdx.x;
    const step_row at = a.s.row[row];
    const step_segment segment = a.s.segment[at.segment];
    const int64_t slot = cache_slot(&a.s, at.sequence, at.position);
    /* The small weights are far away by now; ask for them while the previous kernel runs. */
    const int line = 32 * threadIdx.x;
    if (line < op.q_rank) prefetch_to_l2(op.q_norm + line);
    if (line < LATENT_DIM) prefetch_to_l2(op.kv_norm + line);
    if (op.key && line < INDEX_DIM)
        prefetch_to_l2(op.key_norm + line), prefetch_to_l2(op.key_norm_bias + line);
    begin_kernel(stamp);

    if (blockIdx.y == 0)
        normalize_query(op, row);
    else if (warp_id() == 0)
        write_latent(a.s, op, row, slot);
    else if (warp_id() == 1 && op.key && op.keys.pool == 1)
        store_key(a.s, op, row, slot, make_key(a.s, op, row));
    else if (warp_id() == 1 && op.key)
        write_pooled(a.s, op, row, at, segment, slot);
}

/* A warp for each segment. */
static __global__ void __launch_bounds__(WARP) write_ring_kernel(KERNEL_PARAMETERS(kv_write_args)) {
    begin_small_kernel(a.s);
    const step_segment segment = a.s.segment[blockIdx.x];
    begin_kernel(stamp);
    write_ring(a.s, a.op, segment);
}

void cuda_kv_write(backend *be, const step *s, const kv_write_op *op) {
    assert(op->latents.type == QUANT_F16);
    if (op->only_ring)
        launch(cuda_of(be), write_ring_kernel, {dim3(s->segments), WARP, 0}, kv_write_args{*s, *op});
    else
        launch(cuda_of(be), kv_write_kernel, {dim3(s->rows, 2), THREADS, 0}, kv_write_args{*s, *op});
}

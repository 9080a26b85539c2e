#include "ops/cuda/pack.cuh"

#include "ops/cuda/collective.cuh"

enum { WARPS = 8 };

struct pack_args {
    pack_source from;
    packed_vectors to;
    int warps_per_vector; /* 1 or WARPS */
};

/* This lane's piece of a span: two columns from each of four quarters. */
struct piece {
    float4 low, high;
};

DEVICE piece read_piece(const float *x, int col, int cols) {
    float2 pair[4];
#pragma unroll
    for (int t = 0; t < 4; t++)
        pair[t] = col + 64 * t < cols ? *(const float2 *)(x + col + 64 * t) : make_float2(0, 0);
    return {make_float4(pair[0].x, pair[0].y, pair[1].x, pair[1].y),
            make_float4(pair[2].x, pair[2].y, pair[3].x, pair[3].y)};
}

DEVICE piece input_piece(const pack_source &from, int64_t offset, int span) {
    const int col = span * SPAN_COLS + 2 * lane_id();
    const piece x = read_piece(from.x + offset, col, from.cols);
    if (!from.up) return x;
    const piece up = read_piece(from.up + offset, col, from.cols);
    return {swiglu4(x.low, up.low, from.clamp), swiglu4(x.high, up.high, from.clamp)};
}

DEVICE uint32_t largest_in(const piece &p) {
    return max(magnitude_bits(p.low), magnitude_bits(p.high));
}

/* A warp keeps its first span in registers, and reads any others a second time, from the cache. */
static __global__ void __launch_bounds__(WARPS *WARP) pack_kernel(KERNEL_PARAMETERS(pack_args)) {
    begin_kernel(stamp);
    const pack_source &from = a.from;
    const int index = (blockIdx.x * WARPS + warp_id()) / a.warps_per_vector,
              first_span = warp_id() % a.warps_per_vector;
    if (index >= (from.list ? *from.listed : from.vectors)) return;
    const int vector = from.list ? from.list[index] : index;
    const int64_t offset =
        (int64_t)(vector / from.heads) * from.x_stride + vector % from.heads * from.head_stride;

    piece p = input_piece(from, offset, first_span);
    uint32_t largest = largest_in(p);
#pragma unroll 4
    for (int span = first_span + a.warps_per_vector; span < a.to.spans; span += a.warps_per_vector)
        largest = max(largest, largest_in(input_piece(from, offset, span)));
    largest = a.warps_per_vector > 1 ? block_reduce(largest, larger_value())
                                     : __reduce_max_sync(ALL_LANES, largest);

    const f16_range range = f16_range_for(largest);
    if (first_span == 0 && lane_id() == 0) a.to.restore[vector] = range.restore;
    for (int span = first_span; span < a.to.spans; span += a.warps_per_vector) {
        if (span != first_span) p = input_piece(from, offset, span);
        const uint2 low = to_f16x4(p.low * range.shrink), high = to_f16x4(p.high * range.shrink);
        a.to.pieces[((int64_t)vector * a.to.spans + span) * WARP + lane_id()] =
            make_uint4(low.x, low.y, high.x, high.y);
    }
}

packed_vectors pack_vectors(cuda_backend *cuda, const pack_source &source, arena *scratch) {
    pack_args a = {source};
    a.to.spans = CEIL_DIV(source.cols, SPAN_COLS);
    a.to.pieces = ARENA_ARRAY(scratch, uint4, (int64_t)source.vectors * a.to.spans * WARP);
    a.to.restore = ARENA_ARRAY(scratch, float, source.vectors);
    assert(scratch->used_bytes <= cuda->scratch_bytes &&
           (int64_t)source.vectors * a.to.spans * WARP <= UINT32_MAX);
    a.warps_per_vector = a.to.spans >= WARPS ? WARPS : 1;
    launch(cuda, pack_kernel, {dim3(CEIL_DIV(source.vectors, WARPS / a.warps_per_vector)), WARPS * WARP, 0},
           a);
    return a.to;
}

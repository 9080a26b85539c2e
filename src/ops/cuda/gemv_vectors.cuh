/* gemv_vectors.cuh - how a block brings its vectors into shared memory, in the form that gemv_tile.cuh
 * multiplies. Each 32 values become 16-bit integers with a scale of their own, so any range is safe. For a
 * float matrix they stay as they are. */
#ifndef SLUICE_OPS_CUDA_GEMV_VECTORS_CUH
#define SLUICE_OPS_CUDA_GEMV_VECTORS_CUH

#include "ops/cuda/gemv_work.cuh"

enum { QUARTER_COLS = SPAN_COLS / 4 };

/* Which quarter of a stripe's spans lane t of a way has. The lanes of a way share one span, unless the format
 * would then have them all read the same banks: there each takes the same quarter of another span. */
DEVICE int quarter_of(quant_type type, int way_shift, int way, int t) {
    const int bytes = span_bytes(type);
    if (1 << way_shift < MOST_WAYS || is_float_type(type) || has_short_blocks(type) ||
        has_aligned_blocks(type))
        return 4 * way + t;
    return 4 * (bytes % 4 == 0 ? t + (way & 1) * 4 : 2 * t + (way & 1)) + (way >> 1);
}

/* ---- One span. Lane l brings eight values, from 8 * (l % 8) on, of the quarter that lane t = l / 8 has. */

struct eight_values {
    float4 low, high;
};

struct __align__(16) staged_group {
    float scale;             /* -0 past the vector's end */
    float whole_sum, sum[2]; /* of the integers: of all, and of each 16 */
};

struct staged_span {
    uint4 bytes[2][2][8];     /* [h][16 of the group's values][2t, and 1 for the low bytes] */
    staged_group group[2][4]; /* [h][t] */
};
static_assert(sizeof(staged_span) == staged_bytes(QUANT_Q8_0), "as the launcher counts it");

/* Adding 1.5 * 2^23 rounds to an integer in the low bits, and a further 128 makes the high byte right for a
 * signed low byte. */
DEVICE void stage_integers(const eight_values &in, bool inside, bool iq2_order, staged_span &out) {
    constexpr float LARGEST = 127 * 256, ROUNDER = 0x1.8p23f + 128;
    const int lane = lane_id(), t = lane / 8, h = lane / 4 % 2;
    const float x[8] = {in.low.x, in.low.y, in.low.z, in.low.w, in.high.x, in.high.y, in.high.z, in.high.w};
    float largest = 1e-30f;
#pragma unroll
    for (int i = 0; i < 8; i++) largest = max_or_nan(largest, fabsf(x[i]));
    largest = warp_reduce<4>(largest, [](float p, float q) { return max_or_nan(p, q); });

    const float to_integer = __fdividef(LARGEST, largest);
    uint32_t bits[8], pair[4], total = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) total += bits[i] = __float_as_uint(fmaf(x[i], to_integer, ROUNDER));
#pragma unroll
    for (int i = 0; i < 4; i++)
        pair[i] = iq2_order ? permute_bytes(bits[IQ2_ORDER >> 8 * i & 7], bits[IQ2_ORDER >> (8 * i + 4) & 7],
                                            0x5140)
                            : permute_bytes(bits[2 * i], bits[2 * i + 1], 0x5140);
    uint2 *to = (uint2 *)&out.bytes[h][lane / 2 % 2][2 * t] + lane % 2;
    to[0] = make_uint2(permute_bytes(pair[0], pair[1], 0x7632), permute_bytes(pair[2], pair[3], 0x7632));
    to[2] = make_uint2(permute_bytes(pair[0], pair[1], 0x5410) ^ 0x80808080,
                       permute_bytes(pair[2], pair[3], 0x5410) ^ 0x80808080);

    const float sum = warp_sum<2>((float)(int)(total - 8 * __float_as_uint(ROUNDER)));
    const float other = __shfl_xor_sync(ALL_LANES, sum, 2);
    if (lane % 4 == 0)
        out.group[h][t] = {inside ? largest * (1 / LARGEST) : -0.0f, sum + other, {sum, other}};
}

DEVICE void stage_floats(const eight_values &in, float4 *out) {
    out[lane_id()] = in.low, out[WARP + lane_id()] = in.high;
}

/* ---- A patch's spans. The warps of a way share its spans, which lie as [stripe][vector]. */

DEVICE uint8_t *staged_spans(const gemv_args &a, const gemv_job &job, int way, int span_bytes) {
    return dynamic_shared() + job.layout.staged_at + way * job.layout.staged_stripes * a.vectors * span_bytes;
}

enum { AT_ONCE = 4 }; /* spans whose reads a warp overlaps */

/* The next span that a warp prepares. */
struct staging {
    uint8_t *to;
    int col; /* this lane's first */
    int v;   /* its vector; past the last, it is in a later stripe */
};

DEVICE eight_values load8(const float *from, bool inside) {
    return inside ? eight_values{load4(from), load4(from + 4)} : eight_values{splat4(0), splat4(0)};
}

/* Prepares SPANS of this warp's spans, or as many as are `left` for its way. Their reads overlap. */
template <int SPANS, bool SWIGLU>
DEVICE void stage_some(const gemv_job &job, const matrix_work &work, staging &next, int left) {
    const int sets = 1 << (job.layout.warp_shift - job.layout.way_shift);
    eight_values x[SPANS] = {}, up[SPANS] = {};
    bool inside[SPANS] = {};
#pragma unroll
    for (int i = 0; i < SPANS; i++) {
        if (i * sets >= left) break;
        for (; next.v >= work.vectors; next.v -= work.vectors) next.col += SPAN_COLS << job.layout.way_shift;
        const int at = __shfl_sync(ALL_LANES, work.x_offset, next.v) + next.col;
        inside[i] = next.col < job.cols;
        x[i] = load8(job.x + at, inside[i]);
        if (SWIGLU) up[i] = load8(job.up + at, inside[i]);
        next.v += sets;
    }
#pragma unroll
    for (int i = 0; i < SPANS; i++) {
        if (i * sets >= left) break;
        if (SWIGLU)
            x[i] = {swiglu4(x[i].low, up[i].low, job.clamp), swiglu4(x[i].high, up[i].high, job.clamp)};
        if (is_float_type(job.type))
            stage_floats(x[i], (float4 *)next.to);
        else
            stage_integers(x[i], inside[i], is_iq2_type(job.type), *(staged_span *)next.to);
        next.to += sets * staged_bytes(job.type);
    }
}

DEVICE void stage_vectors(const gemv_job &job, const matrix_work &work, staging next, const patch &part) {
    const int set_shift = job.layout.warp_shift - job.layout.way_shift;
    const auto sync_way = [&] {
        set_shift > 0 ? sync_first_warps(1 << job.layout.warp_shift) : __syncwarp();
    };
    next.col += part.first_stripe * SPAN_COLS << job.layout.way_shift;
    if (part.first_stripe > 0) sync_way();
    for (int left = part.stripes * work.vectors - next.v; left > 0;
         left -= (job.up ? AT_ONCE / 2 : AT_ONCE) << set_shift)
        if (job.up)
            stage_some<AT_ONCE / 2, true>(job, work, next, left);
        else
            stage_some<AT_ONCE, false>(job, work, next, left);
    sync_way();
}

#endif

/* matvec_tile.cuh - one warp's product of a tile of weights and a span of each vector.
 *
 * Weights are decoded only as far as bytes. Each 32 values of a vector become 16-bit integers with a scale of
 * their own, so any range is safe, and their high and low bytes are two columns of an integer tensor-core
 * product. The four lanes that share a row hold different groups with different scales, so they must not be
 * summed yet: lane t's values stand in columns 2t and 2t + 1 alone, and those are the results that it gets.
 *
 * Float matrices, the router's among them, are multiplied in f32. */
#ifndef SLUICE_BACKEND_CUDA_MATVEC_TILE_CUH
#define SLUICE_BACKEND_CUDA_MATVEC_TILE_CUH

#include "backend/cuda/matvec.cuh"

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

/* ---- The codebook, at the start of shared memory */

constexpr __host__ __device__ int book_copies(quant_type type) {
    return book_entries(type) > 0 ? BOOK_WORDS / book_entries(type) : 1;
}

/* The block's first FEW_WARPS warps call. */
DEVICE void spread_codebook(const codebooks *books, quant_type type) {
    constexpr int THREADS = FEW_WARPS * WARP, OWN = BOOK_WORDS / 4 / THREADS;
    const uint4 *head = (const uint4 *)((const uint8_t *)books + codebook_of(type).offset);
    uint4 *to = (uint4 *)dynamic_shared();
    if (threadIdx.x == 0) *to = *head;
    const int entries = book_entries(type);
    if (entries == 0) return;
    uint32_t word[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++)
        word[i] = ((const uint32_t *)(head + 1))[(i * THREADS + threadIdx.x) * entries / (BOOK_WORDS / 4)];
#pragma unroll
    for (int i = 0; i < OWN; i++)
        to[1 + i * THREADS + threadIdx.x] = make_uint4(word[i], word[i], word[i], word[i]);
}

/* ---- Vectors. Lane l brings eight values, from 8 * (l % 8) on, of the quarter that lane t = l / 8 has. */

struct eight_values {
    float4 low, high;
};

struct staged_span {
    uint4 bytes[2][2][8]; /* [h][16 of the group's values][2t, and 1 for the low bytes] */
    struct __align__(16) {
        float scale;             /* -0 past the vector's end */
        float whole_sum, sum[2]; /* of the integers: of all, and of each 16 */
    }
    group[2][4]; /* [h][t] */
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
        pair[i] = iq2_order
                      ? pick_bytes(bits[IQ2_ORDER >> 8 * i & 7], bits[IQ2_ORDER >> (8 * i + 4) & 7], 0x5140)
                      : pick_bytes(bits[2 * i], bits[2 * i + 1], 0x5140);
    uint2 *to = (uint2 *)&out.bytes[h][lane / 2 % 2][2 * t] + lane % 2;
    to[0] = make_uint2(pick_bytes(pair[0], pair[1], 0x7632), pick_bytes(pair[2], pair[3], 0x7632));
    to[2] = make_uint2(pick_bytes(pair[0], pair[1], 0x5410) ^ 0x80808080,
                       pick_bytes(pair[2], pair[3], 0x5410) ^ 0x80808080);

    const float sum = warp_sum<2>((float)(int)(total - 8 * __float_as_uint(ROUNDER)));
    const float other = __shfl_xor_sync(ALL_LANES, sum, 2);
    if (lane % 4 == 0)
        out.group[h][t] = {inside ? largest * (1 / LARGEST) : -0.0f, sum + other, {sum, other}};
}

DEVICE void stage_floats(const eight_values &in, float4 *out) {
    out[lane_id()] = in.low, out[WARP + lane_id()] = in.high;
}

/* ---- Products. Each adds to a warp's sums[TILE_ROWS] for a vector, or begins them. */

/* What a lane has of a tile: groups h of rows g and g + 8. */
template <quant_type TYPE>
struct integer_tile {
    typedef group<TYPE> format;
    uint2 q[2][2][4]; /* [h][row][i] */
    float scale[2][2][format::SCALES], offset[2][2][format::SCALES];

    MEMBER integer_tile(span_view upper, span_view lower, int quarter, const book_view &book) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int h = i / 2, r = i % 2;
            const format weights(r ? lower : upper, quarter, h, book);
#pragma unroll
            for (int k = 0; k < 4; k++) q[h][r][k] = quickest_eight(weights, k);
#pragma unroll
            for (int k = 0; k < format::SCALES; k++) {
                scale[h][r][k] = weights.scale[k];
                if (format::HAS_OFFSET)
                    offset[h][r][k] = fmaf(weights.scale[k], -format::ZERO, weights.offset[k]);
            }
        }
    }

    /* `x` is zero in the lanes that hold no part of a vector, and stays so. */
    template <int HALVES>
    MEMBER void multiply(const staged_span &staged, uint4 (&x)[HALVES][2], bool begins, float *sums) const {
        const int g = lane_id() / 4, t = lane_id() % 4;
        sums += g + t % 2 * 8;
        const float before = begins ? 0 : *sums;
        float total[2] = {0, 0};
#pragma unroll
        for (int h = 0; h < 2; h++) {
            if (g / 2 == t)
                x[h % HALVES][0] = staged.bytes[h][0][g], x[h % HALVES][1] = staged.bytes[h][1][g];
            const auto about = staged.group[h][t];
            const uint32_t outside = __float_as_int(about.scale) >> 31; /* the weights there are any bits */
            int32_t c[format::SCALES][4] = {};
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma_bytes(c[i * format::SCALES / 4], q[h][0][i].x, q[h][1][i].x, q[h][0][i].y, q[h][1][i].y,
                          i % 2 ? x[h % HALVES][i / 2].z : x[h % HALVES][i / 2].x,
                          i % 2 ? x[h % HALVES][i / 2].w : x[h % HALVES][i / 2].y);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float own = 0;
#pragma unroll
                for (int k = 0; k < format::SCALES; k++) {
                    const float sum = format::SCALES == 1 ? about.whole_sum : about.sum[k];
                    float product = (float)(c[k][2 * r] * 256 + c[k][2 * r + 1]);
                    if (format::ZERO != 0 && !format::HAS_OFFSET) product = fmaf(sum, -format::ZERO, product);
                    own = fmaf(scale[h][r][k], product, own);
                    if (format::HAS_OFFSET) own = fmaf(offset[h][r][k], sum, own);
                }
                total[r] = fmaf(__uint_as_float(__float_as_uint(own) & ~outside), about.scale, total[r]);
            }
        }
        /* Even lanes gather row g, and odd ones row g + 8. */
        float own =
            (t % 2 ? total[1] : total[0]) + __shfl_xor_sync(ALL_LANES, t % 2 ? total[0] : total[1], 1);
        own += __shfl_xor_sync(ALL_LANES, own, 2);
        if (t < 2) *sums = before + own;
    }
};

/* A lane has eight columns of each row. */
template <quant_type TYPE>
struct float_tile {
    eight_values w[FLOAT_TILE_ROWS];

    DEVICE float4 widen(uint32_t low, uint32_t high) {
        if (TYPE == QUANT_F16)
            return make_float4(f16_to_float((uint16_t)low), f16_to_float(low >> 16),
                               f16_to_float((uint16_t)high), f16_to_float(high >> 16));
        return make_float4(__uint_as_float(low << 16), __uint_as_float(low & 0xffff0000),
                           __uint_as_float(high << 16), __uint_as_float(high & 0xffff0000));
    }

    MEMBER float_tile(const uint8_t *own, int pitch, bool inside) {
#pragma unroll
        for (int r = 0; r < FLOAT_TILE_ROWS; r++, own += pitch) {
            w[r] = {splat4(0), splat4(0)};
            if (!inside) continue;
            const uint4 bits = *(const uint4 *)own;
            w[r] = TYPE == QUANT_F32 ? *(const eight_values *)own
                                     : eight_values{widen(bits.x, bits.y), widen(bits.z, bits.w)};
        }
    }

    MEMBER void multiply(const float4 *staged, bool begins, float *sums) const {
        const int lane = lane_id();
        float row[FLOAT_TILE_ROWS];
#pragma unroll
        for (int r = 0; r < FLOAT_TILE_ROWS; r++)
            row[r] = dot4(w[r].high, staged[WARP + lane], dot4(w[r].low, staged[lane]));
        const float own = warp_sum_of_each(row);
        if (lane % 8 == 0) sums[lane / 8] = (begins ? 0 : sums[lane / 8]) + own;
    }
};

#endif

/* matvec_tile.cuh - one warp's product of a tile of weights and a span of each vector.
 *
 * Weights are decoded only as far as bytes. The high and low bytes of a vector's integers are two columns of
 * an integer tensor-core product. The four lanes that share a row hold different groups with different
 * scales, so they must not be summed yet: lane t's values stand in columns 2t and 2t + 1 alone, and those are
 * the results that it gets.
 *
 * Float matrices, the router's among them, are multiplied in f32. */
#ifndef SLUICE_BACKEND_CUDA_MATVEC_TILE_CUH
#define SLUICE_BACKEND_CUDA_MATVEC_TILE_CUH

#include "backend/cuda/matvec_vectors.cuh"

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
        if (TYPE == QUANT_F16) return from_f16x4(low, high);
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

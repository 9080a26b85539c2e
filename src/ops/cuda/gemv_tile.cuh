/* gemv_tile.cuh - one warp's product of a tile of weights and a span of each vector.
 *
 * Weights are decoded only as far as bytes. The high and low bytes of a vector's integers are two columns of
 * an integer tensor-core product. The four lanes that share a row hold different groups with different
 * scales, so they must not be summed yet: lane t's values stand in columns 2t and 2t + 1 alone, and those are
 * the results that it gets.
 *
 * Float matrices, the router's among them, are multiplied in f32. */
#ifndef SLUICE_OPS_CUDA_GEMV_TILE_CUH
#define SLUICE_OPS_CUDA_GEMV_TILE_CUH

#include "ops/cuda/gemv_vectors.cuh"

/* ---- The codebook */

DEVICE uint8_t *shared_book(void) {
    return dynamic_shared() + sizeof(ring_barriers);
}

/* The block's first FEW_WARPS warps call. */
DEVICE void spread_codebook(const codebooks *books, quant_type type) {
    constexpr int THREADS = FEW_WARPS * WARP, OWN = MOST_BOOK_WORDS / 4 / THREADS;
    const uint4 *head = (const uint4 *)((const uint8_t *)books + codebook_of(type).offset);
    uint4 *to = (uint4 *)shared_book();
    if (threadIdx.x == 0) *to = *head;
    const int entries = book_entries(type),
              shift = __ffs(book_copies(type)) - 3; /* from a store to its entry */
    if (entries == 0) return;
    uint32_t word[OWN];
#pragma unroll
    for (int i = 0; i < OWN; i++)
        word[i] = ((const uint32_t *)(head + 1))[min((i * THREADS + (int)threadIdx.x) >> shift, entries - 1)];
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (i * THREADS < entries << shift)
            to[1 + i * THREADS + threadIdx.x] = make_uint4(word[i], word[i], word[i], word[i]);
}

/* ---- Products. Each adds to a warp's sums[TILE_ROWS] for a vector. */

/* A lane's part of the products of rows g and g + 8. Gathering them is a long wait with little to do, so it
 * is done during the next product. */
struct lane_totals {
    bool odd, stores;
    float of_row[2];
    float *sum; /* even lanes gather row g, and odd ones row g + 8 */

    MEMBER float new_sum(void) const {
        const float own =
            (odd ? of_row[1] : of_row[0]) + __shfl_xor_sync(ALL_LANES, odd ? of_row[0] : of_row[1], 1);
        return (stores ? *sum : 0) + (own + __shfl_xor_sync(ALL_LANES, own, 2));
    }

    MEMBER void store(float value) const {
        if (stores) *sum = value;
    }
};

/* A lane's part of a staged span. `bytes` is zero in the lanes that hold none, and stays so. Each group
 * takes the registers of the one before. */
struct vector_reader {
    uint4 bytes[2] = {};
    const uint8_t *own_bytes, *own_group; /* in the warp's first span */
    bool has_bytes;

    MEMBER vector_reader(const staged_span &first, int lane)
        : own_bytes(held((const uint8_t *)&first.bytes[0][0][lane >> 2])),
          own_group(held((const uint8_t *)&first.group[0][lane & 3])),
          has_bytes(held(lane >> 3 ^ (lane & 3)) == 0) {}

    /* Group h of the span that lies `offset` bytes on. */
    MEMBER staged_group read(int offset, int h) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (has_bytes) bytes[i] = ((const uint4 *)(own_bytes + offset))[16 * h + 8 * i];
        return ((const staged_group *)(own_group + offset))[4 * h];
    }
};

/* What a lane has of a tile: groups h of rows g and g + 8. */
template <quant_type TYPE>
struct integer_tile {
    typedef quickest_group<TYPE> format;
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

    /* Or the compiler may decode again for each further vector. */
    MEMBER void hold(void) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint2 &eight = q[i / 8][i / 4 % 2][i % 4];
            eight = make_uint2(held((int)eight.x), held((int)eight.y));
        }
    }

    MEMBER void multiply(vector_reader &vector, int span_offset, float (&total)[2]) const {
        total[0] = total[1] = 0;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const staged_group about = vector.read(span_offset, h);
            const uint4(&x)[2] = vector.bytes;
            const bool inside = __float_as_int(about.scale) >= 0; /* elsewhere the weights are any bits */
            int32_t c[format::SCALES][4] = {};
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma_bytes(c[i * format::SCALES / 4], q[h][0][i].x, q[h][1][i].x, q[h][0][i].y, q[h][1][i].y,
                          i % 2 ? x[i / 2].z : x[i / 2].x, i % 2 ? x[i / 2].w : x[i / 2].y);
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
                if (inside) total[r] = fmaf(own, about.scale, total[r]);
            }
        }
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

    MEMBER void multiply(const float4 *staged, float *sums) const {
        const int lane = lane_id();
        float row[FLOAT_TILE_ROWS];
#pragma unroll
        for (int r = 0; r < FLOAT_TILE_ROWS; r++)
            row[r] = dot4(w[r].high, staged[WARP + lane], dot4(w[r].low, staged[lane]));
        const float own = warp_sum_of_each(row);
        if (lane % 8 == 0) sums[lane / 8] += own;
    }
};

#endif

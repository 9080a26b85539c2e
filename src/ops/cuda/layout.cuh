/* layout.cuh - where a block-quantised matrix's bits lie on a GPU. repack.cu puts them there.
 *
 * A band of 16 rows keeps its place and its size. Within it the bytes are in tiles of 16 x 256 weights, one
 * after the other. Lane (g, t) of a warp, with g = lane / 4 and t = lane % 4, multiplies a quarter of rows g
 * and g + 8: columns 64t to 64t + 63. A tile is ordered so that each lane takes its own bits in a few aligned
 * loads, and no two lanes meet in a bank of shared memory:
 *
 *     | 16 bytes of lane 0, of lane 1, ... | the next 16 of each | ... | 8 | 4 | 2 | 1 | header of each g |
 *
 * A plane narrower than 16 bytes is there if that is a binary digit of a lane's size. The header holds the
 * f16 scales, which a row's four lanes share. blocks.cuh says what the bits mean. In the formats of bit
 * planes those four lanes' 16 bytes are shuffled, so that one quarter of all rows can also be read without a
 * conflict.
 *
 * A row of blocks of 32 may end inside a tile. So there each 32 columns are planes of their own, eight lanes
 * wide, and the band's last tile is only as long as it has columns. */
#ifndef SLUICE_OPS_CUDA_LAYOUT_CUH
#define SLUICE_OPS_CUDA_LAYOUT_CUH

#include "ops/cuda/formats.cuh"

enum { TILE_ROWS = BAND_ROWS, QUARTER_COLS = SPAN_COLS / 4 };

constexpr __host__ __device__ int tile_bytes(quant_type type) {
    return is_float_type(type) ? 0 : TILE_ROWS * span_bytes(type);
}

constexpr __host__ __device__ int64_t band_bytes(quant_type type, int cols) {
    return (int64_t)(cols / GROUP_COLS) * (tile_bytes(type) / (SPAN_COLS / GROUP_COLS));
}

/* Of a row's span: d, and dmin where there are minimums. */
constexpr __host__ __device__ int header_bytes(quant_type type) {
    return has_short_blocks(type) ? 0 : has_minimums(type) ? 4 : 2;
}

/* What a lane has in one set of planes. The header follows in whole words, with row g in their low halves. */
template <quant_type TYPE>
struct lane_bits {
    static constexpr bool SHORT = has_short_blocks(TYPE);
    static constexpr int LANES = SHORT ? 8 : WARP, HEADER_WORDS = header_bytes(TYPE) / 2,
                         BYTES = (span_bytes(TYPE) - header_bytes(TYPE)) / (SHORT ? 4 : 2),
                         HEADER = CEIL_DIV(BYTES, 4), WORDS = HEADER + HEADER_WORDS;
    uint32_t word[WORDS];

    /* For an index that will be constant after unrolling. Written as a subscript, it can put a structure that
     * holds the index too in local memory. */
    MEMBER uint32_t operator[](int index) const {
#ifdef __CUDA_ARCH__
        uint32_t found = 0;
#pragma unroll
        for (int i = 0; i < WORDS; i++) found = i == index ? word[i] : found;
        return found;
#else
        return word[index];
#endif
    }

    /* Bits `at` to `at` + `width` - 1, counted through all the words. */
    MEMBER uint32_t field(int at, int width) const {
        const uint32_t low = (*this)[at / 32], high = at % 32 + width > 32 ? (*this)[at / 32 + 1] : 0;
        return __funnelshift_r(low, high, at % 32) & ((1u << width) - 1);
    }

    /* Calls visit(offset in the tile, first byte among the lane's own, size) for each of its parts. With
     * blocks of 32 they are those of the quarter's half h. */
    template <typename Visit>
    DEVICE void each_part(int lane, int h, Visit visit) {
        const int g = lane >> 2, t = lane & 3;
        const int start = SHORT ? (2 * t + h) * LANES * BYTES : 0,
                  place = SHORT ? (g + t * (2 - BYTES)) & 7 : lane, /* turned, for the banks' sake */
            wide_place = !SHORT && has_bit_planes(TYPE) ? lane ^ lane >> 3 : place;
#pragma unroll
        for (int at = 0; at < BYTES / 16 * 16; at += 16) visit(start + at * LANES + 16 * wide_place, at, 16);
#pragma unroll
        for (int size = 8; size > 0; size /= 2) {
            const int at = BYTES & -2 * size;
            if (BYTES & size) visit(start + at * LANES + size * place, at, size);
        }
        if (HEADER_WORDS > 0) visit(BYTES * LANES + 4 * HEADER_WORDS * g, 4 * HEADER, 4 * HEADER_WORDS);
    }

    /* Where one of its whole words lies in the tile. */
    DEVICE int offset_of(int index, int lane, int h) {
        int found = 0;
        each_part(lane, h, [&](int offset, int at, int size) {
            if (at <= 4 * index && 4 * index < at + size) found = offset + 4 * index - at;
        });
        return found;
    }

    MEMBER void load(const uint8_t *tile, int lane, int h) {
        each_part(lane, h, [&](int offset, int at, int size) {
            const uint8_t *from = tile + offset;
            uint32_t *to = word + at / 4;
            if (size == 16) {
                const uint4 v = *(const uint4 *)from;
                to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
            } else if (size == 8) {
                const uint2 v = *(const uint2 *)from;
                to[0] = v.x, to[1] = v.y;
            } else if (size > 1) {
                *to = size == 4 ? *(const uint32_t *)from : *(const uint16_t *)from;
            } else {
                *to = at % 4 ? *to + (*from << 16) : *from;
            }
        });
    }

    MEMBER void store(uint8_t *tile, int lane, int h) const {
        each_part(lane, h, [&](int offset, int at, int size) {
            uint8_t *to = tile + offset;
            const uint32_t *from = word + at / 4;
            if (at == 4 * HEADER && lane % 4 > 0) return;
            if (size == 16) *(uint4 *)to = make_uint4(from[0], from[1], from[2], from[3]);
            if (size == 8) *(uint2 *)to = make_uint2(from[0], from[1]);
            if (size == 4) *(uint32_t *)to = *from;
            if (size == 2) *(uint16_t *)to = (uint16_t)*from;
            if (size == 1) *to = (uint8_t)(*from >> at % 4 * 8);
        });
    }
};

/* All that a lane needs for half h of its quarter. Calls that differ only in h share their loads. */
template <quant_type TYPE>
DEVICE lane_bits<TYPE> load_bits(const uint8_t *tile, int lane, int h) {
    lane_bits<TYPE> bits;
    bits.load(tile, lane, h);
    return bits;
}

#endif

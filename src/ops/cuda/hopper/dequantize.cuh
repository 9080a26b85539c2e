/* dequantize.cuh - half_group, quicker for the commonest codebook formats and with the same bits.
 *
 * With few rows, a GEMM's time is that of the instructions that dequantise its weights. Hopper has the shared
 * memory to hold these formats' codebooks as f16, so that a pair of weights needs only its signs and its
 * scale. Each entry is repeated across all the banks, and no two lanes of a load collide. */
#ifndef SLUICE_OPS_CUDA_HOPPER_DEQUANTIZE_CUH
#define SLUICE_OPS_CUDA_HOPPER_DEQUANTIZE_CUH

#include "ops/cuda/tiles.cuh"

/* Group 2t + h of a span. Every thread of the block calls fill_table(), which may start copies. */
template <quant_type TYPE>
struct dequantizer : half_group<TYPE> {
    static constexpr int TABLE_BYTES = codebook_of(TYPE).bytes;
    static constexpr bool IS_COMPACT = false; /* whether it takes only a few registers */

    DEVICE void fill_table(uint8_t *table, const codebooks *books) {
        fetch_codebook(table, books, codebook_of(TYPE));
    }

    MEMBER dequantizer(span_view span, int t, int h, const uint8_t *table)
        : half_group<TYPE>(group<TYPE>(span, t, h, book_view(TYPE, table))) {}
};

enum { ENTRY_BYTES = 128 }; /* with its copies */

/* A thread writes all copies of its own entry. Neighbours begin in different banks. */
DEVICE void store_entry(uint8_t *table, uint4 entry) {
#pragma unroll
    for (int i = 0; i < 8; i++) ((uint4 *)table)[8 * threadIdx.x + (threadIdx.x + i) % 8] = entry;
}

template <int ENTRIES>
DEVICE void fill_iq2_table(uint8_t *table, const codebook<ENTRIES> &book) {
    if (threadIdx.x >= ENTRIES) return;
    const uint32_t choices = book.entry[threadIdx.x];
    float weight[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        weight[IQ2_ORDER >> 4 * i & 7] = (uint8_t)(IQ2_LEVELS >> 8 * (choices >> 4 * i & 7));
    store_entry(table, make_uint4(f16x2_pack(weight[0], weight[1]), f16x2_pack(weight[2], weight[3]),
                                  f16x2_pack(weight[4], weight[5]), f16x2_pack(weight[6], weight[7])));
}

/* This lane's copy of the entry whose number is byte k of `word`. */
template <typename Entry>
DEVICE Entry entry_by_byte(const uint8_t *table, uint32_t word, int k) {
    const uint32_t own = threadIdx.x * sizeof(Entry) % ENTRY_BYTES;
    return *(const Entry *)(table + __dp4a(word, (uint32_t)ENTRY_BYTES << 8 * k, own));
}

/* One half of a pair, twice. Written like this, it becomes a modifier of the instruction that uses it. */
DEVICE f16x2 broadcast_half(f16x2 pair, bool high) {
    f16x2 lows, highs;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; mov.b32 %0, {l, l}; mov.b32 %1, {h, h}; }"
        : "=r"(lows), "=r"(highs)
        : "r"(pair));
    return high ? highs : lows;
}

/* odd_scale() in f16, from a step under the byte 0x64. Only the last product rounds, as there. */
DEVICE f16x2 odd_scales(span_view span, f16x2 steps, float low_place, float high_place, float unit) {
    const f16x2 slope = f16x2_pack(2 * unit / low_place, 2 * unit / high_place),
                start = f16x2_pack(unit - 2048 * unit / low_place, unit - 2048 * unit / high_place);
    return f16x2_mul(f16x2_fma(steps, slope, start), broadcast_half(span.field<uint16_t>(0), false));
}

/* Eight weights, whose seven stored signs begin at bit FIRST of `signs`; its other bits are 0. A product with
 * two copies of them, 15 apart, moves two at a time to the tops of a pair. */
template <int FIRST>
DEVICE uint4 signed_and_scaled(uint4 magnitudes, uint32_t signs, f16x2 scale) {
    constexpr uint32_t COPIES = 0x40008000 >> FIRST;
    const auto pair = [&](f16x2 m, uint32_t tops) { return f16x2_mul(m ^ (tops & 0x80008000), scale); };
    return make_uint4(pair(magnitudes.x, signs * COPIES), pair(magnitudes.y, signs * (COPIES >> 2)),
                      pair(magnitudes.z, signs * (COPIES >> 4)),
                      pair(magnitudes.w, (signs << (9 - FIRST)) + ((uint32_t)__popc(signs) << 31)));
}

/* The word of 4 x 7 signs under a scale nibble that ends a group of IQ2_XXS or IQ3_XXS. */
struct signs_and_scale {
    uint32_t word;
    f16x2 scale;

    MEMBER signs_and_scale(span_view span, uint32_t bits, float unit)
        : word(bits),
          scale(odd_scales(span, broadcast_half(__funnelshift_r(bits, 0x640, 28), false), 1, 1, unit)) {}

    MEMBER uint4 apply(uint4 magnitudes, int i) const {
        const uint32_t two = i < 2 ? word << 2 : word >> 12;
        return i % 2 ? signed_and_scaled<9>(magnitudes, two & 0xfe00, scale)
                     : signed_and_scaled<2>(magnitudes, two & 0x1fc, scale);
    }
};

template <>
struct dequantizer<QUANT_IQ2_XXS> {
    static constexpr int TABLE_BYTES = 256 * ENTRY_BYTES;
    static constexpr bool IS_COMPACT = true;
    const uint8_t *table;
    group<QUANT_IQ2_XXS> fields;
    signs_and_scale rest;

    DEVICE void fill_table(uint8_t *table, const codebooks *books) {
        fill_iq2_table(table, books->iq2_xxs);
    }

    MEMBER dequantizer(span_view span, int t, int h, const uint8_t *table)
        : table(table), fields(span, t, h, book_view(QUANT_IQ2_XXS, table)),
          rest(span, fields.word[1], 0.125f) {}

    MEMBER uint4 eight(int i) const {
        return rest.apply(entry_by_byte<uint4>(table, fields.word[0], i), i);
    }
};

template <>
struct dequantizer<QUANT_IQ2_XS> {
    static constexpr int TABLE_BYTES = 512 * ENTRY_BYTES;
    static constexpr bool IS_COMPACT = true;
    const uint8_t *table;
    group<QUANT_IQ2_XS> fields;
    f16x2 scales;

    DEVICE void fill_table(uint8_t *table, const codebooks *books) {
        fill_iq2_table(table, books->iq2_xs);
    }

    MEMBER dequantizer(span_view span, int t, int h, const uint8_t *table)
        : table(table), fields(span, t, h, book_view(QUANT_IQ2_XS, table)) {
        const f16x2 both_steps = permute_bytes(span.field<uint16_t>(66 + 2 * t), 0x64, 0x4040 + 0x101 * h);
        scales = odd_scales(span, both_steps & 0xfff0ff0f, 1, 16, 0.125f);
    }

    MEMBER uint4 eight(int i) const {
        const uint32_t two = fields.codes[i / 2], own = threadIdx.x * sizeof(uint4) % ENTRY_BYTES;
        const uint4 magnitudes =
            *(const uint4 *)(table + __dp2a_lo(two & 0x01ff01ff, (uint32_t)ENTRY_BYTES << i % 2 * 8, own));
        const f16x2 scale = broadcast_half(scales, i / 2);
        return i % 2 ? signed_and_scaled<0>(magnitudes, two >> 25, scale)
                     : signed_and_scaled<9>(magnitudes, two & 0xfe00, scale);
    }
};

template <>
struct dequantizer<QUANT_IQ3_XXS> {
    static constexpr int ENTRIES = 256, TABLE_BYTES = ENTRIES * ENTRY_BYTES;
    static constexpr bool IS_COMPACT = true;
    const uint8_t *table;
    group<QUANT_IQ3_XXS> fields;
    signs_and_scale rest;

    DEVICE void fill_table(uint8_t *table, const codebooks *books) {
        if (threadIdx.x >= ENTRIES) return;
        const uint32_t four = books->iq3_xxs.entry[threadIdx.x];
        const f16x2 low = f16x2_pack(byte_of(four, 0), byte_of(four, 1)),
                    high = f16x2_pack(byte_of(four, 2), byte_of(four, 3));
        store_entry(table, make_uint4(low, high, low, high));
    }

    MEMBER dequantizer(span_view span, int t, int h, const uint8_t *table)
        : table(table), fields(span, t, h, book_view(QUANT_IQ3_XXS, table)),
          rest(span, fields.signs[0], 0.25f) {}

    MEMBER uint4 eight(int i) const {
        const uint2 low = entry_by_byte<uint2>(table, fields.index[i / 2], i % 2 * 2),
                    high = entry_by_byte<uint2>(table, fields.index[i / 2], i % 2 * 2 + 1);
        return rest.apply(make_uint4(low.x, low.y, high.x, high.y), i);
    }
};

#endif

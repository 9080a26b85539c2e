/* blocks.cuh - the block formats, decoded in registers straight to the f16 pairs that tensor cores take.
 * Reference: quant_decode().
 *
 * A span is 256 weights of a row, and a group is 32 of those. group<TYPE>(span, t, h, book) is group
 * 2t + h, and its eight(i) is weights 8i to 8i + 7, in order. With h and i constant after unrolling, all
 * of it stays in registers. Spans of quantised types lie in shared memory, with up to four readable
 * bytes after them; float types are read where they are.
 *
 * Integers become f16 without a conversion: the byte b under the byte 0x64 is the f16 value 1024 + b. */
#ifndef SLUICE_BACKEND_CUDA_BLOCKS_CUH
#define SLUICE_BACKEND_CUDA_BLOCKS_CUH

#include "backend/cuda/device.cuh"

enum { GROUP_COLS = 32 };

/* Device copies of the tables in quant/codebooks.h. */
struct codebooks {
    uint64_t iq1[2048], iq2_xxs[256], iq2_xs[512], iq2_s[1024];
    uint32_t iq3_xxs[256], iq3_s[512];
    int8_t iq4[16];
};

struct codebook_extent {
    int offset, bytes; /* within `codebooks` */
};

constexpr __host__ __device__ codebook_extent codebook_of(quant_type type) {
#define EXTENT(member)                                                                                       \
    { (int)offsetof(codebooks, member), (int)sizeof(codebooks::member) }
    switch (type) {
    case QUANT_IQ1_S:
    case QUANT_IQ1_M: return EXTENT(iq1);
    case QUANT_IQ2_XXS: return EXTENT(iq2_xxs);
    case QUANT_IQ2_XS: return EXTENT(iq2_xs);
    case QUANT_IQ2_S: return EXTENT(iq2_s);
    case QUANT_IQ3_XXS: return EXTENT(iq3_xxs);
    case QUANT_IQ3_S: return EXTENT(iq3_s);
    case QUANT_IQ4_NL:
    case QUANT_IQ4_XS: return EXTENT(iq4);
    default: return {0, 0};
    }
#undef EXTENT
}

constexpr __host__ __device__ int span_bytes(quant_type type) {
    switch (type) {
#define SPAN_BYTES(name, id, weights, bytes)                                                                 \
    case QUANT_##name: return SPAN_COLS / (weights) * (bytes);
        QUANT_TYPES(SPAN_BYTES)
#undef SPAN_BYTES
    }
    return 0;
}

constexpr __host__ __device__ bool is_float_type(quant_type type) {
    return type == QUANT_F32 || type == QUANT_F16 || type == QUANT_BF16;
}

/* Calls visit(type_tag<TYPE>()) for the type given at run time. */
template <quant_type TYPE>
struct type_tag {
    static constexpr quant_type value = TYPE;
};

template <typename Visit>
DEVICE void visit_type(quant_type type, Visit visit) {
    switch (type) {
#define VISIT(name, id, weights, bytes)                                                                      \
    case QUANT_##name: visit(type_tag<QUANT_##name>()); break;
        QUANT_TYPES(VISIT)
#undef VISIT
    }
}

/* ---- Reading fields */

template <typename T>
DEVICE T read(const uint8_t *at) {
    return *(const T *)at;
}

/* N words from any bit address; most blocks are aligned to 2 bytes only. `more` bits may be skipped as
 * well, if that crosses no word: two calls that differ only there share their loads. */
template <int N>
DEVICE void read_words(uint32_t (&out)[N], const uint8_t *at, int bit = 0, int more = 0) {
    const int misaligned = (int)((uintptr_t)at % 4);
    bit += 8 * misaligned;
    const uint32_t *words = (const uint32_t *)(at - misaligned) + (bit >> 5);
#pragma unroll
    for (int i = 0; i < N; i++) out[i] = __funnelshift_r(words[i], words[i + 1], (bit & 31) + more);
}

DEVICE void read_aligned_words(uint32_t (&out)[8], const uint8_t *at) {
    const uint4 a = read<uint4>(at), b = read<uint4>(at + 16);
    out[0] = a.x, out[1] = a.y, out[2] = a.z, out[3] = a.w, out[4] = b.x, out[5] = b.y, out[6] = b.z,
    out[7] = b.w;
}

DEVICE float read_f16(const uint8_t *at) {
    return f16_to_float(read<uint16_t>(at));
}

DEVICE uint32_t byte_of(uint32_t word, int index) {
    return pick_bytes(word, 0, 0x4440 + index);
}

/* ---- From bytes to weights */

/* Exact below 2^23, and cheaper than a conversion. */
DEVICE float small_float(uint32_t value) {
    return __uint_as_float(0x4b000000 | value) - 0x1p23f;
}

DEVICE f16x2 both(float value) {
    return f16x2_pack(value, value);
}

DEVICE f16x2 both_low(uint32_t word) {
    return pick_bytes(word, 0, 0x1010);
}

/* The f16 pair (1024 + value, 1024 + value). */
constexpr __host__ __device__ f16x2 biased(uint32_t value) {
    return (0x6400 + value) * 0x10001;
}

/* 1024 + each of two bytes of a word. */
DEVICE f16x2 biased_pair(uint32_t word, int first, int second) {
    return pick_bytes(word, 0x64646464, 0x4040 + first + (second << 8));
}

/* Applies `finish` to 1024 + each of eight bytes, a pair at a time. */
template <typename Finish>
DEVICE uint4 each_pair(uint32_t low, uint32_t high, Finish finish) {
    return make_uint4(finish(biased_pair(low, 0, 1), 0), finish(biased_pair(low, 2, 3), 1),
                      finish(biased_pair(high, 0, 1), 2), finish(biased_pair(high, 2, 3), 3));
}

/* (byte - zero) * scale */
DEVICE uint4 scaled(uint32_t low, uint32_t high, uint32_t zero, f16x2 scale) {
    return each_pair(low, high,
                     [=](f16x2 pair, int) { return f16x2_mul(f16x2_sub(pair, biased(zero)), scale); });
}

/* (byte - zero) * scale + offset */
DEVICE uint4 affine(uint32_t low, uint32_t high, uint32_t zero, f16x2 scale, f16x2 offset) {
    return each_pair(
        low, high, [=](f16x2 pair, int) { return f16x2_fma(f16x2_sub(pair, biased(zero)), scale, offset); });
}

/* byte * scale, negated where the byte's bit in `signs` is set; bits 8 to 14 of `signs` are ignored.
 * -1024 * scale is exact, so one fused operation both removes the bias and scales. One product moves two
 * sign bits to the tops of the two halves. */
DEVICE uint4 with_signs(uint32_t low, uint32_t high, uint32_t signs, f16x2 scale) {
    const f16x2 unbias = f16x2_mul(scale, biased(0) | 0x80008000);
    return each_pair(low, high, [=](f16x2 pair, int j) {
        return f16x2_fma(pair, scale, unbias) ^ (signs * (0x40008000u >> 2 * j) & 0x80008000);
    });
}

/* Seven stored signs, and an eighth that makes the number of negative weights even. */
DEVICE uint32_t even_signs(uint32_t seven) {
    return seven + 128 * __popc(seven);
}

/* The IQ2 and IQ3_XXS scale: d * (nibble + 0.5) * unit. */
DEVICE f16x2 nibble_scale(float d, uint32_t nibble, float unit) {
    return both(d * fmaf(small_float(nibble), unit, unit / 2));
}

template <quant_type TYPE>
struct group;

#define GROUP_CONSTRUCTOR                                                                                    \
    __device__ __forceinline__ group(const uint8_t *span, int t, int h, const uint8_t *book)
#define GROUP_EIGHT __device__ __forceinline__ uint4 eight(int i) const

/* ---- Floats */

template <>
struct group<QUANT_F16> {
    const uint8_t *at;
    GROUP_CONSTRUCTOR : at(span + (2 * t + h) * 64) {}
    GROUP_EIGHT {
        return read<uint4>(at + 16 * i);
    }
};

template <>
struct group<QUANT_BF16> {
    const uint8_t *at;
    GROUP_CONSTRUCTOR : at(span + (2 * t + h) * 64) {}
    DEVICE f16x2 convert(uint32_t pair) {
        return f16x2_pack(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
    }
    GROUP_EIGHT {
        const uint4 v = read<uint4>(at + 16 * i);
        return make_uint4(convert(v.x), convert(v.y), convert(v.z), convert(v.w));
    }
};

template <>
struct group<QUANT_F32> {
    const uint8_t *at;
    GROUP_CONSTRUCTOR : at(span + (2 * t + h) * 128) {}
    GROUP_EIGHT {
        const float4 a = read<float4>(at + 32 * i), b = read<float4>(at + 32 * i + 16);
        return make_uint4(f16x2_pack(a.x, a.y), f16x2_pack(a.z, a.w), f16x2_pack(b.x, b.y),
                          f16x2_pack(b.z, b.w));
    }
};

/* ---- Blocks of 32, each after its own f16 scale. Nibble formats hold weights j and j + 16 in byte j. */

template <>
struct group<QUANT_Q8_0> {
    uint32_t q[8];
    f16x2 scale;
    GROUP_CONSTRUCTOR {
        const uint8_t *block = span + (2 * t + h) * 34;
        scale = both_low(read<uint16_t>(block));
        read_words(q, block + 2);
    }
    GROUP_EIGHT {
        return scaled(q[2 * i] ^ 0x80808080, q[2 * i + 1] ^ 0x80808080, 128, scale);
    }
};

/* Weights 4k to 4k + 3 of a nibble format. */
DEVICE uint32_t nibbles(const uint32_t (&q)[4], int k) {
    return q[k % 4] >> (k / 4 * 4) & 0x0f0f0f0f;
}

template <>
struct group<QUANT_Q4_0> {
    uint32_t q[4];
    f16x2 scale;
    GROUP_CONSTRUCTOR {
        const uint8_t *block = span + (2 * t + h) * 18;
        scale = both_low(read<uint16_t>(block));
        read_words(q, block + 2);
    }
    GROUP_EIGHT {
        return scaled(nibbles(q, 2 * i), nibbles(q, 2 * i + 1), 8, scale);
    }
};

template <>
struct group<QUANT_Q5_0> {
    uint32_t fifth_bits[1], q[4];
    f16x2 scale;
    GROUP_CONSTRUCTOR {
        const uint8_t *block = span + (2 * t + h) * 22;
        scale = both_low(read<uint16_t>(block));
        read_words(fifth_bits, block + 2);
        read_words(q, block + 6);
    }
    __device__ __forceinline__ uint32_t four(int k) const {
        return nibbles(q, k) | ((fifth_bits[0] >> 4 * k & 15) * 0x02040810 & 0x10101010);
    }
    GROUP_EIGHT {
        return scaled(four(2 * i), four(2 * i + 1), 16, scale);
    }
};

/* Nibbles that index a table of 16 signed bytes, which fits in four registers. */
struct iq4_group {
    uint32_t q[4];
    uint4 table;
    f16x2 scale;
    /* The values, plus 128, of the four low nibbles of `word`. */
    __device__ __forceinline__ uint32_t look_up(uint32_t word) const {
        const uint32_t low = pick_bytes(table.x, table.y, word & 0x7777),
                       high = pick_bytes(table.z, table.w, word & 0x7777);
        return pick_bytes(low, high, 0x3210 | (word >> 1 & 0x4444));
    }
    __device__ __forceinline__ f16x2 pair(uint32_t two_bytes, int nibble) const {
        return f16x2_mul(f16x2_sub(biased_pair(look_up(two_bytes), nibble, nibble + 2), biased(128)), scale);
    }
    __device__ __forceinline__ void read_table(const uint8_t *book) {
        const uint4 v = read<uint4>(book);
        table = make_uint4(v.x ^ 0x80808080, v.y ^ 0x80808080, v.z ^ 0x80808080, v.w ^ 0x80808080);
    }
    GROUP_EIGHT {
        const uint32_t a = q[i % 2 * 2], b = q[i % 2 * 2 + 1];
        return make_uint4(pair(a, i / 2), pair(a >> 16, i / 2), pair(b, i / 2), pair(b >> 16, i / 2));
    }
};

template <>
struct group<QUANT_IQ4_NL> : iq4_group {
    GROUP_CONSTRUCTOR {
        const uint8_t *block = span + (2 * t + h) * 18;
        scale = both_low(read<uint16_t>(block));
        read_words(q, block + 2);
        read_table(book);
    }
};

/* d, high scale bits[2], low scale nibbles[4], q[128] */
template <>
struct group<QUANT_IQ4_XS> : iq4_group {
    GROUP_CONSTRUCTOR {
        const int g = 2 * t + h;
        const uint2 head = read<uint2>(span), a = read<uint2>(span + 8 + 16 * g),
                    b = read<uint2>(span + 16 + 16 * g);
        const int step = (int)((head.y >> 4 * g & 15) | (head.x >> (16 + 2 * g) & 3) << 4) - 32;
        scale = both(f16_to_float((uint16_t)head.x) * (float)step);
        q[0] = a.x, q[1] = a.y, q[2] = b.x, q[3] = b.y;
        read_table(book);
    }
};

/* ---- K-quants: blocks of 256, whose groups lie in bit planes */

/* d * step * q - dmin * minimum, as scale * (q - middle) + offset. About the middle of q's range the offset
 * is small, so rounding the two to f16 does not add errors that are larger than the weights'. */
struct scale_and_offset {
    f16x2 scale, offset;
    __device__ __forceinline__ scale_and_offset() {}
    __device__ __forceinline__ scale_and_offset(f16x2 d_and_dmin, uint32_t step, uint32_t minimum,
                                                float middle) {
        const float product = f16_to_float((uint16_t)d_and_dmin) * small_float(step);
        scale = both(product);
        offset = both(fmaf(product, middle, -f16_to_float(d_and_dmin >> 16) * small_float(minimum)));
    }
};

/* scales[16], q[64], d, dmin */
template <>
struct group<QUANT_Q2_K> {
    uint32_t q[8];
    scale_and_offset half[2];
    GROUP_CONSTRUCTOR {
        const uint32_t scales = read<uint32_t>(span + 4 * t) >> 16 * h;
#pragma unroll
        for (int k = 0; k < 2; k++)
            half[k] = scale_and_offset(read<uint32_t>(span + 80), scales >> 8 * k & 15,
                                       scales >> (8 * k + 4) & 15, 2);
#pragma unroll
        for (int k = 0; k < 8; k++)
            q[k] = read<uint32_t>(span + 16 + t / 2 * 32 + 4 * k) >> (t % 2 * 4 + 2 * h) & 0x03030303;
    }
    GROUP_EIGHT {
        return affine(q[2 * i], q[2 * i + 1], 2, half[i / 2].scale, half[i / 2].offset);
    }
};

/* third bits[32], q[64], scales[12], d */
template <>
struct group<QUANT_Q3_K> {
    uint32_t q[8];
    f16x2 scale[2];
    GROUP_CONSTRUCTOR {
        uint32_t third[8];
        read_words(third, span, 2 * t, h);
        read_words(q, span + 32 + t / 2 * 32, t % 2 * 4, 2 * h);
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] = (q[k] & 0x03030303) + 4 * (third[k] & 0x01010101);
        const uint32_t low = read<uint16_t>(span + 96 + t % 2 * 4 + 2 * h) >> t / 2 * 4;
        const uint32_t high = read<uint16_t>(span + 104 + 2 * h) >> 2 * t;
#pragma unroll
        for (int k = 0; k < 2; k++)
            scale[k] = both(read_f16(span + 108) *
                            (float)((int)((low >> 8 * k & 15) | (high >> 8 * k & 3) << 4) - 32));
    }
    GROUP_EIGHT {
        return scaled(q[2 * i], q[2 * i + 1], 4, scale[i / 2]);
    }
};

/* Q4_K and Q5_K begin with d, dmin and 12 bytes that hold eight 6-bit steps and eight 6-bit minimums. */
template <int MIDDLE>
struct q4_group {
    uint32_t q[8];
    scale_and_offset by;
    __device__ __forceinline__ q4_group(const uint8_t *span, const uint8_t *nibble_plane, int t, int h) {
        const uint4 head = read<uint4>(span);
        const uint32_t steps = t < 2 ? head.y : (head.w & 0x0f0f0f0f) | (head.y >> 2 & 0x30303030);
        const uint32_t minimums = t < 2 ? head.z : (head.w >> 4 & 0x0f0f0f0f) | (head.z >> 2 & 0x30303030);
        by = scale_and_offset(head.x, steps >> (t % 2 * 16 + 8 * h) & 63,
                              minimums >> (t % 2 * 16 + 8 * h) & 63, MIDDLE);
        read_aligned_words(q, nibble_plane + 32 * t);
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] = q[k] >> 4 * h & 0x0f0f0f0f;
    }
    GROUP_EIGHT {
        return affine(q[2 * i], q[2 * i + 1], MIDDLE, by.scale, by.offset);
    }
};

template <>
struct group<QUANT_Q4_K> : q4_group<8> {
    GROUP_CONSTRUCTOR : q4_group(span, span + 16, t, h) {}
};

template <>
struct group<QUANT_Q5_K> : q4_group<16> {
    GROUP_CONSTRUCTOR : q4_group(span, span + 48, t, h) {
        uint32_t fifth[8];
        read_aligned_words(fifth, span + 16);
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] |= __funnelshift_r(fifth[k], fifth[k], 2 * t + h + 28) & 0x10101010;
    }
};

/* nibbles[128], top two bits[64], signed scales[16], d */
template <>
struct group<QUANT_Q6_K> {
    uint32_t q[8];
    f16x2 scale[2];
    GROUP_CONSTRUCTOR {
        uint32_t top[8];
        read_words(q, span + t / 2 * 64 + 32 * h, t % 2 * 4);
        read_words(top, span + 128 + t / 2 * 32, t % 2 * 4 - 4, 2 * h); /* lands in bits 4 and 5 */
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] = (q[k] & 0x0f0f0f0f) | (top[k] & 0x30303030);
        const f16x2 steps =
            f16x2_sub(biased_pair(read<uint16_t>(span + 192 + 4 * t + 2 * h) ^ 0x8080, 0, 1), biased(128));
        const f16x2 product = f16x2_mul(steps, both_low(read<uint16_t>(span + 208)));
        scale[0] = both_low(product);
        scale[1] = pick_bytes(product, 0, 0x3232);
    }
    GROUP_EIGHT {
        return scaled(q[2 * i], q[2 * i + 1], 32, scale[i / 2]);
    }
};

/* ---- Codebook formats: an entry gives eight weights, or four in IQ3 */

/* d, then for each group 4 entries and a word of 4 x 7 signs under a scale nibble */
template <>
struct group<QUANT_IQ2_XXS> {
    uint32_t word[2];
    f16x2 scale;
    const uint2 *entries;
    GROUP_CONSTRUCTOR : entries((const uint2 *)book) {
        read_words(word, span + 2 + 16 * t + 8 * h);
        scale = nibble_scale(read_f16(span), word[1] >> 28, 0.25f);
    }
    GROUP_EIGHT {
        const uint2 entry = entries[byte_of(word[0], i)];
        return with_signs(entry.x, entry.y, even_signs(word[1] >> 7 * i & 127), scale);
    }
};

/* d, 32 codes of a 9-bit entry under 7 signs, scale nibbles[8] */
template <>
struct group<QUANT_IQ2_XS> {
    uint32_t codes[2];
    f16x2 scale[2];
    const uint2 *entries;
    GROUP_CONSTRUCTOR : entries((const uint2 *)book) {
        read_words(codes, span + 2 + 16 * t + 8 * h);
        const uint32_t scales = read<uint16_t>(span + 66 + 2 * t) >> 8 * h;
#pragma unroll
        for (int k = 0; k < 2; k++) scale[k] = nibble_scale(read_f16(span), scales >> 4 * k & 15, 0.25f);
    }
    GROUP_EIGHT {
        const uint32_t code = codes[i / 2] >> i % 2 * 16;
        const uint2 entry = entries[code & 511];
        return with_signs(entry.x, entry.y, even_signs(code >> 9 & 127), scale[i / 2]);
    }
};

/* d, entries' low bytes[32], signs[32], entries' top two bits[8], scale nibbles[8] */
template <>
struct group<QUANT_IQ2_S> {
    uint32_t low[1], signs[1], top;
    f16x2 scale[2];
    const uint2 *entries;
    GROUP_CONSTRUCTOR : entries((const uint2 *)book) {
        read_words(low, span + 2 + 8 * t + 4 * h);
        read_words(signs, span + 34 + 8 * t + 4 * h);
        top = read<uint16_t>(span + 66 + 2 * t) >> 8 * h;
        const uint32_t scales = read<uint16_t>(span + 74 + 2 * t) >> 8 * h;
#pragma unroll
        for (int k = 0; k < 2; k++) scale[k] = nibble_scale(read_f16(span), scales >> 4 * k & 15, 0.25f);
    }
    GROUP_EIGHT {
        const uint2 entry = entries[byte_of(low[0], i) | (top << (8 - 2 * i) & 0x300)];
        return with_signs(entry.x, entry.y, byte_of(signs[0], i), scale[i / 2]);
    }
};

/* d, entries[64], then for each group a word of 4 x 7 signs under a scale nibble */
template <>
struct group<QUANT_IQ3_XXS> {
    uint32_t index[2], signs[1];
    f16x2 scale;
    const uint32_t *entries;
    GROUP_CONSTRUCTOR : entries((const uint32_t *)book) {
        read_words(index, span + 2 + 16 * t + 8 * h);
        read_words(signs, span + 66 + 8 * t + 4 * h);
        scale = nibble_scale(read_f16(span), signs[0] >> 28, 0.5f);
    }
    __device__ __forceinline__ uint32_t four(int k) const {
        return entries[byte_of(index[k / 4], k % 4)];
    }
    GROUP_EIGHT {
        return with_signs(four(2 * i), four(2 * i + 1), even_signs(signs[0] >> 7 * i & 127), scale);
    }
};

/* d, entries' low bytes[64], entries' ninth bits[8], signs[32], scale nibbles[4] */
template <>
struct group<QUANT_IQ3_S> {
    uint32_t low[2], signs[1], ninth;
    f16x2 scale;
    const uint32_t *entries;
    GROUP_CONSTRUCTOR : entries((const uint32_t *)book) {
        read_words(low, span + 2 + 16 * t + 8 * h);
        ninth = read<uint16_t>(span + 66 + 2 * t) >> 8 * h;
        read_words(signs, span + 74 + 8 * t + 4 * h);
        scale = nibble_scale(read_f16(span), span[106 + t] >> 4 * h & 15, 2.0f);
    }
    __device__ __forceinline__ uint32_t four(int k) const {
        return entries[byte_of(low[k / 4], k % 4) | (ninth << (8 - k) & 0x100)];
    }
    GROUP_EIGHT {
        return with_signs(four(2 * i), four(2 * i + 1), byte_of(signs[0], i), scale);
    }
};

/* IQ1 weights are scale * (entry +- 1/8), the entry being -1, 0 or 1. */
DEVICE uint4 iq1_eight(uint2 entry, f16x2 scale, bool minus) {
    const f16x2 delta = f16x2_mul(scale, minus ? 0xb000b000 : 0x30003000);
    return affine(entry.x ^ 0x80808080, entry.y ^ 0x80808080, 128, scale, delta);
}

/* d, entries' low bytes[32], then for each group 4 x 3 top bits, a 3-bit scale and the delta's sign */
template <>
struct group<QUANT_IQ1_S> {
    uint32_t low[1], top;
    f16x2 scale;
    const uint2 *entries;
    GROUP_CONSTRUCTOR : entries((const uint2 *)book) {
        read_words(low, span + 2 + 8 * t + 4 * h);
        top = read<uint16_t>(span + 34 + 4 * t + 2 * h);
        scale = nibble_scale(read_f16(span), top >> 12 & 7, 2.0f);
    }
    GROUP_EIGHT {
        return iq1_eight(entries[byte_of(low[0], i) | (top >> 3 * i & 7) << 8], scale, top >> 15);
    }
};

/* entries' low bytes[32], nibbles of 3 top bits and the delta's sign[16], then 4 halfwords that each hold
 * four 3-bit scales under a nibble of d */
template <>
struct group<QUANT_IQ1_M> {
    uint32_t low, top;
    f16x2 scale[2];
    const uint2 *entries;
    GROUP_CONSTRUCTOR : entries((const uint2 *)book) {
        low = read<uint32_t>(span + 8 * t + 4 * h);
        top = read<uint32_t>(span + 32 + 4 * t) >> 16 * h;
        const uint2 s = read<uint2>(span + 48);
        const uint32_t d = (s.x >> 12 & 0xf) | (s.x >> 24 & 0xf0) | (s.y >> 4 & 0xf00) | (s.y >> 16 & 0xf000);
        const uint32_t scales = read<uint16_t>(span + 48 + 2 * t) >> 6 * h;
#pragma unroll
        for (int k = 0; k < 2; k++)
            scale[k] = nibble_scale(f16_to_float((uint16_t)d), scales >> 3 * k & 7, 2.0f);
    }
    GROUP_EIGHT {
        return iq1_eight(entries[byte_of(low, i) | (top >> 4 * i & 7) << 8], scale[i / 2], top >> 4 * i & 8);
    }
};

#undef GROUP_CONSTRUCTOR
#undef GROUP_EIGHT

#endif

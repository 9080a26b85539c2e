/* blocks.cuh - the quantised formats, decoded in registers to bytes. Reference: quant_decode().
 *
 * group<TYPE>(span, t, h, book) is group 2t + h of a span that lies in shared memory. Its eight(i) is the
 * integers q of weights 8i to 8i + 7, and a weight is scale * (q - ZERO) + offset. The IQ2 formats give them
 * in another order: see quickest_eight(). With h and i constant after unrolling, all of it stays in
 * registers. Decode speed is set by the instructions here: count them. */
#ifndef SLUICE_OPS_CUDA_BLOCKS_CUH
#define SLUICE_OPS_CUDA_BLOCKS_CUH

#include <type_traits>

#include "ops/cuda/formats.cuh"

/* Most blocks are aligned to 2 bytes only, so a span begins `skew` bytes, 0 or 2, after `words`. */
struct span_view {
    const uint8_t *words;
    int skew;

    /* A field that the format's alignment lets us read as it is. */
    template <typename T>
    MEMBER T field(int offset) const {
        return *(const T *)(words + skew + offset);
    }

    MEMBER float f16(int offset) const {
        return f16_to_float(field<uint16_t>(offset));
    }

    /* N words from `bit` bits after `offset`, a multiple of 4; it may touch one word more. `more` bits are
     * skipped as well, if that passes no word's end: two calls that differ only there share their loads. */
    template <int N>
    MEMBER void read(uint32_t (&out)[N], int offset, int bit, int more = 0) const {
        bit += 8 * skew;
        const uint32_t *from = (const uint32_t *)(words + (offset + 4 * (bit >> 5)));
#pragma unroll
        for (int i = 0; i < N; i++) out[i] = __funnelshift_rc(from[i], from[i + 1], held((bit & 31) + more));
    }

    MEMBER void read_aligned(uint32_t (&out)[8], int offset) const {
        const uint4 a = field<uint4>(offset), b = field<uint4>(offset + 16);
        out[0] = a.x, out[1] = a.y, out[2] = a.z, out[3] = a.w, out[4] = b.x, out[5] = b.y, out[6] = b.z,
        out[7] = b.w;
    }
};

DEVICE uint32_t byte_of(uint32_t word, int index) {
    return permute_bytes(word, 0, 0x4440 + index);
}

/* By the multiplier, which has less to do here than the unit that shifts. */
DEVICE uint32_t high_half(uint32_t word) {
    return __dp2a_lo(word, 0x100u, 0u);
}

/* d * (2 * step + 1) * unit, the scale of the codebook formats. */
DEVICE float odd_scale(float d, uint32_t step, float unit) {
    return fmaf((float)(int)step, d * (2 * unit), d * unit);
}

/* What a format is, unless it says otherwise: `SCALES_` scales in a group, and q from 0 up, or signed if
 * `ZERO_` is 0. */
template <int SCALES_, int ZERO_>
struct scaled_group {
    static constexpr int SCALES = SCALES_, ZERO = ZERO_;
    static constexpr bool HAS_OFFSET = false;
    static constexpr bool IN_IQ2_ORDER = false; /* then it has choices(i) in place of eight(i) */
    float scale[SCALES], offset[SCALES];
};

/* A group whose integers are all worked out at once. */
template <int SCALES, int ZERO>
struct plain_group : scaled_group<SCALES, ZERO> {
    uint32_t q[8];
    MEMBER uint2 eight(int i) const {
        return make_uint2(q[2 * i], q[2 * i + 1]);
    }
    /* Nibble formats hold weights j and j + 16 in byte j. */
    MEMBER void set_nibbles(const uint32_t (&bytes)[4]) {
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] = bytes[k % 4] >> (k / 4 * 4) & 0x0f0f0f0f;
    }
};

template <quant_type TYPE>
struct group;

#define GROUP_CONSTRUCTOR MEMBER group(span_view span, int t, int h, const book_view &book)

/* ---- Blocks of 32, each after its own f16 scale */

template <>
struct group<QUANT_Q8_0> : plain_group<1, 0> {
    GROUP_CONSTRUCTOR {
        scale[0] = span.f16(68 * t + 34 * h);
        span.read(q, 68 * t + 32 * h, 16 + 16 * h);
    }
};

template <>
struct group<QUANT_Q4_0> : plain_group<1, 8> {
    GROUP_CONSTRUCTOR {
        uint32_t bytes[4];
        scale[0] = span.f16(36 * t + 18 * h);
        span.read(bytes, 36 * t + 16 * h, 16 + 16 * h);
        set_nibbles(bytes);
    }
};

/* d, fifth bits[4], nibbles[16] */
template <>
struct group<QUANT_Q5_0> : plain_group<1, 16> {
    GROUP_CONSTRUCTOR {
        uint32_t fifth[1], bytes[4];
        scale[0] = span.f16(44 * t + 22 * h);
        span.read(fifth, 44 * t + 20 * h, 16 + 16 * h);
        span.read(bytes, 44 * t + 20 * h + 4, 16 + 16 * h);
        set_nibbles(bytes);
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] |= (fifth[0] >> 4 * k & 15) * 0x02040810 & 0x10101010;
    }
};

/* Nibbles that index a table of 16 signed bytes, which fits in four registers. */
struct iq4_group : plain_group<1, 0> {
    /* Four values, by their places in a half of the table, and by which half. */
    DEVICE uint32_t four(uint4 table, uint32_t places, uint32_t halves) {
        return permute_bytes(permute_bytes(table.x, table.y, places), permute_bytes(table.z, table.w, places),
                             halves);
    }
    MEMBER void look_up(const uint32_t (&bytes)[4], uint4 table) {
#pragma unroll
        for (int k = 0; k < 4; k++) {
            const uint32_t places = bytes[k] & 0x77777777, halves = 0x32103210 | (bytes[k] >> 1 & 0x44444444);
            const uint32_t first = four(table, places, halves),
                           second = four(table, high_half(places), high_half(halves));
            q[k] = permute_bytes(first, second, 0x6420);
            q[k + 4] = permute_bytes(first, second, 0x7531);
        }
    }
};

template <>
struct group<QUANT_IQ4_NL> : iq4_group {
    GROUP_CONSTRUCTOR {
        uint32_t bytes[4];
        scale[0] = span.f16(36 * t + 18 * h);
        span.read(bytes, 36 * t + 16 * h, 16 + 16 * h);
        look_up(bytes, book.head);
    }
};

/* d, high scale bits[2], low scale nibbles[4], nibbles[128] */
template <>
struct group<QUANT_IQ4_XS> : iq4_group {
    GROUP_CONSTRUCTOR {
        const int g = 2 * t + h;
        const uint2 head = span.field<uint2>(0), a = span.field<uint2>(8 + 16 * g),
                    b = span.field<uint2>(16 + 16 * g);
        scale[0] = f16_to_float((uint16_t)head.x) *
                   (float)((int)((head.y >> 4 * g & 15) | (head.x >> (16 + 2 * g) & 3) << 4) - 32);
        look_up({a.x, a.y, b.x, b.y}, book.head);
    }
};

/* ---- K-quants: blocks of 256, whose groups lie in bit planes */

/* d * step * q - dmin * minimum. Measured from the middle of q's range the offset is small, so rounding it
 * and the scale to f16 adds no more error than rounding the weight. */
template <int SCALES, int ZERO>
struct offset_group : plain_group<SCALES, ZERO> {
    static constexpr bool HAS_OFFSET = true;
    MEMBER void set_scale(int k, uint32_t d_and_dmin, uint32_t step, uint32_t minimum) {
        this->scale[k] = f16_to_float((uint16_t)d_and_dmin) * (float)(int)step;
        this->offset[k] = fmaf(this->scale[k], ZERO, -f16_to_float(d_and_dmin >> 16) * (float)(int)minimum);
    }
};

/* scales[16], q[64], d, dmin */
template <>
struct group<QUANT_Q2_K> : offset_group<2, 2> {
    GROUP_CONSTRUCTOR {
        const uint32_t scales = span.field<uint32_t>(4 * t) >> 16 * h;
#pragma unroll
        for (int k = 0; k < 2; k++)
            set_scale(k, span.field<uint32_t>(80), scales >> 8 * k & 15, scales >> (8 * k + 4) & 15);
#pragma unroll
        for (int k = 0; k < 8; k++)
            q[k] = span.field<uint32_t>(16 + t / 2 * 32 + 4 * k) >> (t % 2 * 4 + 2 * h) & 0x03030303;
    }
};

/* third bits[32], q[64], scales[12], d */
template <>
struct group<QUANT_Q3_K> : plain_group<2, 4> {
    GROUP_CONSTRUCTOR {
        uint32_t third[8];
        span.read(third, 0, 2 * t, h);
        span.read(q, 32 + t / 2 * 32, t % 2 * 4, 2 * h);
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] = (q[k] & 0x03030303) + 4 * (third[k] & 0x01010101);
        const uint32_t low = span.field<uint16_t>(96 + t % 2 * 4 + 2 * h) >> t / 2 * 4,
                       high = span.field<uint16_t>(104 + 2 * h) >> 2 * t;
#pragma unroll
        for (int k = 0; k < 2; k++)
            scale[k] = span.f16(108) * (float)((int)((low >> 8 * k & 15) | (high >> 8 * k & 3) << 4) - 32);
    }
};

/* Q4_K and Q5_K begin with d, dmin and 12 bytes that hold eight 6-bit steps and eight 6-bit minimums. */
template <int ZERO>
struct q4_group : offset_group<1, ZERO> {
    MEMBER q4_group(span_view span, int nibbles, int t, int h) {
        const uint4 head = span.field<uint4>(0);
        const uint32_t steps = t < 2 ? head.y : (head.w & 0x0f0f0f0f) | (head.y >> 2 & 0x30303030);
        const uint32_t minimums = t < 2 ? head.z : (head.w >> 4 & 0x0f0f0f0f) | (head.z >> 2 & 0x30303030);
        const uint32_t own = permute_bytes(steps, minimums, t % 2 ? 0x7632 : 0x5410) & 0x3f3f3f3f;
        this->set_scale(0, head.x, byte_of(own, h), byte_of(own, 2 + h));
        span.read_aligned(this->q, nibbles + 32 * t);
#pragma unroll
        for (int k = 0; k < 8; k++) this->q[k] = this->q[k] >> 4 * h & 0x0f0f0f0f;
    }
};

template <>
struct group<QUANT_Q4_K> : q4_group<8> {
    GROUP_CONSTRUCTOR : q4_group(span, 16, t, h) {}
};

template <>
struct group<QUANT_Q5_K> : q4_group<16> {
    GROUP_CONSTRUCTOR : q4_group(span, 48, t, h) {
        uint32_t fifth[8];
        span.read_aligned(fifth, 16);
#pragma unroll
        for (int k = 0; k < 8; k++) q[k] |= __funnelshift_r(fifth[k], fifth[k], 2 * t + h + 28) & 0x10101010;
    }
};

/* nibbles[128], top two bits[64], signed scales[16], d. With LIFT 2 the six bits stand at the top of a byte,
 * where they are signed at no cost; the word before the span may then be touched. */
template <int LIFT>
struct q6_group : plain_group<2, LIFT ? 0 : 32> {
    MEMBER q6_group(span_view span, int t, int h, const book_view &) {
        uint32_t low[8], top[8];
        span.read(low, t / 2 * 64 + 32 * h, t % 2 * 4 - LIFT);
        span.read(top, 128 + t / 2 * 32, t % 2 * 4 - 4 - LIFT, 2 * h); /* lands above the nibble */
#pragma unroll
        for (int k = 0; k < 8; k++)
            this->q[k] =
                ((low[k] & 0x0f0f0f0fu << LIFT) | (LIFT ? 0x80808080 : 0)) ^ (top[k] & 0x30303030u << LIFT);
        const int steps = span.field<int16_t>(192 + 4 * t + 2 * h);
        const float d = span.f16(208) / (1 << LIFT);
        this->scale[0] = d * (float)(int)permute_bytes(steps, 0, 0x8880);
        this->scale[1] = d * (float)(steps >> 8);
    }
};

template <>
struct group<QUANT_Q6_K> : q6_group<0> {
    using q6_group::q6_group;
};

/* ---- Codebook formats: an entry gives eight weights, or four in IQ3. Their signs come as seven bits and an
 * eighth, of which only the lowest bit counts. Where it is not stored, it makes the number of minus signs
 * even. A product with four copies of the seven bits, 7 apart, moves each to where a byte permutation can use
 * it. */

/* The i-th seven bits of a word. */
DEVICE uint32_t seven_signs(uint32_t word, int i) {
    return word >> 7 * i & 127;
}

/* A nibble chooses one of IQ2_LEVELS. Its lowest bit is the sign, and the entry gives the others. */
template <int SCALES>
struct iq2_group : scaled_group<SCALES, 0> {
    static constexpr bool IN_IQ2_ORDER = true;
    book_view book;
    MEMBER explicit iq2_group(const book_view &view) : book(view) {}
    /* From the nibbles of byte h. A dot product makes the float 2^23 + 16 * (2 * nibble + 1) of each. */
    MEMBER void set_scales(float d, uint32_t nibbles, int h) {
#pragma unroll
        for (int k = 0; k < SCALES; k++) {
            const uint32_t bits = __dp4a(nibbles & 0x0f0fu << 4 * k, 32u >> 4 * k << 8 * h, 0x4b000010u);
            this->scale[k] = fmaf(__uint_as_float(bits), d * 0x1p-7f, d * -0x1p16f);
        }
    }
    /* `seven` may come shifted left by one, and `eighth` is below 16. */
    DEVICE uint32_t with_signs(uint32_t entry, uint32_t seven, uint32_t eighth, int shifted = 0) {
        return entry | ((seven * (0x02040810 >> shifted) + eighth) & 0x11111111);
    }
    /* The levels that the four low nibbles choose, with the bits of `flip` inverted at no cost. */
    MEMBER uint32_t four(uint32_t choices, uint32_t flip = 0) const {
        return permute_bytes(book.head.x ^ flip, (uint32_t)(IQ2_LEVELS >> 32) ^ flip, choices);
    }
};

/* d, then for each group 4 entries and a word of 4 x 7 signs under a scale nibble */
template <>
struct group<QUANT_IQ2_XXS> : iq2_group<1> {
    uint32_t word[2];
    GROUP_CONSTRUCTOR : iq2_group(book) {
        span.read(word, 16 * t + 8 * h, 16);
        scale[0] = odd_scale(span.f16(0), word[1] >> 28, 0.125f);
    }
    MEMBER uint32_t choices(int i) const {
        const uint32_t seven = seven_signs(word[1], i);
        return with_signs(book.by_byte(word[0], i), seven, __popc(seven));
    }
};

/* d, 32 codes of a 9-bit entry under 7 signs, scale nibbles[8] */
template <>
struct group<QUANT_IQ2_XS> : iq2_group<2> {
    uint32_t codes[2];
    GROUP_CONSTRUCTOR : iq2_group(book) {
        span.read(codes, 16 * t + 8 * h, 16);
        set_scales(span.f16(0), span.field<uint16_t>(66 + 2 * t), h);
    }
    MEMBER uint32_t choices(int i) const {
        const uint32_t seven = __dp4a(codes[i / 2] & 0xfe00fe00, 0x100u << i % 2 * 16, 0u);
        return with_signs(book.by_halfword(codes[i / 2] & 0x01ff01ff, i % 2), seven, __popc(seven), 1);
    }
};

/* d, entries' low bytes[32], signs[32], entries' top two bits[8], scale nibbles[8] */
template <>
struct group<QUANT_IQ2_S> : iq2_group<2> {
    uint32_t low[1], signs[1], top;
    GROUP_CONSTRUCTOR : iq2_group(book) {
        span.read(low, 8 * t + 4 * h, 16);
        span.read(signs, 32 + 8 * t + 4 * h, 16);
        top = span.field<uint16_t>(66 + 2 * t) >> 8 * h;
        set_scales(span.f16(0), span.field<uint16_t>(74 + 2 * t), h);
    }
    MEMBER uint32_t choices(int i) const {
        return with_signs(book.by_byte(low[0], i, top << (8 - 2 * i) & 0x300), signs[0] >> 8 * i & 127,
                          signs[0] >> (8 * i + 7) & 1);
    }
};

/* d, entries[64], then for each group a word of 4 x 7 signs under a scale nibble */
template <>
struct group<QUANT_IQ3_XXS> : scaled_group<1, 0> {
    book_view book;
    uint32_t index[2], signs[1];
    GROUP_CONSTRUCTOR : book(book) {
        span.read(index, 16 * t + 8 * h, 16);
        span.read(signs, 64 + 8 * t + 4 * h, 16);
        scale[0] = odd_scale(span.f16(0), signs[0] >> 28, 0.25f);
    }
    /* No magnitude is 0, so one subtraction negates all four. */
    MEMBER uint32_t four(int k, uint32_t selector) const {
        const uint32_t magnitudes = book.by_byte(index[k / 4], k % 4);
        return permute_bytes(magnitudes, 0x01010100 - magnitudes, selector);
    }
    MEMBER uint2 eight(int i) const {
        const uint32_t selectors = book.after(IQ3_SIGNS, seven_signs(signs[0], i));
        return make_uint2(four(2 * i, selectors), four(2 * i + 1, high_half(selectors)));
    }
};

/* d, entries' low bytes[64], entries' ninth bits[8], signs[32], scale nibbles[4] */
template <>
struct group<QUANT_IQ3_S> : scaled_group<1, 0> {
    book_view book;
    uint32_t low[2], signs[1], ninth;
    GROUP_CONSTRUCTOR : book(book) {
        span.read(low, 16 * t + 8 * h, 16);
        span.read(signs, 72 + 8 * t + 4 * h, 16);
        ninth = span.field<uint16_t>(66 + 2 * t) >> 8 * h;
        scale[0] = odd_scale(span.f16(0), span.field<uint8_t>(106 + t) >> 4 * h & 15, 1);
    }
    /* Every magnitude is odd, so inverting its other bits negates it. */
    MEMBER uint32_t four(int k) const {
        const uint32_t nibbles = signs[0] >> k % 2 * 4 & 0x0f0f0f0f;
        const uint32_t minus = permute_bytes(byte_of(nibbles, k / 2) * 0x10204080, 0, 0xba98);
        return book.by_byte(low[k / 4], k % 4, ninth << (8 - k) & 0x100) ^ (minus & 0xfefefefe);
    }
    MEMBER uint2 eight(int i) const {
        return make_uint2(four(2 * i), four(2 * i + 1));
    }
};

/* IQ1 weights are -1, 0 or 1, plus or minus 1/8. In eighths, and from 9 below, they are whole numbers. */
template <int SCALES>
struct iq1_group : scaled_group<SCALES, 9> {
    book_view book;
    MEMBER explicit iq1_group(const book_view &view) : book(view) {}
    DEVICE uint2 shifted_eight(uint32_t entry, bool minus) {
        const uint32_t levels = minus ? 0x100800 : 0x120a02;
        return make_uint2(permute_bytes(levels, 0, entry), permute_bytes(levels, 0, entry >> 16));
    }
};

/* d, entries' low bytes[32], then for each group 4 x 3 top bits, a 3-bit scale and the sign of the 1/8 */
template <>
struct group<QUANT_IQ1_S> : iq1_group<1> {
    uint32_t low[1], top;
    GROUP_CONSTRUCTOR : iq1_group(book) {
        span.read(low, 8 * t + 4 * h, 16);
        top = span.field<uint16_t>(34 + 4 * t + 2 * h);
        scale[0] = odd_scale(span.f16(0), top >> 12 & 7, 0.125f);
    }
    MEMBER uint2 eight(int i) const {
        return shifted_eight(book.by_byte(low[0], i, (top >> 3 * i & 7) << 8), top >> 15);
    }
};

/* entries' low bytes[32], nibbles of 3 top bits and the sign of the 1/8[16], then 4 halfwords that each hold
 * four 3-bit scales under a nibble of d */
template <>
struct group<QUANT_IQ1_M> : iq1_group<2> {
    uint32_t low, top;
    GROUP_CONSTRUCTOR : iq1_group(book) {
        low = span.field<uint32_t>(8 * t + 4 * h);
        top = span.field<uint32_t>(32 + 4 * t) >> 16 * h;
        const uint2 s = span.field<uint2>(48);
        const uint32_t d = (s.x >> 12 & 0xf) | (s.x >> 24 & 0xf0) | (s.y >> 4 & 0xf00) | (s.y >> 16 & 0xf000);
#pragma unroll
        for (int k = 0; k < 2; k++)
            scale[k] = odd_scale(f16_to_float((uint16_t)d),
                                 span.field<uint16_t>(48 + 2 * t) >> (6 * h + 3 * k) & 7, 0.125f);
    }
    MEMBER uint2 eight(int i) const {
        return shifted_eight(book.by_byte(low, i, (top >> 4 * i & 7) << 8), top >> 4 * i & 8);
    }
};

#undef GROUP_CONSTRUCTOR

/* For products in integers, where a ZERO costs a step for each vector. */
template <quant_type TYPE>
using quickest_group = std::conditional_t<TYPE == QUANT_Q6_K, q6_group<2>, group<TYPE>>;

/* eight(i) in the order that is cheapest for the format. */
template <typename Group>
DEVICE uint2 quickest_eight(const Group &weights, int i) {
    if constexpr (Group::IN_IQ2_ORDER)
        return make_uint2(weights.four(weights.choices(i)), weights.four(high_half(weights.choices(i))));
    else
        return weights.eight(i);
}

#endif

/* blocks.cuh - each block format in the device layout: which of the file's bits a lane holds, and how it
 * turns them into bytes. Reference: quant_unpack(), whose comments name the file's fields.
 *
 * group<TYPE>(bits, h, r, book) is half h of the lane's quarter of row g + 8r: 32 weights. eight(i) gives the
 * levels of weights 8i to 8i + 7 as signed bytes, times 2^LIFT, and a weight is
 *
 *     d * step * level - dmin * minimum
 *
 * with a step and a minimum for each 32 / STEPS weights. With h, r and i constant after unrolling, all of it
 * stays in registers. With has_evens_first() the bytes are those of weights 0, 2, 4, 6, then 1, 3, 5, 7,
 * which puts the signs of neighbours 16 bits apart, as prefill wants them. Decode speed is set by the
 * instructions here: count them.
 *
 * describe(m, h, r, n) lists where that group's bits come from, n being its number in the file's block. It
 * calls m.bits(lane's bit, file's bit, width) for one field, and m.bytes(the same) for a field in each of
 * four consecutive bytes. repack.cu runs the list in either direction. */
#ifndef SLUICE_OPS_CUDA_BLOCKS_CUH
#define SLUICE_OPS_CUDA_BLOCKS_CUH

#include "ops/cuda/layout.cuh"

DEVICE uint32_t byte_of(uint32_t word, int index) {
    return __dp4a(word, 1u << 8 * index, 0u);
}

/* By the multiplier, which has less to do here than the unit that shifts. */
DEVICE uint32_t high_half(uint32_t word) {
    return __dp2a_lo(word, 0x100u, 0u);
}

/* Moves bit `from` to `to`. */
DEVICE uint32_t shifted(uint32_t word, int from, int to) {
    return from > to ? word >> (from - to) : word << (to - from);
}

template <quant_type TYPE>
struct group;

/* What a format is, unless it says otherwise. */
template <quant_type TYPE, int STEPS_ = 1>
struct basic_group {
    typedef lane_bits<TYPE> lane;
    static constexpr int STEPS = STEPS_, LIFT = 0;
    static constexpr int MIDDLE = 0;            /* with minimums, that of the levels' range */
    static constexpr uint32_t PARITY_WORDS = 0; /* a bit for each: see running_parities() */
    static constexpr float UNIT = 1;            /* of the stored d */

    lane bits;
    int h, r;
    book_view book;

    MEMBER basic_group(const lane &own, int half, int row, const book_view &view)
        : bits(own), h(half), r(row), book(view) {}

    /* Which of the groups in its planes this is. */
    DEVICE int place(int h, int r) {
        return lane::SHORT ? r : 2 * h + r;
    }
    MEMBER int place(void) const {
        return place(h, r);
    }

    /* With blocks of 32, these are the last words of a lane's own. */
    static constexpr int D_WORD = lane::WORDS - (has_minimums(TYPE) ? 2 : 1);

    MEMBER float d(void) const {
        return f16_to_float((uint16_t)(bits[D_WORD] >> 16 * r)) * group<TYPE>::UNIT;
    }
    MEMBER float dmin(void) const {
        const float stored = f16_to_float((uint16_t)(bits[lane::WORDS - 1] >> 16 * r));
        return lane::SHORT ? -stored : stored;
    }
    MEMBER int step(int) const {
        return 1;
    }
    MEMBER int minimum(int) const {
        return 1;
    }

    template <typename Mover>
    DEVICE void describe_scales(Mover &m, int r, int byte) {
        m.bits(32 * D_WORD + 16 * r, 8 * byte, 16);
        if (has_minimums(TYPE)) m.bits(32 * (D_WORD + 1) + 16 * r, 8 * byte + 16, 16);
    }

    /* Bit planes. A group's WIDTH words from `first` on hold so many bits of each of its levels. The fours
     * take the words in turn, and byte j of a word has the bits of weight j of its fours, the earliest
     * lowest. */
    template <int WIDTH>
    DEVICE int plane_bit(int first, int place, int four) {
        return 32 * (first + WIDTH * place + four % WIDTH) + four / WIDTH * WIDTH;
    }

    /* The plane's bits of weights 4 * `four` to 4 * `four` + 3, from bit `to` of each byte on. */
    template <int WIDTH>
    MEMBER uint32_t plane(int first, int four, int to) const {
        const int at = plane_bit<WIDTH>(first, place(), four);
        return shifted(bits[at / 32], at % 32, to) & ((1u << WIDTH) - 1) * 0x01010101u << to;
    }

    /* Brings the bits of fours t and 4 + t to where those of fours 0 and 4 were. */
    template <int WIDTH>
    DEVICE void turn_plane(lane &own, int first, const uint8_t *tile, int owner, int h, int t) {
#pragma unroll
        for (int i = first; i < first + WIDTH * (lane::SHORT ? 2 : 4); i += MIN_OF(WIDTH, 4)) {
            if (WIDTH > 1) own.word[i] = ((const uint32_t *)(tile + lane::offset_of(i, owner, h)))[t % WIDTH];
            own.word[i] >>= t / WIDTH * WIDTH;
        }
    }

    /* In the file they lie in 32 consecutive bytes, from bit `shift` of each on. */
    template <int WIDTH, typename Mover>
    DEVICE void describe_plane(Mover &m, int first, int place, int byte, int shift) {
#pragma unroll
        for (int four = 0; four < 8; four++)
            m.bytes(plane_bit<WIDTH>(first, place, four), 8 * (byte + 4 * four) + shift, WIDTH);
    }
};

/* Levels of LOW + HIGH bits, in two planes. Those that are stored from their least value up are put at the
 * top of a byte, where inverting one bit makes them signed. */
template <quant_type TYPE, int LOW, int HIGH, int STEPS = 1>
struct planar_group : basic_group<TYPE, STEPS> {
    using basic_group<TYPE, STEPS>::basic_group;
    static constexpr int LIFT = has_minimums(TYPE) ? 0 : 8 - LOW - HIGH, MIDDLE = 1 << (LOW + HIGH - 1),
                         HIGH_WORD = LOW * (has_short_blocks(TYPE) ? 2 : 4),
                         END_BIT = 32 * HIGH_WORD / LOW * (LOW + HIGH);

    MEMBER uint32_t four(int n) const {
        uint32_t levels = this->template plane<LOW>(0, n, LIFT) ^ (LIFT ? 0x80808080 : 0);
        if constexpr (HIGH > 0) levels ^= this->template plane<HIGH>(HIGH_WORD, n, LIFT + LOW);
        return levels;
    }
    MEMBER uint2 eight(int i) const {
        return make_uint2(four(2 * i), four(2 * i + 1));
    }

    /* The bits of lane `owner`, for a lane that decodes a fourth of them: four(0) and four(4) then give fours
     * t and 4 + t. */
    DEVICE lane_bits<TYPE> load_fourth(const uint8_t *tile, int owner, int h, int t) {
        lane_bits<TYPE> own = load_bits<TYPE>(tile, owner, h);
        planar_group::template turn_plane<LOW>(own, 0, tile, owner, h, t);
        if constexpr (HIGH > 0) planar_group::template turn_plane<HIGH>(own, HIGH_WORD, tile, owner, h, t);
        return own;
    }
};

/* ---- Blocks of 32, each after its own scale */

template <>
struct group<QUANT_Q8_0> : planar_group<QUANT_Q8_0, 8, 0> {
    using planar_group::planar_group;
    template <typename Mover>
    DEVICE void describe(Mover &m, int, int r, int) {
        describe_scales(m, r, 0);
        describe_plane<8>(m, 0, r, 2, 0);
    }
};

/* The file has the scales, any fifth bits, and then weights j and j + 16 in byte j. */
template <quant_type TYPE, int HIGH>
struct nibble_group : planar_group<TYPE, 4, HIGH> {
    typedef planar_group<TYPE, 4, HIGH> base;
    using base::base;
    template <typename Mover>
    DEVICE void describe(Mover &m, int, int r, int) {
        constexpr int FIFTH = has_minimums(TYPE) ? 4 : 2, NIBBLES = FIFTH + 4 * HIGH;
        base::describe_scales(m, r, 0);
#pragma unroll
        for (int four = 0; four < 8; four++)
            m.bytes(base::template plane_bit<4>(0, r, four), 8 * (NIBBLES + four % 4 * 4) + four / 4 * 4, 4);
#pragma unroll
        for (int j = 0; j < GROUP_COLS * HIGH; j++)
            m.bits(base::template plane_bit<1>(base::HIGH_WORD, r, j / 4) + j % 4 * 8, 8 * FIFTH + j, 1);
    }
};

template <>
struct group<QUANT_Q4_0> : nibble_group<QUANT_Q4_0, 0> {
    using nibble_group::nibble_group;
};

template <>
struct group<QUANT_Q4_1> : nibble_group<QUANT_Q4_1, 0> {
    using nibble_group::nibble_group;
};

template <>
struct group<QUANT_Q5_0> : nibble_group<QUANT_Q5_0, 1> {
    using nibble_group::nibble_group;
};

template <>
struct group<QUANT_Q5_1> : nibble_group<QUANT_Q5_1, 1> {
    using nibble_group::nibble_group;
};

/* ---- Nibbles that index a table of 16 levels, which fits in four registers. They lie in the weights' order,
 * so that four of them are a selector of permute_bytes(). */

template <quant_type TYPE>
struct table_group : basic_group<TYPE> {
    typedef basic_group<TYPE> base;
    using base::base;

    /* Four levels, by their places in a half of the table, and by which half. */
    MEMBER uint32_t four(uint32_t places, uint32_t halves) const {
        const uint4 table = this->book.head;
        return permute_bytes(permute_bytes(table.x, table.y, places), permute_bytes(table.z, table.w, places),
                             halves);
    }
    MEMBER uint2 eight(int i) const {
        const uint32_t nibbles = this->bits[4 * this->place() + i], places = nibbles & 0x77777777,
                       halves = select_bits(0x32103210, nibbles >> 1, 0x44444444);
        return make_uint2(four(places, halves), four(high_half(places), high_half(halves)));
    }

    template <typename Mover>
    DEVICE void describe_nibbles(Mover &m, int h, int r, int byte) {
#pragma unroll
        for (int j = 0; j < GROUP_COLS; j++)
            m.bits(128 * base::place(h, r) + 4 * j, 8 * (byte + j % 16) + j / 16 * 4, 4);
    }
};

template <>
struct group<QUANT_IQ4_NL> : table_group<QUANT_IQ4_NL> {
    using table_group::table_group;
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int) {
        describe_scales(m, r, 0);
        describe_nibbles(m, h, r, 2);
    }
};

template <>
struct group<QUANT_MXFP4> : table_group<QUANT_MXFP4> {
    using table_group::table_group;
    MEMBER float d(void) const { /* 2^(exponent - 128) */
        const uint32_t exponent = byte_of(bits[D_WORD], r);
        return __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int) {
        m.bits(32 * D_WORD + 8 * r, 0, 8);
        describe_nibbles(m, h, r, 1);
    }
};

template <>
struct group<QUANT_IQ4_XS> : table_group<QUANT_IQ4_XS> {
    using table_group::table_group;
    MEMBER int step(int) const {
        return (int)bits.field(512 + 6 * place(), 6) - 32;
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        describe_nibbles(m, h, r, 8 + 16 * n);
        m.bits(512 + 6 * place(h, r), 32 + 4 * n, 4);
        m.bits(516 + 6 * place(h, r), 16 + 2 * n, 2);
    }
};

/* ---- K-quants. The steps and minimums follow the planes. */

template <>
struct group<QUANT_Q2_K> : planar_group<QUANT_Q2_K, 2, 0, 2> {
    using planar_group::planar_group;
    MEMBER int step(int k) const {
        return byte_of(bits[8 + r] & 0x0f0f0f0f, 2 * h + k);
    }
    MEMBER int minimum(int k) const {
        return byte_of(bits[8 + r] >> 4 & 0x0f0f0f0f, 2 * h + k);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 80);
        describe_plane<2>(m, 0, place(h, r), 16 + n / 4 * 32, n % 4 * 2);
        m.bits(END_BIT + 32 * r + 16 * h, 16 * n, 16);
    }
};

template <>
struct group<QUANT_Q3_K> : planar_group<QUANT_Q3_K, 2, 1, 2> {
    using planar_group::planar_group;
    MEMBER int step(int k) const {
        return (int)bits.field(END_BIT + 12 * place() + 6 * k, 6) - 32;
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 108);
        describe_plane<2>(m, 0, place(h, r), 32 + n / 4 * 32, n % 4 * 2);
        describe_plane<1>(m, HIGH_WORD, place(h, r), 0, n);
#pragma unroll
        for (int k = 0; k < 2; k++) {
            const int at = END_BIT + 12 * place(h, r) + 6 * k, sixteen = 2 * n + k;
            m.bits(at, 8 * (96 + sixteen % 8) + sixteen / 8 * 4, 4);
            m.bits(at + 4, 8 * (104 + sixteen % 4) + sixteen / 4 * 2, 2);
        }
    }
};

template <quant_type TYPE, int HIGH>
struct q4_group : planar_group<TYPE, 4, HIGH> {
    typedef planar_group<TYPE, 4, HIGH> base;
    using base::base;
    MEMBER int step(int) const {
        return this->bits.field(base::END_BIT + 12 * this->place(), 6);
    }
    MEMBER int minimum(int) const {
        return this->bits.field(base::END_BIT + 12 * this->place() + 6, 6);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        const int place = base::place(h, r);
        base::describe_scales(m, r, 0);
        base::template describe_plane<4>(m, 0, place, 16 + 32 * HIGH + n / 2 * 32, 4 * h);
        if (HIGH) base::template describe_plane<1>(m, base::HIGH_WORD, place, 16, n);
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const int at = base::END_BIT + 12 * place + 6 * which, first = 8 * (4 + 4 * which + n % 4);
            m.bits(at, n < 4 ? first : 8 * (8 + n) + 4 * which, 4);
            m.bits(at + 4, first + (n < 4 ? 4 : 6), 2);
        }
    }
};

template <>
struct group<QUANT_Q4_K> : q4_group<QUANT_Q4_K, 0> {
    using q4_group::q4_group;
};

template <>
struct group<QUANT_Q5_K> : q4_group<QUANT_Q5_K, 1> {
    using q4_group::q4_group;
};

template <>
struct group<QUANT_Q6_K> : planar_group<QUANT_Q6_K, 4, 2, 2> {
    using planar_group::planar_group;
    MEMBER int step(int k) const {
        return (int)permute_bytes(bits[24 + r], 0, 0x8880 + 0x1111 * (2 * h + k));
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 208);
        describe_plane<4>(m, 0, place(h, r), n / 4 * 64 + 32 * h, n / 2 % 2 * 4);
        describe_plane<2>(m, HIGH_WORD, place(h, r), 128 + n / 4 * 32, n % 4 * 2);
        m.bits(END_BIT + 32 * r + 16 * h, 8 * 192 + 16 * n, 16);
    }
};

/* ---- IQ2 and IQ3. A codebook gives the magnitudes of a run of eight weights. A group's 32 signs are one
 * word: bit i of nibble j is that of byte j of eight(i).
 *
 * Most of these formats store only seven signs of a run, since the minus signs are even in number. Then
 * nibbles 1 to 7 hold running parities, nibble j that of the signs before j, and nibble 0 is free. Each sign,
 * the eighth too, is the difference of two neighbours. */

DEVICE uint32_t running_parities(uint32_t signs_in_nibbles_1_to_7) {
    uint32_t sums = signs_in_nibbles_1_to_7 & ~15u;
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sums ^= sums << distance;
    return sums | (signs_in_nibbles_1_to_7 & 15);
}

DEVICE uint32_t signs_of(uint32_t parities) {
    return (parities & ~15u) ^ parities >> 4;
}

template <quant_type TYPE, int STEPS>
struct codebook_group : basic_group<TYPE, STEPS> {
    using basic_group<TYPE, STEPS>::basic_group;

    /* A stored scale s stands for the step 2s + 1. */
    DEVICE int odd(uint32_t scale) {
        return (int)(2 * scale + 1);
    }

    /* Of run i, whose COUNT signs begin at the file's bit `first`. */
    template <int COUNT, typename Mover>
    DEVICE void describe_signs(Mover &m, int word, int i, int first) {
#pragma unroll
        for (int j = 0; j < COUNT; j++) {
            const int nibble = has_evens_first(TYPE) ? j / 2 + j % 2 * 4 : j;
            m.bits(32 * word + 4 * (nibble + 8 - COUNT) + i, first + j, 1);
        }
    }

    /* The file's word of 4 x 7 signs under a scale. */
    template <typename Mover>
    DEVICE void describe_signs_and_scale(Mover &m, int word, int byte) {
#pragma unroll
        for (int i = 0; i < 4; i++) describe_signs<7>(m, word, i, 8 * byte + 7 * i);
        m.bits(32 * word, 8 * byte + 28, 4);
    }
};

/* An entry has a nibble for each weight, which names its magnitude in IQ2_CODES. Any two of that code's bits
 * are enough, so the sign overwrites whichever it lies on, and the nibbles select from that bit's table. */
template <quant_type TYPE, int STEPS>
struct iq2_group : codebook_group<TYPE, STEPS> {
    using codebook_group<TYPE, STEPS>::codebook_group;
    static constexpr float UNIT = 0.125f;

    MEMBER uint2 signed_levels(uint32_t entry, uint32_t signs, int i) const {
        const int k = i % 3;
        const uint32_t mask = 0x11111111u << k,
                       choices = select_bits(entry, i == 3 ? signs >> 3 : signs, mask),
                       low = k == 0   ? this->book.head.x
                             : k == 1 ? this->book.head.y
                                      : this->book.head.z,
                       high = (uint32_t)(iq2_levels(k) >> 32);
        return make_uint2(permute_bytes(low, high, choices), permute_bytes(low, high, high_half(choices)));
    }

    /* Where there are two steps in a group: byte 2h + k of a word has row g's under that of row g + 8. */
    MEMBER int step_in(int word, int k) const {
        return byte_of((shifted(this->bits[word], 4 * this->r, 1) & 0x1e1e1e1e) | 0x01010101,
                       2 * this->h + k);
    }

    template <typename Mover>
    DEVICE void describe_steps(Mover &m, int word, int h, int r, int byte) {
#pragma unroll
        for (int k = 0; k < 2; k++) m.bits(32 * word + 8 * (2 * h + k) + 4 * r, 8 * byte + 4 * k, 4);
    }
};

/* A group is a word of four entries, and a word of parities over its scale. */
template <>
struct group<QUANT_IQ2_XXS> : iq2_group<QUANT_IQ2_XXS, 1> {
    using iq2_group::iq2_group;
    static constexpr uint32_t PARITY_WORDS = 0xaa;
    MEMBER uint32_t entries(void) const {
        return bits[2 * place()];
    }
    MEMBER uint32_t signs(void) const {
        return signs_of(bits[2 * place() + 1]);
    }
    MEMBER int step(int) const {
        return odd(bits[2 * place() + 1] & 15);
    }
    MEMBER uint2 eight(int i) const {
        return signed_levels(book.by_byte(entries(), i), signs(), i);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        m.bytes(64 * place(h, r), 8 * (2 + 8 * n), 8);
        describe_signs_and_scale(m, 2 * place(h, r) + 1, 6 + 8 * n);
    }
};

/* A group is four entries of 9 bits, and then the parities. */
template <>
struct group<QUANT_IQ2_XS> : iq2_group<QUANT_IQ2_XS, 2> {
    using iq2_group::iq2_group;
    static constexpr uint32_t PARITY_WORDS = 0xaa;
    /* Entry i's number times 2^`shift`, among other bits. */
    MEMBER uint32_t entry_at(int i, int shift) const {
        const uint32_t low = bits[2 * place()], high = bits[2 * place() + 1];
        return 9 * i < shift ? low << (shift - 9 * i) : __funnelshift_r(low, high, 9 * i - shift);
    }
    MEMBER uint32_t signs(void) const {
        return signs_of(bits[2 * place() + 1]);
    }
    MEMBER int step(int k) const {
        return step_in(8, k);
    }
    MEMBER uint2 eight(int i) const {
        return signed_levels(book.at(entry_at(i, book.shift) & 511 << book.shift), signs(), i);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        describe_steps(m, 8, h, r, 66 + n);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            m.bits(64 * place(h, r) + 9 * i, 16 + 64 * n + 16 * i, 9);
            describe_signs<7>(m, 2 * place(h, r) + 1, i, 16 + 64 * n + 16 * i + 9);
        }
    }
};

/* A group is its entries' low bytes and its signs. Word 8 has the entries' top bits. */
template <>
struct group<QUANT_IQ2_S> : iq2_group<QUANT_IQ2_S, 2> {
    using iq2_group::iq2_group;
    MEMBER int step(int k) const {
        return step_in(9, k);
    }
    MEMBER uint2 eight(int i) const {
        const uint32_t top = shifted(bits[8], 8 * place() + 2 * i, 8 + book.shift) & 0x300 << book.shift;
        return signed_levels(book.by_byte(bits[2 * place()], i, top), bits[2 * place() + 1], i);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        describe_steps(m, 9, h, r, 74 + n);
        m.bytes(64 * place(h, r), 8 * (2 + 4 * n), 8);
        m.bits(256 + 8 * place(h, r), 8 * (66 + n), 8);
#pragma unroll
        for (int i = 0; i < 4; i++) describe_signs<8>(m, 2 * place(h, r) + 1, i, 8 * (34 + 4 * n + i));
    }
};

/* An entry is four magnitudes, a byte each. A group has two words of entries, and its signs in word 8 on. */
template <quant_type TYPE>
struct iq3_group : codebook_group<TYPE, 1> {
    using codebook_group<TYPE, 1>::codebook_group;

    /* Those of run i are bytes i % 2 * 2 and the next. */
    MEMBER uint32_t entries(int i) const {
        return this->bits[2 * this->place() + i / 2];
    }

    /* No magnitude is 0, so one subtraction negates all four. */
    DEVICE uint2 signed_levels(uint32_t first, uint32_t second, uint32_t signs, int i) {
        const uint32_t choices = select_bits(0x32103210, shifted(signs, i, 2), 0x44444444);
        return make_uint2(permute_bytes(first, 0x01010100 - first, choices),
                          permute_bytes(second, 0x01010100 - second, high_half(choices)));
    }

    template <typename Mover>
    DEVICE void describe_entries(Mover &m, int place, int n) {
#pragma unroll
        for (int k = 0; k < 2; k++) m.bytes(64 * place + 32 * k, 8 * (2 + 8 * n + 4 * k), 8);
    }
};

template <>
struct group<QUANT_IQ3_XXS> : iq3_group<QUANT_IQ3_XXS> {
    using iq3_group::iq3_group;
    static constexpr uint32_t PARITY_WORDS = 0xf00;
    static constexpr float UNIT = 0.25f;
    MEMBER uint32_t signs(void) const {
        return signs_of(bits[8 + place()]);
    }
    MEMBER int step(int) const {
        return odd(bits[8 + place()] & 15);
    }
    MEMBER uint2 eight(int i) const {
        return signed_levels(book.by_byte(entries(i), i % 2 * 2), book.by_byte(entries(i), i % 2 * 2 + 1),
                             signs(), i);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        describe_entries(m, place(h, r), n);
        describe_signs_and_scale(m, 8 + place(h, r), 66 + 4 * n);
    }
};

/* Word 12 has the entries' ninth bits, and word 13 the scales. */
template <>
struct group<QUANT_IQ3_S> : iq3_group<QUANT_IQ3_S> {
    using iq3_group::iq3_group;
    MEMBER int step(int) const {
        return odd(bits.field(416 + 4 * place(), 4));
    }
    MEMBER uint32_t entry(int i, int k) const {
        const uint32_t ninth = shifted(bits[12], 8 * place() + 2 * i + k, 8 + book.shift);
        return book.by_byte(entries(i), i % 2 * 2 + k, ninth & 0x100 << book.shift);
    }
    MEMBER uint2 eight(int i) const {
        return signed_levels(entry(i, 0), entry(i, 1), bits[8 + place()], i);
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        describe_entries(m, place(h, r), n);
        m.bits(384 + 8 * place(h, r), 8 * (66 + n), 8);
        m.bits(416 + 4 * place(h, r), 8 * 106 + 4 * n, 4);
#pragma unroll
        for (int i = 0; i < 4; i++) describe_signs<8>(m, 8 + place(h, r), i, 8 * (74 + 4 * n + i));
    }
};

/* ---- IQ1. Weights are -1, 0 or 1, plus or minus 1/8, so in eighths they are whole numbers. A group has a
 * word of its entries' low bytes, and from word 4 on the file's 16 bits that go with them. */

template <quant_type TYPE, int STEPS>
struct iq1_group : codebook_group<TYPE, STEPS> {
    using codebook_group<TYPE, STEPS>::codebook_group;
    static constexpr float UNIT = 0.125f;

    MEMBER uint32_t upper(int at, int width) const {
        return this->bits.field(128 + 16 * this->place() + at, width);
    }
    MEMBER uint2 levels(int i, uint32_t top, bool minus) const {
        const uint32_t entry =
                           this->book.by_byte(this->bits[this->place()], i, top << (8 + this->book.shift)),
                       table = minus ? 0x07fff7 : 0x0901f9;
        return make_uint2(permute_bytes(table, 0, entry), permute_bytes(table, 0, high_half(entry)));
    }
};

template <>
struct group<QUANT_IQ1_S> : iq1_group<QUANT_IQ1_S, 1> {
    using iq1_group::iq1_group;
    MEMBER int step(int) const {
        return odd(upper(12, 3));
    }
    MEMBER uint2 eight(int i) const {
        return levels(i, upper(3 * i, 3), upper(15, 1));
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        describe_scales(m, r, 0);
        m.bytes(32 * place(h, r), 8 * (2 + 4 * n), 8);
        m.bits(128 + 16 * place(h, r), 8 * 34 + 16 * n, 16);
    }
};

template <>
struct group<QUANT_IQ1_M> : iq1_group<QUANT_IQ1_M, 2> {
    using iq1_group::iq1_group;
    MEMBER int step(int k) const {
        return odd(bits.field(192 + 6 * place() + 3 * k, 3));
    }
    MEMBER uint2 eight(int i) const {
        return levels(i, upper(4 * i, 3), upper(4 * i + 3, 1));
    }
    template <typename Mover>
    DEVICE void describe(Mover &m, int h, int r, int n) {
        m.bytes(32 * place(h, r), 32 * n, 8);
        m.bits(128 + 16 * place(h, r), 8 * 32 + 16 * n, 16);
        m.bits(192 + 6 * place(h, r), 8 * 48 + n / 2 * 16 + 6 * h, 6);
#pragma unroll
        for (int i = 0; i < 4; i++) m.bits(32 * D_WORD + 16 * r + 4 * i, 8 * 48 + 16 * i + 12, 4);
    }
};

#endif

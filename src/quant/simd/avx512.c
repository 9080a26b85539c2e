/* avx512.c - the primitives of lanes.h in AVX-512 with VNNI and VBMI. A register holds a whole span. */
#include "quant/dot.h"

#ifdef __x86_64__
#include <immintrin.h>

#define NAME "AVX-512"
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")))
#include "quant/simd/lanes.h"

INLINE __m128i load_chunk(const void *from) {
    return _mm_loadu_si128(from);
}

INLINE words load_shorts(const uint8_t *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
}

INLINE words repeat_chunk(const void *from) {
    return (words)_mm512_broadcast_i32x4(load_chunk(from));
}

INLINE quad load_quad(const uint8_t *base, words offset) {
    __m512i row[4];
    foreach (i, 4) {
        row[i] = (__m512i)repeat_chunk(base + offset[i]);
        foreach (later, 3) { /* each load fills the chunks from its own on */
            const int lane = 4 * (later + 1);
            if (offset[lane + i] == offset[lane + i - 4]) continue;
            row[i] = _mm512_mask_broadcast_i32x4(row[i], (__mmask16)(0xffff << lane),
                                                 load_chunk(base + offset[lane + i]));
        }
    }
    const __m512i a = _mm512_unpacklo_epi32(row[0], row[1]), b = _mm512_unpacklo_epi32(row[2], row[3]),
                  c = _mm512_unpackhi_epi32(row[0], row[1]), d = _mm512_unpackhi_epi32(row[2], row[3]);
    return (quad){{(words)_mm512_unpacklo_epi64(a, b), (words)_mm512_unpackhi_epi64(a, b),
                   (words)_mm512_unpacklo_epi64(c, d), (words)_mm512_unpackhi_epi64(c, d)}};
}

INLINE words shuffle(words table, words index) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

INLINE floats from_halves(halves bits) {
    return (floats)_mm512_cvtph_ps((__m256i)bits);
}

/* ---- Codebooks. Gathers are slow on AMD's processors, and on Intel's since their fix for Downfall. So every
 * index permutes every 64 bytes of the book's codes, and its upper bits choose among the results. */

enum { MOST_UPPER_BITS = 5 }; /* of an index, above the six that a permutation takes */

/* An index in each byte. Where a group has two entries, each fills two bytes. */
typedef struct {
    __m512i low;
    __mmask64 upper[MOST_UPPER_BITS]; /* the bytes in which bit 6 + i is set */
} byte_indices;

INLINE __mmask64 test_bits(words bytes, uint32_t bits) {
    return _mm512_test_epi8_mask((__m512i)bytes, _mm512_set1_epi32((int)bits));
}

INLINE byte_indices spread(const codebook *book, const indices *at) {
    const uint32_t entry_of_byte = book->per_group == 4 ? 0x03020100 : 0x01010000;
    words low, high;
    uint32_t ninth_bits = 0;
    if (at->stored_bytes) {
        const words picks = IN_EACH_BYTE(at->offset % 16) + entry_of_byte * at->stored_bytes;
        low = shuffle(load(at->stored), picks);
        high = shuffle(load(at->stored), picks + IN_EACH_BYTE(1));
    } else {
        const words own = IN_EACH_BYTE(lane_numbers() % 4 * 4);
        low = shuffle(at->low, own + entry_of_byte);
        high = shuffle(at->high, own);
    }
    foreach (byte, 4) ninth_bits |= 1u << (8 * byte + byte * book->per_group / 4 * at->high_step);
    byte_indices out = {.low = (__m512i)low};
    foreach (i, MOST_UPPER_BITS)
        out.upper[i] =
            i < 2 ? test_bits(low, IN_EACH_BYTE(64u << i)) : test_bits(high, ninth_bits << (i - 2));
    return out;
}

/* Looks each index up in `count` bytes, or where `mask` has it, in those `other` bytes further on. They are
 * taken 64 at a time, `stride` apart. Results are merged as soon as they can be, to spare registers. */
INLINE words permute(__m512i index, const uint8_t *bytes, int count, size_t stride, __mmask64 mask,
                     size_t other, const __mmask64 *upper) {
    __m512i unmerged[MOST_UPPER_BITS + 1];
    int depth = 0;
    foreach (i, count / 64) {
        __m512i result = _mm512_permutexvar_epi8(index, (__m512i)load(bytes + i * stride));
        result = _mm512_mask_permutexvar_epi8(result, mask, index, (__m512i)load(bytes + i * stride + other));
        foreach (bit, __builtin_ctz(i + 1))
            result = _mm512_mask_blend_epi8(upper[bit], unmerged[--depth], result);
        unmerged[depth++] = result;
    }
    return (words)unmerged[0];
}

/* The two codes of each lane. */
INLINE words two_codes(const codebook *book, const byte_indices *at) {
    const __mmask64 high_bytes = 0xaaaaaaaaaaaaaaaa;
    return permute(at->low, book->codes, book->count, 64, high_bytes, book->count, at->upper);
}

/* The low or the high bytes of the four codes of each lane. */
INLINE words four_half_codes(const codebook *book, const byte_indices *at, size_t half) {
    const uint8_t *bytes = book->codes + half * book->count;
    return permute(at->low, bytes, book->count / 2, 128, at->upper[0], 64, at->upper + 1);
}

/* The levels that four fields name, from bit `first` of each lane on. `levels` repeats, so that the bits
 * above a field do not matter. */
INLINE words expand(words codes, uint32_t first, uint32_t field_bits, __m512i levels) {
    const words shifts = IN_EACH_BYTE(lane_numbers() % 2 * 32 + first) + 0x03020100 * field_bits;
    return (words)_mm512_permutexvar_epi8(_mm512_multishift_epi64_epi8((__m512i)shifts, (__m512i)codes),
                                          levels);
}

INLINE quad look_up(codebook book, indices from) {
    const byte_indices at = spread(&book, &from);
    quad q;
    if (book.per_group == 2) {
        const words codes = two_codes(&book, &at);
        foreach (k, 4) q.word[k] = expand(codes, 8 * k, 2, _mm512_set1_epi32((int)book.levels));
        return q;
    }
    const words low = four_half_codes(&book, &at, 0), high = four_half_codes(&book, &at, 1);
    const words codes[2] = {(low & 0x00ff00ff) | (high << 8 & 0xff00ff00),
                            (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00)};
    foreach (k, 4) q.word[k] = expand(codes[k % 2], k / 2 * 16, 4, _mm512_set1_epi64((int64_t)book.levels));
    return q;
}

/* ---- Products */

INLINE words negate_where(words levels, words signs, uint32_t bit) {
    const __mmask64 negative = test_bits(signs, bit);
    return (words)_mm512_mask_sub_epi8((__m512i)levels, negative, _mm512_setzero_si512(), (__m512i)levels);
}

/* Weights widen in place, as the even bytes and the odd ones. */
INLINE void encode_levels(const ints level[4], words out[2]) {
    foreach (i, 2) out[i] = ((words)level[i] & 0xffff) | (words)level[i + 2] << 16;
}

INLINE __m512i add_products(__m512i sum, bool first, __m512i weights, words x) {
    return first ? _mm512_madd_epi16(weights, (__m512i)x) : _mm512_dpwssd_epi32(sum, weights, (__m512i)x);
}

INLINE ints dot_levels(const quad *weights, const int16_t *x) {
    __m512i even = _mm512_setzero_si512(), odd = even;
    foreach (k, 4) {
        const __m512i w = (__m512i)weights->word[k];
        even = add_products(even, k == 0, _mm512_maddubs_epi16(_mm512_set1_epi16(1), w),
                            load(x + level_index(k, 0)));
        odd = add_products(odd, k == 0, _mm512_srai_epi16(w, 8), load(x + level_index(k, 1)));
    }
    return (ints)even + (ints)odd;
}

#include "quant/simd/kernels.h"

const dot_kernels *dot_avx512(void) {
    const bool runs = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
                      __builtin_cpu_supports("avx512vbmi");
    return runs ? &kernels : NULL;
}
#else
const dot_kernels *dot_avx512(void) {
    return NULL;
}
#endif

/* avx512.c - the primitives of lanes.h in AVX-512 with VNNI. A register holds a whole span. */
#include "quant/dot.h"

#ifdef __x86_64__
#include <immintrin.h>

#define NAME "AVX-512"
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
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

/* A gather merges into its register, and so waits for whatever was last computed there, unless that is
 * cleared. The compiler would not clear it if it could see that the mask is full. */
INLINE __mmask16 every_lane(void) {
    uint32_t mask = 0xffff;
    __asm__("" : "+r"(mask));
    return (__mmask16)mask;
}

INLINE __m512i gather64(const uint64_t *table, longs index) {
    return _mm512_mask_i64gather_epi64(_mm512_setzero_si512(), (__mmask8)every_lane(), (__m512i)index, table,
                                       sizeof *table);
}

INLINE words look_up32(const uint32_t *table, indices at) {
    return (words)_mm512_mask_i32gather_epi32(_mm512_setzero_si512(), every_lane(), (__m512i)at.index, table,
                                              sizeof *table);
}

INLINE void look_up64(const uint64_t *table, indices at, words entry[2]) {
    const __m512i even = gather64(table, (longs)at.index & UINT32_MAX),
                  odd = gather64(table, (longs)at.index >> 32);
    entry[0] = (words)_mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CDAB);
    entry[1] = (words)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_CDAB);
}

INLINE words negate_where(words levels, words signs, uint32_t bit) {
    const __mmask64 negative = _mm512_test_epi8_mask((__m512i)signs, _mm512_set1_epi32((int)bit));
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
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return runs ? &kernels : NULL;
}
#else
const dot_kernels *dot_avx512(void) {
    return NULL;
}
#endif

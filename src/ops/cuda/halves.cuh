/* halves.cuh - a group of weights in any format, as the f16 pairs that tensor cores take in prefill.
 * eight(i) is weights 8i to 8i + 7, in order. */
#ifndef SLUICE_OPS_CUDA_HALVES_CUH
#define SLUICE_OPS_CUDA_HALVES_CUH

#include "ops/cuda/blocks.cuh"

/* Integers become f16 without a conversion: the byte b under the byte 0x64 is the f16 value 1024 + b. */
template <quant_type TYPE>
struct half_group {
    typedef group<TYPE> format;
    static constexpr uint32_t ZERO = format::ZERO == 0 ? 128 : format::ZERO;
    format integers;
    f16x2 scale[format::SCALES], offset[format::SCALES];

    MEMBER explicit half_group(const format &g) : integers(g) {
#pragma unroll
        for (int k = 0; k < format::SCALES; k++) {
            scale[k] = f16x2_pack(g.scale[k], g.scale[k]);
            if (format::HAS_OFFSET) offset[k] = f16x2_pack(g.offset[k], g.offset[k]);
        }
    }

    MEMBER f16x2 pair(uint32_t word, int first, int second, int k) const {
        const f16x2 q = f16x2_sub(permute_bytes(word, 0x64646464, 0x4040 + first + (second << 8)),
                                  (0x6400 + ZERO) * 0x10001);
        return format::HAS_OFFSET ? f16x2_fma(q, scale[k], offset[k]) : f16x2_mul(q, scale[k]);
    }

    MEMBER uint4 eight(int i) const {
        const int k = i * format::SCALES / 4;
        constexpr uint32_t FLIP = format::ZERO == 0 ? 0x80808080 : 0;
        uint2 q;
        if constexpr (format::IN_IQ2_ORDER) { /* weights 0, 4, 1, 5, and 2, 6, 3, 7 */
            const uint32_t choices = integers.choices(i);
            q = make_uint2(integers.four(choices >> 4, FLIP),
                           integers.four(__funnelshift_r(choices, choices, 20), FLIP));
        } else {
            q = integers.eight(i);
            q.x ^= FLIP, q.y ^= FLIP;
        }
        if (format::IN_IQ2_ORDER)
            return make_uint4(pair(q.x, 0, 2, k), pair(q.y, 0, 2, k), pair(q.x, 1, 3, k), pair(q.y, 1, 3, k));
        return make_uint4(pair(q.x, 0, 1, k), pair(q.x, 2, 3, k), pair(q.y, 0, 1, k), pair(q.y, 2, 3, k));
    }
};

template <>
struct half_group<QUANT_F16> {
    const uint8_t *at;
    MEMBER uint4 eight(int i) const {
        return ((const uint4 *)at)[i];
    }
};

template <>
struct half_group<QUANT_BF16> {
    const uint8_t *at;
    DEVICE f16x2 convert(uint32_t pair) {
        return f16x2_pack(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
    }
    MEMBER uint4 eight(int i) const {
        const uint4 v = ((const uint4 *)at)[i];
        return make_uint4(convert(v.x), convert(v.y), convert(v.z), convert(v.w));
    }
};

template <>
struct half_group<QUANT_F32> {
    const uint8_t *at;
    MEMBER uint4 eight(int i) const {
        const float4 a = ((const float4 *)at)[2 * i], b = ((const float4 *)at)[2 * i + 1];
        return make_uint4(f16x2_pack(a.x, a.y), f16x2_pack(a.z, a.w), f16x2_pack(b.x, b.y),
                          f16x2_pack(b.z, b.w));
    }
};

#endif

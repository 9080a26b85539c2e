/* collective.cuh - sums and searches over a warp or a block, in a fixed order, and small vector helpers.
 * Every thread of the warp or block must call, and every one gets the result. Blocks are whole warps. */
#ifndef SLUICE_OPS_CUDA_COLLECTIVE_CUH
#define SLUICE_OPS_CUDA_COLLECTIVE_CUH

#include "ops/cuda/backend.cuh"

DEVICE int lane_id(void) {
    return threadIdx.x % WARP;
}

DEVICE int warp_id(void) {
    return threadIdx.x / WARP;
}

/* For a value that is the same in every lane. The compiler then knows it, and spares registers and checks. */
template <typename T>
DEVICE T uniform(T value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

struct add_values {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a + b;
    }
};

struct larger_value {
    template <typename T>
    __device__ T operator()(T a, T b) const {
        return a > b ? a : b;
    }
};

/* Over every STEP-th lane of each aligned group of LANES lanes. */
template <int LANES = WARP, int STEP = 1, typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance >= STEP; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <int LANES = WARP, int STEP = 1, typename T>
DEVICE T warp_sum(T value) {
    return warp_reduce<LANES, STEP>(value, add_values());
}

/* Several sums at once: the i-th of COUNT equal groups of lanes gets that of value[i]. Each exchange halves
 * the values that a lane has. */
template <int STEP = 1, int LANES = WARP, int COUNT>
DEVICE float warp_sum_of_each(const float (&value)[COUNT]) {
    if constexpr (COUNT == 1) {
        return warp_sum<LANES, STEP>(value[0]);
    } else {
        const bool upper = lane_id() & LANES / 2;
        float kept[COUNT / 2];
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
            kept[i] = (upper ? value[COUNT / 2 + i] : value[i]) +
                      __shfl_xor_sync(ALL_LANES, upper ? value[i] : value[COUNT / 2 + i], LANES / 2);
        return warp_sum_of_each<STEP, LANES / 2>(kept);
    }
}

/* Zero must be the identity of `combine`. */
template <typename T, typename Combine>
DEVICE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    value = warp_reduce(value, combine);
    __syncthreads(); /* an earlier call may still be reading */
    if (lane_id() == 0) of_warp[warp_id()] = value;
    __syncthreads();
    return warp_reduce(lane_id() < (int)blockDim.x / WARP ? of_warp[lane_id()] : T(0), combine);
}

template <typename T>
DEVICE T block_sum(T value) {
    return block_reduce(value, add_values());
}

/* The sum of the values of the lanes before this one. */
DEVICE int warp_sum_before(int value) {
    int through = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane_id() >= distance) through += earlier;
    }
    return through - value;
}

struct block_sums {
    int before, all;
};

/* The same of the block's threads, and the sum over all of them. */
DEVICE block_sums block_scan(int value) {
    __shared__ int of_warp[WARP];
    const int before = warp_sum_before(value);
    __syncthreads();
    if (lane_id() == WARP - 1) of_warp[warp_id()] = before + value;
    __syncthreads();
    const int sum = lane_id() < (int)blockDim.x / WARP ? of_warp[lane_id()] : 0;
    return {__reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? sum : 0) + before,
            __reduce_add_sync(ALL_LANES, sum)};
}

/* The values within a rank are those whose rank_key() is above `key`, and up to `ties` of those at it. */
struct rank_threshold {
    uint32_t key;
    int ties;
};

/* Finds what parts the `rank` highest of `count` values from the rest, 11 bits of its key at a time. The
 * block's size divides 2,048. */
DEVICE rank_threshold block_find_rank(const float *values, int count, int rank) {
    constexpr int BINS = 2048, AT_ONCE = 8; /* reads, which would otherwise each wait for the count before */
    __shared__ int histogram[BINS];
    __shared__ rank_threshold found;
    __shared__ bool is_parted; /* the bin lies wholly within the rank, so further bits do not matter */
    const int own_bins = BINS / blockDim.x, own_top = BINS - 1 - threadIdx.x * own_bins;
    rank_threshold so_far = {0, rank};
    uint32_t known = 0; /* the bits of so_far.key that are found */
    for (int shift = 21; known != ~0u; shift = max(shift - 11, 0)) {
        for (int i = 0; i < own_bins; i++) histogram[own_top - i] = 0;
        __syncthreads();
        for (int first = threadIdx.x; first < count; first += AT_ONCE * blockDim.x) {
            float value[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) value[i] = values[min(first + i * (int)blockDim.x, count - 1)];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const uint32_t key = rank_key(value[i]);
                if (first + i * (int)blockDim.x < count && (key & known) == so_far.key)
                    atomicAdd(&histogram[(key & ~known) >> shift], 1);
            }
        }
        __syncthreads();
        int own = 0;
        for (int i = 0; i < own_bins; i++) own += histogram[own_top - i];
        int wanted = so_far.ties - block_scan(own).before;
        for (int bin = own_top; bin > own_top - own_bins && wanted > 0; wanted -= histogram[bin--])
            if (histogram[bin] >= wanted)
                found = {so_far.key | (uint32_t)bin << shift, wanted}, is_parted = histogram[bin] == wanted;
        __syncthreads();
        so_far = found;
        known = is_parted ? ~0u : ~0u << shift;
    }
    return so_far;
}

/* ---- Four floats at a time */

DEVICE float4 load4(const float *from) {
    return *(const float4 *)from;
}

DEVICE void store4(float *to, float4 v) {
    *(float4 *)to = v;
}

DEVICE float component(float4 v, int i) {
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

DEVICE float4 splat4(float x) {
    return make_float4(x, x, x, x);
}

DEVICE float4 operator+(float4 a, float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

DEVICE float4 operator*(float4 a, float4 b) {
    return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
}

DEVICE float4 operator*(float4 a, float s) {
    return a * splat4(s);
}

/* a * s + b */
DEVICE float4 fma4(float4 a, float s, float4 b) {
    return make_float4(fmaf(a.x, s, b.x), fmaf(a.y, s, b.y), fmaf(a.z, s, b.z), fmaf(a.w, s, b.w));
}

DEVICE float dot4(float4 a, float4 b, float sum = 0) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

template <typename Function>
DEVICE float4 map4(float4 v, Function f) {
    return make_float4(f(v.x), f(v.y), f(v.z), f(v.w));
}

DEVICE float4 swiglu4(float4 g, float4 u, float clamp) {
    return make_float4(swiglu(g.x, u.x, clamp), swiglu(g.y, u.y, clamp), swiglu(g.z, u.z, clamp),
                       swiglu(g.w, u.w, clamp));
}

/* RoPE on channel pair `pair` of a row. */
DEVICE float2 rotated(float2 x, const step &s, int64_t row, int pair) {
    const rotation by = s.rotations[row * (ROPE_DIMS / 2) + pair];
    return make_float2(fmaf(x.x, by.cos, -x.y * by.sin), fmaf(x.y, by.cos, x.x * by.sin));
}

/* The same on the four channels from `channel` on, where those have RoPE. */
DEVICE float4 rotated4(float4 x, const step &s, int64_t row, int channel) {
    if (channel >= ROPE_DIMS) return x;
    const float2 low = rotated(make_float2(x.x, x.y), s, row, channel / 2);
    const float2 high = rotated(make_float2(x.z, x.w), s, row, channel / 2 + 1);
    return make_float4(low.x, low.y, high.x, high.y);
}

DEVICE uint2 to_f16x4(float4 v) {
    return make_uint2(f16x2_pack(v.x, v.y), f16x2_pack(v.z, v.w));
}

DEVICE float4 from_f16x4(f16x2 low, f16x2 high) {
    return make_float4(f16_to_float((uint16_t)low), f16_to_float(low >> 16), f16_to_float((uint16_t)high),
                       f16_to_float(high >> 16));
}

/* ---- Fitting any range of values into f16: scale by a power of two that puts the largest near 2^13. */

DEVICE uint32_t magnitude_bits(float4 v) {
    return __float_as_uint(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
}

struct f16_range {
    float shrink, restore;
};

DEVICE f16_range f16_range_for(uint32_t largest_magnitude_bits) {
    const uint32_t exponent = max(largest_magnitude_bits >> 23, 14u);
    return {__uint_as_float((267 - exponent) << 23), __uint_as_float((exponent - 13) << 23)};
}

#endif

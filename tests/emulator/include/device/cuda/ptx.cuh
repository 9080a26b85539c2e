/* ptx.cuh - the instructions of src/device/cuda/ptx.cuh, which describes them, computed on the host. */
#ifndef SLUICE_DEVICE_CUDA_PTX_CUH
#define SLUICE_DEVICE_CUDA_PTX_CUH

#include <cuda_runtime.h>
#include <stdint.h>

#include "base/clock.h"
#include "emulator/f16.h"

#define DEVICE static inline
#define MEMBER __device__ __forceinline__

typedef uint32_t f16x2;

namespace emulator {

struct mma_operands {
    f16x2 a[4], b[2];
    float4 c;
    site where;
};

struct tile_pair {
    f16x2 bits;
    site where;
};

struct tile_row {
    const void *address;
    site where;
};

void combine_mma(exchange &warp);
void combine_mma_bytes(exchange &warp);
void combine_tiles(exchange &warp);
void combine_tiles_transposed(exchange &warp);
void combine_transposed(exchange &warp);

} // namespace emulator

/* ---- f16 arithmetic */

DEVICE f16x2 f16x2_pack(float low, float high) {
    return emulator::narrow(low) | f16x2(emulator::narrow(high)) << 16;
}

DEVICE float f16_to_float(uint16_t bits) {
    return emulator::widen(bits);
}

/* An f32 has more than twice the digits of an f16, so one operation may be rounded twice without harm. */
DEVICE f16x2 f16x2_sub(f16x2 a, f16x2 b) {
    using emulator::widen;
    return f16x2_pack(widen(a) - widen(b), widen(a >> 16) - widen(b >> 16));
}

DEVICE f16x2 f16x2_mul(f16x2 a, f16x2 b) {
    using emulator::widen;
    return f16x2_pack(widen(a) * widen(b), widen(a >> 16) * widen(b >> 16));
}

DEVICE f16x2 f16x2_fma(f16x2 a, f16x2 b, f16x2 c) {
    using emulator::sum_rounded_to_odd, emulator::widen;
    return f16x2_pack(sum_rounded_to_odd(widen(a) * widen(b), widen(c)),
                      sum_rounded_to_odd(widen(a >> 16) * widen(b >> 16), widen(c >> 16)));
}

/* ---- Bits */

DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) {
        const uint32_t nibble = selector >> 4 * i, byte = uint8_t(bytes >> 8 * (nibble & 7));
        result |= (nibble & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return result;
}

DEVICE uint32_t select_bits(uint32_t clear, uint32_t set, uint32_t mask) {
    return (clear & ~mask) | (set & mask);
}

DEVICE float max_or_nan(float a, float b) {
    return isnan(a) || isnan(b) ? __uint_as_float(0x7fffffff) : a > b ? a : b;
}

DEVICE float quick_exp2(float x) {
    return exp2f(x);
}

DEVICE float quick_inverse(float x) {
    return 1 / x;
}

/* ---- Tensor cores */

EMULATED_INLINE void mma(float c[4], f16x2 a0, f16x2 a1, f16x2 a2, f16x2 a3, f16x2 b0, f16x2 b1,
                         emulator::site where = {}) {
    const emulator::mma_operands operands = {{a0, a1, a2, a3}, {b0, b1}, {c[0], c[1], c[2], c[3]}, where};
    const float4 sum = emulator::collective<float4>(operands, emulator::combine_mma, where);
    c[0] = sum.x, c[1] = sum.y, c[2] = sum.z, c[3] = sum.w;
}

EMULATED_INLINE void mma_bytes(int32_t c[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                               uint32_t b1, emulator::site where = {}) {
    const emulator::mma_operands operands = {{a0, a1, a2, a3}, {b0, b1}, {}, where};
    const int4 sum = emulator::collective<int4>(operands, emulator::combine_mma_bytes, where);
    c[0] += sum.x, c[1] += sum.y, c[2] += sum.z, c[3] += sum.w;
}

EMULATED_INLINE void mma_bytes(int32_t c[4], uint32_t a0, uint32_t a1, uint32_t b0,
                               emulator::site where = {}) {
    mma_bytes(c, a0, a1, 0, 0, b0, 0, where);
}

EMULATED_INLINE uint4 load_tiles(const void *row, emulator::site where = {}) {
    emulator::check_shared(row, 16, where);
    return emulator::collective<uint4>(emulator::tile_row{row, where}, emulator::combine_tiles, where);
}

EMULATED_INLINE uint4 load_tiles_transposed(const void *row, emulator::site where = {}) {
    emulator::check_shared(row, 16, where);
    return emulator::collective<uint4>(emulator::tile_row{row, where}, emulator::combine_tiles_transposed,
                                       where);
}

DEVICE f16x2 transposed(f16x2 own, emulator::site where = {}) {
    return emulator::collective<f16x2>(emulator::tile_pair{own, where}, emulator::combine_transposed, where);
}

/* ---- Memory */

template <typename T>
using kernel_parameter = const T &;

DEVICE int held(int value) {
    return value;
}

template <typename T>
DEVICE T *held(T *shared, emulator::site where = {}) {
    emulator::check_shared(shared, 1, where);
    return shared;
}

template <typename T>
DEVICE T *uniform_shared(T *shared, emulator::site where = {}) {
    return held(shared, where);
}

DEVICE int agreed(int value, emulator::site where = {}) {
    emulator::check_agreement(value, where);
    return value;
}

DEVICE int fresh_lane_id(void) {
    return emulator::running_lane;
}

DEVICE uint8_t *dynamic_shared(void) {
    return emulator::dynamic_shared_memory;
}

DEVICE void async_copy(void *shared, const void *global, int valid = 16, emulator::site where = {}) {
    emulator::start_copy(shared, global, valid, where);
}

DEVICE void async_commit(void) {
    emulator::commit_copies();
}

template <int PENDING>
DEVICE void async_wait(void) {
    emulator::deliver_copies(PENDING);
}

DEVICE void prefetch_to_l1(const void *) {}

DEVICE void prefetch_to_l2(const void *) {}

/* ---- Barriers in shared memory */

struct phase_barrier {
    uint64_t state;
};

DEVICE void barrier_open(phase_barrier *b, int arrivals, emulator::site where = {}) {
    emulator::open_phases(b, arrivals, where);
}

DEVICE void barrier_arrive(phase_barrier *b, emulator::site where = {}) {
    emulator::arrive_in_phase(b, 0, where);
}

DEVICE void barrier_arrive_for(phase_barrier *b, int arrivals, emulator::site where = {}) {
    if (emulator::running_lane < arrivals) barrier_arrive(b, where);
}

EMULATED_INLINE void barrier_wait(phase_barrier *b, uint32_t parity, emulator::site where = {}) {
    emulator::wait_for(emulator::combine_phase_wait, {b, parity, where});
}

EMULATED_INLINE bool barrier_test(phase_barrier *b, uint32_t parity, emulator::site where = {}) {
    return __all_sync(~0u, emulator::phase_number(b, where) % 2 != parity, where);
}

DEVICE void barrier_tie_copies(phase_barrier *b, emulator::site where = {}) {
    emulator::tie_copies(b, where);
}

EMULATED_INLINE void sync_first_warps(int warps, emulator::site where = {}) {
    emulator::wait_for(emulator::combine_first_warps, {nullptr, uint32_t(warps), where});
}

/* ---- Counters in global memory */

DEVICE void add_and_release(uint32_t *counter, uint32_t value) {
    *counter += value;
}

EMULATED_INLINE uint32_t poll_and_acquire(const uint32_t *counter, emulator::site where = {}) {
    emulator::wait_for(emulator::combine_poll, {counter, 0, where});
    return *counter;
}

/* ---- Bulk copies (TMA) */

#define HAS_BULK_COPIES emulator::has_tma()

DEVICE bool elect_lane(void) {
    return emulator::running_lane == 0;
}

DEVICE void fence_before_bulk_copies(void) {}

DEVICE void barrier_arrive_expecting(phase_barrier *b, uint32_t bytes, emulator::site where = {}) {
    emulator::arrive_in_phase(b, bytes, where);
}

DEVICE void bulk_copy(void *shared, const void *global, uint32_t bytes, phase_barrier *b,
                      emulator::site where = {}) {
    emulator::start_bulk_copy(shared, global, bytes, b, where);
}

/* ---- Overlapped launches */

DEVICE void wait_for_previous_kernel(void) {
    emulator::note_wait_for_previous_kernel();
}

DEVICE void release_next_kernel(void) {}

DEVICE uint64_t device_time_ns(void) {
    return uint64_t(clock_seconds() * 1e9);
}

#endif

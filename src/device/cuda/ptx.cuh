/* ptx.cuh - every machine instruction that the portable kernels ask for by name. All exist from sm_80 on, but
 * for those of TMA and of PDL, which do nothing before sm_90. The test emulator
 * replaces this file.
 *
 * An f16x2 is two f16 values in a word, the first in the low half. */
#ifndef SLUICE_DEVICE_CUDA_PTX_CUH
#define SLUICE_DEVICE_CUDA_PTX_CUH

#include <cuda_runtime.h>
#include <stdint.h>

#define DEVICE static __device__ __forceinline__
#define MEMBER __device__ __forceinline__

typedef uint32_t f16x2;

/* ---- f16 arithmetic, rounded to nearest */

DEVICE f16x2 f16x2_pack(float low, float high) {
    f16x2 r;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
    return r;
}

DEVICE float f16_to_float(uint16_t bits) {
    float r;
    asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(bits));
    return r;
}

DEVICE f16x2 f16x2_sub(f16x2 a, f16x2 b) {
    f16x2 r;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}

DEVICE f16x2 f16x2_mul(f16x2 a, f16x2 b) {
    f16x2 r;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
    return r;
}

DEVICE f16x2 f16x2_fma(f16x2 a, f16x2 b, f16x2 c) {
    f16x2 r;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
    return r;
}

/* ---- Bits */

/* Byte i of the result is byte (nibble i of `selector`) of the eight in `high:low`. A nibble's top bit
 * turns that byte into eight copies of its own top bit. */
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t r;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(low), "r"(high), "r"(selector));
    return r;
}

/* The bits of `set` where `mask` has ones, and those of `clear` elsewhere. */
DEVICE uint32_t select_bits(uint32_t clear, uint32_t set, uint32_t mask) {
    uint32_t r;
    asm("lop3.b32 %0, %1, %2, %3, 0xd8;" : "=r"(r) : "r"(clear), "r"(set), "r"(mask));
    return r;
}

/* The larger value, or NaN if either is. */
DEVICE float max_or_nan(float a, float b) {
    float r;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
    return r;
}

/* 1 / x to the last bit but one, for x in the normal range. */
DEVICE float quick_inverse(float x) {
    float r;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}

/* 2^x to 22 bits. What would be denormal is 0. */
DEVICE float quick_exp2(float x) {
    float r;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
    return r;
}

/* ---- Tensor cores. With g = lane / 4 and t = lane % 4:
 *   a0, a2: row g, columns 2t and 2t+1, then 2t+8 and 2t+9;  a1, a3: the same of row g+8
 *   b0, b1: column g, rows 2t and 2t+1, then 2t+8 and 2t+9
 *   c[0], c[1]: row g, columns 2t and 2t+1;  c[2], c[3]: the same of row g+8 */

/* c[16][8] += a[16][16] * b[16][8] */
DEVICE void mma(float c[4], f16x2 a0, f16x2 a1, f16x2 a2, f16x2 a3, f16x2 b0, f16x2 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

/* The same on signed bytes, with four to a word in place of two: c[16][8] += a[16][32] * b[32][8] */
DEVICE void mma_bytes(int32_t c[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                      uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

/* c[16][8] += a[16][16] * b[16][8] */
DEVICE void mma_bytes(int32_t c[4], uint32_t a0, uint32_t a1, uint32_t b0) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b0));
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* Four 8 x 8 tiles from shared memory. Lane 8i + r gives the address of tile i's row r, and each lane
 * gets row g, columns 2t and 2t+1 of every tile. */
DEVICE uint4 load_tiles(const void *row) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(row))
                 : "memory");
    return r;
}

/* The same, but each lane gets column g, rows 2t and 2t+1. */
DEVICE uint4 load_tiles_transposed(const void *row) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(row))
                 : "memory");
    return r;
}

/* An 8 x 8 tile of which each lane has row g, columns 2t and 2t+1. It gets column g, rows 2t and 2t+1. */
DEVICE f16x2 transposed(f16x2 own) {
    f16x2 r;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r) : "r"(own));
    return r;
}

/* ---- Memory */

/* All of a kernel's threads read one copy of it, so to the emulator it is a reference. */
template <typename T>
using kernel_parameter = T;

DEVICE uint8_t *dynamic_shared(void) {
    extern __shared__ __align__(128) uint8_t dynamic_bytes[];
    return dynamic_bytes;
}

/* The same value, but the compiler cannot see where it came from. To spare registers it would otherwise work
 * it out anew in every round of a loop. */
DEVICE int held(int value) {
    asm("" : "+r"(value));
    return value;
}

/* Only for an address in shared memory. */
template <typename T>
DEVICE T *held(T *shared) {
    return (T *)__cvta_shared_to_generic((uint32_t)held((int)shared_address(shared)));
}

/* For an address in shared memory that is the same in every lane. It goes to a uniform register, which a load
 * adds at no cost. The whole warp calls. */
template <typename T>
DEVICE T *uniform_shared(T *shared) {
    return (T *)__cvta_shared_to_generic(__reduce_max_sync(~0u, shared_address(shared)));
}

/* For a value that is the same in every lane, was read from memory and decides a branch. A compiler that
 * cannot tell that all lanes will go the same way uses no uniform registers from there on. A switch must go
 * by a kernel's parameter, even so. The whole warp calls. */
DEVICE int agreed(int value) {
    return __reduce_max_sync(~0u, value);
}

/* The opposite of held(): the lane's number, read anew. What is worked out from it is not moved out of a
 * loop, where it would take registers all the while. */
DEVICE int fresh_lane_id(void) {
    uint32_t lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane % 32;
}

/* Likewise threadIdx, in a block of one dimension. */
DEVICE uint3 fresh_thread_index(void) {
    uint32_t x;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
    __builtin_assume(x < 1024);
    return {x, 0, 0};
}

/* Starts a copy of 16 aligned bytes. */
DEVICE void async_copy(void *shared, const void *global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global)
                 : "memory");
}

/* The same, but only the first `valid` are read, and the rest become zeros. */
DEVICE void async_copy(void *shared, const void *global, int valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(valid)
                 : "memory");
}

/* Closes a group of this thread's copies. */
DEVICE void async_commit(void) {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but this thread's latest PENDING groups. Other threads see them after a barrier. */
template <int PENDING>
DEVICE void async_wait(void) {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void prefetch_to_l1(const void *global) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

DEVICE void prefetch_to_l2(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/* ---- Barriers in shared memory. A phase ends when so many threads have arrived and all the copies tied to
 * it have landed; the next then begins. */

struct phase_barrier {
    uint64_t state;
};

/* Other threads may use it after __syncthreads(). */
DEVICE void barrier_open(phase_barrier *b, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(b)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEVICE void barrier_arrive(phase_barrier *b) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(b))
                 : "memory");
}

/* Counts as so many arrivals, which must not be the phase's last. The whole warp calls. */
DEVICE void barrier_arrive_for(phase_barrier *b, int arrivals) {
    if (threadIdx.x % 32 == 0)
        asm volatile("{ .reg .b64 state; mbarrier.arrive.noComplete.shared.b64 state, [%0], %1; }" ::"r"(
                         shared_address(b)),
                     "r"(arrivals)
                     : "memory");
}

/* Waits for the end of the phase whose number, from 0, has this parity. The whole warp calls. */
DEVICE void barrier_wait(phase_barrier *b, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
#define BARRIER_TEST "mbarrier.try_wait.parity.shared.b64"
#else
#define BARRIER_TEST "mbarrier.test_wait.parity.shared.b64"
#endif
    asm volatile("{ .reg .pred ended; again: " BARRIER_TEST
                 " ended, [%0], %1; @!ended bra again; }" ::"r"(shared_address(b)),
                 "r"(parity)
                 : "memory");
#undef BARRIER_TEST
}

/* Whether that wait would end at once. The whole warp calls. */
DEVICE bool barrier_test(phase_barrier *b, uint32_t parity) {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(shared_address(b)), "r"(parity)
                 : "memory");
    return __all_sync(~0u, ended);
}

/* Ties all this thread's async_copy() calls so far to the present phase. */
DEVICE void barrier_tie_copies(phase_barrier *b) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(b)) : "memory");
}

/* __syncthreads() for the block's first warps. */
DEVICE void sync_first_warps(int warps) {
    asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory");
}

/* ---- Counters in global memory, by which the blocks of a cooperative launch wait for each other */

/* Whoever sees the sum also sees all that this thread has written or seen. */
DEVICE void add_and_release(uint32_t *counter, uint32_t value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

/* The whole warp calls. */
DEVICE uint32_t poll_and_acquire(const uint32_t *counter) {
    uint32_t r;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(r) : "l"(counter) : "memory");
    return r;
}

/* ---- Bulk copies (TMA), from sm_90 on. Addresses and sizes are multiples of 16. */

#if __CUDA_ARCH__ >= 900
constexpr bool HAS_BULK_COPIES = true;
#else
constexpr bool HAS_BULK_COPIES = false;
#endif

/* True in one lane of the warp, in such a way that the compiler knows it is only one. */
DEVICE bool elect_lane(void) {
#if __CUDA_ARCH__ >= 900
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
#else
    return threadIdx.x % 32 == 0;
#endif
}

/* Between a thread's reads of shared memory and the arrival that lets a bulk copy overwrite it. The arrival
 * alone does not wait for reads that are still under way. */
DEVICE void fence_before_bulk_copies(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* Arrives, and ties so many bytes of bulk copies to the present phase. */
DEVICE void barrier_arrive_expecting(phase_barrier *b, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(b)), "r"(bytes)
                 : "memory");
#endif
}

/* Later toolkits can name the block's own memory. For the cluster's, sm_120 would call into the driver. */
#if __CUDA_ARCH__ >= 1000
#define BULK_COPY "cp.async.bulk.shared::cta.global"
#else
#define BULK_COPY "cp.async.bulk.shared::cluster.global"
#endif

/* For data that is read once: L2 lets it go before anything else. */
DEVICE void bulk_copy(void *shared, const void *global, uint32_t bytes, phase_barrier *b) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; " BULK_COPY
                 ".mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(b))
                 : "memory");
#endif
}

/* ---- Overlapped launches */

/* Returns when the previous kernel has finished and its writes can be seen. */
DEVICE void wait_for_previous_kernel(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Once every block has called this or ended, the next kernel may start. */
DEVICE void release_next_kernel(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE uint64_t device_time_ns(void) {
    uint64_t r;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(r));
    return r;
}

#endif

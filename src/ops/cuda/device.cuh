/* device.cuh - the CUDA backend's state, and how every kernel is launched and begins.
 *
 * From sm_90 on, a kernel starts while the one before it is still running, and may fetch what no kernel
 * writes: weights, and the step's description. It then calls begin_kernel(), which waits for all earlier work
 * and lets its successor start. Before that call it must write nothing to global memory. Every block has to
 * make it. A kernel may let its successor start sooner, by begin_small_kernel(). Where follows_matvec() holds
 * it may read more before it waits, and work that is independent of that kernel runs ahead: its blocks wait
 * only as they end, so that a finished kernel still implies that all earlier ones are. */
#ifndef SLUICE_OPS_CUDA_DEVICE_CUH
#define SLUICE_OPS_CUDA_DEVICE_CUH

#include <assert.h>
#include <atomic>
#include <initializer_list>
#include <math.h>
#include <string.h>

#include "ops/cuda/ptx.cuh"

extern "C" {
#include "base/arena.h"
#include "base/arith.h"
#include "ops/activation.h"
#include "ops/backend.h"
#include "ops/rank.h"
#include "ops/scratch.h"
}

enum { WARP = 32, MAX_KERNELS = 64 };
constexpr unsigned ALL_LANES = 0xffffffffu;

struct codebooks;
struct recording;

struct cuda_backend {
    backend base;
    cudaStream_t stream[QUEUES];
    int multiprocessors;
    int block_shared_bytes, multiprocessor_shared_bytes;
    bool overlaps_launches, is_hopper;
    codebooks *books;
    std::atomic<cudaError_t> failure; /* the first, kept for good */

    /* The compute thread's. */
    recording *recordings;
    uint64_t *pending_stamp;
    int matvec_shared_bytes; /* if the latest kernel launched is that of matvec.cu; otherwise 0 */
    const void *prepared[MAX_KERNELS];
};

static inline cuda_backend *cuda_of(backend *be) {
    return (cuda_backend *)be;
}

void cuda_check(cuda_backend *cuda, cudaError_t code);

/* Whether `kernel` is launched for the first time. */
bool cuda_first_launch(cuda_backend *cuda, const void *kernel);

struct launch_shape {
    dim3 blocks;
    int threads;
    int shared_bytes; /* dynamic */
};

template <typename Args>
void launch(cuda_backend *cuda, void (*kernel)(uint64_t *, Args), launch_shape shape, const Args &args) {
    if (cuda_first_launch(cuda, (const void *)kernel)) {
        /* Kernels can share a multiprocessor only if they divide its memory alike between L1 and shared. */
        cudaFuncAttributes attributes = {};
        cuda_check(cuda, cudaFuncGetAttributes(&attributes, kernel));
        const int dynamic_bytes = cuda->block_shared_bytes - (int)attributes.sharedSizeBytes;
        cuda_check(cuda,
                   cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes));
        cuda_check(cuda, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
    }
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.blocks;
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = cuda->stream[QUEUE_COMPUTE];
    config.attrs = &overlap;
    config.numAttrs = cuda->overlaps_launches ? 1 : 0;
    cuda_check(cuda, cudaLaunchKernelEx(&config, kernel, cuda->pending_stamp, args));
    cuda->pending_stamp = nullptr;
    cuda->matvec_shared_bytes = 0;
}

/* Bounds for a kernel that must fit beside a block of matvec.cu, which leaves 7,168 registers for every four
 * warps. Older toolkits cannot ask for that, and there the next kernel starts later. */
#if CUDART_VERSION >= 12040
#define BESIDE_MATVEC(threads) __maxnreg__(7168 * 4 / (threads))
#else
#define BESIDE_MATVEC(threads) __launch_bounds__(threads)
#endif

/* The parameters of every kernel. */
#define KERNEL_PARAMETERS(Args) uint64_t *stamp, const __grid_constant__ Args a

DEVICE void begin_kernel(uint64_t *stamp, bool runs_ahead = false) {
    if (!runs_ahead) wait_for_previous_kernel();
    release_next_kernel();
    if (stamp && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) *stamp = device_time_ns();
}

/* A decode step's small kernels end sooner than the next can get ready, so they let it start at once. */
DEVICE void begin_small_kernel(const step &s) {
    if (s.decode) release_next_kernel();
}

DEVICE void raise_fault(const step &s, int row, int32_t fault) {
    atomicOr(&s.faults[s.row[row].segment], fault);
}

static inline arena scratch_of(const backend *be) {
    return arena{(uint8_t *)be->scratch, 0};
}

void cuda_embed(backend *be, const step *s, const embed_op *op);
void cuda_residual(backend *be, const step *s, const residual_op *op);
void cuda_project(backend *be, const step *s, const project_op *op);
void cuda_kda(backend *be, const step *s, const kda_op *op);
void cuda_append(backend *be, const step *s, const append_op *op);
void cuda_select(backend *be, const step *s, const select_op *op);
void cuda_attend(backend *be, const step *s, const attend_op *op);
void cuda_route(backend *be, const step *s, const route_op *op);
void cuda_experts(backend *be, const step *s, const experts_op *op);
void cuda_sample(backend *be, const step *s, const sample_op *op);

/* The operations that have other kernels for decode than for prefill. */
void decode_project(cuda_backend *cuda, const step *s, const project_op *op);
void decode_experts(cuda_backend *cuda, const step *s, const experts_op *op);
void decode_kda(cuda_backend *cuda, const step *s, const kda_op *op);
void prefill_project(cuda_backend *cuda, const step *s, const project_op *op);
void prefill_experts(cuda_backend *cuda, const step *s, const experts_op *op);
void prefill_kda(cuda_backend *cuda, const step *s, const kda_op *op);

/* Whether the next kernel can read, before it waits, all but the results of a projection or of experts. */
static inline bool follows_matvec(const cuda_backend *cuda) {
    return cuda->matvec_shared_bytes > 0;
}

#endif

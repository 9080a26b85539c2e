/* backend.cuh - what the CUDA operations share. Kernels follow the rule for PDL in device/cuda/device.cuh. */
#ifndef SLUICE_OPS_CUDA_BACKEND_CUH
#define SLUICE_OPS_CUDA_BACKEND_CUH

#include <initializer_list>
#include <math.h>

#include "device/cuda/device.cuh"

extern "C" {
#include "base/arena.h"
#include "ops/activation.h"
#include "ops/backend.h"
#include "ops/rank.h"
#include "ops/scratch.h"
}

struct codebooks;

struct cuda_backend : backend {
    cuda_device *gpu; /* `device`, as what it is */
    codebooks *books;
};

static inline cuda_backend *cuda_of(backend *be) {
    return static_cast<cuda_backend *>(be);
}

template <typename Args>
void launch(cuda_backend *cuda, void (*kernel)(uint64_t *, Args), launch_shape shape, const Args &args) {
    launch(cuda->gpu, kernel, shape, args);
}

/* Bounds for a kernel that must fit beside a block of gemv.cu, which leaves 7,168 registers for every four
 * warps. Older toolkits cannot ask for that, and there the next kernel starts later. */
#if CUDART_VERSION >= 12040
#define BESIDE_GEMV(threads) __maxnreg__(7168 * 4 / (threads))
#else
#define BESIDE_GEMV(threads) __launch_bounds__(threads)
#endif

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

#define AS_CUDA_FUNCTION(NAME, name) void cuda_##name(backend *be, const step *s, const name##_op *op);
OPERATIONS(AS_CUDA_FUNCTION)

/* The operations that have other kernels for decode than for prefill. */
void decode_project(cuda_backend *cuda, const step *s, const project_op *op);
void decode_experts(cuda_backend *cuda, const step *s, const experts_op *op);
void decode_kda(cuda_backend *cuda, const step *s, const kda_op *op);
void prefill_project(cuda_backend *cuda, const step *s, const project_op *op);
void prefill_experts(cuda_backend *cuda, const step *s, const experts_op *op);
void prefill_kda(cuda_backend *cuda, const step *s, const kda_op *op);

/* Whether the next kernel can read, before it waits, all but the results of a projection or of experts. */
static inline bool follows_gemv(const cuda_backend *cuda) {
    return cuda->gpu->primary_shared_bytes > 0;
}

#endif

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
struct grid_counter;
struct recorder;

struct cuda_backend : backend {
    cuda_device *gpu; /* `device`, as what it is */
    codebooks *books;
    recorder *decode;
    grid_counter *counters; /* of the decode kernel, in device memory */
};

static inline cuda_backend *cuda_of(backend *be) {
    return static_cast<cuda_backend *>(be);
}

template <typename Args>
void launch(cuda_backend *cuda, kernel_of<Args> kernel, launch_shape shape, const Args &args) {
    launch(cuda->gpu, kernel, shape, args);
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

/* How many of a step's rows have room in the scratch memory at once. */
static inline int rows_in_scratch(const backend *be, const step *s, uint64_t row_bytes) {
    return (int)MIN_OF((uint64_t)s->rows, be->scratch_bytes / row_bytes);
}

#define AS_CUDA_FUNCTION(NAME, name) void cuda_##name(backend *be, const step *s, const name##_op *op);
OPERATIONS(AS_CUDA_FUNCTION)

/* The operations that are instructions of one kernel in decode, and have kernels of their own in prefill. */
#define DECLARE_BOTH(name)                                                                                   \
    void decode_##name(cuda_backend *cuda, const step *s, const name##_op *op);                              \
    void prefill_##name(cuda_backend *cuda, const step *s, const name##_op *op)
DECLARE_BOTH(residual);
DECLARE_BOTH(project);
DECLARE_BOTH(kda);
DECLARE_BOTH(route);
DECLARE_BOTH(experts);
DECLARE_BOTH(kv_write);
DECLARE_BOTH(indexer_topk);
DECLARE_BOTH(sparse_attention);
DECLARE_BOTH(compress);
DECLARE_BOTH(window_attention);
#undef DECLARE_BOTH

sluice_status decode_open(cuda_backend *cuda, sluice_error *err);
void decode_close(cuda_backend *cuda);

#endif

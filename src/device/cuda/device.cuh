/* device.cuh - a GPU's state, and how every kernel is launched and begins.
 *
 * From sm_90 on, launches use programmatic dependent launch (PDL): a kernel starts while the one before it,
 * its primary, is still running, and may fetch what no kernel writes: weights, and the step's description. It
 * then calls begin_kernel(), which waits for all earlier work and lets its successor start. Before that call
 * it must write nothing to global memory. Every block has to make it, so that a finished kernel implies
 * that all earlier ones are. */
#ifndef SLUICE_DEVICE_CUDA_DEVICE_CUH
#define SLUICE_DEVICE_CUDA_DEVICE_CUH

#include <assert.h>
#include <atomic>
#include <string.h>

#include "device/cuda/ptx.cuh"

extern "C" {
#include "base/arith.h"
#include "device/device.h"
}

enum { WARP = 32, MAX_KERNELS = 128 };
constexpr unsigned ALL_LANES = 0xffffffffu;

struct cuda_graph;

struct cuda_device : device_context {
    cudaStream_t stream[STREAMS];
    int ordinal, multiprocessors;
    int block_shared_bytes;
    bool has_pdl, is_hopper;
    std::atomic<cudaError_t> failure; /* the first since device_recover() */

    /* The compute thread's. */
    cuda_graph *graphs;
    uint64_t *pending_stamp;
    bool weights_are_changing; /* in the latest kernel, so the next must not start early */
    /* Work that a backend is gathering for one launch. It goes before whatever else comes for the compute
     * stream. */
    struct {
        void (*launch)(void *context);
        void *context;
    } gathered;
    const void *prepared[MAX_KERNELS];
};

/* Opens the calling thread's current card. Once `*out` is set it must be closed, after a failure too. */
sluice_status cuda_device_open(cuda_device **out, sluice_error *err);

void cuda_check(cuda_device *gpu, cudaError_t code);

/* Launches the gathered work, if there is any. */
void cuda_submit(cuda_device *gpu);

void cuda_copy_pieces(cuda_device *gpu, const device_piece *pieces, int count);

/* Whether `kernel` is launched for the first time. */
bool cuda_first_launch(cuda_device *gpu, const void *kernel);

struct launch_shape {
    dim3 blocks;
    int threads;
    int shared_bytes; /* dynamic */
    bool cooperative; /* the blocks wait for each other, so all must be resident at once */
};

template <typename Args>
using kernel_of = void (*)(uint64_t *stamp, kernel_parameter<Args>);

/* After a failure nothing is launched, since a kernel could find its inputs unwritten and turn that into a
 * lost GPU. */
template <typename Args>
void launch(cuda_device *gpu, kernel_of<Args> kernel, launch_shape shape, const Args &args) {
    cuda_submit(gpu);
    if (cuda_first_launch(gpu, (const void *)kernel)) {
        /* Kernels can share a multiprocessor only if they divide its memory alike between L1 and shared. */
        cudaFuncAttributes compiled = {};
        cuda_check(gpu, cudaFuncGetAttributes(&compiled, kernel));
        const int dynamic_bytes = gpu->block_shared_bytes - (int)compiled.sharedSizeBytes;
        cuda_check(gpu,
                   cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes));
        cuda_check(gpu, cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
    }
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeCooperative;
    attributes[0].val.cooperative = shape.cooperative;
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.blocks;
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = gpu->stream[STREAM_COMPUTE];
    config.attrs = attributes;
    config.numAttrs = gpu->has_pdl && !gpu->weights_are_changing ? 2 : 1;
    if (gpu->failure == cudaSuccess)
        cuda_check(gpu, cudaLaunchKernelEx(&config, kernel, gpu->pending_stamp, args));
    gpu->pending_stamp = nullptr;
    gpu->weights_are_changing = false;
}

/* The parameters of every kernel. */
#define KERNEL_PARAMETERS(Args) uint64_t *stamp, const __grid_constant__ kernel_parameter<Args> a

DEVICE void begin_kernel(uint64_t *stamp) {
    wait_for_previous_kernel();
    release_next_kernel();
    if (stamp && (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0) *stamp = device_time_ns();
}

#endif

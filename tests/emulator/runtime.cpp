/* runtime.cpp - the emulated device: its memory, streams and graphs, and the limits of a launch. */
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <stdio.h>
#include <utility>
#include <vector>

#include "emulator/faults.h"
#include "grid.h"

typedef std::vector<std::function<void()>> captured_work;

struct CUstream_st {
    bool capturing;
    captured_work captured;
};
struct CUevent_st {};
struct CUgraph_st {
    captured_work work;
};
struct CUgraphExec_st {
    captured_work work;
};

namespace {

constexpr size_t DEVICE_BYTES = size_t(8) << 30;
constexpr size_t PLAIN_SHARED_BYTES = 48 << 10;

struct pose {
    const char *name;
    int capability;
    size_t block_kib;
    bool integrated;
};

/* An RTX 3090, an H100, an RTX 5090 and a DGX Spark. The H100 says that it is of the next generation, since
 * wgmma is not emulated. */
pose pose_from_environment() {
    static const pose POSES[] = {{"sm_86", 86, 99, false},
                                 {"large", 100, 227, false},
                                 {"sm_120", 120, 99, false},
                                 {"integrated", 121, 99, true}};
    const char *name = getenv("SLUICE_TEST_GPU");
    for (const pose &p : POSES)
        if (!name || strcmp(name, p.name) == 0) return p;
    fprintf(stderr, "SLUICE_TEST_GPU must be sm_86, large, sm_120 or integrated\n");
    abort();
}

const pose POSE = pose_from_environment();
const size_t MOST_SHARED_BYTES = POSE.block_kib << 10;
using emulator::MULTIPROCESSORS;

typedef std::map<uintptr_t, size_t> ranges; /* start -> bytes */

std::mutex state_lock;
ranges allocations, pinned;
size_t allocated_bytes;
std::map<const void *, size_t> shared_limits;

/* CUDA keeps this for each thread. Here it cannot be thread-local, as that is where shared memory lies. */
std::map<pthread_t, cudaError_t> last_errors;
std::mutex error_lock;

cudaError_t fail(cudaError_t error) {
    const std::lock_guard<std::mutex> hold(error_lock);
    return last_errors[pthread_self()] = error;
}

std::atomic<int> calls_until_fault;
std::atomic<bool> fault_is_sticky, is_lost;

/* A file at $SLUICE_TEST_GPU_FAULT that holds "once" or "lost" sets a fault off in a running program. */
void look_for_fault_file() {
    static const char *const path = getenv("SLUICE_TEST_GPU_FAULT");
    FILE *file = path ? fopen(path, "r") : nullptr;
    if (!file) return;
    emulator_fail_call(1, fgetc(file) == 'l');
    fclose(file);
    remove(path);
}

/* Called by all that puts work on a stream, waits for it, or makes a graph. */
cudaError_t injected_fault() {
    look_for_fault_file();
    const bool now = calls_until_fault > 0 && --calls_until_fault == 0;
    if (now && fault_is_sticky) is_lost = true;
    return is_lost ? fail(cudaErrorLaunchFailure) : now ? fail(cudaErrorMemoryAllocation) : cudaSuccess;
}

/* How many bytes from `address` on belong to one of the ranges. */
size_t bytes_left(const ranges &in, const void *address) {
    const std::lock_guard<std::mutex> hold(state_lock);
    auto found = in.upper_bound(uintptr_t(address));
    if (found == in.begin()) return 0;
    --found;
    const size_t offset = uintptr_t(address) - found->first;
    return offset < found->second ? found->second - offset : 0;
}

size_t shared_limit(const void *kernel) {
    const std::lock_guard<std::mutex> hold(state_lock);
    return shared_limits.try_emplace(kernel, PLAIN_SHARED_BYTES).first->second;
}

bool is_capturing(cudaStream_t stream) {
    return stream && stream->capturing;
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
    if (const cudaError_t fault = injected_fault()) return fault;
    if (is_capturing(stream))
        stream->captured.push_back(std::move(work));
    else
        work();
    return cudaSuccess;
}

/* Waiting cannot be captured, and nor can events, since no graph here spans two streams. */
cudaError_t outside_capture(cudaStream_t stream) {
    return is_capturing(stream) ? fail(cudaErrorStreamCaptureUnsupported) : injected_fault();
}

bool can_copy(const void *address, size_t bytes, bool must_be_device, cudaStream_t stream) {
    if (const size_t left = bytes_left(allocations, address)) return bytes <= left;
    if (must_be_device) return false;
    if (const size_t left = bytes_left(pinned, address)) return bytes <= left;
    return address && !is_capturing(stream);
}

bool within(dim3 size, dim3 most) {
    return size.x - 1 < most.x && size.y - 1 < most.y && size.z - 1 < most.z;
}

template <typename T>
cudaError_t create(T **handle, T value) {
    *handle = new T(std::move(value));
    return cudaSuccess;
}

template <typename T>
cudaError_t destroy(T *handle) {
    if (!handle) return fail(cudaErrorInvalidValue);
    delete handle;
    return cudaSuccess;
}

} // namespace

extern "C" int emulator_fail_call(int calls, bool sticky) {
    is_lost = false;
    fault_is_sticky = sticky;
    return calls_until_fault.exchange(calls);
}

cudaError_t cudaGetLastError() {
    const std::lock_guard<std::mutex> hold(error_lock);
    return std::exchange(last_errors[pthread_self()], cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorHostMemoryAlreadyRegistered: return "the memory is already pinned";
    case cudaErrorHostMemoryNotRegistered: return "the memory is not pinned";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    default: return "unknown error";
    }
}

/* ---- The device */

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "Emulated GPU");
    properties->major = POSE.capability / 10;
    properties->minor = POSE.capability % 10;
    properties->integrated = POSE.integrated;
    properties->canUseHostPointerForRegisteredMem = 1;
    properties->multiProcessorCount = MULTIPROCESSORS;
    properties->l2CacheSize = 1 << 20;
    properties->totalGlobalMem = DEVICE_BYTES;
    properties->sharedMemPerBlock = PLAIN_SHARED_BYTES;
    properties->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
    properties->sharedMemPerMultiprocessor = MOST_SHARED_BYTES + 1024;
    return cudaSetDevice(device);
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    return cudaDriverGetVersion(version);
}

cudaError_t cudaDeviceSynchronize() {
    return is_lost ? fail(cudaErrorLaunchFailure) : cudaSuccess;
}

/* ---- Streams, events and graphs */

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    return create(stream, {});
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return destroy(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return outside_capture(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) {
    return outside_capture(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    return create(event, {});
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return destroy(event);
}

cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t stream) {
    return outside_capture(stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t) {
    return injected_fault();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    if (!stream || stream->capturing) return fail(cudaErrorIllegalState);
    if (const cudaError_t fault = injected_fault()) return fault;
    stream->capturing = true;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!is_capturing(stream)) return fail(cudaErrorIllegalState);
    stream->capturing = false;
    return create(graph, {std::exchange(stream->captured, {})});
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    if (const cudaError_t fault = injected_fault()) return fault;
    return graph ? create(executable, {graph->work}) : fail(cudaErrorInvalidValue);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (!executable) return fail(cudaErrorInvalidValue);
    if (const cudaError_t refusal = outside_capture(stream)) return refusal;
    for (const auto &work : executable->work) work();
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return destroy(graph);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return destroy(executable);
}

/* ---- Memory */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    const std::lock_guard<std::mutex> hold(state_lock);
    *free_bytes = DEVICE_BYTES - allocated_bytes;
    *total_bytes = DEVICE_BYTES;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    const std::lock_guard<std::mutex> hold(state_lock);
    *memory = nullptr;
    if (bytes == 0) return cudaSuccess;
    if (bytes > DEVICE_BYTES - allocated_bytes || posix_memalign(memory, 256, bytes) != 0)
        return fail(cudaErrorMemoryAllocation);
    memset(*memory, emulator::POISON_BYTE, bytes);
    allocations[uintptr_t(*memory)] = bytes;
    allocated_bytes += bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
    if (!memory) return cudaSuccess;
    const std::lock_guard<std::mutex> hold(state_lock);
    const auto allocation = allocations.extract(uintptr_t(memory));
    if (!allocation) return fail(cudaErrorInvalidValue);
    allocated_bytes -= allocation.mapped();
    free(memory);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *host, size_t bytes, unsigned) {
    if (!host || bytes == 0) return fail(cudaErrorInvalidValue);
    if (bytes_left(pinned, host) > 0) return fail(cudaErrorHostMemoryAlreadyRegistered);
    const std::lock_guard<std::mutex> hold(state_lock);
    pinned[uintptr_t(host)] = bytes;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *host) {
    const std::lock_guard<std::mutex> hold(state_lock);
    return pinned.erase(uintptr_t(host)) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (bytes == 0) return cudaSuccess;
    const bool both = kind == cudaMemcpyDeviceToDevice;
    if (!can_copy(to, bytes, both || kind == cudaMemcpyHostToDevice, stream) ||
        !can_copy(from, bytes, both || kind == cudaMemcpyDeviceToHost, stream))
        return fail(cudaErrorInvalidValue);
    return enqueue(stream, [=] { memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t bytes, cudaStream_t stream) {
    if (!emulator::device_can_reach(to, bytes)) return fail(cudaErrorInvalidValue);
    return enqueue(stream, [=] { memset(to, byte, bytes); });
}

bool emulator::has_tma() {
    return POSE.capability >= 90;
}

bool emulator::device_can_reach(const void *address, size_t bytes) {
    return bytes <= bytes_left(allocations, address) || bytes <= bytes_left(pinned, address);
}

/* ---- Kernels */

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
    if (size_t(value) > MOST_SHARED_BYTES) return fail(cudaErrorInvalidValue);
    const std::lock_guard<std::mutex> hold(state_lock);
    shared_limits[kernel] = value;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = {};
    attributes->binaryVersion = attributes->ptxVersion = POSE.capability;
    attributes->maxThreadsPerBlock = emulator::MAX_BLOCK_THREADS;
    attributes->maxDynamicSharedSizeBytes = int(shared_limit(kernel));
    return cudaSuccess;
}

bool emulator::is_cooperative(const cudaLaunchConfig_t &config) {
    return std::any_of(config.attrs, config.attrs + config.numAttrs, [](const cudaLaunchAttribute &a) {
        return a.id == cudaLaunchAttributeCooperative && a.val.cooperative;
    });
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &config, const void *kernel,
                             std::function<void()> thread_body) {
    const dim3 threads = config.blockDim;
    if (!within(config.gridDim, {INT32_MAX, 65535, 65535}) || !within(threads, {1024, 1024, 64}) ||
        threads.x * threads.y * threads.z > MAX_BLOCK_THREADS)
        return fail(cudaErrorInvalidConfiguration);
    if (config.dynamicSmemBytes > shared_limit(kernel)) return fail(cudaErrorInvalidValue);
    const bool cooperative = is_cooperative(config);
    if (cooperative && config.gridDim.x * config.gridDim.y * config.gridDim.z > MULTIPROCESSORS)
        return fail(cudaErrorInvalidConfiguration);
    const grid g = {kernel,      config.gridDim,        threads, config.dynamicSmemBytes,
                    cooperative, std::move(thread_body)};
    return enqueue(config.stream, [g] { run_grid(g); });
}

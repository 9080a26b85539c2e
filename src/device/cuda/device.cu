/* device.cu - one NVIDIA GPU: opening it, its memory, its streams, events and CUDA graphs. */
#include "device/cuda/device.cuh"

#include <new>
#include <stdio.h>
#include <utility>

struct cuda_graph {
    cuda_graph *next;
    uint64_t key;
    cudaGraphExec_t executable;
};

/* CUDA's current card is each thread's own, and starts as the first. */
static cuda_device *gpu_of(device_context *dev) {
    cuda_device *gpu = static_cast<cuda_device *>(dev);
    cudaSetDevice(gpu->ordinal);
    return gpu;
}

bool cuda_first_launch(cuda_device *gpu, const void *kernel) {
    const void **entry = gpu->prepared;
    while (*entry && *entry != kernel) entry++;
    assert(entry < gpu->prepared + MAX_KERNELS - 1);
    const bool first = !*entry;
    *entry = kernel;
    return first;
}

/* A stamp that is pending was asked for after that work. */
void cuda_submit(cuda_device *gpu) {
    if (!gpu->gathered.launch) return;
    const auto work = std::exchange(gpu->gathered, {});
    uint64_t *const stamp = std::exchange(gpu->pending_stamp, nullptr);
    work.launch(work.context);
    gpu->pending_stamp = stamp;
}

/* For a call that is about to use it. */
static cudaStream_t stream_of(device_context *dev, device_stream stream) {
    cuda_device *gpu = gpu_of(dev);
    if (stream == STREAM_COMPUTE) cuda_submit(gpu);
    return gpu->stream[stream];
}

/* ---- Failures */

void cuda_check(cuda_device *gpu, cudaError_t code) {
    cudaError_t none = cudaSuccess;
    if (code != cudaSuccess) gpu->failure.compare_exchange_strong(none, code);
}

static sluice_status kept_failure(cuda_device *gpu, sluice_error *err) {
    const cudaError_t code = gpu->failure.load();
    if (code == cudaSuccess) return SLUICE_OK;
    return FAIL(err, SLUICE_E_DEVICE, "%s failed: %s (CUDA error %d)", gpu->name, cudaGetErrorString(code),
                (int)code);
}

/* CUDA's sticky errors, such as a bad address or a GPU that has left the bus, fail every later call of the
 * process. The others concern one call, which may have been one that prepared a kernel. */
static bool cuda_recover(device_context *dev) {
    cuda_device *gpu = gpu_of(dev);
    cudaDeviceSynchronize(); /* takes a failure that was still on its way */
    if (cudaDeviceSynchronize() != cudaSuccess) return false;
    memset(gpu->prepared, 0, sizeof gpu->prepared);
    gpu->pending_stamp = nullptr;
    gpu->gathered = {};
    gpu->failure = cudaSuccess;
    return true;
}

/* ---- Memory */

static void cuda_memory(device_context *dev, uint64_t *free_bytes, uint64_t *total_bytes) {
    size_t free = 0, total = 0;
    cuda_check(gpu_of(dev), cudaMemGetInfo(&free, &total));
    *free_bytes = free;
    *total_bytes = total;
}

static sluice_status cuda_allocate(device_context *dev, uint64_t bytes, void **out, sluice_error *err) {
    gpu_of(dev);
    const cudaError_t code = cudaMalloc(out, MAX_OF(bytes, 1));
    if (code == cudaSuccess) return SLUICE_OK;
    *out = nullptr;
    uint64_t free_bytes, total_bytes;
    cuda_memory(dev, &free_bytes, &total_bytes);
    return FAIL(
        err, SLUICE_E_MEMORY,
        "cannot allocate %.2f GiB on %s, which has %.2f GiB free: %s; close other programs that use it",
        in_gib(bytes), dev->name, in_gib(free_bytes), cudaGetErrorString(code));
}

static void cuda_release(device_context *dev, void *memory) {
    cuda_check(gpu_of(dev), cudaFree(memory));
}

static sluice_status cuda_pin(device_context *dev, void *host, uint64_t bytes, sluice_error *err) {
    gpu_of(dev);
    const cudaError_t code = cudaHostRegister(host, bytes, cudaHostRegisterDefault);
    if (code == cudaSuccess) return SLUICE_OK;
    return FAIL(err, SLUICE_E_MEMORY, "cannot pin %.2f GiB of RAM: %s; free some memory or raise `ulimit -l`",
                in_gib(bytes), cudaGetErrorString(code));
}

static void cuda_unpin(device_context *dev, void *host) {
    cuda_check(gpu_of(dev), cudaHostUnregister(host));
}

/* ---- Streams */

static void cuda_copy(device_context *dev, device_stream stream, void *to, const void *from, uint64_t bytes) {
    cuda_check(gpu_of(dev), cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(dev, stream)));
}

static void cuda_copy_by_kernel(device_context *dev, const device_piece *pieces, int count) {
    cuda_copy_pieces(gpu_of(dev), pieces, count);
}

static void cuda_fill(device_context *dev, device_stream stream, void *to, int byte, uint64_t bytes) {
    cuda_check(gpu_of(dev), cudaMemsetAsync(to, byte, bytes, stream_of(dev, stream)));
}

static __global__ void timestamp_kernel(uint64_t *stamp, kernel_parameter<int>) {
    begin_kernel(stamp);
}

static void flush(cuda_device *gpu) {
    cuda_submit(gpu);
    if (gpu->pending_stamp) launch(gpu, timestamp_kernel, {dim3(1), WARP, 0}, 0);
}

static void cuda_timestamp(device_context *dev, uint64_t *time_ns) {
    cuda_device *gpu = gpu_of(dev);
    if (gpu->pending_stamp) flush(gpu);
    gpu->pending_stamp = time_ns;
}

static void cuda_submit_gathered(device_context *dev) {
    cuda_submit(gpu_of(dev));
}

static sluice_status cuda_synchronize(device_context *dev, device_stream stream, sluice_error *err) {
    cuda_device *gpu = gpu_of(dev);
    if (stream == STREAM_COMPUTE) flush(gpu);
    cuda_check(gpu, cudaStreamSynchronize(gpu->stream[stream]));
    return kept_failure(gpu, err);
}

static void *cuda_native_stream(device_context *dev, device_stream stream) {
    cuda_device *gpu = gpu_of(dev);
    if (stream == STREAM_COMPUTE) flush(gpu);
    return gpu->stream[stream];
}

/* ---- Events */

static sluice_status cuda_event_create(device_context *dev, device_event **out, sluice_error *err) {
    cuda_device *gpu = gpu_of(dev);
    cudaEvent_t event = nullptr;
    cuda_check(gpu, cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    *out = (device_event *)event;
    return kept_failure(gpu, err);
}

static void cuda_event_destroy(device_context *dev, device_event *event) {
    if (event) cuda_check(gpu_of(dev), cudaEventDestroy((cudaEvent_t)event));
}

static void cuda_event_record(device_context *dev, device_stream stream, device_event *event) {
    cuda_check(gpu_of(dev), cudaEventRecord((cudaEvent_t)event, stream_of(dev, stream)));
}

static void cuda_stream_wait(device_context *dev, device_stream stream, device_event *event) {
    cuda_check(gpu_of(dev), cudaStreamWaitEvent(stream_of(dev, stream), (cudaEvent_t)event, 0));
}

static sluice_status cuda_event_synchronize(device_context *dev, device_event *event, sluice_error *err) {
    cuda_check(gpu_of(dev), cudaEventSynchronize((cudaEvent_t)event));
    return kept_failure(gpu_of(dev), err);
}

/* ---- CUDA graphs */

/* NULL after a failure: a graph that lacks a kernel must never be kept. */
static cuda_graph *capture(cuda_device *gpu, uint64_t key, graph_body *body, void *context) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    const cudaError_t began =
        cudaStreamBeginCapture(gpu->stream[STREAM_COMPUTE], cudaStreamCaptureModeRelaxed);
    cuda_check(gpu, began);
    if (began != cudaSuccess) return nullptr;
    body(context);
    flush(gpu);
    cuda_check(gpu, cudaStreamEndCapture(gpu->stream[STREAM_COMPUTE], &graph));
    if (gpu->failure == cudaSuccess) cuda_check(gpu, cudaGraphInstantiate(&executable, graph, 0));
    if (graph) cuda_check(gpu, cudaGraphDestroy(graph));
    if (!executable) return nullptr;

    cuda_graph *kept = new (std::nothrow) cuda_graph{gpu->graphs, key, executable};
    if (kept) return gpu->graphs = kept;
    cuda_check(gpu, cudaErrorMemoryAllocation);
    cudaGraphExecDestroy(executable);
    return nullptr;
}

static void cuda_run_graph(device_context *dev, uint64_t key, graph_body *body, void *context) {
    cuda_device *gpu = gpu_of(dev);
    flush(gpu);
    cuda_graph *graph = gpu->graphs;
    while (graph && graph->key != key) graph = graph->next;
    if (!graph) graph = capture(gpu, key, body, context);
    if (graph && gpu->failure == cudaSuccess)
        cuda_check(gpu, cudaGraphLaunch(graph->executable, gpu->stream[STREAM_COMPUTE]));
}

static void cuda_drop_graphs(device_context *dev) {
    cuda_device *gpu = gpu_of(dev);
    while (cuda_graph *graph = gpu->graphs) {
        cudaGraphExecDestroy(graph->executable);
        gpu->graphs = graph->next;
        delete graph;
    }
}

/* ---- Opening and closing */

static void cuda_close(device_context *dev) {
    cuda_device *gpu = gpu_of(dev);
    for (cudaStream_t stream : gpu->stream)
        if (stream) cudaStreamSynchronize(stream), cudaStreamDestroy(stream);
    cuda_drop_graphs(dev);
    delete gpu;
}

static const device_calls CUDA_CALLS = {
    .close = cuda_close,
    .memory = cuda_memory,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .copy = cuda_copy,
    .copy_pieces = cuda_copy_by_kernel,
    .fill = cuda_fill,
    .synchronize = cuda_synchronize,
    .event_create = cuda_event_create,
    .event_destroy = cuda_event_destroy,
    .event_record = cuda_event_record,
    .stream_wait = cuda_stream_wait,
    .event_synchronize = cuda_event_synchronize,
    .run_graph = cuda_run_graph,
    .drop_graphs = cuda_drop_graphs,
    .timestamp = cuda_timestamp,
    .submit = cuda_submit_gathered,
    .recover = cuda_recover,
    .native_stream = cuda_native_stream,
};

static sluice_status find_gpu(cudaDeviceProp *gpu, int *ordinal, sluice_error *err) {
    int driver = 0, runtime = 0, count = 0;
    cudaDriverGetVersion(&driver);
    cudaRuntimeGetVersion(&runtime);
    if (driver == 0) return FAIL(err, SLUICE_E_DEVICE, "no NVIDIA driver was found; install one");
    if (driver / 1000 < runtime / 1000)
        return FAIL(err, SLUICE_E_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d, and this program was built with CUDA %d; update "
                    "the driver, or build with an older toolkit",
                    driver / 1000, driver % 1000 / 10, runtime / 1000);
    cudaError_t code = cudaGetDeviceCount(&count);
    if (code == cudaSuccess) code = cudaGetDevice(ordinal);
    if (code == cudaSuccess) code = cudaGetDeviceProperties(gpu, *ordinal);
    if (code == cudaSuccess) code = cudaSetDevice(*ordinal);
    if (code != cudaSuccess)
        return FAIL(err, SLUICE_E_DEVICE, "no usable GPU: %s; check nvidia-smi", cudaGetErrorString(code));
    if (gpu->major < 8)
        return FAIL(err, SLUICE_E_DEVICE,
                    "%s has compute capability %d.%d, and Sluice needs 8.0 (Ampere) or later", gpu->name,
                    gpu->major, gpu->minor);
    cudaFuncAttributes attributes;
    code = cudaFuncGetAttributes(&attributes, timestamp_kernel);
    if (code != cudaSuccess)
        return FAIL(
            err, SLUICE_E_DEVICE,
            "this build cannot run on %s: %s; build it with CMAKE_FLAGS=-DCMAKE_CUDA_ARCHITECTURES=%d%d",
            gpu->name, cudaGetErrorString(code), gpu->major, gpu->minor);
    return SLUICE_OK;
}

sluice_status cuda_device_open(cuda_device **out, sluice_error *err) {
    cudaDeviceProp properties;
    int ordinal = 0;
    TRY(find_gpu(&properties, &ordinal, err));
    cuda_device *gpu = *out = new (std::nothrow) cuda_device();
    if (!gpu) return FAIL(err, SLUICE_E_MEMORY, "out of memory to open the GPU");
    gpu->call = &CUDA_CALLS;
    gpu->ordinal = ordinal;
    snprintf(gpu->name, sizeof gpu->name, "%.*s", (int)sizeof gpu->name - 1, properties.name);
    gpu->is_gpu = true;
    gpu->shares_host_memory = properties.integrated != 0;
    gpu->addresses_pinned_memory = properties.canUseHostPointerForRegisteredMem != 0;
    gpu->is_hopper = properties.major == 9;
    gpu->multiprocessors = properties.multiProcessorCount;
    gpu->block_shared_bytes = (int)properties.sharedMemPerBlockOptin;
    for (cudaStream_t &stream : gpu->stream)
        cuda_check(gpu, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

    /* Code that was compiled for an older GPU has no PDL waits in it, even where it runs on a newer one. */
    cudaFuncAttributes attributes = {};
    cuda_check(gpu, cudaFuncGetAttributes(&attributes, timestamp_kernel));
    gpu->has_pdl = attributes.ptxVersion >= 90;
    return kept_failure(gpu, err);
}

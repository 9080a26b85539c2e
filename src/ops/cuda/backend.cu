/* One NVIDIA GPU as a device: opening it, its memory, its two streams, and recorded programs. */
#include <new>
#include <stdio.h>

#include "ops/cuda/formats.cuh"

extern "C" {
#include "formats/quant/codebooks.h"
}

struct recording {
    recording *next;
    uint64_t key;
    cudaGraphExec_t graph;
};

void cuda_check(cuda_backend *cuda, cudaError_t code) {
    cudaError_t none = cudaSuccess;
    if (code != cudaSuccess) cuda->failure.compare_exchange_strong(none, code);
}

bool cuda_first_launch(cuda_backend *cuda, const void *kernel) {
    const void **entry = cuda->prepared;
    while (*entry && *entry != kernel) entry++;
    assert(entry < cuda->prepared + MAX_KERNELS - 1);
    const bool first = !*entry;
    *entry = kernel;
    return first;
}

static sluice_status kept_failure(cuda_backend *cuda, sluice_error *err) {
    const cudaError_t code = cuda->failure.load();
    if (code == cudaSuccess) return SLUICE_OK;
    return FAIL(err, SLUICE_E_DEVICE,
                "%s failed: %s (CUDA error %d); restart the program, and report it if it happens again",
                cuda->base.info.name, cudaGetErrorString(code), (int)code);
}

/* ---- Memory */

static void cuda_memory(backend *be, uint64_t *free_bytes, uint64_t *total_bytes) {
    size_t free = 0, total = 0;
    cuda_check(cuda_of(be), cudaMemGetInfo(&free, &total));
    *free_bytes = free;
    *total_bytes = total;
}

static sluice_status cuda_allocate(backend *be, uint64_t bytes, void **out, sluice_error *err) {
    const cudaError_t code = cudaMalloc(out, MAX_OF(bytes, 1));
    if (code == cudaSuccess) return SLUICE_OK;
    *out = nullptr;
    uint64_t free_bytes, total_bytes;
    cuda_memory(be, &free_bytes, &total_bytes);
    return FAIL(
        err, SLUICE_E_MEMORY,
        "cannot allocate %.2f GiB on %s, which has %.2f GiB free: %s; close other programs that use it",
        in_gib(bytes), be->info.name, in_gib(free_bytes), cudaGetErrorString(code));
}

static void cuda_release(backend *be, void *memory) {
    cuda_check(cuda_of(be), cudaFree(memory));
}

static sluice_status cuda_pin(backend *, void *host, uint64_t bytes, sluice_error *err) {
    const cudaError_t code = cudaHostRegister(host, bytes, cudaHostRegisterDefault);
    if (code == cudaSuccess) return SLUICE_OK;
    return FAIL(err, SLUICE_E_MEMORY, "cannot pin %.2f GiB of RAM: %s; free some memory or raise `ulimit -l`",
                in_gib(bytes), cudaGetErrorString(code));
}

static void cuda_unpin(backend *be, void *host) {
    cuda_check(cuda_of(be), cudaHostUnregister(host));
}

/* ---- Queues */

static void cuda_copy(backend *be, backend_queue queue, void *to, const void *from, uint64_t bytes) {
    cuda_check(cuda_of(be), cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda_of(be)->stream[queue]));
}

static void cuda_fill(backend *be, backend_queue queue, void *to, int byte, uint64_t bytes) {
    cuda_check(cuda_of(be), cudaMemsetAsync(to, byte, bytes, cuda_of(be)->stream[queue]));
}

static __global__ void stamp_kernel(uint64_t *stamp, int) {
    begin_kernel(stamp);
}

static void flush_stamp(cuda_backend *cuda) {
    if (cuda->pending_stamp) launch(cuda, stamp_kernel, {dim3(1), WARP, 0}, 0);
}

static void cuda_stamp(backend *be, uint64_t *time_ns) {
    flush_stamp(cuda_of(be));
    cuda_of(be)->pending_stamp = time_ns;
}

static sluice_status cuda_finish(backend *be, backend_queue queue, sluice_error *err) {
    cuda_backend *cuda = cuda_of(be);
    if (queue == QUEUE_COMPUTE) flush_stamp(cuda);
    cuda_check(cuda, cudaStreamSynchronize(cuda->stream[queue]));
    return kept_failure(cuda, err);
}

static sluice_status cuda_fence_open(backend *be, backend_fence **out, sluice_error *err) {
    cudaEvent_t event = nullptr;
    cuda_check(cuda_of(be), cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    *out = (backend_fence *)event;
    return kept_failure(cuda_of(be), err);
}

static void cuda_fence_close(backend *be, backend_fence *fence) {
    if (fence) cuda_check(cuda_of(be), cudaEventDestroy((cudaEvent_t)fence));
}

static void cuda_signal(backend *be, backend_queue queue, backend_fence *fence) {
    cuda_check(cuda_of(be), cudaEventRecord((cudaEvent_t)fence, cuda_of(be)->stream[queue]));
}

static void cuda_follow(backend *be, backend_queue queue, backend_fence *fence) {
    cuda_check(cuda_of(be), cudaStreamWaitEvent(cuda_of(be)->stream[queue], (cudaEvent_t)fence, 0));
}

static sluice_status cuda_wait(backend *be, backend_fence *fence, sluice_error *err) {
    cuda_check(cuda_of(be), cudaEventSynchronize((cudaEvent_t)fence));
    return kept_failure(cuda_of(be), err);
}

/* ---- Recorded programs */

static recording *record(cuda_backend *cuda, uint64_t key, backend_program *program, void *context) {
    recording *r = new (std::nothrow) recording{cuda->recordings, key, nullptr};
    if (!r) return nullptr;
    cuda->recordings = r;
    cudaGraph_t graph = nullptr;
    cuda_check(cuda, cudaStreamBeginCapture(cuda->stream[QUEUE_COMPUTE], cudaStreamCaptureModeRelaxed));
    program(context);
    flush_stamp(cuda);
    cuda_check(cuda, cudaStreamEndCapture(cuda->stream[QUEUE_COMPUTE], &graph));
    if (!graph) return r;
    cuda_check(cuda, cudaGraphInstantiate(&r->graph, graph, 0));
    cuda_check(cuda, cudaGraphDestroy(graph));
    return r;
}

static void cuda_replay(backend *be, uint64_t key, backend_program *program, void *context) {
    cuda_backend *cuda = cuda_of(be);
    flush_stamp(cuda);
    cuda->matvec_shared_bytes = 0; /* a replay overlaps with nothing */
    recording *r = cuda->recordings;
    while (r && r->key != key) r = r->next;
    if (!r) r = record(cuda, key, program, context);
    if (!r)
        program(context); /* no memory to keep a record in */
    else if (r->graph)
        cuda_check(cuda, cudaGraphLaunch(r->graph, cuda->stream[QUEUE_COMPUTE]));
    cuda->matvec_shared_bytes = 0;
}

/* ---- Operations with a kernel family for each kind of step */

void cuda_project(backend *be, const step *s, const project_op *op) {
    (s->decode ? decode_project : prefill_project)(cuda_of(be), s, op);
}

void cuda_experts(backend *be, const step *s, const experts_op *op) {
    (s->decode ? decode_experts : prefill_experts)(cuda_of(be), s, op);
}

void cuda_kda(backend *be, const step *s, const kda_op *op) {
    (s->decode ? decode_kda : prefill_kda)(cuda_of(be), s, op);
}

/* ---- Opening and closing */

static void cuda_close(backend *be) {
    cuda_backend *cuda = cuda_of(be);
    for (cudaStream_t stream : cuda->stream)
        if (stream) cudaStreamSynchronize(stream), cudaStreamDestroy(stream);
    while (recording *r = cuda->recordings) {
        if (r->graph) cudaGraphExecDestroy(r->graph);
        cuda->recordings = r->next;
        delete r;
    }
    cudaFree(cuda->books);
    delete cuda;
}

static const backend_calls cuda_calls = {
    .close = cuda_close,
    .memory = cuda_memory,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .copy = cuda_copy,
    .fill = cuda_fill,
    .finish = cuda_finish,
    .fence_open = cuda_fence_open,
    .fence_close = cuda_fence_close,
    .signal = cuda_signal,
    .follow = cuda_follow,
    .wait = cuda_wait,
    .replay = cuda_replay,
    .stamp = cuda_stamp,
    .embed = cuda_embed,
    .residual = cuda_residual,
    .project = cuda_project,
    .kda = cuda_kda,
    .append = cuda_append,
    .select = cuda_select,
    .attend = cuda_attend,
    .route = cuda_route,
    .experts = cuda_experts,
    .sample = cuda_sample,
};

static sluice_status find_gpu(cudaDeviceProp *gpu, sluice_error *err) {
    int driver = 0, runtime = 0, count = 0;
    cudaDriverGetVersion(&driver);
    cudaRuntimeGetVersion(&runtime);
    if (driver == 0)
        return FAIL(err, SLUICE_E_DEVICE, "no NVIDIA driver was found; install one, or use --device cpu");
    if (driver / 1000 < runtime / 1000)
        return FAIL(err, SLUICE_E_DEVICE,
                    "the NVIDIA driver supports CUDA %d.%d, and this program was built with CUDA %d; update "
                    "the driver, or build with an older toolkit",
                    driver / 1000, driver % 1000 / 10, runtime / 1000);
    cudaError_t code = cudaGetDeviceCount(&count);
    if (code == cudaSuccess) code = cudaGetDeviceProperties(gpu, 0);
    if (code == cudaSuccess) code = cudaSetDevice(0);
    if (code != cudaSuccess)
        return FAIL(err, SLUICE_E_DEVICE, "no usable GPU: %s; check nvidia-smi, or use --device cpu",
                    cudaGetErrorString(code));
    if (gpu->major < 8)
        return FAIL(
            err, SLUICE_E_DEVICE,
            "%s has compute capability %d.%d, and Sluice needs 8.0 (Ampere) or later; use --device cpu",
            gpu->name, gpu->major, gpu->minor);
    cudaFuncAttributes attributes;
    code = cudaFuncGetAttributes(&attributes, stamp_kernel);
    if (code != cudaSuccess)
        return FAIL(
            err, SLUICE_E_DEVICE,
            "this build cannot run on %s: %s; build it with CMAKE_FLAGS=-DCMAKE_CUDA_ARCHITECTURES=%d%d",
            gpu->name, cudaGetErrorString(code), gpu->major, gpu->minor);
    return SLUICE_OK;
}

template <int ENTRIES>
static void convert_iq2(codebook<ENTRIES> &out, const uint64_t (&book)[ENTRIES]) {
    out.head.x = (uint32_t)IQ2_LEVELS;
    for (int entry = 0; entry < ENTRIES; entry++) {
        for (int i = 0; i < 8; i++) {
            const uint8_t magnitude = (uint8_t)(book[entry] >> 8 * (IQ2_ORDER >> 4 * i & 7));
            for (uint32_t k = 0; k < 6; k += 2)
                if (magnitude == (uint8_t)(IQ2_LEVELS >> 8 * k)) out.entry[entry] |= k << 4 * i;
        }
    }
}

static void convert_codebooks(codebooks &books) {
    for (size_t i = 0; i < sizeof codebook_iq1; i++)
        books.iq1.entry[i / 8] |= (uint32_t)(((const int8_t *)codebook_iq1)[i] + 1) << i % 8 * 4;
    convert_iq2(books.iq2_xxs, codebook_iq2_xxs);
    convert_iq2(books.iq2_xs, codebook_iq2_xs);
    convert_iq2(books.iq2_s, codebook_iq2_s);
    memcpy(books.iq3_xxs.entry, codebook_iq3_xxs, sizeof codebook_iq3_xxs);
    for (uint32_t seven = 0; seven < 128; seven++) {
        const uint32_t signs = even_signs(seven);
        for (int j = 0; j < 8; j++)
            books.iq3_xxs.entry[IQ3_SIGNS + seven] |= (j % 4 + 4 * (signs >> j & 1)) << 4 * j;
    }
    memcpy(books.iq3_s.entry, codebook_iq3_s, sizeof codebook_iq3_s);
    memcpy(&books.iq4, codebook_iq4, sizeof books.iq4);
}

static sluice_status start(cuda_backend *cuda, sluice_error *err) {
    backend *be = &cuda->base;
    for (cudaStream_t &stream : cuda->stream)
        cuda_check(cuda, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    cudaFuncAttributes attributes = {};
    cuda_check(cuda, cudaFuncGetAttributes(&attributes, stamp_kernel));
    /* Code that was compiled for an older GPU has no waits in it, even where it runs on a newer one. */
    cuda->overlaps_launches = attributes.ptxVersion >= 90;
    TRY(kept_failure(cuda, err));
    TRY(cuda_allocate(be, sizeof(codebooks), (void **)&cuda->books, err));
    codebooks books = {};
    convert_codebooks(books);
    cuda_copy(be, QUEUE_COMPUTE, cuda->books, &books, sizeof books);
    return cuda_finish(be, QUEUE_COMPUTE, err);
}

extern "C" sluice_status backend_open_cuda(backend **out, sluice_error *err) {
    *out = nullptr;
    cudaDeviceProp gpu;
    TRY(find_gpu(&gpu, err));
    cuda_backend *cuda = new (std::nothrow) cuda_backend();
    if (!cuda) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the CUDA backend");
    cuda->base.call = &cuda_calls;
    backend_info &info = cuda->base.info;
    snprintf(info.name, sizeof info.name, "%.*s", (int)sizeof info.name - 1, gpu.name);
    info.is_gpu = true;
    info.shares_host_memory = gpu.integrated != 0;
    cuda->is_hopper = gpu.major == 9;
    cuda->multiprocessors = gpu.multiProcessorCount;
    cuda->block_shared_bytes = (int)gpu.sharedMemPerBlockOptin;
    cuda->multiprocessor_shared_bytes = (int)gpu.sharedMemPerMultiprocessor;
    const sluice_status status = start(cuda, err);
    if (status == SLUICE_OK)
        *out = &cuda->base;
    else
        cuda_close(&cuda->base);
    return status;
}

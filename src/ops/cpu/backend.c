/* The CPU as a device. Its memory is the host's, and both queues run their work at once. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/arena.h"
#include "base/arith.h"
#include "base/clock.h"
#include "base/huge_pages.h"
#include "ops/cpu/cpu.h"

static void cpu_close(backend *be) {
    thread_pool_close(((cpu_backend *)be)->threads);
    free(be);
}

static void cpu_memory(backend *be, uint64_t *free_bytes, uint64_t *total_bytes) {
    (void)be;
    *free_bytes = *total_bytes = 0;
}

/* Weights are read once a token, so with small pages every one of them would miss the TLB. */
static void prefer_huge_pages(uint8_t *memory, uint64_t bytes) {
    const uint64_t page = HUGE_PAGE_BYTES, skipped = -(uintptr_t)memory % page;
    if (bytes >= skipped + page) madvise(memory + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
}

static sluice_status cpu_allocate(backend *be, uint64_t bytes, void **out, sluice_error *err) {
    (void)be;
    *out = aligned_alloc(ARENA_ALIGNMENT, ROUND_UP(MAX_OF(bytes, 1), ARENA_ALIGNMENT));
    if (!*out) return FAIL(err, SLUICE_E_MEMORY, "cannot allocate %.2f GiB of RAM", in_gib(bytes));
    prefer_huge_pages(*out, bytes);
    return SLUICE_OK;
}

static void cpu_release(backend *be, void *memory) {
    (void)be;
    free(memory);
}

static sluice_status cpu_pin(backend *be, void *host, uint64_t bytes, sluice_error *err) {
    (void)be, (void)host, (void)bytes, (void)err;
    return SLUICE_OK;
}

static void cpu_unpin(backend *be, void *host) {
    (void)be, (void)host;
}

static void cpu_copy(backend *be, backend_queue queue, void *to, const void *from, uint64_t bytes) {
    (void)be, (void)queue;
    memcpy(to, from, bytes);
}

static void cpu_fill(backend *be, backend_queue queue, void *to, int byte, uint64_t bytes) {
    (void)be, (void)queue;
    memset(to, byte, bytes);
}

static sluice_status cpu_finish(backend *be, backend_queue queue, sluice_error *err) {
    (void)be, (void)queue, (void)err;
    return SLUICE_OK;
}

/* No work is ever pending, so a fence needs no state. */
static sluice_status cpu_fence_open(backend *be, backend_fence **out, sluice_error *err) {
    (void)be, (void)err;
    *out = NULL;
    return SLUICE_OK;
}

static void cpu_fence_close(backend *be, backend_fence *fence) {
    (void)be, (void)fence;
}

static void cpu_order(backend *be, backend_queue queue, backend_fence *fence) {
    (void)be, (void)queue, (void)fence;
}

static sluice_status cpu_wait(backend *be, backend_fence *fence, sluice_error *err) {
    (void)be, (void)fence, (void)err;
    return SLUICE_OK;
}

static void cpu_replay(backend *be, uint64_t key, backend_program *program, void *context) {
    (void)be, (void)key;
    program(context);
}

static void cpu_stamp(backend *be, uint64_t *time_ns) {
    (void)be;
    *time_ns = (uint64_t)(clock_seconds() * 1e9);
}

static const backend_calls reference_calls = {
    .close = cpu_close,
    .memory = cpu_memory,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .pin = cpu_pin,
    .unpin = cpu_unpin,
    .copy = cpu_copy,
    .fill = cpu_fill,
    .finish = cpu_finish,
    .fence_open = cpu_fence_open,
    .fence_close = cpu_fence_close,
    .signal = cpu_order,
    .follow = cpu_order,
    .wait = cpu_wait,
    .replay = cpu_replay,
    .stamp = cpu_stamp,
    .embed = cpu_embed,
    .residual = cpu_residual,
    .project = cpu_project,
    .kda = cpu_kda,
    .append = cpu_append,
    .select = cpu_select,
    .attend = cpu_attend,
    .route = cpu_route,
    .experts = cpu_experts,
    .sample = cpu_sample,
};

static void name_device(cpu_backend *cpu, const char *arithmetic) {
    const int threads = thread_pool_size(cpu->threads);
    snprintf(cpu->base.info.name, sizeof cpu->base.info.name, "CPU (%d thread%s, %s)", threads,
             threads == 1 ? "" : "s", arithmetic);
}

sluice_status backend_open_reference(backend **out, int threads, sluice_error *err) {
    *out = NULL;
    cpu_backend *cpu = calloc(1, sizeof *cpu);
    if (!cpu) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the CPU backend");
    const sluice_status status = thread_pool_open(&cpu->threads, threads, err);
    if (status != SLUICE_OK) {
        free(cpu);
        return status;
    }
    cpu->calls = reference_calls;
    cpu->base.call = &cpu->calls;
    cpu->base.info.shares_host_memory = true;
    name_device(cpu, "f32 reference");
    *out = &cpu->base;
    return SLUICE_OK;
}

sluice_status backend_open_cpu(backend **out, int threads, sluice_error *err) {
    TRY(backend_open_reference(out, threads, err));
    cpu_backend *cpu = (cpu_backend *)*out;
    cpu->kernels = dot_fastest();
    cpu->calls.project = fast_project;
    cpu->calls.select = fast_select;
    cpu->calls.attend = fast_attend;
    cpu->calls.experts = fast_experts;
    name_device(cpu, cpu->kernels->name);
    return SLUICE_OK;
}

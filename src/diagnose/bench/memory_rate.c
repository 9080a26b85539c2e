#include "diagnose/bench/memory_rate.h"

#include "base/arith.h"
#include "base/clock.h"
#include "base/thread_pool.h"

/* A GPU copies a gigabyte in under a millisecond: several copies in a row hide the cost of the wait. */
enum { ROUNDS = 4, GPU_COPIES = 8 };

/* One core cannot keep RAM busy, so the CPU copies a slice on each of its threads. */
typedef struct {
    backend *be;
    uint8_t *memory; /* [2][slices][slice_bytes]: from, then to */
    int slices, copies;
    uint64_t slice_bytes;
} copy_job;

/* Far larger than any cache, where there is room. */
static uint64_t copy_bytes(backend *be, uint64_t planned_bytes) {
    uint64_t free_bytes, total_bytes;
    device_memory(be->device, &free_bytes, &total_bytes);
    const uint64_t room = be->device->shares_host_memory ? MAX_OF(planned_bytes, 128 * MIB) : free_bytes / 2;
    return MIN_OF(room / 2, GIB);
}

static void fill_slice(void *context, int64_t slice, int worker) {
    (void)worker;
    const copy_job *job = context;
    device_fill(job->be->device, STREAM_TRANSFER, job->memory + slice * job->slice_bytes, 1,
                job->slice_bytes);
}

static void copy_slice(void *context, int64_t slice, int worker) {
    (void)worker;
    const copy_job *job = context;
    uint8_t *from = job->memory + slice * job->slice_bytes, *to = from + job->slices * job->slice_bytes;
    for (int i = 0; i < job->copies; i++)
        device_copy(job->be->device, STREAM_TRANSFER, to, from, job->slice_bytes);
}

static sluice_status time_copies(copy_job *job, thread_pool *workers, double *bytes_per_second,
                                 sluice_error *err) {
    thread_pool_run(workers, 2 * (int64_t)job->slices, fill_slice, job);
    TRY(device_synchronize(job->be->device, STREAM_TRANSFER, err));
    const double moved_bytes = 2.0 * (double)job->slice_bytes * job->slices * job->copies;
    *bytes_per_second = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = clock_seconds();
        thread_pool_run(workers, job->slices, copy_slice, job);
        TRY(device_synchronize(job->be->device, STREAM_TRANSFER, err));
        const double rate = moved_bytes / (clock_seconds() - start);
        *bytes_per_second = MAX_OF(*bytes_per_second, rate);
    }
    return SLUICE_OK;
}

sluice_status memory_rate(backend *be, uint64_t planned_bytes, int threads, double *bytes_per_second,
                          sluice_error *err) {
    thread_pool *workers;
    TRY(thread_pool_open(&workers, be->device->is_gpu ? 1 : threads, err));
    copy_job job = {
        .be = be, .slices = thread_pool_size(workers), .copies = be->device->is_gpu ? GPU_COPIES : 1};
    job.slice_bytes = ROUND_UP(copy_bytes(be, planned_bytes) / job.slices, 64 * KIB);
    void *memory;
    sluice_status status = device_allocate(be->device, 2 * job.slice_bytes * job.slices, &memory, err);
    if (status == SLUICE_OK) {
        job.memory = memory;
        status = time_copies(&job, workers, bytes_per_second, err);
        device_release(be->device, memory);
    }
    thread_pool_close(workers);
    return status;
}

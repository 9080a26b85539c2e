/* backend.h - a device that runs the operations of ops.h: the CPU, or one NVIDIA GPU.
 *
 * Work is put on one of two queues, and each runs in order. Calls that return nothing may come back
 * before their work is done; the first failure among them is kept, and finish() or wait() returns it.
 * The compute queue belongs to one thread at a time. Any thread may use the transfer queue. */
#ifndef SLUICE_OPS_BACKEND_H
#define SLUICE_OPS_BACKEND_H

#include "base/error.h"
#include "ops/ops.h"

typedef struct backend backend;
typedef struct backend_fence backend_fence;

typedef enum { QUEUE_COMPUTE, QUEUE_TRANSFER, QUEUES } backend_queue;

typedef struct {
    char name[96];
    bool is_gpu;
    bool shares_host_memory; /* the CPU, and integrated GPUs */
} backend_info;

/* Puts operations and copies on the compute queue, and does nothing else. */
typedef void backend_program(void *context);

typedef struct {
    void (*close)(backend *be);

    /* A GPU's memory as its driver reports it. Zeros for the CPU. */
    void (*memory)(backend *be, uint64_t *free_bytes, uint64_t *total_bytes);
    /* Device memory, aligned to 256 bytes and not cleared. */
    sluice_status (*allocate)(backend *be, uint64_t bytes, void **out, sluice_error *err);
    void (*release)(backend *be, void *memory);
    /* Makes whole pages of host memory quick to copy, and usable in a recorded program. */
    sluice_status (*pin)(backend *be, void *host, uint64_t bytes, sluice_error *err);
    void (*unpin)(backend *be, void *host);

    /* Either side may be host or device memory, and must stay as it is until the copy has run. */
    void (*copy)(backend *be, backend_queue queue, void *to, const void *from, uint64_t bytes);
    void (*fill)(backend *be, backend_queue queue, void *to, int byte, uint64_t bytes);
    sluice_status (*finish)(backend *be, backend_queue queue, sluice_error *err);

    /* A fence stands for the work that its queue held at the latest signal(); at first, for none. */
    sluice_status (*fence_open)(backend *be, backend_fence **out, sluice_error *err);
    void (*fence_close)(backend *be, backend_fence *fence); /* NULL is ignored */
    void (*signal)(backend *be, backend_queue queue, backend_fence *fence);
    void (*follow)(backend *be, backend_queue queue, backend_fence *fence);      /* the queue waits */
    sluice_status (*wait)(backend *be, backend_fence *fence, sluice_error *err); /* the caller waits */

    /* Runs `program`. A GPU records it the first time that it sees `key`, and replays the record from
     * then on, so a key must always stand for the same calls with the same arguments. */
    void (*replay)(backend *be, uint64_t key, backend_program *program, void *context);

    /* The next operation stores in device memory the time, in nanoseconds, at which it began. If none
     * follows before the queue is finished or a program ends, that end is what is timed. */
    void (*stamp)(backend *be, uint64_t *time_ns);

    void (*embed)(backend *be, const step *s, const embed_op *op);
    void (*residual)(backend *be, const step *s, const residual_op *op);
    void (*project)(backend *be, const step *s, const project_op *op);
    void (*kda)(backend *be, const step *s, const kda_op *op);
    void (*append)(backend *be, const step *s, const append_op *op);
    void (*select)(backend *be, const step *s, const select_op *op);
    void (*attend)(backend *be, const step *s, const attend_op *op);
    void (*route)(backend *be, const step *s, const route_op *op);
    void (*experts)(backend *be, const step *s, const experts_op *op);
    void (*sample)(backend *be, const step *s, const sample_op *op);
} backend_calls;

struct backend {
    const backend_calls *call;
    backend_info info;
    /* Device memory that operations work in, set by the caller: at least what scratch.h asks for
     * each of them. It carries nothing from one operation to the next. */
    void *scratch;
    uint64_t scratch_bytes;
};

/* The CPU at its fastest, with the products of quant/dot.h. 0 threads means one for each usable CPU. */
sluice_status backend_open_cpu(backend **out, int threads, sluice_error *err);

/* The CPU in plain f32: the specification of every operation. */
sluice_status backend_open_reference(backend **out, int threads, sluice_error *err);

/* SLUICE_E_DEVICE, with the cause, if there is no usable GPU or this build has no CUDA. */
sluice_status backend_open_cuda(backend **out, sluice_error *err);

#endif

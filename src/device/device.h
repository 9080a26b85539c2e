/* device.h - a device's memory, streams, events and CUDA graphs: the CPU, or one NVIDIA GPU. It knows no
 * operation; ops/backend.h adds those.
 *
 * Work is put on one of three streams, and each runs in order. Calls that return nothing may come back before
 * their work is done. The first failure among them is kept, and every synchronisation returns it, until
 * device_recover(). The compute stream belongs to one thread at a time. So does the exchange stream, on which
 * ranks exchange a prompt's activations. Any thread may use the transfer stream. */
#ifndef SLUICE_DEVICE_DEVICE_H
#define SLUICE_DEVICE_DEVICE_H

#include "base/error.h"

typedef struct device_context device_context;
typedef struct device_event device_event;

typedef enum { STREAM_COMPUTE, STREAM_TRANSFER, STREAM_EXCHANGE, STREAMS } device_stream;

/* A copy of whole words, for host_buffer_copy(). */
typedef struct {
    void *to;
    const void *from;
    uint64_t bytes;
} device_piece;

/* Puts kernels and copies on the compute stream, and does nothing else. */
typedef void graph_body(void *context);

/* What a kind of device implements. The functions below describe each call. */
typedef struct {
    void (*close)(device_context *dev);
    void (*memory)(device_context *dev, uint64_t *free_bytes, uint64_t *total_bytes);
    sluice_status (*allocate)(device_context *dev, uint64_t bytes, void **out, sluice_error *err);
    void (*release)(device_context *dev, void *memory);
    sluice_status (*pin)(device_context *dev, void *host, uint64_t bytes, sluice_error *err);
    void (*unpin)(device_context *dev, void *host);
    void (*copy)(device_context *dev, device_stream stream, void *to, const void *from, uint64_t bytes);
    void (*copy_pieces)(device_context *dev, const device_piece *pieces, int count); /* may be NULL */
    void (*fill)(device_context *dev, device_stream stream, void *to, int byte, uint64_t bytes);
    sluice_status (*synchronize)(device_context *dev, device_stream stream, sluice_error *err);
    sluice_status (*event_create)(device_context *dev, device_event **out, sluice_error *err);
    void (*event_destroy)(device_context *dev, device_event *event);
    void (*event_record)(device_context *dev, device_stream stream, device_event *event);
    void (*stream_wait)(device_context *dev, device_stream stream, device_event *event);
    sluice_status (*event_synchronize)(device_context *dev, device_event *event, sluice_error *err);
    void (*run_graph)(device_context *dev, uint64_t key, graph_body *body, void *context);
    void (*drop_graphs)(device_context *dev);
    void (*timestamp)(device_context *dev, uint64_t *time_ns);
    void (*submit)(device_context *dev); /* may be NULL */
    bool (*recover)(device_context *dev);
    void *(*native_stream)(device_context *dev, device_stream stream);
} device_calls;

struct device_context {
    const device_calls *call;
    char name[96];
    bool is_gpu;
    bool shares_host_memory;      /* the CPU, and integrated GPUs */
    bool addresses_pinned_memory; /* its kernels can, at the host's addresses */
    uint64_t unpinned_bytes;      /* of the open host buffers that the driver would not pin */
};

/* The CPU as a device, which needs no closing. Its memory is the host's, and all streams run their work at
 * once. */
device_context device_of_cpu(void);

static inline void device_close(device_context *dev) {
    dev->call->close(dev);
}

/* ---- Memory */

/* A GPU's memory as its driver reports it. Zeros for the CPU. */
static inline void device_memory(device_context *dev, uint64_t *free_bytes, uint64_t *total_bytes) {
    dev->call->memory(dev, free_bytes, total_bytes);
}

/* Device memory, aligned to 256 bytes and not cleared. */
static inline sluice_status device_allocate(device_context *dev, uint64_t bytes, void **out,
                                            sluice_error *err) {
    return dev->call->allocate(dev, bytes, out, err);
}

static inline void device_release(device_context *dev, void *memory) {
    dev->call->release(dev, memory);
}

/* Makes whole pages of host memory quick to copy, and usable in a graph. */
static inline sluice_status device_pin(device_context *dev, void *host, uint64_t bytes, sluice_error *err) {
    return dev->call->pin(dev, host, bytes, err);
}

static inline void device_unpin(device_context *dev, void *host) {
    dev->call->unpin(dev, host);
}

/* ---- Streams */

/* Either side may be host or device memory, and must stay as it is until the copy has run. */
static inline void device_copy(device_context *dev, device_stream stream, void *to, const void *from,
                               uint64_t bytes) {
    dev->call->copy(dev, stream, to, from, bytes);
}

static inline void device_fill(device_context *dev, device_stream stream, void *to, int byte,
                               uint64_t bytes) {
    dev->call->fill(dev, stream, to, byte, bytes);
}

static inline sluice_status device_synchronize(device_context *dev, device_stream stream, sluice_error *err) {
    return dev->call->synchronize(dev, stream, err);
}

/* The cudaStream_t, for a library that is about to put work on it: all earlier work is on it by then. NULL on
 * the CPU. */
static inline void *device_native_stream(device_context *dev, device_stream stream) {
    return dev->call->native_stream(dev, stream);
}

/* A copy on the compute stream that has ended when this returns. */
static inline sluice_status device_copy_now(device_context *dev, void *to, const void *from, uint64_t bytes,
                                            sluice_error *err) {
    device_copy(dev, STREAM_COMPUTE, to, from, bytes);
    return device_synchronize(dev, STREAM_COMPUTE, err);
}

/* ---- Events. One stands for the work that its stream held when it was last recorded; at first, for none. */

static inline sluice_status device_event_create(device_context *dev, device_event **out, sluice_error *err) {
    return dev->call->event_create(dev, out, err);
}

/* NULL is ignored. */
static inline void device_event_destroy(device_context *dev, device_event *event) {
    dev->call->event_destroy(dev, event);
}

static inline void device_event_record(device_context *dev, device_stream stream, device_event *event) {
    dev->call->event_record(dev, stream, event);
}

/* The stream waits. */
static inline void device_stream_wait(device_context *dev, device_stream stream, device_event *event) {
    dev->call->stream_wait(dev, stream, event);
}

/* The caller waits. */
static inline sluice_status device_event_synchronize(device_context *dev, device_event *event,
                                                     sluice_error *err) {
    return dev->call->event_synchronize(dev, event, err);
}

/* ---- The compute stream */

/* Runs `body`. A GPU captures it as a CUDA graph the first time that it sees `key`, and launches that graph
 * from then on, so a key must always stand for the same calls with the same arguments. */
static inline void device_run_graph(device_context *dev, uint64_t key, graph_body *body, void *context) {
    dev->call->run_graph(dev, key, body, context);
}

/* Forgets every graph. The compute stream must be idle. */
static inline void device_drop_graphs(device_context *dev) {
    dev->call->drop_graphs(dev);
}

/* The next kernel stores in device memory the time, in nanoseconds, at which it began. If none follows before
 * the stream is synchronised or a graph ends, that end is what is timed. */
static inline void device_timestamp(device_context *dev, uint64_t *time_ns) {
    dev->call->timestamp(dev, time_ns);
}

/* A GPU may hold operations back, to launch them together when something else comes for this stream. This
 * starts them now, for a caller that is about to do something else. */
static inline void device_submit(device_context *dev) {
    if (dev->call->submit) dev->call->submit(dev);
}

/* After a failure: waits for all streams and forgets it, unless the device is lost, which gives false. Work
 * since the last good synchronisation may not have been done. No other thread may be using the device. */
static inline bool device_recover(device_context *dev) {
    return dev->call->recover(dev);
}

#endif

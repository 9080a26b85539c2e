#include "runtime/upload.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/thread_pool.h"
#include "device/host_buffer.h"

enum {
    MAX_READERS = 16,
    BUFFER_BYTES = 4 << 20,
    /* A chunk to widen is read into one half of a buffer and decoded into the other. */
    WIDENED_WEIGHTS = BUFFER_BYTES / 2 / sizeof(float)
};

typedef struct {
    host_buffer buffers; /* two, used in turn */
    device_event *copied[2];
    int turn;
} reader;

typedef struct {
    const gguf *file;
    const upload *list;
    int count;
    device_context *dev;
    upload_options options;
    uint64_t total_bytes;
    atomic_uint_fast64_t next_chunk, done_bytes;
    atomic_bool failed;
    sluice_error error; /* written by the thread that sets `failed` */
    reader readers[MAX_READERS];
} uploader;

/* File bytes in one chunk of a tensor. */
static uint64_t chunk_bytes(const upload *u) {
    return u->widen ? quant_bytes(u->tensor->type, WIDENED_WEIGHTS) : BUFFER_BYTES;
}

static uint64_t chunk_count(const upload *u) {
    return CEIL_DIV(u->bytes, chunk_bytes(u));
}

static sluice_status read_chunk(const uploader *up, const upload *u, uint64_t offset, void *to,
                                uint64_t bytes, sluice_error *err) {
    TRY(gguf_read(up->file, u->tensor, u->offset + offset, to, bytes, err));
    if (up->options.drop_page_cache)
        posix_fadvise(gguf_shard_descriptor(up->file, u->tensor->shard),
                      (off_t)(u->tensor->offset + u->offset + offset), (off_t)bytes, POSIX_FADV_DONTNEED);
    return SLUICE_OK;
}

/* `at` counts the tensor's bytes in the file's order, as they are after any widening. */
static void send_bytes(device_context *dev, const upload *u, uint64_t at, const uint8_t *from,
                       uint64_t bytes) {
    const uint64_t half = u->half_row_bytes;
    for (uint64_t done = 0, count; done < bytes; done += count, at += count) {
        const uint64_t to = half ? (at / half % 2 * u->tensor->ne[1] + at / half / 2) * half + at % half : at;
        count = half ? MIN_OF(bytes - done, half - at % half) : bytes;
        device_copy(dev, STREAM_TRANSFER, (uint8_t *)u->to + to, from + done, count);
    }
}

static sluice_status send_chunk(uploader *up, reader *r, const upload *u, uint64_t chunk, sluice_error *err) {
    device_context *dev = up->dev;
    const uint64_t offset = chunk * chunk_bytes(u), bytes = MIN_OF(chunk_bytes(u), u->bytes - offset);
    atomic_fetch_add(&up->done_bytes, bytes);
    if (!dev->is_gpu && !u->widen && !u->half_row_bytes)
        return read_chunk(up, u, offset, (uint8_t *)u->to + offset, bytes, err);

    r->turn ^= 1;
    uint8_t *buffer = r->buffers.data + (size_t)r->turn * BUFFER_BYTES;
    TRY(device_event_synchronize(dev, r->copied[r->turn], err));
    TRY(read_chunk(up, u, offset, buffer, bytes, err));
    if (u->widen) {
        const quant_type type = u->tensor->type;
        const int64_t count = (int64_t)bytes / quant_block_bytes(type) * quant_block_weights(type);
        float *values = (float *)(buffer + BUFFER_BYTES / 2);
        quant_decode(type, buffer, values, count);
        for (int64_t i = 0; u->map && i < count; i++) values[i] = u->map(values[i]);
        send_bytes(dev, u, chunk * WIDENED_WEIGHTS * sizeof(float), (const uint8_t *)values,
                   count * sizeof(float));
    } else {
        send_bytes(dev, u, offset, buffer, bytes);
    }
    device_event_record(dev, STREAM_TRANSFER, r->copied[r->turn]);
    return SLUICE_OK;
}

static sluice_status report(const uploader *up, uint64_t done_bytes, sluice_error *err) {
    if (!up->options.progress || up->options.progress(up->options.user, done_bytes, up->total_bytes))
        return SLUICE_OK;
    return FAIL(err, SLUICE_E_CANCELLED, "loading was cancelled");
}

/* Takes the next chunk of the whole list until none is left, so that the files are read in order. */
static sluice_status send_chunks(uploader *up, reader *r, bool reports, sluice_error *err) {
    uint64_t first_chunk = 0, chunk = atomic_fetch_add(&up->next_chunk, 1);
    for (const upload *u = up->list; u < up->list + up->count; first_chunk += chunk_count(u++))
        for (; chunk < first_chunk + chunk_count(u); chunk = atomic_fetch_add(&up->next_chunk, 1)) {
            if (atomic_load(&up->failed)) return SLUICE_OK;
            if (reports) TRY(report(up, atomic_load(&up->done_bytes), err));
            TRY(send_chunk(up, r, u, chunk - first_chunk, err));
        }
    return SLUICE_OK;
}

static void run_reader(void *context, int64_t item, int worker) {
    uploader *up = context;
    sluice_error err;
    if (send_chunks(up, &up->readers[item], worker == 0, &err) != SLUICE_OK &&
        !atomic_exchange(&up->failed, true))
        up->error = err;
}

static sluice_status run_readers(uploader *up, thread_pool *threads, sluice_error *err) {
    device_context *dev = up->dev;
    const int readers = (int)MIN_OF((uint64_t)MIN_OF(thread_pool_size(threads), MAX_READERS),
                                    up->total_bytes / BUFFER_BYTES / 8 + 1);
    for (reader *r = up->readers; r < up->readers + readers; r++) {
        TRY(host_buffer_open(&r->buffers, dev, (uint64_t)2 * BUFFER_BYTES, err));
        for (int i = 0; i < 2; i++) TRY(device_event_create(dev, &r->copied[i], err));
    }
    thread_pool_run(threads, readers, run_reader, up);
    TRY(device_synchronize(dev, STREAM_TRANSFER, err));
    if (atomic_load(&up->failed)) return FAIL(err, up->error.status, "%s", up->error.message);
    return report(up, up->total_bytes, err);
}

sluice_status upload_tensors(const gguf *file, const upload *list, int count, device_context *dev,
                             const upload_options *options, sluice_error *err) {
    uploader up = {.file = file, .list = list, .count = count, .dev = dev, .options = *options};
    for (int i = 0; i < count; i++) up.total_bytes += list[i].bytes;
    thread_pool *workers;
    TRY(thread_pool_open(&workers, options->threads, err));
    const sluice_status status = run_readers(&up, workers, err);
    for (reader *r = up.readers; r < up.readers + MAX_READERS; r++) {
        for (int i = 0; i < 2; i++) device_event_destroy(dev, r->copied[i]);
        host_buffer_close(&r->buffers, dev);
    }
    thread_pool_close(workers);
    /* Pages that straddled two chunks, and those read ahead, are still there. */
    if (options->drop_page_cache) gguf_drop_page_cache(file);
    return status;
}

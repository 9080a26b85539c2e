#include "models/upload.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/thread_pool.h"
#include "device/host_buffer.h"

enum {
    MAX_READERS = 16,
    BUFFER_BYTES = 4 << 20,
    /* A piece to widen is read into one half of a buffer and decoded into the other. */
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
    backend *be;
    load_options options;
    uint64_t total_bytes;
    atomic_uint_fast64_t next_piece, done_bytes;
    atomic_bool failed;
    sluice_error error; /* written by the thread that sets `failed` */
    reader readers[MAX_READERS];
} uploader;

/* File bytes in one piece of a tensor. */
static uint64_t piece_bytes(const upload *u) {
    return u->widen ? quant_bytes(u->tensor->type, WIDENED_WEIGHTS) : BUFFER_BYTES;
}

static uint64_t piece_count(const upload *u) {
    return CEIL_DIV(u->tensor->bytes, piece_bytes(u));
}

static void drop_page_cache(const gguf *file, const gguf_tensor *tensor, uint64_t offset, uint64_t bytes) {
    const int fd = open(gguf_shard_path(file, tensor->shard), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    posix_fadvise(fd, (off_t)(tensor->offset + offset), (off_t)bytes, POSIX_FADV_DONTNEED);
    close(fd);
}

static sluice_status read_piece(const uploader *up, const upload *u, uint64_t offset, void *to,
                                uint64_t bytes, sluice_error *err) {
    TRY(gguf_read(up->file, u->tensor, offset, to, bytes, err));
    if (up->options.drop_page_cache) drop_page_cache(up->file, u->tensor, offset, bytes);
    return SLUICE_OK;
}

/* `at` counts the tensor's bytes in the file's order, as they are after any widening. */
static void send_bytes(backend *be, const upload *u, uint64_t at, const uint8_t *from, uint64_t bytes) {
    const uint64_t half = u->half_row_bytes;
    for (uint64_t done = 0, count; done < bytes; done += count, at += count) {
        const uint64_t to = half ? (at / half % 2 * u->tensor->ne[1] + at / half / 2) * half + at % half : at;
        count = half ? MIN_OF(bytes - done, half - at % half) : bytes;
        device_copy(be->device, STREAM_TRANSFER, (uint8_t *)u->to + to, from + done, count);
    }
}

static sluice_status send_piece(uploader *up, reader *r, const upload *u, uint64_t piece, sluice_error *err) {
    backend *be = up->be;
    const uint64_t offset = piece * piece_bytes(u), bytes = MIN_OF(piece_bytes(u), u->tensor->bytes - offset);
    atomic_fetch_add(&up->done_bytes, bytes);
    if (!be->device->is_gpu && !u->widen && !u->half_row_bytes)
        return read_piece(up, u, offset, (uint8_t *)u->to + offset, bytes, err);

    r->turn ^= 1;
    uint8_t *buffer = r->buffers.data + (size_t)r->turn * BUFFER_BYTES;
    TRY(device_event_synchronize(be->device, r->copied[r->turn], err));
    TRY(read_piece(up, u, offset, buffer, bytes, err));
    if (u->widen) {
        const quant_type type = u->tensor->type;
        const int64_t count = (int64_t)bytes / quant_block_bytes(type) * quant_block_weights(type);
        float *values = (float *)(buffer + BUFFER_BYTES / 2);
        quant_decode(type, buffer, values, count);
        for (int64_t i = 0; u->map && i < count; i++) values[i] = u->map(values[i]);
        send_bytes(be, u, piece * WIDENED_WEIGHTS * sizeof(float), (const uint8_t *)values,
                   count * sizeof(float));
    } else {
        send_bytes(be, u, offset, buffer, bytes);
    }
    device_event_record(be->device, STREAM_TRANSFER, r->copied[r->turn]);
    return SLUICE_OK;
}

static sluice_status report(const uploader *up, uint64_t done_bytes, sluice_error *err) {
    if (!up->options.progress || up->options.progress(up->options.user, done_bytes, up->total_bytes))
        return SLUICE_OK;
    return FAIL(err, SLUICE_E_CANCELLED, "loading was cancelled");
}

/* Takes the next piece of the whole list until none is left, so that the files are read in order. */
static sluice_status send_pieces(uploader *up, reader *r, bool reports, sluice_error *err) {
    uint64_t first_piece = 0, piece = atomic_fetch_add(&up->next_piece, 1);
    for (const upload *u = up->list; u < up->list + up->count; first_piece += piece_count(u++))
        for (; piece < first_piece + piece_count(u); piece = atomic_fetch_add(&up->next_piece, 1)) {
            if (atomic_load(&up->failed)) return SLUICE_OK;
            if (reports) TRY(report(up, atomic_load(&up->done_bytes), err));
            TRY(send_piece(up, r, u, piece - first_piece, err));
        }
    return SLUICE_OK;
}

static void run_reader(void *context, int64_t item, int worker) {
    uploader *up = context;
    sluice_error err;
    if (send_pieces(up, &up->readers[item], worker == 0, &err) != SLUICE_OK &&
        !atomic_exchange(&up->failed, true))
        up->error = err;
}

static sluice_status run_readers(uploader *up, thread_pool *threads, sluice_error *err) {
    backend *be = up->be;
    const int readers = (int)MIN_OF((uint64_t)MIN_OF(thread_pool_size(threads), MAX_READERS),
                                    up->total_bytes / BUFFER_BYTES / 8 + 1);
    for (reader *r = up->readers; r < up->readers + readers; r++) {
        TRY(host_buffer_open(&r->buffers, be->device, (uint64_t)2 * BUFFER_BYTES, err));
        for (int i = 0; i < 2; i++) TRY(device_event_create(be->device, &r->copied[i], err));
    }
    thread_pool_run(threads, readers, run_reader, up);
    TRY(device_synchronize(be->device, STREAM_TRANSFER, err));
    if (atomic_load(&up->failed)) return FAIL(err, up->error.status, "%s", up->error.message);
    return report(up, up->total_bytes, err);
}

sluice_status upload_tensors(const gguf *file, const upload *list, int count, backend *be,
                             const load_options *options, sluice_error *err) {
    uploader up = {.file = file, .list = list, .count = count, .be = be, .options = *options};
    for (int i = 0; i < count; i++) up.total_bytes += list[i].tensor->bytes;
    thread_pool *workers;
    TRY(thread_pool_open(&workers, options->threads, err));
    const sluice_status status = run_readers(&up, workers, err);
    for (reader *r = up.readers; r < up.readers + MAX_READERS; r++) {
        for (int i = 0; i < 2; i++) device_event_destroy(be->device, r->copied[i]);
        host_buffer_close(&r->buffers, be->device);
    }
    thread_pool_close(workers);
    /* Pages that straddled two pieces, and those read ahead, are still there. */
    for (int i = 0; i < count && options->drop_page_cache; i++)
        drop_page_cache(file, list[i].tensor, 0, list[i].tensor->bytes);
    return status;
}

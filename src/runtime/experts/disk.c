/* The ring or a thread makes one attempt at each read. Whatever that leaves, being short, interrupted or
 * refused, the waiting thread reads plainly. So there is one place where reads are continued. */
#include "runtime/experts/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <liburing.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/arith.h"
#include "formats/gguf/io.h"

enum { READER_THREADS = 16 };

typedef struct {
    int plain, direct; /* -1 if not open */
} shard_files;

struct disk_reader {
    const gguf *file;
    bool all_direct, any_in_ram;

    bool has_ring;
    struct io_uring ring;

    pthread_mutex_t lock;
    pthread_cond_t queued, ended;
    disk_read *first, *last; /* not yet taken by a thread */
    bool closing;
    int threads;
    pthread_t thread[READER_THREADS];

    int shards;
    shard_files shard[];
};

static int fastest_file(const disk_reader *d, const disk_read *r) {
    const shard_files *files = &d->shard[r->shard];
    return files->direct >= 0 ? files->direct : files->plain;
}

static uint64_t whole_blocks(const disk_read *r) {
    return ROUND_UP(r->bytes, DISK_BLOCK_BYTES);
}

static void drop_from_page_cache(const disk_reader *d, const disk_read *r) {
    posix_fadvise(d->shard[r->shard].plain, (off_t)r->offset, (off_t)whole_blocks(r), POSIX_FADV_DONTNEED);
}

/* ---- io_uring */

static void ring_start(disk_reader *d, disk_read *reads, int count) {
    for (disk_read *r = reads; r < reads + count; r++) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&d->ring);
        r->ended = !entry;
        if (!entry) continue;
        io_uring_prep_read(entry, fastest_file(d, r), r->to, (unsigned)whole_blocks(r), r->offset);
        io_uring_sqe_set_data(entry, r);
    }
    io_uring_submit(&d->ring); /* what it does not take now, ring_wait() offers again */
}

static void ring_close(disk_reader *d) {
    if (d->has_ring) io_uring_queue_exit(&d->ring);
    d->has_ring = false;
}

static void ring_wait(disk_reader *d, const disk_read *r) {
    while (!r->ended && d->has_ring) {
        struct io_uring_cqe *completion;
        if (io_uring_peek_cqe(&d->ring, &completion) == 0) {
            disk_read *ended = io_uring_cqe_get_data(completion);
            ended->result = completion->res;
            ended->ended = true;
            io_uring_cqe_seen(&d->ring, completion);
            continue;
        }
        const int code = io_uring_submit_and_wait(&d->ring, 1);
        if (code < 0 && code != -EINTR && code != -EAGAIN && code != -EBUSY && code != -ENOMEM) ring_close(d);
    }
}

/* Some sandboxes set a ring up and then fail its reads, so one is tried. */
static void ring_open(disk_reader *d) {
    d->has_ring = io_uring_queue_init(MAX_READS_IN_FLIGHT, &d->ring, 0) == 0;
    if (!d->has_ring) return;
    alignas(DISK_BLOCK_BYTES) uint8_t block[DISK_BLOCK_BYTES];
    disk_read trial = {.to = block, .bytes = 1};
    ring_start(d, &trial, 1);
    ring_wait(d, &trial);
    if (trial.result <= 0) ring_close(d);
}

/* ---- Threads */

static void *read_queued(void *context) {
    disk_reader *d = context;
    pthread_mutex_lock(&d->lock);
    while (!d->closing) {
        disk_read *r = d->first;
        if (!r) {
            pthread_cond_wait(&d->queued, &d->lock);
            continue;
        }
        d->first = r->next;
        pthread_mutex_unlock(&d->lock);
        const ssize_t got = pread(fastest_file(d, r), r->to, whole_blocks(r), (off_t)r->offset);
        r->result = got < 0 ? -errno : got;
        if (d->shard[r->shard].direct < 0) drop_from_page_cache(d, r);
        pthread_mutex_lock(&d->lock);
        r->ended = true;
        pthread_cond_signal(&d->ended);
    }
    pthread_mutex_unlock(&d->lock);
    return NULL;
}

static void threads_start(disk_reader *d, disk_read *reads, int count) {
    pthread_mutex_lock(&d->lock);
    for (disk_read *r = reads; r < reads + count; r++) {
        *(d->first ? &d->last->next : &d->first) = r;
        d->last = r;
        pthread_cond_signal(&d->queued);
    }
    pthread_mutex_unlock(&d->lock);
}

static void threads_wait(disk_reader *d, const disk_read *r) {
    pthread_mutex_lock(&d->lock);
    while (!r->ended) pthread_cond_wait(&d->ended, &d->lock);
    pthread_mutex_unlock(&d->lock);
}

/* With fewer, or none, reading is only slower. */
static void threads_open(disk_reader *d) {
    while (d->threads < READER_THREADS && pthread_create(&d->thread[d->threads], NULL, read_queued, d) == 0)
        d->threads++;
}

/* ---- Either */

void disk_start(disk_reader *d, disk_read *reads, int count) {
    for (disk_read *r = reads; r < reads + count; r++)
        *r = (disk_read){.shard = r->shard, .offset = r->offset, .to = r->to, .bytes = r->bytes};
    if (d->has_ring) ring_start(d, reads, count);
    if (d->threads > 0) threads_start(d, reads, count);
}

sluice_status disk_wait(disk_reader *d, disk_read *read, sluice_error *err) {
    if (d->has_ring) ring_wait(d, read);
    if (d->threads > 0) threads_wait(d, read);
    const char *path = gguf_shard_path(d->file, read->shard);
    if (read->result == -EIO)
        return FAIL(err, SLUICE_E_IO, "cannot read %s at byte %" PRIu64 ": %s", path, read->offset,
                    strerror(EIO));
    const uint64_t done = (uint64_t)MAX_OF(read->result, 0);
    if (done >= read->bytes) return SLUICE_OK;
    TRY(io_read(d->shard[read->shard].plain, path, read->offset + done, read->to + done, read->bytes - done,
                err));
    drop_from_page_cache(d, read);
    return SLUICE_OK;
}

/* Some file systems refuse O_DIRECT at open(), and some only at the first read. */
static int open_direct(const gguf *file, int shard) {
    alignas(DISK_BLOCK_BYTES) uint8_t block[DISK_BLOCK_BYTES];
    const int fd = open(gguf_shard_link(file, shard).text, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (fd < 0 || pread(fd, block, sizeof block, 0) > 0) return fd;
    close(fd);
    return -1;
}

static sluice_status open_shard(disk_reader *d, int index, sluice_error *err) {
    shard_files *files = &d->shard[index];
    *files = (shard_files){.plain = open(gguf_shard_link(d->file, index).text, O_RDONLY | O_CLOEXEC),
                           .direct = -1};
    if (files->plain < 0)
        return FAIL(err, SLUICE_E_IO, "cannot open %s again, through /proc: %s",
                    gguf_shard_path(d->file, index), strerror(errno));
    posix_fadvise(files->plain, 0, 0, POSIX_FADV_RANDOM);
    files->direct = open_direct(d->file, index);
    d->all_direct &= files->direct >= 0;
    struct statfs system;
    d->any_in_ram |= fstatfs(files->plain, &system) == 0 && system.f_type == TMPFS_MAGIC;
    return SLUICE_OK;
}

sluice_status disk_open(disk_reader **out, const gguf *file, sluice_error *err) {
    *out = NULL;
    const int shards = gguf_shard_count(file);
    disk_reader *d = calloc(1, sizeof *d + shards * sizeof d->shard[0]);
    if (!d) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a reader of %d files", shards);
    d->file = file;
    d->all_direct = true;
    pthread_mutex_init(&d->lock, NULL);
    pthread_cond_init(&d->queued, NULL);
    pthread_cond_init(&d->ended, NULL);
    while (d->shards < shards) {
        const sluice_status status = open_shard(d, d->shards++, err);
        if (status == SLUICE_OK) continue;
        disk_close(d);
        return status;
    }
    /* A ring would copy from the page cache, or from a file in RAM, on one thread alone. */
    if (d->all_direct && !d->any_in_ram) ring_open(d);
    if (!d->has_ring) threads_open(d);
    *out = d;
    return SLUICE_OK;
}

void disk_close(disk_reader *d) {
    if (!d) return;
    pthread_mutex_lock(&d->lock);
    d->closing = true;
    pthread_cond_broadcast(&d->queued);
    pthread_mutex_unlock(&d->lock);
    for (int i = 0; i < d->threads; i++) pthread_join(d->thread[i], NULL);
    ring_close(d);
    for (const shard_files *files = d->shard; files < d->shard + d->shards; files++) {
        if (files->plain >= 0) close(files->plain);
        if (files->direct >= 0) close(files->direct);
    }
    pthread_cond_destroy(&d->ended);
    pthread_cond_destroy(&d->queued);
    pthread_mutex_destroy(&d->lock);
    free(d);
}

const char *disk_method(const disk_reader *d) {
    if (d->has_ring) return "O_DIRECT through io_uring";
    return d->all_direct ? "O_DIRECT on threads" : "buffered reads on threads";
}

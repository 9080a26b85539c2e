/* disk.h - reads a model's files, many reads at a time, past the page cache.
 *
 * It uses O_DIRECT through io_uring. Where io_uring is denied, as containers often do, threads call pread();
 * where a file system refuses O_DIRECT, they read through the page cache and drop what they have read.
 * One thread at a time, and the thread that starts a read waits for it. */
#ifndef SLUICE_RUNTIME_EXPERTS_DISK_H
#define SLUICE_RUNTIME_EXPERTS_DISK_H

#include "runtime/experts/layout.h"

enum { MAX_READS_IN_FLIGHT = 32 };

typedef struct disk_reader disk_reader;

/* The caller sets the first four fields, and keeps the struct in place until disk_wait() has returned. */
typedef struct disk_read {
    int shard;
    uint64_t offset; /* a multiple of DISK_BLOCK_BYTES, as is the address `to` */
    uint8_t *to;
    uint64_t bytes; /* the rest of the last block may be written too */

    bool ended;
    int64_t result; /* bytes, or -errno */
    struct disk_read *next;
} disk_read;

/* `file` must outlive the reader. */
sluice_status disk_open(disk_reader **out, const gguf *file, sluice_error *err);
void disk_close(disk_reader *d); /* with no read in flight */

/* Such as "O_DIRECT through io_uring". */
const char *disk_method(const disk_reader *d);

void disk_start(disk_reader *d, disk_read *reads, int count);

/* All the bytes have arrived, or the error gives the file and the offset. */
sluice_status disk_wait(disk_reader *d, disk_read *read, sluice_error *err);

#endif

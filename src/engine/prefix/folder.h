/* folder.h - the folder that pieces are stored in: "prefixes", inside the cache directory.
 *
 * Only its owner can enter it. A file appears under its name whole or not at all, and never changes, so
 * readers need no lock. Writers, of any process, take turns under a lock on the folder, which keeps their
 * files together within the cap. Nothing is synced: what a power cut damages fails its checksum.
 * Any thread may call these, but only one of a process may store. */
#ifndef SLUICE_ENGINE_PREFIX_FOLDER_H
#define SLUICE_ENGINE_PREFIX_FOLDER_H

#include <time.h>

#include "engine/prefix/file.h"

typedef struct {
    int fd;
    uint64_t cap_bytes;
} prefix_folder;

/* Makes `directory` and its parents if they are absent. Closing is safe after a failure. */
sluice_status prefix_folder_open(prefix_folder *f, const char *directory, uint64_t cap_bytes,
                                 sluice_error *err);
void prefix_folder_close(prefix_folder *f);

typedef struct {
    piece_name *name; /* in no order; the caller frees it, also after a failure */
    size_t count;
} piece_list;

sluice_status prefix_folder_list(const prefix_folder *f, piece_list *list, sluice_error *err);

/* Gives SLUICE_E_FORMAT for what will never be readable, and SLUICE_E_IO for a piece that has gone or a
 * failure that may pass. The caller closes `*fd` unless it is negative. */
sluice_status prefix_folder_read(const prefix_folder *f, const piece_name *name, int *fd, sluice_error *err);

/* Whatever has the name, but for a folder that holds something: that is not ours to lose. */
sluice_status prefix_folder_remove(const prefix_folder *f, const piece_name *name, sluice_error *err);

/* Room is made by removing the pieces with the oldest times, and of equals the deepest. Give all the pieces
 * of a prefix one time, and none will outlive its parent. Touching returns whether the piece is there. */
bool prefix_folder_touch(const prefix_folder *f, const piece_name *name, struct timespec time);
sluice_status prefix_folder_store(const prefix_folder *f, const piece *p, struct timespec time,
                                  sluice_error *err);

#endif

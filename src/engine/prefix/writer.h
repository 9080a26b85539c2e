/* writer.h - puts a node into the folder, and makes room for it.
 *
 * Writers, of any process, take turns under a lock on the folder, which keeps their files together within the
 * cap. Nothing is synced: what a power cut damages fails its checksum. One thread at a time. */
#ifndef SLUICE_ENGINE_PREFIX_WRITER_H
#define SLUICE_ENGINE_PREFIX_WRITER_H

#include "engine/prefix/folder.h"

/* Starts with the first two set, and zeros. The times are clock_seconds(). */
typedef struct {
    prefix_folder *folder;
    uint64_t cap_bytes;
    double locked_since, locked_until; /* the last stretch in which another process had the lock */
    double removal_pause, removal_due; /* since removing files last failed to relieve a full disk */
} prefix_writer;

/* The prefix that a node belongs to. */
typedef struct {
    struct timespec used_at; /* of all its files, so that none of them makes way for another */
    uint64_t bytes, files;   /* that it still needs, this node included */
} prefix_claim;

/* Waits only some milliseconds for the lock, and then gives SLUICE_E_CANCELLED: call again. Once that has
 * gone on for two seconds, it gives an error. Success does not say that the file is still there. */
sluice_status prefix_writer_store(prefix_writer *w, const prefix_node *node, const prefix_claim *claim,
                                  sluice_error *err);

#endif

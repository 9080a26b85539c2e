/* prefixes.h - an engine's prefix cache as a whole: how large it is, and how its parts are put together.
 *
 *     cursor.h   where a prompt resumes, and where it is cut for snapshots
 *     cache.h    the entries in memory, and which of them make way
 *     disk.h     saving and loading them, as file.h's nodes in folder.h's folder
 *
 * If the options ask for no cache, it stays all zeros and these functions do nothing. Engine thread only. */
#ifndef SLUICE_ENGINE_PREFIX_PREFIXES_H
#define SLUICE_ENGINE_PREFIX_PREFIXES_H

#include "engine/model_file.h"
#include "engine/prefix/disk.h"

typedef struct {
    int capacity; /* entries */
    uint64_t page_bytes, ram_bytes;

    prefix_cache *cache;
    prefix_disk *disk; /* NULL without a cache directory */
    int least_gap;     /* tokens from one snapshot to a cut that is made for the next */
    int interval;      /* tokens from one snapshot to the next, where steps end anyway */
} prefixes;

/* Before the model is planned: sizes the host memory. */
sluice_status prefixes_prepare(prefixes *p, const sluice_model *file, const sluice_engine_options *options,
                               sluice_error *err);

/* Before the model is loaded. `options` must outlive it. */
sluice_status prefixes_open_directory(prefixes *p, const sluice_engine_options *options, sluice_error *err);

/* Has the plan count that memory, and spare pages for the conversations that are not running. */
void prefixes_add_limits(const prefixes *p, plan_limits *limits, const plan_machine *machine);

/* After the model is loaded. `s` is any of its sequences. */
sluice_status prefixes_open(prefixes *p, sequence *s, sluice_error *err);

/* Before the model is closed. Safe after any failure. */
void prefixes_close(prefixes *p);

#endif

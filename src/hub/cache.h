/* cache.h - one repository's part of Hugging Face's cache, laid out and locked as huggingface_hub does it:
 *
 *     models--OWNER--REPO/blobs/HASH               a whole file
 *     models--OWNER--REPO/blobs/HASH.incomplete    the start of one
 *     models--OWNER--REPO/snapshots/COMMIT/PATH    a relative link to a blob
 *     models--OWNER--REPO/refs/main                a commit, with no newline
 *     .locks/models--OWNER--REPO/HASH.lock         flock()ed by whoever writes that blob or links to it
 *
 * Where there are no symbolic links, as on exFAT, the blob itself moves into the snapshot. */
#ifndef SLUICE_HUB_CACHE_H
#define SLUICE_HUB_CACHE_H

#include "hub/catalog.h"

typedef struct {
    hub_path root, folder;
    bool exists;
} cache;

/* Writes nothing. The hub ignores the case of a repository's name, so a folder in another case will do. */
sluice_status cache_locate(cache *out, const char *repo, sluice_error *err);

/* The models of every snapshot: pulling one model moves `main` on, and leaves the others behind it. */
sluice_status cache_list(const cache *c, catalog *out, sluice_error *err);

/* Sets `*out` to the path of the first file of the model that the name means. It is empty unless all of them
 * are here. */
sluice_status cache_find(const cache *c, const hub_name *name, const hub_observer *observer, hub_path *out,
                         sluice_error *err);

hub_path cache_blob(const cache *c, const hub_file *file);
hub_path cache_partial(const cache *c, const hub_file *file);
hub_path cache_snapshot(const cache *c, const hub_file *file);

/* On the file system that the blobs are on, or will be. UINT64_MAX if it does not say. */
uint64_t cache_free_bytes(const cache *c);

/* Makes the folders, if need be. */
sluice_status cache_create(const cache *c, sluice_error *err);

/* Waits for the file's lock, which closing `*fd` releases. */
sluice_status cache_lock(const cache *c, const hub_file *file, const hub_observer *observer, int *fd,
                         sluice_error *err);

/* Puts a blob in its snapshot. The caller holds the lock. */
sluice_status cache_link(const cache *c, const hub_file *file, sluice_error *err);

sluice_status cache_set_main(const cache *c, const char *commit, sluice_error *err);

#endif

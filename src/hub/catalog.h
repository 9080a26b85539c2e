/* catalog.h - a repository's GGUF files, grouped into models, and which of them a name means.
 * The hub's listing and the cache both fill one, so a name is read by the same rules with no network. */
#ifndef SLUICE_HUB_CATALOG_H
#define SLUICE_HUB_CATALOG_H

#include "base/buffer.h"
#include "hub/name.h"
#include "hub/observer.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64, MAX_VISION_FILES = 32 };

typedef struct {
    char path[MAX_FILE_BYTES + 1]; /* relative, and printable; no part of it is empty, "." or ".." */
    char commit[MAX_HASH_BYTES + 1];
    char hash[MAX_HASH_BYTES + 1]; /* its SHA-256, or git's SHA-1 if it is not in LFS; empty if unknown */
    uint64_t bytes;
    int64_t freshness;
    int stem_bytes;    /* of `path`, without "-00001-of-00002.gguf" or ".gguf" */
    int shard, shards; /* from 1 */
} hub_file;

typedef struct {
    const hub_file *files; /* in order, and of one commit */
    int count;
    bool whole; /* no shard is missing */
    uint64_t bytes;
} hub_model;

/* Starts as {0}. */
typedef struct {
    hub_file *files;
    size_t file_count, capacity;
    size_t refused; /* GGUF files that were left out for their names or sizes */
    hub_model *models;
    size_t model_count;
    hub_file vision_files[MAX_VISION_FILES];
    size_t vision_count;
} catalog;

/* A file as a server or a folder gives it. */
typedef struct {
    span path, commit, hash;
    int64_t bytes;
    int64_t freshness; /* of several commits that hold a whole model, the freshest counts */
} catalog_entry;

/* Whether `text` is a SHA-1 or a SHA-256 in lower-case hexadecimal, and so is safe as a file's name. */
bool is_hash(span text);

/* Passes over whatever is neither part of a language model nor a vision file. */
sluice_status catalog_add(catalog *c, const catalog_entry *entry, sluice_error *err);

/* Finds the models, once every file has been added. */
sluice_status catalog_group(catalog *c, sluice_error *err);

/* Sets `*out` to the model that the name means, whole or not, or to NULL. If it could mean several, that is
 * an error, and they are listed. */
sluice_status catalog_choose(const catalog *c, const hub_name *name, const hub_observer *observer,
                             const hub_model **out, sluice_error *err);

/* The best of the vision files that the library will find beside that model, or NULL. */
const hub_file *catalog_choose_vision(const catalog *c, const hub_model *model);

/* Lists every model, by a name that chooses it. */
void catalog_show(const catalog *c, const char *repo, const hub_observer *observer);

void catalog_free(catalog *c);

#endif

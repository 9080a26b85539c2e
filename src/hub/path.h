/* path.h - paths as values, and writing files. A path's parts are limited where they enter, so that every
 * whole fits. */
#ifndef SLUICE_HUB_PATH_H
#define SLUICE_HUB_PATH_H

#include <limits.h>

#include "base/buffer.h"

enum {
    MAX_SETTING_BYTES = 2048, /* a folder or an address from the environment */
    MAX_REPO_BYTES = 96 + 1 + 96,
    MAX_FILE_BYTES = 400, /* a file's path in its repository */
    MAX_HASH_BYTES = 64
};

typedef struct {
    char text[PATH_MAX];
} hub_path;

hub_path path_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* What follows the last slash. */
const char *path_base(const char *path);

/* Makes the folders that lead to `path`: all that a slash follows. */
sluice_status path_prepare(const char *path, sluice_error *err);

/* Writes all the bytes at `offset`. If it cannot, errno says why. */
bool write_at(int fd, uint64_t offset, span bytes);

#endif

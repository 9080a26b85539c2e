#include "hub/path.h"

#include <assert.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

hub_path path_of(const char *format, ...) {
    hub_path path;
    va_list args;
    va_start(args, format);
    const int length = vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    assert(length >= 0 && length < (int)sizeof path.text);
    return path;
}

const char *path_base(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

sluice_status path_prepare(const char *path, sluice_error *err) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        const hub_path folder = path_of("%.*s", (int)(slash - path), path);
        if (mkdir(folder.text, 0777) != 0 && errno != EEXIST)
            return FAIL(err, SLUICE_E_IO, "cannot make the folder %s: %s; HF_HUB_CACHE moves the cache",
                        folder.text, strerror(errno));
    }
    return SLUICE_OK;
}

bool write_at(int fd, uint64_t offset, span bytes) {
    for (size_t done = 0; done < bytes.size;) {
        const ssize_t put = pwrite(fd, bytes.data + done, bytes.size - done, (off_t)(offset + done));
        if (put == 0) errno = ENOSPC;
        if (put <= 0 && errno != EINTR) return false;
        if (put > 0) done += (size_t)put;
    }
    return true;
}

#include "formats/gguf/io.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(off_t) == 8, "models are larger than 4 GiB");

sluice_status io_read(int fd, const char *path, uint64_t offset, void *out, uint64_t bytes,
                      sluice_error *err) {
    for (uint64_t done = 0; done < bytes;) {
        const ssize_t got = pread(fd, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (got < 0 && errno == EINTR) continue;
        if (got < 0)
            return FAIL(err, SLUICE_E_IO, "cannot read %s at byte %" PRIu64 ": %s", path, offset + done,
                        strerror(errno));
        if (got == 0)
            return FAIL(err, SLUICE_E_IO,
                        "cannot read %s at byte %" PRIu64 ": it has shrunk since it was opened", path,
                        offset + done);
        done += (uint64_t)got;
    }
    return SLUICE_OK;
}

sluice_status io_write(int fd, const char *path, uint64_t offset, const void *data, uint64_t bytes,
                       sluice_error *err) {
    for (uint64_t done = 0; done < bytes;) {
        const ssize_t put = pwrite(fd, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (put < 0 && errno == EINTR) continue;
        if (put <= 0)
            return FAIL(err, SLUICE_E_IO, "cannot write %s at byte %" PRIu64 ": %s", path, offset + done,
                        strerror(put < 0 ? errno : ENOSPC));
        done += (uint64_t)put;
    }
    return SLUICE_OK;
}

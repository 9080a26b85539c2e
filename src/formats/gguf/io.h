/* io.h - whole reads and writes at an offset. Short transfers and interruptions are continued.
 * `path` serves only the message. Thread-safe. */
#ifndef SLUICE_FORMATS_GGUF_IO_H
#define SLUICE_FORMATS_GGUF_IO_H

#include <stdint.h>

#include "base/error.h"

sluice_status io_read(int fd, const char *path, uint64_t offset, void *out, uint64_t bytes,
                      sluice_error *err);
sluice_status io_write(int fd, const char *path, uint64_t offset, const void *data, uint64_t bytes,
                       sluice_error *err);

#endif

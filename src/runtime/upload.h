/* upload.h - moves tensors from their files to device memory as fast as the two allow: many threads read
 * chunks into small pinned buffers, and each chunk is copied while the next is read. */
#ifndef SLUICE_RUNTIME_UPLOAD_H
#define SLUICE_RUNTIME_UPLOAD_H

#include "device/device.h"
#include "formats/gguf/gguf.h"

typedef struct {
    const gguf_tensor *tensor;
    uint64_t offset, bytes; /* within it */
    void *to;
    bool widen;              /* decode to F32 */
    float (*map)(float);     /* applied to each widened value, or NULL */
    uint64_t half_row_bytes; /* unless 0, the rows' first halves go first, and the second halves after */
} upload;

typedef struct {
    int threads;               /* 0 for one on each usable CPU */
    bool drop_page_cache;      /* of what has been read, where something else needs that memory */
    sluice_progress *progress; /* or NULL */
    void *user;
} upload_options;

/* Returns once everything has arrived. */
sluice_status upload_tensors(const gguf *file, const upload *list, int count, device_context *dev,
                             const upload_options *options, sluice_error *err);

#endif

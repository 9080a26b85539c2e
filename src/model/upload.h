/* upload.h - moves tensors from their files to device memory as fast as the two allow: many threads
 * read pieces into small pinned buffers, and each piece is copied while the next is read. */
#ifndef SLUICE_MODEL_UPLOAD_H
#define SLUICE_MODEL_UPLOAD_H

#include "model/weights.h"

typedef struct {
    const gguf_tensor *tensor;
    void *to;
    bool widen;          /* decode to F32 */
    float (*map)(float); /* applied to each widened value, or NULL */
} upload;

/* Returns once everything has arrived. 0 threads means one for each usable CPU. */
sluice_status upload_tensors(const gguf *file, const upload *list, int count, backend *be, int threads,
                             load_progress *progress, void *user, sluice_error *err);

#endif

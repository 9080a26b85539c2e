/* upload.h - moves tensors from their files to device memory as fast as the two allow: many threads
 * read pieces into small pinned buffers, and each piece is copied while the next is read. */
#ifndef SLUICE_MODEL_UPLOAD_H
#define SLUICE_MODEL_UPLOAD_H

#include "models/weights.h"

typedef struct {
    const gguf_tensor *tensor;
    void *to;
    bool widen;          /* decode to F32 */
    float (*map)(float); /* applied to each widened value, or NULL */
    uint64_t
        half_row_bytes; /* unless 0, the first halves of all rows go first, and the second halves after */
} upload;

/* Returns once everything has arrived. */
sluice_status upload_tensors(const gguf *file, const upload *list, int count, backend *be,
                             const load_options *options, sluice_error *err);

#endif

/* forward.h - the forward pass: one for both model families, every backend, prefill and decode.
 * It only puts operations on the compute queue, so a backend can record it and replay it. */
#ifndef SLUICE_MODEL_FORWARD_H
#define SLUICE_MODEL_FORWARD_H

#include "model/memory.h"
#include "model/profile.h"
#include "model/weights.h"

typedef struct {
    const model_config *config;
    const model_weights *weights;
    const model_memory *memory;
    const activations *a;
    backend *be;
    profiler *profile;
    step step;
    const int32_t *forced_picks; /* [layers][rows][experts_used] in device memory, or NULL */
} forward_pass;

/* From the step's tokens to their final hidden states, in a->x. */
void forward_trunk(const forward_pass *f);

/* From up to DECODE_ROWS of those to a->logits. */
void forward_head(const forward_pass *f, int first_row, int rows);

/* From a->logits to tokens. Both arrays are in device memory. */
void forward_sample(const forward_pass *f, int rows, const sample_request *requests, int32_t *tokens);

#endif

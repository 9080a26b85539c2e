/* forward.h - the forward pass: one for both model families, every backend, prefill and decode.
 * With no store and no watch it cannot fail, and only puts operations on the compute queue, so a backend can
 * record it whole. With a store the host has work at each router, and only the pieces between can be. */
#ifndef SLUICE_MODEL_FORWARD_H
#define SLUICE_MODEL_FORWARD_H

#include "models/memory.h"
#include "models/watch.h"
#include "models/weights.h"

typedef struct {
    const model_config *config;
    const model_weights *weights;
    const model_memory *memory;
    const activations *a;
    backend *be;
    profiler *profile; /* or NULL */
    step step;
    const int32_t *forced_picks;  /* [layers][rows][experts_used] in device memory, or NULL */
    expert_store *store;          /* NULL if the experts are resident */
    uint64_t layer_keys;          /* unless 0, layer i is recorded as far as its router, under this plus i */
    watch *watch;                 /* or NULL */
    const step_row *selected_for; /* if given, attention reuses a->selection, which was made for these rows */
} forward_pass;

/* Layers [first, end) of the way from the step's tokens to their final hidden states, in a->x. */
sluice_status forward_trunk(const forward_pass *f, int first, int end, sluice_error *err);

/* The draft block, from `hidden` and the step's tokens, which are those that came next, to a->x. */
sluice_status forward_draft(const forward_pass *f, float *hidden, sluice_error *err);

/* Only as much of that as fills its cache. */
void forward_draft_cache(const forward_pass *f, float *hidden);

/* Only KDA's recurrences, on the inputs that the latest decode step logged. */
void forward_recurrences(const forward_pass *f);

/* From up to DECODE_ROWS of those to a->logits. */
void forward_head(const forward_pass *f, int first_row, int rows);

/* From a->logits to tokens. Both arrays are in device memory. */
void forward_sample(const forward_pass *f, int rows, const sample_request *requests, int32_t *tokens);

#endif

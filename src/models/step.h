/* step.h - what step.c, which runs the trunk, shares with draft.c: describing a batch to the device, and the
 * way there and back. */
#ifndef SLUICE_MODEL_STEP_H
#define SLUICE_MODEL_STEP_H

#include "models/instance.h"

typedef struct {
    model *m;
    forward_pass pass;
    const model_batch *batch;
    step_block host, device;
    uint64_t block_bytes;
    bool draws; /* some segment wants a token */
} step_run;

/* Writes the host's block, which the caller may then change. The pass works in m->latest. */
step_run step_describe(model *m, const model_batch *batch);

/* Adds [layers][rows][experts_used] picks to the block, for the layers from `first_layer` on. */
void step_force_picks(step_run *run, int first_layer, int layers, const int32_t *picks);

/* Makes `a` the activations of the latest step. */
void step_place(model *m, const activations *a, int rows);

void step_send(const step_run *run);

/* Unless `status` is a failure already, brings the results to the host's block. The queue is idle afterwards
 * in any case, since the next step rewrites what this one reads. */
sluice_status step_receive(const step_run *run, sluice_status status, sluice_error *err);

/* The programs that a GPU records. */
typedef enum {
    PROGRAM_TRUNK,
    PROGRAM_TRUNK_AND_DRAW,
    PROGRAM_RECURRENCES,
    PROGRAM_DRAFT_CACHE,
    PROGRAM_FIRST_DRAFT,
    PROGRAM_LATER_DRAFT
} step_program;

/* Never 0, and leaves room to add a layer's number. */
uint64_t step_key(const step_run *run, step_program program);

#endif

/* profile.h - where a step's time goes. The forward pass marks the start of each stage on the device's
 * clock, and the marks are read back after the step. */
#ifndef SLUICE_MODEL_PROFILE_H
#define SLUICE_MODEL_PROFILE_H

#include "models/model.h"

typedef enum {
    STAGE_EMBED,
    STAGE_RESIDUAL,
    STAGE_KDA_IN,
    STAGE_KDA,
    STAGE_MLA_IN,
    STAGE_APPEND,
    STAGE_QUERY,
    STAGE_ABSORB,
    STAGE_SELECT,
    STAGE_ATTEND,
    STAGE_VALUES,
    STAGE_MIXER_OUT,
    STAGE_FFN_IN,
    STAGE_ROUTE,
    STAGE_FFN_OUT,
    STAGE_EXPERTS,
    STAGE_JOIN,
    STAGE_HEAD,
    STAGE_SAMPLE,
    STAGES,
    STAGE_END = STAGES,
    SAME_STAGE
} stage;

enum { MAX_STAMPS = (MAX_LAYERS + 1) * STAGES };

typedef struct {
    bool on;
    uint64_t *times_ns; /* [MAX_STAMPS], in device memory */
    /* Every step passes the same stages in the same order, though not all go on to the head. So the
     * list made while one step was recorded also serves the replays of others. */
    int marks;
    uint8_t stage_of[MAX_STAMPS];
    int marks_at_router[MAX_LAYERS]; /* where to go on after a layer that was replayed up to there */
    model_stage total[STAGES];
} profiler;

const char *profiler_stage_name(stage s);

void profiler_reset(profiler *p, bool on);
void profiler_begin_step(profiler *p, backend *be);
void profiler_mark(profiler *p, backend *be, stage next);

/* Adds a finished step's times, and the work that its batch stands for. */
sluice_status profiler_end_step(profiler *p, backend *be, const model_source *source,
                                const model_batch *batch, sluice_error *err);

#endif

/* plan.h - how much memory a model will take, worked out before any is allocated. */
#ifndef SLUICE_MODEL_PLAN_H
#define SLUICE_MODEL_PLAN_H

#include "backend/backend.h"
#include "model/source.h"

/* What a model is opened for. Zeros choose defaults. */
typedef struct {
    int context;   /* tokens in one sequence */
    int sequences; /* sequences that hold state at once */
    int pages;     /* cache pages that they share; by default, a full context for each */
    int step_rows; /* the most rows in a prefill step */
    bool exact;    /* keep the caches in f32; the CPU only */
    int threads;   /* for loading */
} model_limits;

typedef struct {
    model_limits limits; /* with the defaults filled in */
    uint64_t dense_bytes, expert_bytes;
    uint64_t cache_bytes;      /* pages */
    uint64_t state_bytes;      /* what each sequence holds outside pages, for all of them */
    uint64_t activation_bytes; /* a step's arrays and the operations' scratch memory */
} model_plan;

uint64_t plan_device_bytes(const model_plan *plan);

/* Fails with SLUICE_E_MEMORY, the numbers and the remedy if the model does not fit on `be`. */
sluice_status plan_make(model_plan *plan, const model_source *source, const model_limits *limits, backend *be,
                        sluice_error *err);

#endif

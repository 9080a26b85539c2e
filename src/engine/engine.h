/* engine.h - what a sluice_engine is. engine.c opens it, and scheduler.c runs its requests.
 * It has no thread of its own, and belongs to one of the caller's at a time. */
#ifndef SLUICE_ENGINE_ENGINE_H
#define SLUICE_ENGINE_ENGINE_H

#include "engine/request.h"

/* Oldest first. Starts as {0}. */
typedef struct {
    request *first, *last;
} request_queue;

typedef struct {
    request_queue queue;
    request *running[SLUICE_MAX_PARALLEL]; /* by sequence; NULL where that is empty */
    uint64_t last_id, steps;
    bool prompts_turn; /* prompts and replies take turns when both have work */
    bool closing;
} scheduler;

struct sluice_engine {
    const sluice_model *file;
    sluice_engine_options options;
    sluice_engine_info info;
    backend *backend;
    model_plan plan;
    sluice_memory_plan described_plan;
    model *model;
    page_pool pages;
    sequence sequences[SLUICE_MAX_PARALLEL]; /* [info.parallel] */
    prefixes prefixes;
    scheduler scheduler;
};

void scheduler_count(const sluice_engine *e, int *running, int *waiting);

/* The first steps of opening, which allocate nothing large: reading the options and opening the device, and
 * then making `plan`. `e` starts as zeros but for `file`, and sluice_engine_close() undoes them. */
sluice_status engine_prepare(sluice_engine *e, const sluice_engine_options *options, sluice_error *err);
sluice_status engine_plan(sluice_engine *e, const plan_machine *machine, sluice_error *err);

sluice_memory_plan engine_describe_plan(const sluice_engine *e, bool imagined);

/* Cancels every request, and refuses new ones. */
void scheduler_close(sluice_engine *e);

/* Lends an empty sequence to a job that runs steps by itself, if there are no requests. The job empties it.
 */
sluice_status scheduler_lend(sluice_engine *e, sequence **out, sluice_error *err);

#endif

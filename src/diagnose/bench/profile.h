/* profile.h - where a step's time goes. A hook has the device note the time at which each group of operations
 * begins, and reads the times back after the step. Only the trunk's steps count. That costs a step well under
 * 1%, and nothing while it is off. */
#ifndef SLUICE_DIAGNOSE_BENCH_PROFILE_H
#define SLUICE_DIAGNOSE_BENCH_PROFILE_H

#include "runtime/stage.h"

typedef struct {
    step_hook hook;
    stage *stage;
    bool on;
    const step_view *view;
    uint64_t *device_times_ns, *times_ns; /* for each operation, and for the end */
    cost_table total;                     /* over the steps since it was turned on */
} profiler;

/* It starts off. Closing is safe after a failure, and on {0}. */
sluice_status profiler_open(profiler *p, stage *s, sluice_error *err);
void profiler_close(profiler *p);

/* Turning it on clears the totals. */
void profiler_turn(profiler *p, bool on);

#endif

/* steps.h - the steps that a benchmark times.
 *
 * Tokens are random and routing is forced, so the figures do not depend on what the weights say. A depth
 * is really prefilled, once for each user; every run then starts from the saved states. What is timed is
 * whole steps, with sampling and the host's wait. Making up tokens and expert ids is not timed. */
#ifndef SLUICE_DIAGNOSE_BENCH_STEPS_H
#define SLUICE_DIAGNOSE_BENCH_STEPS_H

#include "diagnose/bench/routes.h"
#include "engine/engine.h"

typedef enum {
    RUN_PREFILL, /* of the first user */
    RUN_DECODE,
    RUN_CYCLES /* draft, check and roll back: no draft is kept, as random weights would keep none */
} bench_run;

/* Starts with its first five fields set. */
typedef struct {
    sluice_engine *engine;
    int users;
    routes *routes;                          /* NULL for the router's own choice */
    bool (*on_step)(void *user, int tokens); /* returning false cancels */
    void *user;

    sequence *sequences;
    drafter drafter;
    uint64_t random;
    int32_t *tokens; /* [step rows] */
    forced_routing forcing;
    int depth;
    uint8_t *states; /* [users], at `depth` */
} bench_steps;

typedef struct {
    double seconds;
    int steps;
} timing;

/* The engine must have no requests. Closing is safe after a failure. */
sluice_status bench_steps_open(bench_steps *b, sluice_error *err);
void bench_steps_close(bench_steps *b);

sluice_status bench_move_to_depth(bench_steps *b, int depth, sluice_error *err);

/* `tokens` are each user's. */
sluice_status bench_run_from_depth(bench_steps *b, bench_run run, int tokens, timing *time,
                                   sluice_error *err);

#endif

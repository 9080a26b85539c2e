/* routes.h - the experts that a benchmark forces in place of the router's picks. Random weights route
 * every token to much the same experts, which would flatter any cache. One thread at a time. */
#ifndef SLUICE_ENGINE_BENCH_ROUTES_H
#define SLUICE_ENGINE_BENCH_ROUTES_H

#include "models/config.h"

/* A trace is bytes, [steps][TRACE_ROWS][TRACE_LAYERS][TRACE_PICKS]. Row 0 of a step is a token that was
 * kept, and the others are drafts. Its layers are those that have experts, in order. */
enum { TRACE_ROWS = 4, TRACE_LAYERS = 75, TRACE_PICKS = 8 };

typedef struct {
    const model_config *config;
    uint64_t random;
    uint8_t *trace; /* NULL for uniform picks */
    size_t trace_steps, next_step;
    size_t restart_step; /* follows the last */
} routes;

/* `trace_path` is NULL for uniform picks. Closing is safe after a failure, and on {0}. */
sluice_status routes_open(routes *r, const model_config *config, const char *trace_path, sluice_error *err);
void routes_close(routes *r);

/* The picks of the next `rows` tokens, as model_batch.forced_picks. A trace starts again at its end. */
void routes_next(routes *r, int rows, int32_t *picks);

/* The same with `drafts` more rows after each token. Beyond a trace's rows, their picks are uniform. Opening
 * checked only row 0 of a trace, so the check must come first. */
sluice_status routes_check_drafts(const routes *r, int drafts, sluice_error *err);
void routes_next_with_drafts(routes *r, int tokens, int drafts, int32_t *picks);

/* Uniform picks for `rows` rows of the draft block, which no trace covers. Returns `picks`. */
const int32_t *routes_for_drafts(routes *r, int rows, int32_t *picks);

#endif

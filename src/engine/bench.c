/* bench.c - times prefill and decode from a given depth.
 *
 * Tokens are random and picks are forced, so the figures do not depend on what the weights say. A depth
 * is really prefilled, once; every run then starts from its saved state. What is timed is whole steps,
 * with sampling and the host's wait. Making up tokens and picks is not timed. */
#include <stdlib.h>

#include "base/arith.h"
#include "base/clock.h"
#include "base/random.h"
#include "engine/engine.h"
#include "engine/routes.h"
#include "engine/sized.h"

enum { DEFAULT_REPEATS = 3, MAX_REPEATS = 1000, WARM_UP_DECODE_TOKENS = 8 };

typedef struct {
    sluice_bench_options options;
    int context; /* that the options need */
    routes routes;

    sluice_engine *engine;
    sequence *sequence;
    uint64_t random;
    int32_t *tokens; /* [step rows] */
    int32_t *picks;  /* [layers][step rows][experts used], or NULL for the router's own */
    int depth;
    void *state; /* at `depth`; NULL for a model that has none */
    uint64_t done_tokens, total_tokens;
} bench;

typedef struct {
    double seconds;
    int steps;
} timing;

/* ---- Options */

static sluice_status largest_count(const int *counts, size_t length, int *largest, sluice_error *err) {
    for (size_t i = 0; i < length; i++) {
        if (counts[i] < 0) return FAIL(err, SLUICE_E_ARGUMENT, "cannot measure %d tokens", counts[i]);
        *largest = MAX_OF(*largest, counts[i]);
    }
    return SLUICE_OK;
}

static sluice_status read_options(bench *b, const sluice_model *file, const sluice_bench_options *theirs,
                                  sluice_error *err) {
    sluice_bench_options *o = &b->options;
    TRY(READ_SIZED(sluice_bench_options, o, theirs, err));
    if (o->repeats == 0) o->repeats = DEFAULT_REPEATS;
    if (o->repeats < 0 || o->repeats > MAX_REPEATS)
        return FAIL(err, SLUICE_E_ARGUMENT, "cannot repeat %d times: the most is %d", o->repeats,
                    MAX_REPEATS);
    if ((unsigned)o->routes > SLUICE_ROUTES_FILE || (o->routes == SLUICE_ROUTES_FILE && !o->routes_path))
        return FAIL(err, SLUICE_E_ARGUMENT,
                    "routes are uniform, the model's, or from a file that has a path");

    int deepest = 0, longest = 0;
    TRY(largest_count(o->depths, o->depth_count, &deepest, err));
    TRY(largest_count(o->prompt_tokens, o->prompt_count, &longest, err));
    TRY(largest_count(&o->decode_tokens, 1, &longest, err));
    if (o->depth_count == 0 || longest == 0)
        return FAIL(err, SLUICE_E_ARGUMENT, "there is nothing to measure");
    if (deepest > file->info.max_context - longest)
        return FAIL(err, SLUICE_E_CONTEXT, "%d tokens at a depth of %d are past this model's context of %d",
                    longest, deepest, file->info.max_context);
    b->context = deepest + longest;
    return routes_open(&b->routes, &file->source->config,
                       o->routes == SLUICE_ROUTES_FILE ? o->routes_path : NULL, err);
}

sluice_status sluice_bench_check(const sluice_model *m, const sluice_bench_options *options, int *context,
                                 sluice_error *err) {
    bench b = {0};
    const sluice_status status = read_options(&b, m, options, err);
    routes_close(&b.routes);
    *context = b.context;
    return status;
}

static int warm_up_tokens(bool decode, int tokens) {
    return decode ? MIN_OF(tokens, WARM_UP_DECODE_TOKENS) : tokens;
}

/* All that the functions below will run, for the progress report. */
static uint64_t total_tokens(const sluice_bench_options *o) {
    const uint64_t runs = (uint64_t)o->repeats + o->profile;
    uint64_t at_each_depth = runs * o->decode_tokens + 2 * (uint64_t)warm_up_tokens(true, o->decode_tokens);
    for (size_t i = 0; i < o->prompt_count; i++) at_each_depth += (runs + 1) * o->prompt_tokens[i];
    uint64_t total = 0;
    for (size_t i = 0; i < o->depth_count; i++) {
        const int kept = i > 0 && o->depths[i - 1] <= o->depths[i] ? o->depths[i - 1] : 0;
        total += at_each_depth + (uint64_t)(o->depths[i] - kept);
    }
    return total;
}

/* ---- Runs */

static sluice_status run_step(bench *b, bool decode, int rows, bool draw, timing *time, sluice_error *err) {
    for (int i = 0; i < rows; i++)
        b->tokens[i] = (int32_t)random_below(&b->random, (uint32_t)b->engine->file->info.vocab);
    if (b->picks) routes_next(&b->routes, rows, b->picks);
    const model_batch batch = {.decode = decode, .forced_picks = b->picks};
    const sample_request sampling = sampler_draw(b->sequence->sampler, b->sequence->length + rows);

    const double start = clock_seconds();
    TRY(sequence_run(b->sequence, batch, b->tokens, rows, draw ? &sampling : NULL, err));
    time->seconds += clock_seconds() - start;
    time->steps++;

    b->done_tokens += (uint64_t)rows;
    if (b->options.on_progress && !b->options.on_progress(b->options.user, b->done_tokens, b->total_tokens))
        return FAIL(err, SLUICE_E_CANCELLED, "the benchmark was cancelled");
    return SLUICE_OK;
}

static sluice_status run_from_depth(bench *b, bool decode, int tokens, timing *time, sluice_error *err) {
    *time = (timing){0};
    sequence_truncate(b->sequence, b->depth);
    if (b->state && b->depth > 0) TRY(model_load_state(b->engine->model, b->sequence->number, b->state, err));
    while (tokens > 0) {
        const int rows = decode ? 1 : MIN_OF(tokens, b->engine->plan.limits.step_rows);
        tokens -= rows;
        TRY(run_step(b, decode, rows, decode || tokens == 0, time, err));
    }
    return SLUICE_OK;
}

static sluice_status move_to_depth(bench *b, int depth, sluice_error *err) {
    timing unused;
    if (depth < b->depth) b->depth = 0;
    TRY(run_from_depth(b, false, depth - b->depth, &unused, err));
    b->depth = depth;
    if (!b->state || depth == 0) return SLUICE_OK;
    return model_save_state(b->engine->model, b->sequence->number, b->state, err);
}

/* ---- Measurements */

typedef struct {
    sluice_stage stage[MODEL_STAGES]; /* in a mean step */
    int count;
    double bytes_per_token;
} profile;

static sluice_status run_profiled(bench *b, bool decode, int tokens, profile *out, sluice_error *err) {
    model_stage totals[MODEL_STAGES];
    timing time;
    model_profile(b->engine->model, true);
    const sluice_status status = run_from_depth(b, decode, tokens, &time, err);
    *out = (profile){.count = status == SLUICE_OK ? model_stages(b->engine->model, totals) : 0};
    model_profile(b->engine->model, false);
    for (int i = 0; i < out->count; i++) {
        const model_stage *t = &totals[i];
        out->stage[i] =
            (sluice_stage){t->name, t->seconds / time.steps, t->bytes / time.steps, t->flops / time.steps};
        out->bytes_per_token += t->bytes / tokens;
    }
    return status;
}

static int compare_seconds(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static sluice_status time_repeats(bench *b, sluice_measurement *m, sluice_error *err) {
    double seconds[MAX_REPEATS];
    const int repeats = b->options.repeats;
    for (int i = 0; i < repeats; i++) {
        timing time;
        TRY(run_from_depth(b, m->decode, m->tokens, &time, err));
        seconds[i] = time.seconds;
    }
    qsort(seconds, repeats, sizeof *seconds, compare_seconds);
    m->seconds = (seconds[(repeats - 1) / 2] + seconds[repeats / 2]) / 2;
    m->fastest_seconds = seconds[0];
    m->slowest_seconds = seconds[repeats - 1];
    return SLUICE_OK;
}

static sluice_status measure(bench *b, bool decode, int tokens, sluice_error *err) {
    if (tokens == 0) return SLUICE_OK;
    /* The warm-up is profiled, to count its bytes. A GPU records a decode step apart for each setting of
     * the profiler, so decode warms up both ways. */
    profile profiled;
    timing unused;
    TRY(run_profiled(b, decode, warm_up_tokens(decode, tokens), &profiled, err));
    if (decode) TRY(run_from_depth(b, decode, warm_up_tokens(decode, tokens), &unused, err));

    sluice_measurement m = {
        .decode = decode, .depth = b->depth, .tokens = tokens, .bytes_per_token = profiled.bytes_per_token};
    TRY(time_repeats(b, &m, err));

    const sluice_stage *stages[MODEL_STAGES];
    if (b->options.profile) {
        TRY(run_profiled(b, decode, tokens, &profiled, err));
        for (int i = 0; i < profiled.count; i++) stages[i] = &profiled.stage[i];
        m.stages = stages;
        m.stage_count = profiled.count;
    }
    if (b->options.on_measurement) b->options.on_measurement(b->options.user, &m);
    return SLUICE_OK;
}

static sluice_status allocate_arrays(bench *b, sluice_error *err) {
    const model_config *c = &b->engine->file->source->config;
    const size_t rows = (size_t)b->engine->plan.limits.step_rows;
    const uint64_t state_bytes = model_state_bytes(b->engine->model);
    const bool forced = b->options.routes != SLUICE_ROUTES_MODEL && b->engine->file->info.expert_layers > 0;
    b->tokens = calloc(rows, sizeof *b->tokens);
    b->picks = forced ? calloc(rows * c->layers * c->experts_used, sizeof *b->picks) : NULL;
    b->state = state_bytes ? malloc(state_bytes) : NULL;
    if (!b->tokens || (forced && !b->picks) || (state_bytes && !b->state))
        return FAIL(err, SLUICE_E_MEMORY, "no memory for a benchmark's picks and saved state");
    return SLUICE_OK;
}

static sluice_status run_bench(bench *b, const sluice_bench_options *options, sluice_error *err) {
    const sluice_bench_options *o = &b->options;
    TRY(read_options(b, b->engine->file, options, err));
    if (b->context > b->engine->info.context)
        return FAIL(err, SLUICE_E_CONTEXT,
                    "the benchmark needs a context of %d tokens, and the engine's is %d", b->context,
                    b->engine->info.context);
    TRY(allocate_arrays(b, err));
    b->total_tokens = total_tokens(o);
    sampler_begin(b->sequence->sampler, &b->engine->file->sampling, NULL, 0);
    for (size_t i = 0; i < o->depth_count; i++) {
        TRY(move_to_depth(b, o->depths[i], err));
        for (size_t j = 0; j < o->prompt_count; j++) TRY(measure(b, false, o->prompt_tokens[j], err));
        TRY(measure(b, true, o->decode_tokens, err));
    }
    return SLUICE_OK;
}

sluice_status sluice_bench(sluice_engine *engine, const sluice_bench_options *options, sluice_error *err) {
    bench b = {.engine = engine, .random = 1};
    TRY(scheduler_lend(engine, &b.sequence, err));
    const sluice_status status = run_bench(&b, options, err);
    sequence_truncate(b.sequence, 0);
    routes_close(&b.routes);
    free(b.tokens);
    free(b.picks);
    free(b.state);
    return status;
}

#include "diagnose/bench/steps.h"

#include <stdlib.h>

#include "base/arith.h"
#include "base/clock.h"
#include "base/random.h"

sluice_status bench_steps_open(bench_steps *b, sluice_error *err) {
    sluice_engine *e = b->engine;
    const model_config *c = &e->file->source->config;
    const size_t rows = (size_t)MAX_OF(e->plan.limits.step_rows, DECODE_ROWS);
    TRY(scheduler_lend(e, &b->sequences, err));
    b->drafter = (drafter){
        .most = e->scheduler.drafter.most, .automatic = e->scheduler.drafter.automatic, .routes = b->routes};
    b->random = 1;
    b->tokens = calloc(rows, sizeof *b->tokens);
    b->picks = calloc(rows * (c->layers + 1) * MAX_OF(c->experts_used, 1), sizeof *b->picks);
    b->states = malloc(b->users * model_state_bytes(e->model) + 1);
    if (!b->tokens || !b->picks || !b->states)
        return FAIL(err, SLUICE_E_MEMORY, "no memory for a benchmark's picks and saved states");
    for (int user = 0; user < b->users; user++)
        sampler_begin(b->sequences[user].sampler, &e->file->sampling, NULL, 0);
    return SLUICE_OK;
}

void bench_steps_close(bench_steps *b) {
    for (int user = 0; b->sequences && user < b->users; user++) sequence_truncate(&b->sequences[user], 0);
    free(b->tokens);
    free(b->picks);
    free(b->states);
}

static const int32_t *make_up_tokens(bench_steps *b, int first, int count) {
    for (int i = first; i < first + count; i++)
        b->tokens[i] = (int32_t)random_below(&b->random, (uint32_t)b->engine->file->info.vocab);
    return b->tokens + first;
}

static sluice_status run_batch(const bench_steps *b, model_batch *batch, bool settles, sluice_error *err) {
    batch->forced_picks = b->routes ? b->picks : NULL;
    TRY(model_step(b->engine->model, batch, err));
    for (model_segment *s = batch->segment; s < batch->segment + batch->segments; s++) {
        TRY(model_segment_error(s, err));
        s->kept -= s->drafts;
        s->next = s->drawn[0];
        b->sequences[s->sequence].length += s->kept;
    }
    return settles ? model_settle(b->engine->model, batch, err) : SLUICE_OK;
}

static sluice_status count_step(const bench_steps *b, double start, int tokens, timing *time,
                                sluice_error *err) {
    time->seconds += clock_seconds() - start;
    time->steps++;
    return b->on_step(b->user, tokens) ? SLUICE_OK
                                       : FAIL(err, SLUICE_E_CANCELLED, "the benchmark was cancelled");
}

/* A streamed prompt does not use up a trace: those steps are for decode to meet. */
static sluice_status prefill(bench_steps *b, sequence *s, int tokens, timing *time, sluice_error *err) {
    while (tokens > 0) {
        const int rows = MIN_OF(tokens, b->engine->plan.limits.step_rows);
        tokens -= rows;
        if (b->routes) {
            const size_t trace_step = b->routes->next_step;
            routes_next(b->routes, rows, b->picks);
            if (b->engine->plan.streamed) b->routes->next_step = trace_step;
        }
        model_segment segment;
        TRY(sequence_segment(s, make_up_tokens(b, 0, rows), rows, &segment, err));
        const sample_request sampling = sampler_draw(s->sampler, s->length + rows);
        if (tokens == 0) segment.sampling = &sampling;

        const double start = clock_seconds();
        TRY(run_batch(b, &(model_batch){.segments = 1, .segment = &segment}, true, err));
        TRY(count_step(b, start, rows, time, err));
    }
    return SLUICE_OK;
}

/* Checks as many drafts as were guessed, though not those tokens. */
static sluice_status decode(bench_steps *b, bool cycle, timing *time, sluice_error *err) {
    model_segment segments[DECODE_ROWS];
    sample_request sampling[DECODE_ROWS];
    const int drafts = b->sequences->draft_count, rows = 1 + drafts;
    for (int user = 0, row = 0; user < b->users; user++, row += rows) {
        sequence *s = &b->sequences[user];
        TRY(sequence_segment(s, make_up_tokens(b, row, rows), rows, &segments[user], err));
        for (int i = 0; i < rows; i++) sampling[row + i] = sampler_draw(s->sampler, s->length + 1 + i);
        segments[user].sampling = &sampling[row];
        segments[user].drafts = drafts;
        s->draft_count = 0;
    }
    if (b->routes) routes_next_with_drafts(b->routes, b->users, drafts, b->picks);

    const double start = clock_seconds();
    model_batch batch = {.decode = true, .segments = b->users, .segment = segments};
    TRY(run_batch(b, &batch, cycle, err));
    if (cycle) {
        draft_candidate candidates[DECODE_ROWS];
        for (int user = 0; user < b->users; user++)
            candidates[user] =
                (draft_candidate){&b->sequences[user], user * rows, segments[user].next, MAX_DRAFTS};
        drafter_learn(&b->drafter, &batch, clock_seconds() - start);
        drafter_guess(&b->drafter, candidates, b->users);
    }
    return count_step(b, start, b->users, time, err);
}

static uint8_t *saved_state(const bench_steps *b, int user) {
    return b->states + user * model_state_bytes(b->engine->model);
}

static sluice_status return_to_depth(const bench_steps *b, sluice_error *err) {
    for (int user = 0; user < b->users; user++) {
        sequence_truncate(&b->sequences[user], b->depth);
        if (b->depth > 0) TRY(model_load_state(b->engine->model, user, saved_state(b, user), err));
    }
    return SLUICE_OK;
}

sluice_status bench_move_to_depth(bench_steps *b, int depth, sluice_error *err) {
    timing unused = {0};
    if (depth < b->depth) b->depth = 0;
    TRY(return_to_depth(b, err));
    for (int user = 0; user < b->users && depth > 0; user++) {
        TRY(prefill(b, &b->sequences[user], depth - b->depth, &unused, err));
        TRY(model_save_state(b->engine->model, user, saved_state(b, user), err));
    }
    b->depth = depth;
    return SLUICE_OK;
}

sluice_status bench_run_from_depth(bench_steps *b, bench_run run, int tokens, timing *time,
                                   sluice_error *err) {
    *time = (timing){0};
    TRY(return_to_depth(b, err));
    if (run == RUN_PREFILL) return prefill(b, b->sequences, tokens, time, err);
    /* The first step checks the drafts that the run before left, so every step is a whole cycle. */
    if (run == RUN_CYCLES && b->drafter.users > 0) b->sequences->draft_count = b->drafter.depth;
    for (int i = 0; i < tokens; i++) TRY(decode(b, run == RUN_CYCLES, time, err));
    return SLUICE_OK;
}

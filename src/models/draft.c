/* Drafts: guessing tokens with the draft block, and taking back those that were wrong.
 *
 * Most of a sequence needs no taking back. Pages and rings are indexed by position, so a rejected token's
 * entries are overwritten before anything reads them, and so is the key of a pool that it closed. KDA's state
 * is the exception. A step with drafts leaves it as it was, and the recurrences then run again on the logged
 * inputs of the rows that were kept. That gives the bits of plain decoding. */
#include <assert.h>

#include "base/arith.h"
#include "models/step.h"

bool model_can_draft(const model *m) {
    return m->limits.drafts;
}

/* The profile is of the trunk alone. */
static step_run describe_unprofiled(model *m, const model_batch *batch) {
    step_run run = step_describe(m, batch);
    run.pass.profile = NULL;
    return run;
}

/* ---- Settling */

/* Returns whether any rows must run again. */
static bool list_kept_rows(const step_run *run) {
    int again = 0;
    for (int i = 0; i < run->batch->segments && run->m->config->kda_heads > 0; i++) {
        const model_segment *s = &run->batch->segment[i];
        if (s->drafts == 0) continue;
        assert(again < MAX_DRAFTING);
        run->host.kept[again++] =
            (step_segment){s->sequence, s->start, s->kept, run->host.segment[i].first_row, 0};
    }
    return again > 0;
}

static void run_recurrences(void *context) {
    const step_run *run = context;
    forward_pass pass = run->pass;
    pass.step.segment = run->device.kept;
    pass.step.segments = MIN_OF(pass.step.segments, MAX_DRAFTING);
    forward_recurrences(&pass);
}

/* Rows that were not kept hold any token: they too are overwritten before they are read. */
static void shift_tokens(const step_run *run) {
    for (int i = 0; i < run->batch->segments; i++) {
        const model_segment *s = &run->batch->segment[i];
        step_row *row = run->host.row + run->host.segment[i].first_row;
        assert(s->next >= 0 && s->next < run->m->config->vocab && (s->kept == s->count || s->drafts > 0));
        for (int t = 0; t < s->kept; t++) row[t].token = t + 1 < s->kept ? s->tokens[t + 1] : s->next;
    }
}

/* After decode the trunk's hidden states are spared, for model_draft(). */
static void fill_cache(void *context) {
    const step_run *run = context;
    activations a = *run->pass.a;
    forward_pass pass = run->pass;
    if (run->batch->decode) a.x = run->m->memory.draft_x;
    pass.a = &a;
    forward_draft_cache(&pass, run->pass.a->x);
}

/* A fault here is ignored: it can spoil drafts, but no reply. */
sluice_status model_settle(model *m, const model_batch *batch, sluice_error *err) {
    if (!model_can_draft(m)) return SLUICE_OK;
    backend *be = m->be;
    model_batch plain = *batch;
    plain.forced_picks = NULL;
    step_run run = describe_unprofiled(m, &plain);
    run.pass.watch = NULL;
    shift_tokens(&run);
    const bool again = list_kept_rows(&run);
    step_send(&run);
    if (again) device_run_graph(be->device, step_key(&run, PROGRAM_RECURRENCES), run_recurrences, &run);
    if (batch->decode)
        device_run_graph(be->device, step_key(&run, PROGRAM_DRAFT_CACHE), fill_cache, &run);
    else
        fill_cache(&run);
    return device_synchronize(be->device, STREAM_COMPUTE, err);
}

/* ---- Guessing */

static sluice_status run_round(const step_run *run, sluice_error *err) {
    const int rows = run->pass.step.rows;
    TRY(forward_draft(&run->pass, run->pass.a->x, err));
    forward_head(&run->pass, 0, rows);
    forward_sample(&run->pass, rows, run->device.requests, run->device.drawn);
    return SLUICE_OK;
}

static void run_whole_round(void *run) {
    run_round(run, NULL);
}

/* The first round starts from the trunk's hidden states, and each later one from the round before. */
static void gather_hidden(const model *m, const model_drafts *drafts) {
    const int64_t hidden = m->config->hidden;
    for (int i = 0; i < drafts->count; i++)
        device_copy(m->be->device, STREAM_COMPUTE, m->memory.draft_x + i * hidden,
                    m->short_step.x + drafts->guess[i].row * hidden, hidden * sizeof(float));
}

static sluice_status queue_round(model *m, step_run *run, int round, sluice_error *err) {
    if (m->store) {
        const store_step next = {.decode = true,
                                 .rows = run->pass.step.rows,
                                 .first_layer = m->config->layers,
                                 .end_layer = m->config->layers + 1,
                                 .continues = true,
                                 .keeps_loan = true};
        void *unused;
        TRY(store_begin_step(m->store, &next, &unused, err));
    }
    step_send(run);
    if (m->watch) watch_begin_step(m->watch, "draft", run->batch, run->pass.step.rows);
    if (m->store || m->watch)
        TRY(run_round(run, err));
    else
        device_run_graph(m->be->device, step_key(run, round == 0 ? PROGRAM_FIRST_DRAFT : PROGRAM_LATER_DRAFT),
                         run_whole_round, run);
    return m->watch ? watch_end_step(m->watch, err) : SLUICE_OK;
}

/* As the model was trained, later rounds attend to the tokens that the first one selected. */
static void anchor_selection(step_run *run, int round) {
    for (int i = 0; i < run->pass.step.rows; i++) {
        run->host.anchor[i] = run->host.row[i];
        run->host.anchor[i].position -= round;
    }
    run->pass.selected_for = run->device.anchor;
}

sluice_status model_draft(model *m, model_drafts *drafts, sluice_error *err) {
    assert(model_can_draft(m) && drafts->count <= MAX_DRAFTING && drafts->round < MAX_DRAFTS);
    model_segment segments[MAX_DRAFTING];
    for (int i = 0; i < drafts->count; i++) {
        const model_guess *g = &drafts->guess[i];
        segments[i] = (model_segment){.sequence = g->sequence,
                                      .start = g->position + drafts->round,
                                      .tokens = &g->token,
                                      .sampling = &g->sampling,
                                      .count = 1};
    }
    const model_batch batch = {.decode = true, .segments = drafts->count, .segment = segments};
    step_run run = describe_unprofiled(m, &batch);
    if (drafts->forced_picks) step_force_picks(&run, m->config->layers, 1, drafts->forced_picks);
    if (drafts->round == 0)
        gather_hidden(m, drafts);
    else
        anchor_selection(&run, drafts->round);

    activations a = m->short_step;
    a.x = m->memory.draft_x;
    step_place(m, &a, drafts->count);
    const sluice_status status = step_receive(&run, queue_round(m, &run, drafts->round, err), err);
    if (m->store) store_end_step(m->store, status);
    for (int i = 0; i < drafts->count; i++)
        drafts->guess[i].token = status == SLUICE_OK && !run.host.faults[i] ? run.host.drawn[i] : -1;
    return status;
}

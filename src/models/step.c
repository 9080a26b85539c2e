/* Running a batch: describe it to the device, run the forward pass, and read the results. */
#include "models/step.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/arith.h"

static forward_pass pass_of(model *m) {
    return (forward_pass){.config = m->config,
                          .weights = &m->weights,
                          .memory = &m->memory,
                          .a = &m->latest,
                          .be = m->be,
                          .profile = m->profile.on ? &m->profile : NULL};
}

static int last_row(const step_segment *segment) {
    return segment->first_row + segment->count - 1;
}

/* The angle is rounded to f32 first, as it was in training. */
static void write_rotations(const model *m, int position, rotation *out) {
    for (int i = 0; i < ROPE_DIMS / 2; i++) {
        const float angle = (float)position * m->rope_frequency[i];
        out[i] = (rotation){cosf(angle), sinf(angle)};
    }
}

static void write_block(const model *m, step_run *run) {
    const step_block *block = &run->host;
    memset(m->host_step.data, 0, run->block_bytes);
    int64_t row = 0;
    for (int i = 0; i < run->batch->segments; i++) {
        const model_segment *s = &run->batch->segment[i];
        block->segment[i] = (step_segment){s->sequence, s->start, s->count, (int32_t)row, s->drafts > 0};
        for (int t = 0; t < s->count; t++, row++) {
            assert(s->tokens[t] >= 0 && s->tokens[t] < m->config->vocab);
            block->row[row] = (step_row){s->tokens[t], s->start + t, s->sequence, i};
            if (block->rotations) write_rotations(m, s->start + t, block->rotations + row * (ROPE_DIMS / 2));
        }
        for (int draw = 0; s->sampling && draw <= s->drafts; draw++) {
            sample_request *request = &block->requests[row - 1 - s->drafts + draw];
            *request = s->sampling[draw];
            request->adjustments = s->sequence;
            run->draws = true;
        }
    }
}

static void lay_out_blocks(step_run *run, int rows, bool forced) {
    const model *m = run->m;
    arena host = {m->host_step.data, 0}, device = {m->device_step, 0};
    step_block_lay_out(&run->host, m->config, rows, forced, &host);
    step_block_lay_out(&run->device, m->config, rows, forced, &device);
    run->block_bytes = host.used_bytes;
    run->pass.forced_picks = run->device.forced_picks;
}

void step_force_picks(step_run *run, int first_layer, int layers, const int32_t *picks) {
    const int64_t layer_picks = (int64_t)run->pass.step.rows * run->m->config->experts_used;
    lay_out_blocks(run, run->pass.step.rows, true);
    memcpy(run->host.forced_picks + first_layer * layer_picks, picks, layers * layer_picks * sizeof *picks);
}

/* A decode step is recorded once for each row count, so its description holds only bounds. */
step_run step_describe(model *m, const model_batch *batch) {
    int rows = 0, longest = 0;
    for (const model_segment *s = batch->segment; s < batch->segment + batch->segments; s++) {
        assert(s->count > 0 && s->start >= 0 && s->sequence >= 0 && s->sequence < m->limits.sequences);
        assert(s->drafts == 0 ||
               (batch->decode && m->limits.drafts && s->drafts <= MAX_DRAFTS && s->drafts < s->count));
        rows += s->count;
        longest = MAX_OF(longest, s->start + s->count);
    }
    assert(rows > 0 && rows <= (batch->decode ? DECODE_ROWS : m->limits.step_rows) &&
           longest <= m->limits.context);

    step_run run = {.m = m, .pass = pass_of(m), .batch = batch};
    lay_out_blocks(&run, rows, false);
    run.pass.store = m->store;
    run.pass.watch = m->watch;
    run.pass.step = (step){
        .decode = batch->decode,
        .rows = rows,
        .segments = batch->decode ? rows : batch->segments,
        .max_length = batch->decode ? m->limits.context : longest,
        .segment = run.device.segment,
        .row = run.device.row,
        .rotations = run.device.rotations,
        .page_table = m->memory.page_table,
        .pages_per_sequence = m->memory.pages_per_sequence,
        .faults = run.device.faults,
    };
    write_block(m, &run);
    if (batch->forced_picks) step_force_picks(&run, 0, m->config->layers, batch->forced_picks);
    return run;
}

void step_place(model *m, const activations *a, int rows) {
    m->latest = *a;
    m->latest_rows = rows;
    m->has_logits = false;
    m->be->scratch = a->scratch;
    m->be->scratch_bytes = a->scratch_bytes;
}

void step_send(const step_run *run) {
    model *m = run->m;
    backend *be = m->be;
    if (m->stale_from < m->stale_to)
        device_copy(be->device, STREAM_COMPUTE, m->memory.page_table + m->stale_from,
                    (const int32_t *)m->host_page_table.data + m->stale_from,
                    (m->stale_to - m->stale_from) * sizeof(int32_t));
    m->stale_from = m->stale_to = 0;
    device_copy(be->device, STREAM_COMPUTE, m->device_step, m->host_step.data, run->block_bytes);
}

sluice_status step_receive(const step_run *run, sluice_status status, sluice_error *err) {
    const model *m = run->m;
    backend *be = m->be;
    if (status != SLUICE_OK) {
        device_synchronize(be->device, STREAM_COMPUTE, NULL);
        return status;
    }
    device_copy(be->device, STREAM_COMPUTE, m->host_step.data, m->device_step, run->host.result_bytes);
    return device_synchronize(be->device, STREAM_COMPUTE, err);
}

uint64_t step_key(const step_run *run, step_program program) {
    const bool forced = run->pass.forced_picks != NULL, profiled = run->pass.profile != NULL;
    return (((uint64_t)program << 2 | forced << 1 | profiled) << 8 | (uint64_t)run->pass.step.rows) *
           MAX_LAYERS;
}

/* ---- The trunk */

static int end_layer(const step_run *run) {
    const model_batch *batch = run->batch;
    const int layers = run->m->config->layers;
    const bool may_pause = batch->pause_after > 0 && run->pass.step.rows > DECODE_ROWS && !run->pass.profile;
    return may_pause ? MIN_OF(batch->done_layers + batch->pause_after, layers) : layers;
}

static void draw(const step_run *run, int first_row, int rows) {
    forward_head(&run->pass, first_row, rows);
    forward_sample(&run->pass, rows, run->device.requests + first_row, run->device.drawn + first_row);
}

/* In decode the head reads its weights once for all rows, wanted or not. */
static sluice_status run_pass(const step_run *run, sluice_error *err) {
    TRY(forward_trunk(&run->pass, run->batch->done_layers, end_layer(run), err));
    if (end_layer(run) < run->m->config->layers) return SLUICE_OK;
    if (run->batch->decode) {
        if (run->draws) draw(run, 0, run->pass.step.rows);
    } else {
        for (int i = 0; i < run->batch->segments; i++)
            if (run->batch->segment[i].sampling) draw(run, last_row(&run->host.segment[i]), 1);
    }
    if (run->pass.profile) profiler_mark(run->pass.profile, run->pass.be, STAGE_END);
    return SLUICE_OK;
}

static void run_whole_pass(void *run) {
    run_pass(run, NULL);
}

/* Decode is recorded: whole if the experts are resident, and otherwise layer by layer. */
static sluice_status queue_pass(model *m, step_run *run, sluice_error *err) {
    if (!run->batch->decode || m->watch) return run_pass(run, err);
    if (m->store) {
        if (m->be->device->unpinned_bytes == 0) run->pass.layer_keys = step_key(run, PROGRAM_TRUNK);
        return run_pass(run, err);
    }
    device_run_graph(m->be->device, step_key(run, run->draws ? PROGRAM_TRUNK_AND_DRAW : PROGRAM_TRUNK),
                     run_whole_pass, run);
    return SLUICE_OK;
}

/* The expert cache lends a long step its activations. */
static sluice_status begin_streaming(model *m, const step_run *run, sluice_error *err) {
    const model_batch *batch = run->batch;
    const int rows = run->pass.step.rows;
    arena counter = {0};
    if (rows > DECODE_ROWS) activations_lay_out(&(activations){0}, m->config, &m->limits, rows, &counter);
    const store_step next = {.decode = batch->decode,
                             .rows = rows,
                             .first_layer = batch->done_layers,
                             .end_layer = end_layer(run),
                             .continues = batch->done_layers > 0,
                             .device_only = batch->device_only,
                             .borrowed_bytes = counter.used_bytes,
                             .keeps_loan = batch->interlude || batch->done_layers > 0};
    void *borrowed;
    TRY(store_begin_step(m->store, &next, &borrowed, err));
    if (rows > DECODE_ROWS)
        activations_lay_out(&m->long_step, m->config, &m->limits, rows, &(arena){borrowed, 0});
    return SLUICE_OK;
}

static sluice_status queue_step(model *m, step_run *run, sluice_error *err) {
    const model_batch *batch = run->batch;
    const int rows = run->pass.step.rows;
    if (m->store) TRY(begin_streaming(m, run, err));
    step_place(m, rows > DECODE_ROWS ? &m->long_step : &m->short_step, rows);
    step_send(run);
    profiler_begin_step(&m->profile, m->be);
    if (m->watch) watch_begin_step(m->watch, batch->decode ? "decode" : "prefill", batch, rows);
    TRY(queue_pass(m, run, err));
    return m->watch ? watch_end_step(m->watch, err) : SLUICE_OK;
}

static void read_results(const step_block *block, model_batch *batch) {
    for (int i = 0; i < batch->segments; i++) {
        model_segment *s = &batch->segment[i];
        s->faults = (batch->done_layers > 0 ? s->faults : 0) | block->faults[i];
        s->drawn[0] = 0;
        for (int draw = 0; s->sampling && !batch->paused && draw <= s->drafts; draw++) {
            s->drawn[draw] = block->drawn[last_row(&block->segment[i]) - s->drafts + draw];
            if (s->drawn[draw] == SAMPLE_NOT_FINITE) s->faults |= FAULT_NOT_FINITE;
        }
        s->status = model_segment_error(s, NULL);
        s->kept = s->count;
    }
}

sluice_status model_step(model *m, model_batch *batch, sluice_error *err) {
    step_run run = step_describe(m, batch);
    const sluice_status status = step_receive(&run, queue_step(m, &run, err), err);
    if (m->store) store_end_step(m->store, status);
    const int end = end_layer(&run);
    batch->paused = status == SLUICE_OK && end < m->config->layers;
    TRY(status);

    read_results(&run.host, batch);
    batch->done_layers = batch->paused ? end : 0;
    m->has_logits = batch->decode && run.draws;
    m->latest_block = run.device;
    return profiler_end_step(&m->profile, m->be, m->source, batch, err);
}

#define DAMAGE_REMEDY "the model file is probably damaged: compare its checksum with the publisher's"

sluice_status model_segment_error(const model_segment *s, sluice_error *err) {
    const int last = s->start + s->count - 1;
    if (s->faults & FAULT_EXPERT_ABSENT)
        return FAIL(err, SLUICE_E_DEVICE,
                    "an expert was not in memory when positions %d to %d needed it; this is a fault in "
                    "Sluice, please report it",
                    s->start, last);
    if (s->faults)
        return FAIL(err, SLUICE_E_NUMERIC,
                    "the model computed a NaN or an infinity at positions %d to %d; " DAMAGE_REMEDY, s->start,
                    last);
    if (s->drawn[0] == SAMPLE_ALL_BANNED)
        return FAIL(err, SLUICE_E_ARGUMENT, "every token is banned after position %d; allow at least one",
                    last - s->drafts);
    return SLUICE_OK;
}

sluice_status model_logits(model *m, int first_row, int count, float *logits, sluice_error *err) {
    assert(first_row >= 0 && first_row + count <= m->latest_rows);
    backend *be = m->be;
    const forward_pass pass = pass_of(m);
    const int64_t vocab = m->config->vocab;
    for (int done = 0; done < count; done += DECODE_ROWS) {
        const int rows = MIN_OF(DECODE_ROWS, count - done);
        if (!m->has_logits) forward_head(&pass, first_row + done, rows);
        device_copy(be->device, STREAM_COMPUTE, logits + done * vocab,
                    m->latest.logits + (m->has_logits ? first_row * vocab : 0), rows * vocab * sizeof(float));
    }
    TRY(device_synchronize(be->device, STREAM_COMPUTE, err));
    for (int64_t i = 0; i < count * vocab; i++)
        if (!isfinite(logits[i]))
            return FAIL(err, SLUICE_E_NUMERIC,
                        "the logit of token %d is a NaN or an infinity; " DAMAGE_REMEDY, (int)(i % vocab));
    return SLUICE_OK;
}

sluice_status model_redraw(model *m, int row, int32_t *token, sluice_error *err) {
    assert(m->has_logits && row < m->latest_rows);
    backend *be = m->be;
    const forward_pass pass = pass_of(m);
    forward_sample(&pass, row + 1, m->latest_block.requests, m->latest_block.drawn);
    device_copy(be->device, STREAM_COMPUTE, token, m->latest_block.drawn + row, sizeof *token);
    return device_synchronize(be->device, STREAM_COMPUTE, err);
}

/* A failure of this copy is kept by the backend, and the next step reports it. */
void model_adjust(model *m, int sequence, int32_t first, int count, const token_adjustment *adjustments) {
    token_adjustment *to = m->memory.adjustments + (int64_t)sequence * m->config->vocab + first;
    device_copy(m->be->device, STREAM_COMPUTE, to, adjustments, count * sizeof *adjustments);
    device_synchronize(m->be->device, STREAM_COMPUTE, NULL);
}

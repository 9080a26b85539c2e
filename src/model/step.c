/* Running a batch: describe it to the device, run the forward pass, and read the results. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "model/instance.h"

typedef struct {
    forward_pass pass;
    const model_batch *batch;
    step_block host, device;
    uint64_t block_bytes;
    bool draws; /* some segment wants a token */
} step_run;

static forward_pass pass_of(model *m) {
    return (forward_pass){.config = m->config,
                          .weights = &m->weights,
                          .memory = &m->memory,
                          .a = &m->latest,
                          .be = m->be,
                          .profile = &m->profile};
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
        block->segment[i] = (step_segment){s->sequence, s->start, s->count, (int32_t)row};
        for (int t = 0; t < s->count; t++, row++) {
            assert(s->tokens[t] >= 0 && s->tokens[t] < m->config->vocab);
            block->row[row] = (step_row){s->tokens[t], s->start + t, s->sequence, i};
            if (block->rotations) write_rotations(m, s->start + t, block->rotations + row * (ROPE_DIMS / 2));
        }
        if (!s->sampling) continue;
        block->requests[row - 1] = *s->sampling;
        block->requests[row - 1].adjustments = s->sequence;
        run->draws = true;
    }
    if (block->forced_picks)
        memcpy(block->forced_picks, run->batch->forced_picks,
               m->config->layers * row * m->config->experts_used * sizeof(int32_t));
}

/* A decode step is recorded once for each row count, so its description holds only bounds. */
static step_run prepare(model *m, const model_batch *batch) {
    int rows = 0, longest = 0;
    for (const model_segment *s = batch->segment; s < batch->segment + batch->segments; s++) {
        assert(s->count > 0 && s->start >= 0 && s->sequence >= 0 && s->sequence < m->limits.sequences);
        rows += s->count;
        longest = MAX_OF(longest, s->start + s->count);
    }
    assert(rows > 0 && rows <= (batch->decode ? DECODE_ROWS : m->limits.step_rows) &&
           longest <= m->limits.context);

    step_run run = {.pass = pass_of(m), .batch = batch};
    arena host = {m->host_step.data, 0}, device = {m->device_step, 0};
    step_block_lay_out(&run.host, m->config, rows, batch->forced_picks, &host);
    step_block_lay_out(&run.device, m->config, rows, batch->forced_picks, &device);
    run.block_bytes = host.used_bytes;
    run.pass.forced_picks = run.device.forced_picks;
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
    return run;
}

static void draw(const step_run *run, int first_row, int rows) {
    forward_head(&run->pass, first_row, rows);
    forward_sample(&run->pass, rows, run->device.requests + first_row, run->device.drawn + first_row);
}

/* In decode the head reads its weights once for all rows, wanted or not. */
static sluice_status run_pass(const step_run *run, sluice_error *err) {
    TRY(forward_trunk(&run->pass, err));
    if (run->batch->decode) {
        if (run->draws) draw(run, 0, run->pass.step.rows);
    } else {
        for (int i = 0; i < run->batch->segments; i++)
            if (run->batch->segment[i].sampling) draw(run, last_row(&run->host.segment[i]), 1);
    }
    profiler_mark(run->pass.profile, run->pass.be, STAGE_END);
    return SLUICE_OK;
}

static void run_whole_pass(void *run) {
    run_pass(run, NULL);
}

/* Never 0, and leaves room to add a layer's number. */
static uint64_t replay_key(const step_run *run, bool draws) {
    const uint64_t flags = draws | (run->pass.forced_picks != NULL) << 1 | run->pass.profile->on << 2;
    return (flags << 8 | (uint64_t)run->pass.step.rows) * MAX_LAYERS;
}

/* Decode is recorded: whole if the experts are resident, and otherwise layer by layer. */
static sluice_status queue_pass(model *m, step_run *run, sluice_error *err) {
    if (!run->batch->decode || m->watch) return run_pass(run, err);
    if (m->store) {
        run->pass.layer_keys = replay_key(run, false);
        return run_pass(run, err);
    }
    m->be->call->replay(m->be, replay_key(run, run->draws), run_whole_pass, run);
    return SLUICE_OK;
}

/* A streamed model's own activations hold only a decode step: the expert cache lends a prompt its own. */
static sluice_status place_activations(model *m, bool decode, int rows, sluice_error *err) {
    m->latest = m->activations;
    if (m->store) {
        const bool borrows = rows > DECODE_ROWS;
        arena counter = {0};
        void *borrowed;
        if (borrows) activations_lay_out(&(activations){0}, m->config, &m->limits, rows, &counter);
        const store_step next = {.decode = decode,
                                 .rows = rows,
                                 .end_layer = m->config->layers,
                                 .borrowed_bytes = counter.used_bytes};
        TRY(store_begin_step(m->store, &next, &borrowed, err));
        if (borrows) activations_lay_out(&m->latest, m->config, &m->limits, rows, &(arena){borrowed, 0});
    }
    m->be->scratch = m->latest.scratch;
    m->be->scratch_bytes = m->latest.scratch_bytes;
    return SLUICE_OK;
}

static void send_page_table(model *m) {
    if (m->stale_from == m->stale_to) return;
    m->be->call->copy(m->be, QUEUE_COMPUTE, m->memory.page_table + m->stale_from,
                      (const int32_t *)m->host_page_table.data + m->stale_from,
                      (m->stale_to - m->stale_from) * sizeof(int32_t));
    m->stale_from = m->stale_to = 0;
}

static void read_results(const step_block *block, model_batch *batch) {
    for (int i = 0; i < batch->segments; i++) {
        model_segment *s = &batch->segment[i];
        s->drawn = s->sampling ? block->drawn[last_row(&block->segment[i])] : 0;
        s->faults = block->faults[i] | (s->drawn == SAMPLE_NOT_FINITE ? FAULT_NOT_FINITE : 0);
        s->status = model_segment_error(s, NULL);
    }
}

static sluice_status run_step(model *m, step_run *run, sluice_error *err) {
    backend *be = m->be;
    TRY(place_activations(m, run->batch->decode, run->pass.step.rows, err));
    send_page_table(m);
    be->call->copy(be, QUEUE_COMPUTE, m->device_step, m->host_step.data, run->block_bytes);
    profiler_begin_step(&m->profile, be);
    if (m->watch) watch_begin_step(m->watch, run->batch, run->pass.step.rows);
    TRY(queue_pass(m, run, err));
    if (m->watch) TRY(watch_end_step(m->watch, err));
    be->call->copy(be, QUEUE_COMPUTE, m->host_step.data, m->device_step, run->host.result_bytes);
    return be->call->finish(be, QUEUE_COMPUTE, err);
}

sluice_status model_step(model *m, model_batch *batch, sluice_error *err) {
    step_run run = prepare(m, batch);
    m->latest_rows = run.pass.step.rows;
    const sluice_status status = run_step(m, &run, err);
    if (m->store) store_end_step(m->store, status);
    if (status != SLUICE_OK) {
        m->be->call->finish(m->be, QUEUE_COMPUTE,
                            NULL); /* the next step rewrites what this one still reads */
        return status;
    }
    read_results(&run.host, batch);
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
    if (s->drawn == SAMPLE_ALL_BANNED)
        return FAIL(err, SLUICE_E_ARGUMENT, "every token is banned after position %d; allow at least one",
                    last);
    return SLUICE_OK;
}

sluice_status model_logits(model *m, int first_row, int count, float *logits, sluice_error *err) {
    assert(first_row >= 0 && first_row + count <= m->latest_rows);
    backend *be = m->be;
    const forward_pass pass = pass_of(m);
    const int64_t vocab = m->config->vocab;
    for (int done = 0; done < count; done += DECODE_ROWS) {
        const int rows = MIN_OF(DECODE_ROWS, count - done);
        forward_head(&pass, first_row + done, rows);
        be->call->copy(be, QUEUE_COMPUTE, logits + done * vocab, m->latest.logits,
                       rows * vocab * sizeof(float));
    }
    TRY(be->call->finish(be, QUEUE_COMPUTE, err));
    for (int64_t i = 0; i < count * vocab; i++)
        if (!isfinite(logits[i]))
            return FAIL(err, SLUICE_E_NUMERIC,
                        "the logit of token %d is a NaN or an infinity; " DAMAGE_REMEDY, (int)(i % vocab));
    return SLUICE_OK;
}

/* A failure of this copy is kept by the backend, and the next step reports it. */
void model_adjust(model *m, int sequence, int32_t first, int count, const token_adjustment *adjustments) {
    token_adjustment *to = m->memory.adjustments + (int64_t)sequence * m->config->vocab + first;
    m->be->call->copy(m->be, QUEUE_COMPUTE, to, adjustments, count * sizeof *adjustments);
    m->be->call->finish(m->be, QUEUE_COMPUTE, NULL);
}

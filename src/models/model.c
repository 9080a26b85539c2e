/* Opening and closing a model. */
#include "models/model.h"

#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "models/instance.h"

static void lay_out(model *m, arena *all) {
    weights_lay_out(&m->weights, m->source, loaded_layers(m->config, &m->limits), all,
                    m->plan.streamed ? NULL : all);
    memory_lay_out(&m->memory, m->config, &m->limits, all, all);
    activations_lay_out(&m->short_step, m->config, &m->limits, DECODE_ROWS, all);
    if (!m->plan.streamed)
        activations_lay_out(&m->long_step, m->config, &m->limits, m->limits.step_rows, all);
    m->device_step = arena_take(all, step_block_bytes(m->config, &m->limits));
    m->profile.times_ns = ARENA_ARRAY(all, uint64_t, MAX_STAMPS);
}

static sluice_status clear_adjustments(model *m, sluice_error *err) {
    const int vocab = m->config->vocab;
    token_adjustment *none = malloc(vocab * sizeof *none);
    if (!none) return FAIL(err, SLUICE_E_MEMORY, "out of memory for %d tokens' sampling adjustments", vocab);
    for (int t = 0; t < vocab; t++) none[t] = (token_adjustment){.bias = 0, .penalty = 1};
    for (int sequence = 0; sequence < m->limits.sequences; sequence++)
        model_adjust(m, sequence, 0, vocab, none);
    free(none);
    return device_synchronize(m->be->device, STREAM_COMPUTE, err);
}

static sluice_status allocate(model *m, sluice_error *err) {
    backend *be = m->be;
    arena counter = {0};
    lay_out(m, &counter);
    TRY(device_allocate(be->device, counter.used_bytes, &m->device_memory, err));
    lay_out(m, &(arena){m->device_memory, 0});

    const uint64_t table_bytes =
        (uint64_t)m->limits.sequences * m->memory.pages_per_sequence * sizeof(int32_t);
    device_fill(be->device, STREAM_COMPUTE, m->memory.page_table, 0, table_bytes);
    device_fill(be->device, STREAM_COMPUTE, m->memory.states, 0, m->memory.state_bytes * m->limits.sequences);
    TRY(host_buffer_open(&m->host_page_table, be->device, table_bytes, err));
    TRY(host_buffer_open(&m->host_step, be->device, step_block_bytes(m->config, &m->limits), err));
    return clear_adjustments(m, err);
}

static sluice_status inspect(void *user, int layer, const step *s, const experts_op *op, sluice_error *err) {
    return watch_experts(((model *)user)->watch, layer, s, op, err);
}

static sluice_status load(model *m, const model_hooks *hooks, sluice_error *err) {
    const model_plan *plan = &m->plan;
    TRY(allocate(m, err));
    const load_options loading = {.threads = m->limits.threads,
                                  .drop_page_cache = plan->streamed || (plan->unified && plan->is_gpu),
                                  .progress = hooks->progress,
                                  .user = hooks->user};
    TRY(weights_load(&m->weights, m->source, m->be, &loading, err));
    if (hooks->trace || hooks->verify) TRY(watch_open(&m->watch, m, hooks, err));
    if (!plan->streamed) return SLUICE_OK;

    const store_options storing = {.file = m->source->file,
                                   .layout = &plan->layout,
                                   .sizes = &plan->store,
                                   .be = m->be,
                                   .threads = m->limits.threads,
                                   .cpu_lane = plan->cpu_lane,
                                   .inspect = hooks->verify ? inspect : NULL,
                                   .user = m};
    TRY(store_open(&m->store, &storing, err));
    if (m->limits.streaming != SLUICE_STREAMING_NEVER) return SLUICE_OK;
    return store_fill(m->store, hooks->progress, hooks->user, err);
}

sluice_status model_open(model **out, const model_source *source, const model_plan *plan, backend *be,
                         const model_hooks *hooks, sluice_error *err) {
    *out = NULL;
    model *m = calloc(1, sizeof *m);
    if (!m) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a model's tables");
    m->source = source;
    m->config = &source->config;
    m->plan = *plan;
    m->limits = plan->limits;
    m->be = be;
    for (int i = 0; i < m->config->rope_dims / 2; i++)
        m->rope_frequency[i] = 1.0f / powf(m->config->rope_base, (float)(2 * i) / ROPE_DIMS);

    const sluice_status status = load(m, hooks ? hooks : &(model_hooks){0}, err);
    if (status == SLUICE_OK)
        *out = m;
    else
        model_close(m);
    return status;
}

void model_close(model *m) {
    if (!m) return;
    backend *be = m->be;
    store_close(m->store);
    watch_close(m->watch);
    for (int queue = 0; queue < STREAMS; queue++) device_synchronize(be->device, queue, NULL);
    host_buffer_close(&m->host_step, be->device);
    host_buffer_close(&m->host_page_table, be->device);
    device_release(be->device, m->device_memory);
    be->scratch = NULL;
    be->scratch_bytes = 0;
    free(m);
}

expert_store *model_store(const model *m) {
    return m->store;
}

void model_profile(model *m, bool on) {
    profiler_reset(&m->profile, on);
}

int model_stages(const model *m, model_stage stages[MODEL_STAGES]) {
    int count = 0;
    for (const model_stage *s = m->profile.total; s < m->profile.total + STAGES; s++)
        if (s->seconds > 0 || s->bytes > 0) stages[count++] = *s;
    return count;
}

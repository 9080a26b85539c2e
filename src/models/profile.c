#include "models/profile.h"

#include <assert.h>

#include "models/cost.h"

static_assert((int)STAGES <= (int)MODEL_STAGES, "model_stages() must have room for all");

static const char *const stage_names[STAGES] = {
    [STAGE_EMBED] = "embedding",       [STAGE_RESIDUAL] = "residual, norm",
    [STAGE_KDA_IN] = "KDA inputs",     [STAGE_KDA] = "KDA state",
    [STAGE_MLA_IN] = "MLA latents",    [STAGE_APPEND] = "cache append",
    [STAGE_QUERY] = "MLA queries",     [STAGE_ABSORB] = "MLA absorb",
    [STAGE_SELECT] = "index select",   [STAGE_ATTEND] = "attention",
    [STAGE_VALUES] = "MLA values",     [STAGE_MIXER_OUT] = "mixer output",
    [STAGE_FFN_IN] = "dense gate, up", [STAGE_ROUTE] = "routing",
    [STAGE_FFN_OUT] = "dense down",    [STAGE_EXPERTS] = "routed experts",
    [STAGE_HEAD] = "output head",      [STAGE_SAMPLE] = "sampling",
    [STAGE_JOIN] = "draft input",
};

const char *profiler_stage_name(stage s) {
    return stage_names[s];
}

void profiler_reset(profiler *p, bool on) {
    p->on = on;
    for (int i = 0; on && i < STAGES; i++) p->total[i] = (model_stage){.name = stage_names[i]};
}

void profiler_begin_step(profiler *p, backend *be) {
    if (!p->on) return;
    p->marks = 0;
    device_fill(be->device, STREAM_COMPUTE, p->times_ns, 0, MAX_STAMPS * sizeof(uint64_t));
}

/* A step without the head ends at the mark where the head would begin, so the end is not listed. */
void profiler_mark(profiler *p, backend *be, stage next) {
    if (p->marks == MAX_STAMPS) return;
    if (next != STAGE_END) p->stage_of[p->marks] = (uint8_t)next;
    device_timestamp(be->device, p->times_ns + p->marks++);
}

sluice_status profiler_end_step(profiler *p, backend *be, const model_source *source,
                                const model_batch *batch, sluice_error *err) {
    if (!p->on) return SLUICE_OK;
    uint64_t times_ns[MAX_STAMPS];
    device_copy(be->device, STREAM_COMPUTE, times_ns, p->times_ns, sizeof times_ns);
    TRY(device_synchronize(be->device, STREAM_COMPUTE, err));
    for (int i = 0; i + 1 < MAX_STAMPS && times_ns[i + 1] != 0; i++)
        p->total[p->stage_of[i]].seconds += 1e-9 * (double)(int64_t)(times_ns[i + 1] - times_ns[i]);
    cost_add(p->total, source, batch);
    return SLUICE_OK;
}

#include "models/watch.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/clock.h"
#include "models/cost.h"
#include "models/instance.h"

enum { COMPARED_BYTES = 1 << 20 };

struct watch {
    model *m;
    model_hooks hooks;

    const model_batch *batch;
    int layer;
    model_stage cost[STAGES]; /* of that layer */
    sluice_error failure;

    /* The stage that is running. */
    stage stage;
    int stage_layer;
    double stage_bytes, start_seconds;
    sluice_traffic traffic_before;

    expert_address table[MAX_EXPERTS];
    _Alignas(int32_t) uint8_t in_memory[COMPARED_BYTES];
    uint8_t in_file[COMPARED_BYTES];
};

/* ---- Tracing */

static sluice_traffic traffic_now(const watch *w) {
    return w->m->store ? *store_traffic(w->m->store, w->batch->decode) : (sluice_traffic){0};
}

static void report_stage(const watch *w, double seconds) {
    const char *device = w->m->plan.unified ? "memory" : "VRAM";
    char layer[16] = "-", line[256];
    if (w->stage_layer != NO_LAYER) snprintf(layer, sizeof layer, "%d", w->stage_layer);
    const int length = snprintf(line, sizeof line, "trace: layer %3s  %-15s %9.3f ms %10.3f MB in %s", layer,
                                profiler_stage_name(w->stage), 1e3 * seconds, w->stage_bytes / 1e6, device);
    const sluice_traffic now = traffic_now(w), *before = &w->traffic_before;
    char cpu[64] = "";
    if (now.cpu_runs > before->cpu_runs)
        snprintf(cpu, sizeof cpu, "; %" PRIu64 " by the CPU (%.3f MB)", now.cpu_runs - before->cpu_runs,
                 (double)(now.cpu_bytes - before->cpu_bytes) / 1e6);
    if (w->stage == STAGE_EXPERTS && w->m->store)
        snprintf(line + length, sizeof line - length,
                 "; %" PRIu64 " there, %" PRIu64 " from RAM (%.3f MB), %" PRIu64 " from disk (%.3f MB)%s",
                 now.device_hits - before->device_hits, now.ram_hits - before->ram_hits,
                 (double)(now.ram_bytes - before->ram_bytes) / 1e6, now.disk_reads - before->disk_reads,
                 (double)(now.disk_bytes - before->disk_bytes) / 1e6, cpu);
    w->hooks.log(w->hooks.user, line);
}

static void name_failed_stage(watch *w) {
    if (w->stage_layer == NO_LAYER) {
        error_prefix(&w->failure, "in the %s", profiler_stage_name(w->stage));
        return;
    }
    for (int role = TENSOR_ROLES - 1; role >= FIRST_LAYER_ROLE; role--) {
        const gguf_tensor *tensor = w->m->source->catalog.layer[w->stage_layer][role];
        if (tensor && cost_stage_of(role) == w->stage)
            error_prefix(&w->failure, "%s (%s)", tensor->name, quant_name(tensor->type));
    }
    error_prefix(&w->failure, "layer %d, %s", w->stage_layer, profiler_stage_name(w->stage));
}

void watch_begin_step(watch *w, const char *kind, const model_batch *batch, int rows) {
    w->batch = batch;
    w->stage = STAGE_END;
    w->failure.status = SLUICE_OK;
    watch_layer(w, NO_LAYER);
    if (!w->hooks.trace) return;
    char line[128];
    snprintf(line, sizeof line, "trace: %s step of %d rows, from position %d", kind, rows,
             batch->segment[0].start);
    w->hooks.log(w->hooks.user, line);
}

void watch_layer(watch *w, int layer) {
    w->layer = layer;
    memset(w->cost, 0, sizeof w->cost);
    if (layer == NO_LAYER)
        w->cost[STAGE_HEAD].bytes = (double)w->m->source->catalog.global[T_OUTPUT]->bytes;
    else
        cost_add_layer(w->cost, w->m->source, w->batch, layer);
    w->cost[STAGE_RESIDUAL].bytes /= 2; /* a layer has two */
}

void watch_stage(watch *w, stage next) {
    backend *be = w->m->be;
    if (w->stage != STAGE_END && w->failure.status == SLUICE_OK) {
        if (device_synchronize(be->device, STREAM_COMPUTE, &w->failure) != SLUICE_OK)
            name_failed_stage(w);
        else if (w->hooks.trace)
            report_stage(w, clock_seconds() - w->start_seconds);
    }
    w->stage = next;
    w->stage_layer = w->layer;
    w->stage_bytes = next == STAGE_END ? 0 : w->cost[next].bytes;
    w->traffic_before = traffic_now(w);
    w->start_seconds = clock_seconds();
}

sluice_status watch_end_step(watch *w, sluice_error *err) {
    watch_stage(w, STAGE_END);
    return w->failure.status == SLUICE_OK ? SLUICE_OK
                                          : FAIL(err, w->failure.status, "%s", w->failure.message);
}

/* ---- Verifying. Memory is read on the compute queue, so it is seen as the next kernel would see it. */

static sluice_status read_device(const watch *w, void *to, const void *from, uint64_t bytes,
                                 sluice_error *err) {
    backend *be = w->m->be;
    device_copy(be->device, STREAM_COMPUTE, to, from, bytes);
    return device_synchronize(be->device, STREAM_COMPUTE, err);
}

static sluice_status compare(watch *w, const gguf_tensor *tensor, uint64_t offset, const uint8_t *memory,
                             uint64_t bytes, sluice_error *err) {
    for (uint64_t done = 0; done < bytes; done += COMPARED_BYTES) {
        const uint64_t count = MIN_OF(bytes - done, COMPARED_BYTES);
        TRY(read_device(w, w->in_memory, memory + done, count, err));
        TRY(gguf_read(w->m->source->file, tensor, offset + done, w->in_file, count, err));
        if (memcmp(w->in_memory, w->in_file, count) == 0) continue;
        uint64_t at = 0;
        while (w->in_memory[at] == w->in_file[at]) at++;
        return FAIL(err, SLUICE_E_DEVICE,
                    "byte %" PRIu64
                    " is 0x%02x in memory and 0x%02x in the file; unless the file has changed, "
                    "the hardware or Sluice is at fault: please report it",
                    offset + done + at, w->in_memory[at], w->in_file[at]);
    }
    return SLUICE_OK;
}

static sluice_status verify_part(watch *w, int layer, int expert, int part, sluice_error *err) {
    const model *m = w->m;
    const gguf_tensor *stack = m->source->catalog.layer[layer][T_EXPERTS_GATE + part];
    const uint64_t bytes = stack->bytes / m->config->experts;
    const uint8_t *address = w->table[expert].part[part],
                  *resident = m->weights.layer[layer][T_EXPERTS_GATE + part].data;
    const bool in_place =
        m->store ? store_holds(m->store, address, bytes) : address == resident + expert * bytes;
    const sluice_status status = in_place ? compare(w, stack, expert * bytes, address, bytes, err)
                                          : FAIL(err, SLUICE_E_DEVICE,
                                                 "its address, %p, is outside the experts' memory; this is a "
                                                 "fault in Sluice, please report it",
                                                 (const void *)address);
    if (status != SLUICE_OK)
        error_prefix(err, "layer %d, expert %d of %s (%s)", layer, expert, stack->name,
                     quant_name(stack->type));
    return status;
}

static sluice_status read_picked(watch *w, const step *s, const experts_op *op, expert_set *picked,
                                 sluice_error *err) {
    const int64_t picks = (int64_t)s->rows * op->used, at_once = COMPARED_BYTES / sizeof(int32_t);
    const int32_t *pick = (const int32_t *)w->in_memory;
    for (int64_t done = 0; done < picks; done += at_once) {
        const int64_t count = MIN_OF(picks - done, at_once);
        TRY(read_device(w, w->in_memory, op->picks + done, count * sizeof *pick, err));
        for (int64_t i = 0; i < count; i++) {
            if (pick[i] < 0 || pick[i] >= op->experts)
                return FAIL(err, SLUICE_E_DEVICE, "the router of layer %d picked expert %d, of %d", w->layer,
                            pick[i], op->experts);
            expert_set_add(picked, pick[i]);
        }
    }
    return SLUICE_OK;
}

sluice_status watch_experts(watch *w, int layer, const step *s, const experts_op *op, sluice_error *err) {
    if (!w->hooks.verify) return SLUICE_OK;
    expert_set picked = {0};
    TRY(read_picked(w, s, op, &picked, err));
    TRY(read_device(w, w->table, op->table, op->experts * sizeof *op->table, err));
    for (int e = 0; e < op->experts; e++) {
        if (!expert_set_has(&picked, e) || expert_set_has(&op->deferred, e)) continue;
        for (int part = 0; part < EXPERT_PARTS; part++) TRY(verify_part(w, layer, e, part, err));
    }
    return SLUICE_OK;
}

/* Those that were converted as they loaded cannot be compared; they are few and small. */
static sluice_status verify_dense(watch *w, const gguf_tensor *tensor, tensor_role role,
                                  const matrix *weights, sluice_error *err) {
    const bool rearranged = role == T_KDA_DECAY_RATE || role == T_MTP_PROJECTION;
    if (!tensor || is_expert_role(role) || rearranged || weights->type != tensor->type) return SLUICE_OK;
    const sluice_status status = compare(w, tensor, 0, weights->data, tensor->bytes, err);
    if (status != SLUICE_OK) error_prefix(err, "%s (%s)", tensor->name, quant_name(tensor->type));
    return status;
}

static sluice_status verify_all_dense(watch *w, sluice_error *err) {
    const model_catalog *catalog = &w->m->source->catalog;
    const model_weights *weights = &w->m->weights;
    for (int role = 0; role < FIRST_LAYER_ROLE; role++)
        TRY(verify_dense(w, catalog->global[role], role, &weights->global[role], err));
    for (int layer = 0; layer < weights->layers; layer++)
        for (int role = FIRST_LAYER_ROLE; role < TENSOR_ROLES; role++)
            TRY(verify_dense(w, catalog->layer[layer][role], role, &weights->layer[layer][role], err));
    return SLUICE_OK;
}

sluice_status watch_open(watch **out, model *m, const model_hooks *hooks, sluice_error *err) {
    watch *w = *out = calloc(1, sizeof *w);
    if (!w) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the diagnostics' buffers");
    w->m = m;
    w->hooks = *hooks;
    w->hooks.trace &= hooks->log != NULL;
    return hooks->verify ? verify_all_dense(w, err) : SLUICE_OK;
}

void watch_close(watch *w) {
    free(w);
}

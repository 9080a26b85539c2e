/* trace.c - times each group of operations: those that follow each other under one label, in one sublayer. */
#include "diagnose/trace/trace.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "models/forward.h"

typedef struct {
    step_hook hook;
    stage *stage;
    void (*log)(void *user, const char *line);
    void *user;

    const step_view *view;
    sluice_error failure;
    const op_node *running; /* the first of its group; NULL if there is none */
    double start_seconds;
    sluice_traffic traffic_before;
} tracer;

static sluice_traffic traffic_now(const tracer *t) {
    return *store_traffic(t->stage->store, t->view->kind != STEP_PREFILL);
}

static void report_group(const tracer *t, double seconds) {
    const op_node *node = t->running;
    cost_table cost = {0};
    sublayer_cost(t->stage->source, node->sublayer, &t->view->load, &cost);
    char layer[16] = "-", line[256];
    if (node->sublayer->layer != NO_LAYER) snprintf(layer, sizeof layer, "%d", node->sublayer->layer);
    const int length = snprintf(line, sizeof line, "trace: layer %3s  %-15s %9.3f ms %10.3f MB in %s", layer,
                                node->label, 1e3 * seconds, cost_of(&cost, node->label)->bytes / 1e6,
                                t->stage->plan.unified ? "memory" : "VRAM");
    const sluice_traffic now = traffic_now(t), *before = &t->traffic_before;
    char cpu[64] = "";
    if (now.cpu_runs > before->cpu_runs)
        snprintf(cpu, sizeof cpu, "; %" PRIu64 " by the CPU (%.3f MB)", now.cpu_runs - before->cpu_runs,
                 (double)(now.cpu_bytes - before->cpu_bytes) / 1e6);
    if (node->op.kind == OP_EXPERTS && !t->stage->plan.layout.resident)
        snprintf(line + length, sizeof line - length,
                 "; %" PRIu64 " there, %" PRIu64 " from RAM (%.3f MB), %" PRIu64 " from disk (%.3f MB)%s",
                 now.device_hits - before->device_hits, now.ram_hits - before->ram_hits,
                 (double)(now.ram_bytes - before->ram_bytes) / 1e6, now.disk_reads - before->disk_reads,
                 (double)(now.disk_bytes - before->disk_bytes) / 1e6, cpu);
    t->log(t->user, line);
}

static void name_failed_group(tracer *t) {
    const op_node *node = t->running;
    const tensor_specs specs = sublayer_tensors(t->stage->config, node->sublayer);
    for (int i = MAX_KIND_TENSORS - 1; i >= 0; i--) {
        const gguf_tensor *tensor = source_tensors(t->stage->source, node->sublayer)[i];
        if (tensor && specs.of[i].read_by && strcmp(specs.of[i].read_by, node->label) == 0)
            error_prefix(&t->failure, "%s (%s)", tensor->name, quant_name(tensor->type));
    }
    if (node->sublayer->layer == NO_LAYER)
        error_prefix(&t->failure, "in the %s", node->label);
    else
        error_prefix(&t->failure, "layer %d, %s", node->sublayer->layer, node->label);
}

static void end_group(tracer *t) {
    if (!t->running || t->failure.status != SLUICE_OK) return;
    if (device_synchronize(t->stage->device, STREAM_COMPUTE, &t->failure) != SLUICE_OK)
        name_failed_group(t);
    else if (t->log && t->view->kind != STEP_COMMIT)
        report_group(t, clock_seconds() - t->start_seconds);
}

static void begin_step(step_hook *hook, const step_view *view) {
    static const char *const kinds[] = {
        [STEP_PREFILL] = "prefill", [STEP_DECODE] = "decode", [STEP_DRAFT] = "draft"};
    tracer *t = (tracer *)hook;
    t->view = view;
    t->running = NULL;
    t->failure.status = SLUICE_OK;
    if (!t->log || view->kind == STEP_COMMIT) return;
    char line[128];
    snprintf(line, sizeof line, "trace: %s step of %d rows, from position %d", kinds[view->kind],
             view->load.rows, view->load.segment[0].start);
    t->log(t->user, line);
}

static void before_op(step_hook *hook, op_node *node) {
    tracer *t = (tracer *)hook;
    if (t->running && t->running->sublayer == node->sublayer && strcmp(t->running->label, node->label) == 0)
        return;
    end_group(t);
    t->running = node;
    t->traffic_before = traffic_now(t);
    t->start_seconds = clock_seconds();
}

static sluice_status end_step(step_hook *hook, sluice_error *err) {
    tracer *t = (tracer *)hook;
    end_group(t);
    return t->failure.status == SLUICE_OK ? SLUICE_OK
                                          : FAIL(err, t->failure.status, "%s", t->failure.message);
}

/* Without `log` it only names the layer and the tensors of an operation that fails. */
static sluice_status trace_open(step_hook **out, stage *s, void (*log)(void *user, const char *line),
                                void *user, sluice_error *err) {
    tracer *t = malloc(sizeof *t);
    if (!t) return FAIL(err, SLUICE_E_MEMORY, "out of memory for tracing");
    *t = (tracer){{.begin = begin_step, .before = before_op, .end = end_step, .synchronizes = true},
                  .stage = s,
                  .log = log,
                  .user = user};
    stage_add_hook(s, *out = &t->hook);
    return SLUICE_OK;
}

sluice_status stage_load_with_diagnostics(stage *s, const sluice_engine_options *options, diagnostics *out,
                                          sluice_error *err) {
    TRY(stage_load(s, &(stage_loading){options->on_progress, options->user, options->verify_weights}, err));
    if (options->trace || options->verify_weights)
        TRY(trace_open(&out->tracer, s, options->trace ? options->on_log : NULL, options->user, err));
    return options->verify_weights ? verify_open(&out->verifier, s, err) : SLUICE_OK;
}

void diagnostics_free(diagnostics *d) {
    free(d->tracer);
    free(d->verifier);
    *d = (diagnostics){0};
}

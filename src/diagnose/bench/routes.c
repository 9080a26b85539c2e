#include "diagnose/bench/routes.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/arith.h"
#include "base/random.h"

enum { TRACE_STEP_BYTES = TRACE_ROWS * TRACE_LAYERS * TRACE_PICKS };

static const uint8_t *trace_picks(const routes *r, size_t step, int row, int trace_layer) {
    return r->trace + ((step * TRACE_ROWS + row) * TRACE_LAYERS + trace_layer) * TRACE_PICKS;
}

static sluice_status read_trace(routes *r, FILE *file, sluice_error *err) {
    struct stat facts;
    if (fstat(fileno(file), &facts) != 0) return FAIL(err, SLUICE_E_IO, "%s", strerror(errno));
    if (!S_ISREG(facts.st_mode)) return FAIL(err, SLUICE_E_IO, "it is not a regular file");
    const size_t bytes = (size_t)facts.st_size;
    if (bytes == 0 || bytes % TRACE_STEP_BYTES != 0 || bytes > GIB)
        return FAIL(err, SLUICE_E_FORMAT,
                    "it has %zu bytes, and a trace is whole steps of %d bytes, up to 1 GiB", bytes,
                    TRACE_STEP_BYTES);
    r->trace = malloc(bytes);
    if (!r->trace) return FAIL(err, SLUICE_E_MEMORY, "no memory for its %zu bytes", bytes);
    if (fread(r->trace, 1, bytes, file) != bytes)
        return FAIL(err, SLUICE_E_IO, "cannot read its %zu bytes", bytes);
    r->trace_steps = bytes / TRACE_STEP_BYTES;
    return SLUICE_OK;
}

static sluice_status check_picks(const routes *r, size_t step, int row, int layer, sluice_error *err) {
    const model_config *c = r->config;
    const uint8_t *picks = trace_picks(r, step, row, layer);
    for (int i = 0; i < c->experts_used; i++) {
        if (picks[i] >= c->experts)
            return FAIL(err, SLUICE_E_FORMAT, "step %zu picks expert %d, and this model has %d experts", step,
                        picks[i], c->experts);
        if (memchr(picks, picks[i], i))
            return FAIL(err, SLUICE_E_FORMAT, "step %zu picks expert %d twice in layer %d", step, picks[i],
                        layer);
    }
    return SLUICE_OK;
}

static sluice_status check_trace(const routes *r, int rows, sluice_error *err) {
    const model_config *c = r->config;
    int layers = 0;
    for (int i = 0; i < c->layers; i++) layers += c->layer[i].moe;
    if (layers > TRACE_LAYERS || c->experts_used > TRACE_PICKS)
        return FAIL(err, SLUICE_E_ARGUMENT,
                    "a trace has %d picks in %d layers, and this model needs %d in %d", TRACE_PICKS,
                    TRACE_LAYERS, c->experts_used, layers);
    for (size_t step = 0; step < r->trace_steps; step++)
        for (int row = 0; row < rows; row++)
            for (int layer = 0; layer < layers; layer++) TRY(check_picks(r, step, row, layer, err));
    return SLUICE_OK;
}

sluice_status routes_open(routes *r, const model_config *config, const char *trace_path, sluice_error *err) {
    *r = (routes){.config = config};
    if (!trace_path) return SLUICE_OK;
    FILE *file = fopen(trace_path, "rbe");
    sluice_status status = file ? read_trace(r, file, err) : FAIL(err, SLUICE_E_IO, "%s", strerror(errno));
    if (file) fclose(file);
    if (status == SLUICE_OK) status = check_trace(r, 1, err);
    if (status != SLUICE_OK) error_prefix(err, "cannot use the routes in %s", trace_path);
    return status;
}

sluice_status routes_check_drafts(const routes *r, int drafts, sluice_error *err) {
    const sluice_status status = r->trace ? check_trace(r, MIN_OF(1 + drafts, TRACE_ROWS), err) : SLUICE_OK;
    if (status != SLUICE_OK) error_prefix(err, "cannot use the trace's rows for drafts");
    return status;
}

void routes_close(routes *r) {
    free(r->trace);
    *r = (routes){0};
}

static void pick_uniformly(routes *r, int32_t *picks) {
    for (int count = 0; count < r->config->experts_used;) {
        picks[count] = (int32_t)random_below(&r->random, (uint32_t)r->config->experts);
        int first = 0;
        while (picks[first] != picks[count]) first++;
        if (first == count) count++;
    }
}

static void pick_for_row(routes *r, int draft, size_t layer_stride, int32_t *picks) {
    const model_config *c = r->config;
    for (int layer = 0, trace_layer = 0; layer < c->layers; layer++, picks += layer_stride) {
        if (!c->layer[layer].moe) continue;
        if (r->trace && draft < TRACE_ROWS) {
            const uint8_t *traced = trace_picks(r, r->next_step, draft, trace_layer++);
            for (int i = 0; i < c->experts_used; i++) picks[i] = traced[i];
        } else {
            pick_uniformly(r, picks);
        }
    }
}

void routes_next_with_drafts(routes *r, int tokens, int drafts, int32_t *picks) {
    const size_t used = (size_t)r->config->experts_used;
    for (int token = 0; token < tokens; token++) {
        for (int draft = 0; draft <= drafts; draft++, picks += used)
            pick_for_row(r, draft, used * tokens * (1 + drafts), picks);
        if (++r->next_step == r->trace_steps) r->next_step = r->restart_step;
    }
}

void routes_next(routes *r, int rows, int32_t *picks) {
    routes_next_with_drafts(r, rows, 0, picks);
}

const int32_t *routes_for_drafts(routes *r, int rows, int32_t *picks) {
    for (size_t row = 0; row < (size_t)rows; row++) pick_uniformly(r, picks + row * r->config->experts_used);
    return picks;
}

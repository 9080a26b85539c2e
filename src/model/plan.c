#include "model/plan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "model/memory.h"
#include "model/weights.h"

enum {
    DEFAULT_CONTEXT = 32768,
    GPU_STEP_ROWS = 4096, /* enough that each expert's weights serve about a hundred rows */
    CPU_STEP_ROWS = 256,
    MAX_STEP_ROWS = 32768,
    MAX_SEQUENCES = 1024
};

/* For the driver's recorded steps on a GPU, and for the rest of the process on the CPU. */
#define RESERVE_BYTES (256 * MIB)

uint64_t plan_device_bytes(const model_plan *plan) {
    return plan->dense_bytes + plan->expert_bytes + plan->cache_bytes + plan->state_bytes +
           plan->activation_bytes;
}

static sluice_status fill_defaults(model_limits *limits, const model_config *config, bool gpu,
                                   sluice_error *err) {
    if (limits->context == 0) limits->context = MIN_OF(config->max_context, DEFAULT_CONTEXT);
    if (limits->context < 0 || limits->context > config->max_context)
        return FAIL(err, SLUICE_E_CONTEXT,
                    "a context of %d tokens was asked for, and this model's is at most %d; lower --ctx",
                    limits->context, config->max_context);
    if (limits->sequences == 0) limits->sequences = 1;
    if (limits->sequences < 0 || limits->sequences > MAX_SEQUENCES)
        return FAIL(err, SLUICE_E_ARGUMENT, "%d sequences at once were asked for; use 1 to %d",
                    limits->sequences, MAX_SEQUENCES);
    const int64_t all_tokens = (int64_t)limits->sequences * ROUND_UP(limits->context, PAGE_TOKENS);
    if (all_tokens > INT32_MAX)
        return FAIL(err, SLUICE_E_ARGUMENT,
                    "%d sequences of %d tokens are more than the cache can number; ask for fewer",
                    limits->sequences, limits->context);
    if (limits->pages == 0) limits->pages = (int)(all_tokens / PAGE_TOKENS);
    if (limits->step_rows == 0) limits->step_rows = gpu ? GPU_STEP_ROWS : CPU_STEP_ROWS;
    limits->step_rows = (int)MIN_OF(MIN_OF(limits->step_rows, MAX_STEP_ROWS), all_tokens);
    if (limits->exact && gpu) return FAIL(err, SLUICE_E_ARGUMENT, "exact arithmetic runs on the CPU only");
    return SLUICE_OK;
}

static void count_bytes(model_plan *plan, const model_source *source) {
    arena dense = {0}, experts = {0}, pages = {0}, states = {0}, arrays = {0};
    model_memory memory;
    activations a;
    weights_lay_out(NULL, source, &dense, &experts);
    memory_lay_out(&memory, &source->config, &plan->limits, &pages, &states);
    activations_lay_out(&a, &source->config, &plan->limits, &arrays);
    plan->dense_bytes = dense.used_bytes;
    plan->expert_bytes = experts.used_bytes;
    plan->cache_bytes = pages.used_bytes;
    plan->state_bytes = states.used_bytes;
    plan->activation_bytes = arrays.used_bytes + step_block_bytes(&source->config, &plan->limits);
}

static uint64_t available_ram_bytes(void) {
    static const char key[] = "MemAvailable:";
    uint64_t bytes = UINT64_MAX;
    char line[128];
    FILE *file = fopen("/proc/meminfo", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, key, sizeof key - 1) == 0) bytes = strtoull(line + sizeof key - 1, NULL, 10) * KIB;
    if (file) fclose(file);
    return bytes;
}

sluice_status plan_make(model_plan *plan, const model_source *source, const model_limits *limits, backend *be,
                        sluice_error *err) {
    *plan = (model_plan){.limits = *limits};
    TRY(fill_defaults(&plan->limits, &source->config, be->info.is_gpu, err));
    count_bytes(plan, source);

    uint64_t free_bytes, total_bytes;
    be->call->memory(be, &free_bytes, &total_bytes);
    if (be->info.shares_host_memory) free_bytes = available_ram_bytes();
    const uint64_t needed = plan_device_bytes(plan) + RESERVE_BYTES,
                   weights = plan->dense_bytes + plan->expert_bytes;
    if (needed <= free_bytes) return SLUICE_OK;
    return FAIL(err, SLUICE_E_MEMORY,
                "the model needs %.2f GiB (%.2f GiB of weights, and a context of %d tokens), but %s has %.2f "
                "GiB available; %s",
                in_gib(needed), in_gib(weights), plan->limits.context, be->info.name, in_gib(free_bytes),
                weights + RESERVE_BYTES < free_bytes
                    ? "lower --ctx"
                    : "use a smaller quantisation or a machine with more memory");
}

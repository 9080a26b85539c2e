/* plan.c - where every byte would go, and the speed to expect. */
#include <stdio.h>

#include "cli/console.h"
#include "cli/json_out.h"
#include "cli/session.h"

typedef struct {
    const char *label, *key;
    uint64_t device_bytes, host_bytes;
} plan_row;

enum { ROWS = 9 };

typedef struct {
    plan_row row[ROWS], total;
} plan_table;

static plan_table tabulate(const sluice_memory_plan *p) {
    plan_table t = {{{"dense weights", "dense", p->dense_bytes, 0},
                     {"routed experts", "experts", p->expert_bytes, p->ram_expert_bytes},
                     {"attention cache", "attention_cache", p->cache_bytes, 0},
                     {"sequence state", "state", p->state_bytes, 0},
                     {"activations", "activations", p->activation_bytes, 0},
                     {"prefix cache", "prefix_cache", 0, p->prefix_cache_bytes},
                     {"transfer buffers", "buffers", 0, p->buffer_bytes},
                     {"GPU driver (allowance)", "driver", p->driver_bytes, 0},
                     {"program (allowance)", "program", 0, p->program_bytes}},
                    {"total", "total", 0, 0}};
    for (const plan_row *r = t.row; r < t.row + ROWS; r++) {
        t.total.device_bytes += r->device_bytes;
        t.total.host_bytes += r->host_bytes;
    }
    return t;
}

/* ---- As text */

static void print_size(uint64_t bytes) {
    if (bytes == 0)
        printf(" %12s", "-");
    else if (gib(bytes) < 1)
        printf(" %8.1f MiB", 1024 * gib(bytes));
    else
        printf(" %8.2f GiB", gib(bytes));
}

static void print_row(const sluice_memory_plan *p, plan_row row) {
    if (row.device_bytes + row.host_bytes == 0) return;
    printf("%-24s", row.label);
    print_size(row.device_bytes + (p->unified ? row.host_bytes : 0));
    if (!p->unified) print_size(row.host_bytes);
    putchar('\n');
}

static void print_speed(const sluice_memory_plan *p) {
    const char *device = p->unified ? "memory" : "VRAM";
    printf("\nexperts  ");
    if (!p->streamed) {
        printf("all %d resident in %s\n", p->experts, device);
        printf("decode   at most %.1f tok/s\n", p->decode_tok_s);
        printf("assumes  %s at %.0f GB/s, and no time spent computing", device,
               p->memory_bytes_per_second / 1e9);
    } else {
        printf("streamed: of %d, %d fit in %s, ", p->experts, p->device_experts, device);
        if (!p->unified) printf("%d in RAM, ", p->ram_experts);
        printf("and %d stay on disk\n", p->disk_experts);
        printf("decode   at most %.1f tok/s, with %.0f%% of picks in %s and %.0f%% on disk; %.1f if picks "
               "were random\n",
               p->decode_tok_s, 100 * p->device_hit_rate, device, 100 * p->disk_read_rate,
               p->uniform_decode_tok_s);
        if (p->prefill_tok_s > 0)
            printf("prefill  at most %.0f tok/s, in passes of %d tokens\n", p->prefill_tok_s, p->step_tokens);
        printf("assumes  %s at %.0f GB/s, ", device, p->memory_bytes_per_second / 1e9);
        if (!p->unified) printf("the link at %.0f, ", p->link_bytes_per_second / 1e9);
        printf("the disk at %.0f, routing like GLM-5.2's, and no time spent computing",
               p->disk_bytes_per_second / 1e9);
        if (p->cpu_bytes_per_second > 0)
            printf(",\n         except that in decode the CPU computes experts in RAM at %.0f GB/s",
                   p->cpu_bytes_per_second / 1e9);
    }
    printf("\n         ('sluice bench' measures)\n");
}

static void print_plan(const sluice_model_info *model, const sluice_memory_plan *p, bool fits) {
    printf("model    %s, %d layers, %.2f GiB\n", *model->name ? model->name : model->architecture,
           model->layers, gib(model->tensor_bytes));
    printf("device   %s%s\n", p->device_name, p->imagined ? ", as the options describe it" : "");
    printf("context  %d tokens", p->context);
    if (p->parallel > 1) printf(", for each of %d requests", p->parallel);
    if (p->cache_tokens < (int64_t)p->context * p->parallel)
        printf(", which share room for %d", p->cache_tokens);
    if (model->draft_layers > 0)
        printf("\ndrafts   %s", p->drafts ? "the draft block is counted; the speeds assume no gain from it"
                                          : "the draft block is left out");
    printf("\n\n%-24s %12s", "", p->unified ? "memory" : "VRAM");
    if (!p->unified) printf(" %12s", "RAM");
    putchar('\n');

    const plan_table t = tabulate(p);
    for (int i = 0; i < ROWS; i++) print_row(p, t.row[i]);
    print_row(p, t.total);
    print_row(p, (plan_row){"available", NULL, p->device_budget_bytes, p->host_budget_bytes});
    if (fits) print_speed(p);
}

/* ---- As JSON */

static void put_row(json_object *device, json_object *host, const plan_row *row) {
    put_count(device, row->key, row->device_bytes);
    put_count(host, row->key, row->host_bytes);
}

static void put_speed(json_object *expected, const sluice_memory_plan *p) {
    put_number(expected, "decode_tok_s", p->decode_tok_s);
    put_number(expected, "uniform_decode_tok_s", p->uniform_decode_tok_s);
    if (p->prefill_tok_s > 0) put_number(expected, "prefill_tok_s", p->prefill_tok_s);
    put_number(expected, "device_hit_rate", p->device_hit_rate);
    put_number(expected, "disk_read_rate", p->disk_read_rate);
    put_number(expected, "memory_gb_s", p->memory_bytes_per_second / 1e9);
    if (!p->unified) put_number(expected, "link_gb_s", p->link_bytes_per_second / 1e9);
    if (p->cpu_bytes_per_second > 0) put_number(expected, "cpu_gb_s", p->cpu_bytes_per_second / 1e9);
    put_number(expected, "disk_gb_s", p->disk_bytes_per_second / 1e9);
}

/* `refusal` is NULL if it fits. */
static void put_plan(const sluice_model_info *model, const sluice_memory_plan *p, const char *refusal) {
    json_object *root = json_root();
    put_text(root, "model", model->name);
    put_bool(root, "fits", !refusal);
    if (refusal) put_text(root, "error", refusal);
    put_text(root, "device", DEVICE_NAMES[p->device]);
    put_text(root, "device_name", p->device_name);
    put_bool(root, "imagined", p->imagined);
    put_bool(root, "unified", p->unified);
    put_bool(root, "streamed", p->streamed);
    put_count(root, "context", p->context);
    put_count(root, "parallel", p->parallel);
    put_count(root, "cache_tokens", p->cache_tokens);
    put_bool(root, "drafts", p->drafts);
    put_count(root, "step_tokens", p->step_tokens);

    const plan_table t = tabulate(p);
    json_object *device = put_object(root, "device_bytes"), *host = put_object(root, "host_bytes");
    for (int i = 0; i < ROWS; i++) put_row(device, host, &t.row[i]);
    put_row(device, host, &t.total);
    put_count(root, "total_bytes", t.total.device_bytes + t.total.host_bytes);
    put_count(root, "available_bytes", p->device_budget_bytes + p->host_budget_bytes);
    if (!p->unified)
        put_row(device, host, &(plan_row){NULL, "available", p->device_budget_bytes, p->host_budget_bytes});

    json_object *experts = put_object(root, "experts");
    put_count(experts, "all", p->experts);
    put_count(experts, "device", p->device_experts);
    put_count(experts, "ram", p->ram_experts);
    put_count(experts, "disk", p->disk_experts);
    if (!refusal) put_speed(put_object(root, "expected"), p);
    json_print(root);
}

/* ---- The command */

static bool show_plan(session *s, bool json, sluice_error *err) {
    sluice_memory_plan plan = {.size = sizeof plan};
    if (s->options.unified_bytes || s->options.vram_bytes) s->options.on_log = NULL; /* it may be another's */
    const bool fits = sluice_plan(s->model, &s->options, &plan, err) == SLUICE_OK;
    if (plan.context == 0) return false;
    if (json)
        put_plan(s->info, &plan, fits ? NULL : err->message);
    else
        print_plan(s->info, &plan, fits);
    flush_output();
    return fits;
}

static int plan_main(char **arguments) {
    session s = {.headers_only = true};
    bool json = false;
    const option options[] = {MODEL_OPTION(&s),
                              PLAN_OPTIONS(&s, "32768, or the model's if that is less"),
                              INT_OPTION(0, "parallel", &s.options.parallel, 1, SLUICE_MAX_PARALLEL,
                                         "requests at once; by default 1"),
                              FLAG_OPTION("prefix-cache", &s.options.prefix_cache,
                                          "count the prefix cache, which chat and serve keep"),
                              FLAG_OPTION("json", &json, "print one JSON object"),
                              {0}};
    int status;
    if (!parse_options(&plan_command, options, arguments, &status)) return status;
    sluice_error err;
    const bool ok = session_open(&s, &err) && show_plan(&s, json, &err);
    session_close(&s);
    return conclude(ok, &err);
}

const command plan_command = {
    .name = "plan",
    .summary = "Show where a model's bytes would go, and the speed to expect",
    .synopsis = "-m FILE [--unified SIZE] [--json] [OPTIONS]",
    .details =
        "It reads headers only. --unified plans for another machine, as does --vram where there is no GPU.",
    .main = plan_main};

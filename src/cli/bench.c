/* bench.c - prefill and decode speed, each beside this machine's floor. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "cli/console.h"
#include "cli/json_out.h"
#include "cli/session.h"

typedef struct {
    session session;
    int_list prompts, depths;
    const char *routes;
    bool json;
    sluice_bench_options options;

    double memory_rate, link_rate, disk_rate; /* bytes a second; the disk's is its best so far */
    double plain_speed;                       /* of the latest decode with no drafts */
    json_object *root;
    json_object *rows; /* one for each combination of depth and prompt length */
} bench;

static double speed(const sluice_measurement *m) {
    return m->tokens / m->seconds;
}

static double per_token(const bench *b, const sluice_measurement *m, uint64_t count) {
    return (double)count / m->tokens / b->options.repeats;
}

/* While it was reading; 0 if it never was. */
static double disk_rate_in(const sluice_traffic *t) {
    return t && t->disk_seconds > 0 ? (double)t->disk_bytes / t->disk_seconds : 0;
}

/* The trial at the start is short, and a disk that was busy then would leave a floor that runs can beat. */
static void learn_from(bench *b, const sluice_measurement *m) {
    b->disk_rate = fmax(b->disk_rate, disk_rate_in(m->traffic));
    if (m->decode && !m->drafted) b->plain_speed = speed(m);
}

static double cpu_rate(const bench *b) {
    return sluice_engine_describe(b->session.engine)->cpu_bytes_per_second;
}

/* The speed if moving the bytes were all that took time. The link and the disk work at once. A prompt's
 * transfers also overlap its computing, while a decoded token's must wait for each router. */
static double floor_speed(const bench *b, const sluice_measurement *m) {
    const double memory = m->bytes_per_token / b->memory_rate;
    const sluice_traffic *t = m->traffic;
    if (!t) return 1 / memory;
    /* The CPU and the link share the experts that lie in RAM. */
    const double shared = per_token(b, m, t->ram_bytes + t->disk_bytes + t->cpu_bytes);
    const double link = shared / (b->link_rate + (t->cpu_bytes ? cpu_rate(b) : 0));
    const double transfers = t->disk_bytes ? fmax(link, per_token(b, m, t->disk_bytes) / b->disk_rate) : link;
    return 1 / (m->decode ? memory + transfers : fmax(memory, transfers));
}

static uint64_t peak_host_bytes(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (uint64_t)usage.ru_maxrss * 1024 : 0;
}

/* ---- As text */

static void print_opening(const bench *b, const sluice_engine_info *engine) {
    const sluice_model_info *model = b->session.info;
    printf("model    %s, %d layers, %.2f GiB\n", *model->name ? model->name : model->architecture,
           model->layers, gib(model->tensor_bytes));
    printf("device   %s; memory copies at %.1f GB/s, read plus written\n", engine->device_name,
           b->memory_rate / 1e9);
    if (engine->streamed)
        printf("experts  streamed; the link copies at %.1f GB/s, and the disk reads at %.2f GB/s (%s)\n",
               b->link_rate / 1e9, b->disk_rate / 1e9, engine->disk_method);
    printf("load     %.2f s, for a context of %d\n", engine->load_seconds, engine->context);
    if (b->options.users > 1) printf("users    %d, whose decoded tokens all count\n", b->options.users);
    printf("routes   %s\n\n", b->routes);
    printf("%-8s %8s %7s %10s %21s %10s %12s %9s\n", "", "depth", "tokens", "tok/s", "slowest, fastest",
           "MB/token", "floor tok/s", "of floor");
}

static void print_stages(const bench *b, const sluice_measurement *m) {
    double step_seconds = 0;
    for (int i = 0; i < m->stage_count; i++) step_seconds += m->stages[i]->seconds;
    printf("\n    %-20s %10s %7s %10s %10s %9s\n", "stage", "ms/step", "share", "GB/s", "of memory",
           "TFLOP/s");
    for (int i = 0; i < m->stage_count; i++) {
        const sluice_stage *s = m->stages[i];
        const double per_second = s->seconds > 0 ? 1 / s->seconds : 0;
        printf("    %-20s %10.3f %6.1f%% %10.1f %9.1f%% %9.2f\n", s->name, 1e3 * s->seconds,
               100 * s->seconds / step_seconds, s->bytes * per_second / 1e9,
               100 * s->bytes * per_second / b->memory_rate, s->flops * per_second / 1e12);
    }
    printf("    %-20s %10.3f\n\n", "all", 1e3 * step_seconds);
}

static void print_traffic(const bench *b, const sluice_measurement *m) {
    const sluice_traffic *t = m->traffic;
    printf("    MB/token %.2f from RAM, %.2f from disk (the kernel counts %.2f), %.2f down to RAM%s\n",
           per_token(b, m, t->ram_bytes) / 1e6, per_token(b, m, t->disk_bytes) / 1e6,
           per_token(b, m, m->storage_read_bytes) / 1e6, per_token(b, m, t->demoted_bytes) / 1e6,
           describe_hits(&b->session, t).text);
    if (t->disk_seconds > 0)
        printf("    the disk was reading for %.2f ms/token, at %.2f GB/s\n",
               1e3 * per_token(b, m, t->disk_bytes) / disk_rate_in(t), disk_rate_in(t) / 1e9);
    if (t->cpu_bytes)
        printf("    the CPU computed another %.2f MB/token where it lay, at %.1f GB/s\n",
               per_token(b, m, t->cpu_bytes) / 1e6, cpu_rate(b) / 1e9);
}

static void print_measurement(void *user, const sluice_measurement *m) {
    bench *b = user;
    learn_from(b, m);
    char range[64];
    snprintf(range, sizeof range, "%.1f, %.1f", m->tokens / m->slowest_seconds,
             m->tokens / m->fastest_seconds);
    progress_clear();
    printf("%-8s %8d %7d %10.1f %21s %10.2f %12.1f %8.1f%%\n",
           m->drafted  ? "drafted"
           : m->decode ? "decode"
                       : "prefill",
           m->depth, m->tokens, speed(m), range, m->bytes_per_token / 1e6, floor_speed(b, m),
           100 * speed(m) / floor_speed(b, m));
    if (m->drafted)
        printf("    with every draft rejected, a cycle costs %.2f plain steps: drafts pay above that many "
               "tokens a cycle\n",
               b->plain_speed / speed(m));
    if (m->traffic) print_traffic(b, m);
    if (m->stage_count > 0) print_stages(b, m);
    flush_output();
}

static void print_closing(const sluice_engine_info *engine) {
    printf("\nmemory   %.2f GiB planned", gib(engine->planned_bytes));
    if (engine->streamed) printf(" on the device and %.2f GiB on the host", gib(engine->planned_host_bytes));
    if (engine->device == SLUICE_DEVICE_CUDA)
        printf("; %.2f GiB in use on the GPU", gib(engine->gpu_used_bytes));
    printf("; %.2f GiB resident on the host at the peak\n", gib(peak_host_bytes()));
}

/* ---- As JSON */

typedef struct {
    char text[48];
} json_key;

/* The "decode" figures are those of the options as given: with drafts, if there are any. */
static json_key key_of(const bench *b, const sluice_measurement *m, const char *name) {
    json_key key;
    const char *kind = !m->decode ? "prefill" : m->drafted == b->options.drafts ? "decode" : "plain";
    snprintf(key.text, sizeof key.text, "%s_%s", kind, name);
    return key;
}

/* Totals over the repeats. */
static void put_traffic(json_object *object, const sluice_measurement *m) {
    const sluice_traffic *t = m->traffic;
    put_count(object, "device_hits", t->device_hits);
    put_count(object, "ram_hits", t->ram_hits);
    put_count(object, "disk_reads", t->disk_reads);
    put_count(object, "ram_bytes", t->ram_bytes);
    put_count(object, "disk_bytes", t->disk_bytes);
    put_number(object, "disk_seconds", t->disk_seconds);
    put_count(object, "demoted_bytes", t->demoted_bytes);
    put_count(object, "cpu_runs", t->cpu_runs);
    put_count(object, "cpu_bytes", t->cpu_bytes);
    put_count(object, "storage_read_bytes", m->storage_read_bytes);
}

static void put_figures(const bench *b, json_object *row, const sluice_measurement *m) {
    put_count(row, "depth", m->depth);
    put_count(row, key_of(b, m, "tokens").text, m->tokens);
    put_number(row, key_of(b, m, "tok_s").text, speed(m));
    put_number(row, key_of(b, m, "slowest_tok_s").text, m->tokens / m->slowest_seconds);
    put_number(row, key_of(b, m, "fastest_tok_s").text, m->tokens / m->fastest_seconds);
    put_number(row, key_of(b, m, "floor_tok_s").text, floor_speed(b, m));
    put_count(row, key_of(b, m, "bytes_per_token").text, (uint64_t)m->bytes_per_token);
    if (m->drafted) put_number(row, "cycle_steps", b->plain_speed / speed(m));
    if (m->traffic) put_traffic(put_object(row, key_of(b, m, "experts").text), m);
    if (m->stage_count == 0) return;
    json_object *stages = put_array(row, key_of(b, m, "stages").text);
    for (int i = 0; i < m->stage_count; i++) {
        json_object *stage = put_object(stages, NULL);
        put_text(stage, "name", m->stages[i]->name);
        put_number(stage, "seconds", m->stages[i]->seconds);
        put_count(stage, "bytes", (uint64_t)m->stages[i]->bytes);
        put_count(stage, "flops", (uint64_t)m->stages[i]->flops);
    }
}

/* A decode figure belongs to every row of its depth. The first row's figures also stand at the top level. */
static void put_measurement(void *user, const sluice_measurement *m) {
    bench *b = user;
    learn_from(b, m);
    const size_t lengths = b->prompts.count;
    for (size_t i = 0; i < b->depths.count * lengths; i++) {
        if (b->depths.item[i / lengths] != m->depth) continue;
        if (!m->decode && b->prompts.item[i % lengths] != m->tokens) continue;
        if (i == 0) put_figures(b, b->root, m);
        if (b->rows) put_figures(b, json_object_array_get_idx(b->rows, i), m);
    }
}

static void put_opening(bench *b, const sluice_engine_info *engine) {
    json_object *root = b->root = json_root();
    put_text(root, "model", b->session.info->name);
    put_bool(root, "synthetic", b->session.info->synthetic);
    put_count(root, "layers", b->session.info->layers);
    put_text(root, "device", DEVICE_NAMES[engine->device]);
    put_text(root, "device_name", engine->device_name);
    put_number(root, "memory_gb_s", b->memory_rate / 1e9);
    put_bool(root, "streamed", engine->streamed);
    if (engine->streamed) {
        put_number(root, "link_gb_s", b->link_rate / 1e9);
        put_number(root, "disk_gb_s", b->disk_rate / 1e9);
        put_text(root, "disk_method", engine->disk_method);
    }
    put_number(root, "load_seconds", engine->load_seconds);
    put_count(root, "context", engine->context);
    put_text(root, "routes", b->options.routes == SLUICE_ROUTES_FILE ? "file" : b->routes);
    put_count(root, "repeats", b->options.repeats);
    put_count(root, "users", b->options.users);
    const size_t combinations = b->depths.count * b->prompts.count;
    if (combinations > 1) b->rows = put_array(root, "results");
    for (size_t i = 0; b->rows && i < combinations; i++) put_object(b->rows, NULL);
}

static void put_closing(bench *b, const sluice_engine_info *engine) {
    put_count(b->root, "planned_bytes", engine->planned_bytes);
    if (engine->streamed) put_count(b->root, "planned_host_bytes", engine->planned_host_bytes);
    if (engine->streamed) put_number(b->root, "cpu_gb_s", engine->cpu_bytes_per_second / 1e9);
    put_count(b->root, "gpu_used_bytes", engine->gpu_used_bytes);
    put_count(b->root, "peak_host_bytes", peak_host_bytes());
    json_print(b->root);
    b->root = NULL;
}

/* ---- The command */

static bool prepare(bench *b, sluice_error *err) {
    sluice_bench_options *o = &b->options;
    o->depths = b->depths.item;
    o->depth_count = b->depths.count;
    o->prompt_tokens = b->prompts.item;
    o->prompt_count = b->prompts.count;
    o->routes = strcmp(b->routes, "uniform") == 0 ? SLUICE_ROUTES_UNIFORM
                : strcmp(b->routes, "model") == 0 ? SLUICE_ROUTES_MODEL
                                                  : SLUICE_ROUTES_FILE;
    o->routes_path = b->routes;
    o->on_measurement = b->json ? put_measurement : print_measurement;
    o->on_progress = progress_update;
    o->user = b;
    o->drafts = b->session.options.draft != SLUICE_DRAFT_OFF;
    b->session.options.parallel = o->users;

    int needed, *context = &b->session.options.context;
    if (sluice_bench_check(b->session.model, o, &needed, err) != SLUICE_OK) return false;
    if (*context == 0) *context = needed;
    if (*context < needed)
        return fail(err, "this needs a context of %d tokens, and --ctx is %d", needed, *context);
    if (b->session.info->synthetic && o->routes == SLUICE_ROUTES_MODEL)
        say("random weights route unlike real ones, so these figures may be too good");
    b->session.options.measure_memory = true;
    return true;
}

static bool measure(bench *b, sluice_error *err) {
    const sluice_engine_info *engine = sluice_engine_describe(b->session.engine);
    b->memory_rate = engine->memory_bytes_per_second;
    b->link_rate = engine->link_bytes_per_second;
    b->disk_rate = engine->disk_bytes_per_second;
    b->options.drafts &= engine->drafts;
    if (b->json)
        put_opening(b, engine);
    else
        print_opening(b, engine);
    flush_output();

    progress_begin("measuring", PROGRESS_TOKENS);
    if (sluice_bench(b->session.engine, &b->options, err) != SLUICE_OK) return false;
    progress_clear();

    engine = sluice_engine_describe(b->session.engine);
    if (b->json)
        put_closing(b, engine);
    else
        print_closing(engine);
    flush_output();
    return true;
}

static int bench_main(char **arguments) {
    bench b = {.session.options.draft = SLUICE_DRAFT_OFF,
               .prompts = {{512}, 1},
               .depths = {{0}, 1},
               .routes = "uniform",
               .options = {.size = sizeof b.options, .decode_tokens = 128, .repeats = 3, .users = 1}};
    const option options[] = {
        MODEL_OPTION(&b.session),
        INT_LIST_OPTION('p', "prefill", &b.prompts, 0, MAX_TOKENS,
                        "prompt lengths; by default 512; 0 for none"),
        INT_OPTION('n', "decode", &b.options.decode_tokens, 0, MAX_TOKENS,
                   "tokens to decode; by default 128; 0 for none"),
        INT_LIST_OPTION('d', "depth", &b.depths, 0, MAX_TOKENS,
                        "tokens already in the context; by default 0"),
        INT_OPTION(0, "parallel", &b.options.users, 1, SLUICE_DECODE_ROWS,
                   "users that decode together; by default 1"),
        TEXT_OPTION(0, "routes", "R", &b.routes,
                    "which experts run: uniform, the default, model, or a trace file"),
        INT_OPTION(0, "warm", &b.options.warm_steps, 1, MAX_TOKENS,
                   "steps of the trace that only warm the expert cache; by default two thirds"),
        INT_OPTION('r', "repeats", &b.options.repeats, 1, 1000, "report the median of N runs; by default 3"),
        FLAG_OPTION("profile", &b.options.profile, "also time each stage of a step"),
        FLAG_OPTION("json", &b.json, "print one JSON object"),
        MEASURING_OPTIONS(&b.session, "as many as the runs need"),
        {0}};
    int status;
    if (!parse_options(&bench_command, options, arguments, &status)) return status;

    sluice_error err;
    const bool ok = session_open(&b.session, &err) && prepare(&b, &err) && session_load(&b.session, &err) &&
                    measure(&b, &err);
    json_object_put(b.root);
    session_close(&b.session);
    return conclude(ok, &err);
}

const command bench_command = {
    .name = "bench",
    .summary = "Measure prefill and decode speed",
    .synopsis = "-m FILE [-p N] [-n N] [-d DEPTH] [OPTIONS]",
    .details = "Each figure stands beside its floor: the speed at which memory can deliver a token's bytes.",
    .main = bench_main};

#include "server/metrics.h"

#include <stdio.h>

static const double BUCKET_SECONDS[METRICS_BUCKETS] = {0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 180, 600};

void metrics_count(metrics *m, const sluice_result *result, double queued_seconds) {
    const sluice_status status = result->error.status;
    m->requests[status == SLUICE_OK            ? OUTCOME_COMPLETED
                : status == SLUICE_E_CANCELLED ? OUTCOME_CANCELLED
                                               : OUTCOME_FAILED]++;
    if (result->reply_tokens == 0) return; /* its prompt was not read to the end */
    m->prompt_tokens += result->prompt_tokens;
    m->cached_tokens += result->cached_tokens;
    m->reply_tokens += result->reply_tokens;
    m->reasoning_tokens += result->reasoning_tokens;
    m->drafted_tokens += result->drafted_tokens;
    m->accepted_tokens += result->accepted_tokens;
    m->prompt_seconds += result->prompt_seconds;
    m->reply_seconds += result->reply_seconds;

    const double wait = queued_seconds + result->prompt_seconds;
    for (int i = 0; i < METRICS_BUCKETS; i++) m->waits_within[i] += wait <= BUCKET_SECONDS[i];
    m->waits++;
    m->waited_seconds += wait;
}

static void put_header(buffer *out, const char *type, const char *name, const char *help) {
    char lines[320];
    snprintf(lines, sizeof lines, "# HELP sluice_%s %s\n# TYPE sluice_%s %s\n", name, help, name, type);
    buffer_append_string(out, lines);
}

static void put_sample(buffer *out, const char *name, const char *suffix, double value) {
    char line[160];
    snprintf(line, sizeof line, "sluice_%s%s %.15g\n", name, suffix, value);
    buffer_append_string(out, line);
}

static void put_gauge(buffer *out, const char *name, double value, const char *help) {
    put_header(out, "gauge", name, help);
    put_sample(out, name, "", value);
}

static void put_counter(buffer *out, const char *name, double value, const char *help) {
    put_header(out, "counter", name, help);
    put_sample(out, name, "", value);
}

static void put_requests(buffer *out, const metrics *m) {
    static const char *const labels[] = {[OUTCOME_COMPLETED] = "{outcome=\"completed\"}",
                                         [OUTCOME_CANCELLED] = "{outcome=\"cancelled\"}",
                                         [OUTCOME_FAILED] = "{outcome=\"failed\"}",
                                         [OUTCOME_REFUSED] = "{outcome=\"refused\"}"};
    put_header(out, "counter", "requests_total", "Requests for a reply, by how they ended.");
    for (int i = 0; i < OUTCOME_COUNT; i++)
        put_sample(out, "requests_total", labels[i], (double)m->requests[i]);
    put_gauge(out, "requests_running", m->running, "Requests that the engine is working on.");
    put_gauge(out, "requests_waiting", m->waiting, "Requests in the queue.");
}

static void put_waits(buffer *out, const metrics *m) {
    static const char name[] = "first_token_seconds";
    put_header(out, "histogram", name, "From a request's arrival to its first token.");
    for (int i = 0; i < METRICS_BUCKETS; i++) {
        char bucket[48];
        snprintf(bucket, sizeof bucket, "_bucket{le=\"%g\"}", BUCKET_SECONDS[i]);
        put_sample(out, name, bucket, (double)m->waits_within[i]);
    }
    put_sample(out, name, "_bucket{le=\"+Inf\"}", (double)m->waits);
    put_sample(out, name, "_sum", m->waited_seconds);
    put_sample(out, name, "_count", (double)m->waits);
}

static void put_engine(buffer *out, const sluice_engine_info *e) {
    put_gauge(out, "context_tokens", e->context, "The context of each request.");
    put_gauge(out, "parallel_requests", e->parallel, "How many requests can run at once.");
    put_gauge(out, "planned_bytes", (double)e->planned_bytes, "Memory for weights, caches and activations.");
    put_gauge(out, "cache_pages", e->pages, "Room for pages of 64 tokens.");
    put_gauge(out, "cache_pages_used", e->pages_used, "Pages that requests or the prefix cache hold.");
    put_gauge(out, "cache_snapshots", e->snapshots, "The prefix cache's room for recurrent states.");
    put_gauge(out, "cache_snapshots_used", e->snapshots_used, "Recurrent states in the prefix cache.");
}

static void put_experts(buffer *out, const sluice_traffic *t) {
    static const char picks[] = "expert_picks_total", bytes[] = "expert_bytes_total";
    put_header(out, "counter", picks, "Streamed experts that a step needed, by where they were found.");
    put_sample(out, picks, "{tier=\"device\"}", (double)t->device_hits);
    put_sample(out, picks, "{tier=\"ram\"}", (double)t->ram_hits);
    put_sample(out, picks, "{tier=\"disk\"}", (double)t->disk_reads);
    put_header(out, "counter", bytes, "Their bytes that were moved to the device.");
    put_sample(out, bytes, "{tier=\"ram\"}", (double)t->ram_bytes);
    put_sample(out, bytes, "{tier=\"disk\"}", (double)t->disk_bytes);
    put_counter(out, "expert_cpu_picks_total", (double)t->cpu_runs, "Those in RAM that the CPU computed.");
}

void metrics_write(const metrics *m, const sluice_engine_info *engine, const sluice_traffic *experts,
                   buffer *out) {
    put_gauge(out, "ready", engine != NULL, "1 once the model has loaded.");
    put_requests(out, m);
    put_counter(out, "prompt_tokens_total", (double)m->prompt_tokens, "Tokens of prompts, cached or not.");
    put_counter(out, "cached_tokens_total", (double)m->cached_tokens,
                "Those that the prefix cache supplied.");
    put_counter(out, "reply_tokens_total", (double)m->reply_tokens, "Tokens drawn.");
    put_counter(out, "reasoning_tokens_total", (double)m->reasoning_tokens, "Those that were reasoning.");
    put_counter(out, "drafted_tokens_total", (double)m->drafted_tokens, "Drafts that were checked.");
    put_counter(out, "accepted_tokens_total", (double)m->accepted_tokens, "Those that held.");
    put_counter(out, "prompt_seconds_total", m->prompt_seconds, "Time from the queue to first tokens.");
    put_counter(out, "reply_seconds_total", m->reply_seconds, "Time from first tokens to last ones.");
    put_waits(out, m);
    if (engine) put_engine(out, engine);
    if (engine && engine->streamed) put_experts(out, experts);
}

/* info.c - what a model's headers say. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/console.h"
#include "cli/json_out.h"
#include "cli/session.h"

enum { MAX_TYPES = 64 };

typedef struct {
    const char *name;
    uint64_t tensors, parameters, bytes;
} type_total;

typedef struct {
    type_total type[MAX_TYPES]; /* the most bytes first */
    size_t count;
} type_totals;

static int by_bytes(const void *a, const void *b) {
    const type_total *x = a, *y = b;
    return x->bytes == y->bytes ? strcmp(x->name, y->name) : x->bytes < y->bytes ? 1 : -1;
}

static type_totals count_types(const sluice_model *model) {
    type_totals totals = {0};
    const sluice_tensor_info *t;
    for (size_t i = 0; (t = sluice_model_tensor(model, i)) != NULL && totals.count < MAX_TYPES; i++) {
        type_total *total = totals.type;
        while (total->name && strcmp(total->name, t->type) != 0) total++;
        if (!total->name) totals.count++;
        total->name = t->type;
        total->tensors++;
        total->parameters += t->shape[0] * t->shape[1] * t->shape[2] * t->shape[3];
        total->bytes += t->bytes;
    }
    qsort(totals.type, totals.count, sizeof *totals.type, by_bytes);
    return totals;
}

/* ---- As text */

typedef struct {
    char text[32];
} amount;

static amount bytes_text(uint64_t bytes) {
    amount a;
    const bool large = gib(bytes) >= 1;
    snprintf(a.text, sizeof a.text, "%.2f %s", large ? gib(bytes) : gib(bytes) * 1024, large ? "GiB" : "MiB");
    return a;
}

static amount count_text(uint64_t count) {
    amount a;
    const bool large = count >= 1000000000;
    snprintf(a.text, sizeof a.text, "%.2f %s", (double)count / (large ? 1e9 : 1e6),
             large ? "billion" : "million");
    return a;
}

static void print_summary(const sluice_model_info *m, const sluice_sampling *s) {
    printf("name          %s\n", *m->name ? m->name : "(none)");
    printf("architecture  %s\n", m->architecture);
    printf("parameters    %s in %zu tensors\n", count_text(m->parameters).text, m->tensors);
    printf("weights       %s, of which routed experts %s\n", bytes_text(m->tensor_bytes).text,
           bytes_text(m->expert_bytes).text);
    printf("on disk       %s in %d file%s\n", bytes_text(m->file_bytes).text, m->shards,
           m->shards == 1 ? "" : "s");
    printf("layers        %d (%d KDA, %d sparse MLA), and %d for drafts\n", m->layers, m->recurrent_layers,
           m->layers - m->recurrent_layers, m->draft_layers);
    printf("hidden size   %d\n", m->hidden);
    printf("attention     %d head%s over the best %d tokens\n", m->heads, m->heads == 1 ? "" : "s",
           m->selected_tokens);
    printf("experts       %d of %d, %d wide, in %d layers\n", m->experts_used, m->experts, m->expert_width,
           m->expert_layers);
    printf("vocabulary    %d\n", m->vocab);
    printf("context       up to %d tokens; %d by default\n", m->max_context, m->default_context);
    printf("sampling      temperature %g, top-k %d, top-p %g, min-p %g, repeat penalty %g\n", s->temperature,
           s->top_k, s->top_p, s->min_p, s->repeat_penalty);
}

static void print_types(const type_totals *totals) {
    printf("\n%-8s %8s %16s %12s\n", "type", "tensors", "parameters", "size");
    for (const type_total *t = totals->type; t < totals->type + totals->count; t++)
        printf("%-8s %8" PRIu64 " %16s %12s\n", t->name, t->tensors, count_text(t->parameters).text,
               bytes_text(t->bytes).text);
}

static void print_tensors(const sluice_model *model) {
    printf("\n%-44s %-8s %14s  %s\n", "tensor", "type", "bytes", "shape");
    const sluice_tensor_info *t;
    for (size_t i = 0; (t = sluice_model_tensor(model, i)) != NULL; i++) {
        printf("%-44s %-8s %14" PRIu64 "  %" PRIu64, t->name, t->type, t->bytes, t->shape[0]);
        for (int d = 1; d < t->dims; d++) printf(" x %" PRIu64, t->shape[d]);
        putchar('\n');
    }
}

/* ---- As JSON */

static void put_summary(json_object *root, const sluice_model_info *m, const sluice_sampling *s) {
    put_text(root, "name", m->name);
    put_text(root, "architecture", m->architecture);
    put_bool(root, "synthetic", m->synthetic);
    put_count(root, "parameters", m->parameters);
    put_count(root, "tensor_count", m->tensors);
    put_count(root, "tensor_bytes", m->tensor_bytes);
    put_count(root, "expert_bytes", m->expert_bytes);
    put_count(root, "file_bytes", m->file_bytes);
    put_count(root, "shards", m->shards);
    put_count(root, "layers", m->layers);
    put_count(root, "recurrent_layers", m->recurrent_layers);
    put_count(root, "expert_layers", m->expert_layers);
    put_count(root, "draft_layers", m->draft_layers);
    put_count(root, "hidden", m->hidden);
    put_count(root, "heads", m->heads);
    put_count(root, "selected_tokens", m->selected_tokens);
    put_count(root, "experts", m->experts);
    put_count(root, "experts_used", m->experts_used);
    put_count(root, "expert_width", m->expert_width);
    put_count(root, "vocab", m->vocab);
    put_count(root, "max_context", m->max_context);
    put_count(root, "default_context", m->default_context);

    json_object *sampling = put_object(root, "sampling");
    put_number(sampling, "temperature", s->temperature);
    put_count(sampling, "top_k", s->top_k);
    put_number(sampling, "top_p", s->top_p);
    put_number(sampling, "min_p", s->min_p);
    put_number(sampling, "repeat_penalty", s->repeat_penalty);
}

static void put_types(json_object *types, const type_totals *totals) {
    for (const type_total *t = totals->type; t < totals->type + totals->count; t++) {
        json_object *type = put_object(types, t->name);
        put_count(type, "tensors", t->tensors);
        put_count(type, "parameters", t->parameters);
        put_count(type, "bytes", t->bytes);
    }
}

static void put_tensors(json_object *tensors, const sluice_model *model) {
    const sluice_tensor_info *t;
    for (size_t i = 0; (t = sluice_model_tensor(model, i)) != NULL; i++) {
        json_object *tensor = put_object(tensors, NULL);
        put_text(tensor, "name", t->name);
        put_text(tensor, "type", t->type);
        put_count(tensor, "bytes", t->bytes);
        json_object *shape = put_array(tensor, "shape");
        for (int d = 0; d < t->dims; d++) put_count(shape, NULL, t->shape[d]);
    }
}

static void describe(const session *s, bool json, bool list_tensors) {
    sluice_sampling sampling = {.size = sizeof sampling};
    sluice_model_sampling(s->model, &sampling);
    const type_totals totals = count_types(s->model);
    if (json) {
        json_object *root = json_root();
        put_summary(root, s->info, &sampling);
        put_types(put_object(root, "types"), &totals);
        if (list_tensors) put_tensors(put_array(root, "tensors"), s->model);
        json_print(root);
    } else {
        print_summary(s->info, &sampling);
        print_types(&totals);
        if (list_tensors) print_tensors(s->model);
    }
    flush_output();
}

static int info_main(char **arguments) {
    session s = {.headers_only = true};
    bool json = false, list_tensors = false;
    const option options[] = {MODEL_OPTION(&s),
                              FLAG_OPTION("tensors", &list_tensors, "list every tensor"),
                              FLAG_OPTION("json", &json, "print one JSON object"),
                              {0}};
    int status;
    if (!parse_options(&info_command, options, arguments, &status)) return status;

    sluice_error err;
    const bool ok = session_open(&s, &err);
    if (ok) describe(&s, json, list_tensors);
    session_close(&s);
    return conclude(ok, &err);
}

const command info_command = {.name = "info",
                              .summary = "Show a model's architecture, shapes, types and sizes",
                              .synopsis = "-m FILE [--tensors] [--json]",
                              .details =
                                  "Only the headers are read, so REPO:QUANT need not have been downloaded.",
                              .main = info_main};

/* A case's name, arrays and verdict. */
#include "ops/trial.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/arith.h"
#include "base/random.h"

void *must_allocate(uint64_t bytes) {
    void *memory = aligned_alloc(ARENA_ALIGNMENT, ROUND_UP(bytes + 1, ARENA_ALIGNMENT));
    if (memory) return memory;
    fprintf(stderr, "cannot allocate %.2f GiB of RAM\n", in_gib(bytes));
    exit(EXIT_FAILURE);
}

static bool is_wanted(const trial *t) {
    const trial_suite *suite = t->suite;
    if (suite->timing ? t->size == SMALL : t->size == TIMED) return false;
    if (suite->small_only && t->size != SMALL) return false;
    for (int i = 0; i < suite->filter_count; i++)
        if (strstr(t->name, suite->filters[i])) return true;
    return suite->filter_count == 0;
}

bool trial_begin(trial *t, trial_suite *suite, trial_size size, const layout *shape, const char *format,
                 ...) {
    *t = (trial){.suite = suite, .size = size};
    char subject[80], depth[16] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(subject, sizeof subject, format, arguments);
    va_end(arguments);
    int rows = 0;
    for (int i = 0; i < MAX_RUNS; i++) rows += shape->run[i].count;
    if (shape->run[0].start > 0) snprintf(depth, sizeof depth, "@%d", shape->run[0].start);
    snprintf(t->name, sizeof t->name, "%s/%s%d%s", subject, shape->decode ? "decode" : "prefill", rows,
             depth);
    if (!is_wanted(t)) return false;

    if (!suite->timing) printf("%-66s ", t->name); /* now, so that a crash has a name */
    fflush(stdout);
    for (const char *c = t->name; *c; c++) t->random = random_at(t->random, (uint64_t)*c);
    lay_out_step(t, shape);
    return true;
}

void trial_fail(trial *t, const char *format, ...) {
    if (!trial_ok(t)) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(t->failure, sizeof t->failure, format, arguments);
    va_end(arguments);
}

bool trial_ok(const trial *t) {
    return t->failure[0] == '\0';
}

void trial_end(trial *t) {
    trial_suite *suite = t->suite;
    if (!suite->timing)
        printf("%8.2e %8.2e  %s%s\n", t->error, t->bound, trial_ok(t) ? "PASS" : "FAIL: ", t->failure);
    else if (!trial_ok(t))
        printf("%-66s FAIL: %s\n", t->name, t->failure);
    suite->failed += !trial_ok(t);
    suite->passed += trial_ok(t) && !suite->timing;
    for (trial_array *a = t->array; a < t->array + t->arrays; a++) {
        for (int copy = 0; copy < MAX_COPIES && a->device[copy]; copy++)
            device_release(suite->tested->device, a->device[copy]);
        free(a->host);
        free(a->before);
        free(a->result);
    }
}

static void *add_array(trial *t, trial_array a) {
    assert(t->arrays < MAX_ARRAYS);
    a.host = must_allocate(a.skipped_bytes + a.bytes);
    if (a.role != SCRATCH) memset(a.host + a.skipped_bytes, POISON_BYTE, a.bytes);
    t->array[t->arrays++] = a;
    return a.host;
}

void *new_array(trial *t, const char *name, array_role role, uint64_t bytes) {
    return add_array(t, (trial_array){.name = name, .role = role, .bytes = bytes});
}

void *new_rows(trial *t, const char *name, array_role role, uint64_t row_bytes) {
    return add_array(
        t,
        (trial_array){.name = name, .role = role, .row_bytes = row_bytes, .bytes = row_bytes * t->step.rows});
}

void *new_cache(trial *t, const char *name, array_role role, uint64_t page_bytes) {
    return add_array(t, (trial_array){.name = name,
                                      .role = role,
                                      .skipped_bytes = t->first_page * page_bytes,
                                      .bytes = t->pages * page_bytes});
}

trial_array *array_holding(trial *t, const void *host) {
    for (trial_array *a = t->array; a < t->array + t->arrays; a++)
        if ((uintptr_t)host - (uintptr_t)a->host < a->skipped_bytes + a->bytes) return a;
    return NULL;
}

const void *result_of(trial *t, const void *host) {
    const trial_array *a = array_holding(t, host);
    assert(a && a->result);
    return a->result + ((const uint8_t *)host - a->host - a->skipped_bytes);
}

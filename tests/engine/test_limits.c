/* A whole engine against the machine's limits: device memory, locked memory and the page cache. This program
 * has its own backend_open_cuda(), which opens a lazy device, and its own posix_fadvise(). */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "formats/gguf/gguf.h"
#include "support/harness.h"
#include "support/lazy_backend.h"

enum { CONTEXT = 96, VOCAB = 1024, SMALL_CACHE_BYTES = 1 << 20 };

static sluice_error err;
static test_path path;
static sluice_model *file;
static gguf *tensors;

/* ---- The device */

static backend *device;
static const device_calls *lazy_calls;
static device_calls refusing_calls;
static uint64_t most_pinned_bytes = UINT64_MAX, most_allocated_bytes = UINT64_MAX;
static bool is_integrated;
static uint64_t dropped_bytes, dropped_before_allocating;

static sluice_status pin_or_refuse(device_context *dev, void *host, uint64_t bytes, sluice_error *e) {
    if (lazy_state_of(device)->pinned_bytes + bytes > most_pinned_bytes)
        return FAIL(e, SLUICE_E_MEMORY, "locked memory is used up");
    return lazy_calls->pin(dev, host, bytes, e);
}

static sluice_status allocate_or_refuse(device_context *dev, uint64_t bytes, void **out, sluice_error *e) {
    dropped_before_allocating = dropped_bytes;
    if (bytes > most_allocated_bytes) return FAIL(e, SLUICE_E_MEMORY, "the driver has less than it said");
    return lazy_calls->allocate(dev, bytes, out, e);
}

sluice_status backend_open_cuda(backend **out, sluice_error *e) {
    (void)e;
    *out = device = lazy_backend_open(0);
    lazy_calls = device->device->call;
    refusing_calls = *lazy_calls;
    refusing_calls.pin = pin_or_refuse;
    refusing_calls.allocate = allocate_or_refuse;
    device->device->shares_host_memory = is_integrated;
    device->device->call = &refusing_calls;
    return SLUICE_OK;
}

/* ---- The page cache */

static pthread_mutex_t dropped_lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *dropped; /* for each byte of the file */
static uint64_t most_kept_bytes;

int posix_fadvise(int fd, off_t offset, off_t len, int advise) {
    (void)fd;
    if (advise != POSIX_FADV_DONTNEED) return 0;
    pthread_mutex_lock(&dropped_lock);
    for (uint64_t at = offset; at < MIN_OF((uint64_t)(offset + len), gguf_shard_bytes(tensors, 0)); at++) {
        dropped_bytes += !dropped[at];
        dropped[at] = 1;
    }
    pthread_mutex_unlock(&dropped_lock);
    return 0;
}

static bool note_progress(void *user, uint64_t done_bytes, uint64_t total_bytes) {
    (void)user, (void)total_bytes;
    most_kept_bytes = MAX_OF(most_kept_bytes, done_bytes - MIN_OF(done_bytes, dropped_bytes));
    return true;
}

/* ---- The engine */

static void write_model(void) {
    path = scratch_path("flash.gguf");
    ASSERT_OK(sluice_synth(
        path.text,
        &(sluice_synth_options){
            .size = sizeof(sluice_synth_options), .like = "tiny-flash", .layers = 4, .threads = 1},
        &err));
    ASSERT_OK(gguf_open(&tensors, path.text, &err));
    dropped = calloc(gguf_shard_bytes(tensors, 0), 1);
    ck_assert_ptr_nonnull(dropped);
    ASSERT_OK(sluice_model_open(&file, path.text, &err));
}

static void close_model(void) {
    sluice_model_close(file);
    gguf_close(tensors);
    free(dropped);
}

static bool said_unpinned, said_replanned;

static void note_log(void *user, const char *line) {
    (void)user;
    said_unpinned |= strstr(line, "could not be pinned") && strstr(line, "ulimit -l");
    said_replanned |= strstr(line, "would not give") != NULL;
}

static sluice_status open_engine(sluice_engine **engine, sluice_engine_options options) {
    options.size = sizeof options;
    options.device = SLUICE_DEVICE_CUDA;
    options.context = CONTEXT;
    options.threads = 1;
    options.on_log = note_log;
    options.on_progress = note_progress;
    return sluice_engine_open(engine, file, &options, &err);
}

static bool keep_row(void *last_row, int position, const float *logits) {
    (void)position;
    memcpy(last_row, logits, VOCAB * sizeof *logits);
    return true;
}

static void run(sluice_engine *engine, int count, int chunk, float last_row[VOCAB]) {
    int32_t tokens[CONTEXT];
    sluice_prompt *prompt;
    for (int i = 0; i < count; i++) tokens[i] = 37 * i % 251;
    ASSERT_OK(sluice_prompt_from_tokens(&prompt, file, tokens, count, &err));
    ASSERT_OK(sluice_logits(engine, prompt, chunk, keep_row, last_row, &err));
    sluice_prompt_free(prompt);
}

static const struct {
    sluice_engine_options options;
    bool drops_dense, drops_experts;
} PLANS[] = {
    {{0}, false, false},
    {{.unified_bytes = 8 * GIB}, true, true},
    {{.expert_cache_bytes = SMALL_CACHE_BYTES}, true, false},
    {{.unified_bytes = 8 * GIB, .expert_cache_bytes = SMALL_CACHE_BYTES}, true, false},
};

/* Streamed experts are read past the page cache: see test_disk.c. */
START_TEST(what_is_loaded_leaves_the_page_cache_at_once_where_memory_is_tight) {
    sluice_engine *engine;
    memset(dropped, 0, gguf_shard_bytes(tensors, 0));
    dropped_bytes = most_kept_bytes = 0;
    ASSERT_OK(open_engine(&engine, PLANS[_i].options));
    sluice_engine_close(engine);
    if (!PLANS[_i].drops_dense) {
        ck_assert_uint_eq(dropped_bytes, 0);
        return;
    }
    ck_assert_uint_eq(most_kept_bytes, 0);
    const char *names[] = {"token_embd.weight", "output_norm.weight", "blk.2.ffn_gate_inp.weight",
                           "blk.2.ffn_down_exps.weight"};
    for (size_t i = 0; i < COUNT_OF(names) - !PLANS[_i].drops_experts; i++) {
        const gguf_tensor *tensor = gguf_find_tensor(tensors, names[i]);
        ck_assert_msg(!memchr(dropped + tensor->offset, 0, tensor->bytes), "%s stayed cached", names[i]);
    }
}
END_TEST

/* The lazy device counts every allocation. */
START_TEST(device_memory_peaks_inside_the_plan_at_full_context) {
    sluice_engine *engine;
    float row[VOCAB];
    sluice_engine_options options = PLANS[_i].options;
    options.parallel = 2;
    options.prefix_cache = true;
    options.cache_ram_bytes = 32 * MIB;
    ASSERT_OK(open_engine(&engine, options));
    run(engine, CONTEXT, _i % 2 ? 0 : CONTEXT - 3, row);
    run(engine, 2, 1, row);
    const sluice_memory_plan *plan = sluice_engine_describe(engine)->plan;
    const uint64_t planned_bytes = plan->dense_bytes + plan->expert_bytes + plan->cache_bytes +
                                   plan->state_bytes + plan->activation_bytes;
    ck_assert_uint_eq(lazy_state_of(device)->peak_device_bytes, planned_bytes);
    ck_assert_uint_le(planned_bytes + plan->driver_bytes, plan->device_budget_bytes);
    sluice_engine_close(engine);
}
END_TEST

/* From nothing, to all but the last few buffers: WSL2's driver pins about a gigabyte. */
START_TEST(ram_that_cannot_be_pinned_is_used_and_reported) {
    const test_path directory = scratch_path("cache");
    const sluice_engine_options options = {.expert_cache_bytes = _i % 2 ? SMALL_CACHE_BYTES : 0,
                                           .streaming = SLUICE_STREAMING_NEVER,
                                           .cpu_experts = SLUICE_CPU_EXPERTS_OFF,
                                           .cache_dir = directory.text,
                                           .cache_ram_bytes = 32 * MIB};
    sluice_engine *engine;
    float want[VOCAB], got[VOCAB];
    ASSERT_OK(open_engine(&engine, options));
    run(engine, 4, 1, want);
    most_pinned_bytes = lazy_state_of(device)->pinned_bytes * (_i / 2) / 4;
    sluice_engine_close(engine);
    ck_assert(!said_unpinned);

    ASSERT_OK(open_engine(&engine, options));
    ck_assert(said_unpinned);
    run(engine, 4, 1, got);
    ck_assert_mem_eq((const void *)got, (const void *)want, sizeof want);
    sluice_engine_close(engine);
}
END_TEST

START_TEST(an_integrated_gpu_finds_the_page_cache_dropped_before_it_allocates) {
    sluice_engine *engine;
    is_integrated = true;
    ASSERT_OK(open_engine(&engine, (sluice_engine_options){0}));
    ck_assert_uint_eq(dropped_before_allocating, gguf_shard_bytes(tensors, 0));
    sluice_engine_close(engine);
}
END_TEST

START_TEST(a_failed_allocation_is_planned_again_with_less) {
    const sluice_engine_options options = {.cpu_experts = SLUICE_CPU_EXPERTS_OFF};
    sluice_engine *engine;
    float want[VOCAB], got[VOCAB];
    is_integrated = _i;
    ASSERT_OK(open_engine(&engine, options));
    run(engine, 4, 1, want);
    most_allocated_bytes = sluice_engine_describe(engine)->planned_bytes / 100 * 92;
    sluice_engine_close(engine);
    ck_assert(!said_replanned);

    ASSERT_OK(open_engine(&engine, options));
    ck_assert(said_replanned && sluice_engine_describe(engine)->planned_bytes <= most_allocated_bytes);
    run(engine, 4, 1, got);
    ck_assert_mem_eq((const void *)got, (const void *)want, sizeof want);
    sluice_engine_close(engine);

    most_allocated_bytes = MIB;
    ASSERT_FAILS(open_engine(&engine, options), SLUICE_E_MEMORY, "less than it said");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("limits");
    TCase *cases = tcase_create("limits");
    tcase_add_unchecked_fixture(cases, write_model, close_model);
    tcase_add_loop_test(cases, what_is_loaded_leaves_the_page_cache_at_once_where_memory_is_tight, 0,
                        COUNT_OF(PLANS));
    tcase_add_loop_test(cases, device_memory_peaks_inside_the_plan_at_full_context, 0, COUNT_OF(PLANS));
    tcase_add_loop_test(cases, ram_that_cannot_be_pinned_is_used_and_reported, 0, 8);
    tcase_add_test(cases, an_integrated_gpu_finds_the_page_cache_dropped_before_it_allocates);
    tcase_add_loop_test(cases, a_failed_allocation_is_planned_again_with_less, 0, 2);
    suite_add_tcase(suite, cases);
    return suite;
}

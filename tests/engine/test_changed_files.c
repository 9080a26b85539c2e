/* A model's file is replaced under an engine, in every way and at every time. No reply mixes two files'
 * weights. */
#include <stdio.h>
#include <sys/stat.h>

#include "engine/fixture.h"

enum { PROMPT = 20, REPLY = 4 };

static sluice_error err;
static test_path model, other;
static record truth;

static void write_model(test_path path, uint64_t seed) {
    const sluice_synth_options options = {
        .size = sizeof options, .like = "tiny-glm52", .layers = 3, .threads = 1, .seed = seed};
    ASSERT_OK(sluice_synth(path.text, &options, &err));
}

/* As `cp -p` does between files of one age: the same inode, size and times. */
static void overwrite_in_place(bool hide) {
    static char bytes[1 << 16];
    struct stat before;
    ck_assert_int_eq(stat(model.text, &before), 0);
    FILE *from = fopen(other.text, "rb"), *to = fopen(model.text, "r+b");
    ck_assert(from && to);
    for (size_t count; (count = fread(bytes, 1, sizeof bytes, from)) > 0;)
        ck_assert_uint_eq(fwrite(bytes, 1, count, to), count);
    ck_assert(fclose(from) == 0 && fclose(to) == 0);
    struct timespec times[] = {before.st_atim, before.st_mtim};
    times[1].tv_sec += !hide;
    ck_assert_int_eq(utimensat(AT_FDCWD, model.text, times, 0), 0);
}

static sluice_engine_options options_for(bool streamed) {
    return (sluice_engine_options){.size = sizeof(sluice_engine_options),
                                   .device = SLUICE_DEVICE_CPU,
                                   .context = 64,
                                   .threads = 1,
                                   .draft = SLUICE_DRAFT_OFF,
                                   .expert_cache_bytes = streamed ? 400 * KIB : 0};
}

static record try_answer(rig r) {
    record heard = {0};
    sluice_prompt *prompt = random_prompt(r, PROMPT, 1);
    const sluice_sampling greedy = sampling_at(0, 0);
    sluice_request asked = request_for(&heard, prompt, &greedy, REPLY);
    asked.logprobs = true;
    heard.result.error.status = sluice_generate(r.engine, &asked, &err);
    sluice_prompt_free(prompt);
    return heard;
}

static void assert_right(rig r) {
    const record heard = try_answer(r);
    ASSERT_OK(heard.result.error.status);
    ck_assert_mem_eq((const void *)heard.logprobs, (const void *)truth.logprobs, sizeof heard.logprobs);
}

static void write_models(void) {
    write_model(model = scratch_path("model.gguf"), 0);
    write_model(other = scratch_path("other.gguf"), 1);
    const rig r = rig_open_with(model, options_for(false));
    truth = try_answer(r);
    ck_assert_int_eq(truth.count, REPLY);
    rig_close(r);
}

START_TEST(overwriting_a_streamed_file_fails_the_engine_for_good) {
    const rig r = rig_open_with(model, options_for(true));
    assert_right(r);
    overwrite_in_place(_i);
    for (int i = 0; i < 2; i++) {
        const record heard = try_answer(r);
        ASSERT_FAILS(heard.result.error.status, SLUICE_E_IO, "model.gguf has changed");
        ck_assert_int_eq(heard.count, 0);
        ck_assert_ptr_nonnull(sluice_engine_describe(r.engine)->failure);
    }
    rig_close(r);
}
END_TEST

START_TEST(resident_weights_outlive_their_file) {
    const rig r = rig_open_with(model, options_for(false));
    overwrite_in_place(false);
    assert_right(r);
    rig_close(r);
}
END_TEST

START_TEST(what_leaves_the_bytes_alone_is_no_change) {
    rig r;
    const sluice_engine_options options = options_for(true);
    ASSERT_OK(sluice_model_open(&r.model, model.text, &err));
    const test_path kept = scratch_path("kept.gguf");
    remove(kept.text);
    ck_assert(link(model.text, kept.text) == 0 && rename(other.text, model.text) == 0);
    ASSERT_OK(sluice_engine_open(&r.engine, r.model, &options, &err));
    assert_right(r);
    ck_assert(chmod(kept.text, 0400) == 0 && chmod(kept.text, 0400) == 0);
    assert_right(r);
    ck_assert_int_eq(remove(kept.text), 0);
    assert_right(r);
    rig_close(r);
}
END_TEST

static bool overwrite_once(void *done, uint64_t loaded, uint64_t total) {
    if (loaded > total / 2 && !*(bool *)done) overwrite_in_place(*(bool *)done = true);
    return true;
}

START_TEST(a_file_that_changes_before_or_while_it_loads_is_refused) {
    rig r;
    bool done = _i < 2;
    sluice_engine_options options = options_for(_i % 2);
    options.on_progress = overwrite_once;
    options.user = &done;
    ASSERT_OK(sluice_model_open(&r.model, model.text, &err));
    if (done) overwrite_in_place(false);
    ASSERT_FAILS(sluice_engine_open(&r.engine, r.model, &options, &err), SLUICE_E_IO,
                 "model.gguf has changed");
    sluice_model_close(r.model);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("changed files");
    TCase *tests = tcase_create("changed files");
    tcase_add_checked_fixture(tests, write_models, NULL);
    tcase_add_loop_test(tests, overwriting_a_streamed_file_fails_the_engine_for_good, 0, 2);
    tcase_add_test(tests, resident_weights_outlive_their_file);
    tcase_add_test(tests, what_leaves_the_bytes_alone_is_no_change);
    tcase_add_loop_test(tests, a_file_that_changes_before_or_while_it_loads_is_refused, 0, 4);
    suite_add_tcase(suite, tests);
    return suite;
}

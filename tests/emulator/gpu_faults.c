/* An engine whose CUDA calls fail, on the emulated GPU. */
#include "emulator/faults.h"
#include "engine/draft_fixture.h"

enum { PROMPT = 3, REPLY = 3 };

static rig open_engine(bool streamed) {
    const sluice_engine_options options = {.device = SLUICE_DEVICE_CUDA,
                                           .context = PAGE_TOKENS,
                                           .prefix_cache = true,
                                           .draft = 1,
                                           .streaming =
                                               streamed ? SLUICE_STREAMING_ALWAYS : SLUICE_STREAMING_AUTO};
    return rig_open_with(case_path(0, CASES[0].file), options);
}

static record try_answer(rig r, const sluice_prompt *prompt) {
    record heard = {0};
    sluice_sampling sampling = sampling_at(1, 7);
    sampling.presence_penalty = 1;
    submit_scored(r, &heard, prompt, sampling, REPLY);
    while (sluice_engine_step(r.engine)) continue;
    return heard;
}

/* Each engine meets its failure in its first request, which also captures the graphs. A failure that only a
 * draft meets costs nothing. */
START_TEST(a_failed_call_costs_one_request_at_most_and_changes_no_reply) {
    enum { MANY_CALLS = 1 << 20, SAMPLES = 10 };
    rig r = open_engine(_i);
    sluice_prompt *prompt = random_prompt(r, PROMPT, 1);
    emulator_fail_call(MANY_CALLS, false);
    const record truth = try_answer(r, prompt);
    const int calls = MANY_CALLS - emulator_fail_call(0, false);
    ck_assert_int_eq(truth.count, REPLY);

    int failures = 0;
    uint64_t random = 1;
    for (int i = 0; i < SAMPLES; i++) {
        sluice_prompt_free(prompt);
        rig_close(r);
        r = open_engine(_i);
        prompt = random_prompt(r, PROMPT, 1);
        emulator_fail_call(1 + i * calls / SAMPLES + (int)random_below(&random, calls / SAMPLES), false);
        const record struck = try_answer(r, prompt);
        emulator_fail_call(0, false);
        failures += struck.result.end == SLUICE_END_ERROR;
        ck_assert(struck.result.error.status == SLUICE_E_DEVICE || same_bits(&struck, &truth));
        ck_assert_ptr_null(sluice_engine_describe(r.engine)->failure);
        const record next = try_answer(r, prompt);
        ck_assert_msg(same_bits(&next, &truth), "after failure %d: %s", i, next.result.error.message);
    }
    ck_assert_int_gt(failures, SAMPLES / 2);
    sluice_prompt_free(prompt);
    rig_close(r);
}
END_TEST

static void assert_failed_for_good(rig r, const sluice_prompt *prompt, const char *cause) {
    sluice_error err;
    const sluice_error *failure = sluice_engine_describe(r.engine)->failure;
    ck_assert(failure && failure->status == SLUICE_E_DEVICE && strstr(failure->message, cause));
    const sluice_request again = {.size = sizeof again, .prompt = prompt};
    ASSERT_FAILS(sluice_submit(r.engine, &again, NULL, &err), SLUICE_E_DEVICE, "start again");
}

START_TEST(a_lost_gpu_ends_every_request_and_the_engine) {
    const rig r = open_engine(_i);
    sluice_prompt *prompt = random_prompt(r, PROMPT, 1);
    record heard[2] = {0};
    for (int i = 0; i < 2; i++) submit_scored(r, &heard[i], prompt, sampling_at(0, 0), REPLY);
    emulator_fail_call(20, true);
    while (sluice_engine_step(r.engine)) continue;
    for (int i = 0; i < 2; i++) ck_assert(heard[i].done && heard[i].result.error.status == SLUICE_E_DEVICE);
    assert_failed_for_good(r, prompt, "unspecified launch failure");
    sluice_prompt_free(prompt);
    rig_close(r);
}
END_TEST

START_TEST(a_gpu_that_fails_every_request_has_failed_for_good) {
    const rig r = open_engine(false);
    sluice_prompt *prompt = random_prompt(r, PROMPT, 1);
    for (int i = 0; i < 3; i++) {
        ck_assert_ptr_null(sluice_engine_describe(r.engine)->failure);
        emulator_fail_call(10, false);
        ck_assert_int_eq(try_answer(r, prompt).result.error.status, SLUICE_E_DEVICE);
    }
    assert_failed_for_good(r, prompt, "out of memory");
    sluice_prompt_free(prompt);
    rig_close(r);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("GPU faults");
    TCase *tests = tcase_create("GPU faults");
    tcase_set_timeout(tests, 900);
    tcase_add_loop_test(tests, a_failed_call_costs_one_request_at_most_and_changes_no_reply, 0, 2);
    tcase_add_loop_test(tests, a_lost_gpu_ends_every_request_and_the_engine, 0, 2);
    tcase_add_test(tests, a_gpu_that_fails_every_request_has_failed_for_good);
    suite_add_tcase(suite, tests);
    return suite;
}

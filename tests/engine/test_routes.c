#include <stdio.h>
#include <string.h>

#include "diagnose/bench/routes.h"
#include "support/harness.h"

enum { LAYERS = 3, EXPERTS = 12, USED = 8, STEPS = 2 };

static const model_config CONFIG = {
    .layers = LAYERS, .experts = EXPERTS, .experts_used = USED, .has_experts = {false, true, true}};

START_TEST(uniform_picks_are_distinct_and_even) {
    enum { ROWS = 1500 };
    static int32_t expert_ids[LAYERS][ROWS][USED];
    sluice_error err;
    routes r;
    ASSERT_OK(routes_open(&r, &CONFIG, NULL, &err));
    routes_next(&r, ROWS, &expert_ids[0][0][0]);
    for (int layer = 1; layer < LAYERS; layer++) {
        int times[EXPERTS] = {0};
        for (int row = 0; row < ROWS; row++) {
            unsigned seen = 0;
            for (int i = 0; i < USED; i++) seen |= 1u << expert_ids[layer][row][i];
            ck_assert(__builtin_popcount(seen) == USED && seen < 1u << EXPERTS);
            for (int e = 0; e < EXPERTS; e++) times[e] += (int)(seen >> e & 1);
        }
        for (int e = 0; e < EXPERTS; e++) ck_assert(times[e] > 920 && times[e] < 1080); /* 1000 +- 18 */
    }
    routes_close(&r);
}
END_TEST

typedef struct {
    uint8_t pick[STEPS][TRACE_ROWS][TRACE_LAYERS][TRACE_IDS];
} trace;

/* All that the model above has no use for is invalid. */
static trace make_trace(void) {
    trace t;
    memset(&t, 0xff, sizeof t);
    for (int index = 0; index < STEPS; index++)
        for (int layer = 0; layer < 2; layer++)
            for (int i = 0; i < USED; i++) t.pick[index][0][layer][i] = (uint8_t)(2 * index + layer + i);
    return t;
}

static sluice_status open_trace(routes *r, const trace *t, size_t bytes, sluice_error *err) {
    const test_path path = scratch_path("trace.u8");
    FILE *file = fopen(path.text, "wb");
    ck_assert(file && fwrite(t, 1, bytes, file) == bytes && fclose(file) == 0);
    const sluice_status status = routes_open(r, &CONFIG, path.text, err);
    if (status != SLUICE_OK) routes_close(r);
    return status;
}

START_TEST(a_trace_gives_row_0_to_the_expert_layers_and_starts_again) {
    sluice_error err;
    routes r;
    const trace t = make_trace();
    ASSERT_OK(open_trace(&r, &t, sizeof t, &err));
    int32_t expert_ids[LAYERS][3][USED];
    for (int call = 0; call < 2; call++) {
        routes_next(&r, 3, &expert_ids[0][0][0]);
        for (int layer = 1; layer < LAYERS; layer++)
            for (int row = 0; row < 3; row++)
                for (int i = 0; i < USED; i++)
                    ck_assert_int_eq(expert_ids[layer][row][i],
                                     t.pick[(3 * call + row) % STEPS][0][layer - 1][i]);
    }
    routes_close(&r);
}
END_TEST

START_TEST(drafts_take_the_traces_other_rows) {
    enum { DRAFTS = 2 };
    sluice_error err;
    routes r;
    trace t = make_trace();
    for (int index = 0; index < STEPS; index++)
        for (int at = 0; at < DRAFTS * 2 * USED; at++)
            t.pick[index][1 + at / (2 * USED)][at / USED % 2][at % USED] = (uint8_t)((index + at) % EXPERTS);
    ASSERT_OK(open_trace(&r, &t, sizeof t, &err));
    ASSERT_FAILS(routes_check_drafts(&r, DRAFTS + 1, &err), SLUICE_E_FORMAT, "chooses expert 255");
    ASSERT_OK(routes_check_drafts(&r, DRAFTS, &err));
    int32_t expert_ids[LAYERS][STEPS][1 + DRAFTS][USED];
    routes_next_with_drafts(&r, STEPS, DRAFTS, &expert_ids[0][0][0][0]);
    for (int layer = 1; layer < LAYERS; layer++)
        for (int index = 0; index < STEPS; index++)
            for (int row = 0; row <= DRAFTS; row++)
                for (int i = 0; i < USED; i++)
                    ck_assert_int_eq(expert_ids[layer][index][row][i], t.pick[index][row][layer - 1][i]);
    routes_close(&r);
}
END_TEST

START_TEST(a_bad_trace_is_refused) {
    sluice_error err;
    routes r;
    trace t = make_trace();
    ASSERT_FAILS(open_trace(&r, &t, sizeof t - 1, &err), SLUICE_E_FORMAT, "4799 bytes");
    ASSERT_FAILS(open_trace(&r, &t, 0, &err), SLUICE_E_FORMAT, "0 bytes");
    t.pick[1][0][1][7] = EXPERTS;
    ASSERT_FAILS(open_trace(&r, &t, sizeof t, &err), SLUICE_E_FORMAT, "step 1 chooses expert 12, and this");
    t.pick[1][0][1][7] = t.pick[1][0][1][0];
    ASSERT_FAILS(open_trace(&r, &t, sizeof t, &err), SLUICE_E_FORMAT, "twice");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("routes");
    TCase *tests = tcase_create("routes");
    tcase_add_test(tests, uniform_picks_are_distinct_and_even);
    tcase_add_test(tests, a_trace_gives_row_0_to_the_expert_layers_and_starts_again);
    tcase_add_test(tests, drafts_take_the_traces_other_rows);
    tcase_add_test(tests, a_bad_trace_is_refused);
    suite_add_tcase(suite, tests);
    return suite;
}

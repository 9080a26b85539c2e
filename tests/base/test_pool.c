#include <stdatomic.h>

#include "base/pool.h"
#include "support/harness.h"

enum { ITEMS = 300, THREADS = 5 };

static void count_visit(void *context, int64_t item, int worker) {
    atomic_int *visits = context;
    if (worker >= 0 && worker < THREADS) atomic_fetch_add(&visits[item], 1);
}

START_TEST(every_item_runs_once_in_every_loop) {
    sluice_error err;
    pool *p;
    ASSERT_OK(pool_open(&p, THREADS, &err));
    ck_assert_int_eq(pool_threads(p), THREADS);
    atomic_int visits[ITEMS] = {0};
    for (int items = 0; items <= ITEMS; items++) pool_run(p, items, count_visit, visits);
    for (int i = 0; i < ITEMS; i++) ck_assert_int_eq(visits[i], ITEMS - i);
    pool_close(p);
}
END_TEST

START_TEST(an_absurd_thread_count_is_refused) {
    sluice_error err;
    pool *p;
    ASSERT_FAILS(pool_open(&p, 100000, &err), SLUICE_E_ARGUMENT, "100000 threads");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("pool");
    TCase *cases = tcase_create("pool");
    tcase_add_test(cases, every_item_runs_once_in_every_loop);
    tcase_add_test(cases, an_absurd_thread_count_is_refused);
    suite_add_tcase(suite, cases);
    return suite;
}

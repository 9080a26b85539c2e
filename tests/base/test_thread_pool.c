#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread_pool.h"
#include "support/harness.h"

enum { ITEMS = 300, THREADS = 5 };

static void count_visit(void *context, int64_t item, int worker) {
    atomic_int *visits = context;
    if (worker >= 0 && worker < THREADS) atomic_fetch_add(&visits[item], 1);
}

START_TEST(every_item_runs_once_in_every_loop) {
    sluice_error err;
    thread_pool *p;
    ASSERT_OK(thread_pool_open(&p, THREADS, &err));
    ck_assert_int_eq(thread_pool_size(p), THREADS);
    atomic_int visits[ITEMS] = {0};
    for (int items = 0; items <= ITEMS; items++) thread_pool_run(p, items, count_visit, visits);
    for (int i = 0; i < ITEMS; i++) ck_assert_int_eq(visits[i], ITEMS - i);
    thread_pool_close(p);
}
END_TEST

/* Two threads poll, given two CPUs; many more go straight to sleep. */
static const int thread_counts[] = {2, 67};

static thread_pool *open_pool(int threads) {
    sluice_error err;
    thread_pool *p;
    ASSERT_OK(thread_pool_open(&p, threads, &err));
    return p;
}

typedef struct {
    int from[ITEMS], to[ITEMS], items;
} relay;

static void pass_on(void *context, int64_t item, int worker) {
    relay *r = context;
    if (worker == 0 && item % 8 == 0) sched_yield(); /* so that others get a share on one CPU */
    r->to[item] = r->from[r->items - 1 - item] + 1;
}

/* The memory is not atomic, so under ThreadSanitizer this tests the pool's ordering. */
START_TEST(a_loop_sees_what_came_before_it_and_leaves_its_results) {
    thread_pool *p = open_pool(thread_counts[_i]);
    relay r = {0};
    for (int loop = 0; loop < 400; loop++) {
        r.items = 2 + loop % 23;
        for (int i = 0; i < r.items; i++) r.from[i] = loop;
        if (loop % 20 == 0) usleep(800 + loop); /* about when workers fall asleep */
        thread_pool_run(p, r.items, pass_on, &r);
        for (int i = 0; i < r.items; i++)
            if (r.to[i] != loop + 1) ck_abort_msg("item %d of loop %d gave %d", i, loop, r.to[i]);
    }
    thread_pool_close(p);
}
END_TEST

typedef struct {
    atomic_int arrived;
    int expected;
} meeting;

/* The caller leaves first, and so has to be woken too. */
static void meet(void *context, int64_t item, int worker) {
    (void)item;
    meeting *m = context;
    atomic_fetch_add(&m->arrived, 1);
    while (atomic_load(&m->arrived) < m->expected) usleep(100);
    if (worker > 0) usleep(2000);
}

static double cpu_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

static bool falls_idle(void) {
    for (const double end = clock_seconds() + 30; clock_seconds() < end;) {
        const double before = cpu_seconds();
        usleep(100000);
        if (cpu_seconds() - before < 1e-3) return true;
    }
    return false;
}

START_TEST(idle_threads_sleep_and_all_wake_again) {
    thread_pool *p = open_pool(thread_counts[_i]);
    for (int round = 0; round < 2; round++) {
        meeting m = {.expected = thread_pool_size(p)};
        thread_pool_run(p, m.expected, meet, &m);
        ck_assert(falls_idle());
    }
    thread_pool_close(p);
}
END_TEST

START_TEST(the_default_follows_the_affinity_mask) {
    cpu_set_t before, one;
    ck_assert_int_eq(sched_getaffinity(0, sizeof before, &before), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    thread_pool *p = open_pool(0);
    ck_assert_int_eq(thread_pool_size(p), 1);
    thread_pool_close(p);
    ck_assert_int_eq(sched_setaffinity(0, sizeof before, &before), 0);
}
END_TEST

START_TEST(an_absurd_thread_count_is_refused) {
    sluice_error err;
    thread_pool *p;
    ASSERT_FAILS(thread_pool_open(&p, 100000, &err), SLUICE_E_ARGUMENT, "100000 threads");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("pool");
    TCase *cases = tcase_create("pool");
    tcase_add_test(cases, every_item_runs_once_in_every_loop);
    tcase_add_loop_test(cases, a_loop_sees_what_came_before_it_and_leaves_its_results, 0, 2);
    tcase_add_loop_test(cases, idle_threads_sleep_and_all_wake_again, 0, 2);
    tcase_add_test(cases, the_default_follows_the_affinity_mask);
    tcase_add_test(cases, an_absurd_thread_count_is_refused);
    suite_add_tcase(suite, cases);
    return suite;
}

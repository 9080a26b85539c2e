/* The splitter on simulated machines, which share no arithmetic with it: two readers of one RAM. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "runtime/experts/split.h"
#include "support/harness.h"

enum { MOST_MISSES = 256 };
#define EXPERT_BYTES 8.2e6
#define GATE_AND_UP_BYTES 4.9e6

typedef struct {
    double link, cpu, ram; /* bytes a second */
    double further_row;    /* what it costs the CPU, as a share of the first */
    double stall_chance;   /* that another program takes a core for 4 ms */
    double link_jitter;    /* the most that a layer's copies are late by, as a share */
    double queue_seconds;  /* for each copy; the CPU's call lasts until the host has queued them all */
    int most_rows;
    int more_misses, more_rows; /* for a prompt: in each layer, and for each miss */
    bool unpinned;              /* so the CPU starts only when the copies have ended */
} machine;

static const machine H200 = {.link = 48e9, .cpu = 45e9, .ram = 83e9, .most_rows = 1};

static uint64_t seed;

static double fraction(void) {
    return 0.5 + 0.5 * random_signed(&seed);
}

static split_layer random_layer(split_miss *misses, int count, int most_rows) {
    for (int i = 0, rows = most_rows; i < count; i++) {
        misses[i] = (split_miss){.rows = rows};
        rows -= rows > 1 && fraction() < 2.0 * most_rows / count;
    }
    return (split_layer){EXPERT_BYTES, GATE_AND_UP_BYTES, misses, count, false};
}

/* Gives the layer's time. Each reader speeds up once the other has ended. */
static double simulate(const machine *m, const split_layer *layer, split choice, split_times *times) {
    const double cut = (double)choice.cut / CUT_STEPS;
    double link = choice.uploaded * EXPERT_BYTES, cpu = cut * EXPERT_BYTES * 2 / 3;
    if (choice.cut) link += EXPERT_BYTES - cut * GATE_AND_UP_BYTES;
    for (int i = choice.uploaded + (choice.cut > 0); i < layer->count; i++)
        cpu += EXPERT_BYTES * (1 + m->further_row * (layer->miss[i].rows - 1));
    link *= (1 + m->link_jitter * fraction()) / m->link;
    cpu *= (0.9 + 0.2 * fraction()) / m->cpu;
    const double delay = fmin(link, cpu) * fmax((m->link + m->cpu) / m->ram - 1, 0);
    link += delay;
    if (cpu > 0) cpu += delay + 15e-6 + (fraction() < m->stall_chance) * 4e-3;
    if (cpu > 0) cpu = fmax(cpu, choice.uploaded * m->queue_seconds);
    const double cpu_end = cpu + (m->unpinned ? link : 0), end = fmax(link, cpu_end);
    *times = (split_times){cpu, choice.times_pcie ? end : cpu_end, choice.times_pcie && link > cpu_end};
    return end + 25e-6;
}

/* How many times faster than PCIe alone so many layers run. */
static double speedup(splitter *s, const machine *m, int layers) {
    double shared = 0, alone = 0;
    for (int i = 0; i < layers; i++) {
        split_miss misses[MOST_MISSES];
        split_times times;
        const int count = (5 + (int)random_below(&seed, 4)) * m->most_rows + m->more_misses;
        const split_layer layer = random_layer(misses, count, m->most_rows);
        for (int miss = 0; miss < count; miss++) misses[miss].rows += m->more_rows;
        const split choice = splitter_choose(s, &layer);
        alone += simulate(m, &layer, (split){.uploaded = count}, &times);
        shared += simulate(m, &layer, choice, &times);
        splitter_learn(s, &layer, choice, &times);
    }
    return alone / shared;
}

START_TEST(a_choice_is_the_quickest_that_is_allowed) {
    seed = (uint64_t)_i;
    for (int trial = 0; trial < 50; trial++) {
        split_miss misses[MOST_MISSES];
        const split_layer layer =
            random_layer(misses, 1 + (int)random_below(&seed, 20), 1 + (int)random_below(&seed, 3));
        splitter s = splitter_even();
        s.costs = (split_costs){{1e-4 * fraction(), 1e-10 * fraction(), 1e-10 * fraction()},
                                1e-10 * fraction(),
                                fraction(),
                                1e-4 * fraction(),
                                1e-4 * fraction()};
        const split choice = splitter_choose(&s, &layer);
        ck_assert(choice.uploaded >= 0 && choice.uploaded <= layer.count && choice.cut <= CUT_STEPS);
        ck_assert(!choice.cut || (choice.uploaded < layer.count && misses[choice.uploaded].rows == 1));
        double least = INFINITY;
        for (split other = {0}; other.uploaded <= layer.count; other.uploaded++) {
            const int cuts = other.uploaded < layer.count && misses[other.uploaded].rows == 1 ? CUT_STEPS : 0;
            for (other.cut = 0; other.cut <= cuts; other.cut++)
                least = fmin(least, split_seconds(&s.costs, &layer, other));
        }
        ck_assert_double_eq_tol(split_seconds(&s.costs, &layer, choice), least, 1e-12);

        /* The hope of reuse can only move experts to PCIe. */
        for (int i = 0; i < layer.count; i++) misses[i].reuse = fraction();
        ck_assert_int_ge(splitter_choose(&s, &layer).uploaded, choice.uploaded);
    }
}
END_TEST

START_TEST(seven_experts_are_cut_in_the_fourth) {
    split_miss misses[7];
    const splitter s = splitter_even();
    const split_layer layer = random_layer(misses, 7, 1);
    const split choice = splitter_choose(&s, &layer);
    ck_assert_int_eq(choice.uploaded, 3);
    ck_assert_double_eq_tol(split_seconds(&s.costs, &layer, choice) / EXPERT_BYTES, 3.5, 0.06);
}
END_TEST

START_TEST(one_row_comes_near_what_the_rates_allow) {
    seed = (uint64_t)_i;
    machine m = {.link = 6e9 + 45e9 * fraction(), .cpu = 5e9 + 60e9 * fraction(), .most_rows = 1};
    m.ram = fmax(m.link, m.cpu) + 1.5 * fraction() * fmin(m.link, m.cpu);
    splitter s = splitter_measuring();
    ck_assert_double_gt(speedup(&s, &m, 2000), 0.85 * fmin(m.link + m.cpu, m.ram) / m.link);
    if (m.ram > m.link + m.cpu) ck_assert_double_eq_tol(splitter_cpu_rate(&s) / m.cpu, 1, 0.25);
}
END_TEST

START_TEST(the_cost_of_further_rows_is_learnt) {
    machine m = H200;
    m.most_rows = 8;
    m.ram = 200e9;
    m.further_row = _i ? 1.5 : 0.1;
    splitter s = splitter_measuring();
    ck_assert_double_gt(speedup(&s, &m, 2000), _i ? 1.3 : 1.7);
}
END_TEST

/* Slow CPUs, busy ones, unpinned RAM, and RAM that is slower for two readers than for PCIe alone. */
START_TEST(no_machine_is_slower_for_it) {
    seed = (uint64_t)_i;
    const machine m = {.link = 48e9,
                       .cpu = 45e9 * exp2(-8 * fraction() * (_i % 2)),
                       .ram = 35e9 + 30e9 * fraction(),
                       .further_row = fraction(),
                       .stall_chance = _i / 2 % 2 * 0.3 * fraction(),
                       .most_rows = _i / 4 % 2 ? 4 : 1,
                       .unpinned = _i >= 24};
    splitter s = splitter_measuring();
    ck_assert_double_gt(speedup(&s, &m, 20000), 0.995);
}
END_TEST

START_TEST(offload_rests_while_the_cpu_is_busy_and_then_returns) {
    machine busy = H200;
    busy.stall_chance = _i ? 1 : 0.15;
    splitter s = splitter_measuring();
    ck_assert_double_eq(splitter_cpu_rate(&s), 0);
    ck_assert_double_gt(speedup(&s, &H200, 42), 1.4); /* within its first token */
    speedup(&s, &H200, 1000);
    ck_assert_double_gt(speedup(&s, &busy, 8000), 0.98);
    speedup(&s, &H200, 4000);
    ck_assert_double_gt(speedup(&s, &H200, 1000), 1.6);
    ck_assert_double_gt(splitter_cpu_rate(&s), 30e9);
}
END_TEST

/* As when the first launch of a kernel loads it, or the process is stopped. */
START_TEST(one_stall_at_any_time_is_forgotten) {
    split_miss misses[7];
    split_times times;
    splitter s = splitter_measuring();
    speedup(&s, &H200, _i);
    const split_layer layer = random_layer(misses, 7, 1);
    const split choice = splitter_choose(&s, &layer);
    simulate(&H200, &layer, choice, &times);
    times.cpu_seconds += times.cpu_seconds > 0 ? 5 : 0;
    times.host_seconds += 5;
    splitter_learn(&s, &layer, choice, &times);
    speedup(&s, &H200, 100);
    ck_assert_double_gt(speedup(&s, &H200, 500), 1.55);
}
END_TEST

/* In a prompt the trial is one expert among hundreds, and PCIe's time varies by more than it takes. */
START_TEST(a_late_link_in_the_trial_of_a_long_prompt_does_not_keep_the_cpu_out) {
    split_miss misses[240];
    machine m = H200;
    m.ram = 200e9, m.further_row = 0.2;
    splitter s = splitter_measuring();
    const split_layer layer = random_layer(misses, COUNT_OF(misses), 8);
    for (split choice = {0}; !choice.is_trial;) {
        split_times times;
        choice = splitter_choose(&s, &layer);
        simulate(&m, &layer, choice, &times);
        times.host_seconds *= choice.is_trial ? 1.03 : 1;
        splitter_learn(&s, &layer, choice, &times);
    }
    ck_assert_int_lt(splitter_choose(&s, &layer).uploaded, layer.count * 4 / 5);
}
END_TEST

/* As on a shared host. PCIe is timed in prompts of 32 tokens, and is slower by the time that those of 256
 * come. */
START_TEST(a_link_that_slows_does_not_keep_the_cpu_out_of_prompts) {
    enum { LAYERS = 42 };
    seed = (uint64_t)_i;
    machine m = {.link = 53e9, .cpu = 45e9, .ram = 83e9, .further_row = 0.3, .queue_seconds = 5e-6};
    splitter s = splitter_measuring();
    m.most_rows = 2, m.more_misses = 140;
    speedup(&s, &m, 2 * LAYERS + _i);

    m.most_rows = 6, m.more_misses = 200, m.more_rows = 4;
    m.link *= 0.3 + 0.6 * fraction(), m.link_jitter = 0.3 * fraction();
    const double cpu = m.cpu / (1 + m.further_row * m.more_rows);
    speedup(&s, &m, LAYERS);
    ck_assert_double_gt(speedup(&s, &m, 5 * LAYERS), 0.85 * (m.link + cpu) / m.link);
}
END_TEST

START_TEST(the_cpu_joins_a_layer_that_reads_only_if_the_link_would_end_last) {
    splitter s = splitter_measuring();
    s.costs.pcie_seconds_per_byte = 1 / 50e9;
    ck_assert(!splitter_waits_for_disk(&s, 1, 0, INFINITY));
    ck_assert(splitter_waits_for_disk(&s, 100, 1, INFINITY)); /* not yet timed */
    ck_assert(splitter_waits_for_disk(&s, 7, 1, 1 / 2e9));
    ck_assert(!splitter_waits_for_disk(&s, 26, 1, 1 / 2e9));
    ck_assert(splitter_waits_for_disk(&s, 0, 1, 0));

    s.costs.pcie_seconds_per_byte = 1 / 25e9;
    ck_assert(!splitter_waits_for_disk(&s, 7, 1, 1 / 7e9));
    ck_assert(splitter_waits_for_disk(&s, 6, 2, 1 / 7e9));

    s = splitter_even(); /* whatever the times */
    ck_assert(!splitter_waits_for_disk(&s, 4, 1, INFINITY));
    ck_assert(splitter_waits_for_disk(&s, 3, 1, 0));
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("split");
    TCase *cases = tcase_create("split");
    tcase_add_loop_test(cases, a_choice_is_the_quickest_that_is_allowed, 0, 10);
    tcase_add_test(cases, seven_experts_are_cut_in_the_fourth);
    tcase_add_loop_test(cases, one_row_comes_near_what_the_rates_allow, 0, 30);
    tcase_add_loop_test(cases, the_cost_of_further_rows_is_learnt, 0, 2);
    tcase_add_loop_test(cases, no_machine_is_slower_for_it, 0, 32);
    tcase_add_loop_test(cases, offload_rests_while_the_cpu_is_busy_and_then_returns, 0, 2);
    tcase_add_loop_test(cases, one_stall_at_any_time_is_forgotten, 0, 10);
    tcase_add_test(cases, a_late_link_in_the_trial_of_a_long_prompt_does_not_keep_the_cpu_out);
    tcase_add_loop_test(cases, a_link_that_slows_does_not_keep_the_cpu_out_of_prompts, 0, 32);
    tcase_add_test(cases, the_cpu_joins_a_layer_that_reads_only_if_the_link_would_end_last);
    suite_add_tcase(suite, cases);
    return suite;
}

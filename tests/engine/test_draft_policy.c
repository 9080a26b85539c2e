/* The choice of depth, in simulated machines whose best depth is known. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "engine/draft_policy.h"
#include "engine/lookup.h"
#include "support/harness.h"

typedef struct {
    double draft_cost; /* of each, in plain steps */
    double chance;     /* that the first holds; each later one is a little less likely */
    double noise;      /* of a cycle's time */
} world;

static double uniform(uint64_t *random) {
    return random_below(random, 1 << 20) / (double)(1 << 20);
}

static double chance_at(world w, int draft) {
    return w.chance * pow(0.85, draft);
}

static double best_rate(world w, int most) {
    double best = 0, tokens = 0, all_hold = 1;
    for (int depth = 0; depth <= most; all_hold *= chance_at(w, depth++)) {
        tokens += all_hold;
        best = fmax(best, tokens / (1 + depth * w.draft_cost));
    }
    return best;
}

/* Each user's tokens in the time of a plain step. */
static double simulate(draft_policy *p, world w, int users, int most, int cycles, uint64_t *random) {
    double tokens = 0, steps = 0;
    for (int cycle = 0; cycle < cycles; cycle++) {
        const int depth = draft_policy_choose(p, users, most);
        ck_assert(depth >= 0 && depth <= most);
        int accepted[MAX_DRAFTING] = {0};
        for (int user = 0; user < users; user++) {
            while (accepted[user] < depth && uniform(random) < chance_at(w, accepted[user])) accepted[user]++;
            tokens += (1.0 + accepted[user]) / users;
        }
        const double cost = 1 + depth * w.draft_cost;
        const double recording = p->cost[users - 1][depth].cycles == 0 ? 3 : 0;
        draft_policy_learn(p, users, depth,
                           0.007 * (cost * (1 + w.noise * (2 * uniform(random) - 1)) + recording), accepted);
        steps += cost;
    }
    return tokens / steps;
}

static world random_world(uint64_t *random) {
    return (world){0.05 + uniform(random), uniform(random), 0.2 * uniform(random)};
}

START_TEST(drafts_that_never_hold_cost_under_two_percent) {
    uint64_t random = 1;
    for (int i = 0; i < 100; i++) {
        world w = random_world(&random);
        w.chance = 0;
        const double rate = simulate(&(draft_policy){0}, w, 1 + i % MAX_DRAFTING, 3, 512, &random);
        ck_assert_msg(rate > 0.98, "%.3f, with drafts of %.2f steps", rate, w.draft_cost);
    }
}
END_TEST

START_TEST(it_finds_nearly_the_best_depth_and_follows_a_change) {
    uint64_t random = 2;
    double total = 0;
    for (int i = 0; i < 100; i++) {
        draft_policy p = {0};
        const int users = 1 + i % MAX_DRAFTING, most = 1 + i / 4 % MAX_MTP_DRAFTS;
        for (int phase = 0; phase < 2; phase++) {
            const world w = random_world(&random);
            const double share = simulate(&p, w, users, most, 2000, &random) / best_rate(w, most);
            ck_assert_msg(share > 0.9, "%.3f of the best, with drafts of %.2f steps that hold %.2f", share,
                          w.draft_cost, w.chance);
            total += share;
        }
    }
    ck_assert_double_gt(total / 200, 0.98);
}
END_TEST

/* ---- Copies */

typedef struct {
    double row_cost;   /* in plain steps; a step with drafts costs a tenth more, for its rollback */
    double match_rate; /* the chance that a token with no match finds one */
    double chance;     /* that a copy's next token holds */
} text;

typedef struct {
    draft_policy policy;
    uint64_t random;
    int match;
} copier;

/* Returns whether the copy foretold the token. */
static bool next_token(copier *c, text t) {
    const bool held = c->match > 0 && uniform(&c->random) < t.chance;
    if (c->match > 0) draft_policy_learn_copy(&c->policy, c->match, held);
    c->match = held                                 ? MIN_OF(c->match + 1, LONGEST_MATCH)
               : uniform(&c->random) < t.match_rate ? SHORTEST_MATCH
                                                    : 0;
    return held;
}

static double step_cost(text t, int drafts) {
    return drafts ? 1.1 + drafts * t.row_cost : 1;
}

/* Tokens in the time of a plain step, for one user with no head. */
static double simulate_copies(copier *c, text t, int steps) {
    double tokens = 0, time = 0;
    for (int i = 0; i < steps; i++) {
        const int depth =
            c->match ? draft_policy_choose_copy(&c->policy, (copy_offer){1, c->match, MAX_DRAFTS, 0}) : 0;
        ck_assert(depth >= 0 && depth <= MAX_DRAFTS);
        int accepted = 0;
        while (next_token(c, t) && accepted < depth) accepted++;
        const double capture = c->policy.row_cost[0].seen >> depth & 1 ? 0 : 3;
        const double seconds = 0.007 * (step_cost(t, depth) * (0.9 + 0.2 * uniform(&c->random)) + capture);
        draft_policy_learn_rows(&c->policy, 1, depth, seconds);
        if (depth == 0) draft_policy_learn(&c->policy, 1, 0, seconds, &accepted);
        tokens += 1 + accepted;
        time += step_cost(t, depth);
    }
    return tokens / time;
}

/* From cheap rows to rows that cost more than a step, from matches that never hold to an endless loop, and
 * both from the start and after a perfect copy. */
START_TEST(copies_never_cost_more_than_a_percent) {
    static const double chances[] = {0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1};
    for (int cost = 1; cost <= 11; cost++)
        for (size_t i = 0; i < 2 * COUNT_OF(chances); i++) {
            const text t = {0.1 * cost, 0.3, chances[i / 2]};
            copier c = {.random = i};
            if (i % 2) simulate_copies(&c, (text){t.row_cost, 1, 1}, 200);
            const double rate = simulate_copies(&c, t, 4000);
            ck_assert_msg(rate > 0.99, "%.3f, with rows of %.1f steps that hold %.2f (%zu)", rate, t.row_cost,
                          t.chance, i);
        }
}
END_TEST

START_TEST(long_copies_gain_nearly_all_they_can_and_follow_a_change_of_cost) {
    copier c = {.random = 3};
    for (int i = 0; i < 20; i++) {
        const text t = {0.05 + 0.4 * uniform(&c.random), 1, 0.9 + 0.1 * uniform(&c.random)};
        double best = 0, tokens = 0;
        for (int depth = 0; depth <= MAX_DRAFTS; depth++) {
            tokens += pow(t.chance, depth);
            best = fmax(best, tokens / step_cost(t, depth));
        }
        if (i % 4 == 3) {
            simulate_copies(&c, (text){1.1, 1, t.chance}, 500);
            simulate_copies(&c, t, 500);
        }
        const double share = simulate_copies(&c, t, 1000) / best;
        ck_assert_msg(share > 0.93, "%.3f of the best, with rows of %.2f steps that hold %.2f", share,
                      t.row_cost, t.chance);
    }
}
END_TEST

START_TEST(a_good_head_is_preferred_to_a_short_match_and_not_to_a_long_one) {
    copier c = {.random = 4};
    simulate_copies(&c, (text){0.2, 1, 0.5}, 500);
    simulate_copies(&c, (text){0.2, 1, 1}, 50);
    simulate(&c.policy, (world){0.25, 0.9, 0}, 1, MAX_MTP_DRAFTS, 500, &c.random);
    const draft_policy *p = &c.policy;
    ck_assert_int_gt(draft_policy_choose_copy(p, (copy_offer){1, SHORTEST_MATCH, MAX_DRAFTS, 0}), 0);
    ck_assert_int_eq(draft_policy_choose_copy(p, (copy_offer){1, SHORTEST_MATCH, MAX_DRAFTS, MAX_MTP_DRAFTS}),
                     0);
    ck_assert_int_eq(draft_policy_choose_copy(p, (copy_offer){1, LONGEST_MATCH, MAX_DRAFTS, MAX_MTP_DRAFTS}),
                     MAX_DRAFTS);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("draft policy");
    TCase *tests = tcase_create("draft policy");
    tcase_set_timeout(tests, 300);
    tcase_add_test(tests, drafts_that_never_hold_cost_under_two_percent);
    tcase_add_test(tests, it_finds_nearly_the_best_depth_and_follows_a_change);
    tcase_add_test(tests, copies_never_cost_more_than_a_percent);
    tcase_add_test(tests, long_copies_gain_nearly_all_they_can_and_follow_a_change_of_cost);
    tcase_add_test(tests, a_good_head_is_preferred_to_a_short_match_and_not_to_a_long_one);
    suite_add_tcase(suite, tests);
    return suite;
}

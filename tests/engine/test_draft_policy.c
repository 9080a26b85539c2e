/* The choice of depth, in simulated machines whose best depth is known. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "engine/draft_policy.h"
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

Suite *test_suite(void) {
    Suite *suite = suite_create("draft policy");
    TCase *tests = tcase_create("draft policy");
    tcase_set_timeout(tests, 300);
    tcase_add_test(tests, drafts_that_never_hold_cost_under_two_percent);
    tcase_add_test(tests, it_finds_nearly_the_best_depth_and_follows_a_change);
    suite_add_tcase(suite, tests);
    return suite;
}

#include "engine/draft_policy.h"

#include "base/arith.h"

enum {
    MEAN_CYCLES = 8,     /* that a cost is the mean of */
    CHOICES_A_TRIAL = 8, /* at the most */
};

#define FADING 0.98       /* of the counts of drafts, in each cycle */
#define TRIAL_SHARE 0.004 /* of the time, that trials may lose */
#define UNTRIED_COST 0.25 /* of one more draft, in plain steps, until it has been timed */
#define PRIOR_HELD 0.5    /* of one imagined draft */

#define FORCED_FADING 0.9
#define MOST_FORCED_MISSES 0.25

/* For each user. */
static double expected_tokens(const draft_policy *p, int depth) {
    double tokens = 1, all_hold = 1;
    for (int i = 0; i < depth; i++) {
        all_hold *= (p->held[i] + PRIOR_HELD) / (p->tried[i] + 1);
        tokens += all_hold;
    }
    return tokens;
}

/* 0 for a depth more than one beyond those that have been timed. */
static double tokens_a_second(const draft_policy *p, int users, int depth) {
    const cycle_cost *cost = p->cost[users - 1];
    double seconds = cost[depth].seconds;
    if (seconds == 0 && depth > 0 && cost[depth - 1].seconds > 0)
        seconds = cost[depth - 1].seconds + UNTRIED_COST * cost[0].seconds;
    return seconds > 0 ? users * expected_tokens(p, depth) / seconds : 0;
}

int draft_policy_choose(draft_policy *p, int users, int most) {
    p->best = 0;
    for (int depth = 1; depth <= most; depth++)
        if (tokens_a_second(p, users, depth) > tokens_a_second(p, users, p->best)) p->best = depth;
    if (++p->choices % CHOICES_A_TRIAL != 0 || p->trial_seconds <= 0 || most == 0) return p->best;
    const bool deeper = p->best == 0 || (p->best < most && p->choices / CHOICES_A_TRIAL % 2 == 0);
    return p->best + (deeper ? 1 : -1);
}

/* The first cycle of a kind is not timed, since a GPU captures its graph then. Nor may one stall count for
 * much. */
static void learn_cost(cycle_cost *cost, double seconds) {
    if (cost->seconds > 0) seconds = MIN_OF(seconds, 2 * cost->seconds);
    if (cost->cycles > 0) cost->seconds += (seconds - cost->seconds) / cost->cycles;
    cost->cycles = MIN_OF(cost->cycles + 1, MEAN_CYCLES);
}

void draft_policy_learn(draft_policy *p, int users, int depth, double seconds, const int *accepted) {
    int tokens = users;
    for (int i = 0; i < MAX_MTP_DRAFTS; i++) {
        p->tried[i] *= FADING;
        p->held[i] *= FADING;
        for (int user = 0; user < users && i < depth; user++) {
            p->tried[i] += accepted[user] >= i;
            p->held[i] += accepted[user] > i;
            tokens += accepted[user] > i;
        }
    }

    /* Time saved up while trials were free must not pay for a run of dear ones. */
    const double best_rate = tokens_a_second(p, users, p->best);
    p->trial_seconds = MIN_OF(p->trial_seconds + TRIAL_SHARE * seconds, seconds);
    if (depth != p->best && best_rate > 0) p->trial_seconds -= MAX_OF(seconds - tokens / best_rate, 0);
    learn_cost(&p->cost[users - 1][depth], seconds);
}

bool draft_policy_trusts_forced(const draft_policy *p) {
    return p->forced_miss_rate <= MOST_FORCED_MISSES;
}

void draft_policy_learn_forced(draft_policy *p, bool held) {
    p->forced_miss_rate = FORCED_FADING * p->forced_miss_rate + (1 - FORCED_FADING) * !held;
}

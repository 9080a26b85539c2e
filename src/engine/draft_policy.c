#include "engine/draft_policy.h"

#include "base/arith.h"
#include "engine/lookup.h"

enum {
    MEAN_CYCLES = 8,     /* that a cost is the mean of */
    CHOICES_A_TRIAL = 8, /* at the most */
};

#define FADING 0.98       /* of the counts of drafts, in each cycle */
#define TRIAL_SHARE 0.004 /* of the time, that trials may lose */
#define UNTRIED_COST 0.25 /* of one more draft, in plain steps, until it has been timed */
#define PRIOR_HELD 0.5    /* of one imagined draft */

/* Counts of copied tokens fade faster at a miss, so that trust is soon lost when the copying is over. */
#define HIT_FADING 0.99
#define MISS_FADING 0.85
#define PRIOR_FOLLOWED 2.0  /* imagined tokens in each class */
#define EVEN_ODDS_MATCH 6.0 /* the length at which half of those hold */

#define LEAST_GAIN 1.06 /* that a copy must promise, since its chances are only estimates */

#define TIMED_ROW_FADING 0.9  /* of the cost of rows, at a step with drafts */
#define IDLE_ROW_FADING 0.997 /* and at one without */
#define MOST_ROW_COST 1.5     /* in plain steps: more than that is a stall */

#define FORCED_FADING 0.9
#define MOST_FORCED_MISSES 0.25

/* ---- The MTP head */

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

static int best_depth(const draft_policy *p, int users, int most) {
    int best = 0;
    for (int depth = 1; depth <= most; depth++)
        if (tokens_a_second(p, users, depth) > tokens_a_second(p, users, best)) best = depth;
    return best;
}

int draft_policy_choose(draft_policy *p, int users, int most) {
    p->best = best_depth(p, users, most);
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

/* ---- Copies */

static int class_of(int match) {
    static const int shortest[MATCH_CLASSES] = {SHORTEST_MATCH, 4, 5, 6, 8, 12, 20, LONGEST_MATCH};
    int index = MATCH_CLASSES - 1;
    while (index > 0 && match < shortest[index]) index--;
    return index;
}

static double chance_after(const draft_policy *p, int match) {
    const double prior = match / (match + EVEN_ODDS_MATCH);
    const int index = class_of(match);
    return (p->foretold[index] + PRIOR_FOLLOWED * prior) / (p->followed[index] + PRIOR_FOLLOWED);
}

/* As the timed rows fade, the one imagined row makes rows look cheaper, until they are tried again. So that
 * this risks little, a step has at most about twice as many drafts as have been timed lately. */
int draft_policy_choose_copy(const draft_policy *p, copy_offer offer) {
    const int users = offer.users;
    const double plain_seconds = p->cost[users - 1][0].seconds;
    if (plain_seconds == 0) return 0;
    const row_cost *cost = &p->row_cost[users - 1];
    const double row_steps = (cost->plain_steps + UNTRIED_COST / users) / (cost->rows + 1);
    const int most = MIN_OF(offer.most, 1 + (int)(2 * cost->rows / users));

    double best_rate = LEAST_GAIN * tokens_a_second(p, users, best_depth(p, users, offer.head_most));
    double tokens = 1, all_hold = 1;
    int best = 0;
    for (int depth = 1; depth <= most; depth++) {
        all_hold *= chance_after(p, MIN_OF(offer.match + depth - 1, LONGEST_MATCH));
        tokens += all_hold;
        const double rate = users * tokens / (plain_seconds * (1 + users * depth * row_steps));
        if (rate <= best_rate) continue;
        best_rate = rate;
        best = depth;
    }
    return best;
}

void draft_policy_learn_copy(draft_policy *p, int match, bool held) {
    const double fading = held ? HIT_FADING : MISS_FADING;
    const int index = class_of(match);
    p->followed[index] = fading * p->followed[index] + 1;
    p->foretold[index] = fading * p->foretold[index] + held;
}

/* As with cycles, the first step of each size is not timed. */
void draft_policy_learn_rows(draft_policy *p, int users, int drafts, double seconds) {
    row_cost *cost = &p->row_cost[users - 1];
    const double plain_seconds = p->cost[users - 1][0].seconds;
    const bool timed = drafts > 0 && plain_seconds > 0 && (cost->seen >> drafts & 1);
    cost->seen |= 1u << drafts;
    cost->rows *= timed ? TIMED_ROW_FADING : IDLE_ROW_FADING;
    cost->plain_steps *= timed ? TIMED_ROW_FADING : IDLE_ROW_FADING;
    if (!timed) return;
    cost->rows += drafts;
    cost->plain_steps += MIN_OF(MAX_OF(seconds / plain_seconds - 1, 0), MOST_ROW_COST * drafts);
}

/* ---- Forced text */

bool draft_policy_trusts_forced(const draft_policy *p) {
    return p->forced_miss_rate <= MOST_FORCED_MISSES;
}

void draft_policy_learn_forced(draft_policy *p, bool held) {
    p->forced_miss_rate = FORCED_FADING * p->forced_miss_rate + (1 - FORCED_FADING) * !held;
}

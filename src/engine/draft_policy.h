/* draft_policy.h - how many tokens to draft, going by what drafts have cost and gained. It reads no clock.
 *
 * A cycle drafts `depth` tokens for each of a few users, and checks them in one step. The best depth gives
 * the most tokens a second, and is often 0: where fetching experts dominates, a row costs nearly a step. Old
 * evidence fades, and a small share of the time goes to trying the depths next to the best. */
#ifndef SLUICE_ENGINE_DRAFT_POLICY_H
#define SLUICE_ENGINE_DRAFT_POLICY_H

#include "runtime/plan.h"

typedef struct {
    double seconds; /* a running mean; 0 until known */
    int cycles;
} cycle_cost;

/* Starts as {0}. */
typedef struct {
    cycle_cost cost[MAX_DRAFTING][MAX_MTP_DRAFTS + 1]; /* [users - 1][depth] */
    /* Drafts that were checked, all before them having held, and those of them that held too. */
    double tried[MAX_MTP_DRAFTS], held[MAX_MTP_DRAFTS];
    double forced_miss_rate; /* of guesses at text that a grammar forces, lately */
    double trial_seconds;    /* that trials may still lose */
    unsigned choices;
    int best; /* at the latest choice */
} draft_policy;

/* From 0 to `most`. */
int draft_policy_choose(draft_policy *p, int users, int most);

/* Reports the cycle that followed. `accepted` has each user's count of drafts that held. */
void draft_policy_learn(draft_policy *p, int users, int depth, double seconds, const int *accepted);

/* Forced text costs nothing to draft, but the model may spell it with other tokens, and the rows are then
 * wasted. So it is drafted only while the guesses mostly hold. */
bool draft_policy_trusts_forced(const draft_policy *p);
void draft_policy_learn_forced(draft_policy *p, bool held);

#endif

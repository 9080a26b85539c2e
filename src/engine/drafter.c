#include "engine/drafter.h"

#include "base/arith.h"
#include "base/clock.h"

static int choose_depth(drafter *d, const draft_candidate *candidates, int count) {
    int most = MIN_OF(d->most, DECODE_ROWS / count - 1);
    for (const draft_candidate *c = candidates; c < candidates + count; c++) {
        most = MIN_OF(most, c->room);
        if (sequence_reserve(c->sequence, 1 + most, NULL) != SLUICE_OK) return 0;
    }
    return d->automatic ? draft_policy_choose(&d->policy, count, most) : most;
}

/* False unless every sequence got a draft. */
static bool run_round(const draft_candidate *candidates, int round, draft_slot *slots, int count) {
    for (int i = 0; i < count; i++) {
        const sequence *s = candidates[i].sequence;
        slots[i].sampling = sampler_draw(s->sampler, s->length + 1 + round);
    }
    bool all = stage_draft(candidates->sequence->stage, round, slots, count, NULL) == SLUICE_OK;
    for (int i = 0; i < count; i++) {
        sequence *s = candidates[i].sequence;
        all &= slots[i].token >= 0;
        if (slots[i].token >= 0) s->drafts[s->draft_count++] = slots[i].token;
    }
    return all;
}

void drafter_draft(drafter *d, const draft_candidate *candidates, int count) {
    d->users = 0;
    if (d->most == 0 || count == 0 || count > MAX_DRAFTING) return;
    const double start = clock_seconds();
    d->users = count;
    d->depth = choose_depth(d, candidates, count);

    draft_slot slots[MAX_DRAFTING];
    for (int i = 0; i < count; i++) {
        const draft_candidate *c = &candidates[i];
        slots[i] = (draft_slot){.sequence = c->sequence->number,
                                .position = c->sequence->length - 1,
                                .row = c->row,
                                .token = c->token};
    }
    for (int round = 0; round < d->depth && run_round(candidates, round, slots, count);) round++;
    d->seconds = clock_seconds() - start;
}

/* Only a step that checked just what was drafted, for just those users, is a cycle. If the draft layer
 * failed, its drafts count as rejected. */
void drafter_learn(drafter *d, const batch *b, const segment_commit *commits, double seconds) {
    if (!d->automatic || b->segments != d->users) return;
    int accepted[MAX_DRAFTING];
    for (int i = 0; i < b->segments; i++) {
        const batch_segment *s = &b->segment[i];
        if (s->count != 1 + s->drafts || s->drafts > d->depth) return;
        accepted[i] = MAX_OF(commits[i].kept - 1, 0);
    }
    draft_policy_learn(&d->policy, d->users, d->depth, d->seconds + seconds, accepted);
}

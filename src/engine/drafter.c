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
static bool run_round(drafter *d, const draft_candidate *candidates, model_drafts *drafts) {
    int32_t picks[MAX_DRAFTING * MAX_EXPERTS_USED];
    model_drafts round = *drafts;
    if (d->routes) round.forced_picks = routes_for_drafts(d->routes, drafts->count, picks);
    for (int i = 0; i < drafts->count; i++) {
        const sequence *s = candidates[i].sequence;
        drafts->guess[i].sampling = sampler_draw(s->sampler, s->length + 1 + drafts->round);
    }
    bool all = model_draft(candidates->sequence->model, &round, NULL) == SLUICE_OK;
    for (int i = 0; i < drafts->count; i++) {
        sequence *s = candidates[i].sequence;
        all &= drafts->guess[i].token >= 0;
        if (drafts->guess[i].token >= 0) s->drafts[s->draft_count++] = drafts->guess[i].token;
    }
    return all;
}

void drafter_guess(drafter *d, const draft_candidate *candidates, int count) {
    d->users = 0;
    if (d->most == 0 || count == 0 || count > MAX_DRAFTING) return;
    const double start = clock_seconds();
    d->users = count;
    d->depth = choose_depth(d, candidates, count);

    model_guess guesses[MAX_DRAFTING];
    for (int i = 0; i < count; i++) {
        const draft_candidate *c = &candidates[i];
        guesses[i] = (model_guess){.sequence = c->sequence->number,
                                   .position = c->sequence->length - 1,
                                   .row = c->row,
                                   .token = c->token};
    }
    model_drafts drafts = {.count = count, .guess = guesses};
    while (drafts.round < d->depth && run_round(d, candidates, &drafts)) drafts.round++;
    d->seconds = clock_seconds() - start;
}

/* Only a step that checked just what was drafted, for just those users, is a cycle. If the draft block
 * failed, its drafts count as rejected. */
void drafter_learn(drafter *d, const model_batch *batch, double seconds) {
    if (!d->automatic || batch->segments != d->users) return;
    int accepted[MAX_DRAFTING];
    for (int i = 0; i < batch->segments; i++) {
        const model_segment *s = &batch->segment[i];
        if (s->count != 1 + s->drafts || s->drafts > d->depth) return;
        accepted[i] = MAX_OF(s->kept - 1, 0);
    }
    draft_policy_learn(&d->policy, d->users, d->depth, d->seconds + seconds, accepted);
}

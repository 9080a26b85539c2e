/* turns.c - prompts and replies take turns.
 *
 *     prompts   | layers 0-6 |         | layers 7-13 |         | ... | 44 |
 *     replies                | x x x x |             | x x x x |
 *
 * A long prefill step pauses between layers, and is not cut into shorter steps: each of those would read, or
 * fetch, every expert again. */
#include "base/arith.h"
#include "base/clock.h"
#include "engine/engine.h"

/* Replies get a step after each turn of the prompts, and more until they have had this share of its time. */
#define REPLY_SHARE (1.0 / 3)

typedef struct {
    int count;
    request *request[SLUICE_MAX_PARALLEL];
} request_list;

/* ---- Making up a step */

static uint64_t by_last_step(const request *r) {
    return r->last_step;
}

static uint64_t by_pending(const request *r) {
    return (uint64_t)request_pending(r);
}

static void sort_requests(request_list *list, uint64_t key(const request *)) {
    for (int i = 1; i < list->count; i++) {
        request *r = list->request[i];
        int at = i;
        for (; at > 0 && key(list->request[at - 1]) > key(r); at--) list->request[at] = list->request[at - 1];
        list->request[at] = r;
    }
}

/* The requests that want a step of one kind. If one step cannot sample for them all, those that have
 * waited longest. */
static request_list ready_requests(const sluice_engine *e, bool decode) {
    request_list list = {0};
    for (int i = 0; i < e->info.parallel; i++) {
        request *r = e->scheduler.running[i];
        if (r && !r->ended && request_is_decoding(r) == decode) list.request[list.count++] = r;
    }
    sort_requests(&list, by_last_step);
    list.count = MIN_OF(list.count, DECODE_ROWS);
    return list;
}

/* Shares the rows evenly, so that a short prompt is not held up by a long one. The shortest are served
 * first, and what they leave goes to the others. */
static void make_step(sluice_engine *e, request_list *ready, bool decode, request_step *out) {
    model_batch *batch = &out->batch;
    *batch = (model_batch){.decode = decode, .segment = out->segment};
    int rows = decode ? DECODE_ROWS : e->plan.limits.step_rows, drafting = 0;
    e->scheduler.steps++;
    sort_requests(ready, by_pending);
    for (int i = 0; i < ready->count; i++) {
        request *r = ready->request[i];
        if (r->sequence->draft_count > 0 && ++drafting > MAX_DRAFTING) r->sequence->draft_count = 0;
        const int share = MIN_OF(request_pending(r), rows / (ready->count - i));
        if (share == 0 || !request_segment(r, share, &out->segment[batch->segments])) continue;
        out->owner[batch->segments++] = r;
        r->last_step = e->scheduler.steps;
        rows -= share;
    }
}

/* Hands out the results of a step that has ended with `status`. Returns the seconds that the model took. */
static double conclude(sluice_engine *e, request_step *s, sluice_status status, sluice_error *err) {
    for (int i = 0, row = 0; i < s->batch.segments && status == SLUICE_OK; row += s->segment[i++].count)
        request_take(s->owner[i], &s->segment[i], row);
    const double start = clock_seconds();
    if (status == SLUICE_OK) status = model_settle(e->model, &s->batch, err);
    const double seconds = clock_seconds() - start;
    for (int i = 0; i < s->batch.segments; i++) {
        if (status == SLUICE_OK)
            request_settle(s->owner[i], &s->segment[i]);
        else
            request_fail(s->owner[i], err);
    }
    return seconds;
}

/* ---- Replies */

static void guess_ahead(sluice_engine *e, const request_step *s) {
    draft_candidate candidates[DECODE_ROWS];
    int count = 0;
    for (int i = 0, row = 0; i < s->batch.segments; row += s->segment[i++].count) {
        const model_segment *segment = &s->segment[i];
        const request *r = s->owner[i];
        if (r->ended || !segment->sampling || segment->kept == 0) continue;
        candidates[count++] = (draft_candidate){.sequence = r->sequence,
                                                .row = row + segment->kept - 1,
                                                .token = segment->next,
                                                .room = r->max_tokens - r->result.reply_tokens - 1};
    }
    drafter_guess(&e->scheduler.drafter, candidates, count);
}

static void run_replies(sluice_engine *e, request_list *ready) {
    request_step s;
    make_step(e, ready, true, &s);
    if (s.batch.segments == 0) return;
    s.batch.interlude = e->scheduler.prompts.batch.paused;

    sluice_error err;
    const double start = clock_seconds();
    const sluice_status status = model_step(e->model, &s.batch, &err);
    double seconds = clock_seconds() - start;
    seconds += conclude(e, &s, status, &err);
    if (status != SLUICE_OK) return;
    drafter_learn(&e->scheduler.drafter, &s.batch, seconds);
    guess_ahead(e, &s);
}

/* ---- Prompts */

/* Layers differ, so the pieces start at one layer and at most double. */
static sluice_status run_layers(model *m, model_batch *batch, double turn_seconds, sluice_error *err) {
    const double end = clock_seconds() + turn_seconds;
    for (batch->pause_after = 1; batch->pause_after > 0;) {
        const double start = clock_seconds();
        TRY(model_step(m, batch, err));
        const double now = clock_seconds();
        if (!batch->paused || now >= end) break;
        batch->pause_after = (int)(batch->pause_after * MIN_OF((end - now) / (now - start), 2));
    }
    return SLUICE_OK;
}

static void run_prompts(sluice_engine *e, request_list *ready, double turn_seconds) {
    request_step *s = &e->scheduler.prompts;
    if (!s->batch.paused) make_step(e, ready, false, s);
    if (s->batch.segments == 0) return;
    sluice_error err;
    const sluice_status status = run_layers(e->model, &s->batch, turn_seconds, &err);
    if (!s->batch.paused) conclude(e, s, status, &err);
}

void scheduler_take_turn(sluice_engine *e, bool replies_may_grow) {
    scheduler *s = &e->scheduler;
    request_list prompts = ready_requests(e, false), replies = ready_requests(e, true);
    const bool replying = replies.count > 0 && replies_may_grow;
    const double start = clock_seconds();
    if (prompts.count > 0 && (!replying || s->owed_seconds < 0)) {
        run_prompts(e, &prompts, replying ? s->shared_turn_seconds : s->lone_turn_seconds);
        s->owed_seconds = REPLY_SHARE * MIN_OF(clock_seconds() - start, s->shared_turn_seconds);
    } else if (replying) {
        run_replies(e, &replies);
        s->owed_seconds -= clock_seconds() - start;
    }
}

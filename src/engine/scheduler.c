/* scheduler.c - requests join and leave.
 *
 * Running requests share the cache's pages, which hold at least one whole context. A request waits in the
 * queue until there are pages for its prompt. If replies then outgrow them, the youngest is preempted: it
 * goes back to the queue, and later runs its tokens again. So the oldest always goes on, and no page is ever
 * lacking.
 *
 * Callbacks may submit and cancel. So cancelling only marks a request, submitting only appends to the
 * queue, and a request is taken out of every list before it is closed. */
#include "base/arith.h"
#include "base/sized.h"
#include "engine/engine.h"

/* A reply's tokens are about this far apart while a prompt is read. */
#define SHARED_SLICE_SECONDS 0.1
/* With no reply waiting, pausing serves only to notice that a request has come or gone. */
#define LONE_SLICE_SECONDS 1.0

/* Tokens that a request may gain: in one slice, drafts included; and before it would be preempted. */
enum { SLICE_TOKENS = 2 * (1 + MAX_DRAFTS), ADMISSION_TOKENS = 256 };

/* How long a step with nothing else to do waits for the cache directory, and so may delay a new request. */
enum { IDLE_SAVE_WAIT_MS = 2 };

void scheduler_open(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    const int asked = e->options.draft;
    s->admission_tokens = ADMISSION_TOKENS;
    s->shared_slice_seconds = SHARED_SLICE_SECONDS;
    s->lone_slice_seconds = LONE_SLICE_SECONDS;
    s->drafter = (drafter){.most = asked == SLUICE_DRAFT_AUTO ? MAX_MTP_DRAFTS : MAX_OF(asked, 0),
                           .automatic = asked == SLUICE_DRAFT_AUTO};
}

static void queue_push(request_queue *queue, request *r) {
    r->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = r;
    queue->last = r;
}

static void queue_push_front(request_queue *queue, request *r) {
    r->next = queue->first;
    queue->first = r;
    if (!queue->last) queue->last = r;
}

static request *queue_pop(request_queue *queue) {
    request *r = queue->first;
    if (r) queue->first = r->next;
    if (!queue->first) queue->last = NULL;
    return r;
}

static request *find_request(const sluice_engine *e, uint64_t id) {
    const scheduler *s = &e->scheduler;
    for (int i = 0; i < e->info.parallel; i++)
        if (s->running[i] && s->running[i]->id == id) return s->running[i];
    request *r = s->queue.first;
    while (r && r->id != id) r = r->next;
    return r;
}

static bool has_requests(const sluice_engine *e) {
    for (int i = 0; i < e->info.parallel; i++)
        if (e->scheduler.running[i]) return true;
    return e->scheduler.queue.first != NULL;
}

void scheduler_count(const sluice_engine *e, int *running, int *waiting) {
    *running = *waiting = 0;
    for (int i = 0; i < e->info.parallel; i++) *running += e->scheduler.running[i] != NULL;
    for (const request *r = e->scheduler.queue.first; r; r = r->next) ++*waiting;
}

/* ---- Joining and leaving */

sluice_status sluice_submit(sluice_engine *engine, const sluice_request *options, uint64_t *id,
                            sluice_error *err) {
    scheduler *s = &engine->scheduler;
    if (s->closing) return FAIL(err, SLUICE_E_CANCELLED, "the engine is closing");
    TRY(stage_outcome(engine->stage, SLUICE_OK, NULL, err));
    request *r;
    TRY(request_open(&r, engine->file, &engine->encoder, engine->info.context, options, err));
    r->id = ++s->last_id;
    queue_push(&s->queue, r);
    if (id) *id = r->id;
    return SLUICE_OK;
}

void sluice_cancel(sluice_engine *engine, uint64_t id) {
    request *r = find_request(engine, id);
    if (r) request_cancel(r);
}

static int pages_for(const request *r, int more_tokens) {
    const int most = r->result.prompt_tokens + r->max_tokens;
    return CEIL_DIV(MIN_OF((int)r->tokens.count + more_tokens, most), PAGE_TOKENS);
}

/* Negative if they are short. What the prefix cache holds is as good as free, but for the page that it needs
 * while a sequence resumes. */
static int pages_left(const sluice_engine *e, int more_tokens) {
    int left = e->pages.count - (e->prefixes.cache != NULL);
    for (int i = 0; i < e->info.parallel; i++)
        if (e->scheduler.running[i]) left -= pages_for(e->scheduler.running[i], more_tokens);
    return left;
}

static void admit_queued(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    const int more_tokens = SLICE_TOKENS + s->admission_tokens;
    for (int i = 0; i < e->info.parallel && s->queue.first; i++) {
        if (s->running[i]) continue;
        if (pages_for(s->queue.first, more_tokens) > pages_left(e, more_tokens)) return;
        s->running[i] = queue_pop(&s->queue);
        request_start(s->running[i], &e->sequences[i], &e->prefixes);
    }
}

/* Returns whether the replies now have room. None leaves during a paused step, which may be using its pages.
 */
static bool make_room(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    while (pages_left(e, SLICE_TOKENS) < 0) {
        request **youngest = NULL;
        for (request **r = s->running; r < s->running + e->info.parallel; r++)
            if (*r && (!youngest || (*r)->id > (*youngest)->id)) youngest = r;
        if (!youngest || s->prompts.paused_at) return false;
        request_preempt(*youngest);
        queue_push_front(&s->queue, *youngest);
        *youngest = NULL;
    }
    return true;
}

static bool is_in_paused_step(const scheduler *s, const request *r) {
    for (int i = 0; s->prompts.paused_at && i < s->prompts.batch.segments; i++)
        if (s->prompts.owner[i] == r) return true;
    return false;
}

/* A paused step goes on while anyone wants it. Otherwise its sequences, half way through it, are emptied. */
static void abandon_unwanted_step(sluice_engine *e) {
    request_step *paused = &e->scheduler.prompts;
    if (!paused->paused_at) return;
    for (int i = 0; i < paused->batch.segments; i++)
        if (!paused->owner[i]->ended) return;
    for (int i = 0; i < paused->batch.segments; i++) sequence_truncate(paused->owner[i]->sequence, 0);
    paused->paused_at = 0;
    stage_abandon_prefill(e->stage);
}

static void close_ended(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    request_queue ended = {0}, waiting = {0};
    abandon_unwanted_step(e);
    for (int i = 0; i < e->info.parallel; i++) {
        if (!s->running[i] || !s->running[i]->ended || is_in_paused_step(s, s->running[i])) continue;
        queue_push(&ended, s->running[i]);
        s->running[i] = NULL;
    }
    for (request *r; (r = queue_pop(&s->queue)) != NULL;) queue_push(r->ended ? &ended : &waiting, r);
    s->queue = waiting;
    for (request *r; (r = queue_pop(&ended)) != NULL;) request_close(r);
}

void scheduler_close(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    s->closing = true;
    for (int i = 0; i < e->info.parallel; i++)
        if (s->running[i]) request_cancel(s->running[i]);
    for (request *r = s->queue.first; r; r = r->next) request_cancel(r);
    close_ended(e);
}

sluice_status scheduler_lend(sluice_engine *e, sequence **out, sluice_error *err) {
    if (has_requests(e)) return FAIL(err, SLUICE_E_ARGUMENT, "the engine has requests: let them end first");
    *out = &e->sequences[0];
    return SLUICE_OK;
}

static void fail_all(scheduler *s, int sequences, const sluice_error *cause) {
    for (int i = 0; i < sequences; i++)
        if (s->running[i]) request_fail(s->running[i], cause);
    for (request *r = s->queue.first; r; r = r->next) request_fail(r, cause);
}

bool sluice_engine_step(sluice_engine *engine) {
    close_ended(engine);
    admit_queued(engine);
    scheduler_run_slice(engine, make_room(engine));
    if (engine->stage->failure.status != SLUICE_OK)
        fail_all(&engine->scheduler, engine->info.parallel, &engine->stage->failure);
    close_ended(engine);
    const bool busy = has_requests(engine);
    prefix_disk *disk = engine->prefixes.disk;
    const bool saving = disk && prefix_disk_save(disk, busy ? 0 : IDLE_SAVE_WAIT_MS);
    return busy || saving;
}

/* ---- The blocking form */

typedef struct {
    bool (*on_event)(void *user, const sluice_event *event);
    void *user;
    bool done;
    sluice_error error;
} waiter;

static bool watch_event(void *user, const sluice_event *event) {
    waiter *w = user;
    if (event->kind == SLUICE_EVENT_DONE) {
        w->done = true;
        w->error = event->result->error;
    }
    return !w->on_event || w->on_event(w->user, event);
}

sluice_status sluice_generate(sluice_engine *engine, const sluice_request *options, sluice_error *err) {
    sluice_request watched;
    TRY(READ_SIZED(sluice_request, &watched, options, err));
    waiter w = {.on_event = watched.on_event, .user = watched.user};
    watched.size = sizeof watched;
    watched.on_event = watch_event;
    watched.user = &w;
    TRY(sluice_submit(engine, &watched, NULL, err));
    while (!w.done) sluice_engine_step(engine);
    while (!has_requests(engine) && sluice_engine_step(engine)) continue; /* saving */
    if (err && w.error.status != SLUICE_OK) *err = w.error;
    return w.error.status;
}

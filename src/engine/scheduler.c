/* scheduler.c - decides which requests share each step.
 *
 * A step is of one kind: a prompt's last token and the drawn tokens always go through decode steps, and the
 * rest of it through prefill steps. Within a kind a row's bits do not depend on the other rows, so a reply
 * depends neither on its company nor on where its prompt was cut or resumed.
 *
 * Callbacks may submit and cancel. So cancelling only marks a request, submitting only appends to the
 * queue, and a request is taken out of every list before it is closed. */
#include "engine/engine.h"

#include "base/arith.h"
#include "engine/sized.h"

/* The most rows of a prefill step that keeps a reply waiting. Longer steps are more efficient. */
enum { SHARED_PREFILL_ROWS = 1024 };

/* How long a step with nothing else to do waits for the cache directory, and so may delay a new request. */
enum { IDLE_SAVE_WAIT_MS = 2 };

typedef struct {
    int count;
    request *request[SLUICE_MAX_PARALLEL];
} request_list;

static void queue_push(request_queue *queue, request *r) {
    r->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = r;
    queue->last = r;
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
    request *r;
    TRY(request_open(&r, engine->file, engine->info.context, options, err));
    r->id = ++s->last_id;
    queue_push(&s->queue, r);
    if (id) *id = r->id;
    return SLUICE_OK;
}

void sluice_cancel(sluice_engine *engine, uint64_t id) {
    request *r = find_request(engine, id);
    if (r) request_cancel(r);
}

static void admit_queued(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    for (int i = 0; i < e->info.parallel && s->queue.first; i++) {
        if (s->running[i]) continue;
        s->running[i] = queue_pop(&s->queue);
        request_start(s->running[i], &e->sequences[i], &e->prefixes);
    }
}

static void close_ended(sluice_engine *e) {
    scheduler *s = &e->scheduler;
    request_queue ended = {0}, waiting = {0};
    for (int i = 0; i < e->info.parallel; i++) {
        if (!s->running[i] || !s->running[i]->ended) continue;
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

/* ---- Steps */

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
static request_list ready_requests(const sluice_engine *e, bool replying) {
    request_list list = {0};
    for (int i = 0; i < e->info.parallel; i++) {
        request *r = e->scheduler.running[i];
        if (r && !r->ended && request_is_decoding(r) == replying) list.request[list.count++] = r;
    }
    sort_requests(&list, by_last_step);
    list.count = MIN_OF(list.count, DECODE_ROWS);
    return list;
}

/* Shares `rows` evenly, so that a short prompt is not held up by a long one. The shortest are served
 * first, and what they leave goes to the others. */
static void run_step(sluice_engine *e, request_list *ready, bool decode, int rows) {
    model_segment segments[DECODE_ROWS];
    request *owners[DECODE_ROWS];
    int count = 0;
    e->scheduler.steps++;
    sort_requests(ready, by_pending);
    for (int i = 0; i < ready->count; i++) {
        request *r = ready->request[i];
        const int share = MIN_OF(request_pending(r), rows / (ready->count - i));
        if (share == 0 || !request_segment(r, share, &segments[count])) continue;
        owners[count++] = r;
        r->last_step = e->scheduler.steps;
        rows -= share;
    }
    if (count == 0) return;

    sluice_error err;
    model_batch batch = {.decode = decode, .segments = count, .segment = segments};
    const sluice_status status = model_step(e->model, &batch, &err);
    for (int i = 0, row = 0; i < count; row += segments[i++].count) {
        if (status == SLUICE_OK)
            request_advance(owners[i], &segments[i], row);
        else
            request_fail(owners[i], &err);
    }
}

bool sluice_engine_step(sluice_engine *engine) {
    scheduler *s = &engine->scheduler;
    close_ended(engine);
    admit_queued(engine);
    request_list prompts = ready_requests(engine, false), replies = ready_requests(engine, true);
    if (prompts.count > 0 && (s->prompts_turn || replies.count == 0)) {
        const int rows = engine->plan.limits.step_rows;
        run_step(engine, &prompts, false, replies.count > 0 ? MIN_OF(rows, SHARED_PREFILL_ROWS) : rows);
        s->prompts_turn = false;
    } else {
        run_step(engine, &replies, true, DECODE_ROWS);
        s->prompts_turn = true;
    }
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

/* exchange.c - the life of one request for a reply, on the HTTP thread.
 * An exchange lasts until its job has ended, so it can outlive its client. */
#include <stdio.h>

#include "base/clock.h"
#include "base/random.h"
#include "server/service.h"

typedef struct {
    service *service;
    http_call *call; /* NULL once the client has gone */
    task task;
    answer answer;
    job job;
    struct event *heartbeat;
    bool running;
    double arrived_at, queued_seconds;
} exchange;

static void exchange_free(exchange *x) {
    if (x->heartbeat) event_free(x->heartbeat);
    answer_free(&x->answer);
    task_free(&x->task);
    free(x);
}

static void on_gone(void *user) {
    exchange *x = user;
    x->call = NULL;
    worker_cancel(&x->job);
}

/* ---- Streaming */

static void send_piece(exchange *x) {
    evtimer_add(x->heartbeat, &(struct timeval){.tv_sec = HEARTBEAT_SECONDS});
    http_stream(x->call, &x->answer.out, false);
    buffer_truncate(&x->answer.out, 0);
}

static void on_heartbeat(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    exchange *x = user;
    if (!x->call) return;
    x->task.api->stream_heartbeat(&x->answer);
    send_piece(x);
}

static void on_event(void *user, const sluice_event *event) {
    exchange *x = user;
    if (event->kind == SLUICE_EVENT_PROMPT) {
        x->running = true;
        x->queued_seconds = clock_seconds() - x->arrived_at;
        x->service->metrics.waiting--;
        x->service->metrics.running++;
    }
    if (x->call) answer_take(&x->answer, event);
}

/* ---- The end */

static const char *describe_end(const sluice_result *result) {
    switch (result->end) {
    case SLUICE_END_TURN: return "ended its turn";
    case SLUICE_END_CALLS: return "called tools";
    case SLUICE_END_STOP: return "met a stop string";
    case SLUICE_END_LENGTH: return "reached its limit";
    default: break;
    }
    if (result->error.status == SLUICE_E_CANCELLED) return "cancelled";
    /* A message about an argument may quote it. */
    return result->error.status == SLUICE_E_ARGUMENT ? "refused by the engine" : result->error.message;
}

static void log_result(const exchange *x, const sluice_result *r) {
    char speed[48] = "", drafts[64] = "", line[sizeof r->error.message + 256];
    if (r->reply_tokens > 1 && r->reply_seconds > 0) /* the first token comes with the prompt */
        snprintf(speed, sizeof speed, " at %.1f tok/s", (r->reply_tokens - 1) / r->reply_seconds);
    if (r->drafted_tokens > 0)
        snprintf(drafts, sizeof drafts, "; drafts %d of %d accepted", r->accepted_tokens, r->drafted_tokens);
    snprintf(line, sizeof line, "%s: prompt %d tokens, %d cached, in %.2f s; reply %d tokens%s%s; %s",
             x->task.api->name, r->prompt_tokens, r->cached_tokens, r->prompt_seconds, r->reply_tokens, speed,
             drafts, describe_end(r));
    x->service->options.on_log(line);
}

static void send_end(exchange *x, const sluice_result *result) {
    refusal why = {0};
    if (result->error.status == SLUICE_E_CANCELLED) /* and not by this client, which is still here */
        refuse(&why, STATUS_UNAVAILABLE, "the server is shutting down");
    else if (result->end == SLUICE_END_ERROR)
        refuse_error(&why, &result->error);

    if (why.status)
        answer_fail(&x->answer, &why);
    else
        answer_end(&x->answer, result);
    if (x->task.stream)
        http_stream(x->call, &x->answer.out, true);
    else
        http_reply(x->call, why.status ? why.status : STATUS_OK, "application/json", &x->answer.out);
}

static void on_pause(void *user, const sluice_result *result) {
    exchange *x = user;
    if (!result) {
        if (x->call && x->task.stream && (x->answer.out.size || x->answer.out.failed)) send_piece(x);
        return;
    }
    metrics *m = &x->service->metrics;
    --*(x->running ? &m->running : &m->waiting);
    metrics_count(m, result, x->queued_seconds);
    log_result(x, result);
    if (x->call) send_end(x, result);
    exchange_free(x);
}

const worker_listener exchange_listener = {.on_event = on_event, .on_pause = on_pause};

/* ---- The start */

static bool submit(exchange *x, const api *from, refusal *why) {
    service *s = x->service;
    sluice_engine_info engine;
    if (!routes_need_engine(s, &engine, why)) return false;
    if (s->metrics.running + s->metrics.waiting >= engine.parallel + MAX_WAITING) {
        why->code = "rate_limit_exceeded";
        refuse(why, STATUS_BUSY,
               "%d requests are waiting, which is the limit: try again, or raise --parallel", MAX_WAITING);
        return false;
    }
    if (!routes_read_task(s, x->call, from, engine.context, &x->task, why)) return false;
    x->heartbeat = evtimer_new(s->base, on_heartbeat, x);
    x->job = (job){.request = &x->task.request, .user = x};
    if (!x->heartbeat || !http_watch(x->call, on_gone, x))
        refuse_memory(why);
    else if (!worker_submit(s->worker, &x->job))
        refuse(why, STATUS_UNAVAILABLE, "the server is shutting down");
    return !why->status;
}

void exchange_start(service *s, http_call *call, const api *from) {
    refusal why = {0};
    exchange *x = calloc(1, sizeof *x);
    if (x)
        *x = (exchange){.service = s, .call = call, .arrived_at = clock_seconds()};
    else
        refuse_memory(&why);
    if (!x || !submit(x, from, &why)) {
        s->metrics.requests[OUTCOME_REFUSED]++;
        routes_refuse(call, from, &why);
        if (x) exchange_free(x);
        return;
    }
    s->metrics.waiting++;
    answer_begin(&x->answer, &x->task, s->options.model_name, random_next(&s->random));
    if (x->task.stream) send_piece(x);
}

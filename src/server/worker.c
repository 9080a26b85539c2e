#include "server/worker.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/clock.h"

/* How soon an idle engine notices `should_stop` or a look at the monitor, if no signal breaks its wait. */
enum { IDLE_WAIT_MS = 200 };

/* Describing an engine asks the GPU's driver, so it is not done at every step. */
#define DESCRIBE_SECONDS 1.0

struct worker {
    int eventfd; /* readable when a job has been submitted */
    monitor *monitor;
    logger *log;
    int most_requests;
    sluice_memory_plan plan; /* set before the worker is ready */

    pthread_mutex_t lock;
    worker_status status;
    sluice_error failure;
    int admitted; /* requests that are being parsed, and jobs */
    job *submitted, **submitted_end;

    /* The engine's thread's. */
    sluice_engine *engine;
    job *active;
    double described_at;
    int read_tokens, drawn_tokens; /* in this step */
};

sluice_status worker_open(worker **out, monitor *watcher, logger *log, int most_requests, sluice_error *err) {
    worker *w = *out = malloc(sizeof *w);
    if (!w) return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    *w = (worker){.eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                  .monitor = watcher,
                  .log = log,
                  .most_requests = most_requests,
                  .submitted_end = &w->submitted};
    pthread_mutex_init(&w->lock, NULL);
    return w->eventfd >= 0 ? SLUICE_OK
                           : FAIL(err, SLUICE_E_IO, "cannot make an eventfd: %s", strerror(errno));
}

void worker_close(worker *w) {
    if (!w) return;
    if (w->eventfd >= 0) close(w->eventfd);
    pthread_mutex_destroy(&w->lock);
    free(w);
}

/* With the lock held. */
static bool check_ready(const worker *w, refusal *why) {
    switch (w->status.state) {
    case WORKER_READY: return true;
    case WORKER_LOADING: refuse(why, STATUS_UNAVAILABLE, "the model is still loading"); break;
    case WORKER_STOPPED: refuse(why, STATUS_UNAVAILABLE, "the server is shutting down"); break;
    case WORKER_FAILED:
        refuse(why, STATUS_UNAVAILABLE, "the server has failed: %s", w->failure.message);
        break;
    }
    return false;
}

/* ---- The engine's thread: a job's end */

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

static void log_result(const worker *w, const job *j) {
    const sluice_result *r = &j->result;
    char speed[48] = "", drafts[64] = "", images[64] = "";
    if (r->encoded_images > 0)
        snprintf(images, sizeof images, "; %d image%s encoded in %.1f ms", r->encoded_images,
                 r->encoded_images == 1 ? "" : "s", 1000 * r->image_seconds);
    if (r->reply_tokens > 1 && r->reply_seconds > 0) /* the first token comes with the prompt */
        snprintf(speed, sizeof speed, " at %.1f tok/s", (r->reply_tokens - 1) / r->reply_seconds);
    if (r->drafted_tokens > 0)
        snprintf(drafts, sizeof drafts, "; drafts %d of %d accepted", r->accepted_tokens, r->drafted_tokens);
    logger_say(w->log, "%s: prompt %d tokens, %d cached, in %.2f s%s; reply %d tokens%s%s; %s", j->name,
               r->prompt_tokens, r->cached_tokens, r->prompt_seconds, images, r->reply_tokens, speed, drafts,
               describe_end(r));
}

/* After this the job is its owner's alone. */
static void end_job(worker *w, job *j) {
    job **link = &w->active;
    while (*link != j) link = &(*link)->next_active;
    *link = j->next_active;
    log_result(w, j);

    pthread_mutex_lock(&w->lock);
    if (j->result.end == SLUICE_END_ERROR && check_ready(w, &j->failure))
        refuse_error(&j->failure, &j->result.error);
    metrics *m = &w->status.metrics;
    --*(j->started ? &m->running : &m->waiting);
    metrics_count(m, &j->result, j->queued_seconds);
    w->admitted--;
    j->ended = true;
    eventfd_write(j->eventfd, 1);
    pthread_mutex_unlock(&w->lock);
}

/* An error waits for the end of the step, when the engine can be asked whether it has failed for good. */
static void take_result(worker *w, job *j, const sluice_result *result) {
    j->result = *result;
    j->done = true;
    if (j->failure.status) {
        j->result.end = SLUICE_END_ERROR;
        error_set(&j->result.error, SLUICE_E_MEMORY, "%s", j->failure.message);
    }
    if (result->end != SLUICE_END_ERROR || result->error.status == SLUICE_E_CANCELLED) end_job(w, j);
}

/* ---- The engine's thread: events */

/* In the queue an event is followed by what it points at: the top logprobs, the text and a terminator. */
static bool queue_event(worker *w, job *j, const sluice_event *event) {
    const size_t top_bytes = event->top_logprob_count * sizeof(sluice_logprob);
    pthread_mutex_lock(&w->lock);
    const bool first = j->queued.size == 0;
    buffer_append(&j->queued, (span){(const char *)event, sizeof *event});
    buffer_append(&j->queued, (span){(const char *)event->top_logprobs, top_bytes});
    buffer_append(&j->queued, (span){event->text.data, event->text.size});
    buffer_append_byte(&j->queued, '\0');
    const size_t bytes = j->queued.size + j->taken.size;
    const bool queued = !j->queued.failed;
    pthread_mutex_unlock(&w->lock);

    if (first) eventfd_write(j->eventfd, 1);
    if (queued && claim_try(&j->memory, bytes - MIN_OF(bytes, JOB_EVENT_BYTES))) return true;
    refuse(&j->failure, STATUS_UNAVAILABLE,
           "the server has no memory for more of a reply that is not being read");
    return false;
}

static void leave_queue(worker *w, job *j) {
    j->started = true;
    j->queued_seconds = clock_seconds() - j->arrived_at;
    pthread_mutex_lock(&w->lock);
    w->status.metrics.waiting--;
    w->status.metrics.running++;
    pthread_mutex_unlock(&w->lock);
}

static bool on_event(void *user, const sluice_event *event) {
    job *j = user;
    worker *w = j->worker;
    switch (event->kind) {
    case SLUICE_EVENT_DONE: take_result(w, j, event->result); return true;
    case SLUICE_EVENT_PROMPT:
        if (j->started)
            w->read_tokens += event->position - j->position;
        else
            leave_queue(w, j);
        j->position = event->position;
        return true;
    case SLUICE_EVENT_TOKEN:
        w->drawn_tokens += j->replying;
        j->replying = true;
        if (!j->request->logprobs) return true;
        break;
    default: break;
    }
    return queue_event(w, j, event);
}

/* ---- The engine's thread: steps */

static void start_job(worker *w, job *j) {
    sluice_request request = *j->request;
    request.on_event = on_event;
    request.user = j;
    j->next_active = w->active;
    w->active = j;
    sluice_result refused = {.end = SLUICE_END_ERROR};
    if (sluice_submit(w->engine, &request, &j->id, &refused.error) != SLUICE_OK) take_result(w, j, &refused);
}

static void start_submitted(worker *w) {
    pthread_mutex_lock(&w->lock);
    job *j = w->submitted;
    w->submitted = NULL;
    w->submitted_end = &w->submitted;
    pthread_mutex_unlock(&w->lock);
    while (j) {
        job *next = j->next_submitted;
        start_job(w, j);
        j = next;
    }
}

/* Also takes the pointer away, since what it points at goes on changing. */
static void take_traffic(sluice_traffic *sum, const sluice_traffic **part) {
    if (!*part) return;
    sum->device_hits += (*part)->device_hits;
    sum->ram_hits += (*part)->ram_hits;
    sum->disk_reads += (*part)->disk_reads;
    sum->ram_bytes += (*part)->ram_bytes;
    sum->disk_bytes += (*part)->disk_bytes;
    sum->demoted_bytes += (*part)->demoted_bytes;
    sum->cpu_runs += (*part)->cpu_runs;
    sum->cpu_bytes += (*part)->cpu_bytes;
    sum->disk_seconds += (*part)->disk_seconds;
    *part = NULL;
}

/* What is published points at nothing of the engine's, which may be closed before the server. */
static void publish(worker *w, worker_state state) {
    sluice_engine_info info = *sluice_engine_describe(w->engine);
    const sluice_error *failure = info.failure;
    sluice_traffic traffic = {0};
    take_traffic(&traffic, &info.prefill_traffic);
    take_traffic(&traffic, &info.decode_traffic);
    info.plan = &w->plan;
    info.device_name = w->plan.device_name;
    info.disk_method = NULL;
    info.failure = NULL;
    w->described_at = clock_seconds();

    pthread_mutex_lock(&w->lock);
    w->status.engine = info;
    w->status.traffic = traffic;
    w->status.state = failure ? WORKER_FAILED : state;
    if (failure) w->failure = *failure;
    pthread_mutex_unlock(&w->lock);
}

static void end_failed_jobs(worker *w) {
    bool described = false;
    for (job *j = w->active, *next; j; j = next) {
        next = j->next_active;
        if (!j->done) continue;
        if (!described) publish(w, w->status.state);
        described = true;
        end_job(w, j);
    }
}

/* Returns whether work remains, which outlasts the jobs while the engine saves its cache. */
static bool step(worker *w) {
    for (job *j = w->active; j; j = j->next_active)
        if (!j->done && (atomic_load(&j->cancelled) || w->status.state != WORKER_READY))
            sluice_cancel(w->engine, j->id);
    const double start = clock_seconds();
    w->read_tokens = w->drawn_tokens = 0;
    const bool has_work = sluice_engine_step(w->engine);
    monitor_count_step(w->monitor, w->read_tokens, w->drawn_tokens, clock_seconds() - start);
    end_failed_jobs(w);
    return has_work;
}

static void await_job(worker *w) {
    eventfd_t count;
    poll(&(struct pollfd){.fd = w->eventfd, .events = POLLIN}, 1, IDLE_WAIT_MS);
    eventfd_read(w->eventfd, &count);
}

sluice_status worker_run(worker *w, sluice_engine *engine, bool should_stop(void), sluice_error *err) {
    w->engine = engine;
    w->plan = *sluice_engine_describe(engine)->plan;
    publish(w, WORKER_READY);
    bool has_work = false;
    while (w->status.state == WORKER_READY && !should_stop()) {
        monitor_survey(w->monitor, engine);
        start_submitted(w);
        const bool busy = w->active || has_work;
        if (busy)
            has_work = step(w);
        else
            await_job(w);
        if ((busy && !has_work) || clock_seconds() > w->described_at + DESCRIBE_SECONDS)
            publish(w, w->status.state);
    }
    publish(w, WORKER_STOPPED);
    start_submitted(w);
    while (w->active) step(w);
    if (w->status.state != WORKER_FAILED) return SLUICE_OK;
    return FAIL(err, w->failure.status, "%s", w->failure.message);
}

/* ---- Any thread */

worker_status worker_describe(worker *w) {
    pthread_mutex_lock(&w->lock);
    const worker_status status = w->status;
    pthread_mutex_unlock(&w->lock);
    return status;
}

static bool admit(worker *w, int count, bool needs_engine, refusal *why) {
    pthread_mutex_lock(&w->lock);
    const int limit = MIN_OF(w->status.engine.parallel + MAX_WAITING, w->most_requests);
    bool admitted = !needs_engine || check_ready(w, why);
    if (admitted && w->admitted >= limit) {
        admitted = false;
        why->code = "rate_limit_exceeded";
        refuse(why, STATUS_BUSY,
               "%d requests are running or waiting, which is the limit: try again, or raise --parallel",
               limit);
    }
    if (admitted) w->admitted += count;
    pthread_mutex_unlock(&w->lock);
    return admitted;
}

bool worker_has_room(worker *w, bool needs_engine, refusal *why) {
    return admit(w, 0, needs_engine, why);
}

bool worker_admit(worker *w, bool needs_engine, refusal *why) {
    return admit(w, 1, needs_engine, why);
}

void worker_give_back(worker *w) {
    pthread_mutex_lock(&w->lock);
    w->admitted--;
    pthread_mutex_unlock(&w->lock);
}

bool worker_submit(worker *w, job *j, double arrived_at, refusal *why) {
    j->worker = w;
    j->arrived_at = arrived_at;
    j->eventfd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (j->eventfd < 0) {
        refuse(why, STATUS_UNAVAILABLE,
               "the server cannot open another descriptor: try again, or raise ulimit -n");
        return false;
    }
    pthread_mutex_lock(&w->lock);
    const bool ready = check_ready(w, why);
    if (ready) {
        *w->submitted_end = j;
        w->submitted_end = &j->next_submitted;
        w->status.metrics.waiting++;
    }
    pthread_mutex_unlock(&w->lock);
    if (ready)
        eventfd_write(w->eventfd, 1);
    else
        close(j->eventfd);
    return ready;
}

void worker_count_refusal(worker *w) {
    pthread_mutex_lock(&w->lock);
    w->status.metrics.requests[OUTCOME_REFUSED]++;
    pthread_mutex_unlock(&w->lock);
}

/* ---- A job's owner */

/* Replaces the events that were taken before. Returns whether the job had ended. */
static bool take_events(job *j) {
    eventfd_t count;
    eventfd_read(j->eventfd, &count);
    buffer finished = j->taken;
    pthread_mutex_lock(&j->worker->lock);
    j->taken = j->queued;
    j->queued = (buffer){.failed = j->taken.failed};
    const bool ended = j->ended;
    pthread_mutex_unlock(&j->worker->lock);
    buffer_free(&finished);
    j->unread = j->taken.failed ? (span){0} : buffer_span(&j->taken);
    return ended;
}

bool job_next_event(job *j, sluice_event *event) {
    const bool ended = j->unread.size == 0 && take_events(j);
    if (j->unread.size == 0) {
        *event = (sluice_event){.kind = SLUICE_EVENT_DONE, .result = &j->result};
        return ended;
    }
    memcpy(event, j->unread.data, sizeof *event);
    const size_t top_bytes = event->top_logprob_count * sizeof(sluice_logprob);
    memcpy(j->top_logprobs, j->unread.data + sizeof *event, top_bytes);
    const span text = span_after(j->unread, sizeof *event + top_bytes);
    event->top_logprobs = j->top_logprobs;
    event->text.data = text.data;
    j->unread = span_after(text, event->text.size + 1);
    return true;
}

void job_close(job *j) {
    atomic_store(&j->cancelled, true);
    while (!take_events(j)) poll(&(struct pollfd){.fd = j->eventfd, .events = POLLIN}, 1, -1);
    buffer_free(&j->taken);
    claim_release(&j->memory);
    close(j->eventfd);
}

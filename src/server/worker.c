#include "server/worker.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

/* How soon an idle engine notices `should_stop` or a look at the monitor, if no signal breaks its wait. */
enum { IDLE_WAIT_MS = 200 };

/* Describing an engine asks the GPU's driver, so it is not done at every step. */
#define DESCRIBE_SECONDS 1.0

struct worker {
    int job_bell, news_bell; /* eventfds */
    monitor *monitor;
    sluice_memory_plan plan; /* set before the worker is ready */

    pthread_mutex_t lock;
    worker_state state;
    sluice_engine_info info;
    sluice_traffic traffic;
    job *submitted, **submitted_end;
    job *with_news, **with_news_end;

    /* The engine's thread's. */
    sluice_engine *engine;
    job *active;
    double described_at;
    int read_tokens, drawn_tokens; /* in this step */
};

/* In a job's mail, followed by the top logprobs, the text and a terminator. */
typedef struct {
    sluice_event_kind kind;
    int32_t token;
    float logprob;
    int top_count;
    size_t text_bytes;
} letter;

sluice_status worker_open(worker **out, monitor *watcher, sluice_error *err) {
    worker *w = *out = calloc(1, sizeof *w);
    if (!w) return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    pthread_mutex_init(&w->lock, NULL);
    w->monitor = watcher;
    w->submitted_end = &w->submitted;
    w->with_news_end = &w->with_news;
    w->job_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    w->news_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (w->job_bell >= 0 && w->news_bell >= 0) return SLUICE_OK;
    error_set(err, SLUICE_E_IO, "cannot make an eventfd: %s", strerror(errno));
    worker_close(w);
    *out = NULL;
    return SLUICE_E_IO;
}

void worker_close(worker *w) {
    if (!w) return;
    if (w->job_bell >= 0) close(w->job_bell);
    if (w->news_bell >= 0) close(w->news_bell);
    pthread_mutex_destroy(&w->lock);
    free(w);
}

static void silence(int bell) {
    eventfd_t rings;
    eventfd_read(bell, &rings);
}

/* ---- The engine's thread */

/* Takes the lock from the caller, and releases it. */
static void announce_and_unlock(worker *w, job *j) {
    const bool first = !w->with_news;
    if (!j->has_news) {
        j->has_news = true;
        j->next_with_news = NULL;
        *w->with_news_end = j;
        w->with_news_end = &j->next_with_news;
    }
    pthread_mutex_unlock(&w->lock);
    if (first) eventfd_write(w->news_bell, 1);
}

static void end_job(worker *w, job *j, const sluice_result *result) {
    job **link = &w->active;
    while (*link && *link != j) link = &(*link)->next_active;
    if (*link) *link = j->next_active;
    pthread_mutex_lock(&w->lock);
    j->ended = true;
    j->result = *result;
    if (j->mail.failed) {
        j->result.end = SLUICE_END_ERROR;
        error_set(&j->result.error, SLUICE_E_MEMORY, "the server has no memory for the reply");
    }
    announce_and_unlock(w, j);
}

static bool post_event(worker *w, job *j, const sluice_event *event) {
    const letter head = {event->kind, event->token, event->logprob, event->top_logprob_count,
                         event->text.size};
    pthread_mutex_lock(&w->lock);
    buffer_append(&j->mail, (span){(const char *)&head, sizeof head});
    buffer_append(&j->mail,
                  (span){(const char *)event->top_logprobs, head.top_count * sizeof(sluice_logprob)});
    buffer_append(&j->mail, (span){event->text.data, event->text.size});
    buffer_append_byte(&j->mail, '\0');
    const bool posted = !j->mail.failed;
    announce_and_unlock(w, j);
    return posted;
}

static bool on_event(void *user, const sluice_event *event) {
    job *j = user;
    switch (event->kind) {
    case SLUICE_EVENT_DONE: end_job(j->worker, j, event->result); return true;
    case SLUICE_EVENT_PROMPT:
        if (j->started) j->worker->read_tokens += event->position - j->position;
        j->position = event->position;
        if (j->started) return true;
        j->started = true;
        break;
    case SLUICE_EVENT_TOKEN:
        j->worker->drawn_tokens += j->replying;
        j->replying = true;
        if (!j->request->logprobs) return true;
        break;
    default: break;
    }
    return post_event(j->worker, j, event);
}

static void start_job(worker *w, job *j) {
    sluice_request request = *j->request;
    request.on_event = on_event;
    request.user = j;
    j->worker = w;
    j->next_active = w->active;
    w->active = j;
    sluice_result refused = {.end = SLUICE_END_ERROR};
    if (sluice_submit(w->engine, &request, &j->id, &refused.error) != SLUICE_OK) end_job(w, j, &refused);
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

static void publish(worker *w, worker_state state) {
    sluice_engine_info info = *sluice_engine_describe(w->engine);
    info.plan = &w->plan;
    sluice_traffic traffic = {0};
    take_traffic(&traffic, &info.prefill_traffic);
    take_traffic(&traffic, &info.decode_traffic);
    w->described_at = clock_seconds();
    pthread_mutex_lock(&w->lock);
    w->info = info;
    w->traffic = traffic;
    w->state = state;
    pthread_mutex_unlock(&w->lock);
}

static bool step(worker *w) {
    const double start = clock_seconds();
    w->read_tokens = w->drawn_tokens = 0;
    const bool has_work = sluice_engine_step(w->engine);
    const double end = clock_seconds();
    monitor_count_step(w->monitor, w->read_tokens, w->drawn_tokens, end - start);
    if (!has_work || end > w->described_at + DESCRIBE_SECONDS) publish(w, WORKER_READY);
    return has_work;
}

void worker_run(worker *w, sluice_engine *engine, bool should_stop(void)) {
    w->engine = engine;
    w->plan = *sluice_engine_describe(engine)->plan;
    publish(w, WORKER_READY);
    bool has_work = false; /* which outlasts the jobs while the engine saves its cache */
    while (!should_stop()) {
        monitor_survey(w->monitor, engine);
        start_submitted(w);
        if (!w->active && !has_work) {
            poll(&(struct pollfd){.fd = w->job_bell, .events = POLLIN}, 1, IDLE_WAIT_MS);
            silence(w->job_bell);
            continue;
        }
        for (job *j = w->active; j; j = j->next_active)
            if (atomic_load(&j->cancelled)) sluice_cancel(engine, j->id);
        has_work = step(w);
    }
    publish(w, WORKER_STOPPED);
    start_submitted(w);
    for (job *j = w->active; j; j = j->next_active) sluice_cancel(engine, j->id);
    while (w->active) sluice_engine_step(engine);
}

/* ---- The HTTP thread */

worker_state worker_describe(worker *w, sluice_engine_info *info) {
    pthread_mutex_lock(&w->lock);
    const worker_state state = w->state;
    *info = w->info;
    pthread_mutex_unlock(&w->lock);
    return state;
}

sluice_traffic worker_traffic(worker *w) {
    pthread_mutex_lock(&w->lock);
    const sluice_traffic traffic = w->traffic;
    pthread_mutex_unlock(&w->lock);
    return traffic;
}

bool worker_submit(worker *w, job *j) {
    pthread_mutex_lock(&w->lock);
    const bool ready = w->state == WORKER_READY;
    if (ready) {
        *w->submitted_end = j;
        w->submitted_end = &j->next_submitted;
    }
    pthread_mutex_unlock(&w->lock);
    if (ready) eventfd_write(w->job_bell, 1);
    return ready;
}

void worker_cancel(job *j) {
    atomic_store(&j->cancelled, true);
}

int worker_doorbell(const worker *w) {
    return w->news_bell;
}

static void read_mail(span mail, const worker_listener *listener, void *user) {
    while (mail.size > 0) {
        letter head;
        sluice_logprob top[SLUICE_MAX_TOP_LOGPROBS];
        memcpy(&head, mail.data, sizeof head);
        const size_t top_bytes = head.top_count * sizeof *top;
        memcpy(top, mail.data + sizeof head, top_bytes);
        mail = span_after(mail, sizeof head + top_bytes);
        listener->on_event(user, &(sluice_event){.kind = head.kind,
                                                 .token = head.token,
                                                 .text = {mail.data, head.text_bytes},
                                                 .logprob = head.logprob,
                                                 .top_logprobs = top,
                                                 .top_logprob_count = head.top_count});
        mail = span_after(mail, head.text_bytes + 1);
    }
}

/* Returns whether more jobs have news. */
static bool deliver_first(worker *w, const worker_listener *listener) {
    pthread_mutex_lock(&w->lock);
    job *j = w->with_news;
    if (!j) {
        pthread_mutex_unlock(&w->lock);
        return false;
    }
    w->with_news = j->next_with_news;
    if (!w->with_news) w->with_news_end = &w->with_news;
    buffer mail = j->mail;
    j->mail = (buffer){.failed = mail.failed};
    j->has_news = false;
    const bool ended = j->ended, more = w->with_news != NULL;
    pthread_mutex_unlock(&w->lock);

    if (!mail.failed) read_mail(buffer_span(&mail), listener, j->user);
    buffer_free(&mail);
    listener->on_pause(j->user, ended ? &j->result : NULL);
    return more;
}

/* One job at a time, so that an engine that outruns this thread cannot keep it from its sockets. */
void worker_deliver(worker *w, const worker_listener *listener) {
    silence(w->news_bell);
    if (deliver_first(w, listener)) eventfd_write(w->news_bell, 1);
}

/* worker.h - the border between the HTTP thread and the engine's thread.
 * Jobs go one way and their events the other, as copies. The lock is held only to link a job or to copy an
 * event, and the engine never writes to a socket, so no client can hold it up.
 * A submitted job always ends, once, and the engine's thread does not touch it afterwards. */
#ifndef SLUICE_SERVER_WORKER_H
#define SLUICE_SERVER_WORKER_H

#include <stdatomic.h>

#include "base/buffer.h"
#include "server/monitor.h"

typedef struct worker worker;

/* Starts as {.request = ..., .user = ...}. The rest is the worker's. */
typedef struct job {
    const sluice_request *request; /* its callback is not used */
    void *user;
    atomic_bool cancelled;

    /* Under the lock. */
    struct job *next_submitted, *next_with_news;
    bool has_news, ended;
    buffer mail;
    sluice_result result;

    /* The engine's thread's. */
    worker *worker;
    struct job *next_active;
    uint64_t id;
    bool started, replying;
    int position; /* in its prompt */
} job;

/* It keeps `watcher` informed, which must outlive it. */
sluice_status worker_open(worker **out, monitor *watcher, sluice_error *err);
void worker_close(worker *w);

/* ---- The engine's thread */

/* Runs jobs until `should_stop`, and then cancels those that remain. */
void worker_run(worker *w, sluice_engine *engine, bool should_stop(void));

/* ---- The HTTP thread */

typedef enum { WORKER_LOADING, WORKER_READY, WORKER_STOPPED } worker_state;

/* Unless the worker is loading, `info` is at most a second and a step old. */
worker_state worker_describe(worker *w, sluice_engine_info *info);

/* That of prefill and decode together, which `info` leaves out. */
sluice_traffic worker_traffic(worker *w);

/* False, and the job is still the caller's, unless the worker is ready. */
bool worker_submit(worker *w, job *j);

/* The job ends before the engine's next step. */
void worker_cancel(job *j);

/* Readable when there is news. */
int worker_doorbell(const worker *w);

typedef struct {
    /* Of the PROMPT events only the first is passed on, and TOKEN events only for logprobs. */
    void (*on_event)(void *user, const sluice_event *event);
    /* After each job's events. Once `result` is not NULL, the job may be freed. */
    void (*on_pause)(void *user, const sluice_result *result);
} worker_listener;

void worker_deliver(worker *w, const worker_listener *listener);

#endif

#include "base/worker_thread.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct worker_thread {
    void (*call)(void *context);
    void *context;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool busy, closing; /* under the lock */
};

static void *serve(void *context) {
    worker_thread *e = context;
    pthread_mutex_lock(&e->lock);
    while (e->busy || !e->closing) {
        if (!e->busy) {
            pthread_cond_wait(&e->changed, &e->lock);
            continue;
        }
        pthread_mutex_unlock(&e->lock);
        e->call(e->context);
        pthread_mutex_lock(&e->lock);
        e->busy = false;
        pthread_cond_broadcast(&e->changed);
    }
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

static void worker_thread_free(worker_thread *e) {
    pthread_cond_destroy(&e->changed);
    pthread_mutex_destroy(&e->lock);
    free(e);
}

sluice_status worker_thread_open(worker_thread **out, void (*call)(void *context), void *context,
                                 sluice_error *err) {
    worker_thread *e = calloc(1, sizeof *e);
    if (!e) return FAIL(err, SLUICE_E_MEMORY, "no memory for a thread");
    e->call = call;
    e->context = context;
    pthread_mutex_init(&e->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&e->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(&e->thread, NULL, serve, e);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        worker_thread_free(e);
        return FAIL(err, SLUICE_E_MEMORY, "cannot start a thread: %s", strerror(failure));
    }
    *out = e;
    return SLUICE_OK;
}

static void raise_flag(worker_thread *e, bool *flag) {
    pthread_mutex_lock(&e->lock);
    *flag = true;
    pthread_cond_broadcast(&e->changed);
    pthread_mutex_unlock(&e->lock);
}

void worker_thread_close(worker_thread *e) {
    if (!e) return;
    raise_flag(e, &e->closing);
    pthread_join(e->thread, NULL);
    worker_thread_free(e);
}

void worker_thread_start(worker_thread *e) {
    raise_flag(e, &e->busy);
}

bool worker_thread_wait(worker_thread *e, int milliseconds) {
    enum { SECOND_NS = 1000000000 };
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    const int64_t ns = until.tv_nsec + (int64_t)milliseconds * (SECOND_NS / 1000);
    until = (struct timespec){until.tv_sec + ns / SECOND_NS, ns % SECOND_NS};

    pthread_mutex_lock(&e->lock);
    for (bool late = milliseconds == 0; e->busy && !late;)
        late = (milliseconds == WORKER_THREAD_FOREVER
                    ? pthread_cond_wait(&e->changed, &e->lock)
                    : pthread_cond_timedwait(&e->changed, &e->lock, &until)) != 0;
    const bool idle = !e->busy;
    pthread_mutex_unlock(&e->lock);
    return idle;
}

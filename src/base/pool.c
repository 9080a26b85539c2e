#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024 };

typedef struct {
    pool *owner;
    pthread_t thread;
    int index;
} pool_worker;

struct pool {
    pthread_mutex_t lock;
    pthread_cond_t started, finished;
    uint64_t loop; /* counts calls of pool_run(), so that a worker joins each at most once */
    bool joinable; /* the current loop may still have items */
    bool closing;
    int busy; /* workers inside the current loop */
    pool_task *task;
    void *context;
    int64_t items;
    atomic_int_fast64_t next;
    int threads;
    pool_worker workers[];
};

static int usable_cpus(void) {
    cpu_set_t set;
    return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

static void take_items(pool *p, int worker) {
    for (int64_t item; (item = atomic_fetch_add(&p->next, 1)) < p->items;) p->task(p->context, item, worker);
}

static void *work(void *argument) {
    const pool_worker *self = argument;
    pool *p = self->owner;
    uint64_t seen = 0;
    pthread_mutex_lock(&p->lock);
    while (!p->closing) {
        if (!p->joinable || p->loop == seen) {
            pthread_cond_wait(&p->started, &p->lock);
            continue;
        }
        seen = p->loop;
        p->busy++;
        pthread_mutex_unlock(&p->lock);
        take_items(p, self->index);
        pthread_mutex_lock(&p->lock);
        if (--p->busy == 0) pthread_cond_signal(&p->finished);
    }
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

sluice_status pool_open(pool **out, int threads, sluice_error *err) {
    *out = NULL;
    if (threads < 0 || threads > MAX_THREADS)
        return FAIL(err, SLUICE_E_ARGUMENT, "%d threads were asked for; use 1 to %d", threads, MAX_THREADS);
    if (threads == 0) threads = usable_cpus();
    pool *p = calloc(1, sizeof *p + (size_t)threads * sizeof p->workers[0]);
    if (!p) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a pool of %d threads", threads);
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->started, NULL);
    pthread_cond_init(&p->finished, NULL);
    for (p->threads = 1; p->threads < threads; p->threads++) {
        pool_worker *worker = &p->workers[p->threads];
        *worker = (pool_worker){.owner = p, .index = p->threads};
        const int code = pthread_create(&worker->thread, NULL, work, worker);
        if (code != 0) {
            error_set(err, SLUICE_E_MEMORY, "cannot start thread %d of %d: %s; ask for fewer with --threads",
                      p->threads + 1, threads, strerror(code));
            pool_close(p);
            return SLUICE_E_MEMORY;
        }
    }
    *out = p;
    return SLUICE_OK;
}

void pool_close(pool *p) {
    if (!p) return;
    pthread_mutex_lock(&p->lock);
    p->closing = true;
    pthread_cond_broadcast(&p->started);
    pthread_mutex_unlock(&p->lock);
    for (int i = 1; i < p->threads; i++) pthread_join(p->workers[i].thread, NULL);
    pthread_cond_destroy(&p->finished);
    pthread_cond_destroy(&p->started);
    pthread_mutex_destroy(&p->lock);
    free(p);
}

int pool_threads(const pool *p) {
    return p->threads;
}

void pool_run(pool *p, int64_t items, pool_task *task, void *context) {
    if (items == 1) {
        task(context, 0, 0);
        return;
    }
    pthread_mutex_lock(&p->lock);
    p->task = task;
    p->context = context;
    p->items = items;
    atomic_store(&p->next, 0);
    p->loop++;
    p->joinable = true;
    pthread_cond_broadcast(&p->started);
    pthread_mutex_unlock(&p->lock);

    take_items(p, 0);

    /* A worker that has not woken yet is not waited for: a short loop costs no wake-up time. */
    pthread_mutex_lock(&p->lock);
    p->joinable = false;
    while (p->busy > 0) pthread_cond_wait(&p->finished, &p->lock);
    pthread_mutex_unlock(&p->lock);
}

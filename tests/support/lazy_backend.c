#include "support/lazy_backend.h"

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

#define OPERATIONS(X)                                                                                        \
    X(embed) X(residual) X(project) X(kda) X(append) X(select) X(attend) X(route) X(experts) X(sample)

#define AS_KIND(name) DO_##name,
typedef enum { DO_COPY, DO_FILL, DO_FOLLOW, DO_STAMP, OPERATIONS(AS_KIND) } work_kind;

typedef struct {
    backend_queue queue;
    uint64_t position; /* how much of that queue's work comes before it */
} fence;

#define AS_MEMBER(name) name##_op name;
typedef struct {
    work_kind kind;
    void *to; /* or an operation's scratch memory */
    const void *from;
    uint64_t bytes;
    int byte;
    fence after;
    step step;
    union {
        OPERATIONS(AS_MEMBER)
    } op;
} work;

typedef struct {
    work *item;
    size_t count, room, next;
    uint64_t key;          /* of a recording */
    uint64_t queued, done; /* of a queue, ever */
} work_list;

typedef struct {
    uintptr_t start;
    uint64_t bytes;
} range;

enum { MOST_RANGES = 256, MOST_RECORDINGS = 256 };

typedef struct {
    backend base;
    backend *cpu;
    lazy_state state;
    pthread_mutex_t lock;
    work_list queue[QUEUES], recordings[MOST_RECORDINGS], *recording;
    range reachable[MOST_RANGES]; /* device memory, and pinned memory */
} lazy;

static lazy *enter(backend *be) {
    lazy *z = (lazy *)be;
    pthread_mutex_lock(&z->lock);
    return z;
}

static void leave(lazy *z) {
    pthread_mutex_unlock(&z->lock);
}

static bool counts_down(int *left) {
    return *left > 0 && --*left == 0;
}

/* ---- Queues */

static void run_until(lazy *z, fence until);

static void run(lazy *z, const work *w) {
    backend *cpu = z->cpu;
    backend_calls calls = *cpu->call;
    if (z->state.experts) calls.experts = z->state.experts;
    cpu->scratch = w->to;
    cpu->scratch_bytes = w->bytes;
#define AS_CASE(name)                                                                                        \
    case DO_##name: calls.name(cpu, &w->step, &w->op.name); break;
    switch (w->kind) {
    case DO_COPY: memcpy(w->to, w->from, w->bytes); break;
    case DO_FILL: memset(w->to, w->byte, w->bytes); break;
    case DO_FOLLOW: run_until(z, w->after); break;
    case DO_STAMP:
        calls.stamp(cpu, w->to);
        break;
        OPERATIONS(AS_CASE)
    }
}

static void run_until(lazy *z, fence until) {
    work_list *q = &z->queue[until.queue];
    for (; q->done < until.position; q->done++) run(z, &q->item[q->next++]);
    if (q->done == q->queued) q->count = q->next = 0;
}

static fence end_of(const lazy *z, backend_queue queue) {
    return (fence){queue, z->queue[queue].queued};
}

static void append(work_list *list, const work *w) {
    if (list->count == list->room) {
        list->room = 2 * list->room + 16;
        work *grown = reallocarray(list->item, list->room, sizeof *w);
        if (!grown) abort();
        list->item = grown;
    }
    list->item[list->count++] = *w;
    list->queued++;
}

static void put(backend *be, backend_queue queue, const work *w) {
    lazy *z = enter(be);
    if (z->recording && queue == QUEUE_COMPUTE) {
        assert(w->kind != DO_FOLLOW);
        append(z->recording, w);
    } else {
        z->state.calls++;
        append(&z->queue[queue], w);
        if (z->state.eager & 1 << queue) run_until(z, end_of(z, queue));
    }
    leave(z);
}

static bool is_reachable(const lazy *z, const void *address, uint64_t bytes) {
    for (const range *r = z->reachable; r < z->reachable + MOST_RANGES; r++)
        if ((uintptr_t)address >= r->start && (uintptr_t)address + bytes <= r->start + r->bytes) return true;
    return false;
}

static void lazy_copy(backend *be, backend_queue queue, void *to, const void *from, uint64_t bytes) {
    lazy *z = enter(be);
    const bool pageable = !is_reachable(z, to, bytes) || !is_reachable(z, from, bytes);
    assert(!(pageable && z->recording && queue == QUEUE_COMPUTE));
    z->state.pageable_copies += pageable;
    put(be, queue, &(work){.kind = DO_COPY, .to = to, .from = from, .bytes = bytes});
    leave(z);
}

static void lazy_fill(backend *be, backend_queue queue, void *to, int byte, uint64_t bytes) {
    put(be, queue, &(work){.kind = DO_FILL, .to = to, .byte = byte, .bytes = bytes});
}

static void lazy_stamp(backend *be, uint64_t *time_ns) {
    put(be, QUEUE_COMPUTE, &(work){.kind = DO_STAMP, .to = time_ns});
}

#define AS_FUNCTION(name)                                                                                    \
    static void lazy_##name(backend *be, const step *s, const name##_op *op) {                               \
        put(be, QUEUE_COMPUTE,                                                                               \
            &(work){DO_##name, be->scratch, .bytes = be->scratch_bytes, .step = *s, .op.name = *op});        \
    }
OPERATIONS(AS_FUNCTION)

static sluice_status wait_for(lazy *z, fence until, sluice_error *err) {
    z->state.calls++;
    if (!counts_down(&z->state.waits_left)) {
        run_until(z, until);
        return SLUICE_OK;
    }
    for (work_list *q = z->queue; q < z->queue + QUEUES; q++) q->done = q->queued, q->count = q->next = 0;
    return FAIL(err, SLUICE_E_DEVICE, "the lazy device failed");
}

static sluice_status lazy_finish(backend *be, backend_queue queue, sluice_error *err) {
    lazy *z = enter(be);
    const sluice_status status = wait_for(z, end_of(z, queue), err);
    leave(z);
    return status;
}

static sluice_status lazy_wait(backend *be, backend_fence *f, sluice_error *err) {
    lazy *z = enter(be);
    const sluice_status status = wait_for(z, *(fence *)f, err);
    leave(z);
    return status;
}

static void lazy_signal(backend *be, backend_queue queue, backend_fence *f) {
    lazy *z = enter(be);
    assert(!z->recording || queue != QUEUE_COMPUTE);
    z->state.calls++;
    *(fence *)f = end_of(z, queue);
    leave(z);
}

static void lazy_follow(backend *be, backend_queue queue, backend_fence *f) {
    put(be, queue, &(work){.kind = DO_FOLLOW, .after = *(fence *)f});
}

static void lazy_replay(backend *be, uint64_t key, backend_program *program, void *context) {
    lazy *z = enter(be);
    work_list *r = z->recordings, *end = r + z->state.recordings;
    while (r < end && r->key != key) r++;
    if (r == end) {
        assert(z->state.recordings < MOST_RECORDINGS && !z->recording);
        z->state.recordings++;
        r->key = key;
        z->recording = r;
        program(context);
        z->recording = NULL;
    }
    const int64_t calls = z->state.calls;
    for (size_t i = 0; i < r->count; i++) put(be, QUEUE_COMPUTE, &r->item[i]);
    z->state.calls = calls + 1;
    z->state.replays++;
    leave(z);
}

/* ---- Memory */

static range *find_range(lazy *z, const void *start) {
    range *r = z->reachable;
    while (r->start != (uintptr_t)start) r++;
    assert(r < z->reachable + MOST_RANGES);
    return r;
}

static void add_range(lazy *z, const void *start, uint64_t bytes, uint64_t *total, uint64_t *peak) {
    *find_range(z, NULL) = (range){(uintptr_t)start, bytes};
    *total += bytes;
    *peak = MAX_OF(*peak, *total);
}

/* Memory must not go while queued work may use it. */
static void remove_range(lazy *z, const void *start, uint64_t *total) {
    range *r = find_range(z, start);
    for (const work_list *q = z->queue; q < z->queue + QUEUES; q++)
        for (size_t i = q->next; i < q->count; i++)
            assert((uintptr_t)q->item[i].to - r->start >= r->bytes &&
                   (uintptr_t)q->item[i].from - r->start >= r->bytes);
    *total -= r->bytes;
    *r = (range){0};
}

static sluice_status lazy_allocate(backend *be, uint64_t bytes, void **out, sluice_error *err) {
    lazy *z = (lazy *)be;
    *out = NULL;
    if (counts_down(&z->state.allocations_left)) return FAIL(err, SLUICE_E_MEMORY, "the lazy device is full");
    TRY(z->cpu->call->allocate(z->cpu, bytes, out, err));
    memset(*out, 0xff, bytes);
    add_range(enter(be), *out, bytes, &z->state.device_bytes, &z->state.peak_device_bytes);
    leave(z);
    return SLUICE_OK;
}

static void lazy_release(backend *be, void *memory) {
    if (!memory) return;
    lazy *z = enter(be);
    remove_range(z, memory, &z->state.device_bytes);
    z->cpu->call->release(z->cpu, memory);
    leave(z);
}

static sluice_status lazy_pin(backend *be, void *host, uint64_t bytes, sluice_error *err) {
    lazy *z = (lazy *)be;
    if (counts_down(&z->state.allocations_left))
        return FAIL(err, SLUICE_E_MEMORY, "the lazy device cannot pin");
    add_range(enter(be), host, bytes, &z->state.pinned_bytes, &z->state.peak_pinned_bytes);
    leave(z);
    return SLUICE_OK;
}

static void lazy_unpin(backend *be, void *host) {
    lazy *z = enter(be);
    remove_range(z, host, &z->state.pinned_bytes);
    leave(z);
}

static sluice_status lazy_fence_open(backend *be, backend_fence **out, sluice_error *err) {
    lazy *z = (lazy *)be;
    *out = counts_down(&z->state.allocations_left) ? NULL : calloc(1, sizeof(fence));
    if (!*out) return FAIL(err, SLUICE_E_MEMORY, "the lazy device has no more fences");
    z->state.open_fences++;
    return SLUICE_OK;
}

static void lazy_fence_close(backend *be, backend_fence *f) {
    ((lazy *)be)->state.open_fences -= f != NULL;
    free(f);
}

static void lazy_memory(backend *be, uint64_t *free_bytes, uint64_t *total_bytes) {
    *total_bytes = 16 * GIB;
    *free_bytes = *total_bytes - ((lazy *)be)->state.device_bytes;
}

static void lazy_close(backend *be) {
    lazy *z = (lazy *)be;
    assert(z->state.device_bytes == 0 && z->state.pinned_bytes == 0 && z->state.open_fences == 0);
    for (int i = 0; i < QUEUES; i++) free(z->queue[i].item);
    for (int i = 0; i < MOST_RECORDINGS; i++) free(z->recordings[i].item);
    z->cpu->call->close(z->cpu);
    pthread_mutex_destroy(&z->lock);
    free(z);
}

#define AS_CALL(name) .name = lazy_##name,
static const backend_calls lazy_calls = {.close = lazy_close,
                                         .memory = lazy_memory,
                                         .allocate = lazy_allocate,
                                         .release = lazy_release,
                                         .pin = lazy_pin,
                                         .unpin = lazy_unpin,
                                         .copy = lazy_copy,
                                         .fill = lazy_fill,
                                         .finish = lazy_finish,
                                         .fence_open = lazy_fence_open,
                                         .fence_close = lazy_fence_close,
                                         .signal = lazy_signal,
                                         .follow = lazy_follow,
                                         .wait = lazy_wait,
                                         .replay = lazy_replay,
                                         .stamp = lazy_stamp,
                                         OPERATIONS(AS_CALL)};

backend *lazy_backend_open(int eager) {
    lazy *z = calloc(1, sizeof *z);
    if (!z || backend_open_cpu(&z->cpu, 1, NULL) != SLUICE_OK) abort();
    z->base = (backend){.call = &lazy_calls, .info = {.name = "a lazy device", .is_gpu = true}};
    z->state.eager = eager;
    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&z->lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    return &z->base;
}

lazy_state *lazy_state_of(backend *be) {
    return &((lazy *)be)->state;
}

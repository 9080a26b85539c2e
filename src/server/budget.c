#include "server/budget.h"

#include <malloc.h>
#include <semaphore.h>
#include <stdlib.h>

#include "base/arith.h"
#include "server/wait.h"

enum {
    MAX_CONNECTIONS = 256,
    CONNECTION_BYTES = 256 << 10,
    CLAIM_STEP_BYTES = 64 << 10,
    SMALL_SLOTS = 2,
    TRIM_BYTES = 2 << 20 /* after parsing that may have taken more */
};

#define WAIT_SECONDS 3.0
#define STALL_SECONDS 1.0
#define RETRY_SECONDS 0.05

typedef struct {
    size_t capacity, used;
    claim *claims; /* those that hold something */
    pthread_cond_t shrunk;
} share;

struct budget {
    int connections;
    size_t parsing_bytes;
    sem_t large_slot, small_slots;
    pthread_mutex_t lock;
    share shares[SHARE_COUNT];
};

/* By default glibc raises its threshold for mmap() to 32 MiB as it goes, and gives each thread an arena that
 * keeps what was freed in it. Then the process stays at the sum of all its peaks. */
static void make_free_return_memory(void) {
    mallopt(M_MMAP_THRESHOLD, 256 << 10);
    mallopt(M_ARENA_MAX, 8);
    mallopt(M_MXFAST, 0); /* merging millions of fast bins at once would hold an arena's lock for long */
}

sluice_status budget_open(budget **out, uint64_t total_bytes, size_t vocabulary_bytes, sluice_error *err) {
    budget *b = *out = calloc(1, sizeof *b);
    if (!b) return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    b->connections = (int)MIN_OF(total_bytes / 4 / CONNECTION_BYTES, MAX_CONNECTIONS);
    const size_t eighth = (total_bytes - (size_t)b->connections * CONNECTION_BYTES) / 8;
    b->shares[SHARE_BODIES].capacity = eighth;
    b->parsing_bytes = 5 * eighth - MIN_OF(vocabulary_bytes, 4 * eighth);
    b->shares[SHARE_REPLIES].capacity = 2 * eighth;

    sem_init(&b->large_slot, 0, 1);
    sem_init(&b->small_slots, 0, SMALL_SLOTS);
    pthread_mutex_init(&b->lock, NULL);
    for (int i = 0; i < SHARE_COUNT; i++) condition_init(&b->shares[i].shrunk);
    make_free_return_memory();
    return SLUICE_OK;
}

void budget_close(budget *b) {
    if (!b) return;
    for (int i = 0; i < SHARE_COUNT; i++) pthread_cond_destroy(&b->shares[i].shrunk);
    pthread_mutex_destroy(&b->lock);
    sem_destroy(&b->large_slot);
    sem_destroy(&b->small_slots);
    free(b);
}

int budget_connections(const budget *b) {
    return b->connections;
}

/* What large requests may take of a share. */
static size_t large_limit(size_t capacity) {
    return capacity - capacity / 8;
}

static bool check_fits(const char *what, uint64_t bytes, size_t limit, const char *remedy, refusal *why) {
    if (bytes <= limit) return true;
    refuse(
        why, STATUS_TOO_LARGE,
        "%s needs %.1f MiB of memory, and the server has %.1f MiB for that: %s, or give the server more RAM "
        "(--ram)",
        what, (double)bytes / MIB, (double)limit / MIB, remedy);
    return false;
}

/* ---- Claims */

static share *share_of(const claim *c) {
    return &c->budget->shares[c->share];
}

static bool is_small(const share *s, size_t bytes) {
    return bytes <= MAX_OF(s->capacity / 64, 4 * (size_t)CLAIM_STEP_BYTES);
}

bool claim_could_fit(const claim *c, uint64_t bytes, refusal *why) {
    const size_t limit = large_limit(share_of(c)->capacity) / CLAIM_STEP_BYTES * CLAIM_STEP_BYTES;
    return c->share == SHARE_BODIES ? check_fits("the body", bytes, limit, "send less", why)
                                    : check_fits("the prompt with its reply", bytes, limit,
                                                 "ask for fewer tokens or logprobs", why);
}

/* With the lock held, as are the next two. */
static bool resize(claim *c, size_t bytes) {
    share *s = share_of(c);
    const size_t used = s->used - c->bytes + bytes;
    if (bytes > c->bytes && used > (is_small(s, bytes) ? s->capacity : large_limit(s->capacity)))
        return false;
    if (bytes < c->bytes) pthread_cond_broadcast(&s->shrunk);
    if (c->bytes == 0) {
        c->next = s->claims;
        s->claims = c;
    } else if (bytes == 0) {
        claim **link = &s->claims;
        while (*link != c) link = &(*link)->next;
        *link = c->next;
    }
    s->used = used;
    c->bytes = bytes;
    return true;
}

/* The same one is chosen until it has let go, so no more are closed than need be. */
static void evict_largest_stalled(const claim *needy) {
    const claim *largest = NULL;
    for (const claim *c = share_of(needy)->claims; c; c = c->next)
        if (c->connection != needy->connection && (!largest || c->bytes > largest->bytes) &&
            connection_stalled_seconds(c->connection) > STALL_SECONDS)
            largest = c;
    if (largest) connection_evict(largest->connection);
}

/* Large claims that each hold a part and wait for more would all fail. So all but the largest give up at
 * once.
 */
static bool should_give_way(const claim *needy) {
    const share *s = share_of(needy);
    if (is_small(s, needy->bytes)) return false;
    for (const claim *c = s->claims; c; c = c->next)
        if (c->waiting && c != needy && c->bytes >= needy->bytes) return true;
    return false;
}

static bool resize_within(claim *c, size_t bytes, double seconds) {
    bytes = ROUND_UP(bytes, CLAIM_STEP_BYTES);
    if (bytes == c->bytes) return true;
    const double deadline = clock_seconds() + seconds;
    pthread_mutex_lock(&c->budget->lock);
    c->waiting = true;
    while (!resize(c, bytes)) {
        evict_largest_stalled(c);
        if (clock_seconds() >= deadline || should_give_way(c)) break;
        condition_wait_until(&share_of(c)->shrunk, &c->budget->lock, clock_seconds() + RETRY_SECONDS);
    }
    c->waiting = false;
    pthread_mutex_unlock(&c->budget->lock);
    return c->bytes == bytes;
}

bool claim_try(claim *c, size_t bytes) {
    return resize_within(c, bytes, 0);
}

bool claim_wait(claim *c, size_t bytes, refusal *why) {
    if (!claim_could_fit(c, bytes, why)) return false;
    if (resize_within(c, bytes, WAIT_SECONDS)) return true;
    refuse(why, STATUS_UNAVAILABLE, "other requests hold the server's %.1f MiB of memory for %s: try again",
           (double)share_of(c)->capacity / MIB, c->share == SHARE_BODIES ? "bodies" : "prompts and replies");
    return false;
}

void claim_release(claim *c) {
    claim_try(c, 0);
}

/* ---- Parsing. Few slots also keep clients from taking the CPUs that the engine computes on. */

size_t budget_slot_bytes(const budget *b, bool large) {
    return large ? large_limit(b->parsing_bytes) : b->parsing_bytes / 8 / SMALL_SLOTS;
}

static sem_t *slots_for(budget *b, size_t bytes) {
    return bytes <= budget_slot_bytes(b, false) ? &b->small_slots : &b->large_slot;
}

bool budget_start_parsing(budget *b, size_t bytes, refusal *why) {
    if (!check_fits("parsing the body", bytes, budget_slot_bytes(b, true), "send less", why)) return false;
    while (sem_wait(slots_for(b, bytes)) != 0) continue;
    return true;
}

/* Whoever has the large slot never waits for a small one, so this cannot deadlock. */
bool budget_extend_parsing(budget *b, size_t *held_bytes, size_t bytes, refusal *why) {
    if (bytes <= *held_bytes) return true;
    if (bytes > budget_slot_bytes(b, true) || slots_for(b, bytes) != slots_for(b, *held_bytes)) {
        if (!budget_start_parsing(b, bytes, why)) return false;
        sem_post(slots_for(b, *held_bytes));
    }
    *held_bytes = bytes;
    return true;
}

void budget_end_parsing(budget *b, size_t bytes) {
    if (bytes > TRIM_BYTES) malloc_trim(0);
    sem_post(slots_for(b, bytes));
}

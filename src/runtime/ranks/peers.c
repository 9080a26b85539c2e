#include "runtime/ranks/peers.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/clock.h"

enum { TICK_MS = 100, NEWS_TICKS = 10, MOST_FRAME_BYTES = 1 << 30 };

#define TICK_SECONDS (TICK_MS * 1e-3)
#define SPIN_SECONDS 2e-3
#define REMEDY "start all the ranks again"

typedef enum { FRAME_MESSAGE = 1, FRAME_HEARTBEAT, FRAME_FAILURE } frame_kind;

typedef struct {
    uint32_t kind, bytes; /* that follow */
} frame_header;

/* ---- Failures */

void peers_fail(peer_set *p, const sluice_error *cause) {
    pthread_mutex_lock(&p->lock);
    if (!atomic_load(&p->failed)) p->failure = *cause;
    atomic_store(&p->failed, true);
    pthread_cond_signal(&p->wake);
    pthread_mutex_unlock(&p->lock);
}

void peers_fail_unless_other(peer_set *p, const sluice_error *cause) {
    for (int tick = 0; tick < NEWS_TICKS && !atomic_load(&p->failed); tick++) poll(NULL, 0, TICK_MS);
    peers_fail(p, cause);
}

sluice_status peers_status(peer_set *p, sluice_error *err) {
    if (!atomic_load(&p->failed)) return SLUICE_OK;
    if (err) *err = p->failure;
    return p->failure.status;
}

static void blame(peer_set *p, const char *name, const char *what) {
    sluice_error cause;
    error_set(&cause, SLUICE_E_DEVICE, "%s %s; " REMEDY, name, what);
    peers_fail(p, &cause);
}

static void blame_for_time(peer_set *p, const char *name, const char *what, int seconds) {
    sluice_error cause;
    error_set(&cause, SLUICE_E_DEVICE,
              "%s %s for %d s; " REMEDY ", with a longer --rank-timeout if it was only slow", name, what,
              seconds);
    peers_fail(p, &cause);
}

/* ---- Reading, with the peer's `reading` */

static void drop_start(buffer *b, size_t bytes) {
    memmove(b->data, b->data + bytes, b->size - bytes);
    buffer_truncate(b, b->size - bytes);
}

/* False if no Sluice would send it. */
static bool take_frame(peer_set *p, peer *from, frame_header header, const char *frame) {
    uint64_t position;
    sluice_error cause;
    if (header.kind == FRAME_MESSAGE) {
        buffer_append(&from->messages, (span){frame, sizeof header + header.bytes});
    } else if (header.kind == FRAME_HEARTBEAT && header.bytes == sizeof position) {
        memcpy(&position, frame + sizeof header, sizeof position);
        atomic_store(&from->position, position);
    } else if (header.kind == FRAME_FAILURE && header.bytes == sizeof cause) {
        memcpy(&cause, frame + sizeof header, sizeof cause);
        cause.message[sizeof cause.message - 1] = '\0';
        if (cause.status == SLUICE_OK) return false;
        peers_fail(p, &cause);
    } else {
        return false;
    }
    return true;
}

static bool take_frames(peer_set *p, peer *from) {
    buffer *b = &from->received;
    size_t at = 0;
    for (frame_header header; b->size - at >= sizeof header; at += sizeof header + header.bytes) {
        memcpy(&header, b->data + at, sizeof header);
        if (header.bytes > MOST_FRAME_BYTES) return false;
        if (b->size - at - sizeof header < header.bytes) break;
        if (!take_frame(p, from, header, b->data + at)) return false;
    }
    if (at > 0) drop_start(b, at);
    return true;
}

static void read_what_has_come(peer_set *p, peer *from) {
    char chunk[16384];
    ssize_t got;
    while ((got = recv(from->socket, chunk, sizeof chunk, MSG_DONTWAIT)) > 0) {
        atomic_store(&from->heard, true);
        buffer_append(&from->received, (span){chunk, (size_t)got});
    }
    const bool ended = got == 0 || (errno != EAGAIN && errno != EINTR);
    if (!take_frames(p, from)) blame(p, from->name, "has sent something that this version does not know");
    if (from->received.failed || from->messages.failed) blame(p, p->name, "is out of memory for a message");
    if (ended && !atomic_load(&p->is_ending))
        blame(p, from->name, "has died, or the connection to it has broken");
}

static bool take_message(peer *from, buffer *message) {
    frame_header header;
    if (from->messages.size == 0) return false;
    memcpy(&header, from->messages.data, sizeof header);
    buffer_truncate(message, 0);
    buffer_append(message, (span){from->messages.data + sizeof header, header.bytes});
    drop_start(&from->messages, sizeof header + header.bytes);
    return true;
}

sluice_status peers_receive(peer_set *p, int from, buffer *message, int seconds, sluice_error *err) {
    peer *other = &p->peer[from];
    const double start = clock_seconds();
    bool taken;
    pthread_mutex_lock(&other->reading);
    for (;;) {
        read_what_has_come(p, other);
        taken = take_message(other, message);
        if (taken || atomic_load(&p->failed)) break;
        const double waited = clock_seconds() - start;
        if (p->spins && waited < SPIN_SECONDS) continue;
        if (!p->has_watcher && waited > seconds) blame_for_time(p, other->name, "has not answered", seconds);
        if (p->on_wait && !p->on_wait(p->user, 0, 0)) {
            sluice_error cause;
            error_set(&cause, SLUICE_E_CANCELLED, "%s was interrupted", p->name);
            peers_fail(p, &cause);
        }
        poll(&(struct pollfd){.fd = other->socket, .events = POLLIN}, 1, TICK_MS);
    }
    pthread_mutex_unlock(&other->reading);
    return taken ? buffer_status(message, err) : peers_status(p, err);
}

/* ---- Writing, with the peer's `writing`. Whoever reads next finds out about a broken connection. */

static bool has_room(const peer *to, int milliseconds) {
    return poll(&(struct pollfd){.fd = to->socket, .events = POLLOUT}, 1, milliseconds) > 0;
}

static void write_all(peer_set *p, const peer *to, span bytes, int flags) {
    while (bytes.size > 0) {
        const ssize_t sent = send(to->socket, bytes.data, bytes.size, MSG_NOSIGNAL | MSG_DONTWAIT | flags);
        if (sent > 0)
            bytes = span_after(bytes, (size_t)sent);
        else if ((errno != EAGAIN && errno != EINTR) || (!has_room(to, TICK_MS) && atomic_load(&p->failed)))
            return;
    }
}

static void write_frame(peer_set *p, const peer *to, frame_kind kind, span body) {
    const frame_header header = {kind, (uint32_t)body.size};
    write_all(p, to, (span){(const char *)&header, sizeof header}, body.size > 0 ? MSG_MORE : 0);
    write_all(p, to, body, 0);
}

void peers_send(peer_set *p, int to, span message) {
    pthread_mutex_lock(&p->peer[to].writing);
    write_frame(p, &p->peer[to], FRAME_MESSAGE, message);
    pthread_mutex_unlock(&p->peer[to].writing);
}

/* The watcher must never wait, so it passes over a peer that is being written to, or is not reading. */
static void offer_to_all(peer_set *p, frame_kind kind, const void *body, size_t bytes) {
    for (peer *to = p->peer; to < p->peer + p->count; to++) {
        if (pthread_mutex_trylock(&to->writing) != 0) continue;
        if (has_room(to, 0)) write_frame(p, to, kind, (span){body, bytes});
        pthread_mutex_unlock(&to->writing);
    }
}

/* ---- The watcher. It counts its own ticks and reads no clock, so ranks that are suspended together, as by
 * Ctrl-Z, do not blame each other afterwards. */

static void listen_to(peer_set *p, peer *from) {
    if (pthread_mutex_trylock(&from->reading) == 0) {
        read_what_has_come(p, from);
        pthread_mutex_unlock(&from->reading);
    }
    const int timeout = atomic_load(&p->timeout_seconds);
    from->silent_seconds = atomic_exchange(&from->heard, false) ? 0 : from->silent_seconds + TICK_SECONDS;
    if (from->silent_seconds > timeout) blame_for_time(p, from->name, "has not answered", timeout);
}

/* The others wait for the rank that is furthest behind. If none is, they are all in the same exchange. */
static void blame_for_stall(peer_set *p, int seconds) {
    const char *name = p->name;
    uint64_t least = atomic_load(&p->position), most = least;
    for (peer *other = p->peer; other < p->peer + p->count; other++) {
        const uint64_t position = atomic_load(&other->position);
        if (position <= least) least = position, name = other->name;
        most = MAX_OF(most, position);
    }
    if (least < most)
        blame_for_time(p, name, "has made no progress", seconds);
    else
        blame_for_time(p, p->count == 1 ? name : "some rank",
                       "cannot be reached through NCCL, or a GPU hangs: nothing has moved", seconds);
}

/* False when it is time to stop. */
static bool sleep_a_tick(peer_set *p) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_nsec += TICK_MS * 1000000L;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_mutex_lock(&p->lock);
    while (!p->closing && !atomic_load(&p->failed) && pthread_cond_timedwait(&p->wake, &p->lock, &until) == 0)
        continue;
    const bool goes_on = !p->closing && !atomic_load(&p->failed);
    pthread_mutex_unlock(&p->lock);
    return goes_on;
}

static void announce_failure(peer_set *p) {
    if (!atomic_load(&p->failed)) return;
    offer_to_all(p, FRAME_FAILURE, &p->failure, sizeof p->failure);
    if (p->on_failure) p->on_failure(p->context);
}

static void *watch(void *context) {
    peer_set *p = context;
    uint64_t earlier = 0;
    double stalled_seconds = 0;
    while (sleep_a_tick(p)) {
        const uint64_t own = atomic_load(&p->position);
        uint64_t all = own;
        offer_to_all(p, FRAME_HEARTBEAT, &own, sizeof own);
        for (peer *other = p->peer; other < p->peer + p->count; other++) {
            listen_to(p, other);
            all += atomic_load(&other->position);
        }
        const int due = atomic_load(&p->due_seconds);
        stalled_seconds = due > 0 && all == earlier ? stalled_seconds + TICK_SECONDS : 0;
        earlier = all;
        /* A silent rank stalls the others too, and its silence says more. */
        if (stalled_seconds > due + NEWS_TICKS * TICK_SECONDS) blame_for_stall(p, due);
    }
    announce_failure(p);
    return NULL;
}

/* ---- Opening and closing */

void peers_open(peer_set *p, const int *sockets, int count, int timeout_seconds) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&p->wake, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&p->lock, NULL);
    atomic_store(&p->timeout_seconds, timeout_seconds);
    p->count = count;
    for (int i = 0; i < count; i++) {
        peer *other = &p->peer[i];
        other->socket = sockets[i];
        pthread_mutex_init(&other->reading, NULL);
        pthread_mutex_init(&other->writing, NULL);
    }
}

void peers_swap(peer_set *p, int a, int b) {
    peer *x = &p->peer[a], *y = &p->peer[b];
    const int socket = x->socket;
    const buffer received = x->received, messages = x->messages;
    x->socket = y->socket, x->received = y->received, x->messages = y->messages;
    y->socket = socket, y->received = received, y->messages = messages;
}

sluice_status peers_watch(peer_set *p, sluice_error *err) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int code = pthread_create(&p->watcher, NULL, watch, p);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    p->has_watcher = code == 0;
    if (code == 0) return SLUICE_OK;
    return FAIL(err, SLUICE_E_MEMORY, "cannot start the thread that watches the ranks: %s", strerror(code));
}

void peers_close(peer_set *p) {
    if (p->count == 0) return;
    pthread_mutex_lock(&p->lock);
    p->closing = true;
    pthread_cond_signal(&p->wake);
    pthread_mutex_unlock(&p->lock);
    if (p->has_watcher)
        pthread_join(p->watcher, NULL);
    else
        announce_failure(p);
    for (peer *other = p->peer; other < p->peer + p->count; other++) {
        read_what_has_come(p, other); /* closing over unread bytes would drop the unsent ones */
        close(other->socket);
        buffer_free(&other->received);
        buffer_free(&other->messages);
        pthread_mutex_destroy(&other->reading);
        pthread_mutex_destroy(&other->writing);
    }
    pthread_cond_destroy(&p->wake);
    pthread_mutex_destroy(&p->lock);
    p->count = 0;
}

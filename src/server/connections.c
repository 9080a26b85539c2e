#include "server/connections.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/worker_thread.h"
#include "server/wait.h"

/* Before a connection may be closed to make room: the time for its request to arrive. Time in the kernel's
 * backlog counts, or a long backlog of idle sockets would drain slowly, but its thread still gets a moment.
 */
#define GRACE_SECONDS 0.1
#define LEAST_GRACE_SECONDS 0.01

/* How often deadlines are checked, and how often a full table is searched for a connection to close. */
enum { TICK_MS = 250 };
#define RETRY_SECONDS 0.01

/* A socket that was handed over this long ago, and has not been added, never will be. */
#define HANDOVER_SECONDS 5.0

struct connection {
    listener *listener; /* NULL in a free slot */
    int socket;

    /* Under the listener's lock. */
    bool trusted, evicted, clients_turn;
    double deadline, moved_at;
    size_t moved_bytes; /* since `moved_at` */
};

struct listener {
    int socket;
    bool loopback;
    char url[NI_MAXHOST + 32];
    socket_taker *take;
    void *user;
    worker_thread *thread;
    atomic_bool stopping;
    double handed_at; /* the thread's */

    pthread_mutex_t lock;
    pthread_cond_t removed;
    int capacity;
    int count, evicted; /* the first includes the second */
    int handed;         /* over, and not yet added */
    connection slots[];
};

/* ---- Closing connections. All of these need the lock. */

static void evict(connection *c) {
    if (c->evicted) return;
    c->evicted = true;
    c->listener->evicted++;
    shutdown(c->socket, SHUT_RDWR);
}

static bool is_evictable(const connection *c) {
    return c->listener && c->clients_turn && !c->evicted;
}

/* Some slots are kept free, so that a new connection need not wait for an old one's thread to end. */
static bool is_crowded(const listener *l) {
    return l->count - l->evicted + l->handed >= l->capacity - l->capacity / 16;
}

/* Unread input may be a good request whose thread has not had the CPU yet. */
static bool is_past_grace(const connection *c) {
    int unread = 0;
    ioctl(c->socket, FIONREAD, &unread);
    return clock_seconds() > c->moved_at + (unread > 0 ? 3 : 1) * GRACE_SECONDS;
}

/* The one that has been stalled the longest. Trusted ones are spared while a fair share of the others is
 * there to choose from. */
static void evict_oldest(listener *l) {
    connection *oldest = NULL, *oldest_untrusted = NULL;
    int untrusted = l->handed;
    for (connection *c = l->slots; c < l->slots + l->capacity; c++) {
        if (!is_evictable(c)) continue;
        if (!oldest || c->moved_at < oldest->moved_at) oldest = c;
        if (c->trusted) continue;
        untrusted++;
        if (!oldest_untrusted || c->moved_at < oldest_untrusted->moved_at) oldest_untrusted = c;
    }
    connection *chosen = untrusted >= l->capacity / 8 ? oldest_untrusted : oldest;
    if (chosen && is_past_grace(chosen)) evict(chosen);
}

static void evict_overdue(listener *l) {
    const double now = clock_seconds();
    for (connection *c = l->slots; c < l->slots + l->capacity; c++)
        if (is_evictable(c) && now > c->deadline) evict(c);
    if (now > l->handed_at + HANDOVER_SECONDS) l->handed = 0;
}

/* ---- The listener's thread */

/* False, after a short wait, if there is none yet. */
static bool reserve_slot(listener *l) {
    if (is_crowded(l)) evict_oldest(l);
    if (!is_crowded(l) && l->count + l->handed < l->capacity) {
        l->handed++;
        return true;
    }
    condition_wait_until(&l->removed, &l->lock, clock_seconds() + RETRY_SECONDS);
    return false;
}

static void accept_into_slot(listener *l) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    const int socket = accept4(l->socket, (struct sockaddr *)&address, &size, SOCK_CLOEXEC | SOCK_NONBLOCK);
    const bool lacking =
        socket < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS);
    l->handed_at = clock_seconds();
    if (socket >= 0 && l->take(l->user, socket, (struct sockaddr *)&address, size)) return;

    pthread_mutex_lock(&l->lock);
    l->handed -= l->handed > 0;
    if (lacking) { /* the system's limit is lower than ours */
        evict_oldest(l);
        condition_wait_until(&l->removed, &l->lock, clock_seconds() + RETRY_SECONDS);
    }
    pthread_mutex_unlock(&l->lock);
}

static void accept_until_stopped(void *context) {
    listener *l = context;
    while (!atomic_load(&l->stopping)) {
        const bool pending = poll(&(struct pollfd){.fd = l->socket, .events = POLLIN}, 1, TICK_MS) > 0;
        pthread_mutex_lock(&l->lock);
        evict_overdue(l);
        const bool reserved = pending && reserve_slot(l);
        pthread_mutex_unlock(&l->lock);
        if (reserved) accept_into_slot(l);
    }
}

/* ---- Opening and closing */

static sluice_status note_address(listener *l, sluice_error *err) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST], port[16];
    if (getsockname(l->socket, (struct sockaddr *)&address, &size) != 0 ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot read the server's own address: %s", strerror(errno));
    snprintf(l->url, sizeof l->url, address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    l->loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    return SLUICE_OK;
}

/* -1 with errno set, if it fails. */
static int listen_at(const struct addrinfo *a) {
    const int s = socket(a->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), on = 1;
    if (s < 0) return -1;
    setsockopt(s, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    /* Connections inherit this. Without it a token can wait 40 ms for the last one's acknowledgement. */
    setsockopt(s, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    /* The kernel keeps a connection for its first second of silence. So a client that is slow to start is not
     * closed along with a flood of idle ones. */
    setsockopt(s, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){1}, sizeof(int));
    if (bind(s, a->ai_addr, a->ai_addrlen) == 0 && listen(s, SOMAXCONN) == 0) return s;
    const int cause = errno;
    close(s);
    errno = cause;
    return -1;
}

sluice_status listener_open(listener **out, const char *host, int port, int capacity, sluice_error *err) {
    listener *l = *out = calloc(1, sizeof *l + capacity * sizeof *l->slots);
    if (!l) return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    l->socket = -1;
    l->capacity = capacity;
    pthread_mutex_init(&l->lock, NULL);
    condition_init(&l->removed);

    char service[16];
    snprintf(service, sizeof service, "%d", port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    const int unresolved = getaddrinfo(host, service, &hints, &addresses);
    if (unresolved)
        return FAIL(err, SLUICE_E_ARGUMENT, "cannot listen on '%s' (--host): %s", host,
                    gai_strerror(unresolved));
    for (const struct addrinfo *a = addresses; a && l->socket < 0; a = a->ai_next) l->socket = listen_at(a);
    const int cause = errno;
    freeaddrinfo(addresses);
    if (l->socket < 0)
        return FAIL(err, SLUICE_E_IO, "cannot listen on %s port %d: %s; choose another with --host or --port",
                    host, port, strerror(cause));
    return note_address(l, err);
}

sluice_status listener_start(listener *l, socket_taker *take, void *user, sluice_error *err) {
    l->take = take;
    l->user = user;
    TRY(worker_thread_open(&l->thread, accept_until_stopped, l, err));
    worker_thread_start(l->thread);
    return SLUICE_OK;
}

void listener_stop(listener *l) {
    if (l->socket < 0) return;
    atomic_store(&l->stopping, true);
    shutdown(l->socket, SHUT_RDWR); /* which ends the thread's poll */
    worker_thread_close(l->thread);
    close(l->socket);
    l->socket = -1;
}

void listener_close(listener *l) {
    if (!l) return;
    listener_stop(l);
    pthread_cond_destroy(&l->removed);
    pthread_mutex_destroy(&l->lock);
    free(l);
}

const char *listener_url(const listener *l) {
    return l->url;
}

bool listener_is_loopback(const listener *l) {
    return l->loopback;
}

bool listener_is_crowded(listener *l) {
    pthread_mutex_lock(&l->lock);
    const bool crowded = is_crowded(l);
    pthread_mutex_unlock(&l->lock);
    return crowded;
}

/* ---- Connections */

static void start_clients_turn(connection *c, double seconds) {
    c->clients_turn = true;
    c->moved_at = clock_seconds();
    c->moved_bytes = 0;
    c->deadline = c->moved_at + seconds;
}

static double silent_seconds(int socket) {
    struct tcp_info info = {0};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return 1e-3 * info.tcpi_last_data_recv;
}

connection *listener_add(listener *l, int socket) {
    const double silent = silent_seconds(socket);
    connection *c = NULL;
    pthread_mutex_lock(&l->lock);
    l->handed -= l->handed > 0;
    if (l->count < l->capacity) {
        for (c = l->slots; c->listener;) c++;
        *c = (connection){.listener = l, .socket = socket};
        start_clients_turn(c, CLIENT_WAIT_SECONDS);
        c->moved_at -= MIN_OF(silent, GRACE_SECONDS - LEAST_GRACE_SECONDS);
        l->count++;
    }
    pthread_mutex_unlock(&l->lock);
    return c;
}

void connection_remove(connection *c) {
    listener *l = c->listener;
    pthread_mutex_lock(&l->lock);
    l->count--;
    l->evicted -= c->evicted;
    c->listener = NULL;
    pthread_cond_signal(&l->removed);
    pthread_mutex_unlock(&l->lock);
}

int connection_socket(const connection *c) {
    return c->socket;
}

void connection_set_trusted(connection *c, bool trusted) {
    pthread_mutex_lock(&c->listener->lock);
    c->trusted = trusted;
    pthread_mutex_unlock(&c->listener->lock);
}

void connection_wait_for_server(connection *c) {
    pthread_mutex_lock(&c->listener->lock);
    c->clients_turn = false;
    pthread_mutex_unlock(&c->listener->lock);
}

void connection_wait_for_client(connection *c, double seconds) {
    pthread_mutex_lock(&c->listener->lock);
    start_clients_turn(c, seconds);
    pthread_mutex_unlock(&c->listener->lock);
}

void connection_count_progress(connection *c, size_t bytes, size_t held_bytes) {
    const double now = clock_seconds();
    pthread_mutex_lock(&c->listener->lock);
    c->deadline = MIN_OF(c->deadline + (double)bytes / CLIENT_LEAST_RATE, now + CLIENT_WAIT_SECONDS);
    c->moved_bytes += bytes;
    if (c->moved_bytes >= MAX_OF(held_bytes / 16, CLIENT_LEAST_RATE)) {
        c->moved_at = now;
        c->moved_bytes = 0;
    }
    pthread_mutex_unlock(&c->listener->lock);
}

double connection_stalled_seconds(connection *c) {
    pthread_mutex_lock(&c->listener->lock);
    const double seconds = c->clients_turn ? clock_seconds() - c->moved_at : 0;
    pthread_mutex_unlock(&c->listener->lock);
    return seconds;
}

void connection_evict(connection *c) {
    pthread_mutex_lock(&c->listener->lock);
    evict(c);
    pthread_mutex_unlock(&c->listener->lock);
}

bool connection_is_evicted(connection *c) {
    pthread_mutex_lock(&c->listener->lock);
    const bool evicted = c->evicted;
    pthread_mutex_unlock(&c->listener->lock);
    return evicted;
}

#include "server/server.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/clock.h"
#include "base/machine.h"
#include "server/service.h"

/* How long clients get to read their last bytes, and how often that is checked. */
#define PARTING_SECONDS 2.0
enum { PARTING_CHECK_US = 10000 };

struct server {
    service service;
    http *http;
    int stop_bell; /* an eventfd */
    struct event *news, *stop, *parting;
    double parting_ends_at;
    pthread_t thread;
    bool has_thread;
};

/* ---- The HTTP thread */

static void on_news(evutil_socket_t bell, short what, void *user) {
    (void)bell, (void)what;
    worker_deliver(user, &exchange_listener);
}

/* Every job has ended by now, but an exchange is freed only when that news is delivered. */
static void on_parting(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    server *s = user;
    const metrics *m = &s->service.metrics;
    if (m->running + m->waiting == 0 && (http_all_sent(s->http) || clock_seconds() > s->parting_ends_at))
        event_base_loopexit(s->service.base, NULL);
}

static void on_stop(evutil_socket_t bell, short what, void *user) {
    (void)bell, (void)what;
    server *s = user;
    http_stop_accepting(s->http);
    s->parting_ends_at = clock_seconds() + PARTING_SECONDS;
    if (event_add(s->parting, &(struct timeval){.tv_usec = PARTING_CHECK_US}) != 0)
        event_base_loopexit(s->service.base, NULL);
}

static void *serve(void *base) {
    event_base_dispatch(base);
    return NULL;
}

/* ---- The caller's thread */

/* Signals are left to the caller's thread, whose wait they break. */
static sluice_status start_thread(server *s, sluice_error *err) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failure = pthread_create(&s->thread, NULL, serve, s->service.base);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) return FAIL(err, SLUICE_E_MEMORY, "cannot start the HTTP thread: %s", strerror(failure));
    s->has_thread = true;
    return SLUICE_OK;
}

static sluice_status start(server *s, sluice_error *err) {
    service *v = &s->service;
    v->started = (size_t)time(NULL);
    if (getrandom(&v->random, sizeof v->random, GRND_NONBLOCK) != sizeof v->random) v->random = v->started;
    s->stop_bell = eventfd(0, EFD_CLOEXEC);
    v->base = s->stop_bell >= 0 ? event_base_new() : NULL;
    if (!v->base) return FAIL(err, SLUICE_E_IO, "cannot make an event loop: %s", strerror(errno));
    TRY(monitor_open(&v->monitor, sluice_model_describe(v->options.model), err));
    TRY(worker_open(&v->worker, v->monitor, err));
    TRY(http_open(&s->http, v->base, v->options.host, v->options.port, routes_handle, v, err));

    s->news = event_new(v->base, worker_doorbell(v->worker), EV_READ | EV_PERSIST, on_news, v->worker);
    s->stop = event_new(v->base, s->stop_bell, EV_READ, on_stop, s);
    s->parting = event_new(v->base, -1, EV_PERSIST, on_parting, s);
    if (!s->news || !s->stop || !s->parting || event_add(s->news, NULL) != 0 || event_add(s->stop, NULL) != 0)
        return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    return start_thread(s, err);
}

uint64_t server_memory_bytes(const sluice_engine_options *engine) {
    uint64_t ram = engine->unified_bytes ? engine->unified_bytes : machine_read_ram("").total_bytes;
    if (engine->ram_bytes) ram = MIN_OF(ram, engine->ram_bytes);
    return MIN_OF(MAX_OF(ram / 16 / MIB, 48), 768) * MIB;
}

sluice_status server_open(server **out, const server_options *options, sluice_error *err) {
    server *s = *out = calloc(1, sizeof *s);
    if (!s) return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    s->service.options = *options;
    const sluice_status status = start(s, err);
    if (status != SLUICE_OK) {
        server_close(s);
        *out = NULL;
    }
    return status;
}

const char *server_url(const server *s) {
    return http_url(s->http);
}

bool server_is_loopback(const server *s) {
    return http_is_loopback(s->http);
}

void server_run(server *s, sluice_engine *engine, bool should_stop(void)) {
    worker_run(s->service.worker, engine, should_stop);
}

void server_close(server *s) {
    if (!s) return;
    if (s->has_thread) {
        eventfd_write(s->stop_bell, 1);
        pthread_join(s->thread, NULL);
    }
    http_close(s->http);
    if (s->news) event_free(s->news);
    if (s->stop) event_free(s->stop);
    if (s->parting) event_free(s->parting);
    if (s->service.base) event_base_free(s->service.base);
    if (s->stop_bell >= 0) close(s->stop_bell);
    worker_close(s->service.worker);
    monitor_close(s->service.monitor);
    free(s);
}

#include "server/server.h"

#include "base/arith.h"
#include "base/machine.h"
#include "server/service.h"
#include "server/wait.h"

/* The most is what a body of the largest size needs. */
enum { RAM_SHARE = 16, LEAST_MIB = 48, MOST_MIB = 768 };

/* After a failure the port stays open this long, so that requests on their way learn the cause. */
#define FAILURE_SECONDS 1.0

struct server {
    service service;
    listener *listener;
    http *http;
    double open_until;
};

uint64_t server_memory_bytes(const sluice_engine_options *engine) {
    uint64_t ram = engine->unified_bytes ? engine->unified_bytes : machine_read_ram("").total_bytes;
    if (engine->ram_bytes) ram = MIN_OF(ram, engine->ram_bytes);
    return MIN_OF(MAX_OF(ram / RAM_SHARE / MIB, LEAST_MIB), MOST_MIB) * MIB;
}

static sluice_status start(server *s, sluice_error *err) {
    service *v = &s->service;
    const server_options *options = &v->options;
    v->started = (size_t)time(NULL);
    TRY(budget_open(&v->budget, options->memory_bytes, task_vocabulary_bytes(options->model), err));
    TRY(monitor_open(&v->monitor, sluice_model_describe(options->model), err));

    /* A connection that waits for the engine is never closed to make room, so those cannot be all. */
    const int connections = budget_connections(v->budget);
    TRY(worker_open(&v->worker, v->monitor, options->log, connections / 2, err));
    TRY(listener_open(&s->listener, options->host, options->port, connections, err));
    const http_handlers handlers = routes_handlers(v);
    return http_open(&s->http, s->listener, v->budget, options->log, &handlers, err);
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
    return listener_url(s->listener);
}

bool server_is_loopback(const server *s) {
    return listener_is_loopback(s->listener);
}

sluice_status server_run(server *s, sluice_engine *engine, bool should_stop(void), sluice_error *err) {
    const sluice_status status = worker_run(s->service.worker, engine, should_stop, err);
    if (status != SLUICE_OK) s->open_until = clock_seconds() + FAILURE_SECONDS;
    return status;
}

void server_close(server *s) {
    if (!s) return;
    const double seconds = s->open_until - clock_seconds();
    if (seconds > 0) sleep_seconds(seconds);
    http_close(s->http);
    listener_close(s->listener);
    worker_close(s->service.worker);
    monitor_close(s->service.monitor);
    budget_close(s->service.budget);
    free(s);
}

/* service.h - what the routes share. The HTTP thread's. */
#ifndef SLUICE_SERVER_SERVICE_H
#define SLUICE_SERVER_SERVICE_H

#include "server/api.h"
#include "server/http.h"
#include "server/metrics.h"
#include "server/server.h"
#include "server/worker.h"

enum { MAX_WAITING = 64, HEARTBEAT_SECONDS = 2 };

typedef struct {
    server_options options;
    struct event_base *base;
    worker *worker;
    monitor *monitor;
    metrics metrics;
    uint64_t random; /* for ids and seeds */
    size_t started;  /* Unix time */
} service;

/* ---- routes.c */

http_handler routes_handle; /* `user` is the service */
void routes_refuse(http_call *call, const api *shape, const refusal *why);

/* Fills `info`, or refuses with a 503. */
bool routes_need_engine(service *s, sluice_engine_info *info, refusal *why);

/* Reads a call's body. Free the task after a refusal too. */
bool routes_read_task(service *s, http_call *call, const api *from, int context, task *t, refusal *why);

/* ---- exchange.c */

/* Answers a request for a reply: at once if it is refused, and otherwise as the engine works. */
void exchange_start(service *s, http_call *call, const api *from);
extern const worker_listener exchange_listener;

#endif

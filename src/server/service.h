/* service.h - what the routes share. It does not change once the server is open, and its parts guard
 * themselves, so every connection's thread may use it. */
#ifndef SLUICE_SERVER_SERVICE_H
#define SLUICE_SERVER_SERVICE_H

#include "server/api.h"
#include "server/http.h"
#include "server/server.h"
#include "server/worker.h"

typedef struct {
    server_options options;
    budget *budget;
    worker *worker;
    monitor *monitor;
    sound_images sound_images;
    size_t started; /* Unix time */
} service;

/* ---- routes.c */

http_handlers routes_handlers(service *s);

/* Sets the headers that tell a client what to do about a refusal, if `why` is one. */
void routes_advise(http_call *call, const refusal *why);

/* Logs the status, the route and the cause. */
void routes_log_refusal(service *s, const http_call *call, const refusal *why);

/* Does both, and replies in the shape of the route's API. */
void routes_refuse(service *s, http_call *call, const refusal *why);

/* ---- exchange.c */

/* Answers a POST to one of the APIs. */
void exchange_serve(service *s, http_call *call, const api *from);

#endif

/* server.h - the HTTP server.
 *
 *     HTTP thread                                               the caller's thread
 *     http -> routes -> an API reads a task -> exchange -> worker -> sluice_submit(), sluice_engine_step()
 *     http <------- that API writes an answer <- exchange <- worker <- events
 *
 * One thread calls these functions, in this order. The process must ignore SIGPIPE. */
#ifndef SLUICE_SERVER_SERVER_H
#define SLUICE_SERVER_SERVER_H

#include "sluice.h"

typedef struct server server;

/* The strings and the model must outlive the server. */
typedef struct {
    const sluice_model *model;
    const char *model_name;
    const char *host;
    int port;            /* 0 for any that is free */
    const char *api_key; /* NULL for none */
    /* Called on the HTTP thread as a request ends. No line holds anything that a client sent. */
    void (*on_log)(const char *line);
} server_options;

/* All the host memory that a server will use, for the engine's `reserved_host_bytes`: a share of the
 * machine's RAM, or of the cap on it in `engine`. Any thread. */
uint64_t server_memory_bytes(const sluice_engine_options *engine);

/* Binds the port and starts the HTTP thread, which answers 503 to whatever needs the engine. */
sluice_status server_open(server **out, const server_options *options, sluice_error *err);

const char *server_url(const server *s);
bool server_is_loopback(const server *s);

/* Steps the engine until `should_stop`. Requests that remain then end with an error. */
void server_run(server *s, sluice_engine *engine, bool should_stop(void));

/* Gives clients a moment to read what is left. NULL does nothing. */
void server_close(server *s);

#endif

/* http.h - libevent's HTTP server, with limits, and with a way to learn that a client has left.
 * Opened before the HTTP thread starts and closed after it ends; in between, that thread's alone. */
#ifndef SLUICE_SERVER_HTTP_H
#define SLUICE_SERVER_HTTP_H

#include <event2/event.h>

#include "base/buffer.h"

enum {
    HTTP_MAX_BODY_BYTES = 16 << 20,
    HTTP_MAX_HEADER_BYTES = 64 << 10,
    HTTP_MAX_UNREAD_BYTES = 16 << 20, /* of a stream */
    HTTP_MAX_CONNECTIONS = 256,       /* more wait to be accepted */
    HTTP_IDLE_SECONDS = 60 /* that a client may send nothing, or read nothing, when it is its turn */
};

typedef struct http http;

/* A request that has been read in full. Valid until it is answered, or until its `on_gone` has been called.
 */
typedef struct http_call http_call;

typedef void http_handler(void *user, http_call *call);

/* Close it after a failure too. */
sluice_status http_open(http **out, struct event_base *base, const char *host, int port,
                        http_handler *handler, void *user, sluice_error *err);
void http_close(http *h);

const char *http_url(const http *h); /* with the real address and port */
bool http_is_loopback(const http *h);
void http_stop_accepting(http *h);
bool http_all_sent(const http *h);

/* ---- Calls */

typedef enum { METHOD_GET, METHOD_POST, METHOD_OPTIONS, METHOD_OTHER } http_method; /* HEAD counts as GET */

http_method http_method_of(const http_call *call);
const char *http_path(const http_call *call);                     /* without the query */
const char *http_header(const http_call *call, const char *name); /* NULL if absent */
bool http_body(const http_call *call, span *body);                /* false if there is no memory */

void http_set_header(http_call *call, const char *name, const char *value);

/* Answers the call. If `body` has failed, closes the connection. */
void http_reply(http_call *call, int status, const char *type, const buffer *body);

/* For a call that is answered later: `on_gone` is called if the connection ends first, also from inside
 * http_stream(). False if there is no memory. */
bool http_watch(http_call *call, void on_gone(void *user), void *user);

/* Sends the next piece of a stream, and the headers before the first. `last` answers the call. Closes the
 * connection if `piece` has failed, or if too much is unread. */
void http_stream(http_call *call, const buffer *piece, bool last);

#endif

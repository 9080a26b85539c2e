/* http.h - HTTP, by libmicrohttpd, with a thread for each connection. Handlers run on that thread, and may
 * block. It reads from a socket only as fast as requests are answered, and asks for a reply's bytes only as
 * fast as the client reads them. */
#ifndef SLUICE_SERVER_HTTP_H
#define SLUICE_SERVER_HTTP_H

#include "base/buffer.h"
#include "server/budget.h"
#include "server/logger.h"

enum {
    HTTP_MAX_BODY_BYTES = 64 << 20,
    HTTP_MAX_HEADER_BYTES = 64 << 10 /* with the request line, and the headers of the reply */
};

typedef struct http http;

/* A request and its reply. Only its connection's thread may use it. */
typedef struct http_call http_call;

typedef struct {
    /* Sees the headers, before any of the body is read, and sets `why` to refuse the request. Returns whether
     * the client has shown that it may use the model. */
    bool (*check)(void *user, http_call *call, refusal *why);

    /* One of these then replies. A call that gets no reply closes its connection. */
    void (*serve)(void *user, http_call *call);
    void (*refuse)(void *user, http_call *call, const refusal *why);
    void *user;
} http_handlers;

/* Starts the listener. All of the arguments but `handlers` must outlive it. Close it after a failure too. */
sluice_status http_open(http **out, listener *l, budget *memory, logger *log, const http_handlers *handlers,
                        sluice_error *err);

/* Stops the listener, gives clients a moment to read the replies under way, and closes every connection. */
void http_close(http *h);

/* ---- Requests */

typedef enum { METHOD_GET, METHOD_POST, METHOD_OPTIONS, METHOD_OTHER } http_method; /* HEAD counts as GET */

http_method http_method_of(const http_call *call);
const char *http_path(const http_call *call);                     /* with no query and no spare slashes */
const char *http_header(const http_call *call, const char *name); /* NULL if absent */
connection *http_connection(const http_call *call);

/* Only a POST's body is read. Free it as soon as it has been parsed. */
span http_body(const http_call *call);
void http_free_body(http_call *call);

/* Waits at most so long for `fd` to be readable. -1 is no descriptor. False if the client has left. */
bool http_wait(const http_call *call, int fd, double seconds);

/* ---- Replies */

/* Both strings must last until the reply is made. */
void http_set_header(http_call *call, const char *name, const char *value);

/* Copies `body`, which must be small: it counts as part of the connection. */
void http_reply(http_call *call, int status, const char *type, const buffer *body);

/* A reply whose bytes stay with their owner. */
typedef struct {
    span bytes;

    /* NULL if that is all. Otherwise it is called each time that the last bytes have been sent, and blocks
     * until it has set the next, which are empty at the end. False breaks the connection. */
    bool (*next)(void *user, span *bytes);

    /* Called once, when the reply has been sent or the client has left. */
    void (*close)(void *user);
    void *user;
} http_source;

void http_reply_from(http_call *call, int status, const char *type, const http_source *source);

#endif

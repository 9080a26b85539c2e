#include "server/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

/* A connection. It has at most one call at a time, so the two are one struct. */
struct http_call {
    http *http;
    http_call *next;
    struct bufferevent *socket;
    struct evhttp_connection *connection; /* NULL until it is adopted */

    struct evhttp_request *request; /* NULL between calls */
    bool streaming;
    struct event *watch;
    void (*on_gone)(void *user);
    void *user;
};

struct http {
    struct event_base *base;
    struct evhttp *server;
    struct evconnlistener *listener; /* NULL once accepting has stopped */
    struct event *tick;
    struct evbuffer *outgoing; /* empty between uses */
    http_handler *handler;
    void *user;
    http_call *connections;
    int connection_count;
    bool loopback;
    char url[NI_MAXHOST + 32];
};

/* ---- Connections */

static void end_call(http_call *c) {
    if (c->watch) event_free(c->watch);
    c->watch = NULL;
    c->request = NULL;
    c->on_gone = NULL;
    c->streaming = false;
}

static void forget(http_call *c) {
    http *h = c->http;
    http_call **link = &h->connections;
    while (*link != c) link = &(*link)->next;
    *link = c->next;
    free(c);
    if (h->connection_count-- == HTTP_MAX_CONNECTIONS && h->listener) evconnlistener_enable(h->listener);
}

static void on_close(struct evhttp_connection *connection, void *user) {
    (void)connection;
    http_call *c = user;
    /* After a failed write libevent leaves an unanswered request to us. */
    if (c->request && !evhttp_request_get_connection(c->request)) evhttp_request_free(c->request);
    if (c->on_gone) c->on_gone(c->user);
    end_call(c);
    forget(c);
}

/* libevent 2.1 reports a new connection only by asking for its socket buffer. Once it has returned to the
 * loop, and before anything is read, that buffer's callback argument is the connection. */
static void adopt(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    http_call *c = user;
    struct bufferevent *socket = c->socket;
    void *connection = NULL;
    bufferevent_getcb(socket, NULL, NULL, NULL, &connection);
    c->connection = connection;
    if (connection)
        evhttp_connection_set_closecb(connection, on_close, c);
    else
        forget(c);
    bufferevent_decref(socket);
}

static struct bufferevent *on_accept(struct event_base *base, void *user) {
    http *h = user;
    struct bufferevent *socket = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    http_call *c = socket ? calloc(1, sizeof *c) : NULL;
    if (!c || event_base_once(base, -1, EV_TIMEOUT, adopt, c, NULL) != 0) {
        free(c); /* its requests will be turned away */
        return socket;
    }
    bufferevent_incref(socket);
    *c = (http_call){.http = h, .next = h->connections, .socket = socket};
    h->connections = c;
    if (++h->connection_count == HTTP_MAX_CONNECTIONS) evconnlistener_disable(h->listener);
    return socket;
}

/* Such as when the process has no file descriptors left. Trying again at once would spin. */
static void on_accept_error(struct evconnlistener *listener, void *user) {
    (void)user;
    evconnlistener_disable(listener);
}

static void on_request(struct evhttp_request *request, void *user) {
    http *h = user;
    http_call *c = h->connections;
    while (c && c->connection != evhttp_request_get_connection(request)) c = c->next;
    if (!c) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    c->request = request;
    h->handler(h->user, c);
}

/* ---- Clients that leave. libevent does not look at a socket while it waits for our answer. */

static void close_if_gone(http_call *c) {
    struct pollfd socket = {.fd = bufferevent_getfd(c->socket), .events = POLLRDHUP};
    if (poll(&socket, 1, 0) > 0) evhttp_connection_free(c->connection);
}

static void on_stir(evutil_socket_t socket, short what, void *user) {
    (void)socket, (void)what;
    close_if_gone(user);
}

/* A reset is reported as EV_READ, not as EV_CLOSED. So is a pipelined request, which stays unread: the event
 * therefore fires once, and after that the clock looks. */
bool http_watch(http_call *call, void on_gone(void *user), void *user) {
    call->watch =
        event_new(call->http->base, bufferevent_getfd(call->socket), EV_CLOSED | EV_READ, on_stir, call);
    if (!call->watch || event_add(call->watch, NULL) != 0) return false;
    call->on_gone = on_gone;
    call->user = user;
    return true;
}

static void on_tick(evutil_socket_t unused, short what, void *user) {
    (void)unused, (void)what;
    http *h = user;
    for (http_call *c = h->connections, *next; c; c = next) {
        next = c->next;
        if (c->watch && !event_pending(c->watch, EV_READ, NULL)) close_if_gone(c);
    }
    if (h->listener && h->connection_count < HTTP_MAX_CONNECTIONS) evconnlistener_enable(h->listener);
}

/* ---- Opening and closing */

static sluice_status note_address(http *h, sluice_error *err) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST], port[16];
    if (getsockname(evconnlistener_get_fd(h->listener), (struct sockaddr *)&address, &size) != 0 ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot read the server's own address: %s", strerror(errno));
    snprintf(h->url, sizeof h->url, address.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", host,
             port);
    h->loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    return SLUICE_OK;
}

static sluice_status listen_on(http *h, const char *host, int port, sluice_error *err) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    const int unresolved = getaddrinfo(host, service, &hints, &addresses);
    if (unresolved)
        return FAIL(err, SLUICE_E_ARGUMENT, "cannot listen on '%s' (--host): %s", host,
                    gai_strerror(unresolved));
    const unsigned flags = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE;
    for (const struct addrinfo *a = addresses; a && !h->listener; a = a->ai_next)
        h->listener =
            evconnlistener_new_bind(h->base, NULL, NULL, flags, SOMAXCONN, a->ai_addr, (int)a->ai_addrlen);
    const int cause = errno;
    freeaddrinfo(addresses);
    if (!h->listener)
        return FAIL(err, SLUICE_E_IO, "cannot listen on %s port %d: %s; choose another with --host or --port",
                    host, port, strerror(cause));
    if (!evhttp_bind_listener(h->server, h->listener)) {
        evconnlistener_free(h->listener);
        h->listener = NULL;
        return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    }
    evconnlistener_set_error_cb(h->listener, on_accept_error);
    /* Connections inherit this. Without it a token can wait 40 ms for the last one's acknowledgement. */
    setsockopt(evconnlistener_get_fd(h->listener), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return note_address(h, err);
}

sluice_status http_open(http **out, struct event_base *base, const char *host, int port,
                        http_handler *handler, void *user, sluice_error *err) {
    http *h = *out = calloc(1, sizeof *h);
    if (h)
        *h = (http){.base = base,
                    .server = evhttp_new(base),
                    .tick = event_new(base, -1, EV_PERSIST, on_tick, h),
                    .outgoing = evbuffer_new(),
                    .handler = handler,
                    .user = user};
    if (!h || !h->server || !h->tick || !h->outgoing ||
        event_add(h->tick, &(struct timeval){.tv_sec = 1}) != 0)
        return FAIL(err, SLUICE_E_MEMORY, "no memory for the server");
    evhttp_set_max_body_size(h->server, HTTP_MAX_BODY_BYTES);
    evhttp_set_max_headers_size(h->server, HTTP_MAX_HEADER_BYTES);
    evhttp_set_timeout(h->server, HTTP_IDLE_SECONDS);
    evhttp_set_flags(h->server, EVHTTP_SERVER_LINGERING_CLOSE); /* so that a client gets to read its 413 */
    evhttp_set_allowed_methods(h->server, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST |
                                              EVHTTP_REQ_OPTIONS | EVHTTP_REQ_PUT | EVHTTP_REQ_PATCH |
                                              EVHTTP_REQ_DELETE);
    evhttp_set_default_content_type(h->server, NULL);
    evhttp_set_bevcb(h->server, on_accept, h);
    evhttp_set_gencb(h->server, on_request, h);
    return listen_on(h, host, port, err);
}

void http_close(http *h) {
    if (!h) return;
    h->listener = NULL;
    if (h->server) evhttp_free(h->server);
    if (h->tick) event_free(h->tick);
    if (h->outgoing) evbuffer_free(h->outgoing);
    free(h);
}

const char *http_url(const http *h) {
    return h->url;
}

bool http_is_loopback(const http *h) {
    return h->loopback;
}

void http_stop_accepting(http *h) {
    if (h->listener) evconnlistener_disable(h->listener);
    h->listener = NULL;
}

static size_t unsent_bytes(const http_call *c) {
    return evbuffer_get_length(bufferevent_get_output(c->socket));
}

bool http_all_sent(const http *h) {
    for (const http_call *c = h->connections; c; c = c->next)
        if (c->request || unsent_bytes(c) > 0) return false;
    return true;
}

/* ---- Calls */

http_method http_method_of(const http_call *call) {
    switch (evhttp_request_get_command(call->request)) {
    case EVHTTP_REQ_GET:
    case EVHTTP_REQ_HEAD: return METHOD_GET;
    case EVHTTP_REQ_POST: return METHOD_POST;
    case EVHTTP_REQ_OPTIONS: return METHOD_OPTIONS;
    default: return METHOD_OTHER;
    }
}

const char *http_path(const http_call *call) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(call->request));
    return path ? path : "";
}

const char *http_header(const http_call *call, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(call->request), name);
}

bool http_body(const http_call *call, span *body) {
    struct evbuffer *input = evhttp_request_get_input_buffer(call->request);
    *body = (span){(const char *)evbuffer_pullup(input, -1), evbuffer_get_length(input)};
    return body->data || body->size == 0;
}

void http_set_header(http_call *call, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(call->request), name, value);
}

static bool stage(http *h, const buffer *bytes) {
    return !bytes->failed && (bytes->size == 0 || evbuffer_add(h->outgoing, bytes->data, bytes->size) == 0);
}

void http_reply(http_call *call, int status, const char *type, const buffer *body) {
    struct evhttp_request *request = call->request;
    const bool head = evhttp_request_get_command(request) == EVHTTP_REQ_HEAD;
    if (type) http_set_header(call, "Content-Type", type);
    end_call(call);
    if (head || stage(call->http, body))
        evhttp_send_reply(request, status, NULL, call->http->outgoing);
    else
        evhttp_connection_free(call->connection);
}

void http_stream(http_call *call, const buffer *piece, bool last) {
    struct evhttp_request *request = call->request;
    if (unsent_bytes(call) > HTTP_MAX_UNREAD_BYTES || !stage(call->http, piece)) {
        evhttp_connection_free(call->connection);
        return;
    }
    if (!call->streaming) {
        call->streaming = true;
        http_set_header(call, "Content-Type", "text/event-stream");
        http_set_header(call, "X-Accel-Buffering", "no"); /* for nginx */
        /* An HTTP/1.0 stream ends by closing. Asked to keep it alive, libevent would declare it empty. */
        const char *wish = http_header(call, "Connection");
        if (wish && evutil_ascii_strcasecmp(wish, "keep-alive") == 0)
            evhttp_remove_header(evhttp_request_get_input_headers(request), "Connection");
        evhttp_send_reply_start(request, HTTP_OK, NULL);
    }
    evhttp_send_reply_chunk(request, call->http->outgoing);
    if (!last) return;
    end_call(call);
    evhttp_send_reply_end(request);
}

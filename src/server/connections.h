/* connections.h - the listening socket, and which clients get to keep a connection.
 *
 * At any time a connection waits either for its client (to send a request, or to read a reply) or for the
 * server. Only while it waits for its client can it be closed: when its time runs out, or to make room for
 * a new one. So however many clients dawdle, the next one gets in.
 *
 * The listener's thread accepts sockets and enforces both rules. To close a connection it only shuts the
 * socket down, which the thread that serves it notices as it would a client's leaving. Any thread may call
 * these. */
#ifndef SLUICE_SERVER_CONNECTIONS_H
#define SLUICE_SERVER_CONNECTIONS_H

#include <sys/socket.h>

#include "base/error.h"

/* A wait for a client lasts at most this long, and a second more for each CLIENT_LEAST_RATE bytes of a body
 * or a reply that it moves. It cannot save up more than CLIENT_WAIT_SECONDS. */
enum { CLIENT_WAIT_SECONDS = 60, CLIENT_LEAST_RATE = 16 << 10 };

typedef struct listener listener;
typedef struct connection connection;

/* Takes over an accepted socket, and returns whether listener_add() will be called for it. */
typedef bool socket_taker(void *user, int socket, const struct sockaddr *address, socklen_t size);

/* Binds the port. Close it after a failure too. */
sluice_status listener_open(listener **out, const char *host, int port, int capacity, sluice_error *err);
sluice_status listener_start(listener *l, socket_taker *take, void *user, sluice_error *err);

/* Closes the port. Connections stay, and their time no longer runs out. */
void listener_stop(listener *l);

/* Every connection must have been removed. NULL does nothing. */
void listener_close(listener *l);

const char *listener_url(const listener *l); /* with the real address and port */
bool listener_is_loopback(const listener *l);

/* Whether connections are being closed to make room, so that none should be kept alive. */
bool listener_is_crowded(listener *l);

/* The connection starts by waiting for its client. NULL if there is no room. Remove it before the socket is
 * closed. */
connection *listener_add(listener *l, int socket);
void connection_remove(connection *c);

int connection_socket(const connection *c);

/* A trusted connection has presented an acceptable request that needed the key, if there is one. Others are
 * closed before it. */
void connection_set_trusted(connection *c, bool trusted);

void connection_wait_for_server(connection *c);
void connection_wait_for_client(connection *c, double seconds);

/* The client has sent or read `bytes` more of something that takes `held_bytes` of our memory. It counts as
 * stalled since it last moved a sixteenth of that, so a trickle does not keep much memory. */
void connection_count_progress(connection *c, size_t bytes, size_t held_bytes);

/* 0 while it waits for the server. */
double connection_stalled_seconds(connection *c);

void connection_evict(connection *c);
bool connection_is_evicted(connection *c);

#endif

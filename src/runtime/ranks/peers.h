/* peers.h - a rank's connections to the others: on rank 0 one to each, and elsewhere one to rank 0. They
 * carry what the hosts tell each other. No activation passes here.
 *
 * A thread watches them, since the owner may be waiting for its GPU, and that for a rank that is no more. It
 * sends heartbeats, and declares a failure when a connection ends, when one is silent for the timeout, or
 * when work is due and no rank advances. The first failure is kept, is sent to the other ranks, and ends
 * every wait. All calls are the owner's, one thread at a time. */
#ifndef SLUICE_RUNTIME_RANKS_PEERS_H
#define SLUICE_RUNTIME_RANKS_PEERS_H

#include <pthread.h>
#include <stdatomic.h>

#include "base/buffer.h"

enum { RANK_NAME_BYTES = 128 };

typedef struct {
    int socket;
    char name[RANK_NAME_BYTES]; /* such as "rank 1 (spark-2, GPU 0)" */
    pthread_mutex_t reading, writing;
    buffer received;   /* the start of a frame */
    buffer messages;   /* whole frames that the owner has yet to take */
    atomic_bool heard; /* since the watcher last looked */
    atomic_uint_fast64_t position;
    double silent_seconds; /* the watcher's */
} peer;

typedef struct {
    /* The owner sets these before peers_watch(). */
    char name[RANK_NAME_BYTES];        /* its own */
    void (*on_failure)(void *context); /* on the watcher's thread */
    void *context;

    /* And these at any time. */
    atomic_int timeout_seconds;
    atomic_uint_fast64_t position; /* grows as it works, and alike on all ranks */
    atomic_int due_seconds;   /* unless 0, rank 0 is waiting for work that must not stand still for so long */
    atomic_bool is_ending;    /* it is telling the others to end, so one that has gone is no failure */
    bool spins;               /* it polls for a moment before it sleeps, which spares a step the waking */
    sluice_progress *on_wait; /* may end a wait, as a failure */
    void *user;

    int count;
    peer peer[SLUICE_MAX_RANKS - 1];

    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t watcher;
    bool has_watcher, closing;
    atomic_bool failed;
    sluice_error failure;
} peer_set;

/* Takes zeros, and the sockets. */
void peers_open(peer_set *p, const int *sockets, int count, int timeout_seconds);
sluice_status peers_watch(peer_set *p, sluice_error *err);
void peers_close(peer_set *p);

/* Exchanges the places of two peers, before peers_watch(). */
void peers_swap(peer_set *p, int a, int b);

/* A failure to send shows as a failure of the set. */
void peers_send(peer_set *p, int to, span message);

/* Waits for the next message, which replaces the buffer's contents. Before peers_watch(), it waits at
 * most `seconds`. */
sluice_status peers_receive(peer_set *p, int from, buffer *message, int seconds, sluice_error *err);

/* Declares a failure, in words that make sense on every rank, unless there is one already. */
void peers_fail(peer_set *p, const sluice_error *cause);

/* The same for one that may follow from another rank's, whose news is given a moment to arrive. */
void peers_fail_unless_other(peer_set *p, const sluice_error *cause);

sluice_status peers_status(peer_set *p, sluice_error *err);

#endif

/* remote.h - a model on the hub: finding its files, and reading them. Failures that may pass are retried. */
#ifndef SLUICE_HUB_REMOTE_H
#define SLUICE_HUB_REMOTE_H

#include "hub/catalog.h"
#include "hub/client.h"

typedef struct {
    hub_name name;          /* with the repository in the hub's own case */
    const hub_model *model; /* whole, and with every hash */
    bool has_vision;        /* the last of the model's files is its vision file */
    bool unreachable;       /* of a failure: the network or the hub is down */

    const hub_observer *observer;
    network_settings settings;
    client *client;
    bool has_answered;
    catalog catalog;
    hub_model with_vision; /* owns its list of files */
} remote;

/* Finds the model on the main branch, or lists the choices. Call remote_close() whatever this returns. */
sluice_status remote_open(remote *r, const hub_name *name, const hub_observer *observer, sluice_error *err);
void remote_close(remote *r);

/* Adds the model's vision file to its files, if the repository has one. */
sluice_status remote_add_vision(remote *r, sluice_error *err);

typedef sluice_status remote_sink(void *user, uint64_t offset, span bytes, sluice_error *err);

/* Gives the sink each byte from `from` up to `to`, once and in order. */
sluice_status remote_read(remote *r, const hub_file *file, uint64_t from, uint64_t to, remote_sink *sink,
                          void *user, sluice_error *err);

#endif

/* reply.h - what the headers of an HTTP reply say. */
#ifndef SLUICE_HUB_REPLY_H
#define SLUICE_HUB_REPLY_H

#include "base/buffer.h"

/* Starts as {0}. A number that the reply does not give is -1. */
typedef struct {
    int status;
    int64_t length;                   /* of the body */
    int64_t range_start, range_total; /* where the body lies in its file, and that file's size */
    int64_t wait_seconds;             /* before asking again */
    buffer location, next_page;       /* may be relative */
    buffer error_code, error_message; /* the hub's own; printable ASCII */
} http_reply;

/* Takes one line. A status line starts afresh. */
void reply_read_header(http_reply *reply, span line);

void reply_clear(http_reply *reply);

#endif

/* access.h - who may use the server.
 *
 * With a key, whoever has it. Without one, any program that reaches the port, but no web page from elsewhere.
 * A browser names a page's origin in Origin. A page can also point its own domain at this machine, and so
 * share our origin; but then Host holds that domain, where a user would have an address or "localhost".
 * Any thread. */
#ifndef SLUICE_SERVER_ACCESS_H
#define SLUICE_SERVER_ACCESS_H

#include "server/fields.h"

typedef struct {
    const char *api_key;   /* NULL for none */
    const char *host_name; /* what the server was told to listen on */
} access_rules;

/* A request's headers; NULL if absent. */
typedef struct {
    const char *host, *origin, *authorization, *x_api_key;
} access_headers;

bool access_check(const access_rules *rules, const access_headers *headers, bool needs_key, refusal *why);

#endif

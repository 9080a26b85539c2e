/* digest.h - computes the hash that the hub lists for a file, with libcrypto. */
#ifndef SLUICE_HUB_DIGEST_H
#define SLUICE_HUB_DIGEST_H

#include "hub/catalog.h"

typedef struct digest digest;

sluice_status digest_open(digest **out, sluice_error *err);
void digest_close(digest *d);

/* Starts on a file, whose listed hash tells which kind to compute. */
void digest_begin(digest *d, const hub_file *file);
void digest_add(digest *d, span bytes);

/* In hexadecimal. Fails if any step since digest_begin() did. */
sluice_status digest_end(digest *d, char hash[MAX_HASH_BYTES + 1], sluice_error *err);

#endif

/* ram.h - the memory behind the RAM tier's slots.
 *
 * It comes in pieces of about a gigabyte, since drivers have failed to pin larger ones. Many threads touch
 * its huge pages before it is pinned, which is eight times as fast as letting the driver do so. A piece that
 * cannot be pinned, as under a limit on locked memory, is used as it is: copies from it are only slower. */
#ifndef SLUICE_EXPERTS_RAM_H
#define SLUICE_EXPERTS_RAM_H

#include "ops/backend.h"
#include "runtime/experts/directory.h"

typedef struct {
    uint8_t *data;
    uint64_t bytes;
    bool pinned;
} ram_piece;

typedef struct {
    ram_piece *piece;
    int pieces;
    uint64_t unpinned_bytes;
} ram_tier;

/* Gives each of the directory's RAM slots its record. Closing is safe after a failure, and on {0}. */
sluice_status ram_open(ram_tier *ram, directory *d, backend *be, int threads, sluice_error *err);
void ram_close(ram_tier *ram, backend *be);

bool ram_holds(const ram_tier *ram, const void *address, uint64_t bytes);

#endif

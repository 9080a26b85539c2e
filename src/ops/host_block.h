/* host_block.h - pinned host memory, for copies to and from a device. */
#ifndef SLUICE_OPS_HOST_BLOCK_H
#define SLUICE_OPS_HOST_BLOCK_H

#include "ops/backend.h"

typedef struct {
    uint8_t *data; /* page-aligned, and zero at first */
    uint64_t bytes;
} host_block;

sluice_status host_block_open(host_block *block, backend *be, uint64_t bytes, sluice_error *err);

/* Safe on a block that is all zeros or failed to open. No copy may still be using it. */
void host_block_close(host_block *block, backend *be);

#endif

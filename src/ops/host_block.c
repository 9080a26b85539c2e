#include "ops/host_block.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/arith.h"
#include "base/huge_pages.h"

sluice_status host_block_open(host_block *block, backend *be, uint64_t bytes, sluice_error *err) {
    *block = (host_block){0};
    void *data = huge_pages_map(&bytes);
    if (!data)
        return FAIL(err, SLUICE_E_MEMORY, "cannot allocate %.3f GiB of RAM: %s", in_gib(bytes),
                    strerror(errno));
    const sluice_status status = be->call->pin(be, data, bytes, err);
    if (status == SLUICE_OK)
        *block = (host_block){data, bytes};
    else
        munmap(data, bytes);
    return status;
}

void host_block_close(host_block *block, backend *be) {
    if (!block->data) return;
    be->call->unpin(be, block->data);
    munmap(block->data, block->bytes);
    *block = (host_block){0};
}

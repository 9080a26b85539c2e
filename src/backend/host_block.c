#include "backend/host_block.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arith.h"

sluice_status host_block_open(host_block *block, backend *be, uint64_t bytes, sluice_error *err) {
    *block = (host_block){0};
    const uint64_t page_bytes = sysconf(_SC_PAGESIZE);
    bytes = ROUND_UP(MAX_OF(bytes, 1), page_bytes);
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return FAIL(err, SLUICE_E_MEMORY, "cannot allocate %.3f GiB of RAM: %s", in_gib(bytes),
                    strerror(errno));
    madvise(data, bytes, MADV_HUGEPAGE); /* pinning is several times quicker with them, and works without */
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

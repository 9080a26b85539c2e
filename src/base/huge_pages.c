#include "base/huge_pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/arith.h"

/* mmap() promises no such alignment, so more is mapped and the ends are given back. */
void *huge_pages_map(uint64_t *bytes) {
    *bytes = ROUND_UP(MAX_OF(*bytes, 1), (uint64_t)sysconf(_SC_PAGESIZE));
    uint8_t *mapped =
        mmap(NULL, *bytes + HUGE_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    const uint64_t skipped = -(uintptr_t)mapped % HUGE_PAGE_BYTES;
    uint8_t *data = mapped + skipped;
    if (skipped > 0) munmap(mapped, skipped);
    munmap(data + *bytes, HUGE_PAGE_BYTES - skipped);
    madvise(data, *bytes, MADV_HUGEPAGE);
    return data;
}

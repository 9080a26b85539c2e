#include "engine/pages.h"

#include <assert.h>
#include <stdlib.h>

sluice_status page_pool_open(page_pool *pages, int count, sluice_error *err) {
    *pages = (page_pool){.count = count,
                         .holders = calloc(count, sizeof *pages->holders),
                         .free_pages = calloc(count, sizeof *pages->free_pages)};
    if (!pages->holders || !pages->free_pages)
        return FAIL(err, SLUICE_E_MEMORY, "no memory to keep track of %d cache pages", count);
    for (int32_t page = count - 1; page >= 0; page--) pages->free_pages[pages->free_count++] = page;
    return SLUICE_OK;
}

void page_pool_close(page_pool *pages) {
    free(pages->holders);
    free(pages->free_pages);
    *pages = (page_pool){0};
}

int32_t page_take(page_pool *pages) {
    while (pages->free_count == 0)
        if (!pages->reclaim || !pages->reclaim(pages->reclaim_context)) return PAGE_NONE;
    const int32_t page = pages->free_pages[--pages->free_count];
    pages->holders[page] = 1;
    return page;
}

void page_share(page_pool *pages, int32_t page) {
    assert(pages->holders[page] > 0);
    pages->holders[page]++;
}

void page_release(page_pool *pages, int32_t page) {
    assert(pages->holders[page] > 0);
    if (--pages->holders[page] == 0) pages->free_pages[pages->free_count++] = page;
}

/* pages.h - which of the KV cache's pages are in use. A page has a count of its holders, and is free
 * when that is 0. Only numbers are kept here: the memory is the stage's. Engine thread only. */
#ifndef SLUICE_ENGINE_PAGES_H
#define SLUICE_ENGINE_PAGES_H

#include "base/error.h"

enum { PAGE_NONE = -1 };

typedef struct {
    int count, free_count;
    int32_t *holders;    /* [count] */
    int32_t *free_pages; /* [count]: a stack */

    /* Asks a holder that can do without its pages to release some. False if it has none. May be NULL. */
    bool (*reclaim)(void *context);
    void *reclaim_context;
} page_pool;

sluice_status page_pool_open(page_pool *pages, int count, sluice_error *err);
void page_pool_close(page_pool *pages); /* safe on {0}, and after a failed open */

/* A page with one holder, or PAGE_NONE. */
int32_t page_take(page_pool *pages);

/* No step may write to a position that another holder reads. */
void page_share(page_pool *pages, int32_t page);
void page_release(page_pool *pages, int32_t page);

#endif

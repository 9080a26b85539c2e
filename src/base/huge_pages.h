/* huge_pages.h - large blocks of RAM, in transparent huge pages where the system allows them.
 *
 * Those are several times quicker to pin, and a direct read into them is a few segments for the disk, where
 * small pages make it hundreds. Everything works without them. */
#ifndef SLUICE_BASE_HUGE_PAGES_H
#define SLUICE_BASE_HUGE_PAGES_H

#include <stdint.h>

enum { HUGE_PAGE_BYTES = 2 << 20 };

/* Zeroed, and aligned to HUGE_PAGE_BYTES. Rounds `*bytes` up to whole small pages. NULL, with errno set, if
 * there is no memory. munmap() releases it. */
void *huge_pages_map(uint64_t *bytes);

#endif

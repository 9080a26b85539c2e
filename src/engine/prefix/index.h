/* index.h - what files the folder holds, kept in memory so that no request has to list them.
 *
 * It is three sorted arrays of pointers. A look-up is a binary search, and a change also shifts pointers,
 * which takes microseconds for 100,000 files. One thread at a time. */
#ifndef SLUICE_ENGINE_PREFIX_INDEX_H
#define SLUICE_ENGINE_PREFIX_INDEX_H

#include <time.h>

#include "engine/prefix/file.h"

typedef struct {
    node_name name;
    struct timespec used_at;
    uint64_t bytes;
} indexed_file;

typedef enum {
    BY_NAME,
    BY_AGE,    /* the least recently used first, and of equals the deepest */
    BY_PARENT, /* and of one parent's children, the most recently used first */
    INDEX_ORDERS
} index_order;

/* Starts as {0}. */
typedef struct {
    indexed_file **sorted[INDEX_ORDERS];
    size_t count, capacity;
    uint64_t bytes;
} file_index;

static inline int compare_times(struct timespec a, struct timespec b) {
    if (a.tv_sec != b.tv_sec) return a.tv_sec < b.tv_sec ? -1 : 1;
    return (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

void file_index_clear(file_index *index);

/* To fill an empty index, append every file and then sort. Appending is false if memory runs out. */
bool file_index_append(file_index *index, const indexed_file *file);
void file_index_sort(file_index *index);

/* Replaces any file of the same name. False if memory runs out. */
bool file_index_put(file_index *index, const indexed_file *file);
void file_index_forget(file_index *index, const node_name *name);
bool file_index_has(const file_index *index, const node_name *name);

/* Gives up to `most` files with the same parent as `name`, the most recently used first, and their number. */
int file_index_siblings(const file_index *index, const node_name *name, node_name *out, int most);

#endif

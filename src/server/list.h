/* list.h - a growing array. It starts as {0}, is released with free(list.item), and belongs to one thread. */
#ifndef SLUICE_SERVER_LIST_H
#define SLUICE_SERVER_LIST_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define LIST_OF(type)                                                                                        \
    struct {                                                                                                 \
        type *item;                                                                                          \
        size_t count, capacity;                                                                              \
    }

/* Adds a zeroed element and gives its address, or NULL if there is no memory. Earlier elements may move. */
#define LIST_ADD(list) list_add(&(list).item, &(list).count, &(list).capacity, sizeof *(list).item)

static inline void *list_add(void *items_address, size_t *count, size_t *capacity, size_t item_bytes) {
    char *items;
    memcpy(&items, items_address, sizeof items);
    if (*count == *capacity) {
        const size_t grown = *capacity ? 2 * *capacity : 4;
        items = reallocarray(items, grown, item_bytes);
        if (!items) return NULL;
        memcpy(items_address, &items, sizeof items);
        *capacity = grown;
    }
    return memset(items + (*count)++ * item_bytes, 0, item_bytes);
}

#endif

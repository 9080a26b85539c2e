/* arena.h - cuts arrays from one block of memory. With no block it only counts, so the code that lays
 * memory out is also the code that plans it. */
#ifndef SLUICE_BASE_ARENA_H
#define SLUICE_BASE_ARENA_H

#include <stddef.h>
#include <stdint.h>

enum { ARENA_ALIGNMENT = 256 };

typedef struct {
    uint8_t *base; /* NULL to count */
    uint64_t used_bytes;
} arena;

static inline void *arena_take(arena *a, uint64_t bytes) {
    void *start = a->base ? a->base + a->used_bytes : NULL;
    a->used_bytes += (bytes + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    return start;
}

#define ARENA_ARRAY(a, type, count) ((type *)arena_take((a), sizeof(type) * (uint64_t)(count)))

#endif

#include "runtime/experts/heap.h"

#include <assert.h>

static bool precedes(const heap *h, expert_id a, expert_id b) {
    return is_colder(h->heat, a, b) != h->hottest_first;
}

static void put(heap *h, int at, expert_id id) {
    h->member[at] = id;
    h->position[id] = at;
}

/* Moves the gap at `at` up or down to where `id` belongs. */
static void sift(heap *h, int at, expert_id id) {
    for (; at > 0 && precedes(h, id, h->member[(at - 1) / 2]); at = (at - 1) / 2)
        put(h, at, h->member[(at - 1) / 2]);
    for (int child; (child = 2 * at + 1) < h->count; at = child) {
        if (child + 1 < h->count && precedes(h, h->member[child + 1], h->member[child])) child++;
        if (!precedes(h, h->member[child], id)) break;
        put(h, at, h->member[child]);
    }
    put(h, at, id);
}

void heap_add(heap *h, expert_id id) {
    sift(h, h->count++, id);
}

void heap_remove(heap *h, expert_id id) {
    const int at = h->position[id];
    assert(at < h->count && h->member[at] == id);
    if (at != --h->count) sift(h, at, h->member[h->count]);
}

/* heap.h - experts in order of heat, with the coldest or the hottest on top. Any member can be taken out.
 * A member's heat must not change. */
#ifndef SLUICE_RUNTIME_EXPERTS_HEAP_H
#define SLUICE_RUNTIME_EXPERTS_HEAP_H

#include "runtime/experts/layout.h"

typedef struct {
    const double *heat; /* by expert */
    int32_t *position;  /* by expert: its index in `member`. Heaps with no member in common may share it. */
    expert_id *member;
    int count;
    bool hottest_first;
} heap;

/* A total order: of two that are equally hot, the higher id counts as colder. */
static inline bool is_colder(const double *heat, expert_id a, expert_id b) {
    return heat[a] < heat[b] || (heat[a] == heat[b] && a > b);
}

static inline expert_id heap_top(const heap *h) {
    return h->count > 0 ? h->member[0] : NO_EXPERT;
}

void heap_add(heap *h, expert_id id);
void heap_remove(heap *h, expert_id id);

#endif

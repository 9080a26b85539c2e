/* groups.h - sorts a step's rows by expert. A "pair" is a row and one of its experts: row * used + rank. */
#ifndef SLUICE_OPS_CPU_GROUPS_H
#define SLUICE_OPS_CPU_GROUPS_H

#include "base/arena.h"
#include "ops/ops.h"

typedef struct {
    int32_t expert, first, count; /* a range of `pairs` */
} expert_group;

/* Only of the experts that are to run. */
typedef struct {
    int count, pair_count;
    expert_group *group;
    int32_t *pairs;
} expert_groups;

/* Raises the fault of each expert that is absent. */
expert_groups group_pairs(const step *s, const experts_op *op, arena *scratch);

static inline matrix expert_matrix(const experts_op *op, int32_t expert, int part) {
    const bool down = part == EXPERT_DOWN;
    return (matrix){op->table[expert].part[part], op->type[part], down ? op->hidden : op->width,
                    down ? op->width : op->hidden};
}

#endif

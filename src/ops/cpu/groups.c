#include "ops/cpu/groups.h"

#include <string.h>

#include "ops/cpu/cpu.h"

expert_groups group_pairs(const step *s, const experts_op *op, arena *scratch) {
    const int32_t pairs = s->rows * op->used;
    expert_groups sorted = {0};
    sorted.group = ARENA_ARRAY(scratch, expert_group, op->experts);
    sorted.pairs = ARENA_ARRAY(scratch, int32_t, pairs);

    int32_t count[MAX_EXPERTS], next[MAX_EXPERTS];
    memset(count, 0, op->experts * sizeof *count);
    for (int32_t pair = 0; pair < pairs; pair++) {
        const int32_t expert = op->expert_ids[pair];
        if (expert_set_has(&op->deferred, expert)) continue;
        if (op->table[expert].part[EXPERT_GATE])
            count[expert]++;
        else
            cpu_fault(s, pair / op->used, FAULT_EXPERT_ABSENT);
    }
    for (int32_t expert = 0; expert < op->experts; expert++) {
        if (count[expert] > 0)
            sorted.group[sorted.count++] = (expert_group){expert, sorted.pair_count, count[expert]};
        next[expert] = sorted.pair_count;
        sorted.pair_count += count[expert];
    }
    for (int32_t pair = 0; pair < pairs; pair++)
        if (count[op->expert_ids[pair]] > 0) sorted.pairs[next[op->expert_ids[pair]]++] = pair;
    return sorted;
}

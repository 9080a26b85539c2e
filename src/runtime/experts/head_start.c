/* head_start.c - keeps PCIe busy between two layers of a prompt that fetches on demand.
 *
 *   transfer   | misses of layer 7 | head start of 8     | misses of layer 8
 *   compute      ... their experts   | mixer, router | ids
 *
 * A prompt of some hundred tokens uses most experts. So the hottest that the next layer lacks are sent behind
 * this one's misses, before its router has run. They are held from then until that layer has ended, and run
 * as a chunk of their own. */
#include "base/arith.h"
#include "runtime/experts/dispatch.h"

enum {
    FEWEST_ROWS_PER_EXPERT = 4, /* under uniform routing, 98% are then used */
    EXPERTS_PER_EARLY_ONE = 12, /* enough to outlast the mixer, and a CPU that ends a little late */
    SLOTS_PER_EARLY_ONE = 4     /* of those that could be emptied, so that a small cache keeps its hot set */
};

static int next_layer(const expert_dispatch *d, int layer) {
    do layer++;
    while (layer < d->step.end_layer && !layout_has_experts(d->layout, layer));
    return layer;
}

/* Of those that only RAM has, and that are not held. */
static expert_id hottest_in_ram(const expert_dispatch *d, int layer) {
    const directory *dir = &d->store->directory;
    expert_id best = NO_EXPERT;
    for (int e = 0; e < d->layout->experts; e++) {
        if (!layout_owns(d->layout, e)) continue;
        const expert_id id = layout_id(d->layout, layer, e);
        if (dir->entry[id].held || directory_find(dir, id, TIER_DEVICE) || !directory_find(dir, id, TIER_RAM))
            continue;
        if (best == NO_EXPERT || dir->heat[id] > dir->heat[best]) best = id;
    }
    return best;
}

sluice_status head_start_send(expert_dispatch *d, int after_layer, sluice_error *err) {
    const expert_layout *layout = d->layout;
    const int layer = next_layer(d, after_layer);
    if (d->step.decode || layer >= d->step.end_layer ||
        d->step.rows * layout->used < FEWEST_ROWS_PER_EXPERT * layout->experts)
        return SLUICE_OK;

    directory *dir = &d->store->directory;
    const int class_index = layout->layer[layer].class_index;
    const class_directory *c = &dir->class_of[class_index];
    const int most = MIN_OF(layout->experts / EXPERTS_PER_EARLY_ONE,
                            c->pool[TIER_DEVICE].vacancies + c->on_device.count / SLOTS_PER_EARLY_ONE);
    int count = 0;
    for (expert_id id; count < most && (id = hottest_in_ram(d, layer)) != NO_EXPERT; count++) {
        directory_hold(dir, id);
        d->head_start.list[count] = (miss){.id = id};
    }
    d->head_start.count = on_demand_place(d, class_index, d->head_start.list, &count);
    return store_upload(d->store, d->store->transfers, count, err);
}

sluice_status head_start_run(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                             sluice_error *err) {
    if (d->head_start.count == 0) return SLUICE_OK;
    expert_chunk *chunk = &d->chunk[HEAD_START_CHUNK];
    chunk_begin(d, chunk, layer);
    for (const miss *m = d->head_start.list; m < d->head_start.list + d->head_start.count; m++)
        chunk_add(d, chunk, m->id, directory_find(&d->store->directory, m->id, TIER_DEVICE));
    d->head_start.count = 0;
    chunk_send(d, chunk);
    return chunk_run(d, chunk, st, *op, err);
}

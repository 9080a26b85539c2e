/* One layer of a step that fetches only what it picks.
 *
 *   compute    router | picks to host | shared expert | hits | victims to RAM |      | misses | next layer
 *   host                              | wait, choose |
 *   transfer                                         | misses to the device, table |
 *
 * The hits are queued before the host knows the picks, by deferring every expert that the device lacks. So
 * in a layer with no misses the device does not wait for the host.
 *
 * The arrival of the picks shows that all earlier work has ended, on both queues. What is still running
 * touches only this layer's picks, and those are held: any other slot can be refilled with no fence. */
#include "base/arith.h"
#include "experts/state.h"

/* However long a prompt is, it warms its experts as this many tokens would, and so flushes no hot set. */
enum { PROMPT_WEIGHT_TOKENS = 8 };

typedef struct {
    expert_id id[MAX_EXPERTS];
    int count;
} miss_list;

static sluice_status run_hits(expert_store *s, int layer, const step *st, experts_op op, sluice_error *err) {
    const expert_layout *layout = s->layout;
    bool any = false;
    op.table = s->device_table + (int64_t)layer * layout->experts;
    op.deferred = (expert_set){0};
    for (int e = 0; e < layout->experts; e++) {
        if (directory_find(&s->directory, layout_id(layout, layer, e), TIER_DEVICE))
            any = true;
        else
            expert_set_add(&op.deferred, e);
    }
    return any ? store_launch(s, layer, st, &op, err) : SLUICE_OK;
}

/* Holds and warms each picked expert, and lists those that the device lacks. */
static sluice_status read_picks(expert_store *s, int layer, miss_list *misses, sluice_error *err) {
    directory *d = &s->directory;
    const double weight = s->decode ? 1 : MIN_OF(1, (double)PROMPT_WEIGHT_TOKENS / s->rows);
    directory_release_all(d);
    TRY(s->be->call->wait(s->be, s->picked, err));
    for (int i = 0; i < s->rows * s->layout->used; i++) {
        const int32_t pick = s->picks[i];
        if (pick < 0 || pick >= s->layout->experts)
            return FAIL(err, SLUICE_E_DEVICE, "the router of layer %d picked expert %d, of %d", layer, pick,
                        s->layout->experts);
        const expert_id id = layout_id(s->layout, layer, pick);
        if (!d->entry[id].held) {
            if (directory_find(d, id, TIER_DEVICE))
                s->traffic->device_hits++;
            else
                misses->id[misses->count++] = id;
            directory_hold(d, id);
        }
        directory_note_picks(d, id, weight);
    }
    return SLUICE_OK;
}

/* Evicts until `wanted` slots are vacant, or only held experts remain. Returns as move_down() does. */
static bool make_room(expert_store *s, int class_index, int wanted) {
    const class_directory *c = &s->directory.class_of[class_index];
    bool queued = false;
    while (c->shelf[TIER_DEVICE].vacancies < wanted && c->on_device.count > 0)
        queued |= move_down(s, class_index);
    return queued;
}

/* Brings up as many of `ids` as there is room for, and says how many. */
static sluice_status fetch_round(expert_store *s, int layer, const expert_id *ids, int *count,
                                 sluice_error *err) {
    backend *be = s->be;
    directory *d = &s->directory;
    const int class_index = s->layout->layer[layer].class_index;
    if (make_room(s, class_index, *count)) {
        be->call->signal(be, QUEUE_COMPUTE, s->vacated);
        be->call->follow(be, QUEUE_TRANSFER, s->vacated);
    }
    *count = MIN_OF(*count, directory_shelf(d, class_index, TIER_DEVICE)->vacancies);

    /* The link is started first, then the copies down; only then does the host wait for the disk. */
    int from_ram = 0, first_from_disk = *count;
    for (int i = 0; i < *count; i++) {
        const transfer t = move_prepare(s, ids[i], directory_place(d, ids[i], TIER_DEVICE));
        s->transfers[t.from_disk ? --first_from_disk : from_ram++] = t;
    }
    TRY(move_up(s, s->transfers, from_ram, err));
    make_room(s, class_index, store_spare_slots(s->layout, s->options.sizes, class_index));
    return move_up(s, s->transfers + first_from_disk, *count - first_from_disk, err);
}

sluice_status demand_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                               sluice_error *err) {
    directory *d = &s->directory;
    miss_list misses = {0};
    TRY(run_hits(s, layer, st, *op, err));
    TRY(read_picks(s, layer, &misses, err));

    for (int done = 0; done < misses.count;) {
        int count = misses.count - done;
        TRY(fetch_round(s, layer, misses.id + done, &count, err));
        if (count > 0) {
            wave *w = &s->wave[0];
            wave_begin(s, w, layer);
            for (int i = done; i < done + count; i++)
                wave_add(s, w, misses.id[i], directory_find(d, misses.id[i], TIER_DEVICE));
            wave_send(s, w);
            TRY(wave_run(s, w, st, *op, err));
        }
        done += count;
        if (done == misses.count) break;

        /* The layer has picked more than the cache holds. Once those so far have run, they may leave. */
        TRY(s->be->call->finish(s->be, QUEUE_COMPUTE, err));
        directory_release_all(d);
        for (int i = done; i < misses.count; i++) directory_hold(d, misses.id[i]);
    }
    return SLUICE_OK;
}

/* One layer of a step that fetches only what it picks.
 *
 *   compute    router | picks to host | shared expert | hits | victims to RAM |      | misses | next layer
 *   host                              | wait, choose |
 *   transfer                                         | misses to the device, table |
 *
 * The CPU may take some of the misses off the link: see lane.c.
 *
 * The hits are queued before the host knows the picks, by deferring every expert that the device lacks. So
 * in a layer with no misses the device does not wait for the host.
 *
 * The arrival of the picks shows that all earlier work has ended, on both queues. What is still running
 * touches only this layer's picks, and those are held: any other slot can be refilled with no fence. */
#include "base/arith.h"
#include "runtime/experts/state.h"

/* However long a prompt is, it warms its experts as this many tokens would, and so flushes no hot set. */
enum { PROMPT_WEIGHT_TOKENS = 8 };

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

/* Holds and warms each picked expert, and lists in s->misses those that the device lacks. */
static sluice_status read_picks(expert_store *s, int layer, int *misses, sluice_error *err) {
    directory *d = &s->directory;
    const double weight = s->decode ? 1 : MIN_OF(1, (double)PROMPT_WEIGHT_TOKENS / s->rows);
    miss *miss_of[MAX_EXPERTS] = {0};
    directory_release_all(d);
    TRY(device_event_synchronize(s->be->device, s->picked, err));
    for (int i = 0; i < s->rows * s->layout->used; i++) {
        const int32_t pick = s->picks[i];
        if (pick < 0 || pick >= s->layout->experts)
            return FAIL(err, SLUICE_E_DEVICE, "the router of layer %d picked expert %d, of %d", layer, pick,
                        s->layout->experts);
        const expert_id id = layout_id(s->layout, layer, pick);
        if (!d->entry[id].held) {
            if (directory_find(d, id, TIER_DEVICE)) {
                s->traffic->device_hits++;
            } else {
                miss_of[pick] = &s->misses[(*misses)++];
                *miss_of[pick] = (miss){id, 0, directory_picks(d, id), !directory_find(d, id, TIER_RAM)};
            }
            directory_hold(d, id);
        }
        if (miss_of[pick]) miss_of[pick]->rows++;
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

static void send_wave(expert_store *s, wave *w, int layer, const transfer *list, int count) {
    wave_begin(s, w, layer);
    for (const transfer *t = list; t < list + count; t++) wave_add(s, w, t->id, t->to);
    wave_send(s, w);
}

/* Gives slots to as many of the misses as there is room for, and says how many. Returns how many of their
 * transfers, the first so many, are from RAM. */
static int place_round(expert_store *s, int class_index, const miss *misses, int *count) {
    backend *be = s->be;
    directory *d = &s->directory;
    if (make_room(s, class_index, *count)) {
        device_event_record(be->device, STREAM_COMPUTE, s->vacated);
        device_stream_wait(be->device, STREAM_TRANSFER, s->vacated);
    }
    *count = MIN_OF(*count, directory_shelf(d, class_index, TIER_DEVICE)->vacancies);
    int from_ram = 0, first_from_disk = *count;
    for (const miss *m = misses; m < misses + *count; m++) {
        const transfer t = move_prepare(s, m->id, directory_place(d, m->id, TIER_DEVICE));
        s->transfers[t.from_disk ? --first_from_disk : from_ram++] = t;
    }
    return from_ram;
}

/* The link is started first, then the copies down, the disk and the CPU; only then does the host wait. */
static sluice_status run_round(expert_store *s, int layer, const step *st, const experts_op *op,
                               const miss *misses, int *count, sluice_error *err) {
    const int class_index = s->layout->layer[layer].class_index;
    const int from_ram = place_round(s, class_index, misses, count), from_disk = *count - from_ram;
    TRY(move_up(s, s->transfers, from_ram, err));
    if (from_ram > 0) send_wave(s, &s->wave[0], layer, s->transfers, from_ram);
    lane_end_copies(s);
    make_room(s, class_index, store_spare_slots(s->layout, s->options.sizes, class_index));

    ascent reads;
    sluice_status status = move_begin(s, &reads, s->transfers + from_ram, from_disk, err);
    if (status == SLUICE_OK && from_ram > 0) status = wave_run(s, &s->wave[0], st, *op, err);
    if (status == SLUICE_OK) status = lane_run(s, layer, st, op, err);
    TRY(move_end(s, &reads, status, err));
    if (from_disk == 0) return SLUICE_OK;
    send_wave(s, &s->wave[1], layer, s->transfers + from_ram, from_disk);
    return wave_run(s, &s->wave[1], st, *op, err);
}

sluice_status demand_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                               sluice_error *err) {
    directory *d = &s->directory;
    int misses = 0;
    TRY(run_hits(s, layer, st, *op, err));
    TRY(read_picks(s, layer, &misses, err));
    if (misses == 0) return SLUICE_OK;

    const int fetched = lane_take(s, layer, op, misses);
    for (int done = 0;;) {
        int count = fetched - done;
        TRY(run_round(s, layer, st, op, s->misses + done, &count, err));
        done += count;
        if (done == fetched) return SLUICE_OK;

        /* The layer has picked more than the cache holds. Once those so far have run, they may leave. */
        TRY(device_synchronize(s->be->device, STREAM_COMPUTE, err));
        directory_release_all(d);
        for (int i = done; i < fetched; i++) directory_hold(d, s->misses[i].id);
    }
}

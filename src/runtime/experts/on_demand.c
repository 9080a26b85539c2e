/* on_demand.c - the misses of a layer, in a step that fetches only the experts that its router chose.
 *
 *   compute    router | ids to host | shared expert | hits | victims to RAM |      | misses | next layer
 *   host                            | wait, choose |
 *   transfer                                       | misses to the device, table |
 *
 * The CPU may take some of the misses off PCIe: see offload.c.
 *
 * The arrival of the ids shows that the earlier layers' work has ended, on both streams. What is still
 * running touches only this layer's chosen experts and its head start, and those are held: any other slot can
 * be refilled with no event.
 */
#include "base/arith.h"
#include "runtime/experts/dispatch.h"

/* However long a prompt is, it warms its experts as this many tokens would, and so flushes no hot set. */
enum { PROMPT_WEIGHT_TOKENS = 8 };

/* The last few misses are a chunk of their own, and the others are repacked and run while those cross PCIe.
 * An H200 does that in about a ninth of the time that they took to come. */
enum { MISSES_PER_LATE_ONE = 8 };

static double use_weight(const expert_dispatch *d) {
    return d->step.decode ? 1 : MIN_OF(1, (double)PROMPT_WEIGHT_TOKENS / d->step.rows);
}

/* Holds and warms each chosen expert, and lists in d->misses those that the device lacks. */
static sluice_status read_ids(expert_dispatch *d, int layer, int *misses, sluice_error *err) {
    directory *dir = &d->store->directory;
    const double weight = use_weight(d);
    miss *miss_of[MAX_EXPERTS] = {0};
    directory_release_all(dir);
    for (int i = 0; i < d->head_start.count; i++) directory_hold(dir, d->head_start.list[i].id);
    TRY(device_event_synchronize(d->device, d->ids_arrived, err));
    for (int i = 0; i < d->step.rows * d->layout->used; i++) {
        const int32_t expert = d->ids[i];
        if (expert < 0 || expert >= d->layout->experts)
            return FAIL(err, SLUICE_E_DEVICE, "the router of layer %d chose expert %d, of %d", layer, expert,
                        d->layout->experts);
        if (!layout_owns(d->layout, expert)) continue;
        const expert_id id = layout_id(d->layout, layer, expert);
        if (dir->entry[id].early) {
            dir->entry[id].early = false;
            directory_hold(dir, id);
            continue;
        }
        if (!dir->entry[id].held) {
            if (directory_find(dir, id, TIER_DEVICE)) {
                d->store->traffic->device_hits++;
            } else {
                miss_of[expert] = &d->misses[(*misses)++];
                *miss_of[expert] = (miss){id, 0, directory_uses(dir, id), !directory_find(dir, id, TIER_RAM)};
            }
            directory_hold(dir, id);
        }
        if (miss_of[expert]) miss_of[expert]->rows++;
        directory_note_uses(dir, id, weight);
    }
    return SLUICE_OK;
}

/* Evicts until `wanted` slots are vacant, or only held experts remain. Returns as store_evict() does. */
static bool make_room(expert_dispatch *d, int class_index, int wanted) {
    const class_directory *c = &d->store->directory.class_of[class_index];
    bool queued = false;
    while (c->pool[TIER_DEVICE].vacancies < wanted && c->on_device.count > 0)
        queued |= store_evict(d->store, class_index);
    return queued;
}

static void send_chunk(expert_dispatch *d, expert_chunk *chunk, int layer, const transfer *list, int count) {
    chunk_begin(d, chunk, layer);
    for (const transfer *t = list; t < list + count; t++) chunk_add(d, chunk, t->id, t->to);
    chunk_send(d, chunk);
}

int on_demand_place(expert_dispatch *d, int class_index, const miss *misses, int *count) {
    directory *dir = &d->store->directory;
    if (make_room(d, class_index, *count)) {
        device_event_record(d->device, STREAM_COMPUTE, d->vacated);
        device_stream_wait(d->device, STREAM_TRANSFER, d->vacated);
    }
    *count = MIN_OF(*count, directory_slots(dir, class_index, TIER_DEVICE)->vacancies);
    int from_ram = 0, first_from_disk = *count;
    for (const miss *m = misses; m < misses + *count; m++) {
        const transfer t = store_prepare_transfer(d->store, m->id, directory_place(dir, m->id, TIER_DEVICE));
        d->store->transfers[t.from_disk ? --first_from_disk : from_ram++] = t;
    }
    return from_ram;
}

/* PCIe is started first, then the copies down and the disk. */
sluice_status round_start(miss_round *r) {
    expert_dispatch *d = r->d;
    const int class_index = d->layout->layer[r->layer].class_index;
    const transfer *list = d->store->transfers;
    const int wanted = r->count;
    r->from_ram = on_demand_place(d, class_index, r->misses, &r->count);
    const bool in_two = r->from_ram == r->count && r->count > 1;
    const int late = in_two ? CEIL_DIV(r->count, MISSES_PER_LATE_ONE) : 0;
    for (int sent = 0, count = r->from_ram - late; sent < r->from_ram; sent += count, count = late) {
        TRY(store_upload(d->store, list + sent, count, r->err));
        send_chunk(d, &d->chunk[r->chunks++], r->layer, list + sent, count);
    }
    offload_end_copies(d);
    if (r->from_ram == wanted) TRY(head_start_send(d, r->layer, r->err));
    make_room(d, class_index, store_spare_slots(d->layout, d->store->options.sizes, class_index));
    return store_begin_upload(d->store, &r->reads, list + r->from_ram, r->count - r->from_ram, r->err);
}

sluice_status round_launch(miss_round *r) {
    for (int i = 0; i < r->chunks; i++) TRY(chunk_run(r->d, &r->d->chunk[i], r->st, *r->op, r->err));
    return SLUICE_OK;
}

/* The host waits for the disk last. */
static sluice_status run_round(miss_round *r) {
    expert_dispatch *d = r->d;
    TRY(store_end_upload(d->store, &r->reads, offload_run(r), r->err));
    if (r->reads.count == 0) return SLUICE_OK;
    send_chunk(d, &d->chunk[1], r->layer, r->reads.list, r->reads.count);
    return chunk_run(d, &d->chunk[1], r->st, *r->op, r->err);
}

sluice_status on_demand_run_misses(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                                   sluice_error *err) {
    directory *dir = &d->store->directory;
    int misses = 0;
    TRY(read_ids(d, layer, &misses, err));
    TRY(head_start_run(d, layer, st, op, err));
    if (misses == 0) return SLUICE_OK;

    const int fetched = offload_take(d, layer, op, misses);
    for (int done = 0;;) {
        miss_round r = {d, layer, st, op, d->misses + done, fetched - done, .err = err};
        TRY(run_round(&r));
        done += r.count;
        if (done == fetched) return SLUICE_OK;

        /* The layer has chosen more than the cache holds. Once those so far have run, they may leave. */
        TRY(device_synchronize(d->device, STREAM_COMPUTE, err));
        directory_release_all(dir);
        for (int i = done; i < fetched; i++) directory_hold(dir, d->misses[i].id);
    }
}

/* ---- Experts that are known before the step. They come while the device runs the layers before them. */

/* One in RAM is left for the CPU, if there is offload: with it a layer's misses take half as long. */
static sluice_status fetch_early(expert_dispatch *d, expert_id id, sluice_error *err) {
    directory *dir = &d->store->directory;
    const int class_index = layout_class(d->layout, id);
    if (d->offload.cpu && directory_find(dir, id, TIER_RAM)) return SLUICE_OK;
    make_room(d, class_index, 1);
    uint8_t *to = directory_place(dir, id, TIER_DEVICE);
    if (!to) return SLUICE_OK;
    directory_hold(dir, id);
    directory_note_uses(dir, id, use_weight(d));
    dir->entry[id].early = d->is_fetching_early = d->store->has_arrivals = true;
    device_event_record(d->device, STREAM_COMPUTE, d->vacated); /* the victim may be being repacked */
    device_stream_wait(d->device, STREAM_TRANSFER, d->vacated);

    const transfer t = store_prepare_transfer(d->store, id, to);
    if (!t.from_disk) return store_upload(d->store, &t, 1, err);
    d->store->transfers[d->early.count] = t;
    return store_extend_upload(d->store, &d->early, err);
}

sluice_status dispatch_expect(expert_dispatch *d, int layer, const int32_t *ids, int count,
                              sluice_error *err) {
    if (d->fetching != FETCH_ON_DEMAND) return SLUICE_OK;
    directory *dir = &d->store->directory;
    if (!d->is_fetching_early) d->early = (expert_upload){.list = d->store->transfers};
    for (int i = 0; i < count; i++) {
        const expert_id id = layout_id(d->layout, layer, ids[i]);
        if (layout_owns(d->layout, ids[i]) && directory_find(dir, id, TIER_DEVICE)) directory_hold(dir, id);
    }
    for (int i = 0; i < count && d->early.count < MAX_EXPERTS; i++) {
        const expert_id id = layout_id(d->layout, layer, ids[i]);
        if (layout_owns(d->layout, ids[i]) && !directory_find(dir, id, TIER_DEVICE))
            TRY(fetch_early(d, id, err));
    }
    return SLUICE_OK;
}

/* Afterwards they are hits like any other, and nothing is in flight. */
sluice_status on_demand_end_early(expert_dispatch *d, sluice_status so_far, sluice_error *err) {
    if (!d->is_fetching_early) return so_far;
    d->is_fetching_early = false;
    TRY(store_end_upload(d->store, &d->early, so_far, err));
    TRY(device_synchronize(d->device, STREAM_TRANSFER, err));
    TRY(device_synchronize(d->device, STREAM_COMPUTE, err)); /* the old table has left the host */
    store_repack_arrivals(d->store);
    store_send_table(d->store);
    return device_synchronize(d->device, STREAM_COMPUTE, err);
}

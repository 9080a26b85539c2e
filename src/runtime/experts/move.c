/* Moving records between tiers. Copies up go on the transfer queue. In a step, copies down go on the compute
 * queue, which would otherwise be waiting for the former: so the link carries both at once. */
#include <string.h>

#include "base/arith.h"
#include "base/clock.h"
#include "runtime/experts/state.h"

_Static_assert(MAX_READS_IN_FLIGHT >= READ_AHEAD * EXPERT_PARTS, "each part is one read");

/* ---- Up */

transfer move_prepare(expert_store *s, expert_id id, uint8_t *to) {
    const bool from_disk = !directory_find(&s->directory, id, TIER_RAM);
    if (from_disk) directory_place(&s->directory, id, TIER_RAM);
    return (transfer){id, from_disk, to};
}

static sluice_status start_read(expert_store *s, ascent *a, expert_id id, sluice_error *err) {
    expert_read *r = &a->read[a->started % READ_AHEAD];
    *r = (expert_read){.record = directory_find(&s->directory, id, TIER_RAM), .bounce = -1};
    if (!r->record) {
        r->bounce = (int)(s->next_bounce++ % BOUNCE_BUFFERS);
        r->record = s->bounce + r->bounce * s->layout->largest_record_bytes;
        TRY(device_event_synchronize(s->be->device, s->bounce_copied[r->bounce], err));
    }
    const expert_layer *layer = &s->layout->layer[layout_layer(s->layout, id)];
    for (int part = 0; part < EXPERT_PARTS; part++) {
        const uint64_t offset = layout_file_offset(s->layout, id, part), lead = offset % DISK_BLOCK_BYTES;
        r->part[part] = (disk_read){.shard = layer->stack[part]->shard,
                                    .offset = offset - lead,
                                    .to = r->record + layer->room_offset[part],
                                    .bytes = lead + layer->part_bytes[part]};
        s->traffic->disk_bytes += ROUND_UP(r->part[part].bytes, DISK_BLOCK_BYTES);
    }
    if (a->started++ == a->ended) a->reading_since = clock_seconds();
    disk_start(s->disk, r->part, EXPERT_PARTS);
    return SLUICE_OK;
}

static sluice_status read_ahead(expert_store *s, ascent *a, sluice_error *err) {
    for (; a->next < a->count && a->started - a->ended < READ_AHEAD; a->next++)
        if (a->list[a->next].from_disk) TRY(start_read(s, a, a->list[a->next].id, err));
    return SLUICE_OK;
}

/* Waits for all three parts, even after one has failed. */
static sluice_status end_read(expert_store *s, expert_id id, expert_read *r, sluice_error *err) {
    const int layer = layout_layer(s->layout, id);
    sluice_status first = SLUICE_OK;
    for (int part = 0; part < EXPERT_PARTS; part++) {
        const sluice_status status = disk_wait(s->disk, &r->part[part], first == SLUICE_OK ? err : NULL);
        if (status == SLUICE_OK || first != SLUICE_OK) continue;
        const gguf_tensor *stack = s->layout->layer[layer].stack[part];
        error_prefix(err, "layer %d, expert %d of %s (%s)", layer, layout_expert(s->layout, id), stack->name,
                     quant_name(stack->type));
        first = status;
    }
    return first;
}

static sluice_status send(expert_store *s, ascent *a, const transfer *t, sluice_error *err) {
    backend *be = s->be;
    const uint64_t bytes = layout_record_bytes(s->layout, t->id);
    const uint8_t *record = directory_find(&s->directory, t->id, TIER_RAM);
    int bounce = -1;
    if (t->from_disk) {
        expert_read *r = &a->read[a->ended++ % READ_AHEAD];
        TRY(end_read(s, t->id, r, err));
        if (a->ended == a->started) s->traffic->disk_seconds += clock_seconds() - a->reading_since;
        record = r->record;
        bounce = r->bounce;
        s->traffic->disk_reads++;
    } else {
        s->traffic->ram_hits++;
        s->traffic->ram_bytes += bytes;
    }
    if (!t->to) return SLUICE_OK;
    device_copy(be->device, STREAM_TRANSFER, t->to, record, bytes);
    if (bounce >= 0) device_event_record(be->device, STREAM_TRANSFER, s->bounce_copied[bounce]);
    return SLUICE_OK;
}

static void abandon(expert_store *s, ascent *a, int sent) {
    for (; a->ended < a->started; a->ended++)
        for (int part = 0; part < EXPERT_PARTS; part++)
            disk_wait(s->disk, &a->read[a->ended % READ_AHEAD].part[part], NULL);
    for (const transfer *t = a->list + sent; t < a->list + a->count; t++) {
        if (t->to) directory_remove(&s->directory, t->id, TIER_DEVICE);
        if (t->from_disk) directory_remove(&s->directory, t->id, TIER_RAM);
    }
}

sluice_status move_begin(expert_store *s, ascent *a, const transfer *list, int count, sluice_error *err) {
    *a = (ascent){.list = list, .count = count};
    s->table_is_stale |= count > 0;
    return read_ahead(s, a, err);
}

sluice_status move_end(expert_store *s, ascent *a, sluice_status so_far, sluice_error *err) {
    int sent = 0;
    while (so_far == SLUICE_OK && sent < a->count) {
        so_far = send(s, a, &a->list[sent], err);
        if (so_far != SLUICE_OK) break;
        sent++;
        so_far = read_ahead(s, a, err);
    }
    if (so_far != SLUICE_OK) abandon(s, a, sent);
    return so_far;
}

sluice_status move_up(expert_store *s, const transfer *list, int count, sluice_error *err) {
    ascent a;
    return move_end(s, &a, move_begin(s, &a, list, count, err), err);
}

/* ---- Down, and aside */

static bool vacate(expert_store *s, expert_move move) {
    backend *be = s->be;
    const uint64_t bytes = layout_record_bytes(s->layout, move.id);
    const bool poison = s->options.inspect != NULL;
    s->table_is_stale = true;
    if (move.to) device_copy(be->device, s->eviction_queue, move.to, move.from, bytes);
    if (poison) device_fill(be->device, s->eviction_queue, move.from, 0xff, bytes);
    return move.to || poison;
}

bool move_down(expert_store *s, int class_index) {
    const expert_move move = directory_evict(&s->directory, class_index);
    if (move.to) s->traffic->demoted_bytes += layout_record_bytes(s->layout, move.id);
    return vacate(s, move);
}

/* It is the coldest experts that leave, wherever they lie: the others move out of the loan's way. */
static void clear_lent_slots(expert_store *s, int class_index) {
    directory *d = &s->directory;
    const shelf *device = directory_shelf(d, class_index, TIER_DEVICE);
    while (d->class_of[class_index].on_device.count > device->count - device->lent) move_down(s, class_index);
    for (const slot *lent = device->slot; lent < device->slot + device->lent; lent++)
        if (lent->owner != NO_EXPERT) vacate(s, directory_relocate(d, lent->owner));
}

sluice_status move_loan(expert_store *s, uint64_t bytes, sluice_error *err) {
    if (bytes == s->lent_bytes) return SLUICE_OK;
    s->may_fill |= bytes < s->lent_bytes;
    s->lent_bytes = bytes;
    directory_lend(&s->directory, s->pool + bytes);
    for (int c = 0; c < s->layout->classes; c++) clear_lent_slots(s, c);
    return device_synchronize(s->be->device, s->eviction_queue, err);
}

/* ---- Waves */

void wave_begin(const expert_store *s, wave *w, int layer) {
    w->layer = layer;
    memset(&w->deferred, 0xff, sizeof w->deferred);
    memset(w->host_table, 0, s->layout->experts * sizeof *w->host_table);
}

void wave_add(const expert_store *s, wave *w, expert_id id, const uint8_t *record) {
    const int expert = layout_expert(s->layout, id);
    w->host_table[expert] = layout_address(s->layout, id, record);
    expert_set_remove(&w->deferred, expert);
}

void wave_send(expert_store *s, wave *w) {
    backend *be = s->be;
    device_copy(be->device, STREAM_TRANSFER, w->device_table, w->host_table,
                s->layout->experts * sizeof *w->host_table);
    device_event_record(be->device, STREAM_TRANSFER, w->arrived);
}

sluice_status wave_run(expert_store *s, const wave *w, const step *st, experts_op op, sluice_error *err) {
    op.table = w->device_table;
    op.deferred = w->deferred;
    device_stream_wait(s->be->device, STREAM_COMPUTE, w->arrived);
    return store_launch(s, w->layer, st, &op, err);
}

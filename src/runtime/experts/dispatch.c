#include "runtime/experts/dispatch.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

/* With this many rows for each expert of a layer, few go unused even under real, uneven routing, and fetching
 * ahead gains more than fetching those loses. */
enum { PREFETCH_ROWS_PER_EXPERT = 16 };

/* An allowance for the pages that the CPU's threads touch: 64 KiB each, for 256 of them. */
#define OFFLOAD_STACK_BYTES (16 * MIB)

/* ---- Memory */

bool dispatch_prefetches(const expert_layout *layout, int rows) {
    return rows * layout->used >= PREFETCH_ROWS_PER_EXPERT * layout->experts;
}

typedef struct {
    arena device, pinned, host;
} arenas;

static arenas lay_out(expert_dispatch *d, arenas a) {
    const expert_layout *layout = d->layout;
    if (layout->resident) return a;
    d->ids = ARENA_ARRAY(&a.pinned, int32_t,
                         PREFETCH_ROWS_PER_EXPERT * layout->experts + DECODE_ROWS * layout->used);
    d->misses = ARENA_ARRAY(&a.host, miss, layout->experts);
    d->head_start.list = ARENA_ARRAY(&a.host, miss, layout->experts);
    for (expert_chunk *c = d->chunk; c < d->chunk + CHUNKS; c++) {
        c->host_table = ARENA_ARRAY(&a.pinned, expert_address, layout->experts);
        c->device_table = ARENA_ARRAY(&a.device, expert_address, layout->experts);
    }
    offload_lay_out(&d->offload, layout, &a.device, &a.pinned, &a.host);
    return a;
}

static arenas count(const expert_layout *layout) {
    return lay_out(&(expert_dispatch){.layout = layout}, (arenas){0});
}

uint64_t dispatch_device_bytes(const expert_layout *layout) {
    return count(layout).device.used_bytes;
}

uint64_t dispatch_host_bytes(const expert_layout *layout) {
    const arenas counted = count(layout);
    return layout->resident ? 0 : counted.pinned.used_bytes + counted.host.used_bytes + OFFLOAD_STACK_BYTES;
}

enum { EVENTS = 2 + 2 * CHUNKS };

static void list_events(expert_dispatch *d, device_event **list[EVENTS]) {
    *list++ = &d->ids_arrived;
    *list++ = &d->vacated;
    for (expert_chunk *c = d->chunk; c < d->chunk + CHUNKS; c++) {
        *list++ = &c->arrived;
        *list++ = &c->used;
    }
}

sluice_status dispatch_open(expert_dispatch *d, const dispatch_options *options, sluice_error *err) {
    assert(options->chunk_bytes % ARENA_ALIGNMENT == 0);
    d->options = *options;
    d->layout = options->layout;
    d->device = options->be->device;
    if (d->layout->resident) return SLUICE_OK;

    device_event **events[EVENTS];
    list_events(d, events);
    for (int i = 0; i < EVENTS; i++) TRY(device_event_create(d->device, events[i], err));
    const arenas counted = count(d->layout);
    d->lists = malloc(counted.host.used_bytes);
    if (!d->lists) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the lists of missing experts");
    TRY(host_buffer_open(&d->pinned, d->device, counted.pinned.used_bytes, err));
    lay_out(d, (arenas){{options->device_memory, 0}, {d->pinned.data, 0}, {d->lists, 0}});
    return options->cpu_offload ? offload_open(d, err) : SLUICE_OK;
}

void dispatch_close(expert_dispatch *d) {
    if (!d->device) return;
    device_event **events[EVENTS];
    list_events(d, events);
    for (int i = 0; i < EVENTS; i++) device_event_destroy(d->device, *events[i]);
    offload_close(d);
    host_buffer_close(&d->pinned, d->device);
    free(d->lists);
    *d = (expert_dispatch){0};
}

static bool lies_within(const void *address, uint64_t bytes, const uint8_t *start, const uint8_t *end) {
    return (uintptr_t)address >= (uintptr_t)start && (uintptr_t)address + bytes <= (uintptr_t)end;
}

bool dispatch_holds(const expert_dispatch *d, const void *address, uint64_t bytes) {
    const store_options *store = &d->store->options;
    const uint8_t *cut = d->offload.device_record;
    if (d->offload.is_sharing && (store_ram_holds(d->store, address, bytes) ||
                                  lies_within(address, bytes, cut, cut + d->layout->largest_record_bytes)))
        return true;
    return lies_within(address, bytes, store->region + d->workspace_bytes,
                       store->region + store->sizes->region_bytes);
}

/* ---- A step */

sluice_status dispatch_begin(expert_dispatch *d, expert_store *store, const dispatch_step *next,
                             sluice_error *err) {
    store_lock_for_step(store, next->decode, next->continues);
    d->store = store;
    d->step = *next;
    d->fetching = d->layout->resident                                           ? FETCH_NOTHING
                  : !next->decode && dispatch_prefetches(d->layout, next->rows) ? FETCH_AHEAD
                                                                                : FETCH_ON_DEMAND;
    d->ahead.layer = next->first_layer;
    d->ahead.expert = d->ahead.sent = d->ahead.run = d->head_start.count = 0;
    if (!next->keeps_reserved) {
        d->workspace_bytes = ROUND_UP(next->workspace_bytes, ARENA_ALIGNMENT);
        const uint64_t buffer_bytes = d->fetching == FETCH_AHEAD ? CHUNK_BUFFERS * d->options.chunk_bytes : 0;
        TRY(store_reserve(store, d->workspace_bytes + buffer_bytes, err));
    }
    store_repack_arrivals(store);
    if (d->fetching != FETCH_AHEAD) store_send_table(store);
    return SLUICE_OK;
}

void dispatch_copy_ids(expert_dispatch *d, const int32_t *ids) {
    if (d->fetching != FETCH_ON_DEMAND) return;
    const uint64_t rows = d->step.rows;
    const device_piece ids_and_input[] = {
        {d->ids, ids, rows * d->layout->used * sizeof *ids},
        {d->offload.x, d->step.x, rows * d->layout->hidden * sizeof(float)}};
    host_buffer_copy(&d->pinned, d->device, ids_and_input, offload_may_join(d) ? 2 : 1);
}

void dispatch_record_ids(expert_dispatch *d) {
    if (d->fetching == FETCH_ON_DEMAND) device_event_record(d->device, STREAM_COMPUTE, d->ids_arrived);
}

bool dispatch_allows_graphs(const expert_dispatch *d) {
    return d->pinned.state != BUFFER_PAGEABLE;
}

sluice_status dispatch_launch(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                              sluice_error *err) {
    TRY(hooks_inspect_experts(d->step.hooks, layer, st, op, err));
    d->options.be->ops->experts(d->options.be, st, op);
    return SLUICE_OK;
}

/* They are launched before the host knows the ids, so in a layer with no misses the device does not wait for
 * it. */
static sluice_status run_hits(expert_dispatch *d, int layer, const step *st, experts_op op,
                              sluice_error *err) {
    int hits = 0;
    op.table = d->store->device_table + (int64_t)layer * d->layout->experts;
    for (int e = 0; e < d->layout->experts; e++) {
        if (directory_find(&d->store->directory, layout_id(d->layout, layer, e), TIER_DEVICE))
            hits++;
        else
            expert_set_add(&op.deferred, e);
    }
    for (int i = 0; i < d->head_start.count; i++, hits--)
        expert_set_add(&op.deferred, layout_expert(d->layout, d->head_start.list[i].id));
    return hits > 0 ? dispatch_launch(d, layer, st, &op, err) : SLUICE_OK;
}

sluice_status dispatch_layer(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                             sluice_error *err) {
    if (d->fetching == FETCH_NOTHING) return run_hits(d, layer, st, *op, err);
    if (d->fetching == FETCH_AHEAD) return prefetch_run_layer(d, layer, st, op, err);
    TRY(on_demand_end_early(d, SLUICE_OK, err));
    TRY(run_hits(d, layer, st, *op, err));
    device_submit(d->device);
    return on_demand_run_misses(d, layer, st, op, err);
}

void dispatch_end(expert_dispatch *d, sluice_status outcome) {
    if (d->is_fetching_early) { /* no layer came to use them */
        on_demand_end_early(d, SLUICE_E_CANCELLED, NULL);
        if (outcome == SLUICE_OK) outcome = SLUICE_E_CANCELLED;
    }
    d->offload.is_sharing = false;
    store_unlock(d->store, outcome);
}

/* ---- Chunks */

void chunk_begin(const expert_dispatch *d, expert_chunk *c, int layer) {
    c->layer = layer;
    c->arrivals = (expert_set){0};
    memset(&c->deferred, 0xff, sizeof c->deferred);
    memset(c->host_table, 0, d->layout->experts * sizeof *c->host_table);
}

void chunk_add(const expert_dispatch *d, expert_chunk *c, expert_id id, const uint8_t *record) {
    const int expert = layout_expert(d->layout, id);
    c->host_table[expert] = layout_address(d->layout, id, record);
    expert_set_remove(&c->deferred, expert);
    if (!d->store->directory.entry[id].repacked) expert_set_add(&c->arrivals, expert);
}

void chunk_send(expert_dispatch *d, expert_chunk *c) {
    device_copy(d->device, STREAM_TRANSFER, c->device_table, c->host_table,
                d->layout->experts * sizeof *c->host_table);
    device_event_record(d->device, STREAM_TRANSFER, c->arrived);
}

sluice_status chunk_run(expert_dispatch *d, const expert_chunk *c, const step *st, experts_op op,
                        sluice_error *err) {
    op.table = c->device_table;
    op.deferred = c->deferred;
    device_stream_wait(d->device, STREAM_COMPUTE, c->arrived);
    for (int e = 0; e < d->layout->experts; e++)
        if (expert_set_has(&c->arrivals, e))
            store_repack(d->store, layout_id(d->layout, c->layer, e), c->host_table[e]);
    repacker_flush(d->store->options.repacker);
    TRY(dispatch_launch(d, c->layer, st, &op, err));
    device_submit(d->device);
    return SLUICE_OK;
}

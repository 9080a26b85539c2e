/* A store's memory, its lock, and the beginning and end of a step. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/clock.h"
#include "runtime/experts/state.h"

/* With this many picks for each expert of a layer, few go unpicked even under real, uneven routing, and
 * fetching ahead gains more than fetching those loses. */
enum { PASS_PICKS_PER_EXPERT = 16 };

/* An allowance for the pages that the lane's threads touch: 64 KiB each, for 256 of them. */
#define LANE_STACK_BYTES (16 * MIB)

/* ---- Sizes */

bool store_is_pass(const expert_layout *layout, int rows) {
    return rows * layout->used >= PASS_PICKS_PER_EXPERT * layout->experts;
}

int store_spare_slots(const expert_layout *layout, const store_sizes *sizes, int class_index) {
    const int all = layout->class_of[class_index].experts;
    const int device = sizes->slots[TIER_DEVICE].of[class_index],
              ram = sizes->slots[TIER_RAM].of[class_index];
    const bool copies_down = ram > 0 && ram < all && device < all;
    return copies_down && device >= 4 * layout->used ? layout->used : 0;
}

slot_counts store_ram_to_spare_disk(const expert_layout *layout, const store_sizes *sizes,
                                    uint64_t loan_bytes) {
    const slot_counts *device = &sizes->slots[TIER_DEVICE];
    slot_counts lent = {0}, ram = {0};
    for (uint64_t at = sizes->pool_bytes - slots_bytes(layout, device); at < loan_bytes;)
        at += layout->class_of[slots_next(layout, device, &lent)].record_bytes;
    for (int c = 0; c < layout->classes; c++) {
        /* Beside those that the device lacks: the spare slots' worth, and a layer's held twins. */
        const int all = layout->class_of[c].experts, lacking = all - device->of[c] + lent.of[c];
        ram.of[c] = lacking == 0 ? 0 : MIN_OF(all, lacking + layout->used + layout->experts);
    }
    return ram;
}

static void lay_out_tables(expert_store *s, arena *device, arena *pinned) {
    const expert_layout *layout = s->layout;
    s->bounce = arena_take(pinned, BOUNCE_BUFFERS * layout->largest_record_bytes); /* first: page-aligned */
    s->picks =
        ARENA_ARRAY(pinned, int32_t, PASS_PICKS_PER_EXPERT * layout->experts + DECODE_ROWS * layout->used);
    s->host_table = ARENA_ARRAY(pinned, expert_address, layout_ids(layout));
    s->device_table = ARENA_ARRAY(device, expert_address, layout_ids(layout));
    for (wave *w = s->wave; w < s->wave + WAVES; w++) {
        w->host_table = ARENA_ARRAY(pinned, expert_address, layout->experts);
        w->device_table = ARENA_ARRAY(device, expert_address, layout->experts);
    }
    lane_lay_out_tables(&s->lane, layout, device, pinned);
}

static void lay_out_lists(expert_store *s, const slot_counts slots[TIERS], arena *host) {
    directory_lay_out(&s->directory, s->layout, slots, host);
    s->transfers = ARENA_ARRAY(host, transfer, MAX_EXPERTS);
    s->misses = ARENA_ARRAY(host, miss, s->layout->experts);
    s->by_heat = ARENA_ARRAY(host, expert_id, layout_ids(s->layout));
    lane_lay_out_lists(&s->lane, s->layout, host);
}

uint64_t store_device_overhead_bytes(const expert_layout *layout) {
    arena device = {0}, pinned = {0};
    lay_out_tables(&(expert_store){.layout = layout}, &device, &pinned);
    return device.used_bytes;
}

uint64_t store_host_overhead_bytes(const expert_layout *layout) {
    const slot_counts most[TIERS] = {slots_for_all(layout), slots_for_all(layout)};
    expert_store counted = {.layout = layout};
    arena device = {0}, host = {0};
    lay_out_tables(&counted, &device, &host);
    lay_out_lists(&counted, most, &host);
    return host.used_bytes + LANE_STACK_BYTES;
}

/* ---- Opening */

static void place_device_slots(expert_store *s) {
    const store_sizes *sizes = s->options.sizes;
    const slot_counts *slots = &sizes->slots[TIER_DEVICE];
    uint8_t *record = s->pool + sizes->pool_bytes - slots_bytes(s->layout, slots);
    slot_counts placed = {0};
    for (int c; (c = slots_next(s->layout, slots, &placed)) >= 0;
         record += s->layout->class_of[c].record_bytes)
        directory_shelf(&s->directory, c, TIER_DEVICE)->slot[placed.of[c] - 1].record = record;
}

static sluice_status allocate(expert_store *s, sluice_error *err) {
    backend *be = s->be;
    const store_sizes *sizes = s->options.sizes;
    assert(sizes->pool_bytes % ARENA_ALIGNMENT == 0 && sizes->wave_bytes % ARENA_ALIGNMENT == 0);
    arena host = {0}, device = {NULL, sizes->pool_bytes}, pinned = {0};
    lay_out_lists(s, sizes->slots, &host);
    lay_out_tables(s, &device, &pinned);

    s->host_memory = malloc(host.used_bytes);
    if (!s->host_memory) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the expert cache's directory");
    void *device_memory;
    TRY(device_allocate(be->device, device.used_bytes, &device_memory, err));
    s->pool = device_memory;
    TRY(host_buffer_open(&s->pinned, be->device, pinned.used_bytes, err));

    lay_out_lists(s, sizes->slots, &(arena){s->host_memory, 0});
    lay_out_tables(s, &(arena){s->pool, sizes->pool_bytes}, &(arena){s->pinned.data, 0});
    place_device_slots(s);
    if (s->options.inspect) device_fill(be->device, STREAM_TRANSFER, s->pool, 0xff, sizes->pool_bytes);
    TRY(device_synchronize(be->device, STREAM_TRANSFER, err));
    return ram_open(&s->ram, &s->directory, be, s->options.threads, err);
}

enum { FENCES = 2 + 2 * WAVES + BOUNCE_BUFFERS };

static void list_fences(expert_store *s, device_event **list[FENCES]) {
    *list++ = &s->picked;
    *list++ = &s->vacated;
    for (wave *w = s->wave; w < s->wave + WAVES; w++) {
        *list++ = &w->arrived;
        *list++ = &w->used;
    }
    for (int i = 0; i < BOUNCE_BUFFERS; i++) *list++ = &s->bounce_copied[i];
}

static sluice_status start(expert_store *s, sluice_error *err) {
    device_event **fences[FENCES];
    list_fences(s, fences);
    for (int i = 0; i < FENCES; i++) TRY(device_event_create(s->be->device, fences[i], err));
    TRY(disk_open(&s->disk, s->options.file, err));
    TRY(allocate(s, err));
    if (s->options.cpu_lane) TRY(lane_open(s, err));

    s->traffic = &s->idle_traffic;
    s->eviction_queue = STREAM_TRANSFER;
    s->table_is_stale = s->may_fill = true;
    s->last_use_seconds = clock_seconds();
    const int code = pthread_create(&s->filler, NULL, fill_in_background, s);
    s->has_filler = code == 0;
    if (code == 0) return SLUICE_OK;
    return FAIL(err, SLUICE_E_MEMORY, "cannot start the thread that fills the expert cache: %s",
                strerror(code));
}

sluice_status store_open(expert_store **out, const store_options *options, sluice_error *err) {
    *out = NULL;
    expert_store *s = calloc(1, sizeof *s);
    if (!s) return FAIL(err, SLUICE_E_MEMORY, "out of memory for an expert cache");
    s->options = *options;
    s->layout = options->layout;
    s->be = options->be;
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->wake, NULL);
    const sluice_status status = start(s, err);
    if (status == SLUICE_OK)
        *out = s;
    else
        store_close(s);
    return status;
}

void store_close(expert_store *s) {
    if (!s) return;
    backend *be = s->be;
    if (s->has_filler) {
        store_lock(s);
        s->closing = true;
        store_unlock(s, SLUICE_OK);
        pthread_join(s->filler, NULL);
    }
    device_event **fences[FENCES];
    list_fences(s, fences);
    for (int i = 0; i < FENCES; i++) device_event_destroy(be->device, *fences[i]);
    lane_close(s);
    disk_close(s->disk);
    ram_close(&s->ram, be);
    host_buffer_close(&s->pinned, be->device);
    device_release(be->device, s->pool);
    free(s->host_memory);
    pthread_cond_destroy(&s->wake);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

const char *store_disk_method(const expert_store *s) {
    return disk_method(s->disk);
}

uint64_t store_unpinned_bytes(const expert_store *s) {
    return s->ram.unpinned_bytes;
}

double store_cpu_rate(const expert_store *s) {
    return splitter_cpu_rate(&s->lane.splitter);
}

bool store_holds(const expert_store *s, const void *address, uint64_t bytes) {
    const uintptr_t at = (uintptr_t)address, pool = (uintptr_t)s->pool;
    if (s->lane.is_sharing && ram_holds(&s->ram, address, bytes)) return true;
    const uintptr_t cut = (uintptr_t)s->lane.device_record;
    if (s->lane.is_sharing && at >= cut && at + bytes <= cut + s->layout->largest_record_bytes) return true;
    return at >= pool + s->borrowed_bytes && at + bytes <= pool + s->options.sizes->pool_bytes;
}

const sluice_traffic *store_traffic(const expert_store *s, bool decode) {
    return decode ? &s->decode_traffic : &s->prefill_traffic;
}

/* ---- Taking turns with the filler */

void store_lock(expert_store *s) {
    atomic_store(&s->wanted, true);
    pthread_mutex_lock(&s->lock);
    atomic_store(&s->wanted, false);
}

void store_recover(expert_store *s, sluice_status failure) {
    bool trusted = failure == SLUICE_E_IO || failure == SLUICE_E_CANCELLED;
    trusted &= device_synchronize(s->be->device, s->eviction_queue, NULL) == SLUICE_OK;
    trusted &= device_synchronize(s->be->device, STREAM_TRANSFER, NULL) == SLUICE_OK;
    if (!trusted) directory_clear(&s->directory);
    s->table_is_stale = s->may_fill = true;
}

void store_unlock(expert_store *s, sluice_status outcome) {
    if (outcome != SLUICE_OK) store_recover(s, outcome);
    directory_release_all(&s->directory);
    s->lane.is_sharing = false;
    s->traffic = &s->idle_traffic;
    s->eviction_queue = STREAM_TRANSFER;
    s->last_use_seconds = clock_seconds();
    if (s->may_fill || s->closing) pthread_cond_signal(&s->wake);
    pthread_mutex_unlock(&s->lock);
}

void store_tiers(expert_store *s, int layer, uint8_t *tiers) {
    store_lock(s);
    for (int e = 0; e < s->layout->experts; e++) {
        const expert_id id = layout_id(s->layout, layer, e);
        tiers[e] = directory_find(&s->directory, id, TIER_DEVICE) ? SLUICE_TIER_DEVICE
                   : directory_find(&s->directory, id, TIER_RAM)  ? SLUICE_TIER_RAM
                                                                  : SLUICE_TIER_DISK;
    }
    if (s->may_fill) pthread_cond_signal(&s->wake); /* looking is not a use, so filling goes on */
    pthread_mutex_unlock(&s->lock);
}

/* ---- Steps */

static void send_table(expert_store *s) {
    const expert_layout *layout = s->layout;
    for (int e = 0; e < layout->experts; e++)
        for (int layer = 0; layer < layout->layers; layer++) {
            const expert_id id = layout_id(layout, layer, e);
            const uint8_t *record = directory_find(&s->directory, id, TIER_DEVICE);
            s->host_table[layer * layout->experts + e] =
                record ? layout_address(layout, id, record) : (expert_address){0};
        }
    device_copy(s->be->device, STREAM_COMPUTE, s->device_table, s->host_table,
                layout_ids(layout) * sizeof *s->host_table);
    s->table_is_stale = false;
}

static sluice_status lend(expert_store *s, uint64_t borrowed_bytes, sluice_error *err) {
    const store_sizes *sizes = s->options.sizes;
    const slot_counts fewest = slots_fewest(s->layout);
    s->borrowed_bytes = ROUND_UP(borrowed_bytes, ARENA_ALIGNMENT);
    const uint64_t loan_bytes = s->borrowed_bytes + (s->is_pass ? WAVES * sizes->wave_bytes : 0);
    assert(loan_bytes + slots_bytes(s->layout, &fewest) <= sizes->pool_bytes);
    return move_loan(s, loan_bytes, err);
}

sluice_status store_begin_step(expert_store *s, const store_step *next, void **borrowed, sluice_error *err) {
    store_lock(s);
    s->rows = next->rows;
    s->decode = next->decode;
    s->device_only = next->device_only;
    s->is_pass = !next->decode && store_is_pass(s->layout, next->rows);
    s->pass = (pass_cursor){.layer = next->first_layer, .end_layer = next->end_layer};
    s->traffic = next->decode ? &s->decode_traffic : &s->prefill_traffic;
    s->eviction_queue = STREAM_COMPUTE;
    s->directory.ticks += !next->continues;
    *borrowed = s->pool;
    if (!next->keeps_loan) TRY(lend(s, next->borrowed_bytes, err));
    if (s->table_is_stale && !s->is_pass) send_table(s);
    return SLUICE_OK;
}

void store_send_picks(expert_store *s, const int32_t *picks) {
    if (s->is_pass) return;
    device_copy(s->be->device, STREAM_COMPUTE, s->picks, picks,
                (uint64_t)s->rows * s->layout->used * sizeof *picks);
}

void store_fence_picks(expert_store *s) {
    if (!s->is_pass) device_event_record(s->be->device, STREAM_COMPUTE, s->picked);
}

sluice_status store_inspect(expert_store *s, int layer, const step *st, const experts_op *op,
                            sluice_error *err) {
    return s->options.inspect ? s->options.inspect(s->options.user, layer, st, op, err) : SLUICE_OK;
}

sluice_status store_launch(expert_store *s, int layer, const step *st, const experts_op *op,
                           sluice_error *err) {
    TRY(store_inspect(s, layer, st, op, err));
    s->be->ops->experts(s->be, st, op);
    return SLUICE_OK;
}

sluice_status store_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                              sluice_error *err) {
    return (s->is_pass ? pass_run_layer : demand_run_layer)(s, layer, st, op, err);
}

void store_end_step(expert_store *s, sluice_status outcome) {
    store_unlock(s, outcome);
}

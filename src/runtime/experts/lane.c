/* The CPU's lane: it computes some of a layer's misses where they lie in RAM, while the link carries the
 * others. split.c says which.
 *
 *   transfer       | x down | whole experts, table        | end of the cut one |
 *   compute   hits |                                      | those experts |    | the cut one | results up |
 *   host    choose | queue | start of the cut one | whole experts              |
 *
 * The rows' inputs go down ahead of the experts, and only in a layer that needs them. Results go up on the
 * compute queue, into rows of `out` that no kernel writes, so the next operation finds them in place. They
 * may wait for this layer's uploads, as that operation would anyway; no upload outlasts its layer. The next
 * layer's picks show that they have left the host.
 *
 * The link has the hottest misses, and the cache keeps them. One that is colder than all else in the cache
 * needs a slot too, but is the next to leave: so such riders pass through the same few slots. */
#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "base/clock.h"
#include "ops/scratch.h"
#include "runtime/experts/state.h"

/* In a longer step so many rows pick each expert that the CPU could take very few. */
enum { MOST_LANE_ROWS = 256 };

/* The later misses that caching an expert spares, for each pick that it has more than the one it evicts. The
 * picks that brought it here say less than earlier ones. Fitted to a trace of GLM-5.2. */
#define REUSE_OF_ANY_PICK 0.2
#define FURTHER_REUSE_OF_AN_EARLIER_PICK 0.3

/* A wait for copies that have ended returns sooner than this. */
#define BRIEF_WAIT_SECONDS 10e-6

/* ---- Memory */

static int most_rows(const expert_layout *layout) {
    int rows = MOST_LANE_ROWS;
    while (rows > DECODE_ROWS && store_is_pass(layout, rows)) rows--;
    return rows;
}

void lane_lay_out_tables(cpu_lane *lane, const expert_layout *layout, arena *device, arena *pinned) {
    const int64_t rows = most_rows(layout);
    lane->x = ARENA_ARRAY(pinned, float, rows * layout->hidden);
    lane->out = ARENA_ARRAY(pinned, float, rows * layout->used * layout->hidden);
    lane->gate_and_up = ARENA_ARRAY(pinned, float, 2 * layout->width);
    lane->device_record = arena_take(device, layout->largest_record_bytes);
    lane->device_gate_and_up = ARENA_ARRAY(device, float, 2 * layout->width);
}

void lane_lay_out_lists(cpu_lane *lane, const expert_layout *layout, arena *host) {
    const int rows = most_rows(layout);
    lane->scratch_bytes =
        MAX_OF(experts_scratch_bytes(rows, layout->hidden, layout->width, layout->experts, layout->used),
               project_scratch_bytes(1, 1, layout->hidden));
    lane->scratch = arena_take(host, lane->scratch_bytes + ARENA_ALIGNMENT);
    lane->row = ARENA_ARRAY(host, step_row, rows);
    lane->table = ARENA_ARRAY(host, expert_address, layout->experts);
    lane->split_miss = ARENA_ARRAY(host, split_miss, layout->experts);
}

sluice_status lane_open(expert_store *s, sluice_error *err) {
    cpu_lane *lane = &s->lane;
    TRY(device_event_create(s->be->device, &lane->input_arrived, err));
    TRY(device_event_create(s->be->device, &lane->link_ended, err));
    TRY(backend_open_cpu(&lane->cpu, s->options.threads, err));
    lane->cpu->scratch = (uint8_t *)lane->scratch + -(uintptr_t)lane->scratch % ARENA_ALIGNMENT;
    lane->cpu->scratch_bytes = lane->scratch_bytes;
    memset(lane->cpu->scratch, 0, lane->scratch_bytes); /* or page faults would be timed */
    memset(lane->row, 0, most_rows(s->layout) * sizeof *lane->row);
    memset(lane->table, 0, s->layout->experts * sizeof *lane->table);
    lane->splitter = s->options.inspect ? splitter_even() : splitter_measuring();
    return SLUICE_OK;
}

void lane_close(expert_store *s) {
    if (s->lane.cpu) backend_close(s->lane.cpu);
    device_event_destroy(s->be->device, s->lane.input_arrived);
    device_event_destroy(s->be->device, s->lane.link_ended);
}

/* ---- Choosing */

/* What is on disk, then what would cost the CPU most, then what is likeliest to be picked again. */
static bool links_before(const miss *x, const miss *y) {
    if (x->on_disk != y->on_disk) return x->on_disk;
    if (x->rows != y->rows) return x->rows > y->rows;
    return x->earlier_picks > y->earlier_picks;
}

/* By insertion: qsort() may allocate, and equals stay in pick order, which keeps their results together. */
static void sort_misses(miss *misses, int count) {
    for (int i = 1; i < count; i++) {
        const miss next = misses[i];
        int at = i;
        for (; at > 0 && links_before(&next, &misses[at - 1]); at--) misses[at] = misses[at - 1];
        misses[at] = next;
    }
}

static split_layer describe_misses(expert_store *s, int layer, const miss *misses, int count) {
    const directory *d = &s->directory;
    const expert_layer *sizes = &s->layout->layer[layer];
    const int spare = store_spare_slots(s->layout, s->options.sizes, sizes->class_index);
    const bool evicts = directory_shelf(d, sizes->class_index, TIER_DEVICE)->vacancies <= spare;
    const expert_id victim = heap_top(&d->class_of[sizes->class_index].on_device);
    const double bar = evicts && victim != NO_EXPERT ? directory_picks(d, victim) : 0;
    for (int i = 0; i < count; i++)
        s->lane.split_miss[i] = (split_miss){
            misses[i].rows, REUSE_OF_ANY_PICK * fmax(directory_picks(d, misses[i].id) - bar, 0) +
                                FURTHER_REUSE_OF_AN_EARLIER_PICK * fmax(misses[i].earlier_picks - bar, 0)};
    return (split_layer){.expert_bytes = (double)s->layout->class_of[sizes->class_index].record_bytes,
                         .gate_and_up_bytes = (double)sizes->room_offset[EXPERT_DOWN],
                         .miss = s->lane.split_miss,
                         .count = count};
}

static double disk_seconds_per_byte(const sluice_traffic *t) {
    return t->disk_bytes > 0 ? t->disk_seconds / (double)t->disk_bytes : INFINITY;
}

/* While the CPU computes, the host starts no more reads and no second round of copies. A layer that would
 * need either is left to the link, and so is one whose copies are hidden behind its reads. */
int lane_take(expert_store *s, int layer, const experts_op *op, int misses) {
    cpu_lane *lane = &s->lane;
    if (!lane->cpu || s->device_only || s->rows > MOST_LANE_ROWS) return misses;
    int on_disk = 0;
    for (int i = 0; i < misses; i++) on_disk += s->misses[i].on_disk;
    if (on_disk > READ_AHEAD || splitter_waits_for_disk(&lane->splitter, misses - on_disk, on_disk,
                                                        disk_seconds_per_byte(s->traffic)))
        return misses;

    sort_misses(s->misses, misses);
    lane->layer = describe_misses(s, layer, s->misses + on_disk, misses - on_disk);
    lane->layer.reads_disk = on_disk > 0;
    lane->choice = splitter_choose(&lane->splitter, &lane->layer);
    const int fetched = on_disk + lane->choice.linked;
    const class_directory *c = &s->directory.class_of[s->layout->layer[layer].class_index];
    if (fetched > c->shelf[TIER_DEVICE].vacancies + c->on_device.count) return misses;

    lane->is_sharing = true;
    lane->taken = s->misses + fetched;
    lane->taken_count = misses - fetched;
    lane->start_seconds = clock_seconds();
    if (lane->taken_count > 0) {
        backend *be = s->be;
        device_copy(be->device, STREAM_TRANSFER, lane->x, op->x,
                    (uint64_t)s->rows * op->hidden * sizeof(float));
        device_event_record(be->device, STREAM_TRANSFER, lane->input_arrived);
    }
    return fetched;
}

/* ---- The expert that is cut. Its gate and up rows count as one list, and the CPU has the first so many. */

static int rows_before_cut(const cpu_lane *lane, int width) {
    return 2 * width * lane->choice.cut / CUT_STEPS;
}

/* The products for rows [first, end) of that list. */
static project_op expand_rows(const experts_op *op, expert_address expert, int first, int end, const float *x,
                              float *gate_and_up) {
    project_op products = {0};
    for (int part = EXPERT_GATE; part <= EXPERT_UP; part++) {
        const int top = part * op->width, from = MAX_OF(first, top), to = MIN_OF(end, top + op->width);
        if (from >= to) continue;
        const uint64_t skipped = (from - top) * quant_bytes(op->type[part], op->hidden);
        const matrix w = {(const uint8_t *)expert.part[part] + skipped, op->type[part], to - from,
                          op->hidden};
        products.job[products.count++] =
            (projection){.w = w, .x = x, .x_stride = op->hidden, .y = gate_and_up + from};
    }
    return products;
}

/* The device's share is the end of the record, so it is one copy. */
static void send_cut(expert_store *s) {
    const cpu_lane *lane = &s->lane;
    const expert_id id = lane->taken->id;
    const expert_layer *layer = &s->layout->layer[layout_layer(s->layout, id)];
    const int steps_in_part = CUT_STEPS / 2, part = lane->choice.cut / steps_in_part;
    const uint64_t kept = layer->room_offset[part] +
                          layer->part_bytes[part] / steps_in_part * (lane->choice.cut % steps_in_part);
    const uint64_t from = kept / DISK_BLOCK_BYTES * DISK_BLOCK_BYTES;
    const uint64_t bytes = layout_record_bytes(s->layout, id) - from;
    device_copy(s->be->device, STREAM_TRANSFER, lane->device_record + from,
                directory_find(&s->directory, id, TIER_RAM) + from, bytes);
    s->traffic->ram_bytes += bytes;
    s->traffic->cpu_bytes += from;
}

void lane_end_copies(expert_store *s) {
    const cpu_lane *lane = &s->lane;
    if (!lane->is_sharing) return;
    if (lane->choice.cut) send_cut(s);
    if (lane->choice.cut || lane->choice.times_link)
        device_event_record(s->be->device, STREAM_TRANSFER, lane->link_ended);
}

static void run_cut(expert_store *s, const experts_op *op) {
    const cpu_lane *lane = &s->lane;
    backend *be = s->be;
    const expert_id id = lane->taken->id;
    const expert_address in_ram = layout_address(s->layout, id, directory_find(&s->directory, id, TIER_RAM));
    const expert_address on_device = layout_address(s->layout, id, lane->device_record);
    int64_t pair = 0;
    while (s->picks[pair] != layout_expert(s->layout, id)) pair++;
    const int64_t input = pair / op->used * op->hidden;
    const int cut = rows_before_cut(lane, op->width);
    const step one_row = {.decode = true, .rows = 1};

    const project_op first = expand_rows(op, in_ram, 0, cut, lane->x + input, lane->gate_and_up);
    lane->cpu->ops->project(lane->cpu, &one_row, &first);

    float *gate = lane->device_gate_and_up;
    const project_op rest = expand_rows(op, on_device, cut, 2 * op->width, op->x + input, gate);
    const projection down = {.w = {on_device.part[EXPERT_DOWN], op->type[EXPERT_DOWN], op->hidden, op->width},
                             .x = gate,
                             .x_stride = op->width,
                             .up = gate + op->width,
                             .clamp = op->clamp,
                             .y = op->out + pair * op->hidden};
    device_copy(be->device, STREAM_COMPUTE, gate, lane->gate_and_up, cut * sizeof(float));
    device_stream_wait(be->device, STREAM_COMPUTE, lane->link_ended);
    if (rest.count > 0) be->ops->project(be, &one_row, &rest);
    be->ops->project(be, &one_row, &(project_op){1, {down}});
}

/* ---- Whole experts */

/* The operation that runs the CPU's experts from the `first` on. */
static experts_op on_host(expert_store *s, experts_op op, int first) {
    const cpu_lane *lane = &s->lane;
    op.table = lane->table;
    op.picks = s->picks;
    op.x = lane->x;
    op.out = lane->out;
    memset(&op.deferred, 0xff, sizeof op.deferred);
    for (const miss *m = lane->taken + first; m < lane->taken + lane->taken_count; m++) {
        const int expert = layout_expert(s->layout, m->id);
        lane->table[expert] =
            layout_address(s->layout, m->id, directory_find(&s->directory, m->id, TIER_RAM));
        expert_set_remove(&op.deferred, expert);
    }
    return op;
}

/* Neighbouring results go in one copy. */
static void send_results(expert_store *s, const experts_op *host, float *out) {
    const int64_t pairs = (int64_t)s->rows * host->used, hidden = host->hidden;
    for (int64_t first = 0, end; first < pairs; first = end + 1) {
        for (end = first; end < pairs && !expert_set_has(&host->deferred, s->picks[end]);) end++;
        if (end > first)
            device_copy(s->be->device, STREAM_COMPUTE, out + first * hidden, host->out + first * hidden,
                        (end - first) * hidden * sizeof(float));
    }
}

static void run_whole(expert_store *s, const experts_op *op, int first) {
    const cpu_lane *lane = &s->lane;
    const experts_op host = on_host(s, *op, first);
    int32_t faults = 0; /* none can arise: every expert is present, and a NaN is met by the next operation */
    const step rows = {.decode = s->rows <= DECODE_ROWS,
                       .rows = s->rows,
                       .segments = 1,
                       .row = lane->row,
                       .faults = &faults};
    lane->cpu->ops->experts(lane->cpu, &rows, &host);
    send_results(s, &host, op->out);
    s->traffic->cpu_bytes += (lane->taken_count - first) * layout_record_bytes(s->layout, lane->taken->id);
}

/* ---- The layer */

/* The inspector sees whole matrices: all of the CPU's in RAM, then those that the device has of the cut one.
 */
static sluice_status inspect(expert_store *s, int layer, const step *st, const experts_op *op,
                             sluice_error *err) {
    const cpu_lane *lane = &s->lane;
    experts_op host = on_host(s, *op, 0);
    TRY(store_inspect(s, layer, st, &host, err));
    if (!lane->choice.cut) return SLUICE_OK;
    const int expert = layout_expert(s->layout, lane->taken->id);
    const expert_address on_device = layout_address(s->layout, lane->taken->id, lane->device_record);
    for (int part = CEIL_DIV(lane->choice.cut, CUT_STEPS / 2); part < EXPERT_PARTS; part++)
        lane->table[expert].part[part] = on_device.part[part];
    memset(&host.deferred, 0xff, sizeof host.deferred);
    expert_set_remove(&host.deferred, expert);
    device_stream_wait(s->be->device, STREAM_COMPUTE, lane->link_ended);
    return store_inspect(s, layer, st, &host, err);
}

static sluice_status compute(expert_store *s, int layer, const step *st, const experts_op *op,
                             double *seconds, sluice_error *err) {
    const cpu_lane *lane = &s->lane;
    const int cut = lane->choice.cut > 0;
    TRY(device_event_synchronize(s->be->device, lane->input_arrived, err));
    if (s->options.inspect) TRY(inspect(s, layer, st, op, err));
    const double start = clock_seconds();
    if (cut) run_cut(s, op);
    if (lane->taken_count > cut) run_whole(s, op, cut);
    *seconds = clock_seconds() - start;
    s->traffic->ram_hits += lane->taken_count;
    s->traffic->cpu_runs += lane->taken_count;
    return SLUICE_OK;
}

sluice_status lane_run(expert_store *s, int layer, const step *st, const experts_op *op, sluice_error *err) {
    cpu_lane *lane = &s->lane;
    if (!lane->is_sharing) return SLUICE_OK;
    split_times times = {0};
    if (lane->taken_count > 0) TRY(compute(s, layer, st, op, &times.cpu_seconds, err));
    const double cpu_ended = clock_seconds();
    if (lane->choice.times_link) TRY(device_event_synchronize(s->be->device, lane->link_ended, err));
    const double now = clock_seconds();
    times.host_seconds = now - lane->start_seconds;
    times.link_was_last = lane->choice.times_link && now - cpu_ended > BRIEF_WAIT_SECONDS;
    splitter_learn(&lane->splitter, &lane->layer, lane->choice, &times);
    lane->is_sharing = false;
    return SLUICE_OK;
}

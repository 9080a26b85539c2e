/* offload.c - CPU offload: the CPU computes some of a layer's misses where they lie in RAM, while PCIe
 * carries the others. split.c says which. In decode that changes no bit, and in prefill it does.
 *
 *   transfer          | whole experts, table     | end of the cut one |
 *   compute  x down | hits |                     | those experts |    | the cut one | results up |
 *   host       | choose | queue copies | launch | helps the others                  |
 *   other threads       | start of the cut one | whole experts                      |
 *
 * The rows' inputs come down with the ids, so the CPU starts before anything is queued. Results go up on the
 * compute stream, into rows of `out` that no kernel writes, so the next operation finds them in place. The
 * next layer's ids show that they have left the host.
 *
 * PCIe has the hottest misses, and the cache keeps them. One that is colder than all else in the cache
 * needs a slot too, but is the next to leave: so such experts pass through the same few slots. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "base/clock.h"
#include "ops/cpu/cpu.h"
#include "ops/scratch.h"
#include "runtime/experts/dispatch.h"

/* Bounds the buffers. The published models prefetch from about here on. */
enum { MOST_OFFLOAD_ROWS = 576 };

/* The later misses that caching an expert spares, for each use that it has more than the one it evicts. The
 * uses that brought it here say less than earlier ones. Fitted to a trace of GLM-5.2. */
#define REUSE_PER_USE 0.2
#define FURTHER_REUSE_PER_EARLIER_USE 0.3

/* A wait for copies that have ended returns sooner than this. */
#define BRIEF_WAIT_SECONDS 10e-6

/* ---- Memory */

static int most_rows(const expert_layout *layout) {
    int rows = MOST_OFFLOAD_ROWS;
    while (rows > DECODE_ROWS && dispatch_prefetches(layout, rows)) rows--;
    return rows;
}

void offload_lay_out(cpu_offload *o, const expert_layout *layout, arena *device, arena *pinned, arena *host) {
    const int64_t rows = most_rows(layout);
    o->x = ARENA_ARRAY(pinned, float, rows * layout->hidden);
    o->out = ARENA_ARRAY(pinned, float, rows * layout->used * layout->hidden);
    o->gate_and_up = ARENA_ARRAY(pinned, float, 2 * layout->width);
    o->device_record = arena_take(device, layout->largest_record_bytes);
    o->device_gate_and_up = ARENA_ARRAY(device, float, 2 * layout->width);

    o->scratch_bytes =
        MAX_OF(experts_scratch_bytes((int)rows, layout->hidden, layout->width, layout->experts, layout->used),
               project_scratch_bytes(1, 1, layout->hidden));
    o->scratch = arena_take(host, o->scratch_bytes + ARENA_ALIGNMENT);
    o->row = ARENA_ARRAY(host, step_row, rows);
    o->table = ARENA_ARRAY(host, expert_address, layout->experts);
    o->results = ARENA_ARRAY(host, device_piece, CEIL_DIV(rows * layout->used, 2));
    o->split_miss = ARENA_ARRAY(host, split_miss, layout->experts);
}

sluice_status offload_open(expert_dispatch *d, sluice_error *err) {
    cpu_offload *o = &d->offload;
    TRY(device_event_create(d->device, &o->pcie_ended, err));
    TRY(backend_open_offload(&o->cpu, d->options.threads, err));
    o->cpu->scratch = (uint8_t *)o->scratch + -(uintptr_t)o->scratch % ARENA_ALIGNMENT;
    o->cpu->scratch_bytes = o->scratch_bytes;
    memset(o->cpu->scratch, 0, o->scratch_bytes); /* or page faults would be timed */
    memset(o->row, 0, most_rows(d->layout) * sizeof *o->row);
    memset(o->table, 0, d->layout->experts * sizeof *o->table);
    o->splitter = d->options.even_split ? splitter_even() : splitter_measuring();
    return SLUICE_OK;
}

void offload_close(expert_dispatch *d) {
    backend_close(d->offload.cpu);
    device_event_destroy(d->device, d->offload.pcie_ended);
}

/* ---- Choosing */

/* What is on disk, then what would cost the CPU most, then what is likeliest to be picked again. */
static bool uploads_before(const miss *x, const miss *y) {
    if (x->on_disk != y->on_disk) return x->on_disk;
    if (x->rows != y->rows) return x->rows > y->rows;
    return x->earlier_uses > y->earlier_uses;
}

/* By insertion: qsort() may allocate, and equals stay in the router's order, which keeps their results
 * together. */
static void sort_misses(miss *misses, int count) {
    for (int i = 1; i < count; i++) {
        const miss next = misses[i];
        int at = i;
        for (; at > 0 && uploads_before(&next, &misses[at - 1]); at--) misses[at] = misses[at - 1];
        misses[at] = next;
    }
}

static split_layer describe_misses(expert_dispatch *d, int layer, const miss *misses, int count) {
    const directory *dir = &d->store->directory;
    const expert_layer *sizes = &d->layout->layer[layer];
    const int spare = store_spare_slots(d->layout, d->store->options.sizes, sizes->class_index);
    const bool evicts = directory_slots(dir, sizes->class_index, TIER_DEVICE)->vacancies <= spare;
    const expert_id victim = heap_top(&dir->class_of[sizes->class_index].on_device);
    const double bar = evicts && victim != NO_EXPERT ? directory_uses(dir, victim) : 0;
    for (int i = 0; i < count; i++)
        d->offload.split_miss[i] = (split_miss){
            misses[i].rows, REUSE_PER_USE * fmax(directory_uses(dir, misses[i].id) - bar, 0) +
                                FURTHER_REUSE_PER_EARLIER_USE * fmax(misses[i].earlier_uses - bar, 0)};
    return (split_layer){.expert_bytes = (double)d->layout->class_of[sizes->class_index].record_bytes,
                         .gate_and_up_bytes = (double)sizes->room_offset[EXPERT_DOWN],
                         .miss = d->offload.split_miss,
                         .count = count};
}

static double disk_seconds_per_byte(const sluice_traffic *t) {
    return t->disk_bytes > 0 ? t->disk_seconds / (double)t->disk_bytes : INFINITY;
}

bool dispatch_may_offload(const expert_layout *layout, int rows) {
    return rows <= MOST_OFFLOAD_ROWS && !dispatch_prefetches(layout, rows);
}

bool offload_may_join(const expert_dispatch *d) {
    return d->offload.cpu &&
           (d->step.decode || (!d->step.reproducible && dispatch_may_offload(d->layout, d->step.rows)));
}

/* Only a decode step's products in block formats have the same bits on both processors. */
static bool layer_may_offload(const expert_dispatch *d, const experts_op *op) {
    for (int part = 0; d->step.decode && part < EXPERT_PARTS; part++)
        if (!quant_has_blocks(op->type[part])) return false;
    return offload_may_join(d);
}

/* While the CPU computes, the host starts no more reads and no second round of copies. A layer that would
 * need either is left to PCIe, and so is one whose copies are hidden behind its reads. */
int offload_take(expert_dispatch *d, int layer, const experts_op *op, int misses) {
    cpu_offload *o = &d->offload;
    if (!layer_may_offload(d, op)) return misses;
    assert(op->x == d->step.x && op->hidden == d->layout->hidden);
    int on_disk = 0;
    for (int i = 0; i < misses; i++) on_disk += d->misses[i].on_disk;
    if (on_disk > READ_AHEAD || splitter_waits_for_disk(&o->splitter, misses - on_disk, on_disk,
                                                        disk_seconds_per_byte(d->store->traffic)))
        return misses;

    sort_misses(d->misses, misses);
    o->layer = describe_misses(d, layer, d->misses + on_disk, misses - on_disk);
    o->layer.reads_disk = on_disk > 0;
    o->choice = splitter_choose(&o->splitter, &o->layer);
    const int fetched = on_disk + o->choice.uploaded;
    const class_directory *c = &d->store->directory.class_of[d->layout->layer[layer].class_index];
    if (fetched > c->pool[TIER_DEVICE].vacancies + c->on_device.count) return misses;

    o->is_sharing = true;
    o->taken = d->misses + fetched;
    o->taken_count = misses - fetched;
    o->start_seconds = clock_seconds();
    return fetched;
}

/* ---- The expert that is cut. Its gate and up rows count as one list, and the CPU has the first so many. */

static int rows_before_cut(const cpu_offload *o, int width) {
    return 2 * width * o->choice.cut / CUT_STEPS / BAND_ROWS * BAND_ROWS;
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
static void send_cut(expert_dispatch *d) {
    const cpu_offload *o = &d->offload;
    const expert_id id = o->taken->id;
    const expert_layer *layer = &d->layout->layer[layout_layer(d->layout, id)];
    const int width = (int)layer->stack[EXPERT_GATE]->ne[1], cut = rows_before_cut(o, width),
              part = cut / width;
    const uint64_t kept = layer->room_offset[part] + layer->part_bytes[part] / width * (cut % width);
    const uint64_t from = kept / DISK_BLOCK_BYTES * DISK_BLOCK_BYTES;
    const uint64_t bytes = layout_record_bytes(d->layout, id) - from;
    device_copy(d->device, STREAM_TRANSFER, o->device_record + from,
                directory_find(&d->store->directory, id, TIER_RAM) + from, bytes);
    d->store->traffic->ram_bytes += bytes;
    d->store->traffic->cpu_bytes += from;
}

void offload_end_copies(expert_dispatch *d) {
    const cpu_offload *o = &d->offload;
    if (!o->is_sharing) return;
    if (o->choice.cut) send_cut(d);
    if (o->choice.cut || o->choice.times_pcie) device_event_record(d->device, STREAM_TRANSFER, o->pcie_ended);
}

static void repack_cut(expert_dispatch *d, int layer, const experts_op *op) {
    const cpu_offload *o = &d->offload;
    repacker *r = d->store->options.repacker;
    const expert_address on_device = layout_address(d->layout, o->taken->id, o->device_record);
    const project_op rest = expand_rows(op, on_device, rows_before_cut(o, op->width), 2 * op->width, op->x,
                                        o->device_gate_and_up);
    device_stream_wait(d->device, STREAM_COMPUTE, o->pcie_ended);
    for (int i = 0; i < rest.count; i++) repacker_add(r, rest.job[i].w, false);
    repacker_add(r, layout_matrix(d->layout, layer, on_device, EXPERT_DOWN), false);
    repacker_flush(r);
}

/* Its place among the rows' picks. */
static int64_t cut_pair(const expert_dispatch *d) {
    int64_t pair = 0;
    while (d->ids[pair] != layout_expert(d->layout, d->offload.taken->id)) pair++;
    return pair;
}

static const step ONE_ROW = {.decode = true, .rows = 1};

static void compute_cut(expert_dispatch *d, const experts_op *op) {
    const cpu_offload *o = &d->offload;
    const expert_id id = o->taken->id;
    const expert_address in_ram =
        layout_address(d->layout, id, directory_find(&d->store->directory, id, TIER_RAM));
    const project_op first = expand_rows(op, in_ram, 0, rows_before_cut(o, op->width),
                                         o->x + cut_pair(d) / op->used * op->hidden, o->gate_and_up);
    o->cpu->ops->project(o->cpu, &ONE_ROW, &first);
}

static void send_cut_products(expert_dispatch *d, const experts_op *op) {
    const cpu_offload *o = &d->offload;
    const device_piece products = {o->device_gate_and_up, o->gate_and_up,
                                   rows_before_cut(o, op->width) * sizeof(float)};
    host_buffer_copy(&d->pinned, d->device, &products, 1);
}

static void launch_cut(expert_dispatch *d, const experts_op *op) {
    const cpu_offload *o = &d->offload;
    const expert_address on_device = layout_address(d->layout, o->taken->id, o->device_record);
    const int64_t pair = cut_pair(d);
    const int cut = rows_before_cut(o, op->width);
    float *gate = o->device_gate_and_up;
    const project_op rest =
        expand_rows(op, on_device, cut, 2 * op->width, op->x + pair / op->used * op->hidden, gate);
    const projection down = {.w = {on_device.part[EXPERT_DOWN], op->type[EXPERT_DOWN], op->hidden, op->width},
                             .x = gate,
                             .x_stride = op->width,
                             .up = gate + op->width,
                             .clamp = op->clamp,
                             .y = op->out + pair * op->hidden};
    if (rest.count > 0) d->options.be->ops->project(d->options.be, &ONE_ROW, &rest);
    d->options.be->ops->project(d->options.be, &ONE_ROW, &(project_op){1, {down}});
    device_submit(d->device);
}

/* ---- Whole experts */

/* The operation that runs the CPU's experts from the `first` on. */
static experts_op on_host(expert_dispatch *d, experts_op op, int first) {
    const cpu_offload *o = &d->offload;
    op.table = o->table;
    op.expert_ids = d->ids;
    op.x = o->x;
    op.out = o->out;
    memset(&op.deferred, 0xff, sizeof op.deferred);
    for (const miss *m = o->taken + first; m < o->taken + o->taken_count; m++) {
        const int expert = layout_expert(d->layout, m->id);
        o->table[expert] =
            layout_address(d->layout, m->id, directory_find(&d->store->directory, m->id, TIER_RAM));
        expert_set_remove(&op.deferred, expert);
    }
    return op;
}

/* Neighbouring results are one piece. */
static void send_results(expert_dispatch *d, const experts_op *host, float *out) {
    const int64_t pairs = (int64_t)d->step.rows * host->used, hidden = host->hidden;
    int count = 0;
    for (int64_t first = 0, end; first < pairs; first = end + 1) {
        for (end = first; end < pairs && !expert_set_has(&host->deferred, d->ids[end]);) end++;
        if (end > first)
            d->offload.results[count++] = (device_piece){out + first * hidden, host->out + first * hidden,
                                                         (end - first) * hidden * sizeof(float)};
    }
    host_buffer_copy(&d->pinned, d->device, d->offload.results, count);
}

static void run_whole(expert_dispatch *d, const experts_op *op, int first) {
    const cpu_offload *o = &d->offload;
    const experts_op host = on_host(d, *op, first);
    int32_t faults = 0; /* none can arise: every expert is present, and a NaN is met by the next operation */
    const step rows = {
        .decode = d->step.decode, .rows = d->step.rows, .segments = 1, .row = o->row, .faults = &faults};
    o->cpu->ops->experts(o->cpu, &rows, &host);
    send_results(d, &host, op->out);
    d->store->traffic->cpu_bytes += (o->taken_count - first) * layout_record_bytes(d->layout, o->taken->id);
}

/* ---- The layer */

/* A hook sees whole matrices: all of the CPU's in RAM, then those that the device has of the cut one.
 */
static sluice_status inspect(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                             sluice_error *err) {
    const cpu_offload *o = &d->offload;
    experts_op host = on_host(d, *op, 0);
    TRY(hooks_inspect_experts(d->step.hooks, layer, st, &host, err));
    if (!o->choice.cut) return SLUICE_OK;
    const int expert = layout_expert(d->layout, o->taken->id);
    const expert_address on_device = layout_address(d->layout, o->taken->id, o->device_record);
    for (int part = CEIL_DIV(o->choice.cut, CUT_STEPS / 2); part < EXPERT_PARTS; part++)
        o->table[expert].part[part] = on_device.part[part];
    memset(&host.deferred, 0xff, sizeof host.deferred);
    expert_set_remove(&host.deferred, expert);
    return hooks_inspect_experts(d->step.hooks, layer, st, &host, err);
}

static bool is_inspected(const expert_dispatch *d) {
    const step_hook *hook = d->step.hooks;
    while (hook && !hook->inspect_experts) hook = hook->next;
    return hook != NULL;
}

/* What the host puts on the device's streams, in order. It takes about as long as the CPU does over an
 * expert, so it is done while the other threads compute. */
typedef enum { QUEUE_COPIES, QUEUE_LAUNCHES, QUEUE_CUT_INPUT, QUEUE_CUT_REPACK, QUEUE_CUT } queue_part;

typedef struct {
    miss_round *round;
    queue_part next, last;
    sluice_status status;
} host_queue;

static void queue_work(void *context) {
    host_queue *q = context;
    expert_dispatch *d = q->round->d;
    const cpu_offload *o = &d->offload;
    const experts_op *op = q->round->op;
    const bool cut = o->is_sharing && o->choice.cut > 0;
    for (; q->next <= q->last && q->status == SLUICE_OK; q->next++) {
        if (q->next == QUEUE_COPIES) q->status = round_start(q->round);
        if (q->next == QUEUE_LAUNCHES) q->status = round_launch(q->round);
        if (q->next == QUEUE_CUT_INPUT && cut) send_cut_products(d, op);
        if (q->next == QUEUE_CUT_REPACK && cut) repack_cut(d, q->round->layer, op);
        if (q->next == QUEUE_CUT && cut) launch_cut(d, op);
    }
}

static void queue_now(host_queue *q, queue_part last) {
    q->last = last;
    queue_work(q);
}

static void queue_beside_cpu(host_queue *q, queue_part last) {
    q->last = last;
    ((cpu_backend *)q->round->d->offload.cpu)->beside = (side_job){queue_work, q};
}

static void compute(host_queue *q) {
    const miss_round *r = q->round;
    expert_dispatch *d = r->d;
    const cpu_offload *o = &d->offload;
    const int cut = o->choice.cut > 0;
    /* A prompt cannot have the device's bits anyway, and the finer rounding is quicker with several rows. */
    ((cpu_backend *)o->cpu)->rounding = d->step.decode ? DOT_BY_QUARTER : DOT_BY_GROUP;
    queue_beside_cpu(q, QUEUE_COPIES);
    if (cut) compute_cut(d, r->op);
    if (is_inspected(d)) {
        queue_now(q, QUEUE_CUT_REPACK);
        if (q->status == SLUICE_OK) q->status = inspect(d, r->layer, r->st, r->op, r->err);
    }
    queue_beside_cpu(q, QUEUE_CUT);
    if (o->taken_count > cut && q->status == SLUICE_OK) run_whole(d, r->op, cut);
    ((cpu_backend *)o->cpu)->beside = (side_job){0};
    d->store->traffic->ram_hits += o->taken_count;
    d->store->traffic->cpu_runs += o->taken_count;
}

sluice_status offload_run(miss_round *r) {
    expert_dispatch *d = r->d;
    cpu_offload *o = &d->offload;
    sluice_error *err = r->err;
    host_queue q = {.round = r};
    split_times times = {0};
    if (o->is_sharing && o->taken_count > 0) {
        const double start = clock_seconds();
        compute(&q);
        times.cpu_seconds = clock_seconds() - start;
    }
    queue_now(&q, QUEUE_CUT);
    if (!o->is_sharing || q.status != SLUICE_OK) return q.status;
    const double cpu_ended = clock_seconds();
    if (o->choice.times_pcie) TRY(device_event_synchronize(d->device, o->pcie_ended, err));
    const double now = clock_seconds();
    times.host_seconds = now - o->start_seconds;
    times.pcie_was_last = o->choice.times_pcie && now - cpu_ended > BRIEF_WAIT_SECONDS;
    splitter_learn(&o->splitter, &o->layer, o->choice, &times);
    o->is_sharing = false;
    return SLUICE_OK;
}

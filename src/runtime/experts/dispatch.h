/* dispatch.h - runs a layer's routed experts, wherever the store has them. The device's are launched at once,
 * with the others deferred; if the model is resident, that is all. Otherwise a step fetches the rest in one
 * of two ways:
 *
 *   On demand (on_demand.c), for decode and short prompts. In each layer the host reads the expert ids.
 * Misses are copied into the device's slots, or are computed by the CPU where they lie in RAM (offload.c).
 * Where most experts are used, a few leave before the ids are known (head_start.c).
 *
 *   By prefetching (prefetch.c), for prompts long enough to use nearly every expert. Nothing waits for the
 * ids: what the device lacks flows through two buffers, ahead of the layer that needs it, and evicts nothing.
 *
 * A kernel gets an expert's address only behind the event of the copy that filled it. One thread at a time.
 */
#ifndef SLUICE_RUNTIME_EXPERTS_DISPATCH_H
#define SLUICE_RUNTIME_EXPERTS_DISPATCH_H

#include "runtime/experts/split.h"
#include "runtime/experts/store.h"
#include "runtime/hook.h"

enum { CHUNK_BUFFERS = 2, HEAD_START_CHUNK = CHUNK_BUFFERS, CHUNKS };

typedef struct {
    const expert_layout *layout;
    backend *be;
    uint8_t *device_memory; /* of dispatch_device_bytes() */
    uint64_t chunk_bytes;   /* of each buffer for prefetching; at least the largest record */
    bool cpu_offload;
    bool even_split; /* the CPU takes half, where times mean nothing */
    int threads;     /* the CPU's */
} dispatch_options;

typedef struct {
    bool decode;
    int rows;
    int first_layer, end_layer; /* it runs these and no others */
    bool continues;             /* it is a draft, or later layers of a prompt */
    bool reproducible;        /* its bits must not depend on where the experts lie; in decode they never do */
    uint64_t workspace_bytes; /* at the start of the store's region, which the caller will use */
    bool keeps_reserved;      /* in place of that: what is reserved stays so, and stays as it is */
    const float *x;           /* the input of every layer's experts, on the device */
    step_hook *hooks;
} dispatch_step;

/* Some of one layer's experts, which one operation runs. */
typedef struct {
    int layer;
    expert_set deferred;                       /* all the others */
    expert_set arrivals;                       /* come with it, in the file's layout */
    expert_address *host_table, *device_table; /* [experts] */
    device_event *arrived, *used;
} expert_chunk;

/* A chosen expert that the device lacks. */
typedef struct {
    expert_id id;
    int rows;
    double earlier_uses; /* its heat before this layer ran */
    bool on_disk;
} miss;

typedef struct {
    backend *cpu; /* NULL without CPU offload */
    splitter splitter;
    device_event *pcie_ended;

    float *x, *out;     /* pinned, and laid out like an operation's */
    float *gate_and_up; /* pinned [2][width], of the expert that is cut */
    uint8_t *device_record;
    float *device_gate_and_up;
    void *scratch;
    uint64_t scratch_bytes;
    step_row *row;         /* all of segment 0 */
    expert_address *table; /* [experts] */
    device_piece *results; /* the runs of `out` that go up */
    split_miss *split_miss;

    /* The layer that is running. */
    bool is_sharing; /* the splitter has chosen, and is yet to hear what came of it */
    split_layer layer;
    split choice;
    const miss *taken; /* by the CPU; the first may be cut */
    int taken_count;
    double start_seconds;
} cpu_offload;

typedef struct {
    dispatch_options options;
    const expert_layout *layout;
    device_context *device;
    expert_store *store; /* during a step */

    void *lists;
    host_buffer pinned;
    int32_t *ids; /* pinned [rows][used] */
    miss *misses; /* [experts] */
    device_event *ids_arrived, *vacated;
    expert_chunk chunk[CHUNKS];
    cpu_offload offload;
    struct {
        miss *list; /* [experts] */
        int count;
    } head_start;        /* on their way for the next layer */
    expert_upload early; /* reads for dispatch_expect() */
    bool is_fetching_early;

    dispatch_step step;
    enum { FETCH_NOTHING, FETCH_ON_DEMAND, FETCH_AHEAD } fetching;
    uint64_t workspace_bytes; /* of what is reserved; the chunks' buffers follow */
    struct {
        int layer, expert; /* the first that no chunk has taken */
        int sent, run;     /* chunks */
    } ahead;
} expert_dispatch;

/* ---- Sizes: pure functions, for the planner */

uint64_t dispatch_device_bytes(const expert_layout *layout);
uint64_t dispatch_host_bytes(const expert_layout *layout);

/* Whether a streamed prefill step of so many rows prefetches. */
bool dispatch_prefetches(const expert_layout *layout, int rows);

/* Whether CPU offload could take part in a prefill step of so many rows, and so change its bits. */
bool dispatch_may_offload(const expert_layout *layout, int rows);

/* ---- Opening */

/* Takes zeros. Closing is safe after a failure, and on zeros. */
sluice_status dispatch_open(expert_dispatch *d, const dispatch_options *options, sluice_error *err);
void dispatch_close(expert_dispatch *d);

/* Whether `bytes` at `address` are memory that holds experts now. During a step. */
bool dispatch_holds(const expert_dispatch *d, const void *address, uint64_t bytes);

/* ---- A step */

/* Locks the store, and reserves memory there until the next step, or until the store is filled. Even if it
 * fails, dispatch_end() must follow. */
sluice_status dispatch_begin(expert_dispatch *d, expert_store *store, const dispatch_step *next,
                             sluice_error *err);

/* Before the first operation: says which experts a layer will choose, so that fetching them can begin. The
 * ids are on the host, and may repeat. It is only a hint, and changes no bit. */
sluice_status dispatch_expect(expert_dispatch *d, int layer, const int32_t *ids, int count,
                              sluice_error *err);

/* In each layer with experts, in order. The first follows the router, and may be in a graph if the last says
 * so. The second follows it at once, and may not. Work that is launched before the third hides the wait for
 * the ids. If the experts are resident, all three may be in a graph. */
void dispatch_copy_ids(expert_dispatch *d, const int32_t *ids);
void dispatch_record_ids(expert_dispatch *d);
sluice_status dispatch_layer(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                             sluice_error *err);
bool dispatch_allows_graphs(const expert_dispatch *d);

/* `outcome` is the step's, with the compute stream idle if it is SLUICE_OK and the experts are streamed. */
void dispatch_end(expert_dispatch *d, sluice_status outcome);

/* ---- Among the files that implement it */

/* Launches all but the deferred experts. */
sluice_status dispatch_launch(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                              sluice_error *err);

void chunk_begin(const expert_dispatch *d, expert_chunk *c, int layer);
void chunk_add(const expert_dispatch *d, expert_chunk *c, expert_id id, const uint8_t *record);
void chunk_send(expert_dispatch *d, expert_chunk *c); /* after its experts */
sluice_status chunk_run(expert_dispatch *d, const expert_chunk *c, const step *st, experts_op op,
                        sluice_error *err);

/* Ends what dispatch_expect() has begun, if anything; at once, unless `so_far` is SLUICE_OK. */
sluice_status on_demand_end_early(expert_dispatch *d, sluice_status so_far, sluice_error *err);

/* Gives slots to as many of the misses as there is room for, says how many, and lists their transfers in the
 * store. Returns how many of those, the first so many, are from RAM. */
int on_demand_place(expert_dispatch *d, int class_index, const miss *misses, int *count);

/* The first follows a layer's last copies, if it reads no disk. The second follows the next layer's ids. */
sluice_status head_start_send(expert_dispatch *d, int after_layer, sluice_error *err);
sluice_status head_start_run(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                             sluice_error *err);

/* Some of a layer's misses on their way over PCIe. */
typedef struct {
    expert_dispatch *d;
    int layer;
    const step *st;
    const experts_op *op;
    const miss *misses;
    int count; /* starting lowers it to as many as have slots */
    int from_ram, chunks;
    expert_upload reads;
    sluice_error *err;
} miss_round;

/* The first queues the copies and starts the reads, and the second launches the experts from RAM. */
sluice_status round_start(miss_round *r);
sluice_status round_launch(miss_round *r);

sluice_status on_demand_run_misses(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                                   sluice_error *err);
sluice_status prefetch_run_layer(expert_dispatch *d, int layer, const step *st, const experts_op *op,
                                 sluice_error *err);

void offload_lay_out(cpu_offload *o, const expert_layout *layout, arena *device, arena *pinned, arena *host);
sluice_status offload_open(expert_dispatch *d, sluice_error *err);
void offload_close(expert_dispatch *d);

/* Whether the CPU may take part in this step, and so needs the experts' input. */
bool offload_may_join(const expert_dispatch *d);

/* Moves the CPU's share of a layer's misses to the end of d->misses, and returns how many are left to fetch.
 * If any is taken, the device has slots for those all at once. */
int offload_take(expert_dispatch *d, int layer, const experts_op *op, int misses);

/* Follows a round's copies from RAM. */
void offload_end_copies(expert_dispatch *d);

/* Starts and launches the round, while the CPU computes whatever it has taken. */
sluice_status offload_run(miss_round *r);

#endif

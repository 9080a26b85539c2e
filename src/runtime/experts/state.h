/* state.h - the inside of a store, for the files that implement store.h. Everything here belongs to the
 * thread that holds `lock`: the caller's for the whole of a step, and the filler's for one batch. Whoever
 * lets go of it has left no copy and no read in flight. */
#ifndef SLUICE_EXPERTS_STATE_H
#define SLUICE_EXPERTS_STATE_H

#include <pthread.h>
#include <stdatomic.h>

#include "device/host_buffer.h"
#include "runtime/experts/disk.h"
#include "runtime/experts/ram.h"
#include "runtime/experts/split.h"
#include "runtime/experts/store.h"

enum {
    READ_AHEAD = 8,                  /* experts being read at once */
    BOUNCE_BUFFERS = 2 * READ_AHEAD, /* the others are being copied to the device */
    WAVES = 2
};

/* An expert on its way up. It comes from its RAM slot, after being read into that if `from_disk`; one that
 * has no RAM slot is read into a bounce buffer. */
typedef struct {
    expert_id id;
    bool from_disk;
    uint8_t *to; /* on the device; NULL to go no further than the host */
} transfer;

typedef struct {
    disk_read part[EXPERT_PARTS];
    uint8_t *record;
    int bounce; /* -1 if the record is a RAM slot */
} expert_read;

/* A list of transfers under way. Reads run ahead of the copies, and end in the order of the list. */
typedef struct {
    const transfer *list;
    int count;
    expert_read read[READ_AHEAD];
    int started, ended;
    int next;             /* in the list */
    double reading_since; /* while any read is in flight */
} ascent;

/* Some of one layer's experts, which one operation runs. */
typedef struct {
    int layer;
    expert_set deferred;                       /* all the others */
    expert_address *host_table, *device_table; /* [experts] */
    device_event *arrived, *used;
} wave;

typedef struct {
    int layer, expert; /* the first that no wave has taken */
    int end_layer;
    int sent, run; /* waves */
} pass_cursor;

/* A picked expert that the device lacks. */
typedef struct {
    expert_id id;
    int rows;
    double earlier_picks; /* its heat before this layer ran */
    bool on_disk;
} miss;

typedef struct {
    backend *cpu; /* NULL if there is no lane */
    splitter splitter;
    device_event *input_arrived, *link_ended;

    float *x, *out;     /* pinned, and laid out like an operation's */
    float *gate_and_up; /* pinned [2][width], of the expert that is cut */
    uint8_t *device_record;
    float *device_gate_and_up;
    void *scratch;
    uint64_t scratch_bytes;
    step_row *row;         /* all of segment 0 */
    expert_address *table; /* [experts] */
    split_miss *split_miss;

    /* The layer that is running. */
    bool is_sharing; /* the splitter has chosen, and is yet to hear what came of it */
    split_layer layer;
    split choice;
    const miss *taken; /* by the CPU; the first may be cut */
    int taken_count;
    double start_seconds;
} cpu_lane;

struct expert_store {
    store_options options;
    const expert_layout *layout;
    backend *be;
    disk *disk;

    void *host_memory; /* the directory, the lists below, and the lane's */
    directory directory;
    transfer *transfers; /* [MAX_EXPERTS] */
    miss *misses;        /* [experts] */
    expert_id *by_heat;  /* [all experts] */
    ram_tier ram;

    uint8_t *pool; /* the start of the device memory */
    uint64_t lent_bytes;
    uint64_t borrowed_bytes; /* the caller's part of that; a pass's buffers follow */

    host_buffer pinned; /* the host's arrays below */
    /* [layers][experts]: the device's cache as it was when the step began. An expert that has been evicted
     * since is deferred, so its old address is never used. */
    expert_address *host_table, *device_table;
    bool table_is_stale;
    int32_t *picks;
    device_event *picked, *vacated;
    wave wave[WAVES];
    uint8_t *bounce; /* [BOUNCE_BUFFERS][largest record] */
    device_event *bounce_copied[BOUNCE_BUFFERS];
    unsigned next_bounce;
    cpu_lane lane;

    int rows;
    bool decode, device_only, is_pass;
    pass_cursor pass;
    device_stream eviction_queue; /* compute in a step; otherwise transfer, which any thread may use */
    sluice_traffic decode_traffic, prefill_traffic, idle_traffic, *traffic;

    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t filler;
    bool has_filler, may_fill, closing;
    atomic_bool wanted; /* the caller waits for the lock */
    double last_use_seconds;
};

static inline void expert_set_remove(expert_set *set, int32_t expert) {
    set->bits[expert / 32] &= ~(1u << expert % 32);
}

/* ---- store.c */

void store_lock(expert_store *s);
void store_unlock(expert_store *s, sluice_status outcome); /* recovers from a failure first */

/* Waits for the queues. Unless it was only a read that failed, no slot is trusted. */
void store_recover(expert_store *s, sluice_status failure);

/* Vacant device slots that a class keeps, so that a miss need not wait while its victim is copied down. */
int store_spare_slots(const expert_layout *layout, const store_sizes *sizes, int class_index);

sluice_status store_inspect(expert_store *s, int layer, const step *st, const experts_op *op,
                            sluice_error *err);
sluice_status store_launch(expert_store *s, int layer, const step *st, const experts_op *op,
                           sluice_error *err);

/* ---- move.c */

/* The transfer of an expert that the device lacks. If it must be read, it takes a vacant RAM slot. */
transfer move_prepare(expert_store *s, expert_id id, uint8_t *to);

/* Waits for the reads, and leaves the copies on the transfer queue. After a failure, the experts that did
 * not arrive have lost their new slots. */
sluice_status move_up(expert_store *s, const transfer *list, int count, sluice_error *err);

/* The same in two halves, between which the first reads run. move_end() always follows, and gives up at once
 * unless `so_far` is SLUICE_OK. */
sluice_status move_begin(expert_store *s, ascent *a, const transfer *list, int count, sluice_error *err);
sluice_status move_end(expert_store *s, ascent *a, sluice_status so_far, sluice_error *err);

/* Evicts a class's coldest expert. Returns whether that put work on the eviction queue, which whatever
 * refills the slot must follow. */
bool move_down(expert_store *s, int class_index);

/* Makes the first `bytes` of the pool free of experts, and the rest free for them. */
sluice_status move_loan(expert_store *s, uint64_t bytes, sluice_error *err);

void wave_begin(const expert_store *s, wave *w, int layer);
void wave_add(const expert_store *s, wave *w, expert_id id, const uint8_t *record);
void wave_send(expert_store *s, wave *w); /* after its experts */
sluice_status wave_run(expert_store *s, const wave *w, const step *st, experts_op op, sluice_error *err);

/* ---- lane.c */

void lane_lay_out_tables(cpu_lane *lane, const expert_layout *layout, arena *device, arena *pinned);
void lane_lay_out_lists(cpu_lane *lane, const expert_layout *layout, arena *host);
sluice_status lane_open(expert_store *s, sluice_error *err);
void lane_close(expert_store *s);

/* A layer with misses calls these three in turn. The first moves the CPU's share to the end of s->misses, and
 * returns how many are left to fetch; if any is taken, the device's cache has room for those all at once. The
 * second follows their copies from RAM, and the third their launch. */
int lane_take(expert_store *s, int layer, const experts_op *op, int misses);
void lane_end_copies(expert_store *s);
sluice_status lane_run(expert_store *s, int layer, const step *st, const experts_op *op, sluice_error *err);

/* ---- demand.c, pass.c and fill.c */

sluice_status demand_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                               sluice_error *err);
sluice_status pass_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                             sluice_error *err);
void *fill_in_background(void *store);

#endif

/* store.h - routed experts that do not all fit on the device: a cache there, one in RAM, and the files.
 *
 * A step runs between store_begin_step() and store_end_step(), in one of two ways:
 *
 *   On demand (demand.c), for decode and short prompts. In each layer the host reads the picks, and the
 *   device runs the experts that it has while the others are copied into its cache, or are computed by the
 *   CPU where they lie (lane.c).
 *
 *   As a pass (pass.c), for prompts long enough to pick nearly every expert. Nothing waits for picks: what
 *   the device lacks flows through two buffers, ahead of the layer that needs it, and evicts nothing.
 *
 * A prompt's activations and those buffers are borrowed from the device's cache, which gives up its coldest
 * experts for them. A kernel gets an expert's address only behind the fence of the copy that filled it.
 * While no step runs, a thread of the store's own fills vacant slots (fill.c). Callers: one thread at a time.
 */
#ifndef SLUICE_EXPERTS_STORE_H
#define SLUICE_EXPERTS_STORE_H

#include "ops/backend.h"
#include "runtime/experts/directory.h"

typedef struct expert_store expert_store;

/* ---- Sizes: pure functions, for the planner */

typedef struct {
    slot_counts slots[TIERS];
    /* Device memory that ends with the slots. All but slots_fewest() of it can be lent. */
    uint64_t pool_bytes;
    uint64_t wave_bytes; /* each of a pass's two buffers; at least the largest record */
} store_sizes;

/* Whether a prefill step of so many rows runs as a pass. */
bool store_is_pass(const expert_layout *layout, int rows);

/* What it allocates beside the slots. */
uint64_t store_device_overhead_bytes(const expert_layout *layout);
uint64_t store_host_overhead_bytes(const expert_layout *layout);

/* With so many RAM slots no expert is read twice, as long as no step borrows more than `loan_bytes`. */
slot_counts store_ram_to_spare_disk(const expert_layout *layout, const store_sizes *sizes,
                                    uint64_t loan_bytes);

/* ---- Opening */

/* Sees each operation before it is queued, the CPU's too. With one, the CPU's share is not measured: it is
 * half. */
typedef sluice_status store_inspector(void *user, int layer, const step *s, const experts_op *op,
                                      sluice_error *err);

typedef struct {
    const gguf *file;
    const expert_layout *layout;
    const store_sizes *sizes;
    backend *be;
    int threads;              /* for preparing RAM, and for the CPU's lane */
    bool cpu_lane;            /* the CPU may compute experts that lie in RAM */
    store_inspector *inspect; /* or NULL. With one, vacated slots are also overwritten with NaNs. */
    void *user;
} store_options;

/* Allocates everything and reads no expert. What the options point to must outlive the store. */
sluice_status store_open(expert_store **out, const store_options *options, sluice_error *err);
void store_close(expert_store *s);

const char *store_disk_method(const expert_store *s);
uint64_t store_unpinned_bytes(const expert_store *s);

/* The bytes of experts that the CPU has lately computed in a second; 0 while it takes none. Between steps. */
double store_cpu_rate(const expert_store *s);

/* Whether `bytes` at `address` are memory that holds experts now, and are not lent to the caller. */
bool store_holds(const expert_store *s, const void *address, uint64_t bytes);

/* ---- Steps */

typedef struct {
    bool decode;
    int rows;
    int first_layer, end_layer; /* it runs these and no others */
    bool continues;             /* it is a draft, or a later piece of a step: heat does not age for it */
    bool device_only;           /* its bits must not depend on where the experts lie */
    uint64_t borrowed_bytes;    /* of device memory, for the caller's use */
    bool keeps_loan;            /* in place of that: what is lent stays lent, and stays as it is */
} store_step;

/* Lends device memory until the next step begins, or the next call below that fills or measures. Both queues
 * must be idle. Even if it fails, store_end_step() must follow. */
sluice_status store_begin_step(expert_store *s, const store_step *next, void **borrowed, sluice_error *err);

/* In each layer with experts, in order. The first follows the router and may be recorded; the second
 * follows it at once and may not. Work that is queued before the third hides the wait for the picks. */
void store_send_picks(expert_store *s, const int32_t *picks);
void store_fence_picks(expert_store *s);
sluice_status store_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                              sluice_error *err);

/* `outcome` is the step's, with the compute queue finished if it is SLUICE_OK. A failure leaves no slot half
 * filled, and the store usable. */
void store_end_step(expert_store *s, sluice_status outcome);

/* Totals over the steps of one kind. */
const sluice_traffic *store_traffic(const expert_store *s, bool decode);

/* ---- Between steps */

/* The fastest sluice_tier that holds each of a layer's experts. */
void store_tiers(expert_store *s, int layer, uint8_t *tiers);

/* Counts one token's picks, [layers][used], as a decode step would, and fetches nothing. */
void store_note_picks(expert_store *s, const int32_t *picks);

/* Does now what the background would: afterwards the tiers are full, of the hottest experts. */
sluice_status store_fill(expert_store *s, sluice_progress *progress, void *user, sluice_error *err);

/* Times copies from pinned RAM, and reads of experts, in bytes a second. Takes under a second on an SSD. */
sluice_status store_measure(expert_store *s, double *link_rate, double *disk_rate, sluice_error *err);

#endif

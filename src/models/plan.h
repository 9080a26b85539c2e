/* plan.h - where every byte of a model will go, worked out before any is allocated.
 *
 * A plan is a pure function of the tensor table, a description of the machine and the limits, so any machine
 * can be planned for on any other. It counts a full context. If everything fits on the device, the model
 * is resident. Otherwise what is left there caches experts, and so does RAM if it is a separate memory. */
#ifndef SLUICE_MODEL_PLAN_H
#define SLUICE_MODEL_PLAN_H

#include "base/machine.h"
#include "models/source.h"
#include "runtime/experts/store.h"

enum {
    /* A ring must keep an open pool's three keys while a token and its drafts are written after them. */
    MAX_DRAFTS = RING_TOKENS - INDEX_POOL,
    /* Sequences that check drafts in one step. Beyond a few, a step's time is mostly experts, which drafts
     * do not save. */
    MAX_DRAFTING = 4
};

/* What a model is opened for. Zeros choose defaults. */
typedef struct {
    int context;          /* tokens in one sequence */
    int sequences;        /* sequences that hold state at once */
    int pages;            /* cache pages that they share; by default, a full context for each */
    int spare_pages;      /* added to those as far as they fit, and never at the price of being resident */
    int step_rows;        /* the most rows in a prefill step */
    bool exact;           /* keep the caches in f32; the CPU only */
    int threads;          /* for loading */
    bool drafts;          /* load the draft block, if the file has one */
    bool drafts_optional; /* ... unless that pushes experts to a slower tier */

    uint64_t vram_bytes, ram_bytes; /* caps on all that the process uses */
    uint64_t unified_bytes;         /* treat the two as one memory of this size */
    uint64_t expert_cache_bytes;    /* a cap on the device's slots */
    uint64_t host_reserve_bytes;    /* RAM that the caller will allocate */
    sluice_streaming streaming;
    bool cpu_experts; /* the CPU may compute experts that lie in RAM */
} model_limits;

/* The layers that are loaded: the trunk's, and then perhaps the draft block. */
static inline int loaded_layers(const model_config *config, const model_limits *limits) {
    return config->layers + (limits->drafts ? config->mtp_layers : 0);
}

typedef struct {
    bool is_gpu;
    bool shares_host_memory;
    uint64_t vram_total_bytes, vram_free_bytes; /* of a GPU that has its own */
    machine_ram ram;
} plan_machine;

/* What the process may use in all, and the option that says so; NULL if it is what the machine has free. */
typedef struct {
    uint64_t bytes;
    const char *option;
} plan_budget;

typedef struct {
    model_limits limits; /* with the defaults filled in, and the spare pages counted in `pages` */
    bool is_gpu;
    bool unified;                   /* device and host memory are one */
    plan_budget device, host, both; /* UINT64_MAX where there is no limit */

    /* On the device. */
    uint64_t dense_bytes;
    uint64_t expert_bytes;     /* all of them, or the cache's pool */
    uint64_t cache_bytes;      /* pages */
    uint64_t state_bytes;      /* what each sequence holds outside pages, for all of them */
    uint64_t activation_bytes; /* a step's arrays and scratch memory; if streamed, only a decode step's */
    uint64_t driver_bytes;     /* an allowance: the GPU's context, code, recorded steps and page tables */

    /* On the host, beside limits.host_reserve_bytes. */
    uint64_t ram_expert_bytes;
    uint64_t buffer_bytes;  /* pinned buffers and tables */
    uint64_t program_bytes; /* the process as it is, and an allowance for its working memory */

    bool streamed; /* the rest is set only if so */
    bool needs_disk;
    bool cpu_lane;
    uint64_t loan_bytes; /* the most that a prefill step borrows from the pool */
    expert_layout layout;
    store_sizes store;
} model_plan;

/* What the model allocates on the device: all but `driver_bytes`. */
uint64_t plan_device_bytes(const model_plan *plan);
uint64_t plan_host_bytes(const model_plan *plan);

/* Fails with SLUICE_E_MEMORY, the numbers and the remedy if the model does not fit. `plan` is then the
 * smallest that the limits allow. */
sluice_status plan_for(model_plan *plan, const model_source *source, const model_limits *limits,
                       const plan_machine *machine, sluice_error *err);

/* This machine as it is now, with `be` as its device. */
plan_machine plan_this_machine(backend *be);

#endif

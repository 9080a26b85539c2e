/* instance.h - the inside of a loaded model, for the files that implement model.h. */
#ifndef SLUICE_MODEL_INSTANCE_H
#define SLUICE_MODEL_INSTANCE_H

#include "device/host_buffer.h"
#include "models/forward.h"

struct model {
    const model_source *source;
    const model_config *config;
    model_plan plan;
    model_limits limits; /* the plan's */
    backend *be;

    void *device_memory; /* everything below that lies on the device */
    model_weights weights;
    model_memory memory;
    /* For steps of up to DECODE_ROWS, and for longer ones, which can thus pause. With a store, the second
     * is borrowed from it. */
    activations short_step, long_step;
    profiler profile;

    expert_store *store; /* NULL if the experts are resident */
    watch *watch;        /* NULL with no diagnostics */

    host_buffer host_step; /* a step_block, and its twin on the device */
    uint8_t *device_step;
    int latest_rows;
    activations latest;      /* those of the latest step */
    step_block latest_block; /* on the device */
    bool has_logits;         /* of all its rows */
    float rope_frequency[ROPE_DIMS / 2];

    /* Entries [stale_from, stale_to) of the device's page table are behind the host's. */
    host_buffer host_page_table;
    int64_t stale_from, stale_to;
};

#endif

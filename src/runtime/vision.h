/* vision.h - a stage's vision tower: where its weights lie, and what it needs of the plan.
 *
 * The tower has no workspace of its own. It borrows the start of the store's region, as a long prefill step
 * does. Where VRAM is short its weights stay in RAM, and each group of them passes through that workspace
 * too. Embeddings go to the host, so between images the tower need hold no VRAM at all. */
#ifndef SLUICE_RUNTIME_VISION_H
#define SLUICE_RUNTIME_VISION_H

#include "device/host_buffer.h"
#include "runtime/plan.h"

/* All zeros for a plan with no tower. */
typedef struct {
    int tokens; /* of the largest image */
    uint64_t weight_bytes, workspace_bytes;
    uint64_t pixel_bytes, embedding_bytes; /* on the host, for that image */
} vision_sizes;

vision_sizes vision_sizes_of(const plan_limits *limits, bool gpu);

typedef struct {
    uint8_t *weights; /* on the device, or in `ram` */
    host_buffer ram;
    uint64_t group_offset[MAX_TOWER_BLOCKS + 3]; /* the last is the end */
    uint64_t identity[2];                        /* a hash of every weight and setting */
} stage_tower;

/* One image on its way through the tower. It starts with its first three fields set. */
typedef struct {
    image_canvas canvas;
    const uint8_t *pixels; /* on the host */
    float *embeddings;     /* out, on the host: [tokens][hidden] */
    int sweep, patch;      /* where it goes on */
    bool finished;
} tower_job;

#endif

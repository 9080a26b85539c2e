/* weights.h - the weights in device memory, by role.
 * Matrices keep the file's blocks. Small tensors that operations read as plain numbers (norms, biases,
 * convolutions, the router, mHC) are widened to F32, whatever the file holds. */
#ifndef SLUICE_MODEL_WEIGHTS_H
#define SLUICE_MODEL_WEIGHTS_H

#include "base/arena.h"
#include "models/source.h"
#include "ops/backend.h"

/* A stack of matrices counts as one with all their rows. `data` is NULL for a role that is not used.
 * T_KDA_DECAY_RATE holds exp(A_log) in every dialect. T_MTP_PROJECTION is a stack of two: the columns that
 * take the embedding, then those that take the hidden state. */
typedef struct {
    int layers; /* with the draft block, if that is loaded */
    matrix global[FIRST_LAYER_ROLE];
    matrix layer[MAX_LAYERS][TENSOR_ROLES];
    expert_address *expert_table; /* [layers][experts], in device memory */
} model_weights;

typedef struct {
    int threads;               /* 0 for one on each usable CPU */
    bool drop_page_cache;      /* of what has been read, where something else needs that memory */
    sluice_progress *progress; /* or NULL */
    void *user;
} load_options;

static inline bool is_expert_role(int role) {
    return role >= T_EXPERTS_GATE && role <= T_EXPERTS_DOWN;
}

/* The bytes that a tensor takes in device memory. */
uint64_t weight_bytes(const gguf_tensor *tensor, tensor_role role);

/* Gives each weight its place. `weights` may be NULL where the arenas only count. If `experts` is NULL,
 * routed experts get types and shapes but no data, and there is no table. */
void weights_lay_out(model_weights *weights, const model_source *source, int layers, arena *dense,
                     arena *experts);

/* Fills those places from the files. */
sluice_status weights_load(const model_weights *weights, const model_source *source, backend *be,
                           const load_options *options, sluice_error *err);

#endif

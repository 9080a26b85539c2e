/* config.h - one description of a model, whichever dialect of GGUF it came in.
 * Counts come from the file. Per-head sizes are those of backend/shapes.h, and a file with other
 * ones is refused by name. */
#ifndef SLUICE_MODEL_CONFIG_H
#define SLUICE_MODEL_CONFIG_H

#include <stdbool.h>

#include "formats/gguf/gguf.h"
#include "ops/shapes.h"

enum { MAX_LAYERS = 256 };

typedef enum { FAMILY_FLASH, FAMILY_DSA } model_family;

typedef enum {
    DIALECT_FLASH,     /* glm5next and glm5-next, as unsloth and llama.cpp write them */
    DIALECT_FLASH_DS4, /* glm5-next with other keys and tensor names, and raw A_log */
    DIALECT_DSA        /* glm-dsa */
} model_dialect;

typedef enum {
    MIXER_KDA,
    MIXER_MLA,       /* runs its own indexer */
    MIXER_MLA_SHARED /* reuses the selection of the nearest MIXER_MLA before it */
} mixer_kind;

typedef struct {
    mixer_kind mixer;
    bool moe;
    float routed_clamp, dense_clamp; /* SwiGLU limits, INFINITY for none; dense covers shared experts */
} layer_config;

typedef struct {
    model_family family;
    model_dialect dialect;
    int layers;     /* the trunk */
    int mtp_layers; /* 0 or 1: the draft block, described by layer[layers] */
    int hidden, vocab, max_context;
    float norm_eps;

    int streams; /* HC_STREAMS with mHC; 1 for a plain residual */
    int sinkhorn_iterations;
    float hc_eps;

    int kda_heads;
    float kda_decay_floor; /* log-decay = this * sigmoid(...) */

    int heads, q_rank;
    int rope_dims; /* 0, or ROPE_DIMS: the last channels of a QK_DIM query head */
    float rope_base;

    int index_heads;
    int index_top_tokens; /* a multiple of index_pool */
    int index_pool;       /* INDEX_POOL, or 1 where every token is scored alone */
    float index_norm_eps;

    int dense_width, expert_width, shared_width;
    int experts, experts_used;
    float expert_scale;
    bool expert_normalize;

    layer_config layer[MAX_LAYERS];
} model_config;

sluice_status config_read(model_config *config, const gguf *file, sluice_error *err);

#endif

/* catalog.h - which tensors a config calls for, their names and shapes in each dialect, and where a
 * file keeps them. Shapes below are in GGUF order, the input width first. Reads no weights. */
#ifndef SLUICE_MODEL_CATALOG_H
#define SLUICE_MODEL_CATALOG_H

#include "models/config.h"

typedef enum {
    /* Once in a model. */
    T_EMBEDDING,   /* hidden, vocab */
    T_OUTPUT_NORM, /* hidden */
    T_OUTPUT,      /* hidden, vocab */

    /* Once in a layer. */
    T_MIXER_NORM,     /* hidden */
    T_MIXER_HC_FN,    /* streams * hidden, HC_GATES */
    T_MIXER_HC_BASE,  /* HC_GATES */
    T_MIXER_HC_SCALE, /* 3 */
    T_FFN_NORM,
    T_FFN_HC_FN,
    T_FFN_HC_BASE,
    T_FFN_HC_SCALE,

    T_KDA_Q, /* hidden, kda_heads * KDA_DIM */
    T_KDA_K,
    T_KDA_V,
    T_KDA_Q_CONV, /* KDA_TAPS, 1, kda_heads * KDA_DIM */
    T_KDA_K_CONV,
    T_KDA_V_CONV,
    T_KDA_DECAY_A,    /* hidden, KDA_DIM */
    T_KDA_DECAY_B,    /* KDA_DIM, kda_heads * KDA_DIM */
    T_KDA_DECAY_BIAS, /* kda_heads * KDA_DIM */
    T_KDA_DECAY_RATE, /* kda_heads: -exp(A_log), or A_log itself in DIALECT_FLASH_DS4 */
    T_KDA_BETA,       /* hidden, kda_heads */
    T_KDA_GATE_A,     /* hidden, KDA_DIM */
    T_KDA_GATE_B,     /* KDA_DIM, kda_heads * KDA_DIM */
    T_KDA_NORM,       /* KDA_DIM */
    T_KDA_OUT,        /* kda_heads * KDA_DIM, hidden */

    T_MLA_Q_A,     /* hidden, q_rank */
    T_MLA_Q_NORM,  /* q_rank */
    T_MLA_Q_B,     /* q_rank, heads * QK_DIM */
    T_MLA_KV_A,    /* hidden, LATENT_DIM + rope_dims */
    T_MLA_KV_NORM, /* LATENT_DIM */
    T_MLA_K_B,     /* QK_DIM - rope_dims, LATENT_DIM, heads */
    T_MLA_V_B,     /* LATENT_DIM, V_DIM, heads */
    T_MLA_OUT,     /* heads * V_DIM, hidden */

    T_INDEX_Q,           /* q_rank, index_heads * INDEX_DIM */
    T_INDEX_K,           /* hidden, INDEX_DIM */
    T_INDEX_K_NORM,      /* INDEX_DIM */
    T_INDEX_K_NORM_BIAS, /* INDEX_DIM */
    T_INDEX_WEIGHTS,     /* hidden, index_heads */
    T_INDEX_POOL_GATE,   /* hidden, INDEX_DIM */
    T_INDEX_POOL_BIAS,   /* INDEX_DIM, INDEX_POOL */

    T_FFN_GATE, /* hidden, dense_width; in an MoE layer the shared expert, of shared_width */
    T_FFN_UP,
    T_FFN_DOWN,     /* dense_width or shared_width, hidden */
    T_ROUTER,       /* hidden, experts */
    T_ROUTER_BIAS,  /* experts */
    T_EXPERTS_GATE, /* hidden, expert_width, experts */
    T_EXPERTS_UP,
    T_EXPERTS_DOWN, /* expert_width, hidden, experts */

    T_MTP_PROJECTION, /* 2 * hidden, hidden */
    T_MTP_EMBEDDING_NORM,
    T_MTP_HIDDEN_NORM,
    T_MTP_OUTPUT_NORM,

    TENSOR_ROLES,
    FIRST_LAYER_ROLE = T_MIXER_NORM
} tensor_role;

/* The file's tensor for each role; NULL where the config does not call for one, as for the filler
 * indexers of layers that share a selection. Global roles are in `global`, the others in `layer`. */
typedef struct {
    const gguf_tensor *global[FIRST_LAYER_ROLE];
    const gguf_tensor *layer[MAX_LAYERS][TENSOR_ROLES];
} model_catalog;

typedef struct {
    char name[64];
    int dims;
    uint64_t ne[GGUF_MAX_DIMS]; /* 1 beyond `dims` */
} tensor_spec;

/* The name and shape of a role in the config's dialect; false if the config does not call for it.
 * `layer` is ignored for a global role. */
bool catalog_describe(const model_config *config, int layer, tensor_role role, tensor_spec *out);

/* Fails by name on a tensor that is missing or has another shape. */
sluice_status catalog_bind(model_catalog *catalog, const model_config *config, const gguf *file,
                           sluice_error *err);

#endif

/* memory.h - where everything but the weights lies in device memory. Each function cuts its arrays from
 * an arena, so with a counting arena it gives the plan its numbers. */
#ifndef SLUICE_MODEL_MEMORY_H
#define SLUICE_MODEL_MEMORY_H

#include "base/arena.h"
#include "models/plan.h"

/* All that KDA's recurrence takes from the rows of a step. */
typedef struct {
    float *qkv[3], *decay; /* [kda_heads][KDA_DIM] */
    float *beta;           /* [kda_heads] */
} kda_inputs;

/* What one layer remembers. Only the fields of its kind of mixer are set. */
typedef struct {
    latent_cache latents;
    index_cache keys;
    index_ring *ring;    /* of sequence 0 */
    kda_head_state *kda; /* of sequence 0 */
    kda_inputs log;      /* with drafts: of the latest decode step, so that part of it can be run again */
} layer_memory;

/* Pages grow with the tokens; a sequence's state is one block of fixed size. */
typedef struct {
    layer_memory layer[MAX_LAYERS];
    uint8_t *states; /* [sequences][state_bytes] */
    int64_t state_bytes;
    float *draft_x; /* [DECODE_ROWS][hidden]: the draft block's `x`, which spares the trunk's */
    token_adjustment *adjustments; /* [sequences][vocab] */
    int32_t *page_table;           /* [sequences][pages_per_sequence] */
    int pages_per_sequence;
} model_memory;

void memory_lay_out(model_memory *memory, const model_config *config, const model_limits *limits,
                    arena *pages, arena *states);

/* A step's arrays; each has a row for each row of the step. */
typedef struct {
    /* These pass from one sublayer to the next. */
    float *residual; /* [streams][hidden] */
    hc_gates *gates;
    float *x;           /* [hidden]: a sublayer's input; after the last layer, the final hidden state */
    float *branch;      /* [hidden]: a sublayer's result */
    int32_t *selection; /* [most_selected_tokens()] */

    /* These four share memory, as only one sublayer runs at a time. */
    struct {
        kda_inputs in;
        float *gate, *out;           /* [kda_heads][KDA_DIM] */
        float *decay_low, *gate_low; /* [KDA_DIM] */
    } kda;
    struct {
        float *q_low;                 /* [q_rank] */
        float *kv;                    /* [LATENT_DIM + rope_dims] */
        float *index_key, *pool_gate; /* [INDEX_DIM] */
        float *index_q;               /* [index_heads][INDEX_DIM] */
        float *index_weights;         /* [index_heads] */
        float *q;                     /* [heads][QK_DIM]; later the heads' values, [heads][V_DIM] */
        float *latent;                /* [heads][LATENT_DIM] */
    } mla;
    struct {
        float *gate, *up;     /* [dense_width], or [shared_width] */
        float *router_logits; /* [experts] */
        int32_t *picks;       /* [experts_used] */
        float *pick_weights;  /* [experts_used] */
        float *expert_out;    /* [experts_used][hidden] */
    } ffn;
    struct {
        float *embedding, *hidden; /* [hidden]: the draft block's two inputs, normalised */
    } join;

    float *logits; /* [DECODE_ROWS][vocab] in all */
    void *scratch;
    uint64_t scratch_bytes;
} activations;

/* For any step of up to `rows` rows, and any decode step. */
void activations_lay_out(activations *a, const model_config *config, const model_limits *limits, int rows,
                         arena *memory);

/* What the host sends for a step, and what comes back. One block, so that each way takes one copy. */
typedef struct {
    int32_t *faults;          /* [segments] */
    int32_t *drawn;           /* [draws] */
    uint64_t result_bytes;    /* the two above lie first */
    sample_request *requests; /* [draws] */
    step_segment *segment;
    step_row *row;
    step_segment *kept; /* decode's: the parts of segments to run again, after drafts that failed */
    step_row *anchor;   /* decode's: the rows of the first round of drafts */
    rotation *rotations;
    int32_t *forced_picks; /* [layers, and a draft block][rows][experts_used], or NULL */
} step_block;

/* There is room for as many segments and draws as rows. */
void step_block_lay_out(step_block *block, const model_config *config, int rows, bool forced, arena *memory);

/* The size of the largest step block. */
uint64_t step_block_bytes(const model_config *config, const model_limits *limits);

#endif

/* ops.h - the operations that a forward pass is made of. The code in cpu/ is their specification.
 *
 * Every pointer is device memory aligned to 16 bytes.
 * Activations are f32, one row for each row of the step. An operation reads and writes nothing but
 * the arrays it names and the backend's scratch memory. */
#ifndef SLUICE_OPS_OPS_H
#define SLUICE_OPS_OPS_H

#include "formats/quant/quant.h"
#include "ops/activation.h"
#include "ops/compressed.h"
#include "ops/step.h"
#include "ops/vision.h"
#include "sluice.h"

/* `rows` rows of `cols` weights, in the file's block format; `cols` is a multiple of WIDTH_STEP.
 * Float formats are aligned to 16 bytes. No operation but repacking writes a matrix. */
typedef struct {
    const void *data;
    quant_type type;
    int rows, cols;
} matrix;

static inline uint64_t matrix_bytes(const matrix *w) {
    return w->rows * quant_bytes(w->type, w->cols);
}

/* ---- Repacking: a GPU reads a matrix of blocks in a layout of its own, and the CPU in the file's. In both,
 * each band of BAND_ROWS rows has the same bytes to itself. So on a GPU a matrix can be cut only between
 * bands, and its memory holds whole ones. */

enum { BAND_ROWS = 16, MATRIX_ALIGNMENT = 16, MAX_REPACKS = 48 };

static inline uint64_t matrix_room_bytes(const matrix *w) {
    const int rows = quant_has_blocks(w->type) ? (w->rows + BAND_ROWS - 1) / BAND_ROWS * BAND_ROWS : w->rows;
    return rows * quant_bytes(w->type, w->cols);
}

/* Converts in place from the file's layout, or back to it with `undo`. It ignores its step, and plain
 * numbers. The scratch memory must hold a band. */
typedef struct {
    int count;
    matrix w[MAX_REPACKS];
    bool undo;
} repack_op;

/* ---- Embedding: each residual stream of a row starts as its token's row of the table.
 * A GPU rounds it to 11 bits, like any other weights. */

typedef struct {
    matrix table;
    int streams;
    float *residual;    /* out [rows][streams][table.cols] */
    const float *given; /* [rows][table.cols]: taken as it is, for the rows whose token is TOKEN_GIVEN */
} embed_op;

/* ---- Residual: adds one sublayer's result to the streams, then makes the next sublayer's input. */

typedef struct {
    const float *fn;    /* [HC_GATES][HC_STREAMS * hidden] */
    const float *base;  /* [HC_GATES] */
    const float *scale; /* [3]: pre, post, comb */
} hc_weights;

/* What mHC computes before a sublayer and applies after it. */
typedef struct {
    float post[HC_STREAMS];
    float comb[HC_STREAMS][HC_STREAMS]; /* [from][to] */
} hc_gates;

typedef struct {
    int hidden;
    int streams;     /* 1 or HC_STREAMS */
    float *residual; /* in and out [rows][streams][hidden] */
    hc_gates *gates; /* [rows], with mHC: read for the result, then written if `hc.fn` is given */

    /* The result: the weighted experts in the router's order, then `branch`. With neither, nothing is added.
     */
    int experts_used;
    const float *expert_out;     /* [rows][experts_used][hidden] */
    const float *expert_weights; /* [rows][experts_used] */
    const float *branch;         /* [rows][hidden], or NULL */

    /* The input: the streams merged by mHC, or by their mean where `hc.fn` is NULL, then RMSNorm.
     * A row that is not finite raises FAULT_NOT_FINITE. */
    hc_weights hc;
    int sinkhorn_iterations;
    float hc_eps, norm_eps;
    const float *norm; /* [hidden] */
    float *x;          /* out [rows][hidden] */
} residual_op;

/* ---- Sum: out = the terms, in order, and then `branch`. With several ranks it adds up one rank's experts,
 * or the ranks' partial sums. `out` may be `branch`, or a term. */

typedef struct {
    int hidden, terms;
    const float *term[MAX_EXPERTS_USED]; /* each [rows][term_stride], of which `hidden` are read */
    int term_stride;
    /* If given, both [rows][terms]: a term is weighted, and is not read unless its id is in [first, end). */
    const float *expert_weights;
    const int32_t *expert_ids;
    int first_expert, end_expert;
    const float *branch; /* [rows][hidden], or NULL */
    float *out;          /* [rows][hidden] */
} sum_op;

PORTABLE bool sum_takes_term(const sum_op *op, int64_t row, int term) {
    if (!op->expert_ids) return true;
    const int32_t expert = op->expert_ids[row * op->terms + term];
    return expert >= op->first_expert && expert < op->end_expert;
}

/* ---- Projections: y = W x for several matrices at once. No job reads another's output.
 * F32 matrices are multiplied in f32. For others a GPU may round weights to 11 bits, and x, of any
 * range, to 11 bits or to 16 bits of its largest neighbour. Sums are f32 or exact. */

enum { MAX_PROJECTIONS = 7 };

typedef struct {
    matrix w;
    const float *x; /* [rows][x_stride] */
    int x_stride;
    /* With several heads, head h is the h-th equal share of w's rows (a multiple of HEAD_ROWS_STEP), and
     * reads x from column h * head_stride. 0 heads means 1. */
    int heads, head_stride;
    /* If given, the input is SwiGLU: silu(min(x, clamp)) * (up limited to +-clamp). Laid out like x. */
    const float *up;
    float clamp;
    float *y; /* out [rows][w.rows] */
} projection;

typedef struct {
    int count;
    projection job[MAX_PROJECTIONS];
} project_op;

/* ---- KDA: convolution, the gated delta rule and the gated norm, between a layer's projections.
 * `width` below is heads * KDA_DIM. */

typedef struct {
    /* [key channel][value channel]. CUDA's kernels keep it transposed, so that a warp's share is whole lines.
     */
    float memory[KDA_DIM][KDA_DIM];
    float ring[RING_TOKENS][3][KDA_DIM]; /* q, k and v before the convolution, by position */
} kda_head_state;

typedef struct {
    int heads;
    const float *qkv[3];     /* each [rows][width] */
    const float *conv[3];    /* each [width][KDA_TAPS]; the last tap is the current token */
    const float *decay;      /* [rows][width] */
    const float *decay_bias; /* [width] */
    const float *decay_rate; /* [heads]: exp(A_log) */
    float decay_floor;       /* log-decay = decay_floor * sigmoid(rate * (decay + bias)) */
    const float *beta;       /* [rows][heads], before its sigmoid */
    const float *gate;       /* [rows][width], before its sigmoid */
    const float *norm;       /* [KDA_DIM] */
    float norm_eps;
    kda_head_state *state;      /* [heads], for sequence 0 */
    int64_t state_stride_bytes; /* from one sequence to the next */
    float *out;                 /* [rows][width] */
} kda_op;

PORTABLE kda_head_state *kda_state_of(const kda_op *op, int32_t sequence) {
    return (kda_head_state *)((uint8_t *)op->state + sequence * op->state_stride_bytes);
}

/* ---- MLA. Caches are paged (see cache_slot()), and hold F16 or, on the CPU only, F32. */

typedef struct {
    void *data; /* [slots][LATENT_DIM + rope_dims] */
    quant_type type;
    int rope_dims;
} latent_cache;

typedef struct {
    void *data; /* [slots / pool][INDEX_DIM] */
    quant_type type;
    int pool; /* 1 or INDEX_POOL */
} index_cache;

/* The keys and pooling gates of the latest tokens, by position: an open pool waits here. */
typedef struct {
    float key[RING_TOKENS][INDEX_DIM];
    float gate[RING_TOKENS][INDEX_DIM];
} index_ring;

/* Writes each row's latent and index key to the KV cache.
 * A key that is not finite raises FAULT_NOT_FINITE. */
typedef struct {
    const float *kv; /* [rows][LATENT_DIM + rope_dims]; the RoPE part is rotated, not normalised */
    const float *kv_norm;
    float norm_eps;
    latent_cache latents;

    /* [rows][INDEX_DIM], or NULL in a layer with no indexer. LayerNorm, then RoPE on the first channels. */
    const float *key;
    const float *key_norm, *key_norm_bias;
    float key_norm_eps;
    index_cache keys;

    /* With pooling: when a pool's last token arrives, its key is the per-channel softmax of
     * (gate + bias) over its tokens, applied to their keys. */
    const float *pool_gate; /* [rows][INDEX_DIM] */
    const float *pool_bias; /* [INDEX_POOL][INDEX_DIM] */
    index_ring *ring;       /* for sequence 0 */
    int64_t ring_stride_bytes;

    /* Only puts the segments' keys and gates in the rings, as is due after a tentative step. It goes by the
     * step's segments, which need not cover its rows. */
    bool only_ring;
} kv_write_op;

PORTABLE index_ring *index_ring_of(const kv_write_op *op, int32_t sequence) {
    return (index_ring *)((uint8_t *)op->ring + sequence * op->ring_stride_bytes);
}

/* Scores each complete pool as the sum over heads of weight * relu(q . key), and keeps the best,
 * ties going to the earlier pool. A score that is not finite raises FAULT_NOT_FINITE. */
typedef struct {
    int heads;
    const float *q; /* [rows][heads][INDEX_DIM], before RoPE */
    int rope_from;  /* the first of a head's channels that RoPE turns: 0, or INDEX_DIM - ROPE_DIMS */
    const float *head_weights; /* [rows][heads] */
    index_cache keys;
    int top_tokens;
    /* out [rows][most_selected_tokens()]: the cache slots of selected_tokens() tokens, oldest first */
    int32_t *selection;
    /* If set, it is [rows][top_tokens / pool] instead: the kept pools' rows in `keys`, oldest first. A row
     * that keeps all its pools is left alone. */
    bool lists_pools;
} indexer_topk_op;

PORTABLE int32_t *selection_of(const indexer_topk_op *op, int64_t row) {
    const int pool = op->keys.pool;
    return op->selection +
           row * (op->lists_pools ? op->top_tokens / pool : most_selected_tokens(pool, op->top_tokens));
}

/* None while all can be kept. */
PORTABLE int pools_to_score(const indexer_topk_op *op, int32_t position) {
    const int pools = complete_pools(position, op->keys.pool);
    return pools * op->keys.pool > op->top_tokens ? pools : 0;
}

/* Softmax attention over the selected latents, with scale QK_DIM^-0.5. */
typedef struct {
    int heads;
    float *latent_q; /* [rows][heads][LATENT_DIM]: the absorbed query in, the mean latent out */
    const float *q;  /* [rows][heads][QK_DIM]: only the RoPE channels are read, before rotation */
    latent_cache latents;
    int pool, top_tokens;
    const int32_t *selection;
} sparse_attention_op;

/* ---- Experts. */

/* Picks the experts with the highest router_score(logit) + bias, best first, ties going to the lower id.
 * A score that is not finite raises FAULT_NOT_FINITE; the ids are valid and distinct even then. */
typedef struct {
    int experts, used;
    const float *logits; /* [rows][experts] */
    const float *bias;   /* [experts]; NULL with `hashed` */
    route_scoring scoring;
    /* [vocab][used], or NULL. Hash routing: the ids are the token's row, or row 0 for TOKEN_GIVEN. */
    const int32_t *hashed;
    bool normalize;
    float scale;
    const int32_t *forced; /* [rows][used], or NULL: distinct ids that replace the router's choice */
    int32_t *expert_ids;   /* out [rows][used] */
    float *weights;        /* out [rows][used]: their unbiased scores, normalised and scaled */
} route_op;

enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN, EXPERT_PARTS };

/* Where an expert's matrices lie now. All NULL for one that is absent. */
typedef struct {
    const void *part[EXPERT_PARTS];
} expert_address;

typedef struct {
    uint32_t bits[MAX_EXPERTS / 32];
} expert_set;

PORTABLE bool expert_set_has(const expert_set *set, int32_t expert) {
    return (set->bits[expert / 32] >> (expert % 32) & 1u) != 0;
}

PORTABLE void expert_set_add(expert_set *set, int32_t expert) {
    set->bits[expert / 32] |= 1u << (expert % 32);
}

PORTABLE void expert_set_remove(expert_set *set, int32_t expert) {
    set->bits[expert / 32] &= ~(1u << (expert % 32));
}

/* Runs each expert on the rows that were routed to it. Leaving some to a later call changes no bit of
 * any result. An expert that is neither deferred nor present raises FAULT_EXPERT_ABSENT. */
typedef struct {
    int hidden, width, experts, used;
    quant_type type[EXPERT_PARTS];
    float clamp;
    const expert_address *table; /* [experts] */
    expert_set deferred;         /* not run: their rows of `out` are left as they are */
    const int32_t *expert_ids;   /* [rows][used] */
    const float *x;              /* [rows][hidden] */
    float *out;                  /* [rows][used][hidden], not weighted */
} experts_op;

/* ---- Sampling: see sampling.h. It uses only the `rows` of its step, at most DECODE_ROWS. */

/* logit = (logit > 0 ? logit / penalty : logit * penalty) + bias. A bias of -INFINITY marks padding, which is
 * never drawn and has no share in the logprobs. */
typedef struct {
    float bias, penalty;
} token_adjustment;

typedef struct {
    int32_t token;
    token_adjustment adjustment;
} token_override;

typedef struct {
    float temperature; /* 0 is greedy */
    int32_t top_k;     /* 0 is off */
    float top_p;       /* 1 is off */
    float min_p;       /* 0 is off */
    uint64_t seed;     /* of this one draw */

    /* Which row of the op's adjustments applies, and what the drafts before this draw would change in it. */
    int32_t adjustments, override_count;
    token_override overrides[MAX_DRAFTS];

    bool masked; /* only the tokens in its row of the op's masks may be drawn */
    bool logprobs;
    int32_t top_logprobs;
} sample_request;

/* Of the softmax of the raw logits. */
typedef struct {
    float drawn;
    int32_t top_count;
    sluice_logprob top[SLUICE_MAX_TOP_LOGPROBS]; /* likeliest first; of equals, the lowest id */
} draw_logprobs;

enum { SAMPLE_NOT_FINITE = -1, SAMPLE_ALL_BANNED = -2 };

typedef struct {
    int vocab;
    const float *logits;                 /* [rows][vocab] */
    const sample_request *requests;      /* [rows] */
    const token_adjustment *adjustments; /* [any][vocab] */
    int32_t *tokens;                     /* out [rows]: an id, or a SAMPLE_ value */
    const uint32_t *masks;               /* [rows][token_mask_words(vocab)] */
    draw_logprobs *logprobs;             /* out [rows]: of those that ask, and draw an id */
    int32_t *drafts; /* out [rows], or NULL: the same as `tokens`, but with 0 for a SAMPLE_ value */
} sample_op;

/* ---- Any of them, as a value */

#define OPERATIONS(X)                                                                                        \
    X(REPACK, repack)                                                                                        \
    X(EMBED, embed)                                                                                          \
    X(RESIDUAL, residual)                                                                                    \
    X(SUM, sum)                                                                                              \
    X(PROJECT, project)                                                                                      \
    X(KDA, kda)                                                                                              \
    X(KV_WRITE, kv_write)                                                                                    \
    X(INDEXER_TOPK, indexer_topk)                                                                            \
    X(SPARSE_ATTENTION, sparse_attention)                                                                    \
    X(COMPRESS, compress)                                                                                    \
    X(WINDOW_ATTENTION, window_attention)                                                                    \
    X(ROUTE, route)                                                                                          \
    X(EXPERTS, experts)                                                                                      \
    X(SAMPLE, sample)                                                                                        \
    X(PATCHIFY, patchify)                                                                                    \
    X(ADD_NORM, add_norm)                                                                                    \
    X(BIASED_SWIGLU, biased_swiglu)                                                                          \
    X(ROPE_2D, rope_2d)                                                                                      \
    X(FULL_ATTENTION, full_attention)

#define AS_OPERATION_KIND(NAME, name) OP_##NAME,
typedef enum { OPERATIONS(AS_OPERATION_KIND) } operation_kind;

#define AS_OPERATION_MEMBER(NAME, name) name##_op name;
typedef struct {
    operation_kind kind;
    union {
        OPERATIONS(AS_OPERATION_MEMBER)
    };
} operation;

#endif

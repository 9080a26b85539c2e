/* attention_operands.cuh - the instructions of attention, and what the recorder tells them. A layer may have
 * a RoPE of its own, so each names its rotations. */
#ifndef SLUICE_OPS_CUDA_DECODE_ATTENTION_OPERANDS_CUH
#define SLUICE_OPS_CUDA_DECODE_ATTENTION_OPERANDS_CUH

#include "ops/cuda/backend.cuh"

/* clang-format off */
#define ATTENTION_INSTRUCTIONS(X)                                         \
    X(KV_WRITE, kv_write) X(COMPRESS, compress)                           \
    X(SCORE, score) X(SELECT, select)                                     \
    X(SPARSE_ATTEND, sparse_attend) X(SPARSE_COMBINE, sparse_combine)     \
    X(WINDOW_ATTEND, window_attend) X(WINDOW_COMBINE, window_combine)
/* clang-format on */

/* Of an instruction that may have work for few blocks, or none. See append_for_few(). */
template <typename Op>
struct operands_for_few {
    Op op;
    const rotation *rotations;
    int items; /* that are dealt from the last block down; 0 if they are dealt otherwise */
    int after;
};

typedef operands_for_few<kv_write_op> kv_write_operands;
typedef operands_for_few<compress_op> compress_operands;

typedef struct indexer_operands : operands_for_few<indexer_topk_op> {
    int first_row, rows; /* of this round */
    int stripes;         /* that a row's keys are dealt to, each for one block */
    int stride, tiles_at;
    uint32_t *ranks; /* [rows][stride]: the pools', and from `tiles_at` on each tile's highest */
} score_operands, select_operands;

enum { ATTENTION_HEADS = 16, ATTENTION_TILE_KEYS = 32 }; /* that a block takes at a time */

PORTABLE int keys_in_a_part(int keys) {
    return CEIL_DIV(keys, ATTENTION_SPLITS * ATTENTION_TILE_KEYS) * ATTENTION_TILE_KEYS;
}

struct attention_parts {
    uint16_t *means; /* f16 [rows][heads][most][LATENT_DIM]: of the keys, by their weights */
    float2 *scales;  /* [rows][heads][most]: the highest score, and the total weight beside that one's */
    int most;        /* that a row of this step has */
};

template <typename Op>
struct attention_operands {
    Op op;
    const rotation *rotations;
    const step_row *row;
    attention_parts parts;
    int runs;       /* that a row's parts are dealt in. No result depends on it. */
    int keys_after; /* see await_early() */
};

typedef attention_operands<sparse_attention_op> sparse_attend_operands, sparse_combine_operands;
typedef attention_operands<window_attention_op> window_attend_operands, window_combine_operands;

#endif

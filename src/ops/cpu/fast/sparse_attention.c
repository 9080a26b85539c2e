/* Sparse attention. The selected latents are gathered a tile at a time, and each tile is a matrix: once times
 * the heads' queries, and once summed under their weights. */
#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "ops/cpu/cpu.h"

enum { GROUP_HEADS = 4, TILE_TOKENS = 16, MOST_WIDTH = LATENT_DIM + ROPE_DIMS };

/* A softmax-weighted sum that takes one tile at a time. */
typedef struct {
    _Alignas(64) float q[MOST_WIDTH];
    float sum[MOST_WIDTH];
    float weight[TILE_TOKENS];
    float top, total;
} head_sum;

/* Turns the tile's products into weights. */
static void weigh(head_sum *head, int tokens) {
    float top = head->top;
    for (int i = 0; i < tokens; i++) {
        head->weight[i] /= sqrtf(QK_DIM);
        top = MAX_OF(head->weight[i], top);
    }
    if (top > head->top) {
        const float shrink = expf(head->top - top);
        for (int c = 0; c < LATENT_DIM; c++) head->sum[c] *= shrink;
        head->total *= shrink;
        head->top = top;
    }
    for (int i = 0; i < tokens; i++) head->total += head->weight[i] = expf(head->weight[i] - top);
}

typedef struct {
    const dot_kernels *kernels;
    const step *step;
    const sparse_attention_op *op;
} attention_work;

static void attention_group(void *context, int64_t item, int worker) {
    (void)worker;
    const attention_work *work = context;
    const sparse_attention_op *op = work->op;
    const int groups = CEIL_DIV(op->heads, GROUP_HEADS), width = LATENT_DIM + op->latents.rope_dims;
    const int first = (int)(item % groups) * GROUP_HEADS, count = MIN_OF(GROUP_HEADS, op->heads - first);
    const int64_t row = item / groups;

    head_sum heads[GROUP_HEADS];
    dot_vector queries[GROUP_HEADS], weights[GROUP_HEADS];
    for (int h = 0; h < count; h++) {
        heads[h] = (head_sum){.top = -INFINITY};
        cpu_attention_query(work->step, op, row, first + h, heads[h].q);
        queries[h] = (dot_vector){.x = heads[h].q, .y = heads[h].weight};
        weights[h] = (dot_vector){.x = heads[h].weight, .y = heads[h].sum};
    }

    const int32_t *slots = op->selection + row * most_selected_tokens(op->pool, op->top_tokens);
    const int selected = selected_tokens(work->step->row[row].position, op->pool, op->top_tokens);
    const uint64_t latent_bytes = quant_bytes(op->latents.type, width);
    for (int done = 0; done < selected; done += TILE_TOKENS) {
        const int tokens = MIN_OF(TILE_TOKENS, selected - done);
        _Alignas(64) uint8_t tile[sizeof(float[TILE_TOKENS][MOST_WIDTH])];
        for (int i = 0; i < tokens; i++)
            memcpy(tile + i * latent_bytes,
                   (const uint8_t *)op->latents.data + slots[done + i] * latent_bytes, latent_bytes);
        work->kernels->multiply(op->latents.type, tile, tokens, width, queries, count);
        for (int h = 0; h < count; h++) weigh(&heads[h], tokens);
        work->kernels->add_rows(op->latents.type, tile, tokens, width, weights, count);
    }

    for (int h = 0; h < count; h++) {
        float *out = op->latent_q + (row * op->heads + first + h) * LATENT_DIM;
        for (int c = 0; c < LATENT_DIM; c++) out[c] = heads[h].sum[c] / heads[h].total;
    }
}

void fast_sparse_attention(backend *be, const step *s, const sparse_attention_op *op) {
    attention_work work = {((cpu_backend *)be)->kernels, s, op};
    cpu_parallel(be, (int64_t)s->rows * CEIL_DIV(op->heads, GROUP_HEADS), attention_group, &work);
}

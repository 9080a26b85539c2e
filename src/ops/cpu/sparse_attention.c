/* Sparse attention in MLA's latent space: every head reads the same cached rows, as keys and as values. */
#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/vector.h"

enum { GROUP_HEADS = 8 }; /* heads that share one decoding of the cache */

/* A softmax-weighted sum that takes one term at a time. */
typedef struct {
    float q[LATENT_DIM + ROPE_DIMS];
    float top, total;
    float sum[LATENT_DIM];
} head_sum;

static void add_term(head_sum *head, const float *latent, int width) {
    const float score = dot(head->q, latent, width) / sqrtf(QK_DIM);
    if (score > head->top) {
        const float shrink = expf(head->top - score);
        for (int c = 0; c < LATENT_DIM; c++) head->sum[c] *= shrink;
        head->total *= shrink;
        head->top = score;
    }
    const float weight = expf(score - head->top);
    for (int c = 0; c < LATENT_DIM; c++) head->sum[c] += weight * latent[c];
    head->total += weight;
}

void cpu_attention_query(const step *s, const sparse_attention_op *op, int64_t row, int head,
                         float q[LATENT_DIM + ROPE_DIMS]) {
    const int64_t query = row * op->heads + head;
    memcpy(q, op->latent_q + query * LATENT_DIM, LATENT_DIM * sizeof *q);
    if (op->latents.rope_dims == 0) return;
    memcpy(q + LATENT_DIM, op->q + (query + 1) * QK_DIM - ROPE_DIMS, ROPE_DIMS * sizeof *q);
    rotate(q + LATENT_DIM, s, row);
}

static void attention_group(void *context, int64_t item, int worker) {
    (void)worker;
    const cpu_call *call = context;
    const sparse_attention_op *op = call->op;
    const int groups = CEIL_DIV(op->heads, GROUP_HEADS), width = LATENT_DIM + op->latents.rope_dims;
    const int first = (int)(item % groups) * GROUP_HEADS, count = MIN_OF(GROUP_HEADS, op->heads - first);
    const int64_t row = item / groups, first_query = row * op->heads + first;

    head_sum heads[GROUP_HEADS];
    for (int h = 0; h < count; h++) {
        heads[h] = (head_sum){.top = -INFINITY};
        cpu_attention_query(call->step, op, row, first + h, heads[h].q);
    }

    const int32_t *slots = op->selection + row * most_selected_tokens(op->pool, op->top_tokens);
    const int selected = selected_tokens(call->step->row[row].position, op->pool, op->top_tokens);
    for (int i = 0; i < selected; i++) {
        float latent[LATENT_DIM + ROPE_DIMS];
        cache_load(op->latents.data, op->latents.type, slots[i], latent, width);
        for (int h = 0; h < count; h++) add_term(&heads[h], latent, width);
    }

    for (int h = 0; h < count; h++)
        for (int c = 0; c < LATENT_DIM; c++)
            op->latent_q[(first_query + h) * LATENT_DIM + c] = heads[h].sum[c] / heads[h].total;
}

void cpu_sparse_attention(backend *be, const step *s, const sparse_attention_op *op) {
    cpu_for_each(be, s, op, (int64_t)s->rows * CEIL_DIV(op->heads, GROUP_HEADS), attention_group);
}

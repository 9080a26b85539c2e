/* The operations of a vision tower. */
#include "base/arith.h"
#include "ops/activation.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/vector.h"

static void patchify_row(void *context, int64_t row, int worker) {
    (void)worker;
    const patchify_op *op = ((const cpu_call *)context)->op;
    for (int col = 0; col < op->cols; col++) op->out[row * op->cols + col] = patch_value(op, (int)row, col);
}

void cpu_patchify(backend *be, const step *s, const patchify_op *op) {
    cpu_for_each(be, s, op, s->rows, patchify_row);
}

static void add_norm_row(void *context, int64_t row, int worker) {
    (void)worker;
    const add_norm_op *op = ((const cpu_call *)context)->op;
    const int width = op->width;
    float *residual = op->residual + row * width;
    for (int i = 0; op->branch && i < width; i++) residual[i] += op->branch[row * width + i];
    for (int i = 0; op->bias && i < width; i++) residual[i] += op->bias[i];
    if (!op->norm) return;

    float *x = op->x + row * width, sum = 0;
    for (int i = 0; op->norm_bias && i < width; i++) sum += residual[i];
    for (int i = 0; i < width; i++) x[i] = residual[i] - sum / (float)width;
    rms_norm(x, x, op->norm, width, op->eps);
    for (int i = 0; op->norm_bias && i < width; i++) x[i] += op->norm_bias[i];
    for (int i = 0; op->gelu && i < width; i++) x[i] = gelu(x[i]);
}

void cpu_add_norm(backend *be, const step *s, const add_norm_op *op) {
    cpu_for_each(be, s, op, s->rows, add_norm_row);
}

static void biased_swiglu_row(void *context, int64_t row, int worker) {
    (void)worker;
    const biased_swiglu_op *op = ((const cpu_call *)context)->op;
    float *gate = op->gate + row * op->width;
    const float *up = op->up + row * op->width;
    for (int i = 0; i < op->width; i++)
        gate[i] = swiglu(gate[i] + op->gate_bias[i], up[i] + op->up_bias[i], op->clamp);
}

void cpu_biased_swiglu(backend *be, const step *s, const biased_swiglu_op *op) {
    cpu_for_each(be, s, op, s->rows, biased_swiglu_row);
}

enum { PAIRS = VISION_HEAD_DIM / 2 };

static void rope_2d_row(void *context, int64_t row, int worker) {
    (void)worker;
    const rope_2d_op *op = ((const cpu_call *)context)->op;
    rotation by[PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        const float angle = rope_2d_angle(op, (int)row, i);
        by[i] = (rotation){cosf(angle), sinf(angle)};
    }
    for (int64_t vector = 0, vectors = (int64_t)QKV_PARTS * op->heads; vector < vectors; vector++) {
        const int64_t part = vector / op->heads, at = row * vectors + vector;
        float x[VISION_HEAD_DIM];
        for (int i = 0; i < VISION_HEAD_DIM; i++)
            x[i] = op->qkv[at * VISION_HEAD_DIM + i] + op->bias[vector * VISION_HEAD_DIM + i];
        if (part != QKV_VALUE) rms_norm(x, x, op->norm[part], VISION_HEAD_DIM, op->eps);
        for (int i = 0; part != QKV_VALUE && i < PAIRS; i++) {
            const float first = x[i], second = x[i + PAIRS];
            x[i] = first * by[i].cos - second * by[i].sin;
            x[i + PAIRS] = second * by[i].cos + first * by[i].sin;
        }
        cache_store(op->out, op->type, at, x, VISION_HEAD_DIM);
    }
}

void cpu_rope_2d(backend *be, const step *s, const rope_2d_op *op) {
    cpu_for_each(be, s, op, s->rows, rope_2d_row);
}

/* ---- Attention, by the online softmax: a task's queries meet the keys a tile at a time. */

enum { TASK_QUERIES = 32, TILE_KEYS = 64 };

typedef struct {
    int count;
    float key[TILE_KEYS][VISION_HEAD_DIM], value[TILE_KEYS][VISION_HEAD_DIM];
} key_tile;

/* `total` and `sum` are of weights relative to the `largest` score so far. */
typedef struct {
    float query[VISION_HEAD_DIM], sum[VISION_HEAD_DIM];
    float largest, total;
} running_softmax;

static void meet_tile(running_softmax *r, const key_tile *tile) {
    float score[TILE_KEYS], largest = r->largest;
    for (int k = 0; k < tile->count; k++) {
        score[k] = dot(r->query, tile->key[k], VISION_HEAD_DIM) * FULL_ATTENTION_SCALE;
        if (score[k] > largest) largest = score[k];
    }
    float sum[VISION_HEAD_DIM] = {0}, total = 0;
    for (int k = 0; k < tile->count; k++) {
        const float weight = expf(score[k] - largest);
        total += weight;
        for (int i = 0; i < VISION_HEAD_DIM; i++) sum[i] += weight * tile->value[k][i];
    }
    const float rescale = expf(r->largest - largest);
    for (int i = 0; i < VISION_HEAD_DIM; i++) r->sum[i] = r->sum[i] * rescale + sum[i];
    r->total = r->total * rescale + total;
    r->largest = largest;
}

static void load_head(const full_attention_op *op, const void *rows, int64_t row, int part, int head,
                      float *out) {
    cache_load(rows, op->type, (row * QKV_PARTS + part) * op->heads + head, out, VISION_HEAD_DIM);
}

static void attend(void *context, int64_t task, int worker) {
    (void)worker;
    const cpu_call *call = context;
    const full_attention_op *op = call->op;
    const int head = (int)(task % op->heads), first_row = (int)(task / op->heads) * TASK_QUERIES;
    const int rows = MIN_OF(TASK_QUERIES, call->step->rows - first_row);
    running_softmax running[TASK_QUERIES];
    for (int q = 0; q < rows; q++) {
        running[q] = (running_softmax){.largest = -INFINITY};
        load_head(op, op->queries, first_row + q, QKV_QUERY, head, running[q].query);
    }
    key_tile tile;
    for (int first = 0; first < op->patches; first += TILE_KEYS) {
        tile.count = MIN_OF(TILE_KEYS, op->patches - first);
        for (int k = 0; k < tile.count; k++) {
            load_head(op, op->all, first + k, QKV_KEY, head, tile.key[k]);
            load_head(op, op->all, first + k, QKV_VALUE, head, tile.value[k]);
        }
        for (int q = 0; q < rows; q++) meet_tile(&running[q], &tile);
    }
    for (int q = 0; q < rows; q++) {
        float *out = op->out + ((int64_t)(first_row + q) * op->heads + head) * VISION_HEAD_DIM;
        for (int i = 0; i < VISION_HEAD_DIM; i++) out[i] = running[q].sum[i] / running[q].total;
    }
}

void cpu_full_attention(backend *be, const step *s, const full_attention_op *op) {
    cpu_for_each(be, s, op, (int64_t)CEIL_DIV(s->rows, TASK_QUERIES) * op->heads, attend);
}

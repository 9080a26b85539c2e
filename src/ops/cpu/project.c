/* The embedding and the dense projections. */
#include <string.h>

#include "base/arith.h"
#include "ops/activation.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/vector.h"

void cpu_embed(backend *be, const step *s, const embed_op *op) {
    (void)be;
    const int64_t hidden = op->table.cols;
    const uint64_t row_bytes = quant_bytes(op->table.type, hidden);
    for (int row = 0; row < s->rows; row++) {
        float *streams = op->residual + hidden * op->streams * row;
        const int32_t token = s->row[row].token;
        if (token == TOKEN_GIVEN)
            memcpy(streams, op->given + row * hidden, hidden * sizeof(float));
        else
            quant_decode(op->table.type, (const uint8_t *)op->table.data + token * row_bytes, streams,
                         hidden);
        for (int i = 1; i < op->streams; i++) memcpy(streams + i * hidden, streams, hidden * sizeof(float));
    }
}

static const float *input_of(const projection *job, const float *x, int64_t row, int64_t head) {
    return x + row * job->x_stride + head * job->head_stride;
}

static void swiglu_row(void *context, int64_t row, int worker) {
    (void)worker;
    const cpu_call *call = context;
    const projection *job = call->op;
    for (int head = 0; head < job->heads; head++) {
        const float *gate = input_of(job, job->x, row, head), *up = input_of(job, job->up, row, head);
        float *out = (float *)call->scratch + (row * job->heads + head) * job->w.cols;
        for (int i = 0; i < job->w.cols; i++) out[i] = swiglu(gate[i], up[i], job->clamp);
    }
}

static void project_rows(void *context, int64_t task, int worker) {
    (void)worker;
    const cpu_call *call = context;
    const projection *job = call->op;
    const int first_row = (int)task * TASK_ROWS, head = first_row / (job->w.rows / job->heads);
    for (int64_t first = 0; first < call->step->rows; first += BATCH_VECTORS) {
        vector_batch batch = {.count = (int)MIN_OF(BATCH_VECTORS, call->step->rows - first)};
        for (int v = 0; v < batch.count; v++) {
            batch.x[v] = input_of(job, job->x, first + v, head);
            batch.y[v] = job->y + (first + v) * job->w.rows;
        }
        multiply_rows(&job->w, first_row, &batch);
    }
}

void cpu_project(backend *be, const step *s, const project_op *op) {
    for (int i = 0; i < op->count; i++) {
        projection job = op->job[i];
        job.heads = MAX_OF(job.heads, 1);
        if (job.up) {
            cpu_for_each(be, s, &job, s->rows, swiglu_row);
            job.x = be->scratch;
            job.head_stride = job.w.cols;
            job.x_stride = job.heads * job.w.cols;
        }
        cpu_for_each(be, s, &job, CEIL_DIV(job.w.rows, TASK_ROWS), project_rows);
    }
}

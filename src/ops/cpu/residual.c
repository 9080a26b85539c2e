/* The residual streams: a plain sum, or four streams joined by manifold-constrained hyper-connections. */
#include <string.h>

#include "ops/activation.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/vector.h"

static float result_at(const residual_op *op, int64_t row, int channel) {
    float sum = 0;
    for (int64_t i = row * op->experts_used; i < (row + 1) * op->experts_used; i++)
        sum += op->expert_weights[i] * op->expert_out[i * op->hidden + channel];
    return op->branch ? sum + op->branch[row * op->hidden + channel] : sum;
}

static void add_result(const residual_op *op, int64_t row, float *streams) {
    for (int channel = 0; channel < op->hidden; channel++) {
        const float result = result_at(op, row, channel);
        if (op->streams == 1) {
            streams[channel] += result;
            continue;
        }
        const hc_gates *gates = &op->gates[row];
        float old[HC_STREAMS];
        for (int from = 0; from < HC_STREAMS; from++) old[from] = streams[from * op->hidden + channel];
        for (int to = 0; to < HC_STREAMS; to++) {
            float sum = gates->post[to] * result;
            for (int from = 0; from < HC_STREAMS; from++) sum += gates->comb[from][to] * old[from];
            streams[to * op->hidden + channel] = sum;
        }
    }
}

/* Divides each row, or each column, by its sum. */
static void normalize(float m[HC_STREAMS][HC_STREAMS], bool columns, float eps) {
    for (int i = 0; i < HC_STREAMS; i++) {
        float sum = 0;
        for (int j = 0; j < HC_STREAMS; j++) sum += columns ? m[j][i] : m[i][j];
        for (int j = 0; j < HC_STREAMS; j++) *(columns ? &m[j][i] : &m[i][j]) /= sum + eps;
    }
}

/* Turns logits into a nearly doubly stochastic matrix. */
static void sinkhorn(float m[HC_STREAMS][HC_STREAMS], int iterations, float eps) {
    for (int i = 0; i < HC_STREAMS; i++) {
        float top = m[i][0], sum = 0;
        for (int j = 1; j < HC_STREAMS; j++) top = fmaxf(top, m[i][j]);
        for (int j = 0; j < HC_STREAMS; j++) sum += m[i][j] = expf(m[i][j] - top);
        for (int j = 0; j < HC_STREAMS; j++) m[i][j] = m[i][j] / sum + eps;
    }
    normalize(m, true, eps);
    for (int round = 1; round < iterations; round++) {
        normalize(m, false, eps);
        normalize(m, true, eps);
    }
}

/* From the streams: how much of each goes into the sublayer, and the gates for its result. */
static void compute_gates(const residual_op *op, const float *streams, float pre[HC_STREAMS],
                          hc_gates *gates) {
    const int width = HC_STREAMS * op->hidden;
    const float inverse_rms = 1.0f / sqrtf(dot(streams, streams, width) / (float)width + op->norm_eps);
    float logit[HC_GATES];
    for (int i = 0; i < HC_GATES; i++) {
        const float scale = op->hc.scale[i < HC_STREAMS ? 0 : i < 2 * HC_STREAMS ? 1 : 2];
        logit[i] = dot(op->hc.fn + (int64_t)i * width, streams, width) * inverse_rms * scale + op->hc.base[i];
    }
    for (int i = 0; i < HC_STREAMS; i++) {
        pre[i] = sigmoid(logit[i]) + op->hc_eps;
        gates->post[i] = 2 * sigmoid(logit[HC_STREAMS + i]);
    }
    memcpy(gates->comb, &logit[HC_GATES - HC_STREAMS * HC_STREAMS], sizeof gates->comb);
    sinkhorn(gates->comb, op->sinkhorn_iterations, op->hc_eps);
}

static void residual_row(void *context, int64_t row, int worker) {
    (void)worker;
    const cpu_call *call = context;
    const residual_op *op = call->op;
    float *streams = op->residual + row * op->streams * op->hidden, *x = op->x + row * op->hidden;
    if (op->experts_used > 0 || op->branch) add_result(op, row, streams);

    float pre[HC_STREAMS];
    for (int i = 0; i < HC_STREAMS; i++) pre[i] = 1.0f / (float)op->streams;
    if (op->hc.fn) compute_gates(op, streams, pre, &op->gates[row]);
    for (int channel = 0; channel < op->hidden; channel++) {
        x[channel] = pre[0] * streams[channel];
        for (int i = 1; i < op->streams && i < HC_STREAMS; i++)
            x[channel] += pre[i] * streams[i * op->hidden + channel];
    }
    if (!isfinite(rms_norm(x, x, op->norm, op->hidden, op->norm_eps)))
        cpu_fault(call->step, row, FAULT_NOT_FINITE);
}

void cpu_residual(backend *be, const step *s, const residual_op *op) {
    cpu_for_each(be, s, op, s->rows, residual_row);
}

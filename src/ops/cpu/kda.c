/* Kimi Delta Attention, one token after another. Each head keeps a key-to-value memory that decays
 * per key channel, and is corrected towards each new (key, value) pair. */
#include <string.h>

#include "ops/activation.h"
#include "ops/cpu/cpu.h"
#include "ops/cpu/vector.h"

enum { Q, K, V, PARTS };

/* The short causal convolution and its SiLU. `at` is where this head's channels begin in the row. */
static void convolve(const kda_op *op, kda_head_state *state, int64_t head, int64_t at, int position,
                     float out[PARTS][KDA_DIM]) {
    for (int part = 0; part < PARTS; part++) {
        memcpy(state->ring[position % RING_TOKENS][part], op->qkv[part] + at, sizeof out[part]);
        for (int c = 0; c < KDA_DIM; c++) {
            const float *taps = op->conv[part] + (head * KDA_DIM + c) * KDA_TAPS;
            float sum = 0;
            for (int tap = 0; tap < KDA_TAPS; tap++) {
                const int source = position - (KDA_TAPS - 1) + tap;
                if (source >= 0) sum += taps[tap] * state->ring[source % RING_TOKENS][part][c];
            }
            out[part][c] = silu(sum);
        }
    }
}

static void scale_to_length(float x[KDA_DIM], float length) {
    const float scale = length / sqrtf(dot(x, x, KDA_DIM) + L2_NORM_EPS);
    for (int c = 0; c < KDA_DIM; c++) x[c] *= scale;
}

static void advance(const kda_op *op, kda_head_state *state, int64_t head, int64_t row, int position) {
    const int64_t at = (row * op->heads + head) * KDA_DIM;
    float x[PARTS][KDA_DIM];
    convolve(op, state, head, at, position, x);
    scale_to_length(x[Q], 1.0f / sqrtf(KDA_DIM));
    scale_to_length(x[K], 1.0f);

    float recalled[KDA_DIM] = {0};
    for (int i = 0; i < KDA_DIM; i++) {
        const float forget = op->decay_rate[head] * (op->decay[at + i] + op->decay_bias[head * KDA_DIM + i]);
        const float decay = expf(op->decay_floor * sigmoid(forget));
        for (int j = 0; j < KDA_DIM; j++) {
            state->memory[i][j] *= decay;
            recalled[j] += x[K][i] * state->memory[i][j];
        }
    }

    const float beta = sigmoid(op->beta[row * op->heads + head]);
    float correction[KDA_DIM], out[KDA_DIM] = {0};
    for (int j = 0; j < KDA_DIM; j++) correction[j] = beta * (x[V][j] - recalled[j]);
    for (int i = 0; i < KDA_DIM; i++)
        for (int j = 0; j < KDA_DIM; j++) {
            state->memory[i][j] += x[K][i] * correction[j];
            out[j] += x[Q][i] * state->memory[i][j];
        }

    rms_norm(out, out, op->norm, KDA_DIM, op->norm_eps);
    for (int j = 0; j < KDA_DIM; j++) op->out[at + j] = out[j] * sigmoid(op->gate[at + j]);
}

static void run_head(void *context, int64_t item, int worker) {
    (void)worker;
    const cpu_call *call = context;
    const kda_op *op = call->op;
    const step_segment *segment = &call->step->segment[item / op->heads];
    if (segment->count == 0) return;
    const int64_t head = item % op->heads;
    kda_head_state *state = kda_state_of(op, segment->sequence) + head, copy;
    if (segment->tentative) state = memcpy(&copy, state, sizeof copy);
    if (segment->start == 0) memset(state->memory, 0, sizeof state->memory);
    for (int i = 0; i < segment->count; i++)
        advance(op, state, head, segment->first_row + i, segment->start + i);
}

void cpu_kda(backend *be, const step *s, const kda_op *op) {
    cpu_for_each(be, s, op, (int64_t)s->segments * op->heads, run_head);
}

/* Kimi Delta Attention. Cases are also run in chunks, which holds chunks against the whole. */
#include <math.h>

#include "base/arith.h"
#include "ops/models.h"
#include "ops/trial.h"

static void transpose(kda_head_state *state) {
    for (int i = 0; i < KDA_DIM; i++)
        for (int j = 0; j < i; j++) {
            const float below = state->memory[i][j];
            state->memory[i][j] = state->memory[j][i];
            state->memory[j][i] = below;
        }
}

/* A continuing sequence has a memory and the last three inputs. A new one has NaN. The memory is symmetric,
 * and so serves a GPU too. A step that is cut up shows that it is read as it is written. */
static void fill_history(trial *t, const kda_op *op, const step_segment *segment) {
    for (int head = 0; head < op->heads && segment->count > 0 && segment->start > 0; head++) {
        kda_head_state *state = kda_state_of(op, segment->sequence) + head;
        fill_floats(t, (float *)state->memory, sizeof state->memory / sizeof(float), 0, 0.1f);
        for (int i = 0; i < KDA_DIM; i++)
            for (int j = 0; j < i; j++) state->memory[i][j] = state->memory[j][i];
        for (int position = MAX_OF(segment->start - (KDA_TAPS - 1), 0); position < segment->start; position++)
            fill_floats(t, (float *)state->ring[position % RING_TOKENS],
                        sizeof state->ring[0] / sizeof(float), 0, 1);
    }
}

static void kda_case(trial_suite *suite, trial_size size, layout rows, int heads, bool outliers) {
    trial t;
    const char *kind = rows.tentative ? "tentative" : outliers ? "outliers" : "plain";
    if (!trial_begin(&t, suite, size, &rows, "kda/%s/%dheads", kind, heads)) return;
    const int width = heads * KDA_DIM;
    const int64_t states = (int64_t)t.sequences * (heads + 1); /* with a gap between sequences */
    operation call = {OP_KDA, .kda = {.heads = heads, .decay_floor = -5, .norm_eps = 1e-5f}};
    kda_op *op = &call.kda;
    for (int part = 0; part < 3; part++) {
        float *values = random_rows(&t, "qkv", INPUT, width, 1);
        if (outliers && part == 2) add_outliers(&t, values, t.step.rows, width);
        op->qkv[part] = values;
        op->conv[part] = random_floats(&t, "conv", (int64_t)width * KDA_TAPS, 0, 0.5f);
    }
    float *decay = random_rows(&t, "decay", INPUT, width, 1),
          *gate = random_rows(&t, "gate", INPUT, width, 1);
    if (outliers) add_outliers(&t, decay, t.step.rows, width);
    if (outliers) add_outliers(&t, gate, t.step.rows, width);
    op->decay = decay;
    op->gate = gate;
    op->decay_bias =
        random_floats(&t, "decay_bias", width, -3, 2); /* some channels forget at once, some never */
    op->decay_rate = random_floats(&t, "decay_rate", heads, 1.5f, 0.3f);
    op->beta = random_rows(&t, "beta", INPUT, heads, 1);
    op->norm = random_floats(&t, "norm", KDA_DIM, 1, 0.2f);
    op->out = new_rows(&t, "out", OUTPUT, width * sizeof(float));
    op->state = new_array(&t, "state", OUTPUT, states * sizeof(kda_head_state));
    op->state_stride_bytes = (heads + 1) * (int64_t)sizeof(kda_head_state);
    for (int i = 0; i < t.step.segments; i++) fill_history(&t, op, &t.step.segment[i]);
    t.bytes_moved = 4.0 * width * (6 * t.step.rows + 2 * KDA_DIM * (t.sequences - 1));
    t.flops = 7.0 * t.step.rows * width * KDA_DIM;

    if (trial_run(&t, &call, 0)) {
        expect_rows(&t, op->out, t.step.rows, width, F32_BOUND);
        for (kda_head_state *state = op->state; state < op->state + states; state++) {
            if (suite->tested->device->is_gpu) transpose(state);
            expect_rows(&t, (const float *)state->memory, 1, sizeof state->memory / sizeof(float), F32_BOUND);
            expect_rows(&t, (const float *)state->ring, RING_TOKENS, sizeof state->ring[0] / sizeof(float),
                        0);
        }
    }
    trial_end(&t);
}

static layout tentative(layout rows) {
    rows.tentative = true;
    return rows;
}

void kda_cases(trial_suite *suite) {
    for (int i = 0; i < USUAL_LAYOUTS; i++)
        kda_case(suite, SMALL, usual_layout(i, 13), i < 7 ? 2 + i % 2 : 1, false);
    for (int start = 0; start < KDA_TAPS; start++) {
        kda_case(suite, SMALL, decode_rows(2, start), 1, false);
        kda_case(suite, SMALL, prefill_rows(2, start), 1, false);
    }
    kda_case(suite, SMALL, (layout){.decode = true, .run = {{7, SEGMENT_ROWS}}}, 1, true);
    /* Segments that begin and end anywhere in a batch of tokens, and more heads than a small GPU has blocks.
     */
    for (int heads = 1; heads <= 7; heads += 3)
        kda_case(
            suite, SMALL,
            (layout){.decode = true, .run = {{5, 7}, {2, 3}, {0, 5}, {9, SEGMENT_ROWS}, {1, 1}, {30, 9}}},
            heads, false);
    kda_case(suite, REAL, decode_rows(DECODE_ROWS, 1000), MODEL_HEADS, false);
    for (int rows = 1; rows <= DECODE_ROWS; rows *= 2)
        kda_case(suite, SMALL, tentative(decode_rows(rows, 13)), 2, false);
    kda_case(suite, SMALL, prefill_rows(40, MODEL_CONTEXT - 200), 1, true);
    kda_case(suite, REAL, decode_rows(1, 1000), MODEL_HEADS, false);
    kda_case(suite, REAL, decode_rows(8, 1000), MODEL_HEADS, false);
    kda_case(suite, REAL, decode_rows(16, MODEL_CONTEXT - 200), MODEL_HEADS, true);
    kda_case(suite, REAL, prefill_rows(300, 1000), MODEL_HEADS, true);
    kda_case(suite, REAL, prefill_rows(300, 1000), MODEL_HEADS / 2, true);
    kda_case(suite, TIMED, (layout){.run = {{0, 2048}}}, MODEL_HEADS, false);
    kda_case(suite, TIMED, (layout){.run = {{0, 2048}}}, MODEL_HEADS / 2, false);
}

/* Sampling: the device draws the very token that the reference draws. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "ops/models.h"
#include "ops/scratch.h"
#include "ops/trial.h"

typedef enum { PLAIN, TIED, ADJUSTED, FAULTY } sample_twist;

/* The rows of a step's adjustments. */
enum { UNCHANGED, PENALIZED, FEW_ALLOWED, ALL_BANNED, ADJUSTMENT_ROWS };

typedef struct {
    const char *name;
    sample_request request;
} sampler;

static const sampler samplers[] = {
    {"greedy", {.top_p = 1}},
    {"temperature", {.temperature = 1.3f, .top_p = 1}},
    {"top-k", {.temperature = 5, .top_k = 3, .top_p = 1}},
    {"top-p", {.temperature = 1, .top_p = 0.6f}},
    {"min-p", {.temperature = 2, .top_p = 1, .min_p = 0.3f}},
    {"all-filters", {.temperature = 3, .top_k = 40, .top_p = 0.7f, .min_p = 0.2f}},
    {"narrowest", {.temperature = 0.01f, .top_k = MAX_VOCAB, .top_p = 1e-9f, .min_p = 1}},
};

static token_adjustment *random_adjustments(trial *t, int64_t vocab) {
    token_adjustment *rows = new_array(t, "adjustments", INPUT, ADJUSTMENT_ROWS * vocab * sizeof *rows);
    for (int64_t i = 0; i < vocab; i++) {
        const float bias = i % 5 == 0 ? -INFINITY : 2 * random_signed(&t->random);
        rows[UNCHANGED * vocab + i] = (token_adjustment){0, 1};
        rows[PENALIZED * vocab + i] = (token_adjustment){bias, i % 2 ? 1.5f : 1};
        rows[FEW_ALLOWED * vocab + i] = (token_adjustment){i == 1 || i == vocab - 1 ? 0 : -INFINITY, 1};
        rows[ALL_BANNED * vocab + i] = (token_adjustment){-INFINITY, 1};
    }
    return rows;
}

/* With no `how`, each row has another sampler. */
static void sample_case(trial_suite *suite, trial_size size, int rows, int vocab, const sampler *how,
                        sample_twist twist) {
    static const char *const twists[] = {"plain", "ties", "adjusted", "faults"};
    const layout shape = decode_rows(rows, 0);
    trial t;
    if (!trial_begin(&t, suite, size, &shape, "sample/%s/%s/%d", how ? how->name : "mixed", twists[twist],
                     vocab))
        return;
    float *logits = random_rows(&t, "logits", INPUT, vocab, 2.5f);
    for (int64_t i = 0; twist == TIED && i < (int64_t)rows * vocab; i++)
        logits[i] = fminf(roundf(logits[i]), 4);
    sample_request *requests = new_rows(&t, "requests", INPUT, sizeof *requests);
    for (int row = 0; row < rows; row++) {
        requests[row] = (how ? how : &samplers[row % COUNT_OF(samplers)])->request;
        requests[row].seed = random_next(&t.random);
        if (twist == ADJUSTED) requests[row].adjustments = row % 4 == 3 ? FEW_ALLOWED : PENALIZED;
        if (twist == FAULTY && row % 4 == 0) requests[row].adjustments = ALL_BANNED;
        if (twist == FAULTY && row % 4 == 1) logits[(int64_t)(row + 1) * vocab - 1] = NAN;
        if (twist == FAULTY && row % 4 == 2)
            logits[(int64_t)row * vocab] = row % 8 == 2 ? INFINITY : -INFINITY;
    }
    const operation op = {OP_SAMPLE, .sample = {vocab, logits, requests, random_adjustments(&t, vocab),
                                                new_rows(&t, "tokens", OUTPUT, sizeof(int32_t))}};
    if (rows == 1) t.bytes_moved = (double)vocab * (sizeof(float) + sizeof(token_adjustment));
    if (trial_run(&t, &op, sample_scratch_bytes(rows, vocab))) {
        expect_equal(&t, op.sample.tokens, rows);
        const int32_t faults[] = {SAMPLE_ALL_BANNED, SAMPLE_NOT_FINITE, SAMPLE_NOT_FINITE, 0};
        for (int row = 0; row < rows; row++)
            if (MIN_OF(op.sample.tokens[row], 0) != (twist == FAULTY ? faults[row % 4] : 0))
                trial_fail(&t, "row %d drew %d", row, op.sample.tokens[row]);
    }
    trial_end(&t);
}

void sample_cases(trial_suite *suite) {
    for (const sampler *how = samplers; how < samplers + COUNT_OF(samplers); how++) {
        sample_case(suite, SMALL, 8, 387, how, PLAIN);
        sample_case(suite, REAL, 1, MODEL_VOCAB, how, PLAIN);
    }
    for (sample_twist twist = PLAIN; twist <= FAULTY; twist++) {
        sample_case(suite, SMALL, DECODE_ROWS, twist == PLAIN ? 3 : 1001, NULL, twist);
        sample_case(suite, REAL, twist == FAULTY ? 4 : 7, MODEL_VOCAB, NULL, twist);
    }
    sample_case(suite, SMALL, 1, 20011, &samplers[5], ADJUSTED);
}

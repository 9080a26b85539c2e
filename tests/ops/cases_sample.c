/* Sampling: the device draws the very token that the reference draws. */
#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "base/random.h"
#include "base/token_mask.h"
#include "ops/models.h"
#include "ops/scratch.h"
#include "ops/trial.h"

typedef enum { PLAIN, TIED, ADJUSTED, MASKED, SCORED, FAULTY } sample_twist;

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

/* Every other row allows a sixteenth of the tokens, and its first. Rows that are not masked get no token. */
static uint32_t *random_masks(trial *t, sample_request *requests, int vocab, bool wanted) {
    const size_t words = token_mask_words(vocab);
    uint32_t *masks = new_rows(t, "masks", INPUT, words * sizeof *masks);
    memset(masks, 0, t->step.rows * words * sizeof *masks);
    for (int row = 0; wanted && row < t->step.rows; row += 2) {
        requests[row].masked = true;
        for (int32_t id = 1; id < vocab; id++)
            if (id == 1 || random_below(&t->random, 16) == 0) mask_allow(masks + row * words, id);
    }
    return masks;
}

/* A draft's override turns the token that the table would give into one that cannot be drawn, or the reverse.
 */
static void override_few_allowed(sample_request *request, int vocab) {
    request->override_count = 3;
    request->overrides[0] = (token_override){1, {-INFINITY, 1}};
    request->overrides[1] = (token_override){vocab - 1, {-INFINITY, 1}};
    request->overrides[2] = (token_override){2, {0, 1.5f}};
}

static void expect_logprobs(trial *t, const sample_op *op) {
    const draw_logprobs *results = result_of(t, op->logprobs);
    for (int row = 0; row < t->step.rows; row++) {
        const draw_logprobs *want = &op->logprobs[row], *got = &results[row];
        if (got->top_count != want->top_count) trial_fail(t, "row %d has %d logprobs", row, got->top_count);
        if (!op->requests[row].logprobs || op->tokens[row] < 0) continue;
        expect_error_within(t, fabsf(got->drawn - want->drawn), F32_BOUND, op->logprobs, row);
        for (int i = 0; i < want->top_count; i++) {
            if (got->top[i].token != want->top[i].token)
                trial_fail(t, "row %d has token %d in place %d", row, got->top[i].token, i);
            expect_error_within(t, fabsf(got->top[i].logprob - want->top[i].logprob), F32_BOUND, op->logprobs,
                                row);
        }
    }
}

/* With no `how`, each row has another sampler. */
static void sample_case(trial_suite *suite, trial_size size, int rows, int vocab, const sampler *how,
                        sample_twist twist) {
    static const char *const twists[] = {"plain", "ties", "adjusted", "masked", "logprobs", "faults"};
    const layout shape = decode_rows(rows, 0);
    trial t;
    if (!trial_begin(&t, suite, size, &shape, "sample/%s/%s/%d", how ? how->name : "mixed", twists[twist],
                     vocab))
        return;
    float *logits = random_rows(&t, "logits", INPUT, vocab, 2.5f);
    for (int64_t i = 0; (twist == TIED || (twist == SCORED && rows > 1)) && i < (int64_t)rows * vocab; i++)
        logits[i] = fminf(roundf(logits[i]), 4);
    sample_request *requests = new_rows(&t, "requests", INPUT, sizeof *requests);
    for (int row = 0; row < rows; row++) {
        requests[row] = (how ? how : &samplers[row % COUNT_OF(samplers)])->request;
        requests[row].seed = random_next(&t.random);
        if (twist >= ADJUSTED && twist <= SCORED)
            requests[row].adjustments = row % 4 == 3 ? FEW_ALLOWED : PENALIZED;
        if (twist == ADJUSTED && row == 3) override_few_allowed(&requests[row], vocab);
        requests[row].logprobs = twist >= SCORED && row != 4;
        requests[row].top_logprobs = 5 * (row + 1) % (SLUICE_MAX_TOP_LOGPROBS + 5);
        if (twist == FAULTY && row % 4 == 0) requests[row].adjustments = ALL_BANNED;
        if (twist == FAULTY && row % 4 == 1) logits[(int64_t)(row + 1) * vocab - 1] = NAN;
        if (twist == FAULTY && row % 4 == 2)
            logits[(int64_t)row * vocab] = row % 8 == 2 ? INFINITY : -INFINITY;
    }
    operation op = {OP_SAMPLE, .sample = {.vocab = vocab, .logits = logits, .requests = requests}};
    op.sample.adjustments = random_adjustments(&t, vocab);
    op.sample.masks = random_masks(&t, requests, vocab, twist == MASKED || twist == SCORED);
    op.sample.tokens = new_rows(&t, "tokens", OUTPUT, sizeof(int32_t));
    op.sample.logprobs = new_rows(&t, "logprobs", OUTPUT, sizeof(draw_logprobs));
    if (rows == 1) t.bytes_moved = (double)vocab * (sizeof(float) + sizeof(token_adjustment));
    if (trial_run(&t, &op, sample_scratch_bytes(rows, vocab))) {
        expect_equal(&t, op.sample.tokens, rows);
        expect_logprobs(&t, &op.sample);
        if (twist == ADJUSTED && rows > 3 && op.sample.tokens[3] != 2)
            trial_fail(&t, "an override was ignored");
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
    sample_case(suite, REAL, 1, MODEL_VOCAB, &samplers[3], MASKED);
    sample_case(suite, REAL, 1, MODEL_VOCAB, &samplers[3], SCORED);
    sample_case(suite, SMALL, 1, 20011, &samplers[5], ADJUSTED);
}

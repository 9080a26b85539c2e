/* The embedding and the dense projections. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "ops/models.h"
#include "ops/scratch.h"
#include "ops/trial.h"

static void embed_case(trial_suite *suite, trial_size size, layout shape, quant_type type, int hidden,
                       int streams) {
    enum { TOKENS = 37 };
    trial t;
    if (!trial_begin(&t, suite, size, &shape, "embed/%s/%dx%d", quant_name(type), streams, hidden)) return;
    step_row *rows = (step_row *)t.step.row;
    for (int i = 0; i < t.step.rows; i++)
        rows[i].token = i == 0 ? TOKENS - 1 : i % 3 == 2 ? TOKEN_GIVEN : (int)random_below(&t.random, TOKENS);
    const operation op = {
        OP_EMBED, .embed = {.table = random_matrix(&t, type, TOKENS, hidden),
                            .streams = streams,
                            .given = random_rows(&t, "given", INPUT, hidden, 1),
                            .residual = new_rows(&t, "residual", OUTPUT, sizeof(float) * streams * hidden)}};
    if (trial_run(&t, &op, 0))
        expect_rows(&t, op.embed.residual, (int64_t)t.step.rows * streams, hidden, F16_BOUND);
    trial_end(&t);
}

void embed_cases(trial_suite *suite) {
    for (int i = 0; i < TYPE_COUNT; i++) {
        const int hidden = quant_block_weights(all_types[i]) < 256 ? 288 : 768;
        embed_case(suite, SMALL, usual_layout(i % 8, 0), all_types[i], hidden, i % 3 ? HC_STREAMS : 1);
        embed_case(suite, REAL, prefill_rows(17, 0), all_types[i], i % 2 ? FLASH_HIDDEN : GLM52_HIDDEN,
                   i % 2 ? HC_STREAMS : 1);
    }
}

typedef enum {
    PLAIN,
    OUTLIERS,
    EXTREMES, /* rows far above and far below what an f16 holds, and one of zeros */
    ONE_NAN
} input_kind;

typedef struct {
    quant_type type;
    int rows, cols;
    int heads, head_stride;
    float clamp; /* if not 0, the input is SwiGLU */
} job_shape;

typedef struct {
    const char *name;
    job_shape job[MAX_PROJECTIONS];
    input_kind input;
} project_shape;

static int input_width(const job_shape *shape) {
    return shape->heads > 1 ? shape->heads * shape->head_stride : shape->cols;
}

/* Columns that no head reads stay NaN. */
static float *random_input(trial *t, const job_shape *shape, int stride, input_kind kind) {
    float *x = new_rows(t, "x", INPUT, stride * sizeof *x);
    const float usual = shape->clamp == 0 ? 1 : isinf(shape->clamp) ? 300 : 6;
    const float extremes[] = {1e9f, 1e-9f, 1, 0};
    for (int64_t row = 0; row < t->step.rows; row++)
        for (int64_t head = 0; head < MAX_OF(shape->heads, 1); head++) {
            float *vector = x + row * stride + head * shape->head_stride;
            fill_floats(t, vector, shape->cols, 0, kind == EXTREMES ? extremes[(row + head) % 4] : usual);
            if (kind == OUTLIERS) add_outliers(t, vector, 1, shape->cols);
        }
    if (kind == ONE_NAN) x[stride + 5] = NAN;
    return x;
}

/* A few outputs can all be small by chance, so their error is taken against the size to be expected. */
static void expect_narrow_rows(trial *t, const projection *job, double bound) {
    const float *got = result_of(t, job->y);
    for (int64_t row = 0; row < t->step.rows; row++) {
        double input = 0, error = 0;
        for (int i = 0; i < job->w.cols; i++) input += pow(job->x[row * job->x_stride + i], 2);
        for (int64_t i = row * job->w.rows; i < (row + 1) * job->w.rows; i++)
            error += pow(got[i] - job->y[i], 2);
        expect_error_within(t, sqrt(error / (input * job->w.rows)) / WEIGHT_DEVIATION, 1.5 * bound, job->y,
                            row);
    }
}

static void project_case(trial_suite *suite, trial_size size, layout rows, const project_shape *shape) {
    const job_shape *first = &shape->job[0];
    trial t;
    if (!trial_begin(&t, suite, size, &rows, "project/%s/%s/%dx%d", shape->name, quant_name(first->type),
                     first->rows, first->cols))
        return;
    operation op = {.kind = OP_PROJECT};
    uint64_t scratch_bytes = 0;
    for (int i = 0; i < MAX_PROJECTIONS && shape->job[i].rows > 0; i++) {
        const job_shape *s = &shape->job[i];
        projection *job = &op.project.job[op.project.count++];
        *job = (projection){.w = random_matrix(&t, s->type, s->rows, s->cols),
                            .x_stride = input_width(s) + (size == SMALL ? 32 : 0),
                            .heads = s->heads,
                            .head_stride = s->head_stride,
                            .clamp = s->clamp,
                            .y = new_rows(&t, "y", OUTPUT, s->rows * sizeof(float))};
        const bool shares_input = i > 0 && s->cols == s[-1].cols && s->heads == s[-1].heads;
        job->x = shares_input ? job[-1].x : random_input(&t, s, job->x_stride, shape->input);
        if (s->clamp != 0) job->up = random_input(&t, s, job->x_stride, shape->input);
        scratch_bytes = MAX_OF(scratch_bytes, project_scratch_bytes(t.step.rows, s->heads, s->cols));
        t.bytes_moved += (double)quant_bytes(s->type, (uint64_t)s->rows * s->cols);
        t.flops += 2.0 * t.step.rows * s->rows * s->cols;
    }
    if (trial_run(&t, &op, scratch_bytes))
        for (const projection *job = op.project.job; job < op.project.job + op.project.count; job++) {
            const double bound = job->w.type == QUANT_F32 ? F32_BOUND : product_bound(&t);
            const int heads = MAX_OF(job->heads, 1);
            if (job->w.rows < 32)
                expect_narrow_rows(&t, job, bound);
            else
                expect_rows(&t, job->y, (int64_t)t.step.rows * heads, job->w.rows / heads, bound);
            const operation alone = {OP_PROJECT, .project = {1, {*job}}};
            if (quant_has_blocks(job->w.type))
                expect_offload_bits(&t, &alone, scratch_bytes, job->y, (int64_t)t.step.rows * job->w.rows);
        }
    trial_end(&t);
}

#define JOB(name, height, width) .type = QUANT_##name, .rows = (height), .cols = (width)
#define HEADS(count, stride) .heads = (count), .head_stride = (stride)

static void type_cases(trial_suite *suite, int index) {
    const quant_type type = all_types[index];
    const bool fine = quant_block_weights(type) < 256;
    const project_shape narrow = {"type", {{.type = type, .rows = 131, .cols = fine ? 96 : 256}}, PLAIN},
                        wide = {"type", {{.type = type, .rows = 50, .cols = fine ? 1568 : 1536}}, PLAIN},
                        trained = {"outliers",
                                   {{.type = type, .rows = 64, .cols = fine ? 288 : 768}},
                                   OUTLIERS},
                        real = {"type", {{.type = type, .rows = 8192, .cols = FLASH_HIDDEN}}, PLAIN},
                        real_trained = {
                            "outliers", {{.type = type, .rows = 512, .cols = GLM52_HIDDEN}}, OUTLIERS};
    project_case(suite, SMALL, decode_rows(1, 0), &wide);
    project_case(suite, SMALL, usual_layout(1 + index % 4, 0), &narrow);
    project_case(suite, SMALL, usual_layout(1 + (index + 2) % 4, 0), &trained);
    project_case(suite, SMALL, decode_rows(17 + index * 5 % 16, 0), &wide);
    project_case(suite, SMALL, prefill_rows(17, 0), &narrow);
    project_case(suite, SMALL, prefill_rows(1, 0), &trained);
    project_case(suite, REAL, decode_rows(1, 0), &real);
    project_case(suite, TIMED, decode_rows(16, 0), &real);
    project_case(suite, TIMED, prefill_rows(2048, 0), &real);
    if (suite->timing) return;
    project_case(suite, REAL, decode_rows(16, 0), &real_trained);
    project_case(suite, REAL, prefill_rows(150, 0), &real_trained);
    /* A GPU's tiles follow the rows. With the parts that a step is cut into, these meet every N tile, and K
     * tiles and M tiles that the matrix ends within. */
    const project_shape ragged = {
        "ragged", {{.type = type, .rows = 8500, .cols = fine ? 1184 : 1280}}, PLAIN};
    project_case(suite, REAL, prefill_rows(40, 0), &ragged);
    project_case(suite, REAL, prefill_rows(250, 0), &ragged);
}

static const project_shape every_layout_shapes[] = {
    {"rows", {{JOB(Q5_K, 387, 256)}}, PLAIN},
    {"rows", {{JOB(F32, 35, 288)}}, OUTLIERS},
};

static const project_shape small_shapes[] = {
    {"narrow", {{JOB(Q8_0, 2, 96)}, {JOB(F32, 3, 96)}, {JOB(Q6_K, 3, 256)}, {JOB(F16, 1, 32)}}, PLAIN},
    {"mixed",
     {{JOB(Q5_K, 96, 768)},
      {JOB(Q6_K, 40, 768)},
      {JOB(F32, 32, 768)},
      {JOB(Q8_0, 130, 768)},
      {JOB(BF16, 64, 96)},
      {JOB(Q5_K, 33, 256)}},
     OUTLIERS},
    {"heads", {{JOB(Q8_0, 3 * 128, 192), HEADS(3, 256)}}, PLAIN},
    {"heads", {{JOB(Q4_K, 2 * 256, 512), HEADS(2, 512)}}, EXTREMES},
    {"heads", {{JOB(F32, 2 * 128, 192), HEADS(2, 256)}}, PLAIN},
    {"heads", {{JOB(F16, 512, 192), HEADS(1, 256)}}, PLAIN},
    {"swiglu-clamped", {{JOB(Q6_K, 96, 768), .clamp = FLASH_CLAMP}}, PLAIN},
    {"swiglu-clamped", {{JOB(F32, 64, 96), .clamp = FLASH_CLAMP}}, PLAIN},
    {"swiglu-huge", {{JOB(Q8_0, 96, 288), .clamp = INFINITY}}, PLAIN},
    {"swiglu-nan", {{JOB(Q8_0, 64, 96), .clamp = FLASH_CLAMP}}, ONE_NAN},
    {"extremes", {{JOB(Q4_K, 64, 256)}, {JOB(BF16, 64, 256)}}, EXTREMES},
    {"nan", {{JOB(Q4_K, 64, 256)}, {JOB(F32, 32, 256)}}, ONE_NAN},
    {"long", {{JOB(Q6_K, 33, MODEL_DENSE_WIDTH + 256)}}, PLAIN},
    {"long", {{JOB(IQ2_XS, 70, FLASH_HIDDEN)}, {JOB(F32, 37, FLASH_HIDDEN)}}, PLAIN},
    {"long", {{JOB(Q8_0, 50, GLM52_HIDDEN + 32)}, {JOB(BF16, 35, GLM52_HIDDEN + 32)}}, PLAIN},
    {"tall", {{JOB(IQ3_XXS, 4500, 256)}}, PLAIN},
    {"long", {{JOB(IQ2_XXS, 44, FLASH_HIDDEN)}, {JOB(IQ3_XXS, 36, FLASH_HIDDEN)}}, PLAIN},
};

/* The projections of the real layers, in the formats of the benchmarked files. */
static const project_shape real_shapes[] = {
    {"flash-kda-in",
     {{JOB(Q5_K, 8192, FLASH_HIDDEN)},
      {JOB(Q6_K, 8192, FLASH_HIDDEN)},
      {JOB(Q6_K, 8192, FLASH_HIDDEN)},
      {JOB(Q8_0, KDA_DIM, FLASH_HIDDEN)},
      {JOB(Q8_0, KDA_DIM, FLASH_HIDDEN)},
      {JOB(Q8_0, MODEL_HEADS, FLASH_HIDDEN)}},
     OUTLIERS},
    {"flash-kda-gates", {{JOB(Q8_0, 8192, KDA_DIM)}, {JOB(Q8_0, 8192, KDA_DIM)}}, PLAIN},
    {"flash-kda-out", {{JOB(Q5_K, FLASH_HIDDEN, 8192)}}, PLAIN},
    {"flash-mla-in",
     {{JOB(Q5_K, FLASH_Q_RANK, FLASH_HIDDEN)},
      {JOB(Q8_0, LATENT_DIM, FLASH_HIDDEN)},
      {JOB(Q8_0, INDEX_DIM, FLASH_HIDDEN)},
      {JOB(Q8_0, INDEX_DIM, FLASH_HIDDEN)},
      {JOB(F32, MODEL_INDEX_HEADS, FLASH_HIDDEN)}},
     OUTLIERS},
    {"flash-query", {{JOB(Q8_0, 16384, FLASH_Q_RANK)}, {JOB(Q8_0, 4096, FLASH_Q_RANK)}}, PLAIN},
    {"flash-absorb", {{JOB(Q8_0, 32768, QK_DIM), HEADS(MODEL_HEADS, QK_DIM)}}, PLAIN},
    {"values", {{JOB(Q8_0, 16384, LATENT_DIM), HEADS(MODEL_HEADS, LATENT_DIM)}}, PLAIN},
    {"flash-mla-out", {{JOB(Q5_K, FLASH_HIDDEN, 16384)}}, PLAIN},
    {"flash-moe-in",
     {{JOB(F32, FLASH_EXPERTS, FLASH_HIDDEN)},
      {JOB(Q5_K, MODEL_EXPERT_WIDTH, FLASH_HIDDEN)},
      {JOB(Q5_K, MODEL_EXPERT_WIDTH, FLASH_HIDDEN)}},
     OUTLIERS},
    {"flash-shared-down", {{JOB(Q6_K, FLASH_HIDDEN, MODEL_EXPERT_WIDTH), .clamp = FLASH_CLAMP}}, PLAIN},
    {"flash-dense-down", {{JOB(Q6_K, FLASH_HIDDEN, MODEL_DENSE_WIDTH), .clamp = FLASH_CLAMP}}, PLAIN},
    {"glm52-mla-in",
     {{JOB(Q8_0, GLM52_Q_RANK, GLM52_HIDDEN)}, {JOB(Q8_0, LATENT_DIM + ROPE_DIMS, GLM52_HIDDEN)}},
     OUTLIERS},
    {"glm52-query", {{JOB(Q8_0, 16384, GLM52_Q_RANK)}}, PLAIN},
    {"glm52-absorb", {{JOB(Q8_0, 32768, QK_DIM - ROPE_DIMS), HEADS(MODEL_HEADS, QK_DIM)}}, PLAIN},
    {"glm52-mla-out", {{JOB(Q8_0, GLM52_HIDDEN, 16384)}}, PLAIN},
    {"glm52-dense-down", {{JOB(Q8_0, GLM52_HIDDEN, MODEL_DENSE_WIDTH), .clamp = INFINITY}}, PLAIN},
};

/* Decode cuts a matrix up by its width, its height, its format and the count of rows. */
static void random_cases(trial_suite *suite) {
    uint64_t seed = 1;
    for (int i = 0; i < 2 * TYPE_COUNT; i++) {
        const quant_type type = all_types[i % TYPE_COUNT];
        const int unit = MAX_OF((int)quant_block_weights(type), WIDTH_STEP);
        const int cols = unit * (1 + (int)random_below(&seed, (i % 3 ? 1500 : 9000) / unit));
        const int rows = 32 + (int)random_below(&seed, MIN_OF(400000 / cols, 900));
        const project_shape shape = {"random", {{.type = type, .rows = rows, .cols = cols}}, PLAIN};
        project_case(suite, SMALL, decode_rows(1 + (int)random_below(&seed, DECODE_ROWS), 0), &shape);
    }
}

void project_cases(trial_suite *suite) {
    random_cases(suite);
    for (int i = 0; i < TYPE_COUNT; i++) type_cases(suite, i);
    for (size_t i = 0; i < COUNT_OF(every_layout_shapes); i++)
        for (int j = 0; j < USUAL_LAYOUTS; j++)
            project_case(suite, SMALL, usual_layout(j, 0), &every_layout_shapes[i]);
    for (size_t i = 0; i < COUNT_OF(small_shapes); i++) {
        project_case(suite, SMALL, decode_rows(i % 2 ? 9 : 3, 0), &small_shapes[i]);
        project_case(suite, SMALL, prefill_rows(i % 4 == 2 ? 70 : 17, 0), &small_shapes[i]);
    }
    const project_shape many_tiles = {"many-tiles", {{JOB(Q2_K, 900, GLM52_HIDDEN)}}, PLAIN};
    project_case(suite, SMALL, decode_rows(1, 0), &many_tiles);
    for (size_t i = 0; i < COUNT_OF(real_shapes); i++) {
        project_case(suite, REAL, decode_rows(1, 0), &real_shapes[i]);
        project_case(suite, REAL, decode_rows(i % 2 ? 9 : 16, 0), &real_shapes[i]);
        if (!suite->timing) project_case(suite, REAL, prefill_rows(i == 2 ? 300 : 70, 0), &real_shapes[i]);
        const int timed_rows[] = {24, 128, 512, 2048};
        for (size_t j = 0; j < COUNT_OF(timed_rows); j++)
            project_case(suite, TIMED, prefill_rows(timed_rows[j], 0), &real_shapes[i]);
    }
    /* Enough work that a block takes several M tiles, with rows on and off 16-byte boundaries; and heads. */
    const project_shape strips = {"strips",
                                  {{JOB(Q5_K, 9000, 768)}, {JOB(IQ2_XS, 9300, 768)}, {JOB(F32, 288, 768)}},
                                  PLAIN},
                        wide_heads = {"wide-heads", {{JOB(Q6_K, 5 * 384, 768), HEADS(5, 768)}}, PLAIN};
    if (!suite->timing) project_case(suite, REAL, prefill_rows(1300, 0), &strips);
    if (!suite->timing) project_case(suite, REAL, prefill_rows(1300, 0), &wide_heads);
    /* A vision tower's. The parts that these steps are cut into are short enough for the general kernel. */
    const project_shape halves = {"tower", {{JOB(F16, 300, 288)}}, PLAIN},
                        bfloats = {"tower", {{JOB(BF16, 40, 96)}}, PLAIN},
                        qkv = {"tower-qkv", {{JOB(F16, 3072, 1024)}}, PLAIN},
                        down = {"tower-down", {{JOB(BF16, 1024, 4096)}}, PLAIN};
    project_case(suite, SMALL, prefill_rows(131, 0), &halves);
    project_case(suite, SMALL, prefill_rows(200, 0), &bfloats);
    project_case(suite, suite->timing ? TIMED : REAL, prefill_rows(suite->timing ? 4096 : 300, 0), &qkv);
    project_case(suite, suite->timing ? TIMED : REAL, prefill_rows(suite->timing ? 4096 : 300, 0), &down);
    const project_shape head = {"head", {{JOB(Q4_K, MODEL_VOCAB, FLASH_HIDDEN)}}, OUTLIERS};
    project_case(suite, REAL, decode_rows(1, 0), &head);
    const project_shape tall = {"tall", {{JOB(Q4_K, 40000, 2560)}}, PLAIN};
    if (!suite->timing) project_case(suite, REAL, decode_rows(13, 0), &tall);
}

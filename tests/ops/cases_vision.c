/* The operations of a vision tower. */
#include <math.h>

#include "base/arith.h"
#include "base/random.h"
#include "ops/trial.h"

enum {
    REAL_HEADS = 16,
    REAL_HIDDEN = 1024,
    REAL_WIDE = 4096,
    SCREEN_CELLS_ACROSS = 69,
    SCREEN_PATCHES = 10764
};

static layout patches(int count) {
    return (layout){.run = {{0, count}}};
}

static void patchify_case(trial_suite *suite, trial_size size, int rows, patch_grid grid, int side) {
    trial t;
    const layout shape = patches(rows);
    if (!trial_begin(&t, suite, size, &shape, "vision/patchify/%dpx/%dacross", side, grid.cells_across))
        return;
    t.whole_only = true;
    const int cols = ROUND_UP(COLOURS * side * side, WIDTH_STEP);
    const int64_t bytes =
        (int64_t)ROUND_UP(grid.first + rows, CELL_PATCHES * grid.cells_across) * COLOURS * side * side;
    uint8_t *pixels = new_array(&t, "pixels", INPUT, bytes);
    for (int64_t i = 0; i < bytes; i++) pixels[i] = (uint8_t)random_below(&t.random, 256);
    const operation op = {OP_PATCHIFY, .patchify = {grid,
                                                    side,
                                                    cols,
                                                    {0.48f, 0.46f, 0.41f},
                                                    {0.27f, 0.26f, 0.28f},
                                                    pixels,
                                                    new_rows(&t, "out", OUTPUT, cols * sizeof(float))}};
    if (trial_run(&t, &op, 0)) expect_rows(&t, op.patchify.out, rows, cols, F32_BOUND);
    trial_end(&t);
}

typedef enum { BIAS_ONLY, NORM_ONLY, ADD_AND_NORM, LAYER_NORM_IN_PLACE, NORM_FORMS } norm_form;

static void add_norm_case(trial_suite *suite, trial_size size, int rows, int width, norm_form form) {
    static const char *const names[NORM_FORMS] = {"bias", "rms", "add-rms", "layer-gelu"};
    trial t;
    const layout shape = patches(rows);
    if (!trial_begin(&t, suite, size, &shape, "vision/add_norm/%s/%d", names[form], width)) return;
    operation call = {OP_ADD_NORM,
                      .add_norm = {.width = width, .eps = 1e-5f, .gelu = form == LAYER_NORM_IN_PLACE}};
    add_norm_op *op = &call.add_norm;
    op->residual = random_rows(&t, "residual", OUTPUT, width, 1);
    if (form == ADD_AND_NORM) add_outliers(&t, op->residual, rows, width);
    if (form == ADD_AND_NORM) op->branch = random_rows(&t, "branch", INPUT, width, 1);
    if (form != NORM_ONLY) op->bias = random_floats(&t, "bias", width, 2, 1);
    if (form != BIAS_ONLY) op->norm = random_floats(&t, "norm", width, 1, 0.2f);
    if (op->gelu) op->norm_bias = random_floats(&t, "norm_bias", width, 0, 0.5f);
    op->x = op->gelu ? op->residual : new_rows(&t, "x", OUTPUT, width * sizeof(float));
    if (trial_run(&t, &call, 0)) {
        expect_rows(&t, op->residual, rows, width, F32_BOUND);
        expect_rows(&t, op->x, rows, width, F32_BOUND);
    }
    trial_end(&t);
}

static void biased_swiglu_case(trial_suite *suite, trial_size size, int rows, int width) {
    trial t;
    const layout shape = patches(rows);
    if (!trial_begin(&t, suite, size, &shape, "vision/biased_swiglu/%d", width)) return;
    operation call = {OP_BIASED_SWIGLU, .biased_swiglu = {.width = width, .clamp = 10}};
    biased_swiglu_op *op = &call.biased_swiglu;
    op->gate = random_rows(&t, "gate", OUTPUT, width, 6);
    op->up = random_rows(&t, "up", INPUT, width, 6);
    op->gate_bias = random_floats(&t, "gate_bias", width, 0, 3);
    op->up_bias = random_floats(&t, "up_bias", width, 0, 3);
    t.bytes_moved = 12.0 * rows * width;
    if (trial_run(&t, &call, 0)) expect_rows(&t, op->gate, rows, width, F32_BOUND);
    trial_end(&t);
}

static void rope_2d_case(trial_suite *suite, trial_size size, int rows, patch_grid grid, int heads) {
    trial t;
    const layout shape = patches(rows);
    if (!trial_begin(&t, suite, size, &shape, "vision/rope_2d/%dheads/%dacross", heads, grid.cells_across))
        return;
    t.whole_only = true;
    const int width = QKV_PARTS * heads * VISION_HEAD_DIM;
    operation call = {OP_ROPE_2D, .rope_2d = {.grid = grid, .heads = heads, .eps = 1e-5f, .type = QUANT_F16}};
    rope_2d_op *op = &call.rope_2d;
    for (int i = 0; i < VISION_FREQUENCIES; i++)
        op->frequency[i] = powf(1e-4f, (float)i / VISION_FREQUENCIES);
    op->qkv = random_rows(&t, "qkv", INPUT, width, 3);
    op->bias = random_floats(&t, "bias", width, 0, 1);
    for (int part = 0; part < 2; part++) op->norm[part] = random_floats(&t, "norm", VISION_HEAD_DIM, 1, 0.2f);
    op->out = new_rows(&t, "out", OUTPUT, width * sizeof(uint16_t));
    t.bytes_moved = 6.0 * rows * width;
    if (trial_run(&t, &call, 0))
        expect_half_rows(&t, op->out, (int64_t)rows * QKV_PARTS * heads, VISION_HEAD_DIM, F16_BOUND);
    trial_end(&t);
}

/* With a `deviation` of 1 attention is spread widely, and with 4 it nearly all goes to one key. */
static void full_attention_case(trial_suite *suite, trial_size size, int rows, int keys, int heads,
                                float deviation) {
    trial t;
    const layout shape = patches(rows);
    if (!trial_begin(&t, suite, size, &shape, "vision/full_attention/%dheads/%dkeys/%g", heads, keys,
                     deviation))
        return;
    const int64_t hidden = (int64_t)heads * VISION_HEAD_DIM, width = QKV_PARTS * hidden;
    uint16_t *queries = new_rows(&t, "queries", INPUT, width * sizeof(uint16_t));
    uint16_t *all = new_array(&t, "all", INPUT, keys * width * sizeof(uint16_t));
    for (int row = 0; row < rows; row++) fill_halves(&t, queries + row * width, hidden, deviation);
    for (int key = 0; key < keys; key++) fill_halves(&t, all + key * width + hidden, 2 * hidden, deviation);
    const operation op = {OP_FULL_ATTENTION,
                          .full_attention = {heads, keys, QUANT_F16, queries, all,
                                             new_rows(&t, "out", OUTPUT, hidden * sizeof(float))}};
    t.flops = 4.0 * rows * keys * (double)hidden;
    if (trial_run(&t, &op, 0))
        expect_rows(&t, op.full_attention.out, (int64_t)rows * heads, VISION_HEAD_DIM, F16_BOUND);
    trial_end(&t);
}

void vision_cases(trial_suite *suite) {
    patchify_case(suite, SMALL, 20, (patch_grid){3, 8}, 14);
    patchify_case(suite, SMALL, 4, (patch_grid){1, 0}, 3);
    patchify_case(suite, REAL, 600, (patch_grid){SCREEN_CELLS_ACROSS, SCREEN_PATCHES - 600}, 14);
    for (norm_form form = 0; form < NORM_FORMS; form++) {
        add_norm_case(suite, SMALL, 3, form % 2 ? 96 : 1056, form);
        add_norm_case(suite, REAL, 300, form % 3 ? REAL_HIDDEN : REAL_WIDE, form);
    }
    biased_swiglu_case(suite, SMALL, 3, 1056);
    biased_swiglu_case(suite, REAL, 300, REAL_WIDE);
    rope_2d_case(suite, SMALL, 12, (patch_grid){2, 4}, 3);
    rope_2d_case(suite, SMALL, 4, (patch_grid){8000, 31996}, 1); /* the longest image that there can be */
    rope_2d_case(suite, REAL, 600, (patch_grid){SCREEN_CELLS_ACROSS, SCREEN_PATCHES - 600}, REAL_HEADS);
    full_attention_case(suite, SMALL, 4, 4, 1, 1);
    full_attention_case(suite, SMALL, 20, 64, 2, 1);
    full_attention_case(suite, SMALL, 132, 76, 1, 1);
    full_attention_case(suite, SMALL, 36, 260, 1, 4);
    full_attention_case(suite, REAL, 300, SCREEN_PATCHES, REAL_HEADS, 1);
    full_attention_case(suite, REAL, 140, 32000, REAL_HEADS, 2);
    full_attention_case(suite, TIMED, 4096, SCREEN_PATCHES, REAL_HEADS, 1);
}

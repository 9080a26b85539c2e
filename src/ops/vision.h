/* vision.h - the operations of a vision tower, beside the projections that it shares with text. The rules of
 * ops.h hold. They use only the `rows` of their step, which are consecutive patches of one image.
 *
 * Patches are numbered cell by cell, where a cell is the 2 x 2 patches that become one token:
 *
 *      0  1 |  4  5
 *      2  3 |  6  7
 *     ------+------
 *      8  9 | 12 13
 *     10 11 | 14 15 */
#ifndef SLUICE_OPS_VISION_H
#define SLUICE_OPS_VISION_H

#include "formats/quant/quant.h"
#include "ops/step.h"

enum {
    COLOURS = 3,
    CELL_SIDE = 2, /* in patches */
    CELL_PATCHES = CELL_SIDE * CELL_SIDE,
    VISION_HEAD_DIM = 64,
    VISION_FREQUENCIES = VISION_HEAD_DIM / 4 /* of RoPE, along each axis */
};

typedef struct {
    int cells_across;
    int first; /* the patch of the step's first row */
} patch_grid;

PORTABLE int patch_y(patch_grid grid, int row) {
    const int patch = grid.first + row;
    return patch / CELL_PATCHES / grid.cells_across * CELL_SIDE + patch % CELL_PATCHES / CELL_SIDE;
}

PORTABLE int patch_x(patch_grid grid, int row) {
    const int patch = grid.first + row;
    return patch / CELL_PATCHES % grid.cells_across * CELL_SIDE + patch % CELL_SIDE;
}

/* Cuts patches from an image, and normalises their colours. */
typedef struct {
    patch_grid grid;
    int side, cols;
    float mean[COLOURS], deviation[COLOURS];
    const uint8_t *pixels; /* [y][x][COLOURS], of the whole image */
    float *out;            /* [rows][cols]: [COLOURS][side][side], then zeros */
} patchify_op;

PORTABLE float patch_value(const patchify_op *op, int row, int col) {
    const int side = op->side, colour = col / (side * side);
    if (colour >= COLOURS) return 0;
    const int64_t y = patch_y(op->grid, row) * side + col / side % side,
                  x = patch_x(op->grid, row) * side + col % side;
    const uint8_t value = op->pixels[(y * op->grid.cells_across * CELL_SIDE * side + x) * COLOURS + colour];
    return ((float)value / 255 - op->mean[colour]) / op->deviation[colour];
}

/* Adds a result and its bias to the residual, and normalises that. Each part may be left out with NULL. */
typedef struct {
    int width;
    float *residual;     /* in and out [rows][width] */
    const float *branch; /* [rows][width] */
    const float *bias;   /* [width] */

    const float *norm;      /* [width] */
    const float *norm_bias; /* [width]: with it the norm is LayerNorm, and otherwise RMSNorm */
    float eps;
    bool gelu; /* follows the norm */
    float *x;  /* out [rows][width], with `norm`; it may be `residual` */
} add_norm_op;

/* gate = swiglu(gate + its bias, up + its bias). */
typedef struct {
    int width;
    float clamp;
    float *gate;                      /* in and out [rows][width] */
    const float *up;                  /* [rows][width] */
    const float *gate_bias, *up_bias; /* [width] */
} biased_swiglu_op;

enum { QKV_QUERY, QKV_KEY, QKV_VALUE, QKV_PARTS };

/* Adds the bias, and gives each head's query and key RMSNorm and two-dimensional RoPE: channels i and i + 32
 * turn together, the first 16 pairs by the patch's row and the others by its column. */
typedef struct {
    patch_grid grid;
    int heads;
    float eps;
    float frequency[VISION_FREQUENCIES];
    const float *qkv;     /* [rows][QKV_PARTS][heads][VISION_HEAD_DIM] */
    const float *bias;    /* like one of those rows */
    const float *norm[2]; /* [VISION_HEAD_DIM], of queries and of keys */
    quant_type type;      /* F16 or, on the CPU only, F32 */
    void *out;            /* like `qkv` */
} rope_2d_op;

PORTABLE float rope_2d_angle(const rope_2d_op *op, int row, int pair) {
    const int position = pair < VISION_FREQUENCIES ? patch_y(op->grid, row) : patch_x(op->grid, row);
    return (float)position * op->frequency[pair % VISION_FREQUENCIES];
}

#define FULL_ATTENTION_SCALE 0.125f /* VISION_HEAD_DIM^-0.5 */

/* Softmax attention of each row over every patch. Scores exist a tile at a time. A GPU rounds the softmax's
 * weights to 11 bits; sums are f32. */
typedef struct {
    int heads, patches;
    quant_type type;
    const void *queries; /* [rows], as rope_2d_op writes them */
    const void *all;     /* [patches] likewise, for their keys and values */
    float *out;          /* [rows][heads][VISION_HEAD_DIM] */
} full_attention_op;

#endif

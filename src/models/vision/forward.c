/* forward.c - the vision tower's activations and operations. */
#include <assert.h>
#include <math.h>

#include "models/vision/tower.h"
#include "ops/scratch.h"

/* No file gives these. */
#define ROPE_BASE 10000.0f
#define MERGER_NORM_EPS 1e-5f

static uint64_t qkv_row_bytes(const tower_config *c, quant_type type) {
    return quant_bytes(type, (uint64_t)QKV_PARTS * c->hidden);
}

tower_workspace tower_lay_out(const tower_config *c, int patches, int chunk_patches, quant_type qkv_type,
                              arena *memory) {
    tower_workspace w = {.qkv_type = qkv_type};
    w.pixels = arena_take(memory, (uint64_t)patches * COLOURS * c->patch_side * c->patch_side);
    w.residual = take_floats(memory, (int64_t)patches * c->hidden);
    w.qkv = arena_take(memory, patches * qkv_row_bytes(c, qkv_type));

    /* Widths for each patch. A row of the merger is a cell. */
    const int64_t rows = MIN_OF(patches, chunk_patches);
    const int narrow = MAX_OF(c->hidden, c->output_width / CELL_PATCHES);
    const int wide = MAX_OF(c->feed_forward_width, c->merger_width / CELL_PATCHES);
    w.x = take_floats(memory, rows * MAX_OF(narrow, patch_cols(c)));
    w.branch = take_floats(memory, rows * narrow);
    w.gate = take_floats(memory, rows * MAX_OF(wide, QKV_PARTS * c->hidden));
    w.up = take_floats(memory, rows * wide);
    w.scratch_bytes = project_scratch_bytes((int)rows, 1, MAX_OF(MAX_OF(narrow, wide), patch_cols(c)));
    w.scratch = arena_take(memory, w.scratch_bytes);
    return w;
}

/* ---- Listing operations */

static void add(const tower_pass *p, operation op) {
    assert(p->ops->count < p->ops->capacity);
    p->ops->node[p->ops->count++] = (op_node){.op = op, .step = {.rows = p->rows}};
}

static void project(const tower_pass *p, projection job) {
    add(p, (operation){.kind = OP_PROJECT, .project = {1, {job}}});
}

static void project_gate_and_up(const tower_pass *p, int gate, int up) {
    const tower_workspace *a = p->work;
    add(p, (operation){.kind = OP_PROJECT,
                       .project = {2, {product(a->gate, p->w[gate], a->x), product(a->up, p->w[up], a->x)}}});
}

static float *chunk_residual(const tower_pass *p) {
    return p->work->residual + (int64_t)p->grid.first * p->config->hidden;
}

static void *chunk_qkv(const tower_pass *p) {
    return p->work->qkv + p->grid.first * qkv_row_bytes(p->config, p->work->qkv_type);
}

/* On the patches' residual, and into `x`. */
static void add_norm(const tower_pass *p, add_norm_op op) {
    op.width = p->config->hidden;
    op.residual = chunk_residual(p);
    op.eps = p->config->norm_eps;
    op.x = p->work->x;
    add(p, (operation){.kind = OP_ADD_NORM, .add_norm = op});
}

/* ---- The sweeps */

static void embed_patches(const tower_pass *p) {
    const tower_config *c = p->config;
    patchify_op cut = {.grid = p->grid,
                       .side = c->patch_side,
                       .cols = patch_cols(c),
                       .pixels = p->work->pixels,
                       .out = p->work->x};
    memcpy(cut.mean, c->mean, sizeof cut.mean);
    memcpy(cut.deviation, c->deviation, sizeof cut.deviation);
    add(p, (operation){.kind = OP_PATCHIFY, .patchify = cut});
    project(p, product(chunk_residual(p), p->w[PATCH_KERNEL], p->work->x));
    add_norm(p, (add_norm_op){.bias = p->w[PATCH_BIAS].data});
}

static void make_keys(const tower_pass *p) {
    const matrix *w = p->w;
    const tower_workspace *a = p->work;
    add_norm(p, (add_norm_op){.norm = w[BLOCK_NORM_1].data});
    project(p, product(a->gate, w[BLOCK_QKV], a->x));
    rope_2d_op rope = {.grid = p->grid,
                       .heads = p->config->heads,
                       .eps = p->config->norm_eps,
                       .qkv = a->gate,
                       .bias = w[BLOCK_QKV_BIAS].data,
                       .norm = {w[BLOCK_Q_NORM].data, w[BLOCK_K_NORM].data},
                       .type = a->qkv_type,
                       .out = chunk_qkv(p)};
    for (int i = 0; i < VISION_FREQUENCIES; i++)
        rope.frequency[i] = 1 / powf(ROPE_BASE, (float)i / VISION_FREQUENCIES);
    add(p, (operation){.kind = OP_ROPE_2D, .rope_2d = rope});
}

static void finish_block(const tower_pass *p) {
    const tower_config *c = p->config;
    const matrix *w = p->w;
    const tower_workspace *a = p->work;
    const full_attention_op attention = {c->heads, p->patches, a->qkv_type, chunk_qkv(p), a->qkv, a->x};
    add(p, (operation){.kind = OP_FULL_ATTENTION, .full_attention = attention});
    project(p, product(a->branch, w[BLOCK_OUT], a->x));
    add_norm(
        p, (add_norm_op){.branch = a->branch, .bias = w[BLOCK_OUT_BIAS].data, .norm = w[BLOCK_NORM_2].data});

    project_gate_and_up(p, BLOCK_GATE, BLOCK_UP);
    const biased_swiglu_op glu = {c->feed_forward_width, c->clamp, a->gate, a->up, w[BLOCK_GATE_BIAS].data,
                                  w[BLOCK_UP_BIAS].data};
    add(p, (operation){.kind = OP_BIASED_SWIGLU, .biased_swiglu = glu});
    project(p, product(a->branch, w[BLOCK_DOWN], a->gate));
    add_norm(p, (add_norm_op){.branch = a->branch, .bias = w[BLOCK_DOWN_BIAS].data});
}

/* A cell's patches are consecutive rows, so together they are one row of the 2 x 2 convolution's input. */
static void merge(const tower_pass *p) {
    const matrix *w = p->w;
    const tower_workspace *a = p->work;
    const int width = p->config->output_width;
    add_norm(p, (add_norm_op){.norm = w[MERGER_INPUT_NORM].data});

    tower_pass cells = *p;
    cells.rows /= CELL_PATCHES;
    project(&cells, product(a->branch, w[MERGER_KERNEL], a->x));
    const add_norm_op bias = {.width = width, .residual = a->branch, .bias = w[MERGER_KERNEL_BIAS].data};
    add(&cells, (operation){.kind = OP_ADD_NORM, .add_norm = bias});
    project(&cells, product(a->x, w[MERGER_PROJECTION], a->branch));
    const add_norm_op norm = {.width = width,
                              .residual = a->x,
                              .norm = w[MERGER_NORM].data,
                              .norm_bias = w[MERGER_NORM_BIAS].data,
                              .eps = MERGER_NORM_EPS,
                              .gelu = true,
                              .x = a->x};
    add(&cells, (operation){.kind = OP_ADD_NORM, .add_norm = norm});

    project_gate_and_up(&cells, MERGER_GATE, MERGER_UP);
    projection down = product(a->x, w[MERGER_DOWN], a->gate);
    down.up = a->up;
    down.clamp = p->config->clamp;
    project(&cells, down);
}

void tower_forward(const tower_pass *p, int sweep) {
    if (sweep == 0)
        embed_patches(p);
    else if (sweep == tower_sweeps(p->config) - 1)
        merge(p);
    else if (sweep % 2 == 1)
        make_keys(p);
    else
        finish_block(p);
}

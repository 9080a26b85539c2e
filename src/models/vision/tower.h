/* tower.h - GLM-5.3-Flash's vision tower: a transformer over an image's patches, and a merger that makes one
 * of the text model's embeddings from each cell of them. It is a file of its own.
 *
 * file.c reads that file, and forward.c lists the operations. As with a layer kind, the runtime finds the
 * memory and launches them. Immutable once open. */
#ifndef SLUICE_MODELS_VISION_TOWER_H
#define SLUICE_MODELS_VISION_TOWER_H

#include "formats/image/image.h"
#include "models/source.h"

enum { MAX_TOWER_BLOCKS = 64 };

typedef struct {
    int blocks, hidden, heads, feed_forward_width;
    int merger_width, output_width;
    int patch_side;
    image_budget budget;
    float norm_eps, clamp;
    float mean[COLOURS], deviation[COLOURS];
} tower_config;

/* ---- Tensors. They come in groups, which are used in turn: the patch embedding, each block, the merger. */

enum { PATCH_KERNEL, PATCH_BIAS };

enum {
    BLOCK_NORM_1,
    BLOCK_QKV,
    BLOCK_QKV_BIAS,
    BLOCK_Q_NORM,
    BLOCK_K_NORM,
    BLOCK_OUT,
    BLOCK_OUT_BIAS,
    BLOCK_NORM_2,
    BLOCK_GATE,
    BLOCK_GATE_BIAS,
    BLOCK_UP,
    BLOCK_UP_BIAS,
    BLOCK_DOWN,
    BLOCK_DOWN_BIAS,
    MAX_GROUP_TENSORS
};

enum {
    MERGER_INPUT_NORM,
    MERGER_KERNEL,
    MERGER_KERNEL_BIAS,
    MERGER_PROJECTION,
    MERGER_NORM,
    MERGER_NORM_BIAS,
    MERGER_GATE,
    MERGER_UP,
    MERGER_DOWN
};

static inline int tower_groups(const tower_config *c) {
    return c->blocks + 2;
}

static inline int patch_cols(const tower_config *c) {
    return ROUND_UP(COLOURS * c->patch_side * c->patch_side, WIDTH_STEP);
}

typedef enum { TOWER_LLAMA_CPP, TOWER_DS4 } tower_dialect;

/* A tensor as a file has it. Its name is empty past a group's last. */
stored_tensor tower_tensor(const tower_config *c, tower_dialect dialect, int group, int index);

/* In llama.cpp's dialect the patch kernel's second frame is a tensor of its own. */
#define SECOND_FRAME_TENSOR "v.patch_embd.weight.1"

typedef struct {
    gguf *file;
    tower_config config;
    const gguf_tensor *tensor[MAX_TOWER_BLOCKS + 2][MAX_GROUP_TENSORS];
    const gguf_tensor *second_frame; /* or NULL */
} tower_source;

/* Reads headers only. */
sluice_status tower_open(tower_source **out, const char *path, sluice_error *err);
void tower_close(tower_source *t);

/* A group's tensors as operations take them. Vectors are F32, and the two convolutions are matrices. */
typedef struct {
    matrix of[MAX_GROUP_TENSORS];
} tower_weights;

tower_weights tower_place(const tower_source *t, int group, arena *memory);

/* Fills host memory of that tensor's placed size. */
sluice_status tower_read(const tower_source *t, int group, int index, void *out, sluice_error *err);

/* ---- The forward pass. Attention needs every patch's keys, so a block is two sweeps over the image: one
 * that makes them, and one for the rest. A sweep takes the patches a chunk at a time, which bounds both the
 * workspace and the time between two chances to pause. */

static inline int tower_sweeps(const tower_config *c) {
    return 2 * c->blocks + 2;
}

static inline int sweep_group(int sweep) {
    return (sweep + 1) / 2;
}

typedef struct {
    quant_type qkv_type;
    /* For the whole image. */
    uint8_t *pixels;
    float *residual; /* [patches][hidden] */
    uint8_t *qkv;    /* [patches][QKV_PARTS][hidden] */
    /* For a chunk. */
    float *x, *branch, *gate, *up;
    void *scratch;
    uint64_t scratch_bytes;
} tower_workspace;

tower_workspace tower_lay_out(const tower_config *c, int patches, int chunk_patches, quant_type qkv_type,
                              arena *memory);

enum { MAX_CHUNK_OPS = 8 };

typedef struct {
    const tower_config *config;
    const matrix *w; /* the sweep's group */
    const tower_workspace *work;
    int patches; /* of the image */
    patch_grid grid;
    int rows; /* the chunk's patches: whole cells */
    op_list *ops;
} tower_pass;

/* The last sweep leaves the chunk's embeddings in work->x, [cells][output_width]. */
void tower_forward(const tower_pass *p, int sweep);

#endif

/* matvec.cuh - matrices times a few vectors: the launches behind the projections and experts of a decode
 * step. */
#ifndef SLUICE_BACKEND_CUDA_MATVEC_CUH
#define SLUICE_BACKEND_CUDA_MATVEC_CUH

#include "backend/cuda/tiles.cuh"

enum {
    MATVEC_WARPS = 16,  /* in a block, at most */
    MATVEC_BLOCKS = 2,  /* of that size on a multiprocessor */
    MATVEC_VECTORS = 8, /* that a block multiplies at once, at most */
    STAGED_BYTES = 640, /* a span of one vector, ready for the tensor cores */
    FLOAT_WAYS = 2      /* warps that divide a row of a float matrix */
};

/* A set of matrices with one shape: a projection's heads, or one part of the picked experts. */
struct matvec_job {
    const uint8_t *data; /* of head 0; NULL for experts */
    int part;            /* for experts */
    quant_type type;
    int rows, cols, matrices;
    const float *x, *up;
    float clamp;
    int x_stride, head_stride;
    float *y;
    int y_stride;

    int first_block, blocks; /* in the grid, and for each matrix and pass */
    int ways;                /* warps that divide a row; a block's warps form sets of so many */
};

struct matvec_args {
    int jobs;
    matvec_job job[MAX_PROJECTIONS];
    int rows;       /* of the step */
    int vectors;    /* at a time */
    int passes;     /* over a projection, to cover all rows */
    int most_tiles; /* of a warp */
    int book_bytes, ring_bytes;
    const codebooks *books;

    /* For experts, where matrix m belongs to the m-th pick of the step. */
    const int32_t *picks;
    bool picks_ready; /* before the previous kernel ends */
    int used;
    const expert_address *table;
    expert_set deferred;
    step s;
};

/* Tiles in a warp's ring. Narrow formats are decoded more slowly than they arrive, so they must never wait.
 */
constexpr __host__ __device__ int ring_depth(quant_type type) {
    return tile_pitch(type) <= 144 ? 2 : 1;
}

/* After the codebook, each warp has its ring, its staged vectors, and its sums[tile][vector][row]. */
static inline __host__ __device__ int warp_shared_bytes(const matvec_args &a) {
    return a.ring_bytes + a.vectors * (STAGED_BYTES + a.most_tiles * TILE_ROWS * (int)sizeof(float));
}

void launch_matvec(cuda_backend *cuda, launch_shape shape, const matvec_args &a);

#endif

/* gemv.cuh - matrices times a few vectors: the launches behind the projections and experts of a decode
 * step.
 *
 *                |<------- a stripe: a span for each way ------->|
 *     a band  /  | warp 0 | warp 1 |   ...              | warp 7 | warp 0 | warp 1 | ...
 *             \  |        |        |   a tile: 16 rows  |        |        |        |
 *
 * The warps that divide a row are its ways, and a warp for each way makes a set. A block with several sets
 * has bands so many tiles high. It takes a run of bands. */
#ifndef SLUICE_OPS_CUDA_GEMV_CUH
#define SLUICE_OPS_CUDA_GEMV_CUH

#include "ops/cuda/tiles.cuh"

enum {
    FEW_WARPS = 8, /* that multiply in a block; one more fetches */
    MANY_WARPS = 16,
    MOST_WAYS = 8,
    MOST_SLOTS = 8,
    EXPERT_VECTORS = 4, /* the most that one reading of an expert serves */
    FLOAT_TILE_ROWS = 4,
    MOST_BOOK_WORDS = 12288
};

/* Shared memory begins with these, and the codebook follows. */
struct ring_barriers {
    phase_barrier filled[MOST_SLOTS], emptied[MOST_SLOTS];
};

/* How a job's matrices are cut up, and where the other parts lie in shared memory. */
struct gemv_layout {
    int warp_shift, way_shift; /* there are 2 to this power */
    int stripes, bands, band_rows;
    int row_bytes, stripe_bytes; /* the latter of one row */

    /* The ring. A slot holds one stripe of a band, or all. */
    int slots, slot_stripes, slot_bytes;
    int pitch; /* from row to row in a slot; if that is `row_bytes`, rows are copied together */
    int gap;   /* after every four rows that are copied together */

    int staged_stripes; /* of each vector, at a time */
    int summed_bands;   /* at a time, counting each once for each vector */
    int list_at, staged_at, sums_at, ring_at;
};

/* A set of matrices with one shape: a projection's heads, or one part of the picked experts. */
struct gemv_job {
    const uint8_t *data; /* of head 0; NULL for experts */
    int part;            /* for experts */
    quant_type type;
    int rows, cols;
    int matrices; /* for experts, the most that there can be */
    const float *x, *up;
    float clamp;
    int x_stride, head_stride;
    float *y;
    int y_stride;
    bool independent; /* of the previous kernel, so PDL lets it run beside that */

    int blocks; /* for each pass */
    gemv_layout layout;
};

struct gemv_args {
    int first_block[MAX_PROJECTIONS]; /* of each job; past the grid for those that there are not */
    int rows;                         /* of the step */
    int vectors;                      /* at a time; blockIdx.y counts the passes over a projection */
    bool fills_gently;                /* its ring, because it starts long before its input is ready */
    const codebooks *books;
    int jobs;
    gemv_job job[MAX_PROJECTIONS];

    /* For experts. A pair is row * used + pick. */
    const int32_t *expert_ids;
    bool ids_ready; /* before the previous kernel ends */
    int used;
    const expert_address *table;
    expert_set deferred;
    step s;
};

/* One reading of an expert's matrix. */
struct expert_reading {
    const uint8_t *data;
    uint64_t pairs;           /* that it serves, 16 bits each */
    int vectors, cost_before; /* see reading_cost() */
};

constexpr __host__ __device__ int tile_rows_of(quant_type type) {
    return is_float_type(type) ? (int)FLOAT_TILE_ROWS : (int)TILE_ROWS;
}

/* A span of one vector, ready to be multiplied. */
constexpr __host__ __device__ int staged_bytes(quant_type type) {
    return is_float_type(type) ? SPAN_COLS * (int)sizeof(float) : 640;
}

constexpr __host__ __device__ int book_entries(quant_type type) {
    return MAX_OF(codebook_of(type).bytes - (int)sizeof(uint4), 0) / (int)sizeof(uint32_t);
}

/* Of each entry: one for every bank, or as many as fit. */
constexpr __host__ __device__ int book_copies(quant_type type) {
    int copies = WARP;
    while (copies * book_entries(type) > MOST_BOOK_WORDS) copies /= 2;
    return copies;
}

/* a / b for numbers below 2^20, in a few instructions. */
DEVICE int small_quotient(int a, int b) {
    return (int)__fdividef((float)a + 0.5f, (float)b);
}

void launch_gemv(cuda_backend *cuda, launch_shape shape, const gemv_args &a);

#endif

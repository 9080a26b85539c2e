/* A vision tower's attention, as FlashAttention-2 does it. Limited by the tensor cores, so judge it in
 * TFLOP/s. Reference: cpu_full_attention().
 *
 * A block takes 128 queries of one head, and each of its warps keeps 32 of them in registers. All of the
 * head's keys and values flow past, in tiles of 64, through a ring of three buffers in shared memory:
 *
 *     copies   | tile 2 | tile 3 | tile 4 |
 *     warps    | tile 0 | tile 1 | tile 2 |      for each: S = Q K', the online softmax, O += P V
 *
 * Scores never leave the registers: two result fragments of S are laid out like one input fragment of P. With
 * two fragments of queries in a warp, each read of shared memory serves two products. */
#include "ops/cuda/collective.cuh"

enum {
    DIM = VISION_HEAD_DIM,
    QUERY_WARPS = 4,
    FRAGMENTS = 2, /* of 16 queries, in a warp */
    BLOCK_QUERIES = QUERY_WARPS * FRAGMENTS * 16,
    TILE_KEYS = 64,
    KEY_PITCH = 2 * DIM + 16, /* bytes; the eight rows that are read together fall in different banks */
    KEYS_BYTES = TILE_KEYS * KEY_PITCH,
    BUFFERS = 3,
    RING_BYTES = BUFFERS * 2 * KEYS_BYTES
};

static_assert(RING_BYTES <= 99 * 1024, "it runs on every GPU from sm_80 on");

constexpr float SCORE_TO_EXPONENT = FULL_ATTENTION_SCALE * 1.44269504f; /* the softmax is taken in base 2 */

struct full_attention_args {
    full_attention_op op;
    int rows;
};

/* A lane's share of 16 queries: rows g and g + 8. */
struct query_fragment {
    f16x2 q[DIM / 16][4];
    float out[DIM / 8][4];
    float largest[2], total[2]; /* `total` is of this lane's columns alone */
};

typedef float score_fragment[TILE_KEYS / 8][4];

DEVICE const uint16_t *head_of(const full_attention_op &op, const void *rows, int64_t row, int part) {
    return (const uint16_t *)rows + ((row * QKV_PARTS + part) * op.heads + blockIdx.y) * DIM;
}

DEVICE uint8_t *buffer_of(int tile) {
    return dynamic_shared() + tile % BUFFERS * 2 * KEYS_BYTES;
}

/* Keys past the last arrive as zeros. */
DEVICE void fetch_tile(const full_attention_op &op, int tile) {
    constexpr int LANES = DIM / 8, KEYS_AT_ONCE = QUERY_WARPS * WARP / LANES;
    const int col = threadIdx.x % LANES * 8;
#pragma unroll
    for (int i = 0; i < TILE_KEYS; i += KEYS_AT_ONCE) {
        const int key = i + threadIdx.x / LANES, patch = tile * TILE_KEYS + key;
        const uint16_t *from = head_of(op, op.all, min(patch, op.patches - 1), QKV_KEY) + col;
        uint8_t *to = buffer_of(tile) + key * KEY_PITCH + 2 * col;
        const int valid = patch < op.patches ? 16 : 0;
        async_copy(to, from, valid);
        async_copy(to + KEYS_BYTES, from + op.heads * DIM, valid);
    }
}

/* Rows past the last repeat it. */
DEVICE void load_queries(query_fragment &f, const full_attention_args &a, int first_row) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int row = min(first_row + lane_id() / 4 + 8 * h, a.rows - 1);
        const f16x2 *pairs = (const f16x2 *)head_of(a.op, a.op.queries, row, QKV_QUERY) + lane_id() % 4;
#pragma unroll
        for (int k = 0; k < DIM / 16; k++) f.q[k][h] = pairs[8 * k], f.q[k][2 + h] = pairs[8 * k + 4];
        f.largest[h] = -INFINITY;
    }
}

DEVICE void score_tile(score_fragment (&s)[FRAGMENTS], const query_fragment (&f)[FRAGMENTS],
                       const uint8_t *keys) {
    const uint8_t *own = keys + lane_id() % 8 * KEY_PITCH + lane_id() / 8 * 16;
#pragma unroll
    for (int k = 0; k < DIM / 16; k += 2)
#pragma unroll
        for (int j = 0; j < TILE_KEYS / 8; j++) {
            const uint4 b = load_tiles(own + 8 * j * KEY_PITCH + 32 * k);
#pragma unroll
            for (int m = 0; m < FRAGMENTS; m++) {
                const f16x2 *q = f[m].q[k], *next = f[m].q[k + 1];
                mma(s[m][j], q[0], q[1], q[2], q[3], b.x, b.y);
                mma(s[m][j], next[0], next[1], next[2], next[3], b.z, b.w);
            }
        }
}

DEVICE void mask_keys(score_fragment &s, int keys) {
#pragma unroll
    for (int j = 0; j < TILE_KEYS / 8; j++)
#pragma unroll
        for (int c = 0; c < 4; c++)
            if (8 * j + lane_id() % 4 * 2 + c % 2 >= keys) s[j][c] = -INFINITY;
}

/* Turns scores into weights relative to the largest score so far, and rescales the sums to match. */
DEVICE void update_softmax(score_fragment &s, query_fragment &f) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float largest = f.largest[h];
#pragma unroll
        for (int j = 0; j < TILE_KEYS / 8; j++) largest = fmaxf(largest, fmaxf(s[j][2 * h], s[j][2 * h + 1]));
        largest = warp_reduce<4>(largest, larger_value());
        const float rescale = quick_exp2((f.largest[h] - largest) * SCORE_TO_EXPONENT);
        const float offset = -largest * SCORE_TO_EXPONENT;
        f.largest[h] = largest;
        f.total[h] *= rescale;
#pragma unroll
        for (int c = 2 * h; c < 2 * h + 2; c++) {
#pragma unroll
            for (int j = 0; j < TILE_KEYS / 8; j++) {
                s[j][c] = quick_exp2(fmaf(s[j][c], SCORE_TO_EXPONENT, offset));
                f.total[h] += s[j][c];
            }
#pragma unroll
            for (int d = 0; d < DIM / 8; d++) f.out[d][c] *= rescale;
        }
    }
}

DEVICE void add_values_of_tile(query_fragment (&f)[FRAGMENTS], const score_fragment (&s)[FRAGMENTS],
                               const uint8_t *values) {
    const uint8_t *own = values + lane_id() % 16 * KEY_PITCH + lane_id() / 16 * 16;
#pragma unroll
    for (int j = 0; j < TILE_KEYS / 8; j += 2) {
        f16x2 p[FRAGMENTS][4];
#pragma unroll
        for (int m = 0; m < FRAGMENTS; m++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                p[m][i] = f16x2_pack(s[m][j + i / 2][i % 2 * 2], s[m][j + i / 2][i % 2 * 2 + 1]);
#pragma unroll
        for (int d = 0; d < DIM / 8; d += 2) {
            const uint4 b = load_tiles_transposed(own + 8 * j * KEY_PITCH + 16 * d);
#pragma unroll
            for (int m = 0; m < FRAGMENTS; m++) {
                mma(f[m].out[d], p[m][0], p[m][1], p[m][2], p[m][3], b.x, b.y);
                mma(f[m].out[d + 1], p[m][0], p[m][1], p[m][2], p[m][3], b.z, b.w);
            }
        }
    }
}

DEVICE void store_results(const query_fragment &f, const full_attention_args &a, int first_row) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int64_t row = first_row + lane_id() / 4 + 8 * h;
        const float scale = 1 / warp_sum<4>(f.total[h]);
        if (row >= a.rows) continue;
        float2 *out = (float2 *)(a.op.out + (row * a.op.heads + blockIdx.y) * DIM) + lane_id() % 4;
#pragma unroll
        for (int d = 0; d < DIM / 8; d++)
            out[4 * d] = make_float2(f.out[d][2 * h] * scale, f.out[d][2 * h + 1] * scale);
    }
}

static __global__ void __launch_bounds__(QUERY_WARPS *WARP, 2)
    full_attention_kernel(KERNEL_PARAMETERS(full_attention_args)) {
    begin_kernel(stamp);
    const int tiles = CEIL_DIV(a.op.patches, TILE_KEYS);
    const int first_row = blockIdx.x * BLOCK_QUERIES + warp_id() * FRAGMENTS * 16;
    for (int tile = 0; tile < BUFFERS - 1; tile++) {
        if (tile < tiles) fetch_tile(a.op, tile);
        async_commit();
    }
    query_fragment f[FRAGMENTS] = {};
#pragma unroll
    for (int m = 0; m < FRAGMENTS; m++) load_queries(f[m], a, first_row + 16 * m);

    for (int tile = 0; tile < tiles; tile++) {
        async_wait<BUFFERS - 2>();
        __syncthreads(); /* this tile has landed, and every warp has left the buffer that is filled next */
        if (tile + BUFFERS - 1 < tiles) fetch_tile(a.op, tile + BUFFERS - 1);
        async_commit();

        score_fragment s[FRAGMENTS] = {};
        score_tile(s, f, buffer_of(tile));
        if (tile == tiles - 1)
#pragma unroll
            for (int m = 0; m < FRAGMENTS; m++) mask_keys(s[m], a.op.patches - tile * TILE_KEYS);
#pragma unroll
        for (int m = 0; m < FRAGMENTS; m++) update_softmax(s[m], f[m]);
        add_values_of_tile(f, s, buffer_of(tile) + KEYS_BYTES);
    }
#pragma unroll
    for (int m = 0; m < FRAGMENTS; m++) store_results(f[m], a, first_row + 16 * m);
}

void cuda_full_attention(backend *be, const step *s, const full_attention_op *op) {
    assert(op->type == QUANT_F16);
    const launch_shape shape = {dim3(CEIL_DIV(s->rows, BLOCK_QUERIES), op->heads), QUERY_WARPS * WARP,
                                RING_BYTES};
    launch(cuda_of(be), full_attention_kernel, shape, full_attention_args{*op, s->rows});
}

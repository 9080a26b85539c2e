/* F32 matrices times many vectors, in f32: the router and the indexer's head weights, where rounding would
 * change discrete choices. Limited by reading shared memory, so a thread makes as many sums as it has
 * registers for: 8 rows of 8 vectors. A warp thus covers the block's 32 rows of 64 vectors, and the warps
 * divide the columns. */
#include "ops/cuda/collective.cuh"
#include "ops/cuda/matmul.cuh"

enum {
    OWN = 8,
    BLOCK_ROWS = 4 * OWN,
    BLOCK_VECTORS = 8 * OWN,
    WARPS = 8,
    THREADS = WARPS * WARP,
    WARP_COLS = 8,
    STEP_COLS = WARPS * WARP_COLS,
    PITCH = STEP_COLS + 4,
    READ_ROWS = 4 * THREADS / STEP_COLS /* at a time, four columns to a thread */
};

struct matmul_f32_args {
    projection job;
    int vectors;
};

/* A step's columns of the block's rows, and then of its vectors. */
typedef float step_tile[BLOCK_ROWS + BLOCK_VECTORS][PITCH];
typedef float4 step_share[(BLOCK_ROWS + BLOCK_VECTORS) / READ_ROWS];

DEVICE void read_step(step_share &share, const matmul_f32_args &a, int head_offset, int first_col) {
    const projection &job = a.job;
    const int first_row = blockIdx.x * BLOCK_ROWS, own = threadIdx.x / (STEP_COLS / 4),
              col = first_col + threadIdx.x % (STEP_COLS / 4) * 4;
    for (float4 &four : share) four = splat4(0);
    if (col >= job.w.cols) return;
#pragma unroll
    for (int i = 0; i < BLOCK_ROWS; i += READ_ROWS)
        share[i / READ_ROWS] = load4((const float *)job.w.data +
                                     (int64_t)min(first_row + own + i, job.w.rows - 1) * job.w.cols + col);
#pragma unroll
    for (int i = 0; i < BLOCK_VECTORS; i += READ_ROWS) {
        const int vector = min((int)blockIdx.y * BLOCK_VECTORS + own + i, a.vectors - 1);
        const int64_t at = (int64_t)vector * job.x_stride + head_offset + col;
        share[(BLOCK_ROWS + i) / READ_ROWS] =
            job.up ? swiglu4(load4(job.x + at), load4(job.up + at), job.clamp) : load4(job.x + at);
    }
}

/* sum[v][r] is of vector 8v + lane / 4 and row 4r + lane % 4. */
DEVICE void multiply_step(float (&sum)[OWN][OWN], const step_tile &tile) {
#pragma unroll
    for (int k = 0; k < WARP_COLS; k += 4) {
        const int col = warp_id() * WARP_COLS + k;
        float4 w[OWN];
#pragma unroll
        for (int r = 0; r < OWN; r++) w[r] = load4(&tile[4 * r + lane_id() % 4][col]);
#pragma unroll
        for (int v = 0; v < OWN; v++) {
            const float4 x = load4(&tile[BLOCK_ROWS + 8 * v + lane_id() / 4][col]);
#pragma unroll
            for (int r = 0; r < OWN; r++) sum[v][r] = dot4(w[r], x, sum[v][r]);
        }
    }
}

/* Adds up the warps' sums, eight vectors at a time: then a warp has a vector, and a lane a row. */
DEVICE void store_sums(const matmul_f32_args &a, const float (&sum)[OWN][OWN], step_tile &tile) {
    static_assert(WARPS == 8 && BLOCK_ROWS == (int)WARP && 8 * WARPS <= BLOCK_ROWS + BLOCK_VECTORS,
                  "as they are dealt");
    const int row = blockIdx.x * BLOCK_ROWS + lane_id();
#pragma unroll
    for (int v = 0; v < OWN; v++) {
#pragma unroll
        for (int r = 0; r < OWN; r++) tile[8 * warp_id() + lane_id() / 4][4 * r + lane_id() % 4] = sum[v][r];
        __syncthreads();
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) total += tile[8 * warp + warp_id()][lane_id()];
        const int vector = blockIdx.y * BLOCK_VECTORS + 8 * v + warp_id();
        if (row < a.job.w.rows && vector < a.vectors) a.job.y[(int64_t)vector * a.job.w.rows + row] = total;
        __syncthreads();
    }
}

/* The next step waits in registers while this one is multiplied. */
static __global__ void __launch_bounds__(THREADS) matmul_f32_kernel(KERNEL_PARAMETERS(matmul_f32_args)) {
    __shared__ __align__(16) step_tile tile;
    begin_kernel(stamp);
    const projection &job = a.job;
    const int head_offset =
        job.heads > 1 ? blockIdx.x * BLOCK_ROWS / (job.w.rows / job.heads) * job.head_stride : 0;
    step_share next;
    read_step(next, a, head_offset, 0);
    float sum[OWN][OWN] = {};
    for (int col = 0; col < job.w.cols; col += STEP_COLS) {
#pragma unroll
        for (int i = 0; i < BLOCK_ROWS + BLOCK_VECTORS; i += READ_ROWS)
            store4(&tile[i + threadIdx.x / (STEP_COLS / 4)][threadIdx.x % (STEP_COLS / 4) * 4],
                   next[i / READ_ROWS]);
        __syncthreads();
        read_step(next, a, head_offset, col + STEP_COLS);
        multiply_step(sum, tile);
        __syncthreads();
    }
    store_sums(a, sum, tile);
}

void matmul_f32(cuda_backend *cuda, const projection &job, int rows) {
    const dim3 blocks(CEIL_DIV(job.w.rows, BLOCK_ROWS), CEIL_DIV(rows, BLOCK_VECTORS));
    launch(cuda, matmul_f32_kernel, {blocks, THREADS, 0}, matmul_f32_args{job, rows});
}

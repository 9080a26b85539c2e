/* F32 matrices times many vectors, in f32: the router and the indexer's head weights, where rounding would
 * change discrete choices. A block makes 32 rows of 64 vectors, and a thread 4 of 4. */
#include "backend/cuda/collective.cuh"
#include "backend/cuda/matmul.cuh"

enum { BLOCK_ROWS = 32, BLOCK_VECTORS = 64, STEP_COLS = WIDTH_STEP, THREADS = 128, PITCH = STEP_COLS + 4 };

struct matmul_f32_args {
    projection job;
    int vectors;
};

static __global__ void __launch_bounds__(THREADS) matmul_f32_kernel(KERNEL_PARAMETERS(matmul_f32_args)) {
    __shared__ __align__(16) float w_tile[BLOCK_ROWS][PITCH], x_tile[BLOCK_VECTORS][PITCH];
    begin_kernel(stamp);
    const projection &job = a.job;
    const int first_row = blockIdx.x * BLOCK_ROWS, first_vector = blockIdx.y * BLOCK_VECTORS;
    const int head_offset = job.heads > 1 ? first_row / (job.w.rows / job.heads) * job.head_stride : 0;
    /* Of four neighbouring lanes, two read the same weights and two the same vectors: such reads cost half.
     */
    const int across = threadIdx.x / 2 % 8 / 2 * 2 + threadIdx.x % 2,
              down = threadIdx.x / 16 * 2 + threadIdx.x / 2 % 2;

    /* The next columns wait in registers while these are multiplied. */
    float4 w_next[BLOCK_ROWS / 16], x_next[BLOCK_VECTORS / 16];
    const auto read_columns = [&](int col) {
#pragma unroll
        for (int i = 0; i < BLOCK_ROWS / 16; i++)
            w_next[i] = load4((const float *)job.w.data +
                              (int64_t)min(first_row + down + 16 * i, job.w.rows - 1) * job.w.cols + col);
#pragma unroll
        for (int i = 0; i < BLOCK_VECTORS / 16; i++) {
            const int64_t at =
                (int64_t)min(first_vector + down + 16 * i, a.vectors - 1) * job.x_stride + head_offset + col;
            x_next[i] =
                job.up ? swiglu4(load4(job.x + at), load4(job.up + at), job.clamp) : load4(job.x + at);
        }
    };
    read_columns(4 * across);

    float sum[4][4] = {};
    for (int col = 0; col < job.w.cols; col += STEP_COLS) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < BLOCK_ROWS / 16; i++) store4(&w_tile[down + 16 * i][4 * across], w_next[i]);
#pragma unroll
        for (int i = 0; i < BLOCK_VECTORS / 16; i++) store4(&x_tile[down + 16 * i][4 * across], x_next[i]);
        __syncthreads();
        if (col + STEP_COLS < job.w.cols) read_columns(col + STEP_COLS + 4 * across);
#pragma unroll
        for (int k = 0; k < STEP_COLS; k += 4)
#pragma unroll
            for (int v = 0; v < 4; v++)
#pragma unroll
                for (int r = 0; r < 4; r++)
                    sum[v][r] =
                        dot4(load4(&w_tile[across + 8 * r][k]), load4(&x_tile[down + 16 * v][k]), sum[v][r]);
    }
#pragma unroll
    for (int v = 0; v < 4; v++)
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const int row = first_row + across + 8 * r, vector = first_vector + down + 16 * v;
            if (row < job.w.rows && vector < a.vectors) job.y[(int64_t)vector * job.w.rows + row] = sum[v][r];
        }
}

void matmul_f32(cuda_backend *cuda, const projection &job, int rows) {
    const dim3 blocks(CEIL_DIV(job.w.rows, BLOCK_ROWS), CEIL_DIV(rows, BLOCK_VECTORS));
    launch(cuda, matmul_f32_kernel, {blocks, THREADS, 0}, matmul_f32_args{job, rows});
}

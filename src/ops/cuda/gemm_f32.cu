/* F32 matrices times vectors, in f32: the router and the indexer's head weights, where rounding would change
 * discrete choices. A thread makes the sums of OWN rows and OWN vectors, so a warp covers the block's 4 * OWN
 * rows and 8 * OWN vectors, and the warps divide the columns.
 *
 * With many vectors it is limited by reading shared memory, so OWN is 8, as many as there are registers for.
 * With few it is limited by latency, and a smaller OWN gives more blocks, with fewer and longer K tiles. A
 * warp always takes the same 8 of every 64 columns, so OWN changes no bit of a result. */
#include "ops/cuda/collective.cuh"
#include "ops/cuda/gemm.cuh"

enum {
    MOST_OWN = 8,
    WARPS = 8,
    THREADS = WARPS * WARP,
    WARP_COLS = 8,
    THREAD_LOADS = 6 /* of four columns each, for a K tile */
};

struct gemm_f32_args {
    projection job;
    int vectors;
};

/* A K tile of the block's rows, and then of its vectors. */
template <int OWN>
struct f32_tile {
    static constexpr int ROWS = 4 * OWN, VECTORS = 8 * OWN, COLS = WARPS * WARP_COLS * MOST_OWN / OWN;
    static constexpr int LOADED_ROWS = 4 * THREADS / COLS; /* at a time */
    static_assert(THREAD_LOADS * LOADED_ROWS == ROWS + VECTORS && ROWS % LOADED_ROWS == 0,
                  "as they are dealt");
    float value[ROWS + VECTORS][COLS + 4];
};

template <int OWN>
DEVICE void load_tile(float4 (&share)[THREAD_LOADS], const gemm_f32_args &a, int head_offset, int first_col) {
    typedef f32_tile<OWN> tile;
    const projection &job = a.job;
    const int first_row = blockIdx.x * tile::ROWS, own = threadIdx.x / (tile::COLS / 4),
              col = first_col + threadIdx.x % (tile::COLS / 4) * 4;
    for (float4 &four : share) four = splat4(0);
    if (col >= job.w.cols) return;
#pragma unroll
    for (int i = 0; i < tile::ROWS; i += tile::LOADED_ROWS)
        share[i / tile::LOADED_ROWS] = load4(
            (const float *)job.w.data + (int64_t)min(first_row + own + i, job.w.rows - 1) * job.w.cols + col);
#pragma unroll
    for (int i = 0; i < tile::VECTORS; i += tile::LOADED_ROWS) {
        const int vector = min((int)blockIdx.y * tile::VECTORS + own + i, a.vectors - 1);
        const int64_t at = (int64_t)vector * job.x_stride + head_offset + col;
        share[(tile::ROWS + i) / tile::LOADED_ROWS] =
            job.up ? swiglu4(load4(job.x + at), load4(job.up + at), job.clamp) : load4(job.x + at);
    }
}

/* sum[v][r] is of vector 8v + lane / 4 and row 4r + lane % 4. */
template <int OWN>
DEVICE void multiply_tile(float (&sum)[OWN][OWN], const f32_tile<OWN> &tile) {
#pragma unroll
    for (int k = 0; k < tile.COLS / WARPS; k += 4) {
        const int col = (k / WARP_COLS * WARPS + warp_id()) * WARP_COLS + k % WARP_COLS;
        float4 w[OWN];
#pragma unroll
        for (int r = 0; r < OWN; r++) w[r] = load4(&tile.value[4 * r + lane_id() % 4][col]);
#pragma unroll
        for (int v = 0; v < OWN; v++) {
            const float4 x = load4(&tile.value[tile.ROWS + 8 * v + lane_id() / 4][col]);
#pragma unroll
            for (int r = 0; r < OWN; r++) sum[v][r] = dot4(w[r], x, sum[v][r]);
        }
    }
}

/* Adds up the warps' sums, eight vectors at a time: then a warp has a vector, and a lane a row. */
template <int OWN>
DEVICE void store_sums(const gemm_f32_args &a, const float (&sum)[OWN][OWN], f32_tile<OWN> &tile) {
    typedef float warp_sums[WARPS][8][WARP + 4]; /* by warp, vector and row */
    static_assert(WARPS == 8 && sizeof(warp_sums) <= sizeof tile, "as they are dealt");
    warp_sums &parts = *(warp_sums *)tile.value;
    const int row = blockIdx.x * tile.ROWS + lane_id();
#pragma unroll
    for (int v = 0; v < OWN; v++) {
#pragma unroll
        for (int r = 0; r < OWN; r++) parts[warp_id()][lane_id() / 4][4 * r + lane_id() % 4] = sum[v][r];
        __syncthreads();
        const int vector = blockIdx.y * tile.VECTORS + 8 * v + warp_id();
        if (lane_id() < tile.ROWS && row < a.job.w.rows && vector < a.vectors) {
            float total = 0;
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++) total += parts[warp][warp_id()][lane_id()];
            a.job.y[(int64_t)vector * a.job.w.rows + row] = total;
        }
        __syncthreads();
    }
}

/* The next K tile waits in registers while this one is multiplied. */
template <int OWN>
static __global__ void __launch_bounds__(THREADS) gemm_f32_kernel(KERNEL_PARAMETERS(gemm_f32_args)) {
    __shared__ __align__(16) f32_tile<OWN> tile;
    begin_kernel(stamp);
    const projection &job = a.job;
    const int head_offset =
        job.heads > 1 ? blockIdx.x * tile.ROWS / (job.w.rows / job.heads) * job.head_stride : 0;
    float4 next[THREAD_LOADS];
    load_tile<OWN>(next, a, head_offset, 0);
    float sum[OWN][OWN] = {};
    for (int col = 0; col < job.w.cols; col += tile.COLS) {
#pragma unroll
        for (int i = 0; i < THREAD_LOADS; i++)
            store4(&tile.value[i * tile.LOADED_ROWS + threadIdx.x / (tile.COLS / 4)]
                              [threadIdx.x % (tile.COLS / 4) * 4],
                   next[i]);
        __syncthreads();
        load_tile<OWN>(next, a, head_offset, col + tile.COLS);
        multiply_tile(sum, tile);
        __syncthreads();
    }
    store_sums(a, sum, tile);
}

/* Takes the largest tile that still leaves no multiprocessor idle for long. */
template <int OWN>
static void launch_f32(cuda_backend *cuda, const gemm_f32_args &a) {
    const dim3 blocks(CEIL_DIV(a.job.w.rows, f32_tile<OWN>::ROWS),
                      CEIL_DIV(a.vectors, f32_tile<OWN>::VECTORS));
    if constexpr (OWN > 1)
        if (4 * (int64_t)blocks.x * blocks.y < 5 * cuda->gpu->multiprocessors)
            return launch_f32<OWN / 2>(cuda, a);
    launch(cuda, gemm_f32_kernel<OWN>, {blocks, THREADS, 0}, a);
}

void gemm_f32(cuda_backend *cuda, const projection &job, int rows) {
    launch_f32<MOST_OWN>(cuda, {job, rows});
}

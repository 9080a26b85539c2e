/* Quantised matrices times many vectors. Limited by arithmetic and by shared memory, so judge it in FLOP/s.
 *
 * A block multiplies 128 rows by up to 64 vectors. The weights are the left operand, so each warp decodes
 * its own 32 rows straight into registers, and a task with few vectors skips the unused products. Every
 * result is one sum in column order, so it does not depend on how the vectors were divided. */
#include "backend/cuda/matmul.cuh"

#include "backend/cuda/tiles.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * WARP,
    WARP_TILES = 2,
    BLOCK_ROWS = WARPS * WARP_TILES * TILE_ROWS,
    TASK_VECTORS = 64,
    STAGE_PIECES = 16, /* of each vector: half a span */
    STAGE_BYTES = TASK_VECTORS * STAGE_PIECES * 16
};

struct matmul_args {
    matmul_job job;
    const codebooks *books;
};

/* Narrow types keep a second span in flight. For wide ones that would cost a resident block. */
constexpr __host__ __device__ int weight_slots(quant_type type) {
    return tile_pitch(type) <= 144 ? 2 : 1;
}

constexpr __host__ __device__ int shared_bytes(quant_type type) {
    return 2 * STAGE_BYTES + weight_slots(type) * WARPS * WARP_TILES * tile_bytes(type) +
           codebook_of(type).bytes;
}

/* Pieces are shuffled within a vector's row, so that eight vectors' same piece fall in different banks. */
DEVICE int staged_offset(int vector, int piece) {
    return (vector * STAGE_PIECES + (piece ^ vector % 8)) * 16;
}

struct block_task {
    const void *data;
    int first_row, count;
    const int *x_vector; /* [TASK_VECTORS], in shared memory */
};

/* Starts copying half-span `stage` of the task's vectors, in sixteens. */
DEVICE void fetch_vectors(const packed_vectors &x, const block_task &task, int stage) {
    const int piece = threadIdx.x % STAGE_PIECES;
    uint8_t *staged = dynamic_shared() + stage % 2 * STAGE_BYTES;
    for (int v = threadIdx.x / STAGE_PIECES; v < ROUND_UP(task.count, 16); v += THREADS / STAGE_PIECES)
        async_copy(staged + staged_offset(v, piece),
                   x.pieces + ((int64_t)task.x_vector[v] * x.spans * 2 + stage) * STAGE_PIECES + piece, 16);
}

typedef float accumulators[WARP_TILES][TASK_VECTORS / 8][4];

template <quant_type TYPE>
DEVICE void multiply(const matmul_args &a, const block_task &task, accumulators &c) {
    constexpr int SLOTS = weight_slots(TYPE), TILE_BYTES = tile_bytes(TYPE),
                  SLOT_BYTES = WARP_TILES * TILE_BYTES;
    const tiled_matrix<TYPE> w(task.data, a.job.w.rows, a.job.w.cols);
    const int lane = lane_id(), g = lane / 4, spans = a.job.x.spans,
              first_row = task.first_row + warp_id() * WARP_TILES * TILE_ROWS;
    uint8_t *slots = dynamic_shared() + 2 * STAGE_BYTES + warp_id() * SLOTS * SLOT_BYTES;
    uint8_t *book = dynamic_shared() + 2 * STAGE_BYTES + WARPS * SLOTS * SLOT_BYTES;
    const auto fetch_weights = [&](int span) {
#pragma unroll 1
        for (int m = 0; m < WARP_TILES && span < spans; m++)
            w.fetch(slots + span % SLOTS * SLOT_BYTES + m * TILE_BYTES, first_row + m * TILE_ROWS, span);
    };
    fetch_codebook(book, a.books, codebook_of(TYPE));
    fetch_weights(0);
    fetch_vectors(a.job.x, task, 0);
    async_commit();

    for (int span = 0; span < spans; span++) {
        const uint8_t *tiles = slots + span % SLOTS * SLOT_BYTES;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            async_wait<0>();
            __syncthreads();
            const group<TYPE> rows[WARP_TILES][2] = {
                {w.group_of(tiles, first_row, span, g, h, book),
                 w.group_of(tiles, first_row, span, g + 8, h, book)},
                {w.group_of(tiles + TILE_BYTES, first_row + TILE_ROWS, span, g, h, book),
                 w.group_of(tiles + TILE_BYTES, first_row + TILE_ROWS, span, g + 8, h, book)}};
            /* A span's last groups are in registers now, so even a single slot is free again. */
            __syncwarp();
            if (h == (SLOTS == 1 ? 1 : 0)) fetch_weights(span + 1);
            if (2 * span + h + 1 < 2 * spans) fetch_vectors(a.job.x, task, 2 * span + h + 1);
            async_commit();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint4 u[WARP_TILES], l[WARP_TILES];
#pragma unroll
                for (int m = 0; m < WARP_TILES; m++) u[m] = rows[m][0].eight(i), l[m] = rows[m][1].eight(i);
#pragma unroll
                for (int n = 0; n < TASK_VECTORS / 8; n++) {
                    if (n % 2 == 0 && 8 * n >= task.count) break;
                    const uint4 x = load_tiles(dynamic_shared() + h * STAGE_BYTES +
                                               staged_offset(8 * n + lane % 8, 4 * i + lane / 8));
#pragma unroll
                    for (int m = 0; m < WARP_TILES; m++)
                        mma(c[m][n], u[m].x, l[m].x, u[m].y, l[m].y, x.x, x.y);
#pragma unroll
                    for (int m = 0; m < WARP_TILES; m++)
                        mma(c[m][n], u[m].z, l[m].z, u[m].w, l[m].w, x.z, x.w);
                }
            }
        }
    }
}

template <quant_type TYPE>
static __global__ void __launch_bounds__(THREADS, 3) matmul_kernel(KERNEL_PARAMETERS(matmul_args)) {
    __shared__ int x_vector[TASK_VECTORS], y_row[TASK_VECTORS];
    begin_kernel(stamp);
    const matmul_job &job = a.job;
    block_task task = {job.w.data, (int)blockIdx.x * BLOCK_ROWS, 0, x_vector};
    int first = blockIdx.y * TASK_VECTORS;
    if (job.table) {
        if ((int)blockIdx.y >= *job.groups.task_count) return;
        const expert_task picked = job.groups.tasks[blockIdx.y];
        task.data = job.table[picked.expert].part[job.part];
        task.count = picked.count;
        first = picked.first;
    } else {
        task.count = min((int)TASK_VECTORS, job.vectors - first);
    }
    if (threadIdx.x < TASK_VECTORS) {
        const int v = first + min((int)threadIdx.x, task.count - 1),
                  row = job.table ? job.groups.pairs[v] : v;
        y_row[threadIdx.x] = row;
        x_vector[threadIdx.x] = job.table ? row / job.pairs_per_vector
                                          : row * job.heads + task.first_row / (job.w.rows / job.heads);
    }
    __syncthreads();

    accumulators c = {};
    multiply<TYPE>(a, task, c);

    const int first_row = task.first_row + warp_id() * WARP_TILES * TILE_ROWS + lane_id() / 4;
#pragma unroll
    for (int n = 0; n < TASK_VECTORS / 8; n++)
#pragma unroll
        for (int k = 0; k < 2; k++) {
            const int v = 8 * n + lane_id() % 4 * 2 + k;
            if (v >= task.count) continue;
            const float restore = job.x.restore[x_vector[v]];
            float *y = job.y + (int64_t)y_row[v] * job.w.rows;
#pragma unroll
            for (int r = 0; r < 2 * WARP_TILES; r++)
                if (first_row + 8 * r < job.w.rows)
                    y[first_row + 8 * r] = c[r / 2][n][r % 2 * 2 + k] * restore;
        }
}

int matmul_task_vectors(const cuda_backend *) {
    return TASK_VECTORS;
}

void matmul(cuda_backend *cuda, const matmul_job &job) {
    const dim3 blocks(CEIL_DIV(job.w.rows, BLOCK_ROWS),
                      job.table ? job.most_tasks : CEIL_DIV(job.vectors, TASK_VECTORS));
    const launch_shape shape = {blocks, THREADS, shared_bytes(job.w.type)};
    const matmul_args args = {job, cuda->books};
    switch (job.w.type) {
#define LAUNCH(name, id, weights, bytes)                                                                     \
    case QUANT_##name: return launch(cuda, matmul_kernel<QUANT_##name>, shape, args);
        QUANT_TYPES(LAUNCH)
#undef LAUNCH
    }
}

/* Matrices times many vectors, on any GPU. Limited by arithmetic and by shared memory: judge it in FLOP/s.
 *
 * A block multiplies 128 rows by up to 64 vectors. The weights are the left operand, so each warp decodes
 * its own 32 rows straight into registers, and a task with few vectors skips the unused products. Every
 * result is one sum in column order, so it does not depend on how the vectors were divided. */
#include "ops/cuda/gemm_task.cuh"

enum {
    WARPS = 4,
    THREADS = WARPS * WARP,
    WARP_TILES = 2,
    BLOCK_ROWS = WARPS * WARP_TILES * TILE_ROWS,
    BLOCK_VECTORS = 64,
    STAGE_PIECES = 16, /* of each vector, in shared memory at a time: half a span */
    STAGE_BYTES = BLOCK_VECTORS * STAGE_PIECES * 16
};

constexpr int shared_bytes(quant_type type) {
    return 2 * STAGE_BYTES + WARPS * WARP_TILES * tile_bytes(type) + codebook_of(type).bytes;
}

/* Pieces are shuffled within a vector's row, so that eight vectors' same piece fall in different banks. */
DEVICE int staged_offset(int vector, int piece) {
    return (vector * STAGE_PIECES + (piece ^ vector % 8)) * 16;
}

/* Starts copying half-span `stage` of the task's vectors, in sixteens. */
DEVICE void fetch_vectors(const packed_vectors &x, const task_vectors &vectors, int count, int stage) {
    const int piece = threadIdx.x % STAGE_PIECES;
    uint8_t *staged = dynamic_shared() + stage % 2 * STAGE_BYTES;
#pragma unroll 2
    for (int v = threadIdx.x / STAGE_PIECES; v < ROUND_UP(count, 16); v += THREADS / STAGE_PIECES)
        async_copy(staged + staged_offset(v, piece),
                   x.pieces + (vectors.first_piece[v] + stage * STAGE_PIECES + piece));
}

typedef float accumulators[WARP_TILES][BLOCK_VECTORS / 8][4];

template <quant_type TYPE>
DEVICE void multiply(const gemm_batch &a, const block_task &task, const task_vectors &vectors, int first_row,
                     accumulators &c) {
    constexpr int TILE_BYTES = tile_bytes(TYPE);
    const tiled_rows<TYPE> w(task.w.data, first_row, task.w.rows, task.w.cols);
    const int lane = lane_id(), spans = a.x.spans;
    uint8_t *tiles = dynamic_shared() + 2 * STAGE_BYTES + warp_id() * WARP_TILES * TILE_BYTES;
    uint8_t *book = dynamic_shared() + 2 * STAGE_BYTES + WARPS * WARP_TILES * TILE_BYTES;
    const auto fetch_weights = [&](int span) {
#pragma unroll 1
        for (int m = 0; m < WARP_TILES && span < spans; m++)
            w.fetch(tiles + m * TILE_BYTES, m * TILE_ROWS, span);
    };
    fetch_codebook(book, a.books, codebook_of(TYPE));
    fetch_weights(0);
    fetch_vectors(a.x, vectors, task.count, 0);
    async_commit();

    for (int span = 0; span < spans; span++)
#pragma unroll
        for (int h = 0; h < 2; h++) {
            async_wait<0>();
            __syncthreads();
            const auto halves = [&](int m, bool lower) {
                return w.halves_of(tiles + m * TILE_BYTES, m * TILE_ROWS, span, lower, h, book);
            };
            const half_group<TYPE> rows[WARP_TILES][2] = {{halves(0, false), halves(0, true)},
                                                          {halves(1, false), halves(1, true)}};
            __syncwarp();
            if (h == 1) fetch_weights(span + 1); /* the span's last groups are in registers now */
            if (h == 0 || span + 1 < spans) fetch_vectors(a.x, vectors, task.count, 2 * span + h + 1);
            async_commit();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint4 u[WARP_TILES], l[WARP_TILES];
#pragma unroll
                for (int m = 0; m < WARP_TILES; m++) u[m] = rows[m][0].eight(i), l[m] = rows[m][1].eight(i);
#pragma unroll
                for (int n = 0; n < BLOCK_VECTORS / 8; n++) {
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

static __global__ void __launch_bounds__(THREADS, 3) gemm_kernel(KERNEL_PARAMETERS(gemm_batch)) {
    __shared__ task_vectors vectors;
    begin_kernel(stamp);
    const block_place place = {(int)blockIdx.x,
                               (int)(blockIdx.y * TASK_VECTORS + blockIdx.z * BLOCK_VECTORS)};
    const block_task task = find_task(a, place, BLOCK_ROWS, BLOCK_VECTORS, vectors);
    if (task.count <= 0) return;
    const int first_row = task.first_row + warp_id() * WARP_TILES * TILE_ROWS;
    accumulators c = {};
    visit_type(task.w.type,
               [&](auto type) { multiply<decltype(type)::value>(a, task, vectors, first_row, c); });
#pragma unroll
    for (int m = 0; m < WARP_TILES; m++) store_tile(task, vectors, first_row + m * TILE_ROWS, c[m]);
}

void gemm(cuda_backend *cuda, const gemm_batch &batch) {
    if (gemm_f16(cuda, batch)) return;
#ifdef SLUICE_HOPPER
    if (cuda->gpu->is_hopper && gemm_hopper(cuda, batch)) return;
#endif
    gemm_batch a = batch;
    launch_shape shape = {lay_out_blocks(cuda, a, BLOCK_ROWS), THREADS, 0};
    shape.blocks.z = TASK_VECTORS / BLOCK_VECTORS;
    for (int j = 0; j < a.jobs; j++)
        shape.shared_bytes = MAX_OF(shape.shared_bytes, shared_bytes(a.job[j].w.type));
    launch(cuda, gemm_kernel, shape, a);
}

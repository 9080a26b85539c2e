/* Quantised matrices times many vectors, on Hopper. Limited by the tensor cores: judge it in FLOP/s.
 *
 * A block multiplies 256 rows by a whole task. As in the portable kernel, each warp decodes its own rows into
 * registers. Here the products run in the background, so it decodes the next weights meanwhile, and the
 * vectors never pass through registers. Where multiprocessors would be idle, two or four blocks share a task.
 */
#include "ops/cuda/hopper/wgmma.cuh"
#include "ops/cuda/matmul_task.cuh"

enum {
    WARPS = 16,
    THREADS = WARPS * WARP,
    BLOCK_ROWS = WARPS * TILE_ROWS,
    FEWEST_VECTORS = 32,             /* of a product; a block takes the narrowest that will do */
    HALF_STAGE = TASK_VECTORS * 128, /* bytes: eight pieces of every vector */
    STAGE_BYTES = 2 * HALF_STAGE,
    STAGES = 3, /* one arriving, one in use, and one that the last product may still be reading */
    ALIGNMENT = 1024,
    FEWEST_SPANS = 3 /* below this the time goes to storing results, which smaller blocks overlap better */
};

constexpr int shared_bytes(quant_type type) {
    return ALIGNMENT + STAGES * STAGE_BYTES + WARPS * tile_bytes(type) + codebook_of(type).bytes;
}

template <quant_type TYPE, int VECTORS>
DEVICE void multiply(const matmul_batch &a, const block_task &task, const task_vectors &vectors,
                     int first_row, float (&c)[VECTORS / 8][4]) {
    constexpr int AT_ONCE = THREADS / STAGE_PIECES; /* vectors that the block copies */
    const tiled_rows<TYPE> w(task.data, first_row, task.job->w.rows, task.job->w.cols);
    uint8_t *stages = dynamic_shared() + (0 - shared_address(dynamic_shared())) % ALIGNMENT;
    uint8_t *tile = stages + STAGES * STAGE_BYTES + warp_id() * tile_bytes(TYPE),
            *book = stages + STAGES * STAGE_BYTES + WARPS * tile_bytes(TYPE);

    const int piece = threadIdx.x % STAGE_PIECES, vector = threadIdx.x / STAGE_PIECES, spans = a.x.spans;
    const auto fetch_vectors = [&](int stage, int buffer) {
        uint8_t *to =
            stages + buffer * STAGE_BYTES + piece / 8 * HALF_STAGE + vector * 128 + (piece ^ vector) % 8 * 16;
#pragma unroll
        for (int v = 0; v < VECTORS; v += AT_ONCE)
            if (vector + v < task.count)
                async_copy(to + v * 128,
                           a.x.pieces + (vectors.first_piece[vector + v] + stage * STAGE_PIECES + piece));
    };
    fetch_codebook(book, a.books, codebook_of(TYPE));
    w.fetch(tile, 0, 0);
    fetch_vectors(0, 0);
    async_commit();

    int buffer = 0;
    for (int span = 0; span < spans; span++)
#pragma unroll
        for (int h = 0; h < 2; h++) {
            async_wait<0>();
            publish_to_wgmma();
            __syncthreads();
            const uint64_t x = describe_vectors(stages + buffer * STAGE_BYTES);
            const half_group<TYPE> upper = w.halves_of(tile, 0, span, false, h, book),
                                   lower = w.halves_of(tile, 0, span, true, h, book);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint4 u = upper.eight(i), l = lower.eight(i);
                const uint64_t columns = x + (i / 2 * HALF_STAGE + i % 2 * 64) / 16;
                wgmma_fence();
                wgmma(c, u.x, l.x, u.y, l.y, columns);
                wgmma(c, u.z, l.z, u.w, l.w, columns + 2);
                wgmma_commit();
                if (i == 0) { /* the tensor cores have work, so now is the time for copies */
                    buffer = buffer + 1 == STAGES ? 0 : buffer + 1;
                    __syncwarp();
                    if (h == 0 || span + 1 < spans) fetch_vectors(2 * span + h + 1, buffer);
                    if (h == 0 && span + 1 < spans) w.prefetch(0, span + 1);
                    if (h == 1 && span + 1 < spans) w.fetch(tile, 0, span + 1);
                    async_commit();
                }
                wgmma_wait<1>();
            }
        }
    wgmma_wait<0>();
    pin_accumulators(c);
}

template <int VECTORS>
DEVICE void run_task(const matmul_batch &a, const block_task &task, const task_vectors &vectors) {
    const int first_row = task.first_row + warp_id() * TILE_ROWS;
    float c[VECTORS / 8][4] = {};
    pin_accumulators(c);
    visit_type(task.job->w.type, [&](auto type) {
        if constexpr (!is_float_type(decltype(type)::value))
            multiply<decltype(type)::value, VECTORS>(a, task, vectors, first_row, c);
    });
    store_tile(task, vectors, first_row, c);
}

static __global__ void __launch_bounds__(THREADS, 1) matmul_hopper_kernel(KERNEL_PARAMETERS(matmul_batch)) {
    __shared__ task_vectors vectors;
    begin_kernel(stamp);
    const int share = TASK_VECTORS / gridDim.z;
    const block_task task = find_task(a, BLOCK_ROWS, blockIdx.z * share, share, vectors);
    if (task.count > 2 * FEWEST_VECTORS)
        run_task<TASK_VECTORS>(a, task, vectors);
    else if (task.count > FEWEST_VECTORS)
        run_task<2 * FEWEST_VECTORS>(a, task, vectors);
    else if (task.count > 0)
        run_task<FEWEST_VECTORS>(a, task, vectors);
}

bool matmul_hopper(cuda_backend *cuda, const matmul_batch &batch) {
    matmul_batch a = batch;
    launch_shape shape = {lay_out_blocks(cuda, a, BLOCK_ROWS), THREADS, 0};
    for (const matmul_job *job = a.job; job < a.job + a.jobs; job++) {
        if (is_float_type(job->w.type) || (a.heads > 1 && job->w.rows / a.heads % BLOCK_ROWS != 0))
            return false;
        shape.shared_bytes = MAX_OF(shape.shared_bytes, shared_bytes(job->w.type));
    }
    if (a.x.spans < FEWEST_SPANS) return false;
    dim3 &blocks = shape.blocks;
    while (blocks.z < TASK_VECTORS / FEWEST_VECTORS &&
           2 * (int64_t)blocks.x * blocks.y * blocks.z <= cuda->gpu->multiprocessors)
        blocks.z *= 2;
    launch(cuda, matmul_hopper_kernel, shape, a);
    return true;
}

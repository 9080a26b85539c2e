/* gemm_task.cuh - what the kernels behind gemm() share: finding a block's work, and storing its results.
 */
#ifndef SLUICE_OPS_CUDA_GEMM_TASK_CUH
#define SLUICE_OPS_CUDA_GEMM_TASK_CUH

#include "ops/cuda/gemm.cuh"
#include "ops/cuda/tiles.cuh"

/* In shared memory. Entries past the task's count repeat its last vector. */
struct __align__(8) task_vectors {
    uint32_t first_piece[TASK_VECTORS]; /* among the packed vectors' */
    int y_row[TASK_VECTORS];
    float restore[TASK_VECTORS];
};

struct block_task {
    matrix w;
    float *y;
    int first_row;
    int count; /* of vectors; not positive if the block has no work */
};

struct block_place {
    int row_block;    /* counted over the rows of all jobs, by lay_out_blocks() */
    int first_vector; /* counted as if every task had TASK_VECTORS */
};

/* The block takes up to `most` vectors, a divisor of TASK_VECTORS. Every thread calls. */
DEVICE block_task find_task(const gemm_batch &a, block_place place, int block_rows, int most,
                            task_vectors &vectors) {
    const int index = place.first_vector / TASK_VECTORS, skipped = place.first_vector % TASK_VECTORS;
    int j = 0;
    while (j + 1 < a.jobs && place.row_block >= a.job[j + 1].first_block) j++;
    const gemm_job &job = a.job[j];
    block_task task = {job.w, job.y, (place.row_block - job.first_block) * block_rows, 0};
    expert_task range = {0, index * TASK_VECTORS, min((int)TASK_VECTORS, a.vectors - index * TASK_VECTORS)};
    if (a.table) {
        if (index >= *a.groups.task_count) return task;
        range = a.groups.tasks[index];
        task.w.data = a.table[range.expert].part[job.part];
    }
    task.count = min(range.count - skipped, most);
    if ((int)threadIdx.x < most && task.count > 0) {
        const int v = range.first + skipped + min((int)threadIdx.x, task.count - 1),
                  row = a.table ? a.groups.pairs[v] : v;
        const int vector =
            a.table ? row / a.pairs_per_vector : row * a.heads + task.first_row / (job.w.rows / a.heads);
        vectors.y_row[threadIdx.x] = row;
        vectors.first_piece[threadIdx.x] = (uint32_t)vector * a.x.spans * (SPAN_COLS / 8);
        vectors.restore[threadIdx.x] = a.x.restore[vector];
    }
    __syncthreads();
    return task;
}

/* Stores a warp's results for one tile, c[n] being those of vectors 8n to 8n + 7. */
template <int N>
DEVICE void store_tile(const block_task &task, const task_vectors &vectors, int first_row,
                       const float (&c)[N][4]) {
    const int lane = fresh_lane_id(), rows = task.w.rows, row = first_row + lane / 4;
    const int upper_count = row < rows ? task.count : 0, lower_count = row + 8 < rows ? task.count : 0;
    float *const first = task.y + row;
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
        const int v = i / 2 * 8 + lane % 4 * 2 + i % 2;
        float *y = first + (int64_t)vectors.y_row[v] * rows;
        const float upper = c[i / 2][i % 2] * vectors.restore[v],
                    lower = c[i / 2][i % 2 + 2] * vectors.restore[v];
        if (v < upper_count) y[0] = upper;
        if (v < lower_count) y[8] = lower;
    }
}

/* Numbers the batch's blocks, and returns how many cover the rows, and the most tasks that there can be. */
static inline dim3 lay_out_blocks(const cuda_backend *cuda, gemm_batch &batch, int block_rows) {
    int blocks = 0;
    for (gemm_job *job = batch.job; job < batch.job + batch.jobs; job++) {
        job->first_block = blocks;
        blocks += CEIL_DIV(job->w.rows, block_rows);
    }
    batch.books = cuda->books;
    return dim3(blocks, batch.table ? batch.most_tasks : CEIL_DIV(batch.vectors, TASK_VECTORS));
}

#endif

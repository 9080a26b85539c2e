/* matmul_task.cuh - what the kernels behind matmul() share: finding a block's work, and storing its results.
 * blockIdx.x runs over the rows of all jobs, and blockIdx.y over the tasks. */
#ifndef SLUICE_OPS_CUDA_MATMUL_TASK_CUH
#define SLUICE_OPS_CUDA_MATMUL_TASK_CUH

#include "ops/cuda/matmul.cuh"
#include "ops/cuda/tiles.cuh"

enum { STAGE_PIECES = 16 }; /* of each vector, in shared memory at a time: half a span */

/* In shared memory. Entries past the task's count repeat its last vector. */
struct task_vectors {
    uint32_t first_piece[TASK_VECTORS]; /* among the packed vectors' */
    int y_row[TASK_VECTORS];
    float restore[TASK_VECTORS];
};

struct block_task {
    const matmul_job *job;
    const void *data;
    int first_row;
    int count; /* of vectors; not positive if the block has no work */
};

/* The block takes up to `most` of its task's vectors, after the first `skipped`. Every thread calls. */
DEVICE block_task find_task(const matmul_batch &a, int block_rows, int skipped, int most,
                            task_vectors &vectors) {
    int j = 0;
    while (j + 1 < a.jobs && (int)blockIdx.x >= a.job[j + 1].first_block) j++;
    const matmul_job &job = a.job[j];
    block_task task = {&job, job.w.data, ((int)blockIdx.x - job.first_block) * block_rows, 0};
    expert_task range = {0, (int)blockIdx.y * TASK_VECTORS,
                         min((int)TASK_VECTORS, a.vectors - (int)blockIdx.y * TASK_VECTORS)};
    if (a.table) {
        if ((int)blockIdx.y >= *a.groups.task_count) return task;
        range = a.groups.tasks[blockIdx.y];
        task.data = a.table[range.expert].part[job.part];
    }
    task.count = min(range.count - skipped, most);
    if ((int)threadIdx.x < most && task.count > 0) {
        const int v = range.first + skipped + min((int)threadIdx.x, task.count - 1),
                  row = a.table ? a.groups.pairs[v] : v;
        const int vector =
            a.table ? row / a.pairs_per_vector : row * a.heads + task.first_row / (job.w.rows / a.heads);
        vectors.y_row[threadIdx.x] = row;
        vectors.first_piece[threadIdx.x] = (uint32_t)vector * a.x.spans * (2 * STAGE_PIECES);
        vectors.restore[threadIdx.x] = a.x.restore[vector];
    }
    __syncthreads();
    return task;
}

/* Stores a warp's results for one tile, c[n] being those of vectors 8n to 8n + 7. */
template <int N>
DEVICE void store_tile(const block_task &task, const task_vectors &vectors, int first_row,
                       const float (&c)[N][4]) {
    const int rows = task.job->w.rows, row = first_row + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
        const int v = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
        if (v >= task.count) continue;
        float *y = task.job->y + (int64_t)vectors.y_row[v] * rows + row;
        if (row < rows) y[0] = c[i / 2][i % 2] * vectors.restore[v];
        if (row + 8 < rows) y[8] = c[i / 2][i % 2 + 2] * vectors.restore[v];
    }
}

/* Numbers the batch's blocks, and returns the grid. */
static inline dim3 lay_out_blocks(const cuda_backend *cuda, matmul_batch &batch, int block_rows) {
    int blocks = 0;
    for (matmul_job *job = batch.job; job < batch.job + batch.jobs; job++) {
        job->first_block = blocks;
        blocks += CEIL_DIV(job->w.rows, block_rows);
    }
    batch.books = cuda->books;
    return dim3(blocks, batch.table ? batch.most_tasks : CEIL_DIV(batch.vectors, TASK_VECTORS));
}

#endif

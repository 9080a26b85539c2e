/* matmul.cuh - matrices times many vectors on tensor cores, for prefill.
 * A launch is cut into tasks: one matrix times a few of the vectors. */
#ifndef SLUICE_BACKEND_CUDA_MATMUL_CUH
#define SLUICE_BACKEND_CUDA_MATMUL_CUH

#include "backend/cuda/pack.cuh"

/* Some of the pairs (row * used + pick) that picked one expert. */
struct expert_task {
    int32_t expert, first, count; /* a range of expert_groups.pairs */
};

/* In device memory. */
struct expert_groups {
    int32_t *pairs; /* sorted by expert */
    expert_task *tasks;
    int32_t *pair_count, *task_count;
};

struct matmul_job {
    matrix w; /* all heads of a projection; `data` is unused for experts */
    int heads;
    int vectors; /* for each head */
    packed_vectors x;
    float *y; /* [vectors][w.rows] */

    /* For experts. Pair p multiplies vector p / pairs_per_vector, and its result is row p of y. */
    const expert_address *table;
    int part, pairs_per_vector, most_tasks;
    expert_groups groups;
};

/* The most vectors in a task. */
int matmul_task_vectors(const cuda_backend *cuda);

void matmul(cuda_backend *cuda, const matmul_job &job);

/* A projection whose matrix is F32, in f32. */
void matmul_f32(cuda_backend *cuda, const projection &job, int rows);

#endif

/* The projections and the experts of a prefill step, as packing and matrix products.
 * Reference: cpu_project(), cpu_experts(). */
#include "backend/cuda/collective.cuh"
#include "backend/cuda/matmul.cuh"

static bool same_input(const projection &a, const projection &b) {
    return a.x == b.x && a.up == b.up && a.clamp == b.clamp && a.w.cols == b.w.cols &&
           a.x_stride == b.x_stride && a.heads == b.heads && a.head_stride == b.head_stride;
}

void prefill_project(cuda_backend *cuda, const step *s, const project_op *op) {
    const projection *packed_for = nullptr;
    packed_vectors x = {};
    for (const projection *p = op->job; p < op->job + op->count; p++) {
        if (p->w.type == QUANT_F32) {
            matmul_f32(cuda, *p, s->rows);
            continue;
        }
        const int heads = MAX_OF(p->heads, 1);
        if (!packed_for || !same_input(*p, *packed_for)) {
            arena scratch = scratch_of(&cuda->base);
            x = pack_vectors(
                cuda, {p->x, p->up, p->clamp, p->w.cols, s->rows * heads, heads, p->x_stride, p->head_stride},
                &scratch);
            packed_for = p;
        }
        matmul(cuda, {p->w, heads, s->rows, x, p->y});
    }
}

struct group_args {
    step s;
    experts_op op;
    expert_groups groups;
    int task_vectors;
};

/* Sorts the pairs by expert and cuts them into tasks: one block, with a thread for each expert. The order
 * within an expert varies from run to run, and changes no result. */
static __global__ void __launch_bounds__(MAX_EXPERTS) group_kernel(KERNEL_PARAMETERS(group_args)) {
    __shared__ int next[MAX_EXPERTS]; /* first a count, then where the expert's next pair goes */
    constexpr int DEFERRED = -1, ABSENT = -2;
    const int expert = threadIdx.x, pairs = a.s.rows * a.op.used;
    next[expert] = 0;
    __syncthreads();
    begin_kernel(stamp);
#pragma unroll 8
    for (int pair = threadIdx.x; pair < pairs; pair += MAX_EXPERTS) atomicAdd(&next[a.op.picks[pair]], 1);
    __syncthreads();

    const bool deferred = expert_set_has(&a.op.deferred, expert);
    const bool runs = next[expert] > 0 && !deferred && a.op.table[expert].part[EXPERT_GATE];
    const int count = runs ? next[expert] : 0, tasks = CEIL_DIV(count, a.task_vectors);
    const int first = block_sum_before(count), first_task = block_sum_before(tasks);
    for (int i = 0; i < tasks; i++)
        a.groups.tasks[first_task + i] = {expert, first + i * a.task_vectors,
                                          min(a.task_vectors, count - i * a.task_vectors)};
    if (expert == MAX_EXPERTS - 1)
        *a.groups.pair_count = first + count, *a.groups.task_count = first_task + tasks;
    __shared__ int8_t state[MAX_EXPERTS];
    state[expert] = runs ? 0 : deferred ? DEFERRED : ABSENT;
    next[expert] = first;
    __syncthreads();

#pragma unroll 8
    for (int pair = threadIdx.x; pair < pairs; pair += MAX_EXPERTS) {
        const int picked = a.op.picks[pair];
        if (state[picked] == 0) a.groups.pairs[atomicAdd(&next[picked], 1)] = pair;
        if (state[picked] == ABSENT) raise_fault(a.s, pair / a.op.used, FAULT_EXPERT_ABSENT);
    }
}

void prefill_experts(cuda_backend *cuda, const step *s, const experts_op *op) {
    const int pairs = s->rows * op->used, task_vectors = matmul_task_vectors(cuda);
    const int most_tasks = MIN_OF(pairs / task_vectors + op->experts, pairs);
    arena scratch = scratch_of(&cuda->base);
    expert_groups groups = {};
    groups.pairs = ARENA_ARRAY(&scratch, int32_t, pairs);
    groups.tasks = ARENA_ARRAY(&scratch, expert_task, most_tasks);
    groups.pair_count = ARENA_ARRAY(&scratch, int32_t, 2);
    groups.task_count = groups.pair_count + 1;
    float *gate = ARENA_ARRAY(&scratch, float, (int64_t)pairs * op->width),
          *up = ARENA_ARRAY(&scratch, float, (int64_t)pairs * op->width);
    launch(cuda, group_kernel, {dim3(1), MAX_EXPERTS, 0}, group_args{*s, *op, groups, task_vectors});

    const auto multiply = [&](int part, int rows, int cols, packed_vectors x, int pairs_per_vector,
                              float *y) {
        matmul(cuda, {{nullptr, op->type[part], rows, cols},
                      1,
                      pairs,
                      x,
                      y,
                      op->table,
                      part,
                      pairs_per_vector,
                      most_tasks,
                      groups});
    };
    const packed_vectors x =
        pack_vectors(cuda, {op->x, nullptr, 0, op->hidden, s->rows, 1, op->hidden, 0}, &scratch);
    multiply(EXPERT_GATE, op->width, op->hidden, x, op->used, gate);
    multiply(EXPERT_UP, op->width, op->hidden, x, op->used, up);
    const pack_source product = {gate, up,        op->clamp, op->width,    pairs,
                                 1,    op->width, 0,         groups.pairs, groups.pair_count};
    multiply(EXPERT_DOWN, op->hidden, op->width, pack_vectors(cuda, product, &scratch), 1, op->out);
}

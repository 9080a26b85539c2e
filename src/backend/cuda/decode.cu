/* The projections and the experts of a decode step, divided among blocks of the kernel in matvec.cu.
 * Reference: cpu_project(), cpu_experts().
 *
 * A launch aims to fill every multiprocessor exactly. Leaving half of each for the next kernel to start early
 * measures slower. */
#include "backend/cuda/matvec.cuh"

enum { MOST_SUMS = 16 }; /* tiles times vectors in a warp, unless that would leave it very few tiles */

static double matrix_bytes(const matvec_job &job) {
    return (double)job.rows * job.cols * span_bytes(job.type) / SPAN_COLS;
}

/* Where shared memory is short, fewer vectors go at a time. */
static void choose_vectors(const cuda_backend *cuda, matvec_args &a, int warps, int most_vectors) {
    for (const matvec_job *job = a.job; job < a.job + a.jobs; job++) {
        a.book_bytes = MAX_OF(a.book_bytes, codebook_of(job->type).bytes);
        a.ring_bytes = MAX_OF(a.ring_bytes, ring_depth(job->type) * tile_bytes(job->type));
    }
    for (int passes = CEIL_DIV(a.rows, most_vectors);; passes++) {
        a.vectors = CEIL_DIV(a.rows, passes);
        a.most_tiles = MAX_OF(MOST_SUMS / a.vectors, a.picks ? MOST_SUMS / 2 : MOST_SUMS / 4);
        if (a.book_bytes + warps * warp_shared_bytes(a) + (int)KIB <= cuda->block_shared_bytes ||
            a.vectors == 1)
            break;
    }
    a.passes = a.picks ? 1 : CEIL_DIV(a.rows, a.vectors);
}

/* The tiles that each of a job's sets of warps would have if one block took a whole matrix. */
static int tiles_per_set(const matvec_job &job, int warps) {
    return CEIL_DIV(CEIL_DIV(job.rows, TILE_ROWS), warps / job.ways);
}

/* Gives each job the fewest blocks that it can do with, then fills the last wave by giving more to whichever
 * job has the most bytes to a block. */
static void divide(matvec_args &a, int warps, int wave) {
    int blocks = 0;
    for (matvec_job *job = a.job; job < a.job + a.jobs; job++) {
        const int spans = CEIL_DIV(job->cols, SPAN_COLS);
        job->ways = is_float_type(job->type) ? FLOAT_WAYS : MIN_OF(spans & -spans, warps);
        job->blocks = CEIL_DIV(tiles_per_set(*job, warps), a.most_tiles);
        blocks += job->blocks * job->matrices * a.passes;
    }
    for (int spare = ROUND_UP(blocks, wave) - blocks;;) {
        matvec_job *slowest = nullptr;
        for (matvec_job *job = a.job; job < a.job + a.jobs; job++) {
            const int most = is_float_type(job->type) ? CEIL_DIV(job->rows, warps / FLOAT_WAYS)
                                                      : tiles_per_set(*job, warps);
            if (job->blocks < most &&
                (!slowest || matrix_bytes(*job) / job->blocks > matrix_bytes(*slowest) / slowest->blocks))
                slowest = job;
        }
        if (!slowest || (spare -= slowest->matrices * a.passes) < 0) return;
        slowest->blocks++;
    }
}

static void run(cuda_backend *cuda, matvec_args &a, int most_vectors) {
    /* Half of a small multiprocessor's shared memory is too little for a whole block. */
    const int warps = cuda->multiprocessor_shared_bytes >= 200 * (int)KIB ? MATVEC_WARPS : MATVEC_WARPS / 2;
    choose_vectors(cuda, a, warps, most_vectors);
    divide(a, warps, cuda->multiprocessors * MATVEC_BLOCKS * MATVEC_WARPS / warps);
    int blocks = 0, most_tiles = 1;
    for (matvec_job *job = a.job; job < a.job + a.jobs; job++) {
        job->first_block = blocks;
        blocks += job->blocks * job->matrices * a.passes;
        most_tiles = MAX_OF(most_tiles, CEIL_DIV(tiles_per_set(*job, warps), job->blocks));
    }
    a.most_tiles = most_tiles;
    a.books = cuda->books;
    launch_matvec(cuda, {dim3(blocks), warps * WARP, a.book_bytes + warps * warp_shared_bytes(a)}, a);
}

void decode_project(cuda_backend *cuda, const step *s, const project_op *op) {
    matvec_args a = {};
    a.jobs = op->count;
    a.rows = s->rows;
    for (int j = 0; j < op->count; j++) {
        const projection &p = op->job[j];
        const int heads = MAX_OF(p.heads, 1);
        a.job[j] = {(const uint8_t *)p.w.data,
                    0,
                    p.w.type,
                    p.w.rows / heads,
                    p.w.cols,
                    heads,
                    p.x,
                    p.up,
                    p.clamp,
                    p.x_stride,
                    p.head_stride,
                    p.y,
                    p.w.rows};
    }
    run(cuda, a, MATVEC_VECTORS);
}

void decode_experts(cuda_backend *cuda, const step *s, const experts_op *op) {
    const int pairs = s->rows * op->used,
              most_vectors = MATVEC_VECTORS / 2; /* few rows pick the same expert */
    arena scratch = scratch_of(&cuda->base);
    float *gate = ARENA_ARRAY(&scratch, float, pairs * op->width),
          *up = ARENA_ARRAY(&scratch, float, pairs * op->width);

    matvec_args expand = {};
    expand.rows = s->rows;
    expand.picks = op->picks;
    expand.used = op->used;
    expand.table = op->table;
    expand.deferred = op->deferred;
    expand.s = *s;
    matvec_args contract = expand;

    expand.picks_ready = !routed_last(cuda);
    for (const int part : {EXPERT_GATE, EXPERT_UP})
        expand.job[expand.jobs++] = {nullptr,    part,       op->type[part],
                                     op->width,  op->hidden, pairs,
                                     op->x,      nullptr,    0,
                                     op->hidden, 0,          part == EXPERT_GATE ? gate : up,
                                     op->width};
    run(cuda, expand, most_vectors);

    contract.picks_ready = true;
    contract.job[contract.jobs++] = {nullptr,    EXPERT_DOWN, op->type[EXPERT_DOWN],
                                     op->hidden, op->width,   pairs,
                                     gate,       up,          op->clamp,
                                     op->width,  0,           op->out,
                                     op->hidden};
    run(cuda, contract, most_vectors);
}

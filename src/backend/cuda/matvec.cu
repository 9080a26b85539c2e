/* Matrices times a few vectors: the projections and the experts of a decode step.
 * Limited by reading the weights once, so judge it in GB/s. Reference: cpu_project(), cpu_experts().
 *
 * One kernel serves every block type, and a launch may mix them. A block owns some tiles of 16 rows, and
 * its warps divide the spans of those rows. Each warp streams its tiles through its own ring in shared
 * memory, which it starts to fill before the previous kernel has ended, decodes them to f16, and
 * multiplies on tensor cores by up to eight vectors at once. A vector's span is scaled by its own power
 * of two, so nothing can overflow f16. Which warp sums what depends on the matrix's width alone, so a
 * vector's result is the same bits whatever else is in the step. */
#include "backend/cuda/tiles.cuh"

enum {
    WARPS = 8,
    THREADS = WARPS * WARP,
    RESIDENT_BLOCKS = 3,               /* on a multiprocessor, as far as registers go */
    MAX_VECTORS = 8,                   /* the width of a tensor-core product */
    MAX_DEPTH = 3,                     /* tiles in a warp's ring */
    RING_BYTES = 7680,                 /* a warp's ring, if that holds two tiles */
    VECTOR_PITCH = 2 * SPAN_COLS + 64, /* a span as f16; the pad puts neighbours in different banks */
    F32_ROWS = WARPS / 2               /* rows of an F32 matrix in a block */
};

/* A set of matrices with one shape: a projection's heads, or one part of the picked experts. */
struct matvec_job {
    const uint8_t *data; /* of head 0; NULL for experts */
    int part;            /* for experts */
    quant_type type;
    int rows, cols, matrices;
    const float *x, *up;
    float clamp;
    int x_stride, head_stride;
    float *y;
    int y_stride;

    int first_block, blocks; /* in the grid, and for each matrix and pass */
    int span_ways;           /* warps that divide a tile's spans */
};

struct matvec_args {
    int jobs;
    matvec_job job[MAX_PROJECTIONS];
    int rows;       /* of the step */
    int vectors;    /* at a time */
    int passes;     /* over a projection, to cover all rows */
    int most_tiles; /* of a warp */
    int book_bytes, ring_bytes;
    const codebooks *books;

    /* For experts, where matrix m belongs to the m-th pick of the step. */
    const int32_t *picks;
    bool picks_ready; /* before the previous kernel ends */
    int used;
    const expert_address *table;
    expert_set deferred;
    step s;
};

/* What one block multiplies. */
struct block_work {
    const uint8_t *data;
    int index; /* among the matrix's blocks */
    int vectors;
    const int *x_offset, *y_offset; /* [vectors], in shared memory */
};

DEVICE float4 input4(const matvec_job &job, int offset) {
    const float4 x = load4(job.x + offset);
    return job.up ? swiglu4(x, load4(job.up + offset), job.clamp) : x;
}

/* Puts a span of each vector in shared memory as f16, each lane's columns side by side. Returns the
 * factors that undo the scaling of vectors 2t and 2t + 1, the two whose results this lane holds. */
DEVICE float2 stage_vectors(const matvec_job &job, const block_work &work, int span, uint8_t *staged) {
    const int lane = lane_id(), col = span * SPAN_COLS + 8 * lane;
    float2 restore = make_float2(0, 0);
#pragma unroll 1
    for (int v = 0; v < work.vectors; v++) {
        float4 low = splat4(0), high = splat4(0);
        if (col < job.cols)
            low = input4(job, work.x_offset[v] + col), high = input4(job, work.x_offset[v] + col + 4);
        const f16_range range =
            f16_range_for(__reduce_max_sync(ALL_LANES, max(magnitude_bits(low), magnitude_bits(high))));
        const uint2 first = to_f16x4(low * range.shrink), second = to_f16x4(high * range.shrink);
        *(uint4 *)(staged + v * VECTOR_PITCH + lane % 8 * 64 + lane / 8 * 16) =
            make_uint4(first.x, first.y, second.x, second.y);
        if (v == lane % 4 * 2) restore.x = range.restore;
        if (v == lane % 4 * 2 + 1) restore.y = range.restore;
    }
    return restore;
}

DEVICE void wait_for_oldest(int depth) {
    static_assert(MAX_DEPTH == 3, "one case for each depth");
    if (depth == 3)
        async_wait<2>();
    else if (depth == 2)
        async_wait<1>();
    else
        async_wait<0>();
}

/* A warp takes its spans in turn, and in each all its tiles. */
struct cursor {
    int span, tile, slot;
    __device__ __forceinline__ void advance(int tiles, int span_ways, int depth) {
        if (++tile == tiles) tile = 0, span += span_ways;
        if (++slot == depth) slot = 0;
    }
};

/* The block's tiles are dealt evenly to sets of `span_ways` warps. */
DEVICE int first_tile_of(const matvec_job &job, const block_work &work, int set) {
    const int sets = WARPS / job.span_ways;
    return (int)((int64_t)(work.index * sets + set) * CEIL_DIV(job.rows, TILE_ROWS) / (job.blocks * sets));
}

/* Leaves this warp's sums in sums[tile][vector][row]. */
template <quant_type TYPE>
DEVICE void multiply_tiles(uint64_t *stamp, const matvec_args &a, const matvec_job &job,
                           const block_work &work, int first_row, int tiles, uint8_t *ring, float *sums) {
    constexpr int TILE_BYTES = tile_bytes(TYPE);
    const tiled_matrix<TYPE> w(work.data, job.rows, job.cols);
    const int g = lane_id() / 4, t = lane_id() % 4;
    const int spans = tiles > 0 ? CEIL_DIV(job.cols, SPAN_COLS) : 0,
              depth = min(a.ring_bytes / max(TILE_BYTES, 1), (int)MAX_DEPTH);
    uint8_t *book = dynamic_shared(), *staged = ring + a.ring_bytes;

    const cursor start = {warp_id() % job.span_ways, 0, 0};
    cursor ahead = start;
    const auto fetch_next = [&] {
        if (ahead.span < spans)
            w.fetch(ring + ahead.slot * TILE_BYTES, first_row + ahead.tile * TILE_ROWS, ahead.span);
        async_commit();
        ahead.advance(tiles, job.span_ways, depth);
    };
    fetch_codebook(book, a.books, codebook_of(TYPE));
#pragma unroll 1
    for (int i = 0; i < depth; i++) fetch_next();
    if (codebook_of(TYPE).bytes > 0) wait_for_oldest(depth);
    __syncthreads();
    begin_kernel(stamp);

    float2 restore = make_float2(0, 0);
    uint4 x = make_uint4(0, 0, 0, 0); /* lanes with no vector keep the zeros */
    for (cursor at = start; at.span < spans; at.advance(tiles, job.span_ways, depth)) {
        if (at.tile == 0) restore = stage_vectors(job, work, at.span, staged);
        wait_for_oldest(depth);
        __syncwarp();
        float c[4] = {0, 0, 0, 0};
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const uint8_t *tile = ring + at.slot * TILE_BYTES;
            const group<TYPE> upper = w.group_of(tile, first_row + at.tile * TILE_ROWS, at.span, g, h, book);
            const group<TYPE> lower =
                w.group_of(tile, first_row + at.tile * TILE_ROWS, at.span, g + 8, h, book);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (g < work.vectors)
                    x = *(const uint4 *)(staged + g * VECTOR_PITCH + (4 * h + i) * 64 + 16 * t);
                const uint4 u = upper.eight(i), l = lower.eight(i);
                mma(c, u.x, l.x, u.y, l.y, x.x, x.y);
                mma(c, u.z, l.z, u.w, l.w, x.z, x.w);
            }
        }
        __syncwarp();
        fetch_next();
#pragma unroll
        for (int k = 0; k < 4; k++) {
            if (2 * t + k % 2 >= work.vectors) continue;
            float *sum = sums + (at.tile * a.vectors + 2 * t + k % 2) * TILE_ROWS + g + k / 2 * 8;
            *sum = fmaf(c[k], k % 2 ? restore.y : restore.x, at.span == start.span ? 0.0f : *sum);
        }
    }
}

/* After the codebook, each warp has its ring, its staged vectors and its sums. */
static __host__ __device__ int warp_shared_bytes(const matvec_args &a) {
    return a.ring_bytes + a.vectors * (VECTOR_PITCH + a.most_tiles * TILE_ROWS * (int)sizeof(float));
}

DEVICE void multiply_quantized(uint64_t *stamp, const matvec_args &a, const matvec_job &job,
                               const block_work &work) {
    const int set = warp_id() / job.span_ways, way = warp_id() % job.span_ways;
    const int first_tile = first_tile_of(job, work, set),
              tiles = first_tile_of(job, work, set + 1) - first_tile;
    uint8_t *ring = dynamic_shared() + a.book_bytes + warp_id() * warp_shared_bytes(a);
    float *sums = (float *)(ring + a.ring_bytes + a.vectors * VECTOR_PITCH);
    visit_type(job.type, [&](auto type) {
        multiply_tiles<decltype(type)::value>(stamp, a, job, work, first_tile * TILE_ROWS, tiles, ring, sums);
    });
    __syncthreads();

    const int warp_floats = warp_shared_bytes(a) / (int)sizeof(float);
    for (int v = 0; v < work.vectors; v++)
        for (int i = way * WARP + lane_id(); i < tiles * TILE_ROWS; i += job.span_ways * WARP) {
            const float *first =
                sums - way * warp_floats + (i / TILE_ROWS * a.vectors + v) * TILE_ROWS + i % TILE_ROWS;
            float sum = 0;
            for (int k = 0; k < job.span_ways; k++) sum += first[k * warp_floats];
            if (first_tile * TILE_ROWS + i < job.rows)
                job.y[work.y_offset[v] + first_tile * TILE_ROWS + i] = sum;
        }
}

/* The router's and the indexer's small matrices are multiplied in f32, two warps to a row. */
DEVICE void multiply_f32(uint64_t *stamp, const matvec_job &job, const block_work &work) {
    __shared__ float half_sum[MAX_VECTORS][WARPS];
    const int row = min(work.index * F32_ROWS + warp_id() / 2, job.rows - 1),
              thread = threadIdx.x % (2 * WARP);
    const float *w = (const float *)work.data + (int64_t)row * job.cols;
    for (int col = 32 * thread; col < job.cols; col += 32 * 2 * WARP) prefetch_to_l2(w + col);
    __syncthreads();
    begin_kernel(stamp);
    for (int v = 0; v < work.vectors; v++) {
        const int offset = work.x_offset[v];
        float sum = 0;
        if (job.up) {
            for (int col = 4 * thread; col < job.cols; col += 4 * 2 * WARP)
                sum = dot4(load4(w + col), input4(job, offset + col), sum);
        } else {
#pragma unroll 8
            for (int col = 4 * thread; col < job.cols; col += 4 * 2 * WARP)
                sum = dot4(load4(w + col), load4(job.x + offset + col), sum);
        }
        sum = warp_sum(sum);
        if (lane_id() == 0) half_sum[v][warp_id()] = sum;
    }
    __syncthreads();
    if (thread < work.vectors)
        job.y[work.y_offset[thread] + row] = half_sum[thread][warp_id()] + half_sum[thread][warp_id() + 1];
}

/* Picks of one expert are served together, `a.vectors` at a time, by the blocks of the first among them.
 * Returns how many this block serves. */
DEVICE int gather_picks(const matvec_args &a, const matvec_job &job, int own, int *x_offset, int *y_offset) {
    const int32_t expert = a.picks[own];
    int earlier = 0, served = 0;
    for (int first = 0; first < job.matrices; first += WARP) {
        const int pair = first + lane_id();
        const bool same = pair < job.matrices && a.picks[pair] == expert;
        const unsigned later = __ballot_sync(ALL_LANES, same && pair >= own);
        earlier += __popc(__ballot_sync(ALL_LANES, same && pair < own));
        const int v = served + __popc(later & ((1u << lane_id()) - 1));
        if (same && pair >= own && v < a.vectors && warp_id() == 0) {
            x_offset[v] = (job.part == EXPERT_DOWN ? pair : pair / a.used) * job.x_stride;
            y_offset[v] = pair * job.y_stride;
        }
        served += __popc(later);
    }
    return earlier % a.vectors == 0 ? min(served, a.vectors) : 0;
}

static __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    matvec_kernel(KERNEL_PARAMETERS(matvec_args)) {
    __shared__ int x_offset[MAX_VECTORS], y_offset[MAX_VECTORS];
    int j = 0;
    while (j + 1 < a.jobs && (int)blockIdx.x >= a.job[j + 1].first_block) j++;
    const matvec_job &job = a.job[j];
    const int block = ((int)blockIdx.x - job.first_block) / a.passes, m = block / job.blocks;
    block_work work = {nullptr, block % job.blocks, 0, x_offset, y_offset};

    if (a.picks) {
        if (!a.picks_ready) wait_for_previous_kernel();
        const int32_t expert = a.picks[m];
        const bool deferred = expert_set_has(&a.deferred, expert);
        if (!deferred) work.data = (const uint8_t *)a.table[expert].part[job.part];
        work.vectors = gather_picks(a, job, m, x_offset, y_offset);
        if (!work.data || work.vectors == 0) {
            begin_kernel(stamp);
            if (!work.data && !deferred && threadIdx.x == 0)
                raise_fault(a.s, m / a.used, FAULT_EXPERT_ABSENT);
            return;
        }
    } else {
        const int first = ((int)blockIdx.x - job.first_block) % a.passes * a.vectors;
        work.data = job.data + (int64_t)m * job.rows * (job.cols / GROUP_COLS * span_bytes(job.type) / 8);
        work.vectors = min(a.vectors, a.rows - first);
        if ((int)threadIdx.x < work.vectors) {
            x_offset[threadIdx.x] = (first + threadIdx.x) * job.x_stride + m * job.head_stride;
            y_offset[threadIdx.x] = (first + threadIdx.x) * job.y_stride + m * job.rows;
        }
        if (job.type == QUANT_F32) return multiply_f32(stamp, job, work);
    }
    multiply_quantized(stamp, a, job, work);
}

/* ---- Launching */

static double job_bytes(const matvec_job &job) {
    return (double)job.matrices * job.rows * job.cols * span_bytes(job.type) / SPAN_COLS;
}

static int shared_bytes(const matvec_args &a) {
    return a.book_bytes + WARPS * warp_shared_bytes(a);
}

/* The ring suits the largest job; a small job of a wider type makes do with a shallower one. Where shared
 * memory is short, fewer vectors go at a time. */
static void plan_shared_memory(const cuda_backend *cuda, matvec_args &a, int most_vectors) {
    const matvec_job *largest = a.job;
    for (const matvec_job *job = a.job; job < a.job + a.jobs; job++) {
        a.book_bytes = MAX_OF(a.book_bytes, codebook_of(job->type).bytes);
        a.ring_bytes = MAX_OF(a.ring_bytes, MAX_OF(tile_bytes(job->type), 16));
        if (job_bytes(*job) > job_bytes(*largest)) largest = job;
    }
    const int tile = MAX_OF(tile_bytes(largest->type), 16),
              depth = MAX_OF(MIN_OF(RING_BYTES / tile, MAX_DEPTH), 2);
    a.ring_bytes = MAX_OF(a.ring_bytes, depth * tile);
    for (int passes = CEIL_DIV(a.rows, most_vectors);; passes++) {
        a.vectors = CEIL_DIV(a.rows, passes);
        a.most_tiles = MAX_OF(8 / a.vectors, 4);
        if (shared_bytes(a) + (int)KIB <= cuda->block_shared_bytes || a.vectors == 1) break;
    }
    a.passes = a.picks ? 1 : CEIL_DIV(a.rows, a.vectors);
}

/* Jobs share the blocks that the GPU can hold at once by their bytes, so that all end together. */
static void run(cuda_backend *cuda, matvec_args &a, int most_vectors) {
    plan_shared_memory(cuda, a, most_vectors);
    a.books = cuda->books;
    const int resident =
        MIN_OF(cuda->multiprocessor_shared_bytes / (shared_bytes(a) + 2 * (int)KIB), RESIDENT_BLOCKS);
    double total_bytes = 0;
    for (int j = 0; j < a.jobs; j++) total_bytes += job_bytes(a.job[j]);

    int blocks = 0;
    for (matvec_job *job = a.job; job < a.job + a.jobs; job++) {
        const int spans = CEIL_DIV(job->cols, SPAN_COLS);
        job->span_ways = MIN_OF(spans & -spans, WARPS);
        const int set_tiles = CEIL_DIV(CEIL_DIV(job->rows, TILE_ROWS), WARPS / job->span_ways);
        const double wave = (double)cuda->multiprocessors * MAX_OF(resident, 1) / a.passes;
        const int share = MAX_OF((int)(wave * job_bytes(*job) / total_bytes / job->matrices), 1);
        job->blocks = MIN_OF(ROUND_UP(CEIL_DIV(set_tiles, a.most_tiles), share), set_tiles);
        if (job->type == QUANT_F32 && !a.picks) job->blocks = CEIL_DIV(job->rows, F32_ROWS);
        job->first_block = blocks;
        blocks += job->blocks * job->matrices * a.passes;
    }
    launch(cuda, matvec_kernel, {dim3(blocks), THREADS, shared_bytes(a)}, a);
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
    run(cuda, a, MAX_VECTORS);
}

void decode_experts(cuda_backend *cuda, const step *s, const experts_op *op) {
    const int pairs = s->rows * op->used, most_vectors = MAX_VECTORS / 2; /* few rows pick the same expert */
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

/* The projections and the experts of a decode step, divided among blocks of the kernel in gemv.cu.
 * Reference: cpu_project(), cpu_experts().
 *
 * A launch has one block for each multiprocessor. With one row it leaves half of that to the kernel before or
 * after, so a block finds its ring full when its input is ready. With more there is more to compute, and it
 * takes all. */
#include "ops/cuda/gemv.cuh"

enum {
    RESERVED_BYTES = 1536,     /* of a block's shared memory: the driver's, and the kernel's static arrays */
    LONGEST_WHOLE_ROWS = 1700, /* in bytes; a slot takes shorter rows whole, so as to need fewer copies */
    MOST_VECTORS = 8,
    RING_MARGIN = 128,    /* for the word before a span, which a lane may touch */
    SUMS_BYTES = 32 << 10 /* in a block, unless two bands need more */
};

static bool has_room_for_two(const cuda_backend *cuda) {
    return cuda->gpu->has_pdl && cuda->gpu->multiprocessor_shared_bytes >= 200 * (int)KIB;
}

/* The ways decide the order of a sum, so they depend on nothing but the width. */
static void cut_up(gemv_job &job, int warps) {
    gemv_layout &layout = job.layout;
    const int spans = CEIL_DIV(job.cols, SPAN_COLS);
    layout = {};
    while (1 << layout.warp_shift < warps) layout.warp_shift++;
    while (1 << layout.way_shift < MIN_OF(spans, MOST_WAYS)) layout.way_shift++;
    layout.stripes = CEIL_DIV(spans, 1 << layout.way_shift);
    layout.band_rows = tile_rows_of(job.type) << (layout.warp_shift - layout.way_shift);
    layout.bands = CEIL_DIV(job.rows, layout.band_rows);
    layout.row_bytes = job.cols / GROUP_COLS * span_bytes(job.type) / 8;
    layout.stripe_bytes = span_bytes(job.type) << layout.way_shift;
}

/* The eight rows that a warp reads together fall in different banks if the pitch is an odd number of 16
 * bytes. That is worth a copy for each row only if the rows are long, and would otherwise collide four at a
 * time. Where they would collide in pairs, a gap after every four rows is enough. */
static void shape_slots(gemv_job &job, int stripes) {
    gemv_layout &layout = job.layout;
    const int bytes = MIN_OF(stripes * layout.stripe_bytes, layout.row_bytes);
    const bool collisions_matter = 1 << layout.way_shift == MOST_WAYS && !is_float_type(job.type),
               together = stripes == layout.stripes && (bytes % 64 != 0 || !collisions_matter);
    layout.slot_stripes = stripes;
    layout.pitch = together ? bytes : (CEIL_DIV(bytes + 14, 16) | 1) * 16;
    if (!together && layout.pitch == layout.row_bytes) layout.pitch += 32;
    layout.gap = together && collisions_matter && bytes % 64 == 32 && job.rows % 4 == 0 ? 16 : 0;
    /* Lanes read a whole stripe, and a word more, even of a row that ends sooner. */
    layout.slot_bytes = ROUND_UP((layout.band_rows - 1) * layout.pitch + layout.band_rows / 4 * layout.gap +
                                     stripes * layout.stripe_bytes + 32,
                                 128);
}

/* Returns whether there is room for two slots, and for the sums of two bands. */
static bool lay_out(const gemv_args &a, gemv_job &job, int slot_stripes, int staged_stripes,
                    int shared_bytes) {
    gemv_layout &layout = job.layout;
    shape_slots(job, slot_stripes);
    layout.staged_stripes = staged_stripes;
    layout.list_at = sizeof(ring_barriers) + sizeof(uint4) +
                     book_entries(job.type) * book_copies(job.type) * sizeof(uint32_t);
    const int pairs = a.expert_ids ? job.matrices : 0, spans = staged_stripes * a.vectors << layout.way_shift;
    layout.staged_at = ROUND_UP(layout.list_at + pairs * (int)sizeof(expert_reading), 128);
    /* The expert ids lie where the vectors later will. */
    layout.sums_at = layout.staged_at +
                     MAX_OF(spans * staged_bytes(job.type), ROUND_UP(pairs * (int)sizeof(int32_t), 128));

    const int band_bytes = TILE_ROWS * (int)sizeof(float) << layout.warp_shift,
              room = (shared_bytes - layout.sums_at - RING_MARGIN - 2 * layout.slot_bytes) / band_bytes,
              own_bands = CEIL_DIV(layout.bands * job.matrices, job.blocks) + (job.matrices > 1);
    layout.summed_bands =
        MIN_OF(MAX_OF(MIN_OF(SUMS_BYTES / band_bytes, room), 2 * a.vectors), own_bands * a.vectors);
    layout.ring_at = layout.sums_at + layout.summed_bands * band_bytes + RING_MARGIN;
    layout.slots = MIN_OF((shared_bytes - layout.ring_at) / layout.slot_bytes, MOST_SLOTS);
    return layout.slots >= 2;
}

/* Vectors are prepared in as few rounds as will fit, because each waits for memory while the ring is busy. */
static bool fit(const gemv_args &a, gemv_job &job, int shared_bytes) {
    const int stripes = job.layout.stripes;
    if (job.layout.row_bytes <= LONGEST_WHOLE_ROWS && lay_out(a, job, stripes, stripes, shared_bytes))
        return true;
    for (int rounds = 1; rounds <= stripes; rounds++)
        if (lay_out(a, job, 1, CEIL_DIV(stripes, rounds), shared_bytes)) return true;
    return false;
}

/* The time that a job's slowest block takes, as bytes. A tile of a further vector takes as long as some
 * 1,000. A job that must wait has only about half the time of one that runs ahead. */
static double block_cost(const gemv_args &a, const gemv_job &job) {
    const gemv_layout &layout = job.layout;
    const int bands = layout.bands * job.matrices;
    const int band_cost = layout.band_rows * layout.row_bytes +
                          (a.expert_ids ? 0 : ((a.vectors - 1) * layout.stripes << layout.warp_shift) * 1000);
    return band_cost * (CEIL_DIV(bands, job.blocks) + 0.01 * bands / job.blocks) * (job.independent ? 1 : 2);
}

/* Gives each job a block, and each further one to the slowest job. Returns how many there are. */
static int deal_blocks(gemv_args &a, int blocks) {
    gemv_job *const end = a.job + a.jobs;
    for (gemv_job *job = a.job; job < end; job++) job->blocks = 1;
    for (int spare = blocks - a.jobs; spare > 0; spare--) {
        gemv_job *slowest = nullptr;
        for (gemv_job *job = a.job; job < end; job++)
            if (job->blocks < job->layout.bands * job->matrices &&
                (!slowest || block_cost(a, *job) > block_cost(a, *slowest)))
                slowest = job;
        if (!slowest) break;
        slowest->blocks++;
    }
    blocks = 0;
    for (int j = 0; j < MAX_PROJECTIONS; j++) a.first_block[j] = blocks, blocks += a.job[j].blocks;
    return blocks;
}

/* Two blocks of one launch must not fit on a multiprocessor, or another might get none. So a block asks for a
 * little more than half of it, or for what the launch before it has left. */
static int half_share(const cuda_backend *cuda) {
    const int both = cuda->gpu->multiprocessor_shared_bytes - 2 * RESERVED_BYTES,
              larger = both / 2 + (int)KIB;
    return cuda->gpu->primary_shared_bytes == larger ? both - larger : larger;
}

/* Where shared memory is short, fewer vectors go at a time. */
static void run(cuda_backend *cuda, gemv_args &a, int most_vectors) {
    const bool takes_half = a.rows == 1 && has_room_for_two(cuda);
    const int warps = a.rows > 1 && has_room_for_two(cuda) ? MANY_WARPS : FEW_WARPS;
    launch_shape shape = {dim3(1), (warps + 1) * WARP,
                          takes_half ? half_share(cuda) : cuda->gpu->block_shared_bytes - RESERVED_BYTES};
    for (int j = 0; j < a.jobs; j++) cut_up(a.job[j], warps);
    for (int passes = CEIL_DIV(a.rows, most_vectors);; passes++) {
        a.vectors = CEIL_DIV(a.rows, passes);
        shape.blocks.y = a.expert_ids ? 1 : CEIL_DIV(a.rows, a.vectors);
        shape.blocks.x = deal_blocks(a, cuda->gpu->multiprocessors / shape.blocks.y);
        bool fits = true;
        for (int j = 0; j < a.jobs; j++) fits &= fit(a, a.job[j], shape.shared_bytes);
        if (fits) break;
        assert(a.vectors > 1);
    }
    a.books = cuda->books;
    a.fills_gently = takes_half;
    launch_gemv(cuda, shape, a);
}

void decode_project(cuda_backend *cuda, const step *s, const project_op *op) {
    gemv_args a = {};
    a.rows = s->rows;
    for (const projection *p = op->job; p < op->job + op->count; p++) {
        const int heads = MAX_OF(p->heads, 1);
        a.job[a.jobs++] = {.data = (const uint8_t *)p->w.data,
                           .type = p->w.type,
                           .rows = p->w.rows / heads,
                           .cols = p->w.cols,
                           .matrices = heads,
                           .x = p->x,
                           .up = p->up,
                           .clamp = p->clamp,
                           .x_stride = p->x_stride,
                           .head_stride = p->head_stride,
                           .y = p->y,
                           .y_stride = p->w.rows,
                           .independent = p->independent && follows_gemv(cuda)};
    }
    run(cuda, a, MOST_VECTORS);
}

static gemv_job experts_job(const step *s, const experts_op *op, int part, const float *x, float *y) {
    const int rows = part == EXPERT_DOWN ? op->hidden : op->width,
              cols = part == EXPERT_DOWN ? op->width : op->hidden;
    return {.part = part,
            .type = op->type[part],
            .rows = rows,
            .cols = cols,
            .matrices = s->rows * op->used,
            .x = x,
            .clamp = op->clamp,
            .x_stride = cols,
            .y = y,
            .y_stride = rows};
}

void decode_experts(cuda_backend *cuda, const step *s, const experts_op *op) {
    const int pairs = s->rows * op->used;
    arena scratch = scratch_of(cuda);
    float *gate = ARENA_ARRAY(&scratch, float, pairs * op->width),
          *up = ARENA_ARRAY(&scratch, float, pairs * op->width);

    gemv_args expand = {};
    expand.rows = s->rows;
    expand.expert_ids = op->expert_ids;
    expand.used = op->used;
    expand.table = op->table;
    expand.deferred = op->deferred;
    expand.s = *s;
    gemv_args contract = expand;

    expand.ids_ready = follows_gemv(cuda);
    expand.job[expand.jobs++] = experts_job(s, op, EXPERT_GATE, op->x, gate);
    expand.job[expand.jobs++] = experts_job(s, op, EXPERT_UP, op->x, up);
    expand.job[0].independent = expand.job[1].independent = op->independent && follows_gemv(cuda);
    run(cuda, expand, EXPERT_VECTORS);

    contract.ids_ready = true;
    contract.job[contract.jobs++] = experts_job(s, op, EXPERT_DOWN, gate, op->out);
    contract.job[0].up = up;
    run(cuda, contract, EXPERT_VECTORS);
}

/* The operations of a decode step, as instructions. */
#include "ops/cuda/decode/recorder.cuh"

/* ---- GEMV */

/* All that follows from a matrix's format and shape. */
static gemv_operands shape_of(const cuda_backend *cuda, const step *s, quant_type type, int rows, int cols) {
    const bool floats = is_float_type(type);
    gemv_operands g = {};
    g.type = type, g.rows = rows, g.cols = cols;
    g.bands = floats ? rows : CEIL_DIV(rows, TILE_ROWS);
    g.band_bytes = floats ? (int)quant_bytes(type, cols) : (int)band_bytes(type, cols);
    g.row_tiles = CEIL_DIV(cols, floats ? (int)FLOAT_TILE_COLS : (int)SPAN_COLS);
    g.tile_bytes = floats ? (int)quant_bytes(type, FLOAT_TILE_COLS) : tile_bytes(type);
    while (2 << g.slot_shift <= WORKERS && g.tile_bytes * 2 << g.slot_shift <= most_slot_bytes(cuda))
        g.slot_shift++;
    if (codebook_of(type).bytes > 0) {
        g.book_shift = book_shift(type), g.book_entries = codebook_entries(type);
        g.book_offset = codebook_of(type).offset;
        g.staged_at = sizeof(uint4) + (g.book_entries << g.book_shift);
    }
    g.staged_tiles =
        MIN_OF((work_area_bytes(cuda, s->rows) - g.staged_at) / staged_bytes(type), BATCH_PRODUCTS);
    return g;
}

static bool stages_alike(const gemv_operands &a, const gemv_operands &b) {
    const auto form = [](const gemv_operands &g) {
        return is_float_type((quant_type)g.type) + 2 * has_evens_first((quant_type)g.type);
    };
    return a.x == b.x && a.up == b.up && a.clamp == b.clamp && a.cols == b.cols &&
           a.staged_at == b.staged_at && a.book_offset == b.book_offset && form(a) == form(b);
}

/* Whether the blocks meet after one of the instructions between the latest GEMV and the one before. */
static bool follows_meeting(const recorder &r) {
    int i = r.p.count - 2;
    while (i >= 0 && r.p.list[i].kind != DO_GEMV && !r.p.list[i].is_awaited) i--;
    return i >= 0 && r.p.list[i].kind != DO_GEMV;
}

/* x has `x_count` floats and y has `y_count`. */
static void append_gemv(cuda_backend *cuda, gemv_operands g, int64_t x_count, int64_t y_count,
                        wait_kind waits = ALL_WAIT) {
    recorder &r = *cuda->decode;
    const gemv_operands *last = r.last_gemv;
    g.x_is_kept = g.x == r.kept_x.data && x_count * sizeof(float) <= r.kept_x.bytes;
    gemv_operands &added = append(cuda, DO_GEMV, g,
                                  {uses(READS, g.x_is_kept ? nullptr : g.x, x_count),
                                   uses(READS, g.up, x_count), uses(WRITES, g.y, y_count)},
                                  waits);
    if (!last || waits_anew(r, r.p.count - 1) || !stages_alike(*last, g)) r.inputs++;
    added.input = r.inputs, added.has_time = follows_meeting(r);
    r.p.list[r.p.count - 1].type = g.type;
    r.last_gemv = &added;
}

/* The passes read the same bands at the same time, so all but one find them in L2. A block that keeps to one
 * head stages its vectors once. Other deals are left to deal_bands(). */
static void divide_blocks(gemv_operands &g, int blocks) {
    auto &deal = g.dense;
    const int heads = deal.all_bands / g.bands;
    deal.blocks = blocks /= CEIL_DIV(deal.step_rows, deal.vectors);
    if (heads > 1 && 16 * (blocks % heads) <= blocks && g.bands % (blocks / heads) == 0)
        deal.each = g.bands / (blocks / heads);
}

/* Every block of a pass stages all its vectors, so a wide pass needs many bands for each block to pay. */
static int most_vectors(const matrix &w, int rows, int blocks) {
    constexpr int MANY_BANDS = 16;
    if (is_float_type(w.type)) return MOST_VECTORS / 2;
    const bool is_wide = rows > MOST_PACKED_VECTORS || w.rows / TILE_ROWS >= MANY_BANDS * blocks;
    return has_bit_planes(w.type) && is_wide ? MOST_PACKED_VECTORS : MOST_VECTORS;
}

static void record_projection(cuda_backend *cuda, const step *s, const projection &job, wait_kind waits) {
    const int heads = MAX_OF(job.heads, 1), blocks = cuda->gpu->multiprocessors,
              vectors = CEIL_DIV(s->rows, CEIL_DIV(s->rows, most_vectors(job.w, s->rows, blocks)));
    for (int64_t row = 0; row < s->rows; row += vectors * blocks) {
        reserve_instructions(cuda, s, 1);
        const int rows = MIN_OF(s->rows - (int)row, vectors * blocks);
        gemv_operands g = shape_of(cuda, s, job.w.type, job.w.rows / heads, job.w.cols);
        g.data = (const uint8_t *)job.w.data;
        g.x = job.x + row * job.x_stride, g.up = job.up ? job.up + row * job.x_stride : nullptr;
        g.y = job.y + row * job.w.rows;
        g.clamp = job.clamp;
        g.x_stride = job.x_stride, g.head_stride = job.head_stride, g.y_stride = job.w.rows;
        g.dense.all_bands = heads * g.bands, g.dense.step_rows = rows, g.dense.vectors = vectors;
        divide_blocks(g, blocks);
        append_gemv(cuda, g, (int64_t)(rows - 1) * job.x_stride + (heads - 1) * job.head_stride + job.w.cols,
                    (int64_t)rows * job.w.rows, waits);
    }
}

/* A job that must wait does not hold up the blocks that have only later ones. */
void decode_project(cuda_backend *cuda, const step *s, const project_op *op) {
    for (int i = 0; i < op->count; i++)
        record_projection(cuda, s, op->job[i], i + 1 < op->count ? ITS_BLOCKS_WAIT : ALL_WAIT);
}

/* ---- Experts */

void decode_route(cuda_backend *cuda, const step *s, const route_op *op) {
    recorder &r = reserve_instructions(cuda, s, 1);
    const int pairs = s->rows * op->used;
    memory_access ids = uses(WRITES, op->expert_ids, pairs);
    append(cuda, DO_ROUTE, route_operands{*op},
           {uses(READS, op->logits, s->rows * op->experts), ids, uses(WRITES, op->weights, pairs)});
    ids.index = r.p.count - 1;
    r.chosen_ids = ids;
}

/* The planner comes to it with the next instruction, so nothing may have waited for the choice. */
static void leave_to_planner(recorder &r, int index) {
    for (int i = index; i < r.p.count; i++)
        if (r.p.list[i].is_awaited) return;
    for (memory_access *a = r.open; a < r.open + r.open_count; a++)
        if (a->index == index) a->index = r.p.count;
    route_operands &route = operands_at<route_operands>(r, index);
    route.only_ranks = true;
    r.key_bytes = MAX_OF(r.key_bytes, ROUND_UP(route.op.experts, WARP) * (int)sizeof(uint32_t));
}

/* Returns the instruction that lists them. If that is the one that chose them, the fetcher can start on them
 * while the instructions since then run. */
static int list_experts(cuda_backend *cuda, const step *s, const experts_op *op) {
    recorder &r = *cuda->decode;
    const memory_access ids = uses(READS, op->expert_ids, s->rows * op->used), chosen = r.chosen_ids;
    r.chosen_ids = {};
    r.p.deferred = op->deferred, r.has_experts = true;
    r.most_readings =
        MAX_OF(r.most_readings, s->rows * op->used * 16 / (15 * cuda->gpu->multiprocessors) + 3);
    if (chosen.data == ids.data && chosen.bytes == ids.bytes) {
        operands_at<route_operands>(r, chosen.index).table = op->table;
        if (s->rows == 1) leave_to_planner(r, chosen.index);
        return chosen.index;
    }
    route_operands list = {{op->experts, op->used}, op->table};
    list.op.expert_ids = (int32_t *)op->expert_ids;
    append(cuda, DO_ROUTE, list, {ids});
    return r.p.count - 1;
}

void decode_experts(cuda_backend *cuda, const step *s, const experts_op *op) {
    const recorder &r = *cuda->decode;
    if (r.has_experts && memcmp(&r.p.deferred, &op->deferred, sizeof op->deferred) != 0) end_program(cuda);
    reserve_instructions(cuda, s, 1 + EXPERT_PARTS);
    const int64_t pairs = s->rows * op->used;
    const int16_t listed_by = list_experts(cuda, s, op);
    arena scratch = scratch_of(cuda);
    float *gate = ARENA_ARRAY(&scratch, float, pairs * op->width),
          *up = ARENA_ARRAY(&scratch, float, pairs * op->width);

    for (const int part : {EXPERT_GATE, EXPERT_UP}) {
        gemv_operands g = shape_of(cuda, s, op->type[part], op->width, op->hidden);
        g.x = op->x, g.x_stride = op->hidden;
        g.y = part == EXPERT_GATE ? gate : up, g.y_stride = op->width;
        g.experts = {(int16_t)part, (int16_t)op->used, listed_by, 2, part == EXPERT_UP};
        append_gemv(cuda, g, s->rows * op->hidden, pairs * op->width);
    }
    gemv_operands g = shape_of(cuda, s, op->type[EXPERT_DOWN], op->hidden, op->width);
    g.x = gate, g.up = up, g.clamp = op->clamp, g.x_stride = op->width;
    g.y = op->out, g.y_stride = op->hidden;
    g.experts = {EXPERT_DOWN, 1, listed_by, 1, 0};
    append_gemv(cuda, g, pairs * op->width, pairs * op->hidden);
}

/* ---- The residual */

/* If the branch comes from the instruction before, that can be dealt so that each block mixes the channels
 * that it made, and no block waits for another. Returns how many those are, or 0. */
static int take_own_channels(cuda_backend *cuda, const step *s, const residual_op *op) {
    recorder &r = *cuda->decode;
    if (!r.last_gemv || op->experts_used > 0) return 0;
    gemv_operands &g = operands_at<gemv_operands>(r, r.p.count - 1);
    if (!g.data || g.y != op->branch || g.rows != op->hidden || g.y_stride != op->hidden ||
        g.dense.vectors < s->rows || is_float_type((quant_type)g.type))
        return 0;
    const int each = CEIL_DIV(g.bands, g.dense.blocks);
    if (op->hc.fn && each * TILE_ROWS % MIX_SLICE != 0) return 0;
    g.dense.each = each;
    return each * TILE_ROWS;
}

static void append_mix(cuda_backend *cuda, const step *s, const residual_op *op, float *sums) {
    const int64_t values = s->rows * op->hidden, pairs = s->rows * op->experts_used;
    const int own = take_own_channels(cuda, s, op), slices = op->hidden / MIX_SLICE;
    const mix_operands mix = {*op, sums, own ? own : CEIL_DIV(slices, cuda->gpu->multiprocessors) * MIX_SLICE,
                              own > 0};
    append(
        cuda, DO_MIX, mix,
        {uses(own ? READS_OWN : READS, op->branch, values), uses(READS, op->expert_out, pairs * op->hidden),
         uses(READS, op->expert_weights, pairs), uses(READS, op->streams > 1 ? op->gates : nullptr, s->rows),
         uses(WRITES, op->residual, values * op->streams), uses(WRITES, sums, s->rows * MIX_SUMS * slices)});
}

void decode_residual(cuda_backend *cuda, const step *s, const residual_op *op) {
    constexpr int MOST_KEPT_BYTES = 32 << 10;
    recorder &r = reserve_instructions(cuda, s, 2);
    float *sums = op->hc.fn ? (float *)cuda->scratch : nullptr;
    if (op->experts_used > 0 || op->branch || op->hc.fn) append_mix(cuda, s, op, sums);

    const int64_t values = s->rows * op->hidden;
    const memory_access x = uses(WRITES, op->x, values);
    const bool keeps_x = s->rows == 1 && has_large_shared_memory(cuda) && x.bytes <= MOST_KEPT_BYTES;
    append(cuda, DO_MERGE, merge_operands{*op, sums, keeps_x},
           {uses(READS, op->residual, values * op->streams), uses(READS, sums, values / MIX_SLICE * MIX_SUMS),
            x, uses(WRITES_LATE, op->hc.fn ? op->gates : nullptr, s->rows)});
    if (!keeps_x) return keep_to_last_blocks(r, s->rows);
    r.kept_x = x;
    r.kept_bytes = MAX_OF(r.kept_bytes, (int)x.bytes);
}

/* ---- KDA */

void decode_kda(cuda_backend *cuda, const step *s, const kda_op *op) {
    recorder &r = *cuda->decode;
    for (int i = 0; i < r.p.count; i++)
        if (r.p.list[i].kind == DO_KDA && operands_at<kda_op>(r, i).state == op->state) end_program(cuda);
    reserve_instructions(cuda, s, 1);
    const int64_t values = s->rows * op->heads * KDA_DIM;
    append(cuda, DO_KDA, *op,
           {uses(READS, op->qkv[0], values), uses(READS, op->qkv[1], values), uses(READS, op->qkv[2], values),
            uses(READS, op->decay, values), uses(READS, op->gate, values),
            uses(READS, op->beta, values / KDA_DIM), uses(WRITES, op->out, values)});
}

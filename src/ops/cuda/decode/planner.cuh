/* planner.cuh - the warp that goes ahead of the others, and turns instructions into the block's tasks.
 *
 * A block's share of a GEMV is a few segments: some bands of one matrix, times a few vectors. Each is a
 * task, or several where the vectors do not fit in shared memory whole and the columns go in chunks. */
#ifndef SLUICE_OPS_CUDA_DECODE_PLANNER_CUH
#define SLUICE_OPS_CUDA_DECODE_PLANNER_CUH

#include "ops/cuda/decode/block.cuh"
#include "ops/cuda/decode/route.cuh"

struct planner {
    const program &p;
    int index;         /* of the instruction at hand */
    int wait;          /* that the next task must make */
    bool has_time;     /* for the next GEMV that gives the block a task */
    uint32_t tasks;    /* posted so far */
    int book;          /* 1 more than the offset of the one in the work area */
    int staged_vector; /* see is_staged() */

    MEMBER task &open_task(void) const {
        wait_for_turn_before(control().retired, tasks);
        return control().tasks[tasks % QUEUED_TASKS];
    }

    MEMBER void post(task &t, instruction_kind kind, int needs = 0) {
        if (lane_id() == 0) t.head = {kind, index, wait, needs};
        wait = NO_INSTRUCTION;
        warp_arrive(&control().posted[tasks++ % QUEUED_TASKS]);
    }
};

/* Lane v has the offsets of vector v. */
struct gemv_segment {
    const uint8_t *data;
    int band, end_band, vectors, x_offset, y_offset;
    bool is_last;
};

/* Two blocks that meet within a reading work this out from the same numbers. */
DEVICE int band_at(const gemv_operands &g, const expert_reading &reading, int cost) {
    const int all = g.experts.parts * g.bands,
              band = cost == reading.cost
                         ? all
                         : (int)fmaf((float)cost * (float)all, quick_inverse((float)reading.cost), 0.5f);
    return min(max(band - g.experts.parts_before * g.bands, 0), g.bands);
}

/* A short share of a reading may come to no band, so the last segment is the last that has some. */
DEVICE int count_expert_segments(const program &p, const gemv_operands &g) {
    int count = 0;
    const int listed = agreed(control().readings);
#pragma unroll 1
    for (int first = 0, i = lane_id(); first < listed; first += WARP, i += WARP)
        if (const expert_reading &r = readings(p)[min(i, listed - 1)];
            i < listed && band_at(g, r, r.from) < band_at(g, r, r.to))
            count = i + 1;
    return __reduce_max_sync(ALL_LANES, count);
}

DEVICE bool find_expert_segment(const program &p, const gemv_operands &g, int index, int count,
                                gemv_segment &out) {
    if (index >= count) return false;
    const expert_reading &reading = readings(p)[index];
    const int pair = reading.pair[lane_id() % MOST_VECTORS];
    out = {(const uint8_t *)uniform((uintptr_t)reading.address.part[g.experts.part]),
           agreed(band_at(g, reading, reading.from)),
           agreed(band_at(g, reading, reading.to)),
           agreed(reading.vectors),
           small_quotient(pair, g.experts.pairs_per_vector) * g.x_stride,
           pair * g.y_stride,
           index + 1 == count};
    return true;
}

DEVICE bool find_dense_segment(const gemv_operands &g, int index, gemv_segment &out) {
    const auto &deal = g.dense;
    const int pass = (int)blockIdx.x < deal.blocks ? 0 : small_quotient(blockIdx.x, deal.blocks),
              first_row = pass * deal.vectors, place = blockIdx.x - pass * deal.blocks - deal.first_block;
    const int first = max(place * deal.each - deal.fewer, 0),
              end = min((place + 1) * deal.each - deal.fewer, deal.all_bands);
    const int head = (first < g.bands ? 0 : small_quotient(first, g.bands)) + index, skipped = head * g.bands;
    if (first_row >= deal.step_rows || max(first, skipped) >= end) return false;
    const int row = first_row + lane_id() % MOST_PACKED_VECTORS;
    out = {g.data + (int64_t)skipped * g.band_bytes,
           max(first - skipped, 0),
           min(end - skipped, g.bands),
           min((int)deal.vectors, deal.step_rows - first_row),
           row * g.x_stride + head * g.head_stride,
           row * g.y_stride + head * g.rows,
           end <= skipped + g.bands};
    return true;
}

/* Whether the work area holds the vectors from this tile on already. It will afterwards. A lane remembers one
 * vector's offset, or something that they all share. */
DEVICE bool is_staged(planner &ahead, const gemv_operands &g, const gemv_segment &s, int tile) {
    const int lane = lane_id(), shared = lane == WARP - 1 ? g.input << 16 | tile : -1,
              own = lane < s.vectors ? s.x_offset : shared;
    const bool same = __all_sync(ALL_LANES, own == ahead.staged_vector);
    ahead.staged_vector = own;
    return same;
}

/* Whole bands of whole tiles follow each other in memory, and are one run. */
DEVICE task::copy_plan plan_copies(const gemv_operands &g, const gemv_segment &s, int tile, int tiles,
                                   bool has_time) {
    const int band_room = tiles * g.tile_bytes, bands = band_room == g.band_bytes ? s.end_band - s.band : 1,
              skipped = tile * g.tile_bytes;
    return {s.data + (int64_t)s.band * g.band_bytes + skipped,
            min(bands * band_room, bands * g.band_bytes - skipped), bands * band_room, g.band_bytes,
            has_time};
}

/* The adder begins a batch only when it is whole, so a long one would end long after its products. */
DEVICE int most_batch_bands(bool floats, int band_tiles) {
    return floats ? (int)WARP : band_tiles == 1 ? (int)WORKERS : WARP / 4;
}

/* The chunk is so many tiles of each band, from `tile` on. */
DEVICE void post_chunk(planner &ahead, const gemv_operands &g, const gemv_segment &s, int tile, int tiles) {
    const quant_type type = (quant_type)g.type;
    const bool floats = is_float_type(type), stages = !is_staged(ahead, g, s, tile);
    const int lane = lane_id(), tile_cols = floats ? (int)FLOAT_TILE_COLS : (int)SPAN_COLS,
              first_col = tile * tile_cols, cols = min(g.cols - first_col, tiles * tile_cols),
              first_row = s.band * (floats ? 1 : (int)TILE_ROWS), bands = s.end_band - s.band,
              batch_bands =
                  min(small_quotient(BATCH_PRODUCTS, tiles * s.vectors), most_batch_bands(floats, tiles)),
              book = g.book_shift ? 1 + g.book_offset : 0;
    /* Lane w has where worker w begins, and lane WORKERS how far all move on. */
    const uint32_t tile_staged = s.vectors * staged_bytes(type),
                   staged = (lane - small_quotient(lane, tiles) * tiles) * tile_staged;
    task &t = ahead.open_task();
    if (lane < WORKERS) t.first_staged[lane] = staged;
    if (lane < MOST_PACKED_VECTORS) t.x_offset[lane] = s.x_offset, t.y_offset[lane] = s.y_offset;
    if (lane == WORKERS) {
        t.walk = {.tiles = bands * tiles,
                  .batch_tiles = batch_bands * tiles,
                  .tile_bytes = g.tile_bytes,
                  .slot_shift = g.slot_shift,
                  .vectors = s.vectors,
                  .staged_at = (uint32_t)WORK_AT + g.staged_at,
                  .staged_step = staged,
                  .staged_end = tiles * tile_staged,
                  .last_cols = cols - (tiles - 1) * tile_cols};
        t.staging = {.x = (g.x_is_kept ? kept_x(ahead.p) : g.x) + first_col,
                     .up = g.up ? g.up + first_col : nullptr,
                     .cols = cols,
                     .spans = tiles * (tile_cols / SPAN_COLS) * s.vectors,
                     .clamp = g.clamp,
                     .order = has_evens_first(type) ? 0x75316420u : 0x76543210u,
                     .vectors = s.vectors,
                     .inverse_vectors = small_quotient(1 << 16, s.vectors) + 1};
        t.book = {g.book_offset, g.book_entries ? g.book_shift : 0};
        t.copies = plan_copies(g, s, tile, tiles, ahead.has_time);
        t.sums = {.y = g.y + first_row,
                  .rows = g.rows - first_row,
                  .bands = bands,
                  .batch_bands = batch_bands,
                  .band_tiles = tiles,
                  .continues = tile > 0,
                  .is_last = s.is_last && tile + tiles == g.row_tiles};
    }
    ahead.post(t, DO_GEMV,
               (stages ? NEEDS_VECTORS : 0) | (book && book != ahead.book ? NEEDS_CODEBOOK : 0) |
                   (floats ? NEEDS_FLOATS : 0) | (g.up ? NEEDS_SWIGLU : 0));
    ahead.book = book, ahead.has_time = false;
}

DEVICE void plan_gemv(planner &ahead, const gemv_operands &g) {
    if (!g.data && g.experts.part == EXPERT_GATE) {
        const route_operands &route = operands_of<route_operands>(ahead.p, g.experts.listed_by);
        barrier_wait(&control().ended[g.experts.listed_by], 0);
        if (route.only_ranks) finish_route(ahead.p, route);
    }
    ahead.has_time |= g.has_time;
    const int count = g.data ? 0 : count_expert_segments(ahead.p, g);
    gemv_segment s;
#pragma unroll 1
    for (int i = 0; g.data ? find_dense_segment(g, i, s) : find_expert_segment(ahead.p, g, i, count, s);
         i++) {
        /* A power of two keeps the workers evenly busy. */
        const int room = s.vectors == 1 ? g.staged_tiles : small_quotient(g.staged_tiles, s.vectors),
                  chunk = g.row_tiles <= room ? g.row_tiles : 1 << (31 - __clz(room));
#pragma unroll 1
        for (int tile = 0; tile < g.row_tiles && s.band < s.end_band; tile += chunk)
            post_chunk(ahead, g, s, tile, min(chunk, g.row_tiles - tile));
    }
}

#endif

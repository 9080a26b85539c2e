/* gemv_patch.cuh - a warp's run through the tiles of a patch, and the sums that it leaves for its block.
 * For the narrow formats the time goes to issuing instructions, so the loops here do as little else as they
 * can. */
#ifndef SLUICE_OPS_CUDA_GEMV_PATCH_CUH
#define SLUICE_OPS_CUDA_GEMV_PATCH_CUH

#include "ops/cuda/gemv_ring.cuh"
#include "ops/cuda/gemv_tile.cuh"

/* A block's sums lie as [band][vector][warp][TILE_ROWS]. */
DEVICE float *sums_of(const gemv_job &job) {
    return (float *)(dynamic_shared() + job.layout.sums_at);
}

/* A warp clears its own, for so many bands and vectors. */
DEVICE void clear_sums(const gemv_job &job, int warp, int count) {
    for (int i = lane_id() / 4; i < count; i += WARP / 4)
        store4(sums_of(job) + ((i << job.layout.warp_shift) + warp) * TILE_ROWS + lane_id() % 4 * 4,
               splat4(0));
    __syncwarp();
}

/* Where a tile's parts lie: its weights in shared memory, and the rest from where the warp's first do. */
struct tile_place {
    uint32_t weights, staged, sums;
};

/* Calls visit(place) for each stripe of each band, as the ring brings them. Counting through bands, stripes
 * and slots would take a tenth of the instructions, so each lane works out one tile's place beforehand. */
template <typename Visit>
DEVICE void each_tile(const gemv_layout &layout, int vectors, int span_bytes, const patch &part,
                      ring_cursor &ring, Visit visit) {
    ring_barriers *slots = held(&barriers());
    const bool whole_rows = layout.slot_stripes > 1;
    const int tiles = uniform(part.bands * part.stripes);
#pragma unroll 1
    for (int first = 0; first < tiles; first += WARP) {
        const int tile = first + lane_id(), band = small_quotient(tile, part.stripes),
                  stripe = tile - band * part.stripes;
        const ring_cursor at = ring.after(layout, whole_rows ? band : tile);
        const uint32_t weights = at.offset(layout) + (whole_rows ? stripe * layout.stripe_bytes : 0),
                       staged = stripe * vectors * span_bytes,
                       sums = band * vectors * TILE_ROWS * sizeof(float) << layout.warp_shift;
        /* In two words. A way's vectors and a block's sums each take under 64 KiB. */
        static_assert(MOST_SLOTS == 8, "three bits for the slot");
        const uint32_t own_slot = held(weights << 8 | at.slot << 3 | at.lap % 2u),
                       own_rest = held(staged << 16 | sums);
        const int count = held(min(tiles - first, (int)WARP));
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            const uint32_t slot = __shfl_sync(ALL_LANES, own_slot, i),
                           rest = __shfl_sync(ALL_LANES, own_rest, i);
            phase_barrier *filled = &slots->filled[slot >> 3 & 7];
            barrier_wait(filled, slot & 1);
            visit(tile_place{slot >> 8, rest >> 16, rest & 0xffff});
            give_back_stripe(&slots->emptied[slot >> 3 & 7]);
        }
    }
    ring = ring.after(layout, whole_rows ? part.bands : tiles);
}

template <quant_type TYPE>
DEVICE void multiply_floats(const gemv_args &a, const gemv_job &job, int vectors, const patch &part,
                            ring_cursor &ring) {
    const gemv_layout &layout = job.layout;
    const warp_place place(layout);
    const int col = place.way * SPAN_COLS + 8 * lane_id(),
              at = place.set * FLOAT_TILE_ROWS * layout.pitch + col * (span_bytes(TYPE) / SPAN_COLS);
    const int own_stripes =
                  (job.cols - col + (SPAN_COLS << layout.way_shift) - 1) / SPAN_COLS >> layout.way_shift,
              staged_end = (own_stripes - part.first_stripe) * vectors * staged_bytes(TYPE);
    const uint8_t *staged = staged_spans(a, job, place.way, staged_bytes(TYPE));
    float *sums = sums_of(job) + place.warp * TILE_ROWS;
    each_tile(layout, vectors, staged_bytes(TYPE), part, ring, [&](const tile_place &of) {
        const float_tile<TYPE> tile(dynamic_shared() + of.weights + at, layout.pitch,
                                    (int)of.staged < staged_end);
#pragma unroll 2
        for (int v = 0; v < vectors; v++)
            tile.multiply((const float4 *)(staged + of.staged + v * staged_bytes(TYPE)),
                          (float *)((uint8_t *)sums + of.sums) + (v * TILE_ROWS << layout.warp_shift));
    });
}

template <quant_type TYPE, bool SEVERAL>
DEVICE void multiply_integers(const gemv_args &a, const gemv_job &job, const uint8_t *matrix, int vectors,
                              const patch &part, ring_cursor &ring) {
    static_assert(group<TYPE>::IN_IQ2_ORDER == is_iq2_type(TYPE), "as the vectors were prepared");
    const gemv_layout &layout = job.layout;
    const warp_place place(layout);
    /* From lane_id(), all that follows would be hoisted out for every format at once. */
    const int lane = __shfl_sync(ALL_LANES, lane_id(), lane_id());
    const int quarter = quarter_of(TYPE, layout.way_shift, place.way, lane & 3), g = lane >> 2;
    const uint32_t at =
        slot_offset(layout, matrix, place.set * TILE_ROWS + g) + quarter / 4u * span_bytes(TYPE);
    const int skew = span_bytes(TYPE) % 4 == 0 && !has_short_blocks(TYPE) ? 0 : held(at & 2);
    const uint8_t *upper = held(dynamic_shared() + (at - skew)),
                  *lower = held(upper + 8 * layout.pitch + 2 * layout.gap);
    const book_view book(TYPE, held(shared_book()), book_copies(TYPE), lane);
    vector_reader x(*(const staged_span *)staged_spans(a, job, place.way, staged_bytes(TYPE)), lane);
    uint8_t *sums = held((uint8_t *)(sums_of(job) + place.warp * TILE_ROWS + g + (lane & 1) * 8));
    const int vector_sums = TILE_ROWS << layout.warp_shift;
    lane_totals last = {held(lane & 1) != 0, held(lane & 2) == 0, {0, 0}, (float *)sums};
    each_tile(layout, vectors, staged_bytes(TYPE), part, ring, [&](const tile_place &of) {
        integer_tile<TYPE> tile({upper + of.weights, skew}, {lower + of.weights, skew}, quarter & 3, book);
        if (SEVERAL) tile.hold();
        const auto times_vector = [&](int staged, float *sum_of_vector) {
            const float sum = last.new_sum();
            tile.multiply(x, staged, last.of_row);
            last.store(sum);
            last.sum = sum_of_vector;
        };
        times_vector(of.staged, (float *)(sums + of.sums)); /* apart, so that it overlaps the decoding */
#pragma unroll 1
        for (int v = 1; v < vectors; v++)
            times_vector(of.staged + v * staged_bytes(TYPE), last.sum + vector_sums);
    });
    last.store(last.new_sum());
}

/* Adds up the ways. A warp takes 32 rows of a vector at a time. */
DEVICE void store_sums(const gemv_job &job, const matrix_work &work, int first_band, int bands) {
    const gemv_layout &layout = job.layout;
    const int first_row = first_band * layout.band_rows,
              rows = min(bands * layout.band_rows, job.rows - first_row);
    const int tile_shift = is_float_type(job.type) ? 2 : 4;
    static_assert(FLOAT_TILE_ROWS == 4 && TILE_ROWS == 16, "the shifts above");
    for (int v = 0, first = uniform(warp_id()) * WARP;; first += WARP << layout.warp_shift) {
        for (; first >= rows; first -= ROUND_UP(rows, WARP))
            if (++v == work.vectors) return;
        const int row = first + lane_id(), y_offset = __shfl_sync(ALL_LANES, work.y_offset, v);
        if (row >= rows) continue;
        /* Counted through all bands, so many warps have the tiles above this row's. */
        const int warps = row >> tile_shift << layout.way_shift, band = warps >> layout.warp_shift;
        const float *sums = sums_of(job) +
                            (((band * (work.vectors - 1) + v) << layout.warp_shift) + warps) * TILE_ROWS +
                            (row & ((1 << tile_shift) - 1));
        float sum = 0;
#pragma unroll
        for (int way = 0; way < MOST_WAYS; way++) sum += way >> layout.way_shift ? 0 : sums[way * TILE_ROWS];
        job.y[y_offset + first_row + row] = sum;
    }
}

#endif

/* Matrices times a few vectors. Limited by reading the weights once, and for the narrowest formats by the
 * instructions that decode them: judge it in GB/s.
 *
 * One kernel serves every format, and a launch may mix them. In each block one warp streams weights into a
 * ring in shared memory, which it fills before the previous kernel has ended. The others prepare the vectors,
 * multiply their tile of every slot, and at last add up each other's sums.
 *
 * Which warp sums what depends on the matrix's width and format alone, so a vector's result is the same bits
 * whatever else is in the step. */
#include "backend/cuda/matvec_ring.cuh"
#include "backend/cuda/matvec_tile.cuh"

/* The ring is filled a slot at a time at first. All at once, the requests would queue in the memory system,
 * and the kernel that is still running would wait behind them for each of its reads. */
DEVICE void fetch_weights(uint64_t *stamp, const matvec_args &a, const matvec_job &job, band_run run,
                          ring_cursor ring) {
    const matvec_layout &layout = job.layout;
    const int slot_row_bytes = layout.slot_stripes * layout.stripe_bytes;
    while (run.left > 0) {
        const uint8_t *data = matrix_data(a, job, run.matrix);
        const int bands = run.batch(layout, vectors_of(a, job, run.matrix));
        for (int first = 0; first < layout.stripes; first += layout.staged_stripes) {
            const int end = min((first + layout.staged_stripes) * layout.stripe_bytes, layout.row_bytes);
            for (int band = run.band; band < run.band + bands; band++) {
                const int row = band * layout.band_rows;
                for (int at = first * layout.stripe_bytes; at < end; at += slot_row_bytes) {
                    if (a.fills_gently && ring.lap == 0 && ring.slot > 0)
                        barrier_wait(&ring.barriers.filled[ring.slot - 1], 0);
                    if (ring.lap == 1 && ring.slot == 0) begin_kernel(stamp);
                    ring.fill(layout, data + (int64_t)row * layout.row_bytes + at,
                              min(layout.band_rows, job.rows - row), min(slot_row_bytes, end - at));
                }
            }
        }
        run.advance(layout, bands);
    }
    begin_kernel(stamp);
    async_commit();
    async_wait<0>();
}

/* A block's sums lie as [band][vector][warp][TILE_ROWS]. */
DEVICE float *sums_of(const matvec_job &job) {
    return (float *)(dynamic_shared() + job.layout.sums_at);
}

/* Calls visit(weights, stripe, staged, sums) for each stripe of each band, as the ring brings them. */
template <quant_type TYPE, typename Visit>
DEVICE void each_stripe(const matvec_args &a, const matvec_job &job, int vectors, const patch &part,
                        ring_cursor &ring, Visit visit) {
    const matvec_layout &layout = job.layout;
    const warp_place place(layout);
    float *sums = sums_of(job) + place.warp * TILE_ROWS;
    const int end = part.first_stripe + part.stripes;
#pragma unroll 1
    for (int band = 0; band < part.bands; band++, sums += vectors * TILE_ROWS << layout.warp_shift) {
        const uint8_t *staged = staged_spans(a, job, place.way, staged_bytes(TYPE));
#pragma unroll 1
        for (int stripe = part.first_stripe; stripe < end;) {
            const uint8_t *weights = ring.take(layout);
            const int slot_end = stripe + layout.slot_stripes;
#pragma unroll 1
            do {
                visit(weights, stripe, staged, sums);
                weights += layout.stripe_bytes, staged += vectors * staged_bytes(TYPE);
            } while (++stripe < slot_end);
            ring.give_back(layout);
        }
    }
}

template <quant_type TYPE, bool SEVERAL>
DEVICE void multiply_patch(const matvec_args &a, const matvec_job &job, const matrix_work &work,
                           const patch &part, ring_cursor &ring) {
    const matvec_layout &layout = job.layout;
    const warp_place place(layout);
    const int vectors = SEVERAL ? work.vectors : 1, vector_sums = TILE_ROWS << layout.warp_shift,
              first_row = place.set * tile_rows_of(TYPE);
    if constexpr (is_float_type(TYPE)) {
        const int col = place.way * SPAN_COLS + 8 * lane_id(),
                  at = first_row * layout.pitch + col * (span_bytes(TYPE) / SPAN_COLS);
        const auto multiply = [&](const uint8_t *weights, int stripe, const uint8_t *staged, float *sums) {
            const float_tile<TYPE> tile(weights + at, layout.pitch,
                                        (stripe * SPAN_COLS << layout.way_shift) + col < job.cols);
#pragma unroll 2
            for (int v = 0; v < vectors; v++)
                tile.multiply((const float4 *)(staged + v * staged_bytes(TYPE)), stripe == 0,
                              sums + v * vector_sums);
        };
        each_stripe<TYPE>(a, job, vectors, part, ring, multiply);
    } else {
        static_assert(group<TYPE>::IN_IQ2_ORDER == (IQ2_TYPES >> TYPE & 1), "as the vectors were prepared");
        const int quarter = quarter_of(TYPE, layout.way_shift, place.way, lane_id() % 4);
        const uint32_t at =
            slot_offset(layout, work.data, first_row + lane_id() / 4) + quarter / 4u * span_bytes(TYPE);
        const uint32_t skew = span_bytes(TYPE) % 4 == 0 && !has_short_blocks(TYPE) ? 0 : at & 2,
                       lower = 8 * layout.pitch;
        const book_view book(TYPE, dynamic_shared(), book_copies(TYPE));
        uint4 x[SEVERAL ? 2 : 1][2] = {};
        const auto multiply = [&](const uint8_t *weights, int stripe, const uint8_t *staged, float *sums) {
            const uint8_t *words = weights + (at - skew);
            const integer_tile<TYPE> tile({words, (int)skew}, {words + lower, (int)skew}, quarter & 3, book);
            /* The first stands apart so that it overlaps the decoding. */
            tile.multiply(*(const staged_span *)staged, x, stripe == 0, sums);
#pragma unroll 1
            for (int v = 1; v < vectors; v++)
                tile.multiply(((const staged_span *)staged)[v], x, stripe == 0, sums + v * vector_sums);
        };
        each_stripe<TYPE>(a, job, vectors, part, ring, multiply);
    }
}

/* Adds up the ways. A warp takes 32 rows of a vector at a time. */
DEVICE void store_sums(const matvec_job &job, const matrix_work &work, int first_band, int bands) {
    const matvec_layout &layout = job.layout;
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

template <bool SEVERAL>
DEVICE void multiply_bands(uint64_t *stamp, const matvec_args &a, const matvec_job &job, band_run run,
                           ring_cursor ring) {
    const matvec_layout &layout = job.layout;
    const warp_place place(layout);
    if (run.left == 0) return begin_kernel(stamp);
    if (codebook_of(job.type).bytes > 0) {
        if (place.warp < FEW_WARPS) spread_codebook(a.books, job.type);
        sync_first_warps(1 << layout.warp_shift);
    }
    const staging first = {
        staged_spans(a, job, place.way, staged_bytes(job.type)) + place.set * staged_bytes(job.type),
        quarter_of(job.type, layout.way_shift, place.way, lane_id() / 8) * QUARTER_COLS + lane_id() % 8 * 8,
        place.set};
    matrix_work work = work_on(a, job, run.matrix);
    begin_kernel(stamp);
    for (bool staged = false;;) {
        patch part = {run.band, run.batch(layout, work.vectors), 0, 0};
        for (; part.first_stripe < layout.stripes; part.first_stripe += part.stripes) {
            part.stripes = min(layout.staged_stripes, layout.stripes - part.first_stripe);
            if (!staged) stage_vectors(job, work, first, part);
            visit_type(job.type, [&](auto type) {
                multiply_patch<decltype(type)::value, SEVERAL>(a, job, work, part, ring);
            });
        }
        sync_first_warps(1 << layout.warp_shift);
        store_sums(job, work, part.first_band, part.bands);
        run.advance(layout, part.bands);
        if (run.left == 0) return;
        staged = run.band > 0 && layout.staged_stripes == layout.stripes;
        if (run.band == 0) work = work_on(a, job, run.matrix);
        sync_first_warps(1 << layout.warp_shift);
    }
}

/* Where launches overlap, these bounds leave a thread 96 registers: then a block of few warps takes half of a
 * multiprocessor's. Elsewhere no block has many warps. */
#if __CUDA_ARCH__ >= 900
#define MOST_THREADS (20 * WARP)
#else
#define MOST_THREADS ((FEW_WARPS + 1) * WARP)
#endif

/* With one vector, decoded weights need not be kept, which frees registers. */
template <bool SEVERAL>
static __global__ void __launch_bounds__(MOST_THREADS, 1) matvec_kernel(KERNEL_PARAMETERS(matvec_args)) {
    __shared__ ring_barriers barriers;
    int j = 0;
#pragma unroll
    for (int i = 1; i < MAX_PROJECTIONS; i++) j += (int)blockIdx.x >= a.first_block[i];
    const matvec_job &job = a.job[j];
    const int warps = 1 << job.layout.warp_shift;
    barriers.open(warps);
    bool absent = false;
    const int matrices = a.picks ? list_readings(a, job, absent) : job.matrices;
    __syncthreads();
    const band_run run = deal_bands(a, job, matrices, (int)blockIdx.x - a.first_block[j]);
    if (uniform(warp_id()) == warps)
        fetch_weights(stamp, a, job, run, {barriers, 0, 0});
    else
        multiply_bands<SEVERAL>(stamp, a, job, run, {barriers, 0, 0});
    if (absent) report_absent_experts(a, job);
}

void launch_matvec(cuda_backend *cuda, launch_shape shape, const matvec_args &a) {
    launch(cuda, a.vectors > 1 ? matvec_kernel<true> : matvec_kernel<false>, shape, a);
    cuda->matvec_shared_bytes = shape.shared_bytes;
}

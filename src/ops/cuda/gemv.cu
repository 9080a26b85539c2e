/* Matrices times a few vectors. Limited by reading the weights once, and for the narrowest formats by the
 * instructions that decode them: judge it in GB/s.
 *
 * One kernel serves every format, and a launch may mix them. In each block one warp streams weights into a
 * ring in shared memory, which it fills before the previous kernel has ended. The others prepare the vectors,
 * multiply their tile of every slot, and at last add up each other's sums.
 *
 * Which warp sums what depends on the matrix's width and format alone, so a vector's result is the same bits
 * whatever else is in the step. */
#include "ops/cuda/gemv_patch.cuh"

/* The ring is filled a slot at a time at first. All at once, the requests would queue in the memory system,
 * and the kernel that is still running would wait behind them for each of its reads. */
DEVICE void fetch_weights(uint64_t *stamp, const gemv_args &a, const gemv_job &job, band_run run,
                          ring_cursor ring) {
    const gemv_layout &layout = job.layout;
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
                        barrier_wait(&barriers().filled[ring.slot - 1], 0);
                    if (ring.lap == 1 && ring.slot == 0) begin_kernel(stamp, job.independent);
                    ring.fill(layout, data + (int64_t)row * layout.row_bytes + at,
                              min(layout.band_rows, job.rows - row), min(slot_row_bytes, end - at));
                }
            }
        }
        run.advance(layout, bands);
    }
    wait_for_previous_kernel();
    release_next_kernel();
    async_commit();
    async_wait<0>();
}

template <bool SEVERAL>
DEVICE void multiply_bands(uint64_t *stamp, const gemv_args &a, const gemv_job &job, band_run run,
                           ring_cursor ring) {
    const gemv_layout &layout = job.layout;
    const warp_place place(layout);
    if (run.left == 0) return begin_kernel(stamp, job.independent);
    if (codebook_of(job.type).bytes > 0) {
        if (place.warp < FEW_WARPS) spread_codebook(a.books, job.type);
        sync_first_warps(1 << layout.warp_shift);
    }
    const staging first = {
        staged_spans(a, job, place.way, staged_bytes(job.type)) + place.set * staged_bytes(job.type),
        quarter_of(job.type, layout.way_shift, place.way, lane_id() / 8) * QUARTER_COLS + lane_id() % 8 * 8,
        place.set};
    matrix_work work = work_on(a, job, run.matrix);
    for (bool staged = false, begun = false;; begun = true) {
        patch part = {run.band, run.batch(layout, work.vectors), 0, 0};
        clear_sums(job, place.warp, part.bands * work.vectors);
        if (!begun) begin_kernel(stamp, job.independent);
        for (; part.first_stripe < layout.stripes; part.first_stripe += part.stripes) {
            part.stripes = min(layout.staged_stripes, layout.stripes - part.first_stripe);
            if (!staged) stage_vectors(job, work, first, part);
            visit_type(job.type, [&](auto type) {
                constexpr quant_type TYPE = decltype(type)::value;
                const int vectors = SEVERAL ? work.vectors : 1;
                if constexpr (is_float_type(TYPE))
                    multiply_floats<TYPE>(a, job, vectors, part, ring);
                else
                    multiply_integers<TYPE, SEVERAL>(a, job, work.data, vectors, part, ring);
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
static __global__ void __launch_bounds__(MOST_THREADS, 1) gemv_kernel(KERNEL_PARAMETERS(gemv_args)) {
    int j = 0;
#pragma unroll
    for (int i = 1; i < MAX_PROJECTIONS; i++) j += (int)blockIdx.x >= a.first_block[i];
    const gemv_job &job = a.job[j];
    const int warps = 1 << job.layout.warp_shift;
    open_ring(job.layout);
    bool absent = false;
    const int matrices = a.expert_ids ? list_readings(a, job, absent) : job.matrices;
    __syncthreads();
    const band_run run = deal_bands(a, job, matrices, (int)blockIdx.x - a.first_block[j]);
    if (uniform(warp_id()) == warps)
        fetch_weights(stamp, a, job, run, {});
    else
        multiply_bands<SEVERAL>(stamp, a, job, run, {});
    if (absent) report_absent_experts(a, job);
}

void launch_gemv(cuda_backend *cuda, launch_shape shape, const gemv_args &a) {
    launch(cuda, a.vectors > 1 ? gemv_kernel<true> : gemv_kernel<false>, shape, a);
    cuda->gpu->primary_shared_bytes = shape.shared_bytes;
}

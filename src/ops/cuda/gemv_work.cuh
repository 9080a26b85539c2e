/* gemv_work.cuh - which bands of which matrices a block multiplies, and by which vectors. */
#ifndef SLUICE_OPS_CUDA_GEMV_WORK_CUH
#define SLUICE_OPS_CUDA_GEMV_WORK_CUH

#include "ops/cuda/gemv.cuh"

DEVICE expert_reading *readings_of(const gemv_job &job) {
    return (expert_reading *)(dynamic_shared() + job.layout.list_at);
}

DEVICE const uint8_t *picked_matrix(const gemv_args &a, const gemv_job &job, int32_t expert) {
    return expert_set_has(&a.deferred, expert) ? nullptr : (const uint8_t *)a.table[expert].part[job.part];
}

/* A further vector adds about a third to the time. */
DEVICE int reading_cost(int vectors) {
    return 2 + vectors;
}

/* Lists the picked experts, so that picks of one are served together, and returns the list's length. Every
 * thread calls, and takes a pair. `absent` says whether it met one that has no address. */
DEVICE int list_readings(const gemv_args &a, const gemv_job &job, bool &absent) {
    int32_t *expert_ids = (int32_t *)(dynamic_shared() + job.layout.staged_at);
    const int pairs = job.matrices;
    if (!a.ids_ready) wait_for_previous_kernel();
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) expert_ids[pair] = a.expert_ids[pair];
    int listed = 0; /* a count of readings, under 16 bits of their cost */
    for (int first = 0; first < pairs; first += blockDim.x) {
        const int own = first + threadIdx.x, expert = own < pairs ? expert_ids[own] : 0;
        const uint8_t *data = own < pairs ? picked_matrix(a, job, expert) : nullptr;
        __syncthreads();
        uint64_t served = own; /* 16 bits for each */
        int vectors = 1, place = 0;
        if (a.vectors > 1 && own < pairs)
#pragma unroll 4
            for (int pair = 0; pair < pairs; pair++) {
                if (expert_ids[pair] != expert) continue;
                if (pair < own && ++place == a.vectors) place = 0;
                if (pair > own && vectors < a.vectors) served |= (uint64_t)pair << 16 * vectors++;
            }
        absent |= own < pairs && !data && !expert_set_has(&a.deferred, expert);
        const int entry = data && place == 0 ? 1 | reading_cost(vectors) << 16 : 0;
        const block_sums entries = block_scan(entry);
        const int before = listed + entries.before;
        if (entry) readings_of(job)[before & 0xffff] = {data, served, vectors, before >> 16};
        listed += entries.all;
    }
    return listed & 0xffff;
}

DEVICE void report_absent_experts(const gemv_args &a, const gemv_job &job) {
    for (int pair = threadIdx.x; pair < job.matrices; pair += blockDim.x)
        if (!picked_matrix(a, job, a.expert_ids[pair]) && !expert_set_has(&a.deferred, a.expert_ids[pair]))
            raise_fault(a.s, pair / a.used, FAULT_EXPERT_ABSENT);
}

/* The bands that a block has yet to do, counted through all its job's matrices. */
struct band_run {
    int matrix, band, left;

    /* Those that come next and are summed together. */
    MEMBER int batch(const gemv_layout &layout, int vectors) const {
        const int most =
            vectors == 1 ? layout.summed_bands : uniform(small_quotient(layout.summed_bands, vectors));
        return min(min(most, layout.bands - band), left);
    }

    MEMBER void advance(const gemv_layout &layout, int bands) {
        left -= bands;
        if ((band += bands) == layout.bands) band = 0, matrix++;
    }
};

/* The first of `units` that part `index` of `parts` has. */
DEVICE int share_start(int units, int parts, int index) {
    return index == parts
               ? units
               : min((int)fmaf((float)index, __fdividef((float)units, (float)parts), 0.001f), units);
}

/* The same of the readings' bands, in shares of equal cost. The whole warp calls. */
DEVICE int costed_start(const gemv_job &job, int readings, int index) {
    constexpr int STEPS = 4096; /* to a unit of cost */
    const expert_reading *list = readings_of(job);
    const int cost =
        share_start(STEPS * (list[readings - 1].cost_before + reading_cost(list[readings - 1].vectors)),
                    job.blocks, index);
    int begun = 0;
    for (int i = lane_id(); i < readings; i += WARP) begun += STEPS * list[i].cost_before <= cost;
    const int within = __reduce_add_sync(ALL_LANES, begun) - 1;
    return within * job.layout.bands + share_start(job.layout.bands,
                                                   STEPS * reading_cost(list[within].vectors),
                                                   cost - STEPS * list[within].cost_before);
}

/* Moving on to another matrix costs a block some time, so it keeps to one if that leaves the shares about
 * even. */
DEVICE band_run deal_bands(const gemv_args &a, const gemv_job &job, int matrices, int index) {
    if (matrices == 0) return {};
    const int bands = job.layout.bands;
    int matrix = 0, first, end;
    if (a.expert_ids && a.vectors > 1) {
        first = costed_start(job, matrices, index), end = costed_start(job, matrices, index + 1);
    } else if (matrices > 1 && 8 * matrices * small_quotient(job.blocks, matrices) >= 7 * job.blocks) {
        matrix = small_quotient((index + 1) * matrices - 1, job.blocks);
        const int first_block = small_quotient(matrix * job.blocks, matrices),
                  blocks = small_quotient((matrix + 1) * job.blocks, matrices) - first_block;
        first = share_start(bands, blocks, index - first_block),
        end = share_start(bands, blocks, index - first_block + 1);
    } else {
        first = share_start(matrices * bands, job.blocks, index),
        end = share_start(matrices * bands, job.blocks, index + 1);
    }
    const int skipped = first >= bands ? first / bands : 0;
    return {uniform(matrix + skipped), uniform(first - skipped * bands), uniform(end - first)};
}

/* A matrix and its vectors. Lane v has the offsets of vector v. */
struct matrix_work {
    const uint8_t *data;
    int vectors, x_offset, y_offset;
};

DEVICE const uint8_t *matrix_data(const gemv_args &a, const gemv_job &job, int matrix) {
    return a.expert_ids ? (const uint8_t *)uniform((uint64_t)readings_of(job)[matrix].data)
                        : job.data + (int64_t)matrix * job.rows * job.layout.row_bytes;
}

DEVICE int vectors_of(const gemv_args &a, const gemv_job &job, int matrix) {
    return a.expert_ids ? uniform(readings_of(job)[matrix].vectors)
                        : min(a.vectors, a.rows - (int)blockIdx.y * a.vectors);
}

DEVICE matrix_work work_on(const gemv_args &a, const gemv_job &job, int matrix) {
    const uint8_t *data = matrix_data(a, job, matrix);
    const int vectors = vectors_of(a, job, matrix);
    if (a.expert_ids) {
        const int pair = readings_of(job)[matrix].pairs >> 16 * (lane_id() % EXPERT_VECTORS) & 0xffff;
        return {data, vectors, (job.part == EXPERT_DOWN ? pair : small_quotient(pair, a.used)) * job.x_stride,
                pair * job.y_stride};
    }
    const int row = (int)blockIdx.y * a.vectors + lane_id() % DECODE_ROWS;
    return {data, vectors, row * job.x_stride + matrix * job.head_stride,
            row * job.y_stride + matrix * job.rows};
}

/* Some stripes of some bands of a matrix. */
struct patch {
    int first_band, bands, first_stripe, stripes;
};

/* A multiplying warp's place in a band: the sets lie one below the other. */
struct warp_place {
    int warp, way, set;
    MEMBER explicit warp_place(const gemv_layout &layout)
        : warp(uniform(warp_id())), way(warp & ((1 << layout.way_shift) - 1)), set(warp >> layout.way_shift) {
    }
};

#endif

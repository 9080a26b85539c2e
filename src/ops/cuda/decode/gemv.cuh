/* gemv.cuh - the instruction that multiplies matrices by a few vectors. Reference: cpu_project(),
 * cpu_experts(). Limited by reading the weights once, and for the narrowest formats by the instructions that
 * decode them.
 *
 * A task's bands go in batches, which take the halves of the products in turn. Workers take a batch's tiles
 * in turn, and the adder sums each row's products from left to right. So a result is the same bits whatever
 * else is in the step, and on any GPU. */
#ifndef SLUICE_OPS_CUDA_DECODE_GEMV_CUH
#define SLUICE_OPS_CUDA_DECODE_GEMV_CUH

#include "ops/cuda/decode/packed_product.cuh"

DEVICE void multiply_task(const worker &w, const task &t, int needs, block_progress &progress) {
    tile_walk walk(t, w.warp, progress);
    const quant_type type = (quant_type)w.p.list[w.index].type;
    if (needs & NEEDS_VECTORS) {
        needs &NEEDS_CODEBOOK ? spread_codebook(w.p, t) : sync_workers();
        stage_vectors(w, t, needs, dynamic_shared() + walk.plan.staged_at);
        sync_workers();
    } else {
        w.begin();
    }
    visit_type(type, [&](auto tag) {
        constexpr quant_type TYPE = decltype(tag)::value;
        if constexpr (has_bit_planes(TYPE))
            if (walk.plan.vectors >= FEWEST_PACKED_VECTORS) return multiply_packed<TYPE>(t, walk);
        if constexpr (is_float_type(TYPE))
            multiply_floats<TYPE>(walk);
        else if (walk.plan.vectors == 1)
            multiply_integers<TYPE, false>(walk);
        else
            multiply_integers<TYPE, true>(walk);
    });
    progress = walk.progress;
}

/* What one lane of the adder sums: four rows of one vector, or the one that a float matrix's band has. A
 * later chunk goes on from what the one before stored. */
struct sum_item {
    float *y;
    const float4 *product;
    float4 sum;
    int rows;

    MEMBER void open(const task &t, int first_band, uint32_t batch, int shift, int i, int count) {
        const task::sum_plan plan = t.sums;
        const int vectors = t.walk.vectors, four = i & ((1 << shift) - 1),
                  band = small_quotient(min(i, count - 1) >> shift, vectors),
                  v = (min(i, count - 1) >> shift) - band * vectors,
                  row = ((first_band + band) << 2 * shift) + 4 * four;
        rows = i < count ? min(plan.rows - row, 1 << shift) : 0;
        y = plan.y + (t.y_offset[v] + row);
        product = (const float4 *)(dynamic_shared() + products_at(batch)) +
                  (band * plan.band_tiles * vectors + v) * (TILE_ROWS / 4) + four;
        const int earlier = plan.continues ? rows : 0;
        sum = {earlier > 0 ? y[0] : 0, earlier > 1 ? y[1] : 0, earlier > 2 ? y[2] : 0,
               earlier > 3 ? y[3] : 0};
    }

    MEMBER void store(void) const {
        if (rows == 4 && (uintptr_t)y % sizeof sum == 0) return store4(y, sum);
#pragma unroll
        for (int k = 0; k < 4; k++)
            if (k < rows) y[k] = component(sum, k);
    }
};

/* The batch has `count` items, and a lane takes AT_ONCE of them together. All but the first sums is done
 * before the workers have ended. */
template <int AT_ONCE>
DEVICE void add_items(const task &t, int first_band, uint32_t batch, int shift, int count) {
    const int tiles = agreed(t.sums.band_tiles), stride = t.walk.vectors * (TILE_ROWS / 4);
#pragma unroll 1
    for (int first = 0; first < count; first += AT_ONCE * WARP) {
        sum_item item[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            item[k].open(t, first_band, batch, shift, first + k * WARP + lane_id(), count);
        if (first == 0) wait_for_turn(control().multiplied, batch);
#pragma unroll 8
        for (int tile = 0; tile < tiles; tile++)
#pragma unroll
            for (sum_item &own : item) own.sum = own.sum + *own.product, own.product += stride;
#pragma unroll
        for (const sum_item &own : item) own.store();
    }
}

/* Of so many bands, from `first_band` on. */
DEVICE void add_batch(const task &t, int first_band, int bands, uint32_t batch) {
    const int shift = t.head.needs & NEEDS_FLOATS ? 0 : 2, count = agreed(bands * t.walk.vectors << shift);
    count <= WARP ? add_items<1>(t, first_band, batch, shift, count)
                  : add_items<2>(t, first_band, batch, shift, count);
}

/* `batch` counts all the block's batches. */
DEVICE void add_task(const task &t, uint32_t &batch) {
    const int bands = agreed(t.sums.bands), batch_bands = agreed(t.sums.batch_bands),
              is_last = agreed(t.sums.is_last);
    phase_barrier *ended = &control().ended[t.head.index];
#pragma unroll 1
    for (int band = 0; band < bands; band += batch_bands, batch++) {
        add_batch(t, band, min(batch_bands, bands - band), batch);
        if (is_last && band + batch_bands >= bands) warp_arrive(ended);
        warp_arrive(&control().summed[batch % 2]);
    }
}

#endif

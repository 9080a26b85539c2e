/* product.cuh - a worker's products of tiles of weights with the staged vectors. For the narrow formats the
 * time goes to issuing these instructions, so the loops here do as little else as they can.
 *
 * Weights are decoded only as far as bytes. The high and low bytes of a vector's integers are two columns of
 * an integer tensor-core product. The four lanes that share a row have different quarters, with different
 * steps, so those must not be summed yet: quarter t's values stand in columns 2t and 2t + 1 alone, and these
 * are the results that lane t gets. All is exact up to a quarter's total, which is why the CPU can give the
 * same bits.
 *
 * Float matrices, the router's among them, are multiplied in f32. */
#ifndef SLUICE_OPS_CUDA_DECODE_PRODUCT_CUH
#define SLUICE_OPS_CUDA_DECODE_PRODUCT_CUH

#include "ops/cuda/blocks.cuh"
#include "ops/cuda/decode/ring.cuh"
#include "ops/cuda/decode/vectors.cuh"

/* The slots and batches of all earlier tasks. */
struct block_progress {
    uint32_t slots, batches;
};

DEVICE uint32_t products_at(uint32_t batch) {
    return PRODUCTS_AT + batch % 2 * PRODUCTS_BYTES;
}

/* A worker's way through a task. Of each batch it has every WORKERS-th tile. Places are in bytes. */
struct tile_walk {
    task::walk_plan plan;
    block_progress progress;
    int warp, left; /* the latter from its next tile on, in the batch */
    uint32_t slot, in_slot, first_staged, staged;
    uint32_t products; /* in shared memory, as [tile][vector][TILE_ROWS] */

    MEMBER tile_walk(const task &t, int worker, block_progress so_far)
        : plan(t.walk), progress(so_far), warp(worker),
          in_slot((warp & ((1 << plan.slot_shift) - 1)) * plan.tile_bytes),
          first_staged(agreed(t.first_staged[warp])) {
        plan.tiles = agreed(plan.tiles), plan.batch_tiles = agreed(plan.batch_tiles);
        plan.vectors = agreed(plan.vectors), plan.slot_shift = agreed(plan.slot_shift);
        plan.staged_step = agreed(plan.staged_step), plan.staged_end = agreed(plan.staged_end);
    }

    /* Until the adder has summed what was last in this batch's half of the products. */
    MEMBER void wait_for_adder(block_control &c) const {
        wait_for_turn_before(c.summed, progress.batches);
    }

    template <typename Visit>
    MEMBER void visit_batches(block_control &c, int vectors, Visit visit) {
#pragma unroll 1
        do {
            const int tiles = min(plan.tiles, plan.batch_tiles);
            left = tiles - warp, slot = progress.slots + (warp >> plan.slot_shift), staged = first_staged;
            products = products_at(progress.batches) + warp * vectors * TILE_ROWS * sizeof(float);
            progress.slots += ((tiles - 1) >> plan.slot_shift) + 1;
            visit();
            warp_arrive(&c.multiplied[progress.batches++ % 2]);
        } while ((plan.tiles -= plan.batch_tiles) > 0);
    }

    /* Calls multiply() for each batch in which the worker has a tile. */
    template <typename Multiply>
    MEMBER void each_batch(block_control &c, int vectors, Multiply multiply) {
        visit_batches(c, vectors, [&] {
            wait_for_adder(c);
            if (left > 0) multiply();
        });
    }

    /* The same, but multiply() waits for the adder itself, before it stores. With many vectors a batch has
     * tiles for only half the workers, so two teams take the batches in turn. */
    template <typename Multiply>
    MEMBER void each_batch_in_teams(const task &t, block_control &c, Multiply multiply) {
        constexpr int TEAM = WORKERS / 2;
        const uint32_t teams = plan.batch_tiles <= TEAM ? 2 : 1, team = warp / TEAM & (teams - 1);
        *this = tile_walk(t, warp - team * TEAM, progress);
        visit_batches(c, plan.vectors, [&] {
            left > 0 && (progress.batches & (teams - 1)) == team ? multiply() : wait_for_adder(c);
        });
    }

    MEMBER uint32_t next_staged(void) const {
        const uint32_t next = staged + plan.staged_step;
        return min(next, next - plan.staged_end);
    }

    MEMBER void advance(int vectors) {
        left -= WORKERS, slot += WORKERS >> plan.slot_shift, staged = next_staged();
        products += WORKERS * TILE_ROWS * sizeof(float) * vectors;
    }

    /* Whether its next tile ends a band. */
    MEMBER bool next_is_last(int vector_bytes) const {
        return staged + plan.vectors * vector_bytes == plan.staged_end;
    }

    /* A band's tiles have this column if their `staged` is below the result. */
    MEMBER uint32_t limit_of(int col, int vector_bytes) const {
        return col < plan.last_cols ? plan.staged_end : plan.staged_end - plan.vectors * vector_bytes;
    }
};

/* A lane's quarter of the products of rows g and g + 8. Gathering them is a long wait with little to do, so
 * it is done during the next product. */
struct lane_totals {
    bool odd, stores;
    float of_row[2];
    float *to; /* even lanes gather row g, and odd ones row g + 8 */

    MEMBER float gathered(void) const {
        const float two =
            (odd ? of_row[1] : of_row[0]) + __shfl_xor_sync(ALL_LANES, odd ? of_row[0] : of_row[1], 1);
        return two + __shfl_xor_sync(ALL_LANES, two, 2);
    }

    MEMBER void store(float value) const {
        if (stores) *to = value;
    }
};

/* A lane's part of a staged span. `bytes` is zero in the lanes that hold none, and stays so. */
struct vector_reader {
    uint4 bytes[4] = {};
    const uint8_t *own_bytes, *own_unit, *own_sums; /* in the first span */
    bool has_bytes;

    MEMBER vector_reader(const staged_span &first, int lane)
        : own_bytes(held((const uint8_t *)&first.first_half[0][lane >> 2])),
          own_unit(held((const uint8_t *)&first.unit[lane & 3])),
          own_sums(held((const uint8_t *)&first.sums[lane & 3])),
          has_bytes(held(lane >> 3 ^ (lane & 3)) == 0) {}

    /* The span that lies `offset` bytes on. */
    MEMBER void read(int offset, bool differs = true) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (has_bytes && differs)
                bytes[i] = *(const uint4 *)(own_bytes + offset + staged_span::sixteen_at(i));
    }
};

/* The scales of one quarter of two rows. Each array is [h][r]: half h of row g + 8r. */
template <quant_type TYPE>
struct quarter_scales {
    typedef group<TYPE> format;
    static constexpr bool SHORT = has_short_blocks(TYPE), MINIMUMS = has_minimums(TYPE);
    static constexpr int STEPS = format::STEPS;
    typedef int32_t byte_products[2][STEPS][4]; /* [h][k], as the tensor cores leave them */
    int step[2][2][STEPS], minimum[2][2][STEPS];
    float d[2][2], dmin[2][2];

    MEMBER void take(const format &weights) {
        const int h = weights.h, r = weights.r;
#pragma unroll
        for (int k = 0; k < STEPS; k++)
            step[h][r][k] = weights.step(k), minimum[h][r][k] = weights.minimum(k);
        d[h][r] = weights.d(), dmin[h][r] = MINIMUMS ? weights.dmin() : 0;
    }

    /* Outside the matrix the weights are any bits, and d may be NaN. */
    MEMBER void scale(const byte_products &c, float unit, int4 sums, const bool (&inside)[2],
                      float (&total)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            uint32_t products = 0, offsets = 0;
            total[r] = 0;
#pragma unroll
            for (int h = 0; h < 2; h++) {
                const uint32_t first = h ? sums.z : sums.x, second = h ? sums.w : sums.y;
#pragma unroll
                for (int k = 0; k < STEPS; k++) {
                    products += (uint32_t)((c[h][k][2 * r] * 256 + c[h][k][2 * r + 1]) >> format::LIFT) *
                                step[h][r][k];
                    offsets += (STEPS == 1 ? first + second : k ? second : first) * minimum[h][r][k];
                }
                if (!SHORT && h == 0) continue;
                float sum = fmaf((float)(int)products, d[h][r] * unit, total[r]);
                if (MINIMUMS) sum = fmaf((float)(int)offsets, -dmin[h][r] * unit, sum);
                if (!SHORT || inside[h]) total[r] = sum;
                products = offsets = 0;
            }
        }
    }
};

/* What a lane has of a tile: its own quarter. */
template <quant_type TYPE>
struct integer_tile : quarter_scales<TYPE> {
    typedef quarter_scales<TYPE> scales;
    uint2 q[2][2][4]; /* [h][r][eight] */

    MEMBER integer_tile(const lane_bits<TYPE> (&bits)[2], const book_view &book) {
#pragma unroll
        for (int place = 0; place < 4; place++) {
            const int h = place / 2, r = place % 2;
            const group<TYPE> weights(bits[h], h, r, book);
#pragma unroll
            for (int i = 0; i < 4; i++) q[h][r][i] = weights.eight(i);
            this->take(weights);
        }
    }

    /* Or the compiler may decode again for each further vector. */
    MEMBER void hold(void) {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint2 &eight = q[i / 8][i / 4 % 2][i % 4];
            eight = make_uint2(held((int)eight.x), held((int)eight.y));
        }
    }

    MEMBER void multiply(const vector_reader &x, typename scales::byte_products &c) const {
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const int h = n / 2 % 2, i = n % 2 * 2 + n / 4; /* so that neighbours add to different sums */
            const uint4 &b = x.bytes[2 * h + i / 2];
            mma_bytes(c[h][i * scales::STEPS / 4], q[h][0][i].x, q[h][1][i].x, q[h][0][i].y, q[h][1][i].y,
                      i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
        }
    }
};

/* With one vector, decoded weights need not be kept, and the vector mostly stays in registers. */
template <quant_type TYPE, bool SEVERAL>
DEVICE void multiply_integers(tile_walk &walk) {
    const int lane = fresh_lane_id(); /* or all that follows would be hoisted out, for every format at once */
    uint8_t *shared = uniform_shared(dynamic_shared());
    block_control &ring = *(block_control *)shared;
    const book_view book(TYPE, shared + WORK_AT, book_shift(TYPE), lane);
    vector_reader x(*(const staged_span *)(shared + walk.plan.staged_at), lane);
    const uint32_t limit[2] = {walk.limit_of((lane & 3) * QUARTER_COLS, STAGED_SPAN_BYTES),
                               walk.limit_of((lane & 3) * QUARTER_COLS + GROUP_COLS, STAGED_SPAN_BYTES)};
    const int vectors = SEVERAL ? walk.plan.vectors : 1;
    const uint32_t own_row = ((lane >> 2) + (lane & 1) * 8) * sizeof(float);
    walk.each_batch(ring, vectors, [&] {
        walk.products += own_row;
        lane_totals last = {held(lane & 1) != 0, held(lane & 2) == 0, {}, (float *)(shared + walk.products)};
        x.read(walk.staged);
#pragma unroll 1
        do {
            const uint8_t *data = shared + (take_slot(ring, walk.slot) + walk.in_slot);
            const lane_bits<TYPE> bits[2] = {load_bits<TYPE>(data, lane, 0), load_bits<TYPE>(data, lane, 1)};
            give_back_tile(ring, walk.slot);
            integer_tile<TYPE> tile(bits, book);
            if (SEVERAL) tile.hold();
            const bool inside[2] = {walk.staged < limit[0], walk.staged < limit[1]};
            float *to = (float *)(shared + walk.products);
            uint32_t staged = walk.staged;
            int left = vectors;
#pragma unroll 1
            do {
                const float earlier = last.gathered(), unit = *(const float *)(x.own_unit + staged);
                const int4 sums = has_minimums(TYPE) ? *(const int4 *)(x.own_sums + staged) : int4{};
                typename integer_tile<TYPE>::byte_products c = {};
                tile.multiply(x, c);
                staged = --left > 0 ? staged + STAGED_SPAN_BYTES : walk.next_staged();
                x.read(staged, SEVERAL || walk.plan.staged_step > 0);
                last.store(earlier);
                tile.scale(c, unit, sums, inside, last.of_row);
                last.to = to, to += TILE_ROWS;
            } while (left > 0);
            walk.advance(vectors);
        } while (walk.left > 0);
        last.store(last.gathered());
    });
}

/* Four weights, from number 4 * `index` on. */
template <quant_type TYPE>
DEVICE float4 four_floats(const uint8_t *tile, int index) {
    if (TYPE == QUANT_F32) return ((const float4 *)tile)[index];
    const uint2 bits = ((const uint2 *)tile)[index];
    if (TYPE == QUANT_F16) return from_f16x4(bits.x, bits.y);
    return make_float4(__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xffff0000),
                       __uint_as_float(bits.y << 16), __uint_as_float(bits.y & 0xffff0000));
}

/* As with integers, one vector mostly stays in registers. */
template <quant_type TYPE>
DEVICE void multiply_floats(tile_walk &walk) {
    constexpr int FOURS = FLOAT_TILE_COLS / 4 / WARP, VECTOR_BYTES = staged_bytes(TYPE);
    const int lane = fresh_lane_id(), vectors = walk.plan.vectors;
    const bool has_short_tile = agreed(walk.plan.last_cols) < FLOAT_TILE_COLS;
    float4 x[FOURS];
    const auto read_vector = [&](uint32_t staged) {
#pragma unroll
        for (int i = 0; i < FOURS; i++)
            x[i] = ((const float4 *)(dynamic_shared() + walk.plan.staged_at + staged))[i * WARP + lane];
    };
    walk.each_batch(control(), vectors, [&] {
        read_vector(walk.staged);
#pragma unroll 1
        for (; walk.left > 0; walk.advance(vectors)) {
            const uint8_t *data = dynamic_shared() + (take_slot(control(), walk.slot) + walk.in_slot);
            float4 weights[FOURS];
#pragma unroll
            for (int i = 0; i < FOURS; i++) weights[i] = four_floats<TYPE>(data, i * WARP + lane);
            give_back_tile(control(), walk.slot);
            if (has_short_tile && walk.next_is_last(VECTOR_BYTES))
#pragma unroll
                for (int i = 0; i < FOURS; i++)
                    if (4 * (i * WARP + lane) >= walk.plan.last_cols) weights[i] = splat4(0);
#pragma unroll 1
            for (int v = 0; v < vectors; v++) {
                float sum[2] = {};
#pragma unroll
                for (int i = 0; i < FOURS; i++) sum[i % 2] = dot4(weights[i], x[i], sum[i % 2]);
                if (vectors > 1 || walk.plan.staged_step > 0)
                    read_vector(v + 1 < vectors ? walk.staged + (v + 1) * VECTOR_BYTES : walk.next_staged());
                const float total = warp_sum(sum[0] + sum[1]);
                if (lane == 0) ((float *)(dynamic_shared() + walk.products))[v * TILE_ROWS] = total;
            }
        }
    });
}

#endif

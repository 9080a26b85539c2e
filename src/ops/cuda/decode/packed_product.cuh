/* packed_product.cuh - a worker's products of tiles with several vectors, for the formats of bit planes. The
 * bits are those of product.cuh, with a quarter of the tensor-core products and fewer instructions.
 *
 * There a product has four quarters of one vector. Here it has one quarter of four vectors: a row's lanes all
 * read that quarter's bits and each decodes a fourth of them, and lane t gets the results of vector t. */
#ifndef SLUICE_OPS_CUDA_DECODE_PACKED_PRODUCT_CUH
#define SLUICE_OPS_CUDA_DECODE_PACKED_PRODUCT_CUH

#include "ops/cuda/decode/product.cuh"

enum { FEWEST_PACKED_VECTORS = 3, PACK_VECTORS = 4, MOST_PACKS = MOST_PACKED_VECTORS / PACK_VECTORS };

/* Where a lane reads a pack of vectors in the first span. Past the last vector it reads that one again. */
struct pack_reader {
    const uint8_t *bytes; /* its row of load_tiles() */
    const uint8_t *own;   /* the staged_span of the vector whose results it gets */

    MEMBER void open(const staged_span *spans, int first, int vectors, int lane) {
        bytes = held((const uint8_t *)&spans[min(first + lane % 8 / 2, vectors - 1)].first_half[0][lane % 2] +
                     staged_span::sixteen_at(lane / 8));
        own = held((const uint8_t *)&spans[min(first + lane % 4, vectors - 1)]);
    }
};

/* What a lane has of one quarter of a tile. */
template <quant_type TYPE>
struct packed_quarter : quarter_scales<TYPE> {
    typedef quarter_scales<TYPE> scales;
    uint32_t q[2][2][2]; /* [h][r][k]: four weights of sixteen k of half h, in row g + 8r */
    int quarter;
    bool inside[2];

    MEMBER packed_quarter(const uint8_t *tile, int lane, int which, int cols)
        : quarter(which), inside{which * QUARTER_COLS < cols, which * QUARTER_COLS + GROUP_COLS < cols} {
#pragma unroll
        for (int place = 0; place < 4; place++) {
            const int h = place / 2, r = place % 2;
            const group<TYPE> weights(group<TYPE>::load_fourth(tile, (lane & ~3) + quarter, h, lane & 3), h,
                                      r, book_view(TYPE, tile));
            q[h][r][0] = weights.four(0), q[h][r][1] = weights.four(4);
            this->take(weights);
        }
    }

    MEMBER void multiply(const pack_reader &x, uint32_t staged, float (&total)[2]) const {
        const staged_span &own = *(const staged_span *)(x.own + staged);
        const uint4 b = load_tiles(x.bytes + staged + 2 * quarter * sizeof b);
        typename scales::byte_products c = {};
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const uint32_t first = h ? b.z : b.x, second = h ? b.w : b.y;
            if constexpr (scales::STEPS == 1) {
                mma_bytes(c[h][0], q[h][0][0], q[h][1][0], q[h][0][1], q[h][1][1], first, second);
            } else {
                mma_bytes(c[h][0], q[h][0][0], q[h][1][0], first);
                mma_bytes(c[h][1], q[h][0][1], q[h][1][1], second);
            }
        }
        this->scale(c, own.unit[quarter], scales::MINIMUMS ? own.sums[quarter] : int4{}, inside, total);
    }
};

/* The quarters are added in pairs, as lane_totals adds them. */
template <quant_type TYPE>
DEVICE void multiply_packed(const task &t, tile_walk &walk) {
    const int lane = fresh_lane_id(), vectors = walk.plan.vectors, last_cols = agreed(walk.plan.last_cols);
    uint8_t *shared = uniform_shared(dynamic_shared());
    block_control &ring = *(block_control *)shared;
    pack_reader x[MOST_PACKS];
#pragma unroll
    for (int i = 0; i < MOST_PACKS; i++)
        x[i].open((const staged_span *)(shared + walk.plan.staged_at), i * PACK_VECTORS, vectors, lane);
    walk.each_batch_in_teams(t, ring, [&] {
#pragma unroll 1
        do {
            const uint8_t *data = shared + (take_slot(ring, walk.slot) + walk.in_slot);
            const int cols = walk.next_is_last(STAGED_SPAN_BYTES) ? last_cols : (int)SPAN_COLS;
            float total[MOST_PACKS][2] = {};
#pragma unroll 1
            for (int quarter = 0; quarter < 4; quarter += 2) {
                const packed_quarter<TYPE> first(data, lane, quarter, cols),
                    second(data, lane, quarter + 1, cols);
                if (quarter > 0) give_back_tile(ring, walk.slot);
#pragma unroll
                for (int i = 0; i < MOST_PACKS; i++) {
                    if (i > 0 && i * PACK_VECTORS >= vectors) break;
                    float a[2], b[2];
                    first.multiply(x[i], walk.staged, a);
                    second.multiply(x[i], walk.staged, b);
                    total[i][0] += a[0] + b[0], total[i][1] += a[1] + b[1];
                }
            }
            walk.wait_for_adder(ring);
            float *to = (float *)(shared + walk.products) + (lane % 4 * TILE_ROWS + lane / 4);
#pragma unroll
            for (int i = 0; i < MOST_PACKS; i++, to += PACK_VECTORS * TILE_ROWS)
                if (i * PACK_VECTORS + lane % 4 < vectors) to[0] = total[i][0], to[8] = total[i][1];
            walk.advance(vectors);
        } while (walk.left > 0);
    });
}

#endif

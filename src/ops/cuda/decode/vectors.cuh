/* vectors.cuh - how the workers bring a GEMV's vectors into shared memory, in the form that product.cuh
 * multiplies. Reference: DOT_BY_QUARTER in formats/quant/dot.h, whose bits these are.
 *
 * Each 64 values become 16-bit integers with a unit of their own, so any range is safe. For a float matrix
 * they stay as they are. */
#ifndef SLUICE_OPS_CUDA_DECODE_VECTORS_CUH
#define SLUICE_OPS_CUDA_DECODE_VECTORS_CUH

#include "ops/cuda/decode/block.cuh"

extern "C" {
#include "formats/quant/dot.h"
}

struct eight_values {
    float4 low, high;
};

/* The parts are so placed that no two lanes meet in a bank, when a span is written or when four are read. */
struct staged_span {
    typedef uint4 sixteen[8]; /* of each quarter's values: [2t, and 1 for the low bytes] */
    sixteen first_half[2];
    int4 sums[4]; /* [t]: of the integers of each 16 */
    sixteen second_half[2];
    float unit[4];
    uint4 gap;

    /* Where the i-th sixteen lies. */
    DEVICE int sixteen_at(int i) {
        return i * sizeof(sixteen) + i / 2 * sizeof sums;
    }
};
static_assert(sizeof(staged_span) == STAGED_SPAN_BYTES, "as the recorder counts it");

/* Lane l brings values 8l to 8l + 7, and nibble j of `order` says which goes in byte j. The unit keeps each
 * integer within 127 * 256, and their magnitudes' sum below 2^19, so that no product with a quarter of
 * weights overflows. Adding 1.5 * 2^23 rounds to an integer in the low bits, and a further 128 makes the high
 * byte right for a signed low byte. */
DEVICE void stage_integers(const eight_values &in, uint32_t order, int lane, staged_span &out) {
    constexpr float ROUNDER = DOT_ROUNDER + 128;
    const int t = lane / 8;
    const float x[8] = {in.low.x, in.low.y, in.low.z, in.low.w, in.high.x, in.high.y, in.high.z, in.high.w};
    float largest = fabsf(x[0]), mass = largest;
#pragma unroll
    for (int i = 1; i < 8; i++) largest = max_or_nan(largest, fabsf(x[i])), mass += fabsf(x[i]);
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
        largest = max_or_nan(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        mass += __shfl_xor_sync(ALL_LANES, mass, distance);
    }
    const float unit = max_or_nan(max_or_nan(largest * (1.0f / QUARTER_LEVEL), mass * (1.0f / QUARTER_MASS)),
                                  QUARTER_LEAST_SCALE),
                inverse = __frcp_rn(unit);

    uint32_t bits[8], pair[4], total = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) total += bits[i] = __float_as_uint(fmaf(x[i], inverse, ROUNDER));
#pragma unroll
    for (int i = 0; i < 4; i++) pair[i] = permute_bytes(bits[2 * i], bits[2 * i + 1], 0x5140);
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
        const int sixteen = lane / 2 % 4, low = (turn ^ sixteen) & 1;
        const uint32_t selector = low ? 0x5410 : 0x7632, flip = low ? 0x80808080 : 0,
                       first = permute_bytes(pair[0], pair[1], selector) ^ flip,
                       second = permute_bytes(pair[2], pair[3], selector) ^ flip;
        ((uint2 *)((uint8_t *)&out + staged_span::sixteen_at(sixteen)))[2 * (2 * t + low) + lane % 2] =
            make_uint2(permute_bytes(first, second, order), permute_bytes(first, second, order >> 16));
    }

    const uint32_t sum = warp_sum<2>(total - 8 * __float_as_uint(ROUNDER));
    if (lane % 2 == 0) ((uint32_t *)out.sums)[lane / 2] = sum;
    if (lane % 8 == 0) out.unit[t] = unit;
}

DEVICE float4 exact_swiglu4(float4 g, float4 u, float clamp) {
    return make_float4(exact_swiglu(g.x, u.x, clamp), exact_swiglu(g.y, u.y, clamp),
                       exact_swiglu(g.z, u.z, clamp), exact_swiglu(g.w, u.w, clamp));
}

/* What a lane reads of one span of one vector. Spans are numbered as [span][vector]. */
template <bool FLOATS, bool SWIGLU>
struct span_input {
    static constexpr int TO_HIGH = FLOATS ? 4 * WARP : 4;
    eight_values x, up; /* zeros past the last column */
    int span, col, at;

    MEMBER span_input(const task &t, const task::staging_plan &plan, int number, int lane)
        : x(), up(), span(number * plan.inverse_vectors >> 16),
          col(span * SPAN_COLS + (FLOATS ? 4 : 8) * lane),
          at(t.x_offset[number - span * plan.vectors] + col) {}

    MEMBER void read(const task::staging_plan &plan) {
        const bool has_low = col < plan.cols, has_high = FLOATS ? col + TO_HIGH < plan.cols : has_low;
        if (has_low) x.low = load4(plan.x + at);
        if (has_high) x.high = load4(plan.x + at + TO_HIGH);
        if (SWIGLU && has_low) up.low = load4(plan.up + at);
        if (SWIGLU && has_high) up.high = load4(plan.up + at + TO_HIGH);
    }

    MEMBER eight_values values(float clamp) const {
        if (!SWIGLU) return x;
        return {exact_swiglu4(x.low, up.low, clamp), exact_swiglu4(x.high, up.high, clamp)};
    }
};

/* A worker takes every WORKERS-th span, and reads the next while it prepares one. Staged, they lie as
 * [tile][vector]. */
template <bool FLOATS, bool SWIGLU>
DEVICE void stage_spans(const worker &w, const task &t, uint8_t *staged) {
    constexpr int FLOAT_SPANS = FLOAT_TILE_COLS / SPAN_COLS;
    const task::staging_plan plan = t.staging;
    const int spans = agreed(plan.spans), lane = lane_id();
    span_input<FLOATS, SWIGLU> next(t, plan, w.warp, lane);
    w.begin();
    if (w.warp >= spans) return;
    next.read(plan);
#pragma unroll 1
    for (int number = w.warp; number < spans; number += WORKERS) {
        const eight_values in = next.values(plan.clamp);
        const int span = next.span;
        if (number + WORKERS < spans)
            next = span_input<FLOATS, SWIGLU>(t, plan, number + WORKERS, lane), next.read(plan);
        if (FLOATS) {
            const int place = (span / FLOAT_SPANS - span) * plan.vectors + number;
            float4 *to = (float4 *)staged + (place * FLOAT_SPANS + span % FLOAT_SPANS) * (SPAN_COLS / 4);
            to[lane] = in.low, to[WARP + lane] = in.high;
        } else {
            stage_integers(in, plan.order, lane, ((staged_span *)staged)[number]);
        }
    }
}

/* `needs` is a set of staging_need. */
DEVICE void stage_vectors(const worker &w, const task &t, int needs, uint8_t *staged) {
    if (needs & NEEDS_FLOATS)
        needs &NEEDS_SWIGLU ? stage_spans<true, true>(w, t, staged) : stage_spans<true, false>(w, t, staged);
    else
        needs &NEEDS_SWIGLU ? stage_spans<false, true>(w, t, staged)
                            : stage_spans<false, false>(w, t, staged);
}

/* With its copies. The workers meet after reading it, and before they write to the work area. */
DEVICE void spread_codebook(const program &p, const task &t) {
    constexpr int OWN = MOST_BOOK_BYTES / 16 / WORKER_THREADS;
    const uint4 *from = (const uint4 *)((const uint8_t *)p.books + t.book.offset), head = *from;
    uint4 *to = (uint4 *)work_area();
    uint32_t word[OWN];
    const int shift = t.book.shift;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        word[i] =
            shift ? ((const uint32_t *)(from + 1))[(i * WORKER_THREADS + threadIdx.x) >> (shift - 4)] : 0;
    sync_workers();
    if (threadIdx.x == 0) *to = head;
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (shift) to[1 + i * WORKER_THREADS + threadIdx.x] = make_uint4(word[i], word[i], word[i], word[i]);
}

#endif

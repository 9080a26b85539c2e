/* gemv_ring.cuh - the ring of slots in shared memory through which a block's weights flow.
 * One warp fills the slots in turn, and all the others read each. A row lies as far from a 16-byte boundary
 * in its slot as it does in the matrix. What lies past the matrix's edges is left as it was. */
#ifndef SLUICE_OPS_CUDA_GEMV_RING_CUH
#define SLUICE_OPS_CUDA_GEMV_RING_CUH

#include "ops/cuda/gemv.cuh"

DEVICE ring_barriers &barriers(void) {
    return *(ring_barriers *)dynamic_shared();
}

/* Every thread calls. Each thread that multiplies will give back each stripe. */
DEVICE void open_ring(const gemv_layout &layout) {
    if (threadIdx.x >= MOST_SLOTS) return;
    barrier_open(&barriers().filled[threadIdx.x], 1);
    barrier_open(&barriers().emptied[threadIdx.x], layout.slot_stripes * WARP << layout.warp_shift);
}

/* Pieces of one size, evenly spaced on both sides. */
struct slot_copy {
    uint8_t *to;
    const uint8_t *from;
    int pieces, bytes, to_stride, from_stride;

    MEMBER bool is_aligned(void) const {
        return ((uint32_t)(uintptr_t)from | bytes | (pieces > 1 ? from_stride : 0)) % 16 == 0;
    }
};

DEVICE slot_copy copy_of_rows(const gemv_layout &layout, uint8_t *to, const uint8_t *from, int rows,
                              int bytes) {
    if (layout.gap > 0) return {to, from, rows / 4, 4 * bytes, 4 * bytes + layout.gap, 4 * bytes};
    if (layout.pitch == layout.row_bytes) return {to, from, 1, rows * bytes};
    return {to, from, rows, bytes, layout.pitch, layout.row_bytes};
}

/* One warp must keep up with the memory here, so nearly every instruction is a copy. */
DEVICE void copy_aligned(slot_copy c) {
    constexpr int STRIDE = 16 * WARP, AT_ONCE = 5;
    c.to += 16 * lane_id(), c.from += 16 * lane_id();
#pragma unroll 1
    for (int left = c.bytes - 16 * lane_id(); left > 0;
         left -= AT_ONCE * STRIDE, c.to += AT_ONCE * STRIDE, c.from += AT_ONCE * STRIDE)
#pragma unroll 4
        for (int i = 0; i < c.pieces; i++)
#pragma unroll
            for (int at = 0; at < AT_ONCE * STRIDE; at += STRIDE)
                if (at < left)
                    async_copy(c.to + i * c.to_stride + at, c.from + (uint32_t)(i * c.from_stride) + at);
}

DEVICE void copy_unaligned(slot_copy c) {
#pragma unroll 1
    for (int i = 0; i < c.pieces; i++, c.to += c.to_stride, c.from += c.from_stride) {
        const int skipped = (int)((uintptr_t)c.from % 16), end = skipped + c.bytes;
#pragma unroll 1
        for (int at = 16 * lane_id(); at < end; at += 16 * WARP)
            async_copy(c.to + at, c.from - skipped + at, min(end - at, 16));
    }
}

/* A warp's place in the ring. The whole warp makes each call. */
struct ring_cursor {
    int slot, lap;

    /* Of the slot, in shared memory. */
    MEMBER int offset(const gemv_layout &layout) const {
        return layout.ring_at + slot * layout.slot_bytes;
    }

    MEMBER ring_cursor after(const gemv_layout &layout, int slots) const {
        const int laps = small_quotient(slot + slots, layout.slots);
        return {slot + slots - laps * layout.slots, lap + laps};
    }

    /* Starts copying `bytes` of each of `rows` rows into the next slot, once that is free. */
    MEMBER void fill(const gemv_layout &layout, const uint8_t *from, int rows, int bytes) {
        if (lap > 0) barrier_wait(&barriers().emptied[slot], (lap - 1) % 2u);
        slot_copy c = copy_of_rows(layout, dynamic_shared() + offset(layout), from, rows, bytes);
        phase_barrier *filled = &barriers().filled[slot];
        if (HAS_BULK_COPIES && c.is_aligned()) {
            if (elect_lane()) {
                barrier_arrive_expecting(filled, c.pieces * c.bytes);
#pragma unroll 4
                for (int i = 0; i < c.pieces; i++, c.to += c.to_stride, c.from += c.from_stride)
                    bulk_copy(c.to, c.from, c.bytes, filled);
            }
        } else {
            c.is_aligned() ? copy_aligned(c) : copy_unaligned(c);
            barrier_tie_copies(filled);
            __syncwarp();
            if (lane_id() == 0) barrier_arrive(filled);
        }
        if (++slot == layout.slots) slot = 0, lap++;
    }
};

/* The barrier alone does not order a thread's reads of the stripe before a bulk copy: without the fence, a
 * full-size model's logits differ from run to run. One lane could arrive for its warp, but the __syncwarp()
 * before that leaves no instruction, and racecheck would then report the other 31. */
DEVICE void give_back_stripe(phase_barrier *emptied) {
    fence_before_bulk_copies();
    barrier_arrive(emptied);
}

/* Where a row of a band lies in its slot. */
DEVICE int slot_offset(const gemv_layout &layout, const uint8_t *band, int row) {
    const uint32_t start = (uint32_t)(uintptr_t)band;
    return row * layout.pitch + row / 4 * layout.gap +
           (layout.pitch == layout.row_bytes ? start : start + row * layout.row_bytes) % 16;
}

#endif

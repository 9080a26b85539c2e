/* matvec_ring.cuh - the ring of slots in shared memory through which a block's weights flow.
 * One warp fills the slots in turn, and all the others read each. A row lies as far from a 16-byte boundary
 * in its slot as it does in the matrix. What lies past the matrix's edges is left as it was. */
#ifndef SLUICE_BACKEND_CUDA_MATVEC_RING_CUH
#define SLUICE_BACKEND_CUDA_MATVEC_RING_CUH

#include "backend/cuda/matvec.cuh"

struct ring_barriers {
    phase_barrier filled[MOST_SLOTS], emptied[MOST_SLOTS];

    /* Every thread calls. */
    MEMBER void open(int readers) {
        if (threadIdx.x < MOST_SLOTS)
            barrier_open(&filled[threadIdx.x], 1), barrier_open(&emptied[threadIdx.x], readers);
    }
};

/* One warp must keep up with the memory here, so nearly every instruction is a copy. */
DEVICE void copy_aligned_rows(const matvec_layout &layout, uint8_t *to, const uint8_t *from, int rows,
                              int bytes) {
    constexpr int STRIDE = 16 * WARP, AT_ONCE = 5;
    to += 16 * lane_id(), from += 16 * lane_id();
#pragma unroll 1
    for (int left = bytes - 16 * lane_id(); left > 0;
         left -= AT_ONCE * STRIDE, to += AT_ONCE * STRIDE, from += AT_ONCE * STRIDE)
#pragma unroll 4
        for (int row = 0; row < rows; row++)
#pragma unroll
            for (int at = 0; at < AT_ONCE * STRIDE; at += STRIDE)
                if (at < left)
                    async_copy(to + row * layout.pitch + at, from + (uint32_t)(row * layout.row_bytes) + at);
}

DEVICE void copy_any_rows(const matvec_layout &layout, uint8_t *to, const uint8_t *from, int rows,
                          int bytes) {
#pragma unroll 1
    for (int row = 0; row < rows; row++, to += layout.pitch, from += layout.row_bytes) {
        const int skipped = (int)((uintptr_t)from % 16), end = skipped + bytes;
#pragma unroll 1
        for (int at = 16 * lane_id(); at < end; at += 16 * WARP)
            async_copy(to + at, from - skipped + at, min(end - at, 16));
    }
}

/* A warp's place in the ring. The whole warp makes each call. */
struct ring_cursor {
    ring_barriers &barriers;
    int slot, lap;

    MEMBER uint8_t *data(const matvec_layout &layout) const {
        return dynamic_shared() + layout.ring_at + slot * layout.slot_bytes;
    }

    MEMBER void advance(const matvec_layout &layout) {
        if (++slot == layout.slots) slot = 0, lap++;
    }

    MEMBER const uint8_t *take(const matvec_layout &layout) const {
        barrier_wait(&barriers.filled[slot], lap % 2u);
        return data(layout);
    }

    MEMBER void give_back(const matvec_layout &layout) {
        __syncwarp();
        if (elect_lane()) barrier_arrive(&barriers.emptied[slot]);
        advance(layout);
    }

    /* Starts copying `bytes` of each of `rows` rows into the next slot, once that is free. */
    MEMBER void fill(const matvec_layout &layout, const uint8_t *from, int rows, int bytes) {
        if (lap > 0) barrier_wait(&barriers.emptied[slot], (lap - 1) % 2u);
        uint8_t *to = data(layout);
        phase_barrier *filled = &barriers.filled[slot];
        if (layout.pitch == layout.row_bytes) bytes *= rows, rows = 1;
        const bool aligned =
            ((uint32_t)(uintptr_t)from | bytes | (rows > 1 ? layout.row_bytes : 0)) % 16 == 0;
        if (HAS_BULK_COPIES && aligned) {
            if (elect_lane()) {
                barrier_arrive_expecting(filled, rows * bytes);
#pragma unroll 4
                for (int row = 0; row < rows; row++, to += layout.pitch, from += layout.row_bytes)
                    bulk_copy(to, from, bytes, filled);
            }
        } else {
            if (aligned)
                copy_aligned_rows(layout, to, from, rows, bytes);
            else
                copy_any_rows(layout, to, from, rows, bytes);
            barrier_tie_copies(filled);
            __syncwarp();
            if (lane_id() == 0) barrier_arrive(filled);
        }
        advance(layout);
    }
};

/* Where a row of a band lies in its slot. */
DEVICE int slot_offset(const matvec_layout &layout, const uint8_t *band, int row) {
    const uint32_t start = (uint32_t)(uintptr_t)band;
    return row * layout.pitch +
           (layout.pitch == layout.row_bytes ? start : start + row * layout.row_bytes) % 16;
}

#endif

/* ring.cuh - the queue in shared memory through which all of a block's weights flow.
 *
 * The fetcher fills slots in the order in which the workers will want them, and runs ahead of the workers for
 * as long as there is room, across instructions and layers. A slot is a few tiles, and only as long as they
 * are. Each tile is read by one worker, who gives it back as soon as it is in registers. */
#ifndef SLUICE_OPS_CUDA_DECODE_RING_CUH
#define SLUICE_OPS_CUDA_DECODE_RING_CUH

#include "ops/cuda/decode/block.cuh"

/* Returns where the slot lies in shared memory. */
DEVICE uint32_t take_slot(block_control &c, uint32_t slot) {
    wait_for_turn(c.filled, slot);
    return *(const uint32_t *)&c.slot_at[slot % RING_SLOTS];
}

/* The barrier alone does not order a thread's reads of the tile before a bulk copy. */
DEVICE void give_back_tile(block_control &c, uint32_t slot) {
    fence_before_bulk_copies();
    warp_arrive(&c.emptied[slot % RING_SLOTS]);
}

/* The whole warp makes each call. */
struct weight_ring {
    uint32_t slot, oldest;  /* the next to fill, and the first that may not have been given back */
    int offset, free_bytes; /* the latter from `offset` on, round the end */
    int held_bytes;         /* lane i has those of slot i, with any that were skipped before it */
    int copied_bytes;       /* to the open slot */

    static_assert(RING_SLOTS == (int)WARP, "a lane for each");

    /* Waits for room, and until fewer than `in_flight` slots are on their way. Returns where the room is. */
    MEMBER uint8_t *open_slot(const program &p, int tiles, int bytes, uint32_t in_flight) {
        block_control &c = control();
        const int skipped = offset + bytes > p.shared.ring_bytes ? p.shared.ring_bytes - offset : 0,
                  start = offset + bytes > p.shared.ring_bytes ? 0 : offset;
        for (free_bytes -= skipped + bytes; (free_bytes < 0 && oldest < slot) || slot - oldest == RING_SLOTS;
             oldest++) {
            wait_for_turn(c.emptied, oldest);
            free_bytes += __shfl_sync(ALL_LANES, held_bytes, oldest % RING_SLOTS);
        }
        if (slot >= in_flight) wait_for_turn(c.filled, slot - in_flight);
        if (lane_id() == (int)(slot % RING_SLOTS)) held_bytes = skipped + bytes;
        if (tiles < WORKERS) barrier_arrive_for(&c.emptied[slot % RING_SLOTS], WORKERS - tiles);
        offset = start + bytes, copied_bytes = 0;
        if (lane_id() == 0) *(uint32_t *)&c.slot_at[slot % RING_SLOTS] = p.shared.ring_at + start;
        return dynamic_shared() + p.shared.ring_at + start;
    }

    /* For one of the latest RING_SLOTS. */
    MEMBER bool is_given_back(uint32_t earlier) const {
        return earlier < slot &&
               barrier_test(&control().emptied[earlier % RING_SLOTS], earlier / RING_SLOTS % 2);
    }

    MEMBER void copy(uint8_t *to, const uint8_t *from, int bytes) {
        copied_bytes += bytes;
        if (HAS_BULK_COPIES) {
            if (elect_lane()) bulk_copy(to, from, bytes, &control().filled[slot % RING_SLOTS]);
            return;
        }
        constexpr int STRIDE = 16 * WARP, AT_ONCE = 8; /* nearly every instruction must be a copy */
        to += 16 * lane_id(), from += 16 * lane_id();
#pragma unroll 1
        for (int left = bytes - 16 * lane_id(); left > 0;
             left -= AT_ONCE * STRIDE, to += AT_ONCE * STRIDE, from += AT_ONCE * STRIDE)
#pragma unroll
            for (int at = 0; at < AT_ONCE * STRIDE; at += STRIDE)
                if (at < left) async_copy(to + at, from + at);
    }

    MEMBER void close_slot(void) {
        phase_barrier *filled = &control().filled[slot++ % RING_SLOTS];
        if (!HAS_BULK_COPIES) barrier_tie_copies(filled);
        __syncwarp();
        if (elect_lane())
            HAS_BULK_COPIES ? barrier_arrive_expecting(filled, copied_bytes) : barrier_arrive(filled);
    }
};

/* Many would queue in the memory system, and every read or meeting that the workers wait for would queue
 * behind them. So fewer are sent ahead of the workers, and fewest where there is time to spare. */
DEVICE uint32_t slots_in_flight(int slot_bytes, bool is_ahead, bool has_time) {
    constexpr int SMALL_BYTES = 12 << 10, LARGE_BYTES = 20 << 10;
    if (slot_bytes <= SMALL_BYTES || !is_ahead) return 3;
    return has_time || slot_bytes > LARGE_BYTES ? 1 : 2;
}

/* The fetcher's part of a GEMV's task. Each batch begins with a new slot. The first slot does not wait for
 * the last of the task before. */
DEVICE void fetch_tiles(const program &p, const task &t, weight_ring &ring) {
    const task::copy_plan plan = t.copies;
    const uint8_t *run = (const uint8_t *)uniform((uintptr_t)plan.run);
    const int run_bytes = agreed(plan.run_bytes), run_room = agreed(plan.run_room),
              band_bytes = agreed(plan.band_bytes), tile_bytes = agreed(t.walk.tile_bytes),
              all_tiles = agreed(t.walk.tiles), batch_tiles = agreed(t.walk.batch_tiles),
              slot_tiles = agreed(1 << t.walk.slot_shift);
    const uint32_t first_slot = ring.slot;
    const bool has_time = agreed(plan.has_time);
    bool is_ahead = HAS_BULK_COPIES; /* other copies are too small to matter */
#pragma unroll 1
    for (int left = all_tiles, in_batch = batch_tiles, at = 0; left > 0;) {
        const int tiles = min(min(left, in_batch), slot_tiles);
        int room = tiles * tile_bytes;
        is_ahead = is_ahead && !ring.is_given_back(first_slot);
        const uint32_t in_flight = slots_in_flight(room, is_ahead, has_time);
        uint8_t *to =
            ring.open_slot(p, tiles, room, ring.slot == first_slot ? max(in_flight, 2u) : in_flight);
#pragma unroll 1
        do {
            const int taken = min(room, run_room - at);
            ring.copy(to, run + at, min(taken, run_bytes - at));
            to += taken, room -= taken;
            if ((at += taken) == run_room) at = 0, run += band_bytes;
        } while (room > 0);
        ring.close_slot();
        left -= tiles, in_batch = in_batch > tiles ? in_batch - tiles : batch_tiles;
    }
}

#endif

/* block.cuh - a block of the decode kernel: its shared memory, and how its workers begin and end an
 * instruction.
 *
 *     | control | products x 2 | work area | the ring of weights | keys | readings | mHC's sums | x |
 *
 * The work area belongs to the task at hand, and the workers meet before they first write to it. A GEMV has
 * its codebook and its vectors there, and leaves them for the next. */
#ifndef SLUICE_OPS_CUDA_DECODE_BLOCK_CUH
#define SLUICE_OPS_CUDA_DECODE_BLOCK_CUH

#include "ops/cuda/collective.cuh"
#include "ops/cuda/decode/program.cuh"

DEVICE block_control &control(void) {
    return *(block_control *)dynamic_shared();
}

DEVICE uint8_t *work_area(void) {
    return dynamic_shared() + WORK_AT;
}

DEVICE expert_reading *readings(const program &p) {
    return (expert_reading *)(dynamic_shared() + p.shared.readings_at);
}

DEVICE float *kept_x(const program &p) {
    return (float *)(dynamic_shared() + p.shared.kept_at);
}

template <typename Operands>
DEVICE const Operands &operands_of(const program &p, int index) {
    return *(const Operands *)(p.operands + p.list[index].operands);
}

DEVICE void sync_workers(void) {
    sync_first_warps(WORKERS);
}

/* As a team for collective.cuh. */
struct all_workers {
    DEVICE int warps(void) {
        return WORKERS;
    }
    DEVICE void sync(void) {
        sync_workers();
    }
};

/* A block's first item, where few are dealt. The last blocks have the least else to do. */
DEVICE int last_blocks_first(void) {
    return gridDim.x - 1 - blockIdx.x;
}

/* The workers of other blocks never see the instruction. */
DEVICE bool is_for_workers(const instruction &i) {
    return i.kind != DO_GEMV && i.kind != DO_NOTHING && (i.few == 0 || last_blocks_first() < i.few);
}

/* One of COUNT barriers that are used in turn, for the `turn`-th time that any is. */
template <int COUNT>
DEVICE void wait_for_turn(phase_barrier (&barriers)[COUNT], uint32_t turn) {
    barrier_wait(barriers + turn % COUNT, turn / COUNT % 2);
}

/* Until that barrier's use before this one has ended, if it has had one. */
template <int COUNT>
DEVICE void wait_for_turn_before(phase_barrier (&barriers)[COUNT], uint32_t turn) {
    wait_for_turn(barriers, turn + COUNT);
}

/* A worker at an instruction. One that is not a GEMV calls begin() and end(), once each. */
struct worker {
    const program &p;
    int warp, index, wait;

    /* Until all blocks have ended that instruction, which the recorder has marked as awaited. */
    MEMBER void wait_for(int awaited) const {
        if (awaited != NO_INSTRUCTION) barrier_wait(&control().ended_everywhere[awaited], 0);
    }

    /* Before this it may read only what no instruction writes. */
    MEMBER void begin(void) const {
        wait_for(wait);
    }

    /* Says that this warp's results are written. */
    MEMBER void end(void) const {
        warp_arrive(&control().ended[index]);
    }
};

DEVICE step step_with(const worker &w, const rotation *rotations) {
    step s = w.p.s;
    s.rotations = rotations;
    return s;
}

/* For the planners of all blocks together. */
DEVICE void prefetch_shares(const void *data, int bytes) {
#pragma unroll 1
    for (int at = 128 * (blockIdx.x * WARP + lane_id()); at < bytes; at += 128 * WARP * gridDim.x)
        prefetch_to_l2((const uint8_t *)data + at);
}

/* a / b for numbers below 2^20, in a few instructions. */
DEVICE int small_quotient(int a, int b) {
    return (int)(((float)a + 0.5f) * quick_inverse((float)b));
}

#endif

/* activations.cuh - the pipeline that brings a block's vectors into shared memory, as wgmma's right operand.
 *
 * A stage holds one K tile of N vectors, so the fewer the vectors, the longer the K tile. Every thread copies
 * a share of each. A warp that begins K tile k says that its share of k + 1 has landed, and starts on its
 * share of k + 2. It waits only for what the others said when they began k - 1, so warps may drift a whole K
 * tile apart. That matters: in step, they would all want the same unit of the multiprocessor at the same
 * time. */
#ifndef SLUICE_OPS_CUDA_HOPPER_ACTIVATIONS_CUH
#define SLUICE_OPS_CUDA_HOPPER_ACTIVATIONS_CUH

#include "ops/cuda/gemm_task.cuh"
#include "ops/cuda/hopper/wgmma.cuh"

enum {
    WARPS = 4 * WARPGROUP_WARPS,
    THREADS = WARPS * WARP,
    STAGES = 4, /* one arriving, one landed, one in use, and one that a slower warp may still be using */
    STAGE_BYTES = 32 << 10,
    PIPELINE_BYTES = STAGES * STAGE_BYTES /* at the start of dynamic shared memory */
};

/* In shared memory, and read from there whenever it is needed: the accumulators leave few registers. */
struct block_state {
    task_vectors vectors;
    block_task task;
    uint32_t passes;      /* over the vectors: one for each of the block's M tiles */
    phase_barrier landed; /* expects every warp */
};

/* Every thread of the block makes the same calls. A stage is a run of slabs, each as describe_vectors() wants
 * it: 128 bytes of every vector. */
template <int N>
struct activation_pipeline {
    static constexpr int K_TILE = STAGE_BYTES / N / (int)sizeof(uint16_t), SLAB_BYTES = N * 128;
    static constexpr int COPIES = K_TILE / 8;            /* of 16 bytes, for one vector */
    static constexpr int LANES = MAX_OF(THREADS / N, 8); /* that share a vector */

    const packed_vectors &x;
    block_state &block;

    MEMBER uint32_t k_tiles(void) const {
        if constexpr (K_TILE < SPAN_COLS)
            return x.spans * (SPAN_COLS / K_TILE);
        else
            return CEIL_DIV((uint32_t)x.spans, K_TILE / SPAN_COLS);
    }

    /* Starts the copy of a K tile. `k` may run on past this pass, by up to two. */
    MEMBER void fetch(uint32_t pass, uint32_t k) const {
        const uint32_t turn = pass * k_tiles() + k, lane = threadIdx.x % LANES, own = threadIdx.x / LANES;
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (k >= k_tiles()) k -= k_tiles(), pass++;
        const int count = pass < block.passes ? block.task.count : 0;
        uint8_t *to = aligned_shared() + turn % STAGES * STAGE_BYTES +
                      held(lane / 8 * SLAB_BYTES + own * 128 + (lane ^ own) % 8 * 16);
#pragma unroll
        for (int v = 0; v < N; v += THREADS / LANES) {
            const uint4 *from = x.pieces + (block.vectors.first_piece[own + v] + lane + k * COPIES);
#pragma unroll
            for (int i = 0; i < COPIES; i += LANES) {
                const bool in_vector =
                    8 * i < SPAN_COLS || k * (K_TILE / SPAN_COLS) + 8 * i / SPAN_COLS < x.spans;
                if ((int)own + v < count && in_vector)
                    async_copy(to + i / 8 * SLAB_BYTES + v * 128, from + i);
            }
        }
    }

    /* Completes the block's earlier copies too. */
    MEMBER void start(void) const {
        fetch(0, 0);
        fetch(0, 1);
        async_commit();
        async_wait<0>();
        publish_to_wgmma();
        __syncthreads();
    }

    /* Begins K tile k. The thread's copies must have landed, and it must commit the new ones. */
    MEMBER void advance(uint32_t pass, uint32_t k) const {
        wgmma_wait<0>();
        publish_to_wgmma();
        barrier_wait(&block.landed,
                     (pass * k_tiles() + k + 1) % 2); /* a new barrier lets the first through */
        __syncwarp();
        if (elect_lane()) barrier_arrive(&block.landed);
        fetch(pass, k + 2);
    }

    /* Describes the vectors from a multiple of 64 columns on, which lies in the present K tile. */
    MEMBER uint64_t columns_from(uint32_t pass, uint32_t col) const {
        const uint32_t slab = (pass * k_tiles() * K_TILE + col) % (STAGES * K_TILE) / 64;
        return describe_vectors(aligned_shared()) + slab * (SLAB_BYTES / 16);
    }
};

#endif

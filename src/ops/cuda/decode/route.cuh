/* route.cuh - the instruction that chooses a layer's experts, and lists the block's share of them.
 *
 * Every block does all of it for itself, which is quicker than telling each other. The rows that chose one
 * expert are served together, up to eight in a reading. The readings are laid end to end by their cost, and
 * each block takes an equal length. With one row the planner does most of it. */
#ifndef SLUICE_OPS_CUDA_DECODE_ROUTE_CUH
#define SLUICE_OPS_CUDA_DECODE_ROUTE_CUH

#include "ops/cuda/decode/block.cuh"
#include "ops/cuda/route.cuh"

enum {
    DECODING_COST = 5, /* of a reading, */
    VECTOR_COST = 2,   /* and what each of its vectors adds */
    ROUTE_KEYS = 8 * MAX_EXPERTS
};

struct route_work {
    uint32_t rows_of[MAX_EXPERTS][2]; /* a bit for each row that chose the expert */
    uint16_t expert_ids[DECODE_ROWS * MAX_EXPERTS_USED];
    uint32_t keys[ROUTE_KEYS];
    int of_warp[WORKERS];
};
static_assert(DECODE_ROWS <= 64 && MAX_EXPERTS == 2 * WORKER_THREADS &&
                  sizeof(route_work) <= LEAST_WORK_BYTES,
              "a thread lists two experts");

DEVICE void prefetch_route(const program &, const route_operands &r) {
    if (r.op.bias) prefetch_shares(r.op.bias, r.op.experts * sizeof(float));
    if (r.table) prefetch_shares(r.table, r.op.experts * sizeof *r.table);
}

/* Lets each row of the step choose, and notes who chose whom. */
DEVICE void choose_for_all(const worker &w, const route_operands &r, route_work &work) {
    const step &s = w.p.s;
    const route_op &op = r.op;
    const int lane = lane_id(), warps = CEIL_DIV(op.experts, WARP),
              at_once = small_quotient(ROUTE_KEYS / WARP, warps);
#pragma unroll 1
    for (int first = 0; first < s.rows; first += at_once) {
        const int rows = min(s.rows - first, at_once);
        if (op.logits) {
#pragma unroll 2
            for (int i = w.warp; i < rows * warps; i += WORKERS) {
                const int row = small_quotient(i, warps);
                work.keys[i * WARP + lane] = expert_key(s, op, first + row, (i - row * warps) * WARP + lane);
            }
        }
        sync_workers();
#pragma unroll 1
        for (int row = first + w.warp; row < first + rows; row += WORKERS) {
            const int pair = row * op.used + min(lane, op.used - 1);
            const int32_t expert = op.logits
                                       ? choose_experts(s, op, row, work.keys + (row - first) * warps * WARP)
                                       : op.expert_ids[pair];
            if (lane < op.used) {
                work.expert_ids[pair] = (uint16_t)expert;
                atomicOr(&work.rows_of[expert][row / 32], 1u << row % 32);
            }
        }
        sync_workers();
    }
}

DEVICE uint64_t rows_that_chose(const route_work &work, int expert) {
    return work.rows_of[expert][0] | (uint64_t)work.rows_of[expert][1] << 32;
}

/* The count of an expert's readings, under 16 bits of their cost. */
DEVICE int readings_and_cost(uint64_t rows) {
    const int vectors = __popcll(rows), count = CEIL_DIV(vectors, MOST_VECTORS);
    return count | (DECODING_COST * count + VECTOR_COST * vectors) << 16;
}

/* A block's length of the line of readings. Costs are multiplied by `blocks`, so that all are whole. */
struct cost_share {
    int blocks, from, to;

    /* Moving on to another expert takes a block some time, so a few stay idle if that avoids it. */
    MEMBER explicit cost_share(int all) {
        const int count = max(all & 0xffff, 1), even = agreed(small_quotient(gridDim.x, count)) * count;
        blocks = 16 * even >= 15 * (int)gridDim.x ? even : gridDim.x;
        from = blockIdx.x * (all >> 16), to = from + (all >> 16);
    }

    MEMBER int cost_of(int vectors) const {
        return (DECODING_COST + VECTOR_COST * vectors) * blocks;
    }

    /* The block's part of a reading that begins at `start`. It has none unless x < y. */
    MEMBER int2 part_of(int start, int cost) const {
        return make_int2(max(from - start, 0), min(to - start, cost));
    }
};

/* The whole warp lists those of an expert's readings that lie in the block's share. Lane l speaks for rows l
 * and l + 32. */
DEVICE void list_readings(const program &p, const route_operands &r, const route_work &work, int expert,
                          int start, cost_share share) {
    const route_op &op = r.op;
    const uint64_t rows = rows_that_chose(work, expert);
    const int lane = lane_id(), all = agreed(__popcll(rows));
#pragma unroll 1
    for (int first = 0; first < all; first += MOST_VECTORS) {
        const int vectors = min(all - first, (int)MOST_VECTORS), cost = share.cost_of(vectors);
        const auto [from, to] = share.part_of(start, cost);
        start += cost;
        if (from >= to) continue;
        expert_reading &own =
            readings(p)[__reduce_max_sync(ALL_LANES, lane == 0 ? atomicAdd(&control().readings, 1) : 0)];
        if (lane == 0) {
            own.address = r.table[expert];
            own.vectors = vectors, own.from = from, own.to = to, own.cost = cost;
        }
#pragma unroll 1
        for (int rows_before = 0; rows_before < p.s.rows; rows_before += WARP) {
            const int row = rows_before + lane, v = __popcll(rows & ((1ull << row) - 1)) - first;
            const bool is_served = rows >> row & 1 && v >= 0 && v < vectors;
#pragma unroll 4
            for (int i = 0; i < op.used; i++)
                if (is_served && work.expert_ids[row * op.used + i] == expert)
                    own.pair[v] = (uint16_t)(row * op.used + i);
        }
    }
}

/* Thread i has experts i and i + WORKER_THREADS. `present` says whether they have addresses. */
DEVICE void list_share(const worker &w, const route_operands &r, route_work &work, const bool (&present)[2]) {
    const program &p = w.p;
    int own[2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const int expert = threadIdx.x + k * WORKER_THREADS;
        own[k] = present[k] && !expert_set_has(&p.deferred, expert)
                     ? readings_and_cost(rows_that_chose(work, expert))
                     : 0;
    }
    const int in_warp = warp_sum_before(own[0] + own[1]);
    if (lane_id() == WARP - 1) work.of_warp[w.warp] = in_warp + own[0] + own[1];
    sync_workers();
    const int of_warp = lane_id() < WORKERS ? work.of_warp[lane_id()] : 0;
    const cost_share share(__reduce_add_sync(ALL_LANES, of_warp));
    int start =
        ((in_warp + __reduce_add_sync(ALL_LANES, lane_id() < w.warp ? of_warp : 0)) >> 16) * share.blocks;
#pragma unroll 1
    for (int first = 0; first < r.op.experts; first += WORKER_THREADS) {
        const int end = start + ((first ? own[1] : own[0]) >> 16) * share.blocks;
#pragma unroll 1
        for (uint32_t lanes = __ballot_sync(ALL_LANES, max(start, share.from) < min(end, share.to)); lanes;
             lanes &= lanes - 1) {
            const int lane = __ffs(lanes) - 1;
            list_readings(p, r, work, first + w.warp * WARP + lane,
                          agreed(__shfl_sync(ALL_LANES, start, lane)), share);
        }
        start = end;
    }
}

/* One block writes each row's choice for the others who need it, and checks that its experts are there. */
DEVICE void publish_rows(const worker &w, const route_operands &r, const route_work &work) {
    const route_op &op = r.op;
#pragma unroll 1
    for (int row = last_blocks_first() + (WORKERS - 1 - w.warp) * gridDim.x; row < w.p.s.rows;
         row += WORKERS * gridDim.x) {
        const int32_t expert = work.expert_ids[row * op.used + min(lane_id(), op.used - 1)];
        if (r.table && !r.table[expert].part[EXPERT_GATE] && !expert_set_has(&w.p.deferred, expert))
            raise_fault(w.p.s, row, FAULT_EXPERT_ABSENT);
        if (op.logits) store_choice(op, row, expert);
    }
}

/* ---- One row. The choice is one warp's work, so the workers only rank the experts, and go on. */

DEVICE uint32_t *own_keys(const program &p) {
    return (uint32_t *)(dynamic_shared() + p.shared.keys_at);
}

DEVICE void rank_experts(const worker &w, const route_op &op) {
    w.begin();
#pragma unroll 1
    for (int first = w.warp * WARP; first < op.experts; first += WORKER_THREADS)
        own_keys(w.p)[first + lane_id()] = expert_key(w.p.s, op, 0, first + lane_id());
    w.end();
}

/* For the planner, once the workers have ended the instruction. Lane i has pick i, which is a reading. */
DEVICE void finish_route(const program &p, const route_operands &r) {
    const int lane = lane_id();
    const int32_t expert = choose_experts(p.s, r.op, 0, own_keys(p));
    const expert_address address = r.table[expert];
    const bool is_wanted = lane < r.op.used && !expert_set_has(&p.deferred, expert),
               is_listed = is_wanted && address.part[EXPERT_GATE];
    const uint32_t before = (1u << lane) - 1, listed = __ballot_sync(ALL_LANES, is_listed);
    const cost_share share(__popc(listed) * readings_and_cost(1));
    const int cost = share.cost_of(1);
    const auto [from, to] = share.part_of(__popc(listed & before) * cost, cost);
    const uint32_t taken = __ballot_sync(ALL_LANES, is_listed && from < to);
    if (taken >> lane & 1)
        readings(p)[__popc(taken & before)] = {address, from, to, cost, {(uint16_t)lane}, 1};
    if (lane == 0) control().readings = __popc(taken);
    __syncwarp();
    if (last_blocks_first() > 0) return;
    if (is_wanted && !is_listed) raise_fault(p.s, 0, FAULT_EXPERT_ABSENT);
    store_choice(r.op, 0, expert);
}

DEVICE void run_route(worker &w, const route_operands &r) {
    if (r.only_ranks) return rank_experts(w, r.op);
    route_work &work = *(route_work *)work_area();
    bool present[2];
#pragma unroll
    for (int k = 0; k < 2; k++) {
        const int expert = threadIdx.x + k * WORKER_THREADS;
        work.rows_of[expert][0] = work.rows_of[expert][1] = 0;
        present[k] = r.table && expert < r.op.experts && r.table[expert].part[EXPERT_GATE];
    }
    if (threadIdx.x == 0) control().readings = 0;
    w.begin();
    choose_for_all(w, r, work);
    if (r.table) list_share(w, r, work, present);
    publish_rows(w, r, work);
    w.end();
}

#endif

/* The decode kernel: one block on each multiprocessor runs a whole program. docs/decode-kernel.md has its
 * schedule.
 *
 * The workers do the arithmetic, and four more warps do whatever would make them wait. The planner goes ahead
 * and posts tasks. The fetcher streams their weights into the ring. The adder sums and stores a GEMV's
 * products. The signaller tells the grid that the block has ended an instruction, and learns when all blocks
 * have. */
#include "device/cuda/ptx.cuh"

/* Or the compiler would work out what every kind of instruction derives from it once, before the loop over
 * tasks, and leave no registers for the GEMV. */
#ifdef __CUDA_ARCH__
#define threadIdx fresh_thread_index()
#endif

#include "ops/cuda/decode/attention.cuh"
#include "ops/cuda/decode/caches.cuh"
#include "ops/cuda/decode/gemv.cuh"
#include "ops/cuda/decode/indexer.cuh"
#include "ops/cuda/decode/kda.cuh"
#include "ops/cuda/decode/planner.cuh"
#include "ops/cuda/decode/residual.cuh"
#include "ops/cuda/decode/route.cuh"

/* An instruction that gives the block no task ends at once. */
DEVICE void plan(const program &p) {
    planner ahead = {.p = p, .wait = NO_INSTRUCTION, .staged_vector = -1};
#pragma unroll 1
    for (; ahead.index < p.count; ahead.index++) {
        const instruction &i = p.list[ahead.index];
        const int wait_before = ahead.wait;
        ahead.wait = max(ahead.wait, (int)i.after);
        const uint32_t tasks_before = ahead.tasks;
        if (i.kind == DO_GEMV) {
            plan_gemv(ahead, operands_of<gemv_operands>(p, ahead.index));
        } else if (is_for_workers(i)) {
            ahead.post(ahead.open_task(), i.kind);
            ahead.book = 0;
        }
        if (ahead.tasks == tasks_before) {
            warp_arrive(&control().ended[ahead.index]);
            if (i.waits_alone) ahead.wait = wait_before;
        }
        switch (i.kind) {
#define PREFETCH(NAME, name)                                                                                 \
    case DO_##NAME: prefetch_##name(p, operands_of<name##_operands>(p, ahead.index)); break;
            INSTRUCTIONS(PREFETCH)
        default: break;
        }
    }
    ahead.post(ahead.open_task(), DO_NOTHING);
}

/* Each of the other warps but the signaller goes through all the block's tasks. */
struct task_reader {
    uint32_t turn = ~0u;
    task::heading head;

    /* Returns false after the last. */
    MEMBER bool next(void) {
        wait_for_turn(control().posted, ++turn);
        head = current().head;
        head.kind = agreed(head.kind);
        return head.kind != DO_NOTHING;
    }

    MEMBER const task &current(void) const {
        return control().tasks[turn % QUEUED_TASKS];
    }

    /* Once the fetcher and the adder have, the planner may reuse its place. */
    MEMBER void retire(void) const {
        warp_arrive(&control().retired[turn % QUEUED_TASKS]);
    }
};

/* Weights are constant, so this does not wait for the previous kernel. */
DEVICE void fetch(const program &p) {
    weight_ring ring = {.free_bytes = p.shared.ring_bytes};
#pragma unroll 1
    for (task_reader tasks; tasks.next(); tasks.retire()) {
        if (tasks.head.kind == DO_GEMV) fetch_tiles(p, tasks.current(), ring);
    }
    async_commit();
    async_wait<0>();
}

/* Read anew for each kind of instruction. One that is short of registers would otherwise have these spilled
 * for all, and a spill comes from L2 after every wait. */
DEVICE worker worker_at(const program &p, const task &t) {
    return {p, agreed(warp_id()), agreed(t.head.index), agreed(t.head.wait)};
}

DEVICE void work(const program &p, int warp) {
    block_progress progress = {};
    wait_for_previous_kernel();
#pragma unroll 1
    for (task_reader tasks; tasks.next();) {
        const task &t = tasks.current();
        const int index = agreed(tasks.head.index);
        if (tasks.head.kind == DO_GEMV) {
            multiply_task({p, warp, index, agreed(tasks.head.wait)}, t, agreed(tasks.head.needs), progress);
            continue;
        }
        switch (p.list[index].kind) {
#define RUN(NAME, name)                                                                                      \
    case DO_##NAME: {                                                                                        \
        worker w = worker_at(p, t);                                                                          \
        sync_workers();                                                                                      \
        run_##name(w, operands_of<name##_operands>(p, w.index));                                             \
        break;                                                                                               \
    }
            INSTRUCTIONS(RUN)
        default: break;
        }
    }
}

/* It retires a task only after the workers are through with it. */
DEVICE void add(const program &p) {
    uint32_t batch = 0;
    wait_for_previous_kernel();
#pragma unroll 1
    for (task_reader tasks; tasks.next(); tasks.retire()) {
        const task &t = tasks.current();
        tasks.head.kind == DO_GEMV ? add_task(t, batch) : barrier_wait(&control().ended[t.head.index], 0);
    }
}

/* Returns whether all blocks came in time. */
DEVICE bool meet_other_blocks(const program &p, int index, bool waits) {
    uint32_t *counter = &p.counters[index].value;
    const uint32_t phase = control().first_phase[index];
    if (elect_lane()) add_and_release(counter, blockIdx.x == 0 ? 0x80000001u - gridDim.x : 1);
    for (int polls = 0; waits && poll_and_acquire(counter) >> 31 == phase;) waits = ++polls < p.most_polls;
    warp_arrive(&control().ended_everywhere[index]);
    return waits;
}

/* A counter's top bit cannot turn before this block has added its part, so it is read first.
 *
 * A wait that does not end spoils the step, and none is made after it. Every block still adds its part to
 * every counter, so those stay right. */
DEVICE void signal(const program &p) {
    block_control &c = control();
    wait_for_previous_kernel();
    bool waits = !p.s.faults || !(p.s.faults[0] & FAULT_STALLED);
#pragma unroll
    for (int index = lane_id(); index < MAX_INSTRUCTIONS; index += WARP)
        c.first_phase[index] = index < p.count ? p.counters[index].value >> 31 : 0;
    __syncwarp();
#pragma unroll 1
    for (int index = 0; index < p.count; index++) {
        const instruction &i = p.list[index];
        const merge_operands &merge = operands_of<merge_operands>(p, index);
        const bool has_gates = i.kind == DO_MERGE && merge.op.hc.fn && last_blocks_first() < p.s.rows;
        if (i.stamp && blockIdx.x == 0) *i.stamp = device_time_ns();
        const gate_weights weights = has_gates ? gate_weights_of(merge.op.hc) : gate_weights{};
        barrier_wait(&c.ended[index], 0);
        if (i.is_awaited) waits = meet_other_blocks(p, index, waits);
        if (has_gates) write_own_gates(p, merge, weights);
        __syncwarp();
    }
    for (int segment = lane_id(); !waits && p.s.faults && segment < p.s.segments; segment += WARP)
        atomicOr(&p.s.faults[segment], FAULT_STALLED);
}

/* A warp opens one barrier at a time, so they are dealt among all warps. */
DEVICE void open_barriers(const program &p) {
    block_control &c = control();
    const int i = lane_id() * BLOCK_WARPS + warp_id();
    if (i < p.count) {
        barrier_open(&c.ended[i], is_for_workers(p.list[i]) ? WORKERS : 1);
        if (p.list[i].is_awaited) barrier_open(&c.ended_everywhere[i], 1);
    }
    if (i < RING_SLOTS) barrier_open(&c.filled[i], 1), barrier_open(&c.emptied[i], WORKERS);
    if (i < QUEUED_TASKS) barrier_open(&c.posted[i], 1), barrier_open(&c.retired[i], 2);
    if (i < 2) barrier_open(&c.multiplied[i], WORKERS), barrier_open(&c.summed[i], 1);
    __syncthreads();
}

static __global__ void __launch_bounds__(BLOCK_WARPS *WARP, 1) decode_kernel(KERNEL_PARAMETERS(program)) {
    const int warp = uniform(warp_id());
    release_next_kernel();
    open_barriers(a);
    if (warp < WORKERS)
        work(a, warp);
    else if (warp == PLANNER)
        plan(a);
    else if (warp == FETCHER)
        fetch(a);
    else if (warp == ADDER)
        add(a);
    else
        signal(a);
}

void launch_program(cuda_backend *cuda, const program &p, int shared_bytes) {
    launch(cuda, decode_kernel, {dim3(cuda->gpu->multiprocessors), BLOCK_WARPS * WARP, shared_bytes, true},
           p);
}

/* kda.cuh - the instruction that runs KDA for a few tokens. Limited by reading and writing the memory.
 * Reference: cpu_kda().
 *
 * A block takes one head at a time, for some of the segments. Their tokens go in batches of eight: the
 * workers share their preparation, each runs its channels of the recurrence through the batch, and one
 * finishes each token. So with many users the workers seldom meet, and one's arithmetic hides another's wait
 * for a state. */
#ifndef SLUICE_OPS_CUDA_DECODE_KDA_CUH
#define SLUICE_OPS_CUDA_DECODE_KDA_CUH

#include "ops/cuda/decode/block.cuh"
#include "ops/cuda/kda.cuh"

/* A token is prepared in four tasks, of a warp each: q, k, v, and its gates. */
enum { KDA_BATCH = 8, GATES_TASK = PARTS, KDA_TASKS };

struct batched_token {
    prepared_token prepared;
    float4 input[PARTS][WARP], gate[WARP], out[WARP];
};

struct head_weights {
    float4 conv[PARTS][4][WARP]; /* [part][tap] */
    float4 decay_bias[WARP], norm[WARP];
    float decay_rate;
};

struct listed_token {
    step_segment segment;
    int token;
};

struct kda_work {
    head_weights weights;
    batched_token batch[KDA_BATCH];
    listed_token list[DECODE_ROWS];
};
static_assert(sizeof(kda_work) <= LEAST_WORK_BYTES, "it lies in the work area");

/* A block has every gridDim.x-th head from `head` on, and every `stride`-th segment from `segment` on. */
struct kda_share {
    int head, segment, stride;

    MEMBER kda_share(const step &s, const kda_op &op) {
        stride = agreed(max(small_quotient(gridDim.x, op.heads), 1));
        segment = agreed(small_quotient(blockIdx.x, op.heads));
        head = segment < min(stride, s.segments) ? blockIdx.x - segment * op.heads : op.heads;
    }
};

/* Asks L2 for the first bytes of a state, with `threads` threads. */
DEVICE void prefetch_state(const kda_head_state *state, int bytes, int thread, int threads) {
#pragma unroll 1
    for (int first = 0; first < bytes; first += 128 * threads)
        if (const int at = first + 128 * thread; at < bytes) prefetch_to_l2((const uint8_t *)state + at);
}

DEVICE void prefetch_kda(const program &p, const kda_op &op) {
    const int width_bytes = op.heads * KDA_DIM * sizeof(float);
#pragma unroll 1
    for (int part = 0; part < PARTS; part++) prefetch_shares(op.conv[part], KDA_TAPS * width_bytes);
    prefetch_shares(op.decay_bias, width_bytes);
    prefetch_shares(op.decay_rate, op.heads * sizeof(float));
    prefetch_shares(op.norm, KDA_DIM * sizeof(float));
    const kda_share share(p.s, op);
    if (share.head >= op.heads) return;
    const step_segment segment = p.s.segment[share.segment];
    if (agreed(segment.count) > 0)
        prefetch_state(kda_state_of(&op, segment.sequence) + share.head, sizeof(kda_head_state), lane_id(),
                       WARP);
}

/* Lists the tokens of the block's segments, and returns how many they are. Worker w has token w of each. */
DEVICE int list_tokens(const worker &w, const kda_share &share, listed_token *list) {
    static_assert(SEGMENT_ROWS <= (int)WORKERS, "a worker for each");
    int count = 0;
#pragma unroll 1
    for (int first = share.segment; first < w.p.s.segments; first += WARP * share.stride) {
        const int index = first + lane_id() * share.stride;
        const step_segment segment = index < w.p.s.segments ? w.p.s.segment[index] : step_segment{};
        const int before = count + warp_sum_before(segment.count);
        if (w.warp < segment.count) list[before + w.warp] = {segment, w.warp};
        count += __reduce_add_sync(ALL_LANES, segment.count);
    }
    return count;
}

DEVICE void read_weights(const kda_op &op, int head, head_weights &w) {
    const int i = threadIdx.x, first = head * KDA_DIM;
    if (i < PARTS * KDA_DIM) {
        const float4 taps = load4(op.conv[i / KDA_DIM] + (first + i % KDA_DIM) * KDA_TAPS);
#pragma unroll
        for (int tap = 0; tap < KDA_TAPS; tap++)
            ((float *)w.conv[i / KDA_DIM][tap])[i % KDA_DIM] = component(taps, tap);
    }
    if (warp_id() == WORKERS - 1) w.decay_bias[lane_id()] = load4(op.decay_bias + first + 4 * lane_id());
    if (warp_id() == WORKERS - 2) w.norm[lane_id()] = load4(op.norm + 4 * lane_id());
    if (i == (WORKERS - 3) * WARP) w.decay_rate = op.decay_rate[head];
}

DEVICE void prepare(const kda_op &op, const head_weights &w, const step_segment &segment, int head, int token,
                    int task, batched_token &out) {
    const int lane = lane_id(), row = segment.first_row + token;
    if (task == GATES_TASK) {
        const int64_t at = channels_at(op, row, head);
        const float4 decay = load4(op.decay + at), gate = load4(op.gate + at);
        const float beta = op.beta[row * op.heads + head];
        out.prepared.decay[lane] = decay_of(op, decay + w.decay_bias[lane], w.decay_rate);
        out.gate[lane] = gate_of(w.norm[lane], gate);
        if (lane == 0) out.prepared.beta = sigmoid(beta);
        return;
    }
    float4 inputs[KDA_TAPS], sum = splat4(0);
#pragma unroll
    for (int i = 0; i < KDA_TAPS; i++)
        inputs[i] = conv_input(op, segment, head, token + i - (KDA_TAPS - 1), task);
#pragma unroll
    for (int i = 0; i < KDA_TAPS; i++) sum = fma4(inputs[i], w.conv[task][i][lane], sum);
    const float4 x = map4(sum, [](float one) { return silu(one); });
    out.input[task][lane] = inputs[KDA_TAPS - 1];
    out.prepared.qkv[task][lane] =
        task == V ? x : x * rsqrtf((warp_sum(dot4(x, x)) + L2_NORM_EPS) * (task == Q ? KDA_DIM : 1));
}

/* A thread's share of the memory of the segment at hand. */
struct head_memory : memory_share<KDA_DIM / WORKERS / VALUE_LANES> {
    using memory_share::memory_share;
    kda_head_state *stored_in; /* NULL if the segment is tentative */

    /* That of the segment whose first token is number `index` of `tokens`. The next one's is sent for. */
    MEMBER void open(const kda_op &op, int head, const listed_token *list, int index, int tokens) {
        const step_segment &segment = list[index].segment;
        kda_head_state *state = kda_state_of(&op, segment.sequence) + head;
        load(state, segment);
        stored_in = segment.tentative ? nullptr : state;
        if (const int next = agreed(index + segment.count); next < tokens)
            prefetch_state(kda_state_of(&op, list[next].segment.sequence) + head, sizeof state->memory,
                           threadIdx.x, WORKER_THREADS);
    }

    MEMBER void close(void) const {
        if (stored_in) store(stored_in);
    }
};

/* The listed tokens from `first` on. A segment's first three read the ring, at places that no earlier batch
 * of it has written. */
DEVICE void run_batch(const worker &w, const kda_op &op, int head, int first, int tokens,
                      head_memory &memory) {
    kda_work &work = *(kda_work *)work_area();
    const listed_token *list = work.list + first;
    const int lane = lane_id(), count = min((int)KDA_BATCH, tokens - first);
#pragma unroll 1
    for (int i = w.warp; i < count * KDA_TASKS; i += WORKERS)
        prepare(op, work.weights, list[i / KDA_TASKS].segment, head, list[i / KDA_TASKS].token, i % KDA_TASKS,
                work.batch[i / KDA_TASKS]);
    sync_workers();
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        if (first + i > 0 && agreed(list[i].token) == 0)
            memory.close(), memory.open(op, head, work.list, first + i, tokens);
        memory.advance(work.batch[i].prepared, (float *)work.batch[i].out);
    }
    sync_workers();
    if (w.warp >= count) return;
    const auto [segment, token] = list[w.warp];
    const batched_token &own = work.batch[w.warp];
    store4(op.out + channels_at(op, segment.first_row + token, head),
           gated_norm(op, own.out[lane], own.gate[lane]));
    kda_head_state *state = kda_state_of(&op, segment.sequence) + head;
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        if (!segment.tentative && token + RING_TOKENS >= segment.count)
            store4(ring_channels(state, segment.start + token, part), own.input[part][lane]);
}

/* No other instruction of a program uses these states. So the first is read before the wait, and the last is
 * stored after the results have been announced. */
DEVICE void run_kda(worker &w, const kda_op &op) {
    kda_work &work = *(kda_work *)work_area();
    const kda_share share(w.p.s, op);
    const int tokens = share.head < op.heads ? list_tokens(w, share, work.list) : 0;
    if (tokens == 0) return w.begin(), w.end();
#pragma unroll 1
    for (int head = share.head; head < op.heads; head += gridDim.x) {
        head_memory memory(w.warp);
        read_weights(op, head, work.weights);
        sync_workers();
        memory.open(op, head, work.list, 0, tokens);
        w.begin();
#pragma unroll 1
        for (int first = 0; first < tokens; first += KDA_BATCH) {
            if (first > 0) sync_workers();
            run_batch(w, op, head, first, tokens, memory);
        }
        if (head + (int)gridDim.x >= op.heads) w.end();
        memory.close();
    }
}

#endif

/* KDA for a prompt. Limited by four f32 operations for each cell and token. Reference: cpu_kda().
 *
 * Tokens follow each other, so only heads and value channels can run at once: a block has half of a head's
 * value channels. Four of its warps prepare a batch of tokens while the others run the recurrence through the
 * batch before. The norm needs whole heads, so it has a kernel of its own. */
#include "ops/cuda/kda.cuh"

enum {
    BATCH = 8,
    HEAD_BLOCKS = 2,
    DECAY = PARTS, /* a warp prepares each of q, k, v and this */
    PREPARING_WARPS,
    THREAD_VALUES = 2,
    RECURRING_WARPS = KDA_DIM / HEAD_BLOCKS / VALUE_LANES / THREAD_VALUES,
    THREADS = (PREPARING_WARPS + RECURRING_WARPS) * WARP,
    FINISHING_WARPS = 8
};

typedef prepared_token token_batches[2][BATCH];

/* Inputs are read a batch ahead. Past the segment's end they repeat its last token. */
DEVICE void prepare_part(const kda_op &op, const step_segment &segment, int head, int part,
                         token_batches &batches) {
    constexpr int HISTORY = KDA_TAPS - 1;
    float4 taps[4], inputs[HISTORY + BATCH], ahead[BATCH];
#pragma unroll
    for (int i = 0; i < 4; i++) taps[i] = load4(op.conv[part] + (channels_at(op, 0, head) + i) * KDA_TAPS);
#pragma unroll
    for (int i = 0; i < HISTORY; i++) inputs[BATCH + i] = conv_input(op, segment, head, i - HISTORY, part);
    const auto read_ahead = [&](int first) {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            ahead[i] = load4(op.qkv[part] +
                             channels_at(op, segment.first_row + min(first + i, segment.count - 1), head));
    };
    read_ahead(0);
    for (int first = 0; first < segment.count; first += BATCH) {
#pragma unroll
        for (int i = 0; i < HISTORY + BATCH; i++)
            inputs[i] = i < HISTORY ? inputs[BATCH + i] : ahead[i - HISTORY];
        read_ahead(first + BATCH);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            batches[first / BATCH % 2][i].qkv[part][lane_id()] = convolved(taps, inputs + i, part);
        sync_first_warps(blockDim.x / WARP);
    }
}

DEVICE void prepare_decay(const kda_op &op, const step_segment &segment, int head, token_batches &batches) {
    const float4 bias = load4(op.decay_bias + channels_at(op, 0, head));
    const float rate = op.decay_rate[head];
    float4 ahead[BATCH];
    float beta; /* of token lane_id() */
    const auto read_ahead = [&](int first) {
        const auto row = [&](int i) { return segment.first_row + min(first + i, segment.count - 1); };
#pragma unroll
        for (int i = 0; i < BATCH; i++) ahead[i] = load4(op.decay + channels_at(op, row(i), head));
        beta = op.beta[row(lane_id() % BATCH) * op.heads + head];
    };
    read_ahead(0);
    for (int first = 0; first < segment.count; first += BATCH) {
        prepared_token *batch = batches[first / BATCH % 2];
#pragma unroll
        for (int i = 0; i < BATCH; i++) batch[i].decay[lane_id()] = decay_of(op, ahead[i] + bias, rate);
        if (lane_id() < BATCH) batch[lane_id()].beta = sigmoid(beta);
        read_ahead(first + BATCH);
        sync_first_warps(blockDim.x / WARP);
    }
}

static __global__ void __launch_bounds__(THREADS, 1) kda_prefill_kernel(KERNEL_PARAMETERS(kda_args)) {
    __shared__ token_batches batches;
    begin_kernel(stamp);
    const kda_op &op = a.op;
    const step_segment segment = uniform(a.s.segment[blockIdx.y]);
    if (segment.count == 0) return;
    const int head = blockIdx.x / HEAD_BLOCKS, warp = uniform(warp_id());
    if (warp < PARTS) return prepare_part(op, segment, head, warp, batches);
    if (warp == DECAY) return prepare_decay(op, segment, head, batches);

    kda_head_state *state = kda_state_of(&op, segment.sequence) + head;
    memory_share<THREAD_VALUES> memory(blockIdx.x % HEAD_BLOCKS * RECURRING_WARPS + warp - PREPARING_WARPS);
    memory.load(state, segment);
    float *out = op.out + ((int64_t)segment.first_row * op.heads + head) * KDA_DIM;
    for (int first = 0; first < segment.count; first += BATCH) {
        sync_first_warps(blockDim.x / WARP);
        const prepared_token *batch = batches[first / BATCH % 2];
        if (first + BATCH <= segment.count) {
#pragma unroll 4
            for (int i = 0; i < BATCH; i++, out += op.heads * KDA_DIM) memory.advance(batch[i], out);
        } else {
#pragma unroll 1
            for (int i = 0; i < segment.count - first; i++, out += op.heads * KDA_DIM)
                memory.advance(batch[i], out);
        }
    }
    memory.store(state);
}

/* A warp for each row and head. It also keeps the latest tokens' inputs for the next step. */
static __global__ void __launch_bounds__(FINISHING_WARPS *WARP)
    kda_finish_kernel(KERNEL_PARAMETERS(kda_args)) {
    begin_kernel(stamp);
    const kda_op &op = a.op;
    const int head = blockIdx.x * FINISHING_WARPS + warp_id();
    if (head >= op.heads) return;
    const step_row row = a.s.row[blockIdx.y];
    const int64_t at = channels_at(op, blockIdx.y, head);
    const float4 out = load4(op.out + at),
                 gate = gate_of(load4(op.norm + 4 * lane_id()), load4(op.gate + at));
    const step_segment segment = a.s.segment[row.segment];
    store4(op.out + at, gated_norm(op, out, gate));
    if (row.position + RING_TOKENS < segment.start + segment.count) return;
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        store4(ring_channels(kda_state_of(&op, row.sequence) + head, row.position, part),
               load4(op.qkv[part] + at));
}

void prefill_kda(cuda_backend *cuda, const step *s, const kda_op *op) {
    const kda_args a = {*s, *op};
    launch(cuda, kda_prefill_kernel, {dim3(op->heads * HEAD_BLOCKS, s->segments), THREADS, 0}, a);
    launch(cuda, kda_finish_kernel,
           {dim3(CEIL_DIV(op->heads, FINISHING_WARPS), s->rows), FINISHING_WARPS * WARP, 0}, a);
}

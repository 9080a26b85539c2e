/* KDA for a few tokens. Limited by reading and writing the memory. Reference: cpu_kda().
 *
 * A block runs one head of one segment. Tokens go in batches of eight: the warps share their preparation, all
 * run the recurrence through the batch, and each finishes its own token. */
#include "ops/cuda/kda.cuh"

enum { BATCH = 8, THREADS = BATCH * WARP };

/* A token is prepared in four tasks, of a warp each: q, k, v, and its gates. */
enum { GATES = PARTS, TASKS };

struct batched_token {
    prepared_token prepared;
    float4 input[PARTS][WARP], gate[WARP], out[WARP];
};

struct head_weights {
    float4 conv[PARTS][4][WARP]; /* the taps of the lane's channel */
    float4 decay_bias[WARP], norm[WARP];
    float decay_rate;
};

DEVICE void read_weights(const kda_op &op, head_weights &w) {
    const int first = blockIdx.x * KDA_DIM;
    for (int i = threadIdx.x; i < PARTS * KDA_DIM; i += THREADS)
        w.conv[i / KDA_DIM][i % 4][i % KDA_DIM / 4] =
            load4(op.conv[i / KDA_DIM] + (first + i % KDA_DIM) * KDA_TAPS);
    if (warp_id() == BATCH - 1) w.decay_bias[lane_id()] = load4(op.decay_bias + first + 4 * lane_id());
    if (threadIdx.x == THREADS - 1) w.decay_rate = op.decay_rate[blockIdx.x];
    if (warp_id() == BATCH - 2) w.norm[lane_id()] = load4(op.norm + 4 * lane_id());
}

DEVICE void prepare(const kda_op &op, const head_weights &w, const step_segment &segment, int token, int task,
                    batched_token &out) {
    const int lane = lane_id(), row = segment.first_row + token;
    if (task == GATES) {
        const int64_t at = channels_at(op, row, blockIdx.x);
        const float4 decay = load4(op.decay + at), gate = load4(op.gate + at);
        const float beta = op.beta[row * op.heads + blockIdx.x];
        out.prepared.decay[lane] = decay_of(op, decay + w.decay_bias[lane], w.decay_rate);
        out.gate[lane] = gate_of(w.norm[lane], gate);
        if (lane == 0) out.prepared.beta = sigmoid(beta);
        return;
    }
    float4 inputs[KDA_TAPS], taps[4];
#pragma unroll
    for (int i = 0; i < KDA_TAPS; i++) {
        inputs[i] = conv_input(op, segment, blockIdx.x, token + i - (KDA_TAPS - 1), task);
        taps[i] = w.conv[task][i][lane];
    }
    out.input[task][lane] = inputs[KDA_TAPS - 1];
    out.prepared.qkv[task][lane] = convolved(taps, inputs, task);
}

static __global__ void BESIDE_GEMV(THREADS) kda_decode_kernel(KERNEL_PARAMETERS(kda_args)) {
    __shared__ head_weights weights;
    __shared__ batched_token batch[BATCH];
    begin_small_kernel(a.s);
    const kda_op &op = a.op;
    const step_segment segment = uniform(a.s.segment[blockIdx.y]);
    if (segment.count == 0) return begin_kernel(stamp);
    const int lane = lane_id(), warp = uniform(warp_id());
    kda_head_state *state = kda_state_of(&op, segment.sequence) + blockIdx.x;
    if (!a.state_ready) wait_for_previous_kernel();
    memory_share<KDA_DIM / BATCH / VALUE_LANES> memory(warp);
    memory.load(state, segment);
    if (threadIdx.x < sizeof state->ring / 128)
        prefetch_to_l2((const uint8_t *)state->ring + 128 * threadIdx.x);
    read_weights(op, weights);
    __syncthreads();
    begin_kernel(stamp);

    for (int first = 0; first < segment.count; first += BATCH) {
        const int count = min((int)BATCH, segment.count - first), own = first + warp;
        if (first > 0) __syncthreads();
        for (int i = warp; i < count * TASKS; i += BATCH)
            prepare(op, weights, segment, first + i / TASKS, i % TASKS, batch[i / TASKS]);
        __syncthreads(); /* only the first batch reads the ring, and it has */
        if (!segment.tentative && warp < count && own + RING_TOKENS >= segment.count)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                store4(ring_channels(state, segment.start + own, part), batch[warp].input[part][lane]);
#pragma unroll 1
        for (int i = 0; i < count; i++) memory.advance(batch[i].prepared, (float *)batch[i].out);
        __syncthreads();
        if (warp < count)
            store4(op.out + channels_at(op, segment.first_row + own, blockIdx.x),
                   gated_norm(op, batch[warp].out[lane], batch[warp].gate[lane]));
    }
    if (!segment.tentative) memory.store(state);
}

void decode_kda(cuda_backend *cuda, const step *s, const kda_op *op) {
    launch(cuda, kda_decode_kernel, {dim3(op->heads, s->segments), THREADS, 0},
           kda_args{*s, *op, follows_gemv(cuda)});
}

/* Kimi Delta Attention, for prefill and decode alike. Reference: cpu_kda().
 *
 * A block runs one head of one segment, with the head's 64 KiB memory in registers: a thread holds 16 key
 * channels of 4 value channels. Tokens go in batches of eight. The warps share their preparation, all run the
 * recurrence through the batch, and each finishes its own token. Decode is limited by reading and writing
 * the memory, and prefill by four f32 operations for each cell and token. */
#include "backend/cuda/collective.cuh"

enum {
    Q,
    K,
    V,
    PARTS,
    BATCH = 8,
    THREADS = BATCH * WARP,
    KEY_LANES = 8,
    KEY_QUADS = KDA_DIM / KEY_LANES / 4
};
static_assert(KDA_DIM == 4 * WARP && KDA_TAPS == 4, "a lane prepares four channels, each with four taps");

struct kda_args {
    step s;
    kda_op op;
    bool state_ready; /* before the previous kernel ends */
};

struct prepared_token {
    float4 input[PARTS][WARP], qkv[PARTS][WARP], decay[WARP], gate[WARP], out[WARP];
    float beta;
};

/* A token is prepared in four tasks, of a warp each: q, k, v, and its gates. This is four channels of what
 * one reads from global memory: the convolution's taps; or the decay, the output gate and beta. */
enum { GATES = PARTS, TASKS };

struct task_input {
    float4 value[KDA_TAPS];
};

DEVICE task_input read_task(const kda_op &op, const step_segment &segment, const kda_head_state *state,
                            int token, int task) {
    const int64_t width = op.heads * KDA_DIM,
                  at = (segment.first_row + token) * width + blockIdx.x * KDA_DIM + 4 * lane_id();
    if (task == GATES)
        return {{load4(op.decay + at), load4(op.gate + at),
                 splat4(op.beta[(segment.first_row + token) * op.heads + blockIdx.x])}};
    task_input in;
#pragma unroll
    for (int tap = 0; tap < KDA_TAPS; tap++) {
        const int back = KDA_TAPS - 1 - tap, position = segment.start + token - back;
        const float *from = token >= back ? op.qkv[task] + at - back * width
                                          : &state->ring[position & (RING_TOKENS - 1)][task][4 * lane_id()];
        in.value[tap] = position >= 0 ? load4(from) : splat4(0);
    }
    return in;
}

/* A head's weights, four channels to a lane. */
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

DEVICE void prepare(const kda_op &op, const head_weights &w, int task, const task_input &in,
                    prepared_token &out) {
    const int lane = lane_id();
    const float4(&t)[KDA_TAPS] = in.value;
    if (task == GATES) {
        out.decay[lane] = map4(t[0] + w.decay_bias[lane],
                               [&](float x) { return __expf(op.decay_floor * sigmoid(w.decay_rate * x)); });
        out.gate[lane] = w.norm[lane] * map4(t[1], [](float x) { return sigmoid(x); });
        if (lane == 0) out.beta = sigmoid(t[2].x);
        return;
    }
    out.input[task][lane] = t[KDA_TAPS - 1];
    float4 x = make_float4(silu(dot4(w.conv[task][0][lane], make_float4(t[0].x, t[1].x, t[2].x, t[3].x))),
                           silu(dot4(w.conv[task][1][lane], make_float4(t[0].y, t[1].y, t[2].y, t[3].y))),
                           silu(dot4(w.conv[task][2][lane], make_float4(t[0].z, t[1].z, t[2].z, t[3].z))),
                           silu(dot4(w.conv[task][3][lane], make_float4(t[0].w, t[1].w, t[2].w, t[3].w))));
    if (task != V) x = x * rsqrtf((warp_sum(dot4(x, x)) + L2_NORM_EPS) * (task == Q ? KDA_DIM : 1));
    out.qkv[task][lane] = x;
}

/* Neighbouring lanes have the same keys, which makes reading them from shared memory cheaper. */
DEVICE int own_key_lane(void) {
    return lane_id() / 4;
}

DEVICE int own_values(void) {
    return warp_id() * 4 + lane_id() % 4;
}

/* memory[m][e] is key channel 32m + 4 * own_key_lane() + e, at value channels 4 * own_values() and on. */
typedef float4 memory_share[KEY_QUADS][4];

DEVICE void advance(memory_share &memory, prepared_token &token) {
    const int key_lane = own_key_lane(), values = own_values();
    float4 k[KEY_QUADS], recalled = splat4(0);
#pragma unroll
    for (int m = 0; m < KEY_QUADS; m++) {
        const float4 decay = token.decay[KEY_LANES * m + key_lane];
        k[m] = token.qkv[K][KEY_LANES * m + key_lane];
#pragma unroll
        for (int e = 0; e < 4; e++) {
            memory[m][e] = memory[m][e] * component(decay, e);
            recalled = fma4(memory[m][e], component(k[m], e), recalled);
        }
    }
#pragma unroll
    for (int distance = WARP / 2; distance >= WARP / KEY_LANES; distance /= 2)
        recalled =
            recalled + map4(recalled, [&](float x) { return __shfl_xor_sync(ALL_LANES, x, distance); });
    const float4 correction = fma4(recalled, -1, token.qkv[V][values]) * token.beta;

    float4 out = splat4(0);
#pragma unroll
    for (int m = 0; m < KEY_QUADS; m++) {
        const float4 q = token.qkv[Q][KEY_LANES * m + key_lane];
#pragma unroll
        for (int e = 0; e < 4; e++) {
            memory[m][e] = fma4(correction, component(k[m], e), memory[m][e]);
            out = fma4(memory[m][e], component(q, e), out);
        }
    }
    /* Each exchange halves the values that a lane still sums: key lanes 2i and 2i + 1 end with value i. */
    const bool upper = key_lane & 4, odd = key_lane & 2;
    const float first = (upper ? out.z : out.x) + __shfl_xor_sync(ALL_LANES, upper ? out.x : out.z, 16);
    const float second = (upper ? out.w : out.y) + __shfl_xor_sync(ALL_LANES, upper ? out.y : out.w, 16);
    float sum = (odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 4);
    if (key_lane % 2 == 0) ((float *)&token.out[values])[key_lane / 2] = sum;
}

DEVICE float *cell(kda_head_state *state, int m, int e) {
    return &state->memory[4 * (KEY_LANES * m + own_key_lane()) + e][own_values() * 4];
}

/* Keeps the latest tokens' inputs for the next step. Only the first batch reads the ring, as it is prepared.
 */
DEVICE void renew_ring(kda_head_state *state, int position, const prepared_token &token) {
#pragma unroll
    for (int part = 0; part < PARTS; part++)
        store4(&state->ring[position % RING_TOKENS][part][4 * lane_id()], token.input[part][lane_id()]);
}

/* In prefill a warp reads its next token's inputs a batch ahead. Decode does without, in half the registers,
 * so that its blocks fit beside those of the kernels before and after it. */
template <bool DECODE>
DEVICE void run_head(uint64_t *stamp, const kda_args &a) {
    __shared__ head_weights weights;
    __shared__ prepared_token batch[BATCH];
    begin_small_kernel(a.s);
    const kda_op &op = a.op;
    const step_segment given = a.s.segment[blockIdx.y],
                       segment = {uniform(given.sequence), uniform(given.start), uniform(given.count),
                                  uniform(given.first_row)};
    if (segment.count == 0) return begin_kernel(stamp);
    const int lane = lane_id(), warp = uniform(warp_id());
    kda_head_state *state = kda_state_of(&op, segment.sequence) + blockIdx.x;
    if (!a.state_ready) wait_for_previous_kernel();
    memory_share memory;
#pragma unroll
    for (int i = 0; i < 4 * KEY_QUADS; i++)
        memory[i / 4][i % 4] = segment.start > 0 ? load4(cell(state, i / 4, i % 4)) : splat4(0);
    if (threadIdx.x < sizeof state->ring / 128)
        prefetch_to_l2((const uint8_t *)state->ring + 128 * threadIdx.x);
    read_weights(op, weights);
    __syncthreads();
    begin_kernel(stamp);

    task_input ahead[TASKS];
    const auto read_ahead = [&](int token) {
#pragma unroll
        for (int task = 0; task < TASKS && !DECODE; task++)
            ahead[task] = read_task(op, segment, state, min(token, segment.count - 1), task);
    };
    read_ahead(warp);
    for (int first = 0; first < segment.count; first += BATCH) {
        const int count = min((int)BATCH, segment.count - first);
        if (DECODE) {
            for (int i = warp; i < count * TASKS; i += BATCH)
                prepare(op, weights, i % TASKS, read_task(op, segment, state, first + i / TASKS, i % TASKS),
                        batch[i / TASKS]);
        } else {
#pragma unroll
            for (int task = 0; task < TASKS; task++) prepare(op, weights, task, ahead[task], batch[warp]);
            if (first + BATCH < segment.count) read_ahead(first + BATCH + warp);
        }
        __syncthreads();
        if (warp < count && first + warp + RING_TOKENS >= segment.count)
            renew_ring(state, segment.start + first + warp, batch[warp]);
#pragma unroll(DECODE ? 1 : 2)
        for (int i = 0; i < count; i++) advance(memory, batch[i]);
        __syncthreads();
        if (warp < count) {
            const float4 out = batch[warp].out[lane];
            const float scale = rsqrtf(warp_sum(dot4(out, out)) / KDA_DIM + op.norm_eps);
            store4(op.out + ((int64_t)(segment.first_row + first + warp) * op.heads + blockIdx.x) * KDA_DIM +
                       4 * lane,
                   out * scale * batch[warp].gate[lane]);
        }
        if (DECODE && first + BATCH < segment.count)
            __syncthreads(); /* other warps prepare this one's next token */
    }
#pragma unroll
    for (int i = 0; i < 4 * KEY_QUADS; i++) store4(cell(state, i / 4, i % 4), memory[i / 4][i % 4]);
}

static __global__ void BESIDE_MATVEC(THREADS) kda_decode_kernel(KERNEL_PARAMETERS(kda_args)) {
    run_head<true>(stamp, a);
}

static __global__ void __launch_bounds__(THREADS, 1) kda_prefill_kernel(KERNEL_PARAMETERS(kda_args)) {
    run_head<false>(stamp, a);
}

void cuda_kda(backend *be, const step *s, const kda_op *op) {
    cuda_backend *cuda = cuda_of(be);
    launch(cuda, s->decode ? kda_decode_kernel : kda_prefill_kernel,
           {dim3(op->heads, s->segments), THREADS, 0}, kda_args{*s, *op, follows_matvec(cuda)});
}

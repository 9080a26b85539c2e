/* Kimi Delta Attention, for prefill and decode alike. Reference: cpu_kda().
 *
 * A block runs one head of one segment, with the head's 64 KiB memory in registers: a thread holds 16 key
 * channels of 4 value channels. Tokens go in batches of eight. Each warp prepares one token, all run the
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

/* Four channels of what a token needs from global memory. */
struct token_inputs {
    float4 taps[PARTS][KDA_TAPS];
    float4 decay, gate;
    float beta;
};

struct prepared_token {
    float4 qkv[PARTS][WARP], decay[WARP], out[WARP];
    float beta;
};

DEVICE token_inputs read_inputs(const kda_op &op, const step_segment &segment, const kda_head_state *state,
                                int token) {
    const int64_t width = op.heads * KDA_DIM,
                  at = (segment.first_row + token) * width + blockIdx.x * KDA_DIM + 4 * lane_id();
    token_inputs in;
#pragma unroll
    for (int tap = 0; tap < KDA_TAPS; tap++) {
        const int back = KDA_TAPS - 1 - tap, position = segment.start + token - back;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            const float *from = token >= back
                                    ? op.qkv[part] + at - back * width
                                    : &state->ring[position & (RING_TOKENS - 1)][part][4 * lane_id()];
            in.taps[part][tap] = position >= 0 ? load4(from) : splat4(0);
        }
    }
    in.decay = load4(op.decay + at);
    in.gate = load4(op.gate + at);
    in.beta = op.beta[(segment.first_row + token) * op.heads + blockIdx.x];
    return in;
}

/* A head's weights, four channels to a lane. */
struct head_weights {
    float4 conv[PARTS][4][WARP]; /* the taps of the lane's channel */
    float4 decay_bias[WARP], norm[WARP];
};

DEVICE void read_weights(const kda_op &op, head_weights &w) {
    const int first = blockIdx.x * KDA_DIM;
    for (int i = threadIdx.x; i < PARTS * KDA_DIM; i += THREADS)
        w.conv[i / KDA_DIM][i % 4][i % KDA_DIM / 4] =
            load4(op.conv[i / KDA_DIM] + (first + i % KDA_DIM) * KDA_TAPS);
    if (warp_id() == BATCH - 1) w.decay_bias[lane_id()] = load4(op.decay_bias + first + 4 * lane_id());
    if (warp_id() == BATCH - 2) w.norm[lane_id()] = load4(op.norm + 4 * lane_id());
}

DEVICE void prepare(const kda_op &op, const head_weights &w, float decay_rate, const token_inputs &in,
                    prepared_token &out) {
    const int lane = lane_id();
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
        const float4(&t)[KDA_TAPS] = in.taps[part];
        float4 x =
            make_float4(silu(dot4(w.conv[part][0][lane], make_float4(t[0].x, t[1].x, t[2].x, t[3].x))),
                        silu(dot4(w.conv[part][1][lane], make_float4(t[0].y, t[1].y, t[2].y, t[3].y))),
                        silu(dot4(w.conv[part][2][lane], make_float4(t[0].z, t[1].z, t[2].z, t[3].z))),
                        silu(dot4(w.conv[part][3][lane], make_float4(t[0].w, t[1].w, t[2].w, t[3].w))));
        if (part != V) x = x * rsqrtf((warp_sum(dot4(x, x)) + L2_NORM_EPS) * (part == Q ? KDA_DIM : 1));
        out.qkv[part][lane] = x;
    }
    out.decay[lane] = map4(in.decay + w.decay_bias[lane],
                           [&](float x) { return __expf(op.decay_floor * sigmoid(decay_rate * x)); });
    if (lane == 0) out.beta = sigmoid(in.beta);
}

DEVICE float component(float4 v, int i) {
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

/* memory[m][e] is key channel 32m + 4 * (lane % 8) + e, at value channels 4 * (thread / 8) and on. */
typedef float4 memory_share[KEY_QUADS][4];

DEVICE void advance(memory_share &memory, prepared_token &token) {
    const int key_lane = threadIdx.x % KEY_LANES, values = threadIdx.x / KEY_LANES;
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
    recalled = map4(recalled, [](float x) { return warp_sum<KEY_LANES>(x); });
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
    /* Each exchange halves the values that a lane still sums: lanes 2i and 2i + 1 end with value i. */
    const bool upper = key_lane & 4, odd = key_lane & 2;
    const float first = (upper ? out.z : out.x) + __shfl_xor_sync(ALL_LANES, upper ? out.x : out.z, 4);
    const float second = (upper ? out.w : out.y) + __shfl_xor_sync(ALL_LANES, upper ? out.y : out.w, 4);
    const float sum =
        warp_sum<2>((odd ? second : first) + __shfl_xor_sync(ALL_LANES, odd ? first : second, 2));
    if (key_lane % 2 == 0) ((float *)&token.out[values])[key_lane / 2] = sum;
}

DEVICE float *cell(kda_head_state *state, int m, int e) {
    return &state->memory[4 * (KEY_LANES * m + threadIdx.x % KEY_LANES) + e][threadIdx.x / KEY_LANES * 4];
}

static __global__ void __launch_bounds__(THREADS) kda_kernel(KERNEL_PARAMETERS(kda_args)) {
    __shared__ head_weights weights;
    __shared__ prepared_token batch[BATCH];
    const kda_op &op = a.op;
    const step_segment segment = a.s.segment[blockIdx.y];
    if (segment.count == 0) return begin_kernel(stamp);
    const int lane = lane_id(), warp = warp_id();
    kda_head_state *state = kda_state_of(&op, segment.sequence) + blockIdx.x;
    read_weights(op, weights);
    const float decay_rate = op.decay_rate[blockIdx.x];
    if (!a.state_ready) wait_for_previous_kernel();
    memory_share memory;
#pragma unroll
    for (int i = 0; i < 4 * KEY_QUADS; i++)
        memory[i / 4][i % 4] = segment.start > 0 ? load4(cell(state, i / 4, i % 4)) : splat4(0);
    begin_kernel(stamp);

    token_inputs in = read_inputs(op, segment, state, min(warp, segment.count - 1));
    __syncthreads(); /* the weights are in place, and the ring has been read */
    for (int first = 0; first < segment.count; first += BATCH) {
        const int token = first + warp;
        const float4 gate = in.gate;
        if (token < segment.count) {
            prepare(op, weights, decay_rate, in, batch[warp]);
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                if (token + RING_TOKENS >= segment.count)
                    store4(&state->ring[(segment.start + token) % RING_TOKENS][part][4 * lane],
                           in.taps[part][KDA_TAPS - 1]);
        }
        if (token + BATCH < segment.count) in = read_inputs(op, segment, state, token + BATCH);
        __syncthreads();
#pragma unroll 2
        for (int i = 0; i < min((int)BATCH, segment.count - first); i++) advance(memory, batch[i]);
        __syncthreads();
        if (token >= segment.count) continue;
        const float4 out = batch[warp].out[lane];
        const float scale = rsqrtf(warp_sum(dot4(out, out)) / KDA_DIM + op.norm_eps);
        store4(op.out + ((int64_t)(segment.first_row + token) * op.heads + blockIdx.x) * KDA_DIM + 4 * lane,
               out * scale * weights.norm[lane] * map4(gate, [](float x) { return sigmoid(x); }));
    }
#pragma unroll
    for (int i = 0; i < 4 * KEY_QUADS; i++) store4(cell(state, i / 4, i % 4), memory[i / 4][i % 4]);
}

void cuda_kda(backend *be, const step *s, const kda_op *op) {
    cuda_backend *cuda = cuda_of(be);
    const kda_args a = {*s, *op, cuda->last_kernel != (const void *)kda_kernel};
    launch(cuda, kda_kernel, {dim3(op->heads, s->segments), THREADS, 0}, a);
}

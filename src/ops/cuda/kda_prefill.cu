/* KDA for a prompt. Limited by issuing four f32 operations for each cell and token. Reference: cpu_kda().
 *
 * The chunked form of the recurrence would run on tensor cores, but a token's rounding would then depend on
 * where its chunk began. A prompt may be cut at any token, and the state holds only the latest memory, so
 * here tokens follow each other, and only heads and value channels run at once.
 *
 * A block has half of a head's value channels, or a quarter if the heads are too few to fill the GPU, as a
 * rank's share can be. Four warps, one for each scheduler, hold that memory in
 * registers, and four others prepare the next batch of tokens meanwhile. With d for the decay, and q and k
 * before their L2 norms, which become scalars, a token is
 *
 *     S = diag(d) S;   w = keep * v - forget * (k S);   out = scale * (q S) + overlap * w;   S += k w
 *
 * in which q S does not wait for w, and so fills the time that k S takes to be summed across lanes. The gated
 * norm needs whole heads, and has a kernel of its own. */
#include "ops/cuda/kda.cuh"

namespace {

enum {
    MOST_BLOCK_VALUES = KDA_DIM / 2,
    ROLE_WARPS = 4, /* that prepare, and as many that run the recurrence */
    THREADS = 2 * ROLE_WARPS * WARP,
    WARP_TOKENS = 4, /* that a warp prepares at a time */
    BATCH = ROLE_WARPS * WARP_TOKENS,
    HISTORY = KDA_TAPS - 1,
    FINISHING_WARPS = 8
};

constexpr float LOG2_E = 1.4426950408889634f;

template <int N>
struct alignas(N * sizeof(float)) floats {
    float at[N];
};

struct alignas(16) token_scalars {
    float keep, forget, scale, overlap;
};

struct ready_token {
    floats<4> q[WARP], k[WARP], decay[WARP];
    float v[MOST_BLOCK_VALUES];
    token_scalars scalars;
};

typedef ready_token token_batches[2][BATCH];

DEVICE ready_token *batch_from(int first_token) {
    return (*(token_batches *)dynamic_shared())[first_token / BATCH % 2];
}

/* ---- Before the recurrence */

/* sigmoid(x / -LOG2_E) */
DEVICE float sigmoid_base2(float x) {
    return quick_inverse(1 + quick_exp2(x));
}

/* A lane's N channels of q, k or v, for a warp's tokens. Past the segment's end they repeat its last token.
 */
template <int N>
struct convolution {
    const float *rows;
    float4 taps[N];
    floats<N> input[HISTORY + WARP_TOKENS];

    /* Reads the first batch, whose history may lie before the segment. */
    MEMBER convolution(const kda_op &op, const step_segment &segment, int head, int part, int channel,
                       int first)
        : rows(op.qkv[part] + ((int64_t)segment.first_row * op.heads + head) * KDA_DIM + channel) {
        const kda_head_state *state = kda_state_of(&op, segment.sequence) + head;
#pragma unroll
        for (int c = 0; c < N; c++)
            taps[c] = load4(op.conv[part] + (head * KDA_DIM + channel + c) * KDA_TAPS);
#pragma unroll
        for (int i = 0; i < HISTORY + WARP_TOKENS; i++) {
            const int token = min(first + i - HISTORY, segment.count - 1), position = segment.start + token;
            const float *from = token >= 0 ? rows + (int64_t)token * op.heads * KDA_DIM
                                           : &state->ring[position & (RING_TOKENS - 1)][part][channel];
            input[i] = position >= 0 ? *(const floats<N> *)from : floats<N>{};
        }
    }

    MEMBER void read(int i, int64_t offset) {
        input[i] = *(const floats<N> *)(rows + offset);
    }

    MEMBER floats<N> activated(int i) const {
        floats<N> out;
#pragma unroll
        for (int c = 0; c < N; c++) {
            const float x = dot4(taps[c], make_float4(input[i].at[c], input[i + 1].at[c], input[i + 2].at[c],
                                                      input[i + 3].at[c]));
            out.at[c] = x * sigmoid_base2(x * -LOG2_E);
        }
        return out;
    }
};

/* From each lane's share of the tokens' q.q, k.k and q.k. Lanes 8i to 8i + 7 get those of token i. */
DEVICE token_scalars scalars_of(const float (&products)[3][WARP_TOKENS], float beta_logit) {
    const float scale = rsqrtf((warp_sum_of_each(products[0]) + L2_NORM_EPS) * KDA_DIM),
                unit = rsqrtf(warp_sum_of_each(products[1]) + L2_NORM_EPS);
    const float keep = unit * sigmoid(beta_logit);
    return {keep, keep * unit, scale, scale * warp_sum_of_each(products[2])};
}

template <int BLOCK_VALUES>
DEVICE void prepare_tokens(const kda_op &op, const step_segment &segment, int head, int first_value,
                           int own_token) {
    constexpr int TOKEN_LANES = WARP / WARP_TOKENS, LANE_VALUES = BLOCK_VALUES / WARP;
    const int lane = lane_id(), width = op.heads * KDA_DIM, last = segment.count - 1;
    convolution<4> q(op, segment, head, Q, 4 * lane, own_token), k(op, segment, head, K, 4 * lane, own_token);
    convolution<LANE_VALUES> v(op, segment, head, V, first_value + LANE_VALUES * lane, own_token);
    const floats<4> bias = *(const floats<4> *)(op.decay_bias + channels_at(op, 0, head));
    const float rate = op.decay_rate[head] * -LOG2_E, floor = op.decay_floor * LOG2_E;
    const float *decay_rows = op.decay + channels_at(op, segment.first_row, head);
    floats<4> decay[WARP_TOKENS];
    float beta;
    const auto read_gates = [&](int first) {
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++)
            decay[i] = *(const floats<4> *)(decay_rows + (int64_t)min(first + i, last) * width);
        beta = op.beta[(segment.first_row + min(first + lane / TOKEN_LANES, last)) * op.heads + head];
    };
    read_gates(own_token);

    for (int first = 0; first < segment.count; first += BATCH) {
        ready_token *out = batch_from(first) + own_token;
        float products[3][WARP_TOKENS] = {};
#pragma unroll
        for (int i = 0; i < WARP_TOKENS; i++) {
            const floats<4> query = q.activated(i), key = k.activated(i);
#pragma unroll
            for (int c = 0; c < 4; c++) {
                products[0][i] = fmaf(query.at[c], query.at[c], products[0][i]);
                products[1][i] = fmaf(key.at[c], key.at[c], products[1][i]);
                products[2][i] = fmaf(query.at[c], key.at[c], products[2][i]);
                decay[i].at[c] = quick_exp2(floor * sigmoid_base2(rate * (decay[i].at[c] + bias.at[c])));
            }
            out[i].q[lane] = query, out[i].k[lane] = key, out[i].decay[lane] = decay[i];
            ((floats<LANE_VALUES> *)out[i].v)[lane] = v.activated(i);
        }
        const token_scalars scalars = scalars_of(products, beta);
        if (lane % TOKEN_LANES == 0) out[lane / TOKEN_LANES].scalars = scalars;

        const int next = first + BATCH + own_token;
#pragma unroll
        for (int i = 0; i < HISTORY + WARP_TOKENS; i++) {
            const int64_t offset = (int64_t)min(next + i - HISTORY, last) * width;
            q.read(i, offset), k.read(i, offset), v.read(i, offset);
        }
        read_gates(next);
        sync_first_warps(THREADS / WARP);
    }
}

/* ---- The recurrence */

/* Lane SHARE_LANES * g + t has the keys of share g, and the t-th four of the warp's values. Its column j is
 * value j ^ (g % 4) of those. So each lane sums another value in its column 0, and none has to choose what to
 * send. */
template <int BLOCK_VALUES>
struct thread_cells {
    static constexpr int WARP_VALUES = BLOCK_VALUES / ROLE_WARPS, SHARE_LANES = WARP_VALUES / 4,
                         KEY_SHARES = WARP / SHARE_LANES, OWN_QUADS = KDA_DIM / 4 / KEY_SHARES;
    int share, first_value;
    float cell[4 * OWN_QUADS][4]; /* row 4m + e is key channel 4 * (m * KEY_SHARES + share) + e */

    /* Of the j-th of its values in the state's order, and the keys of rows 4m on. */
    MEMBER float *stored(kda_head_state *state, int m, int j) const {
        return &state->memory[first_value + j][4 * (m * KEY_SHARES + share)];
    }

    /* Between the state's order and the lane's, either way. */
    MEMBER float4 reordered(float4 v) const {
        if (share & 1) v = make_float4(v.y, v.x, v.w, v.z);
        return share & 2 ? make_float4(v.z, v.w, v.x, v.y) : v;
    }

    DEVICE float4 across(const float4 (&four)[4], int i) {
        return make_float4(component(four[0], i), component(four[1], i), component(four[2], i),
                           component(four[3], i));
    }

    MEMBER void load(kda_head_state *state, const step_segment &segment) {
#pragma unroll
        for (int m = 0; m < OWN_QUADS; m++) {
            float4 of_value[4];
#pragma unroll
            for (int j = 0; j < 4; j++)
                of_value[j] = segment.start > 0 ? load4(stored(state, m, j)) : splat4(0);
#pragma unroll
            for (int i = 0; i < 16; i++)
                cell[4 * m + i / 4][i % 4] = component(reordered(across(of_value, i / 4)), i % 4);
        }
    }

    MEMBER void store(kda_head_state *state) const {
#pragma unroll
        for (int m = 0; m < OWN_QUADS; m++) {
            float4 of_key[4];
#pragma unroll
            for (int e = 0; e < 4; e++) {
                const float(&own)[4] = cell[4 * m + e];
                of_key[e] = reordered(make_float4(own[0], own[1], own[2], own[3]));
            }
#pragma unroll
            for (int j = 0; j < 4; j++) store4(stored(state, m, j), across(of_key, j));
        }
    }

    MEMBER int own_value(void) const {
        return first_value + share % 4;
    }

    /* The lane's own value of the product of a vector of keys and the memory. */
    MEMBER float product(const floats<4> (&keys)[OWN_QUADS]) const {
        float sum[4] = {};
#pragma unroll
        for (int i = 0; i < 4 * OWN_QUADS; i++)
#pragma unroll
            for (int j = 0; j < 4; j++) sum[j] = fmaf(cell[i][j], keys[i / 4].at[i % 4], sum[j]);
#pragma unroll
        for (int j = 1; j < 4; j++) sum[j] = __shfl_xor_sync(ALL_LANES, sum[j], SHARE_LANES * j);
        return warp_sum<WARP, WARP_VALUES>((sum[0] + sum[1]) + (sum[2] + sum[3]));
    }

    MEMBER void read(floats<4> (&own)[OWN_QUADS], const floats<4> *all) const {
#pragma unroll
        for (int m = 0; m < OWN_QUADS; m++) own[m] = all[m * KEY_SHARES + share];
    }

    /* Returns the lane's own value of the token's output. `decay` comes as this token's, and leaves as the
     * next one's. */
    MEMBER float advance(const ready_token &token, const ready_token &next, floats<4> (&decay)[OWN_QUADS]) {
        floats<4> k[OWN_QUADS], q[OWN_QUADS];
        read(k, token.k), read(q, token.q);
        const token_scalars by = token.scalars;
        const float kept = by.keep * token.v[own_value() % BLOCK_VALUES];
#pragma unroll
        for (int i = 0; i < 4 * OWN_QUADS; i++)
#pragma unroll
            for (int j = 0; j < 4; j++) cell[i][j] *= decay[i / 4].at[i % 4];
        const float w = fmaf(-by.forget, product(k), kept);
        read(decay, next.decay);
        float of_column[4] = {w};
#pragma unroll
        for (int j = 1; j < 4; j++) of_column[j] = __shfl_xor_sync(ALL_LANES, w, SHARE_LANES * j);
        const float out = fmaf(by.scale, product(q), by.overlap * w);
#pragma unroll
        for (int j = 0; j < 4; j++)
#pragma unroll
            for (int i = 0; i < 4 * OWN_QUADS; i++)
                cell[i][j] = fmaf(k[i / 4].at[i % 4], of_column[j], cell[i][j]);
        return out;
    }
};

} // namespace

template <int HEAD_BLOCKS>
static __global__ void __launch_bounds__(THREADS, 1) kda_prefill_kernel(KERNEL_PARAMETERS(kda_args)) {
    constexpr int BLOCK_VALUES = KDA_DIM / HEAD_BLOCKS;
    typedef thread_cells<BLOCK_VALUES> cells;
    begin_kernel(stamp);
    const kda_op &op = a.op;
    const step_segment segment = uniform(a.s.segment[blockIdx.y]);
    if (segment.count == 0) return;
    const int head = blockIdx.x / HEAD_BLOCKS, first_value = blockIdx.x % HEAD_BLOCKS * BLOCK_VALUES,
              warp = uniform(warp_id());
    if (warp >= ROLE_WARPS)
        return prepare_tokens<BLOCK_VALUES>(op, segment, head, first_value,
                                            (warp - ROLE_WARPS) * WARP_TOKENS);

    kda_head_state *state = kda_state_of(&op, segment.sequence) + head;
    cells memory = {lane_id() / cells::SHARE_LANES,
                    first_value + cells::WARP_VALUES * warp + lane_id() % cells::SHARE_LANES * 4};
    memory.load(state, segment);
    float *out = op.out + ((int64_t)segment.first_row * op.heads + head) * KDA_DIM + memory.own_value();
    for (int first = 0; first < segment.count; first += BATCH) {
        sync_first_warps(THREADS / WARP);
        const ready_token *batch = batch_from(first);
        const int count = min((int)BATCH, segment.count - first);
        floats<4> decay[cells::OWN_QUADS];
        memory.read(decay, batch->decay);
#pragma unroll 4
        for (int i = 0; i < count; i++, out += op.heads * KDA_DIM) {
            const float value = memory.advance(batch[i], batch[(i + 1u) % BATCH], decay);
            if (lane_id() < cells::WARP_VALUES) *out = value;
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
    /* The two round differently, so the step has no say in the choice. */
    const int head_blocks = 4 * op->heads <= cuda->gpu->multiprocessors ? 4 : 2;
    launch(cuda, head_blocks == 4 ? kda_prefill_kernel<4> : kda_prefill_kernel<2>,
           {dim3(op->heads * head_blocks, s->segments), THREADS, sizeof(token_batches)}, a);
    launch(cuda, kda_finish_kernel,
           {dim3(CEIL_DIV(op->heads, FINISHING_WARPS), s->rows), FINISHING_WARPS * WARP, 0}, a);
}

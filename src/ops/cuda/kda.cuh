/* kda.cuh - one token of Kimi Delta Attention, for the kernels of decode and of prefill. Reference:
 * cpu_kda().
 *
 * A head's 64 KiB memory lies in registers. A thread holds 16 key channels of a few value channels, and value
 * channels do not depend on each other. Everywhere else a lane has four channels of a head. */
#ifndef SLUICE_OPS_CUDA_KDA_CUH
#define SLUICE_OPS_CUDA_KDA_CUH

#include "ops/cuda/collective.cuh"

enum { Q, K, V, PARTS, KEY_LANES = 8, KEY_QUADS = KDA_DIM / KEY_LANES / 4, VALUE_LANES = WARP / KEY_LANES };
static_assert(KDA_DIM == 4 * WARP && KDA_TAPS == 4, "a lane prepares four channels, each with four taps");

struct kda_args {
    step s;
    kda_op op;
};

DEVICE step_segment uniform(const step_segment &given) {
    return {uniform(given.sequence), uniform(given.start), uniform(given.count), uniform(given.first_row),
            uniform(given.tentative)};
}

/* Of a lane's channels, in the arrays that are [rows][width]. */
DEVICE int64_t channels_at(const kda_op &op, int64_t row, int head) {
    return (row * op.heads + head) * KDA_DIM + 4 * lane_id();
}

/* ---- Before the recurrence */

struct prepared_token {
    float4 qkv[PARTS][WARP], decay[WARP];
    float beta;
};

DEVICE float *ring_channels(kda_head_state *state, int position, int part) {
    return &state->ring[position & (RING_TOKENS - 1)][part][4 * lane_id()];
}

/* `token` counts from the segment's start, and may lie before it. */
DEVICE float4 conv_input(const kda_op &op, const step_segment &segment, int head, int token, int part) {
    const int position = segment.start + token;
    const float *from = token >= 0
                            ? op.qkv[part] + channels_at(op, segment.first_row + token, head)
                            : ring_channels(kda_state_of(&op, segment.sequence) + head, position, part);
    return position >= 0 ? load4(from) : splat4(0);
}

DEVICE float4 decay_of(const kda_op &op, float4 biased, float rate) {
    return map4(biased, [&](float x) { return __expf(op.decay_floor * sigmoid(rate * x)); });
}

/* ---- The recurrence */

template <int VALUES>
struct alignas(VALUES * sizeof(float)) value_channels {
    float at[VALUES];
};

/* A thread's cells. Neighbouring lanes have the same keys, which makes reading those from shared memory
 * cheaper. */
template <int VALUES>
struct memory_share {
    typedef value_channels<VALUES> values;
    int key_lane, first_value;
    values cell[KEY_QUADS][4]; /* [m][e] is key channel 32m + 4 * key_lane + e */

    /* Of the `warp`-th of the warps that share a head. */
    MEMBER explicit memory_share(int warp)
        : key_lane(lane_id() / VALUE_LANES),
          first_value((warp * VALUE_LANES + lane_id() % VALUE_LANES) * VALUES) {}

    /* Of value j, and the keys of cell[m]. */
    MEMBER float *stored(kda_head_state *state, int m, int j) const {
        return &state->memory[first_value][4 * key_lane] + (j * KDA_DIM + 4 * KEY_LANES * m);
    }

    MEMBER void load(kda_head_state *state, const step_segment &segment) {
#pragma unroll
        for (int i = 0; i < KEY_QUADS * VALUES; i++) {
            const int m = i / VALUES, j = i % VALUES;
            const float4 keys = segment.start > 0 ? load4(stored(state, m, j)) : splat4(0);
#pragma unroll
            for (int e = 0; e < 4; e++) cell[m][e].at[j] = component(keys, e);
        }
    }

    MEMBER void store(kda_head_state *state) const {
#pragma unroll
        for (int i = 0; i < KEY_QUADS * VALUES; i++) {
            const int m = i / VALUES, j = i % VALUES;
            store4(stored(state, m, j),
                   make_float4(cell[m][0].at[j], cell[m][1].at[j], cell[m][2].at[j], cell[m][3].at[j]));
        }
    }

    /* Writes this warp's channels of out[KDA_DIM]. */
    MEMBER void advance(const prepared_token &token, float *out) {
        float4 k[KEY_QUADS];
        float recalled[VALUES] = {}, correction[VALUES], read[VALUES] = {};
#pragma unroll
        for (int m = 0; m < KEY_QUADS; m++) {
            const float4 decay = token.decay[KEY_LANES * m + key_lane];
            k[m] = token.qkv[K][KEY_LANES * m + key_lane];
#pragma unroll
            for (int i = 0; i < 4 * VALUES; i++) {
                const int e = i / VALUES, j = i % VALUES;
                recalled[j] = fmaf(cell[m][e].at[j] *= component(decay, e), component(k[m], e), recalled[j]);
            }
        }
        const values v = *(const values *)((const float *)token.qkv[V] + first_value);
#pragma unroll
        for (int j = 0; j < VALUES; j++)
            correction[j] = (v.at[j] - warp_sum<WARP, VALUE_LANES>(recalled[j])) * token.beta;
#pragma unroll
        for (int m = 0; m < KEY_QUADS; m++) {
            const float4 q = token.qkv[Q][KEY_LANES * m + key_lane];
#pragma unroll
            for (int i = 0; i < 4 * VALUES; i++) {
                const int e = i / VALUES, j = i % VALUES;
                cell[m][e].at[j] = fmaf(correction[j], component(k[m], e), cell[m][e].at[j]);
                read[j] = fmaf(cell[m][e].at[j], component(q, e), read[j]);
            }
        }
        const float sum = warp_sum_of_each<VALUE_LANES>(read);
        constexpr int SHARING = KEY_LANES / VALUES;
        if (key_lane % SHARING == 0) out[first_value + key_lane / SHARING] = sum;
    }
};

/* ---- After it */

DEVICE float4 gate_of(float4 norm, float4 logit) {
    return norm * map4(logit, [](float x) { return sigmoid(x); });
}

DEVICE float4 gated_norm(const kda_op &op, float4 out, float4 gate) {
    return out * rsqrtf(warp_sum(dot4(out, out)) / KDA_DIM + op.norm_eps) * gate;
}

#endif

/* residual.cuh - the two instructions of a residual. Reference: cpu_residual().
 *
 * mHC needs two sums over a whole row, one after the other. MIX adds the result in, and takes each slice's
 * share of the 24 products that the gates come from. MERGE merges the streams and normalises. Sinkhorn, which
 * only the next residual needs, is left to the signaller. */
#ifndef SLUICE_OPS_CUDA_DECODE_RESIDUAL_CUH
#define SLUICE_OPS_CUDA_DECODE_RESIDUAL_CUH

#include "ops/cuda/decode/block.cuh"
#include "ops/cuda/mhc.cuh"

static_assert(MIX_SLICE == (int)WARP && MIX_SUMS <= 2 * WORKERS,
              "a lane takes a channel, and a worker two sums");

/* ---- MIX */

DEVICE void prefetch_mix(const program &, const mix_operands &m) {
    if (m.op.hc.fn) prefetch_shares(m.op.hc.fn, HC_GATES * HC_STREAMS * m.op.hidden * (int)sizeof(float));
}

/* Adds the result to one channel of each stream. Its addresses are worked out before the wait. */
struct channel_update {
    float *at;
    const float *branch, *out, *weights;
    const float4 *gates; /* post, then comb; NULL unless they mix */
    uint32_t hidden;
    int streams, picks;

    MEMBER channel_update(const residual_op &op, int row, int channel)
        : at(op.residual + (row * op.streams * op.hidden + channel)),
          branch(op.branch ? op.branch + (row * op.hidden + channel) : nullptr),
          out(op.expert_out + (row * op.experts_used * op.hidden + channel)),
          weights(op.expert_weights + row * op.experts_used),
          gates((op.experts_used > 0 || op.branch) && op.streams > 1 ? (const float4 *)&op.gates[row]
                                                                     : nullptr),
          hidden(op.hidden), streams(op.streams), picks(op.experts_used) {}

    MEMBER float sum_of_experts(void) const {
        const float *own = out, *own_weights = weights;
        float sum = 0;
#pragma unroll 1
        for (int left = picks; left > 0; left -= 8, own_weights += 8) {
            float value[8] = {}, weight[8] = {};
#pragma unroll
            for (int i = 0; i < 8; i++, own += hidden)
                if (i < left) value[i] = *own, weight[i] = own_weights[i];
#pragma unroll
            for (int i = 0; i < 8; i++) sum = fmaf(value[i], weight[i], sum);
        }
        return sum;
    }

    /* Returns the streams. */
    MEMBER float4 apply(void) const {
        float old[HC_STREAMS], now[HC_STREAMS];
        float4 gate[1 + HC_STREAMS] = {};
        const float own = branch ? *branch : 0;
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++) now[i] = old[i] = i < streams ? at[i * hidden] : 0;
#pragma unroll
        for (int i = 0; i <= HC_STREAMS; i++)
            if (gates) gate[i] = gates[i];
        const float result = sum_of_experts() + own;
        if (gates) {
#pragma unroll
            for (int to = 0; to < HC_STREAMS; to++) {
                now[to] = result * component(gate[0], to);
#pragma unroll
                for (int from = 0; from < HC_STREAMS; from++)
                    now[to] = fmaf(old[from], component(gate[1 + from], to), now[to]);
                at[to * hidden] = now[to];
            }
        } else if (picks > 0 || branch) {
            *at = old[0] + result;
        }
        return make_float4(now[0], now[1], now[2], now[3]);
    }
};

/* Worker w updates row w of each batch of rows. Then it takes sums w and w + WORKERS of all of them. */
DEVICE void run_mix(worker &w, const mix_operands &m) {
    const residual_op &op = m.op;
    float4(*batch)[WARP] = (float4(*)[WARP])work_area();
    const int lane = lane_id(), rows = w.p.s.rows, first_channel = blockIdx.x * m.channels,
              end_channel = min(first_channel + m.channels, op.hidden), slices = op.hidden / MIX_SLICE;
    if (first_channel >= end_channel) w.begin();
#pragma unroll 1
    for (int slice = first_channel; slice < end_channel; slice += MIX_SLICE) {
        float4 fn[2] = {};
#pragma unroll
        for (int k = 0; k < 2; k++) {
            const int gate = w.warp + k * WORKERS;
            const float *at = op.hc.fn + (gate * HC_STREAMS * op.hidden + slice + lane);
            if (op.hc.fn && gate < HC_GATES)
                fn[k] = make_float4(at[0], at[op.hidden], at[2 * op.hidden], at[3 * op.hidden]);
        }
#pragma unroll 1
        for (int first = 0; first < rows; first += WORKERS) {
            const channel_update update(op, first + w.warp, slice + lane);
            const bool has_channel = first + w.warp < rows && slice + lane < end_channel;
            if (first > 0 || slice > first_channel) sync_workers();
            if (m.follows_own) barrier_wait(&control().ended[w.index - 1], 0);
            w.begin();
            if (has_channel) batch[w.warp][lane] = update.apply();
            if (!op.hc.fn) continue;
            sync_workers();
            const int own = w.warp + lane / (WARP / 2) * WORKERS;
#pragma unroll 2
            for (int row = first; row < min(first + WORKERS, rows); row++) {
                const float4 streams = batch[row - first][lane];
                const float products[2] = {dot4(fn[0], streams),
                                           dot4(w.warp + WORKERS == HC_GATES ? streams : fn[1], streams)},
                            sum = warp_sum_of_each(products);
                if (lane % (WARP / 2) == 0 && own < MIX_SUMS)
                    m.sums[(row * MIX_SUMS + own) * slices + slice / MIX_SLICE] = sum;
            }
        }
    }
    w.end();
}

/* ---- MERGE. */

/* Those of the block's i-th row, for the signaller too. */
DEVICE float *row_sums(const program &p, int i) {
    return (float *)(dynamic_shared() + p.shared.sums_at) + i * MIX_SUMS;
}

/* Lane i gets gate i's. */
DEVICE float logit_of(const residual_op &op, const float *sums, gate_weights weights) {
    return gate_logit(op, sums[min(lane_id(), HC_GATES - 1)], sums[HC_GATES], weights);
}

DEVICE void prefetch_merge(const program &, const merge_operands &m) {
    prefetch_shares(m.op.norm, m.op.hidden * (int)sizeof(float));
    if (m.op.hc.fn) prefetch_shares(m.op.hc.base, 1), prefetch_shares(m.op.hc.scale, 1);
}

/* A worker's part in adding up a row's sums over the slices: sums w and w + WORKERS. Only the row's owner
 * needs the gates that do not merge. */
struct sums_share {
    static constexpr int AT_ONCE = 4;
    const float *from[2];
    int left[2]; /* slices, from the lane's first on */
    float value[2][AT_ONCE] = {};

    MEMBER sums_share(const worker &w, const merge_operands &m, int row, bool is_owner) {
        const int slices = m.op.hidden / MIX_SLICE;
#pragma unroll
        for (int k = 0; k < 2; k++) {
            const int sum = w.warp + k * WORKERS;
            from[k] = m.sums + ((row * MIX_SUMS + sum) * slices + lane_id());
            left[k] = m.op.hc.fn && (sum < (is_owner ? (int)HC_GATES : (int)HC_STREAMS) || sum == HC_GATES)
                          ? slices - lane_id()
                          : 0;
        }
    }

    MEMBER void read(void) {
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++)
            if (i / 2 * WARP < left[i % 2]) value[i % 2][i / 2] = from[i % 2][i / 2 * WARP];
    }

    MEMBER void add_up(const worker &w, float *sums) const {
        float shares[2] = {};
#pragma unroll
        for (int k = 0; k < 2; k++) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) shares[k] += value[k][i];
#pragma unroll 1
            for (int at = AT_ONCE * WARP; at < left[k]; at += WARP) shares[k] += from[k][at];
        }
        const float total = warp_sum_of_each(shares);
        const int own = w.warp + lane_id() / (WARP / 2) * WORKERS;
        if (lane_id() % (WARP / 2) == 0 && own < MIX_SUMS) sums[own] = total;
        sync_workers();
    }
};

DEVICE float workers_sum(const worker &w, float value) {
    float *of_warp = (float *)work_area();
    value = warp_sum(value);
    if (lane_id() == 0) of_warp[w.warp] = value;
    sync_workers();
    const float4 four = (load4(of_warp) + load4(of_warp + 4)) + (load4(of_warp + 8) + load4(of_warp + 12));
    return (four.x + four.y) + (four.z + four.w);
}

/* The block's i-th row. A thread's first channels are read before the gates are known, and stay in registers.
 * Any others pass through x. */
template <int STREAMS>
DEVICE void merge_row(const worker &w, const merge_operands &m, int row, int i) {
    constexpr int EARLY = STREAMS == 1 ? 4 : 2, STRIDE = 4 * WORKER_THREADS;
    const residual_op &op = m.op;
    const int first = 4 * threadIdx.x;
    const bool is_owner = !m.keeps_x || last_blocks_first() == 0;
    const gate_weights weights = gate_weights_of(op.hc);
    const float *streams = op.residual + row * STREAMS * op.hidden, *own[STREAMS];
    sums_share sums(w, m, row, is_owner);
    float4 norm[EARLY] = {}, early[EARLY][STREAMS] = {}, merged[EARLY] = {};
#pragma unroll
    for (int k = 0; k < EARLY; k++)
        if (first + k * STRIDE < op.hidden) norm[k] = load4(op.norm + first + k * STRIDE);
#pragma unroll
    for (int s = 0; s < STREAMS; s++) own[s] = streams + (s * op.hidden + first);
    w.begin();

    if (STREAMS > 1) sums.read();
#pragma unroll
    for (int k = 0; k < EARLY * STREAMS; k++)
        if (first + k / STREAMS * STRIDE < op.hidden)
            early[k / STREAMS][k % STREAMS] = load4(own[k % STREAMS] + k / STREAMS * STRIDE);
    float *stored = op.x + row * op.hidden, *x = m.keeps_x ? kept_x(w.p) : stored;
    float own_pre = 1.0f / STREAMS, pre[STREAMS], squares = 0;
    if (STREAMS > 1 && op.hc.fn) {
        sums.add_up(w, row_sums(w.p, i));
        own_pre = sigmoid(logit_of(op, row_sums(w.p, i), weights)) + op.hc_eps;
    }
#pragma unroll
    for (int s = 0; s < STREAMS; s++) {
        pre[s] = STREAMS > 1 ? __shfl_sync(ALL_LANES, own_pre, s) : 1;
#pragma unroll
        for (int k = 0; k < EARLY; k++) merged[k] = fma4(early[k][s], pre[s], merged[k]);
    }
#pragma unroll
    for (int k = 0; k < EARLY; k++) squares = dot4(merged[k], merged[k], squares);
#pragma unroll 1
    for (int channel = first + EARLY * STRIDE; channel < op.hidden; channel += STRIDE) {
        float4 sum = splat4(0);
#pragma unroll
        for (int s = 0; s < STREAMS; s++) sum = fma4(load4(streams + s * op.hidden + channel), pre[s], sum);
        squares = dot4(sum, sum, squares);
        store4(x + channel, sum * load4(op.norm + channel));
    }

    squares = workers_sum(w, squares);
    if (!isfinite(squares) && threadIdx.x == 0 && is_owner) raise_fault(w.p.s, row, FAULT_NOT_FINITE);
    const float scale = rsqrtf(squares / (float)op.hidden + op.norm_eps);
    const auto store = [&](int channel, float4 value) {
        if (m.keeps_x) store4(kept_x(w.p) + channel, value);
        if (is_owner) store4(stored + channel, value);
    };
#pragma unroll
    for (int k = 0; k < EARLY; k++)
        if (first + k * STRIDE < op.hidden) store(first + k * STRIDE, merged[k] * scale * norm[k]);
#pragma unroll 1
    for (int channel = first + EARLY * STRIDE; channel < op.hidden; channel += STRIDE)
        store(channel, load4(x + channel) * scale);
}

DEVICE void run_merge(worker &w, const merge_operands &m) {
#pragma unroll 1
    for (int i = 0, row = m.keeps_x ? 0 : last_blocks_first(); row < w.p.s.rows; i++, row += gridDim.x) {
        if (i > 0) sync_workers();
        m.op.streams == 1 ? merge_row<1>(w, m, row, i) : merge_row<HC_STREAMS>(w, m, row, i);
    }
    w.begin();
    w.end();
}

/* For the signaller, once the workers have ended the instruction. */
DEVICE void write_own_gates(const program &p, const merge_operands &m, gate_weights weights) {
#pragma unroll 1
    for (int i = 0, row = last_blocks_first(); row < p.s.rows; i++, row += gridDim.x)
        write_gates(m.op, row, logit_of(m.op, row_sums(p, i), weights));
}

#endif

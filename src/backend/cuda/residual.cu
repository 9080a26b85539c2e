/* The residual streams. Reference: cpu_residual().
 *
 * mHC needs two sums over a whole row, one after the other, so there are two kernels. The first adds the
 * result in and takes each slice's share of the 24 products that the gates come from. The second merges
 * the streams and normalises, while blocks of their own run Sinkhorn, which only the next call needs. */
#include "backend/cuda/collective.cuh"

enum {
    MIX_WARPS = 8,
    MIX_ROWS = 64,                     /* that share one reading of a slice's weights */
    WARP_GATES = HC_GATES / MIX_WARPS, /* products that a warp takes */
    PARTIALS = HC_GATES + 1,           /* of a slice: the products, and the sum of squares */
    MERGE_THREADS = 512,
    MERGE_WARPS = MERGE_THREADS / WARP
};
static_assert(HC_SLICE == 4 * WARP, "a lane takes four channels of a slice");

struct residual_args {
    step s;
    residual_op op;
    float *partials; /* [rows][slices][PARTIALS] */
    int slices, gate_blocks;
};

DEVICE float4 result_at(const residual_op &op, int64_t row, int channel) {
    const float4 branch = op.branch ? load4(op.branch + row * op.hidden + channel) : splat4(0);
    float4 sum = splat4(0);
    const float *out = op.expert_out + row * op.picks * op.hidden + channel,
                *weights = op.pick_weights + row * op.picks;
#pragma unroll 8
    for (int pick = 0; pick < op.picks; pick++) sum = fma4(load4(out + pick * op.hidden), weights[pick], sum);
    return sum + branch;
}

/* Four channels of each stream, with the result added in. */
DEVICE void update_streams(const residual_op &op, int64_t row, int channel, float4 (&streams)[HC_STREAMS]) {
    float *at = op.residual + row * op.streams * op.hidden + channel;
    if (op.streams == 1) return store4(at, load4(at) + result_at(op, row, channel));
#pragma unroll
    for (int i = 0; i < HC_STREAMS; i++) streams[i] = load4(at + i * op.hidden);
    if (op.picks == 0 && !op.branch) return;

    const hc_gates gates = op.gates[row];
    const float4 result = result_at(op, row, channel),
                 old[HC_STREAMS] = {streams[0], streams[1], streams[2], streams[3]};
#pragma unroll
    for (int to = 0; to < HC_STREAMS; to++) {
        streams[to] = result * gates.post[to];
#pragma unroll
        for (int from = 0; from < HC_STREAMS; from++)
            streams[to] = fma4(old[from], gates.comb[from][to], streams[to]);
        store4(at + to * op.hidden, streams[to]);
    }
}

/* Warp w updates row w of each batch of rows; then every warp takes its products of all of them. */
static __global__ void __launch_bounds__(MIX_WARPS *WARP, 2) mix_kernel(KERNEL_PARAMETERS(residual_args)) {
    __shared__ float4 batch[MIX_WARPS][HC_STREAMS][WARP];
    const residual_op &op = a.op;
    const int lane = lane_id(), warp = warp_id(), slice = blockIdx.x, channel = slice * HC_SLICE + 4 * lane;
    const bool inside = channel < op.hidden;
    float4 fn[WARP_GATES][HC_STREAMS];
#pragma unroll
    for (int k = 0; k < WARP_GATES; k++)
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
            fn[k][i] =
                op.hc.fn && inside
                    ? load4(op.hc.fn + ((warp * WARP_GATES + k) * HC_STREAMS + i) * op.hidden + channel)
                    : splat4(0);
    begin_kernel(stamp);

    const int end = min(a.s.rows, (int)(blockIdx.y + 1) * MIX_ROWS);
    for (int64_t first = blockIdx.y * MIX_ROWS; first < end; first += MIX_WARPS) {
        const int count = min((int)MIX_WARPS, end - (int)first);
        float4 streams[HC_STREAMS] = {};
        if (warp < count && inside) update_streams(op, first + warp, channel, streams);
        if (!op.hc.fn) continue;

        float squares = 0;
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
            squares = dot4(streams[i], streams[i], squares), batch[warp][i][lane] = streams[i];
        __syncthreads();
        squares = warp_sum(squares);
        float *partials = a.partials + (first * a.slices + slice) * PARTIALS;
        if (warp < count && lane == 0) partials[warp * a.slices * PARTIALS + HC_GATES] = squares;
        for (int r = 0; r < count; r++) {
            float product[WARP_GATES] = {};
#pragma unroll
            for (int i = 0; i < HC_STREAMS; i++)
#pragma unroll
                for (int k = 0; k < WARP_GATES; k++)
                    product[k] = dot4(fn[k][i], batch[r][i][lane], product[k]);
            /* Two exchanges leave product k with lanes 8k to 8k + 7, which then finish it alone. */
            static_assert(WARP_GATES == 3, "the exchanges below");
            const bool upper = lane & 16, odd = lane & 8;
            const float even_sum = (upper ? product[2] : product[0]) +
                                   __shfl_xor_sync(ALL_LANES, upper ? product[0] : product[2], 16);
            const float odd_sum = product[1] + __shfl_xor_sync(ALL_LANES, product[1], 16);
            const float sum = warp_sum<8>((odd ? odd_sum : even_sum) +
                                          __shfl_xor_sync(ALL_LANES, odd ? even_sum : odd_sum, 8));
            if (lane % 8 == 0 && lane / 8 < WARP_GATES)
                partials[r * a.slices * PARTIALS + warp * WARP_GATES + lane / 8] = sum;
        }
        __syncthreads();
    }
}

/* Lane i's share of the weights that turn product i into a logit. */
struct gate_weights {
    float scale, base;
};

DEVICE gate_weights gate_weights_of(const hc_weights &hc) {
    const int gate = min(lane_id(), HC_GATES - 1);
    return hc.fn ? gate_weights{hc.scale[min(gate / HC_STREAMS, 2)], hc.base[gate]} : gate_weights{};
}

/* Lane i < HC_GATES gets logit i. */
DEVICE float gate_logit(const residual_args &a, int64_t row, gate_weights weights) {
    const float *partials = a.partials + row * a.slices * PARTIALS + min(lane_id(), (int)HC_GATES);
    float sum = 0;
#pragma unroll 32
    for (int slice = 0; slice < a.slices; slice++) sum += partials[slice * PARTIALS];
    const float mean_square = __shfl_sync(ALL_LANES, sum, HC_GATES) / (float)(HC_STREAMS * a.op.hidden);
    return fmaf(sum * rsqrtf(mean_square + a.op.norm_eps), weights.scale, weights.base);
}

/* Sinkhorn on the matrix diag(by_row) * m * diag(by_column): a round updates four factors, not sixteen
 * entries, which shortens the chain of dependent operations. */
template <bool COLUMNS>
DEVICE void normalize(const float (&m)[HC_STREAMS][HC_STREAMS], float (&own)[HC_STREAMS],
                      const float (&other)[HC_STREAMS], float eps) {
#pragma unroll
    for (int i = 0; i < HC_STREAMS; i++) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < HC_STREAMS; j++) sum = fmaf(COLUMNS ? m[j][i] : m[i][j], other[j], sum);
        own[i] = __fdividef(own[i], fmaf(own[i], sum, eps));
    }
}

DEVICE void write_gates(const residual_op &op, int64_t row, float logit) {
    constexpr int FIRST_COMB = 2 * HC_STREAMS;
    const int lane = lane_id();
    if (lane >= HC_STREAMS && lane < FIRST_COMB) op.gates[row].post[lane - HC_STREAMS] = 2 * sigmoid(logit);
    const float weight = __expf(logit - warp_reduce<HC_STREAMS>(logit, larger_value()));
    const float entry = __fdividef(weight, warp_sum<HC_STREAMS>(weight)) + op.hc_eps;

    float m[HC_STREAMS][HC_STREAMS], by_row[HC_STREAMS] = {1, 1, 1, 1}, by_column[HC_STREAMS] = {1, 1, 1, 1};
#pragma unroll
    for (int i = 0; i < HC_STREAMS * HC_STREAMS; i++)
        m[i / HC_STREAMS][i % HC_STREAMS] = __shfl_sync(ALL_LANES, entry, FIRST_COMB + i);
    normalize<true>(m, by_column, by_row, op.hc_eps);
    for (int round = 1; round < op.sinkhorn_iterations; round++) {
        normalize<false>(m, by_row, by_column, op.hc_eps);
        normalize<true>(m, by_column, by_row, op.hc_eps);
    }
    if (lane != 0) return;
#pragma unroll
    for (int i = 0; i < HC_STREAMS; i++)
#pragma unroll
        for (int j = 0; j < HC_STREAMS; j++) op.gates[row].comb[i][j] = by_row[i] * m[i][j] * by_column[j];
}

/* After the gate blocks, which give a warp to each row, a block for each row. A thread's first channels
 * are read before the gates are known; any others pass through x. */
static __global__ void __launch_bounds__(MERGE_THREADS) merge_kernel(KERNEL_PARAMETERS(residual_args)) {
    constexpr int EARLY = 2, STRIDE = 4 * MERGE_THREADS;
    const residual_op &op = a.op;
    const gate_weights weights = gate_weights_of(op.hc);
    const int first = 4 * threadIdx.x;
    float4 norm[EARLY], early[EARLY][HC_STREAMS] = {};
#pragma unroll
    for (int k = 0; k < EARLY; k++)
        norm[k] = first + k * STRIDE < op.hidden ? load4(op.norm + first + k * STRIDE) : splat4(0);
    begin_kernel(stamp);
    if ((int)blockIdx.x < a.gate_blocks) {
        const int row = blockIdx.x * MERGE_WARPS + warp_id();
        if (row < a.s.rows) write_gates(op, row, gate_logit(a, row, weights));
        return;
    }

    const int64_t row = blockIdx.x - a.gate_blocks;
    const float *streams = op.residual + row * op.streams * op.hidden;
    float *x = op.x + row * op.hidden;
#pragma unroll
    for (int k = 0; k < EARLY; k++)
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
            if (i < op.streams && first + k * STRIDE < op.hidden)
                early[k][i] = load4(streams + i * op.hidden + first + k * STRIDE);
    const float own_pre =
        op.hc.fn ? sigmoid(gate_logit(a, row, weights)) + op.hc_eps : 1.0f / (float)op.streams;

    float4 merged[EARLY] = {};
    float pre[HC_STREAMS], squares = 0;
#pragma unroll
    for (int i = 0; i < HC_STREAMS; i++) {
        pre[i] = __shfl_sync(ALL_LANES, own_pre, i);
#pragma unroll
        for (int k = 0; k < EARLY; k++) merged[k] = fma4(early[k][i], pre[i], merged[k]);
    }
#pragma unroll
    for (int k = 0; k < EARLY; k++) squares = dot4(merged[k], merged[k], squares);
    for (int channel = first + EARLY * STRIDE; channel < op.hidden; channel += STRIDE) {
        float4 sum = splat4(0);
#pragma unroll
        for (int i = 0; i < HC_STREAMS; i++)
            if (i < op.streams) sum = fma4(load4(streams + i * op.hidden + channel), pre[i], sum);
        squares = dot4(sum, sum, squares);
        store4(x + channel, sum * load4(op.norm + channel));
    }

    squares = block_sum(squares);
    if (!isfinite(squares) && threadIdx.x == 0) raise_fault(a.s, row, FAULT_NOT_FINITE);
    const float scale = rsqrtf(squares / (float)op.hidden + op.norm_eps);
#pragma unroll
    for (int k = 0; k < EARLY; k++)
        if (first + k * STRIDE < op.hidden) store4(x + first + k * STRIDE, merged[k] * scale * norm[k]);
    for (int channel = first + EARLY * STRIDE; channel < op.hidden; channel += STRIDE)
        store4(x + channel, load4(x + channel) * scale);
}

void cuda_residual(backend *be, const step *s, const residual_op *op) {
    const residual_args a = {*s, *op, (float *)be->scratch, CEIL_DIV(op->hidden, HC_SLICE),
                             op->hc.fn ? CEIL_DIV(s->rows, MERGE_WARPS) : 0};
    if (op->picks > 0 || op->branch || op->hc.fn)
        launch(cuda_of(be), mix_kernel, {dim3(a.slices, CEIL_DIV(s->rows, MIX_ROWS)), MIX_WARPS * WARP, 0},
               a);
    launch(cuda_of(be), merge_kernel, {dim3(a.gate_blocks + s->rows), MERGE_THREADS, 0}, a);
}

/* The router's choice: a warp for each row takes the best remaining expert, pick by pick.
 * Reference: cpu_route(). */
#include "ops/cuda/collective.cuh"

enum { FEW = 9, MANY = MAX_EXPERTS / WARP }; /* experts to a lane; the published models have few */

struct route_args {
    step s;
    route_op op;
};

/* Lane l holds experts l, l + 32, and so on. */
template <int PER_LANE>
static __global__ void __launch_bounds__(WARP) route_kernel(KERNEL_PARAMETERS(route_args)) {
    begin_small_kernel(a.s);
    const route_op &op = a.op;
    const int64_t row = blockIdx.x;
    const int lane = lane_id();
    float bias[PER_LANE], logit[PER_LANE];
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) bias[k] = op.bias[min(k * WARP + lane, op.experts - 1)];
    const int32_t forced = op.forced && lane < op.used ? op.forced[row * op.used + lane] : 0;
    begin_kernel(stamp);

#pragma unroll
    for (int k = 0; k < PER_LANE; k++)
        logit[k] = op.logits[row * op.experts + min(k * WARP + lane, op.experts - 1)];
    uint32_t keys[PER_LANE]; /* 0 once taken */
    bool finite = true;
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) {
        const float biased = sigmoid(logit[k]) + bias[k];
        finite &= isfinite(biased);
        keys[k] = k * WARP + lane < op.experts ? max(rank_key(biased), 1u) : 0;
    }
    if (!finite) raise_fault(a.s, row, FAULT_NOT_FINITE);

    int32_t pick = 0; /* lane i keeps pick i */
#pragma unroll 1
    for (int i = 0; i < op.used; i++) {
        uint32_t best = 0, expert = ~0u;
#pragma unroll
        for (int k = 0; k < PER_LANE; k++) best = max(best, keys[k]);
        best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
        for (int k = 0; k < PER_LANE; k++) expert = min(expert, keys[k] == best ? k * WARP + lane : ~0u);
        expert = __reduce_min_sync(ALL_LANES, expert);
#pragma unroll
        for (int k = 0; k < PER_LANE; k++) keys[k] = k * WARP + lane == (int)expert ? 0 : keys[k];
        if (lane == i) pick = expert;
    }
    if (op.forced) pick = forced;
    if (lane < op.used) op.expert_ids[row * op.used + lane] = pick;

    float picked_logit = 0;
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) {
        const float found = __shfl_sync(ALL_LANES, logit[k], pick % WARP);
        if (pick / WARP == k) picked_logit = found;
    }
    const float score = lane < op.used ? sigmoid(picked_logit) : 0, total = warp_sum(score);
    if (lane >= op.used) return;
    op.weights[row * op.used + lane] = (op.normalize ? score / (total + ROUTER_SUM_EPS) : score) * op.scale;
}

void cuda_route(backend *be, const step *s, const route_op *op) {
    static_assert((int)MAX_EXPERTS_USED <= (int)WARP, "a lane for each pick");
    launch(cuda_of(be), op->experts <= FEW * WARP ? route_kernel<FEW> : route_kernel<MANY>,
           {dim3(s->rows), WARP, 0}, route_args{*s, *op});
}

/* The router's choice: a warp for each row takes the best remaining expert, pick by pick.
 * Reference: cpu_route(). */
#include "backend/cuda/collective.cuh"

struct route_args {
    step s;
    route_op op;
};

static __global__ void __launch_bounds__(WARP) route_kernel(KERNEL_PARAMETERS(route_args)) {
    __shared__ uint32_t keys[MAX_EXPERTS]; /* lane l alone uses entries l, l + 32, ...; 0 once taken */
    __shared__ float scores[MAX_EXPERTS];
    const route_op &op = a.op;
    const int64_t row = blockIdx.x;
    const int lane = lane_id();
    for (int e = lane; e < op.experts; e += WARP) scores[e] = op.bias[e];
    const int32_t forced = op.forced && lane < op.used ? op.forced[row * op.used + lane] : 0;
    begin_kernel(stamp);

    bool finite = true;
#pragma unroll 9
    for (int e = lane; e < op.experts; e += WARP) {
        const float score = sigmoid(op.logits[row * op.experts + e]), biased = score + scores[e];
        finite &= isfinite(biased);
        keys[e] = max(rank_key(biased), 1u);
        scores[e] = score;
    }
    if (!finite) raise_fault(a.s, row, FAULT_NOT_FINITE);

    int32_t pick = 0; /* lane i keeps pick i */
    for (int i = 0; i < op.used; i++) {
        uint32_t key = 0, expert = 0;
#pragma unroll 9
        for (int e = lane; e < op.experts; e += WARP)
            if (keys[e] > key) key = keys[e], expert = e;
        const uint32_t best = __reduce_max_sync(ALL_LANES, key);
        expert = __reduce_min_sync(ALL_LANES, key == best ? expert : ~0u);
        if ((int)expert % WARP == lane) keys[expert] = 0;
        if (lane == i) pick = expert;
    }
    if (op.forced) pick = forced;
    __syncwarp();

    const float score = lane < op.used ? scores[pick] : 0, total = warp_sum(score);
    if (lane >= op.used) return;
    op.picks[row * op.used + lane] = pick;
    op.weights[row * op.used + lane] = (op.normalize ? score / (total + ROUTER_SUM_EPS) : score) * op.scale;
}

void cuda_route(backend *be, const step *s, const route_op *op) {
    static_assert((int)MAX_EXPERTS_USED <= (int)WARP, "a lane for each pick");
    launch(cuda_of(be), route_kernel, {dim3(s->rows), WARP, 0}, route_args{*s, *op});
}

bool routed_last(const cuda_backend *cuda) {
    return cuda->last_kernel == (const void *)route_kernel;
}

/* sampling.h - the arithmetic of drawing a token, shared by the host and by GPU kernels.
 *
 * Logits are adjusted; top-k, top-p (over what top-k kept) and min-p each set a lowest logit, keeping
 * ties; and the draw is the kept token with the highest logit / temperature + Gumbel noise. That is an
 * exact sample, needs no sorting or running sum, and depends on the seed alone. */
#ifndef SLUICE_OPS_SAMPLING_H
#define SLUICE_OPS_SAMPLING_H

#include <math.h>

#include "base/random.h"
#include "ops/ops.h"

PORTABLE float adjusted_logit(float logit, token_adjustment a) {
    return (logit > 0 ? logit / a.penalty : logit * a.penalty) + a.bias;
}

/* A token's probability over the best token's, as a logarithm. */
PORTABLE float relative_logit(float logit, float best, float temperature) {
    return (logit - best) / temperature;
}

/* That probability in fixed point, so that sums of it do not depend on their order. */
PORTABLE uint64_t token_mass(float relative) {
    return (uint64_t)(expf(relative) * 0x1p40f);
}

/* Top-p keeps the best tokens until their mass reaches this. */
PORTABLE uint64_t nucleus_mass(uint64_t total, float top_p) {
    const uint64_t mass = (uint64_t)((double)total * (double)top_p);
    return mass > 0 ? mass : 1;
}

PORTABLE bool passes_min_p(float relative, float min_p) {
    return min_p <= 0 || expf(relative) >= min_p;
}

/* Large noise comes from a uniform value near 0, where a float is fine-grained, so tokens far less
 * likely than 2^-24 keep their right chance. */
PORTABLE float gumbel_noise(uint64_t seed, int32_t token) {
    const float uniform = (float)(random_at(random_at(seed, 0), (uint64_t)token) >> 1 | 1u) * 0x1p-63f;
    return -logf(-log1pf(-fminf(uniform, 0x1.fffffep-1f)));
}

#endif

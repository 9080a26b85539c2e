/* sampling.h - the arithmetic of drawing a token, shared by the host and by GPU kernels.
 *
 * Logits are adjusted; top-k, top-p (over what top-k kept) and min-p each set a lowest logit, keeping
 * ties; and the draw is the kept token with the highest logit / temperature + Gumbel noise. That is an
 * exact sample, needs no sorting or running sum, and depends on the seed alone. */
#ifndef SLUICE_OPS_SAMPLING_H
#define SLUICE_OPS_SAMPLING_H

#include <math.h>

#include "base/random.h"
#include "base/token_mask.h"
#include "ops/ops.h"
#include "ops/rank.h"

/* All that a row's logits are adjusted by, looked up once. */
typedef struct {
    const float *logits;
    const token_adjustment *adjustments;
    const token_override *overrides;
    int override_count;
    const uint32_t *mask; /* or NULL */
} logit_row;

PORTABLE logit_row logit_row_of(const sample_op *op, int64_t row) {
    const sample_request *request = &op->requests[row];
    const logit_row result = {op->logits + row * op->vocab,
                              op->adjustments + (int64_t)request->adjustments * op->vocab, request->overrides,
                              request->override_count,
                              request->masked ? op->masks + row * token_mask_words(op->vocab) : NULL};
    return result;
}

PORTABLE float adjusted_logit(logit_row row, int32_t token) {
    const float logit = row.logits[token];
    token_adjustment a = row.adjustments[token];
    for (int i = 0; i < row.override_count; i++)
        if (row.overrides[i].token == token) a = row.overrides[i].adjustment;
    if (row.mask && !mask_allows(row.mask, token)) a.bias = -INFINITY;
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

/* ---- Logprobs, which no adjustment or mask changes */

/* The rank_with_index() of a raw logit; 0 for padding. */
PORTABLE uint64_t raw_rank(logit_row row, int32_t token) {
    const float logit = row.logits[token];
    return row.adjustments[token].bias == -INFINITY ? 0 : rank_with_index(logit, token);
}

PORTABLE uint64_t raw_mass(uint64_t rank, uint64_t best) {
    return rank ? token_mass(ranked_value(rank) - ranked_value(best)) : 0;
}

/* `total` is the sum of raw_mass() over the row. */
PORTABLE sluice_logprob logprob_of(uint64_t rank, uint64_t best, uint64_t total) {
    const sluice_logprob result = {ranked_index(rank),
                                   ranked_value(rank) - ranked_value(best) - logf((float)total * 0x1p-40f)};
    return result;
}

#endif

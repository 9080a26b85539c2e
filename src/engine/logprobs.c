#include "engine/logprobs.h"

#include <math.h>

static void keep_if_top(logprobs *out, int most, sluice_logprob candidate) {
    int at = out->top_count < most ? out->top_count++ : most;
    for (; at > 0 && out->top[at - 1].logprob < candidate.logprob; at--)
        if (at < most) out->top[at] = out->top[at - 1];
    if (at < most) out->top[at] = candidate;
}

logprobs logprobs_of(const float *logits, const tokenizer *tok, int32_t drawn, int top_count) {
    const int32_t ids = tokenizer_size(tok);
    logprobs out = {0};
    float highest = -INFINITY;
    for (int32_t id = 0; id < ids; id++) {
        if (tokenizer_kind(tok, id) == TOKEN_PADDING) continue;
        if (logits[id] > highest) highest = logits[id];
        keep_if_top(&out, top_count, (sluice_logprob){id, logits[id]});
    }
    double sum = 0;
    for (int32_t id = 0; id < ids; id++)
        if (tokenizer_kind(tok, id) != TOKEN_PADDING) sum += expf(logits[id] - highest);

    const float log_sum = (float)log(sum);
    out.drawn = logits[drawn] - highest - log_sum;
    for (int i = 0; i < out.top_count; i++) out.top[i].logprob = out.top[i].logprob - highest - log_sum;
    return out;
}

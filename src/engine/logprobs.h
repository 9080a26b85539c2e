/* logprobs.h - what a row of logits says of the token that was drawn from it. Keeps no state. */
#ifndef SLUICE_ENGINE_LOGPROBS_H
#define SLUICE_ENGINE_LOGPROBS_H

#include "text/tokenizer.h"

typedef struct {
    float drawn;
    sluice_logprob top[SLUICE_MAX_TOP_LOGPROBS]; /* likeliest first; of equals, the lowest id */
    int top_count;
} logprobs;

/* The softmax of finite `logits`, over every id but padding. */
logprobs logprobs_of(const float *logits, const tokenizer *tok, int32_t drawn, int top_count);

#endif

#include "engine/sampler.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/random.h"

typedef struct {
    int32_t appearances;
    float bias;
    bool padding;
    bool listed; /* by the constraint */
} token_state;

struct sampler {
    stage *stage;
    int sequence, vocab;
    sluice_sampling sampling;
    token_state *token;     /* [vocab] */
    token_adjustment *sent; /* [vocab]: what the device holds */

    bool only_listed; /* otherwise the listed tokens are the banned ones */
    int32_t *listed;  /* [vocab] */
    size_t listed_count;
    uint64_t revision;
    sluice_error failure; /* of sending, since the reply began */
};

static sluice_status check_range(const char *name, float value, float least, float most, sluice_error *err) {
    if (value >= least && value <= most) return SLUICE_OK;
    return FAIL(err, SLUICE_E_ARGUMENT, "%s is %g, and must be from %g to %g", name, value, least, most);
}

sluice_status sampling_check(const sluice_sampling *sampling, sluice_error *err) {
    if (sampling->top_k < 0)
        return FAIL(err, SLUICE_E_ARGUMENT, "top-k is %d, and must be 0 or more", sampling->top_k);
    TRY(check_range("the temperature", sampling->temperature, 0, 100, err));
    TRY(check_range("top-p", sampling->top_p, 0, 1, err));
    TRY(check_range("min-p", sampling->min_p, 0, 1, err));
    TRY(check_range("the repeat penalty", sampling->repeat_penalty, 0.01f, 100, err));
    TRY(check_range("the presence penalty", sampling->presence_penalty, -100, 100, err));
    return check_range("the frequency penalty", sampling->frequency_penalty, -100, 100, err);
}

sluice_status sampling_check_bias(sluice_logit_bias bias, int vocab, sluice_error *err) {
    if (bias.token < 0 || bias.token >= vocab)
        return FAIL(err, SLUICE_E_ARGUMENT,
                    "a logit bias names token %d, and this model's ids run from 0 to %d", bias.token,
                    vocab - 1);
    return check_range("a logit bias", bias.bias, -100, 100, err);
}

sluice_status sampler_open(sampler **out, stage *m, int sequence, int vocab, const tokenizer *tok,
                           sluice_error *err) {
    sampler *s = calloc(1, sizeof *s);
    if (s)
        *s = (sampler){.stage = m,
                       .sequence = sequence,
                       .vocab = vocab,
                       .token = calloc(vocab, sizeof *s->token),
                       .sent = calloc(vocab, sizeof *s->sent),
                       .listed = calloc(vocab, sizeof *s->listed)};
    if (!s || !s->token || !s->sent || !s->listed) {
        sampler_close(s);
        return FAIL(err, SLUICE_E_MEMORY, "no memory for a sampler of %d tokens", vocab);
    }
    for (int32_t id = 0; id < vocab; id++) {
        s->token[id].padding = tok && tokenizer_kind(tok, id) == TOKEN_PADDING;
        s->sent[id].penalty = 1;
    }
    *out = s;
    return SLUICE_OK;
}

void sampler_close(sampler *s) {
    if (!s) return;
    free(s->token);
    free(s->sent);
    free(s->listed);
    free(s);
}

static token_adjustment adjustment_of(const sampler *s, token_state token) {
    if (token.padding || token.listed != s->only_listed) return (token_adjustment){-INFINITY, 1};
    if (token.appearances == 0) return (token_adjustment){token.bias, 1};
    const sluice_sampling *p = &s->sampling;
    return (token_adjustment){token.bias - p->presence_penalty -
                                  p->frequency_penalty * (float)token.appearances,
                              p->repeat_penalty};
}

/* Sends the shortest run that holds every changed entry in [first, end). */
static void send_changes(sampler *s, int32_t first, int32_t end) {
    int32_t lowest = end, highest = -1;
    for (int32_t id = first; id < end; id++) {
        const token_adjustment wanted = adjustment_of(s, s->token[id]);
        if (wanted.bias == s->sent[id].bias && wanted.penalty == s->sent[id].penalty) continue;
        s->sent[id] = wanted;
        lowest = MIN_OF(lowest, id);
        highest = id;
    }
    if (lowest > highest) return;
    if (stage_adjust(s->stage, s->sequence, lowest, highest - lowest + 1, &s->sent[lowest], &s->failure) !=
        SLUICE_OK)
        for (int32_t id = lowest; id <= highest; id++) s->sent[id].bias = NAN; /* which equals nothing */
    s->revision++;
}

void sampler_begin(sampler *s, const sluice_sampling *sampling, const sluice_logit_bias *biases,
                   size_t bias_count) {
    s->sampling = *sampling;
    s->failure.status = SLUICE_OK;
    s->only_listed = false;
    s->listed_count = 0;
    for (int32_t id = 0; id < s->vocab; id++) s->token[id] = (token_state){.padding = s->token[id].padding};
    for (size_t i = 0; i < bias_count; i++) s->token[biases[i].token].bias = biases[i].bias;
    send_changes(s, 0, s->vocab);
}

void sampler_count(sampler *s, int32_t token) {
    s->token[token].appearances++;
    send_changes(s, token, token + 1);
}

void sampler_constrain(sampler *s, token_constraint constraint) {
    const size_t count = constraint.rule == TOKENS_ANY ? 0 : constraint.count;
    assert(count <= (size_t)s->vocab);
    for (size_t i = 0; i < s->listed_count; i++) s->token[s->listed[i]].listed = false;
    for (size_t i = 0; i < count; i++) s->token[constraint.ids[i]].listed = true;

    if (s->only_listed != (constraint.rule == TOKENS_ONLY)) {
        s->only_listed = !s->only_listed;
        send_changes(s, 0, s->vocab);
    }
    for (size_t i = 0; i < s->listed_count; i++) send_changes(s, s->listed[i], s->listed[i] + 1);
    for (size_t i = 0; i < count; i++) {
        s->listed[i] = constraint.ids[i];
        send_changes(s, s->listed[i], s->listed[i] + 1);
    }
    s->listed_count = count;
}

sluice_status sampler_status(const sampler *s, sluice_error *err) {
    if (s->failure.status != SLUICE_OK && err) *err = s->failure;
    return s->failure.status;
}

uint64_t sampler_revision(const sampler *s) {
    return s->revision;
}

sample_request sampler_draw(const sampler *s, int position) {
    const sluice_sampling *p = &s->sampling;
    return (sample_request){.temperature = p->temperature,
                            .top_k = p->top_k,
                            .top_p = p->top_p,
                            .min_p = p->min_p,
                            .seed = random_at(random_at(p->seed, 0), (uint64_t)position)};
}

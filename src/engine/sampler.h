/* sampler.h - the host's half of drawing tokens for one sequence. The device does the drawing; this keeps
 * its table of per-token adjustments up to date, and sends only the entries that change.
 * Padding ids are always banned. Engine thread only. */
#ifndef SLUICE_ENGINE_SAMPLER_H
#define SLUICE_ENGINE_SAMPLER_H

#include "runtime/stage.h"
#include "text/chat/reply.h"

typedef struct sampler sampler;

/* Fails, by name, on a value outside its range. */
sluice_status sampling_check(const sluice_sampling *sampling, sluice_error *err);
sluice_status sampling_check_bias(sluice_logit_bias bias, int vocab, sluice_error *err);

/* `tok` may be NULL, and then no id is padding. */
sluice_status sampler_open(sampler **out, stage *m, int sequence, int vocab, const tokenizer *tok,
                           sluice_error *err);
void sampler_close(sampler *s);

/* Starts a reply, with no token counted and no constraint. The arguments have passed their checks. */
void sampler_begin(sampler *s, const sluice_sampling *sampling, const sluice_logit_bias *biases,
                   size_t bias_count);

/* Counts a token of the reply, for the penalties. */
void sampler_count(sampler *s, int32_t token);

/* Holds until the next call. */
void sampler_constrain(sampler *s, token_constraint constraint);

/* Whether the device has been told all of that. */
sluice_status sampler_status(const sampler *s, sluice_error *err);

/* Grows whenever the two calls above change what would be drawn. */
uint64_t sampler_revision(const sampler *s);

/* How to draw the token at `position`. Its seed depends on nothing but the reply's seed and the position. */
sample_request sampler_draw(const sampler *s, int position);

#endif

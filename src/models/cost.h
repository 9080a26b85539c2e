/* cost.h - the least work that a step stands for: bytes of weights, caches and state, and arithmetic.
 * Activations are left out of the bytes, but for the residual streams. A pure function of shapes. */
#ifndef SLUICE_MODEL_COST_H
#define SLUICE_MODEL_COST_H

#include "models/profile.h"

/* Adds to each stage's `bytes` and `flops`. Experts are counted as if picks were uniform. */
void cost_add(model_stage total[STAGES], const model_source *source, const model_batch *batch);
void cost_add_layer(model_stage total[STAGES], const model_source *source, const model_batch *batch,
                    int layer);

/* The stage that reads a layer's tensor; STAGE_END for one that is too small to count. */
stage cost_stage_of(tensor_role role);

#endif

/* plan.h - all that there is to a synthetic model but its weights: the header, and for each tensor
 * where it lies and how its values are distributed. Touches no file. */
#ifndef SLUICE_MODEL_SYNTH_PLAN_H
#define SLUICE_MODEL_SYNTH_PLAN_H

#include "diagnose/synth/synth.h"
#include "formats/gguf/writer.h"
#include "models/catalog.h"

typedef struct {
    tensor_spec spec;
    tensor_role role;
    int layer; /* 0 for a global role */
    quant_type type;
    float mean, deviation; /* only F32 tensors have a mean other than 0 */
    uint64_t offset;       /* from the start of the data */
    bool folded;           /* the bytes belong to an earlier tensor */
} synth_tensor;

typedef struct {
    model_config config;
    gguf_writer header;
    synth_tensor *tensors;
    size_t tensor_count;
} synth_plan;

/* Call synth_plan_free() afterwards, even on failure. */
sluice_status synth_plan_make(synth_plan *plan, const synth_options *options, sluice_error *err);
void synth_plan_free(synth_plan *plan);

/* Adds the tokenizer.ggml.* keys of a made-up vocabulary of `vocab` ids, which ends as GLM's does. */
void synth_put_vocabulary(gguf_writer *w, int vocab, model_family family);

#endif

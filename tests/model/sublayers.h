/* sublayers.h - finds things in a model's list, for the tests that look inside one. */
#ifndef SLUICE_TESTS_MODEL_SUBLAYERS_H
#define SLUICE_TESTS_MODEL_SUBLAYERS_H

#include <string.h>

#include "models/source.h"

static inline const sublayer *mixer_of(const model_config *c, int layer) {
    return &c->sublayer[config_layer_start(c, layer) + (layer < c->layers ? 1 : 2)];
}

static inline const sublayer *feed_forward_of(const model_config *c, int layer) {
    return mixer_of(c, layer) + 2;
}

/* NULL unless some sublayer calls for the file's tensor of that name. */
static inline const sublayer *user_of(const model_source *source, const char *name) {
    for (int index = 0; index < source->config.sublayers; index++)
        for (int i = 0; i < MAX_KIND_TENSORS; i++)
            if (source->tensor[index][i] && strcmp(source->tensor[index][i]->name, name) == 0)
                return &source->config.sublayer[index];
    return NULL;
}

static inline int count_bound(const model_source *source) {
    int count = 0;
    for (int index = 0; index < source->config.sublayers; index++)
        for (int i = 0; i < MAX_KIND_TENSORS; i++) count += source->tensor[index][i] != NULL;
    return count;
}

#endif

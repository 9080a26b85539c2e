/* models.h - the block formats, and the real models' sizes, as cases use them. */
#ifndef SLUICE_TESTS_OPS_MODELS_H
#define SLUICE_TESTS_OPS_MODELS_H

#include "formats/quant/quant.h"

#define TYPE_IN_LIST(name, id, weights, bytes) QUANT_##name,
static const quant_type all_types[] = {QUANT_TYPES(TYPE_IN_LIST)};
#undef TYPE_IN_LIST

enum {
    TYPE_COUNT = sizeof all_types / sizeof all_types[0],
    FLASH_HIDDEN = 4096,
    FLASH_Q_RANK = 1536,
    FLASH_EXPERTS = 288,
    GLM52_HIDDEN = 6144,
    GLM52_Q_RANK = 2048,
    GLM52_EXPERTS = 256,

    MODEL_HEADS = 64,
    MODEL_INDEX_HEADS = 32,
    MODEL_TOP_TOKENS = 2048,
    MODEL_DENSE_WIDTH = 12288,
    MODEL_EXPERT_WIDTH = 2048,
    MODEL_EXPERTS_USED = 8,
    MODEL_VOCAB = 154880,
    MODEL_CONTEXT = 1 << 20
};

#define FLASH_CLAMP 10.0f

#endif

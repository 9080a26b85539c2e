#include "models/weights.h"

#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "models/upload.h"

static bool is_widened(const gguf_tensor *tensor, tensor_role role) {
    switch (role) {
    case T_MTP_PROJECTION:
        return tensor->ne[0] / 2 % quant_block_weights(tensor->type) != 0; /* to be halved */
    case T_OUTPUT_NORM:
    case T_MIXER_NORM:
    case T_MIXER_HC_FN:
    case T_MIXER_HC_BASE:
    case T_MIXER_HC_SCALE:
    case T_FFN_NORM:
    case T_FFN_HC_FN:
    case T_FFN_HC_BASE:
    case T_FFN_HC_SCALE:
    case T_KDA_Q_CONV:
    case T_KDA_K_CONV:
    case T_KDA_V_CONV:
    case T_KDA_DECAY_BIAS:
    case T_KDA_DECAY_RATE:
    case T_KDA_NORM:
    case T_MLA_Q_NORM:
    case T_MLA_KV_NORM:
    case T_INDEX_K_NORM:
    case T_INDEX_K_NORM_BIAS:
    case T_INDEX_WEIGHTS:
    case T_INDEX_POOL_BIAS:
    case T_ROUTER:
    case T_ROUTER_BIAS:
    case T_MTP_EMBEDDING_NORM:
    case T_MTP_HIDDEN_NORM:
    case T_MTP_OUTPUT_NORM: return true;
    default: return false;
    }
}

static uint64_t row_count(const gguf_tensor *tensor) {
    return tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

uint64_t weight_bytes(const gguf_tensor *tensor, tensor_role role) {
    if (!tensor) return 0;
    return is_widened(tensor, role) ? tensor->ne[0] * row_count(tensor) * sizeof(float) : tensor->bytes;
}

static matrix place(const gguf_tensor *tensor, tensor_role role, arena *memory) {
    if (!tensor) return (matrix){0};
    const int parts = role == T_MTP_PROJECTION ? 2 : 1;
    return (matrix){.data = memory ? arena_take(memory, weight_bytes(tensor, role)) : NULL,
                    .type = is_widened(tensor, role) ? QUANT_F32 : tensor->type,
                    .rows = (int)row_count(tensor) * parts,
                    .cols = (int)tensor->ne[0] / parts};
}

void weights_lay_out(model_weights *weights, const model_source *source, int layers, arena *dense,
                     arena *experts) {
    if (weights) weights->layers = layers;
    for (int role = 0; role < FIRST_LAYER_ROLE; role++) {
        const matrix w = place(source->catalog.global[role], role, dense);
        if (weights) weights->global[role] = w;
    }
    for (int layer = 0; layer < layers; layer++)
        for (int role = FIRST_LAYER_ROLE; role < TENSOR_ROLES; role++) {
            const matrix w =
                place(source->catalog.layer[layer][role], role, is_expert_role(role) ? experts : dense);
            if (weights) weights->layer[layer][role] = w;
        }
    const int64_t entries = (int64_t)layers * source->config.experts;
    expert_address *table = experts ? ARENA_ARRAY(dense, expert_address, entries) : NULL;
    if (weights) weights->expert_table = table;
}

static float negated(float value) {
    return -value;
}

static upload upload_of(const gguf_tensor *tensor, tensor_role role, const matrix *w, model_dialect dialect) {
    upload u = {.tensor = tensor, .to = (void *)w->data, .widen = is_widened(tensor, role)};
    if (role == T_KDA_DECAY_RATE) u.map = dialect == DIALECT_FLASH_DS4 ? expf : negated;
    if (role == T_MTP_PROJECTION) u.half_row_bytes = quant_bytes(w->type, w->cols);
    return u;
}

static sluice_status fill_expert_table(const model_weights *weights, const model_config *config, backend *be,
                                       sluice_error *err) {
    expert_address row[MAX_EXPERTS];
    for (int64_t layer = 0; layer < weights->layers; layer++) {
        if (!config->layer[layer].moe) continue;
        for (int part = 0; part < EXPERT_PARTS; part++) {
            const matrix *stack = &weights->layer[layer][T_EXPERTS_GATE + part];
            const uint64_t expert_bytes =
                quant_bytes(stack->type, stack->cols) * (stack->rows / config->experts);
            for (int e = 0; e < config->experts; e++)
                row[e].part[part] = (const uint8_t *)stack->data + e * expert_bytes;
        }
        device_copy(be->device, STREAM_TRANSFER, weights->expert_table + layer * config->experts, row,
                    config->experts * sizeof row[0]);
        TRY(device_synchronize(be->device, STREAM_TRANSFER, err));
    }
    return SLUICE_OK;
}

sluice_status weights_load(const model_weights *weights, const model_source *source, backend *be,
                           const load_options *options, sluice_error *err) {
    const model_config *config = &source->config;
    upload *list = calloc((size_t)(weights->layers + 1) * TENSOR_ROLES, sizeof *list);
    if (!list)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for the list of %d layers' tensors", config->layers);
    int count = 0;
    for (int role = 0; role < FIRST_LAYER_ROLE; role++)
        list[count++] =
            upload_of(source->catalog.global[role], role, &weights->global[role], config->dialect);
    for (int layer = 0; layer < weights->layers; layer++)
        for (int role = FIRST_LAYER_ROLE; role < TENSOR_ROLES; role++) {
            const gguf_tensor *tensor = source->catalog.layer[layer][role];
            if (weights->layer[layer][role].data)
                list[count++] = upload_of(tensor, role, &weights->layer[layer][role], config->dialect);
        }
    const sluice_status status = upload_tensors(source->file, list, count, be, options, err);
    free(list);
    return status == SLUICE_OK && weights->expert_table ? fill_expert_table(weights, config, be, err)
                                                        : status;
}

#include "models/cost.h"

#include <math.h>

#include "base/arith.h"
#include "models/weights.h"

/* Sums over a batch. */
typedef struct {
    double rows, draws;
    double pools_scored, pools_read; /* by each row, and at least once */
    double tokens_attended, tokens_read;
} batch_totals;

stage cost_stage_of(tensor_role role) {
    switch (role) {
    case T_KDA_Q:
    case T_KDA_K:
    case T_KDA_V:
    case T_KDA_DECAY_A:
    case T_KDA_GATE_A:
    case T_KDA_BETA:
    case T_KDA_DECAY_B:
    case T_KDA_GATE_B: return STAGE_KDA_IN;
    case T_KDA_Q_CONV:
    case T_KDA_K_CONV:
    case T_KDA_V_CONV: return STAGE_KDA;
    case T_MLA_Q_A:
    case T_MLA_KV_A:
    case T_INDEX_K:
    case T_INDEX_WEIGHTS:
    case T_INDEX_POOL_GATE: return STAGE_MLA_IN;
    case T_MLA_Q_B:
    case T_INDEX_Q: return STAGE_QUERY;
    case T_MLA_K_B: return STAGE_ABSORB;
    case T_MLA_V_B: return STAGE_VALUES;
    case T_KDA_OUT:
    case T_MLA_OUT: return STAGE_MIXER_OUT;
    case T_ROUTER:
    case T_FFN_GATE:
    case T_FFN_UP: return STAGE_FFN_IN;
    case T_FFN_DOWN: return STAGE_FFN_OUT;
    case T_EXPERTS_GATE:
    case T_EXPERTS_UP:
    case T_EXPERTS_DOWN: return STAGE_EXPERTS;
    case T_MIXER_HC_FN:
    case T_FFN_HC_FN: return STAGE_RESIDUAL;
    default: return STAGE_END; /* norms and biases: too small to count */
    }
}

static batch_totals total_up(const model_config *c, const model_batch *batch) {
    batch_totals t = {0};
    for (const model_segment *s = batch->segment; s < batch->segment + batch->segments; s++) {
        t.rows += s->count;
        t.draws += s->sampling != NULL;
        int pools = 0, tokens = 0;
        for (int position = s->start; position < s->start + s->count; position++) {
            pools = complete_pools(position, c->index_pool);
            if (pools * c->index_pool <= c->index_top_tokens) pools = 0;
            tokens = selected_tokens(position, c->index_pool, c->index_top_tokens);
            t.pools_scored += pools;
            t.tokens_attended += tokens;
        }
        t.pools_read += pools;
        t.tokens_read += tokens;
    }
    return t;
}

/* `read` of the tensor is read once, and `used` of it multiplies one vector. Bytes are the file's. */
static void add_matrix(model_stage *total, const gguf_tensor *tensor, double read, double used) {
    total->bytes += read * (double)tensor->bytes;
    total->flops += used * 2 * (double)(tensor->ne[0] * tensor->ne[1] * tensor->ne[2]);
}

static void add_layer(model_stage total[STAGES], const model_source *source, int layer, const batch_totals *t,
                      int segments) {
    const model_config *c = &source->config;
    const double picked = (double)c->experts_used / MAX_OF(c->experts, 1);
    for (int role = FIRST_LAYER_ROLE; role < TENSOR_ROLES; role++) {
        const gguf_tensor *tensor = source->catalog.layer[layer][role];
        const stage at = cost_stage_of(role);
        if (!tensor || at == STAGE_END) continue;
        if (is_expert_role(role))
            add_matrix(&total[at], tensor, 1 - pow(1 - picked, t->rows), t->rows * picked);
        else
            add_matrix(&total[at], tensor, 1, t->rows);
    }
    total[STAGE_RESIDUAL].bytes +=
        4 * t->rows * c->streams * c->hidden * sizeof(float); /* twice, in and out */

    const mixer_kind mixer = c->layer[layer].mixer;
    if (mixer == MIXER_KDA) {
        const double cells = (double)c->kda_heads * KDA_DIM * KDA_DIM;
        total[STAGE_KDA].bytes += 2 * cells * segments * sizeof(float);
        total[STAGE_KDA].flops += 7 * cells * t->rows;
        return;
    }
    total[STAGE_ATTEND].bytes += t->tokens_read * (LATENT_DIM + c->rope_dims) * sizeof(uint16_t);
    total[STAGE_ATTEND].flops += 2 * t->tokens_attended * c->heads * (2 * LATENT_DIM + c->rope_dims);
    if (mixer != MIXER_MLA) return;
    total[STAGE_SELECT].bytes += t->pools_read * INDEX_DIM * sizeof(uint16_t);
    total[STAGE_SELECT].flops += 2 * t->pools_scored * c->index_heads * INDEX_DIM;
}

void cost_add_layer(model_stage total[STAGES], const model_source *source, const model_batch *batch,
                    int layer) {
    const batch_totals t = total_up(&source->config, batch);
    add_layer(total, source, layer, &t, batch->segments);
}

void cost_add(model_stage total[STAGES], const model_source *source, const model_batch *batch) {
    const batch_totals t = total_up(&source->config, batch);
    for (int layer = 0; layer < source->config.layers; layer++)
        add_layer(total, source, layer, &t, batch->segments);
    if (t.draws > 0) add_matrix(&total[STAGE_HEAD], source->catalog.global[T_OUTPUT], 1, t.draws);
}

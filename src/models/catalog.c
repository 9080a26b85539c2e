/* catalog.c - the one table of a model's tensors. Loading checks files against it, and synthetic models
 * are written from it. */
#include "models/catalog.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"

typedef struct {
    bool present;
    int ne[3];            /* 0 beyond the last dimension */
    const char *name;     /* after "blk.N." */
    const char *ds4_name; /* where DIALECT_FLASH_DS4 differs */
} entry;

static entry look_up(const model_config *c, int layer, tensor_role role) {
    const layer_config *l = &c->layer[layer];
    const bool mtp = layer == c->layers, hc = c->streams > 1 && !mtp;
    const bool kda = l->mixer == MIXER_KDA, mla = !kda;
    const bool index = l->mixer == MIXER_MLA, pooled = index && c->index_pool > 1;
    const bool moe = l->moe;
    const int hidden = c->hidden, kda_width = c->kda_heads * KDA_DIM;
    const int ffn_width = moe ? c->shared_width : c->dense_width;
    const bool ffn = ffn_width > 0;

    /* clang-format off */
    const entry table[TENSOR_ROLES] = {
        [T_EMBEDDING]      = {true, {hidden, c->vocab}, "token_embd.weight", NULL},
        [T_OUTPUT_NORM]    = {true, {hidden}, "output_norm.weight", NULL},
        [T_OUTPUT]         = {true, {hidden, c->vocab}, "output.weight", NULL},

        [T_MIXER_NORM]     = {true, {hidden}, "attn_norm.weight", NULL},
        [T_MIXER_HC_FN]    = {hc, {c->streams * hidden, HC_GATES}, "hc_attn_fn.weight", NULL},
        [T_MIXER_HC_BASE]  = {hc, {HC_GATES}, "hc_attn_base.weight", NULL},
        [T_MIXER_HC_SCALE] = {hc, {3}, "hc_attn_scale.weight", NULL},
        [T_FFN_NORM]       = {true, {hidden}, "ffn_norm.weight", NULL},
        [T_FFN_HC_FN]      = {hc, {c->streams * hidden, HC_GATES}, "hc_ffn_fn.weight", NULL},
        [T_FFN_HC_BASE]    = {hc, {HC_GATES}, "hc_ffn_base.weight", NULL},
        [T_FFN_HC_SCALE]   = {hc, {3}, "hc_ffn_scale.weight", NULL},

        [T_KDA_Q]          = {kda, {hidden, kda_width}, "attn_q.weight", "kda_q.weight"},
        [T_KDA_K]          = {kda, {hidden, kda_width}, "attn_k.weight", "kda_k.weight"},
        [T_KDA_V]          = {kda, {hidden, kda_width}, "attn_v.weight", "kda_v.weight"},
        [T_KDA_Q_CONV]     = {kda, {KDA_TAPS, 1, kda_width}, "ssm_conv1d_q.weight", "kda_q_conv.weight"},
        [T_KDA_K_CONV]     = {kda, {KDA_TAPS, 1, kda_width}, "ssm_conv1d_k.weight", "kda_k_conv.weight"},
        [T_KDA_V_CONV]     = {kda, {KDA_TAPS, 1, kda_width}, "ssm_conv1d_v.weight", "kda_v_conv.weight"},
        [T_KDA_DECAY_A]    = {kda, {hidden, KDA_DIM}, "ssm_f_a.weight", "kda_f_a.weight"},
        [T_KDA_DECAY_B]    = {kda, {KDA_DIM, kda_width}, "ssm_f_b.weight", "kda_f_b.weight"},
        [T_KDA_DECAY_BIAS] = {kda, {kda_width}, "ssm_dt.bias", "kda_dt_bias.weight"},
        [T_KDA_DECAY_RATE] = {kda, {c->kda_heads}, "ssm_a", "kda_a_log.weight"},
        [T_KDA_BETA]       = {kda, {hidden, c->kda_heads}, "ssm_beta.weight", "kda_beta.weight"},
        [T_KDA_GATE_A]     = {kda, {hidden, KDA_DIM}, "ssm_g_a.weight", "kda_g_a.weight"},
        [T_KDA_GATE_B]     = {kda, {KDA_DIM, kda_width}, "ssm_g_b.weight", "kda_g_b.weight"},
        [T_KDA_NORM]       = {kda, {KDA_DIM}, "ssm_norm.weight", "kda_o_norm.weight"},
        [T_KDA_OUT]        = {kda, {kda_width, hidden}, "attn_output.weight", "kda_output.weight"},

        [T_MLA_Q_A]        = {mla, {hidden, c->q_rank}, "attn_q_a.weight", NULL},
        [T_MLA_Q_NORM]     = {mla, {c->q_rank}, "attn_q_a_norm.weight", NULL},
        [T_MLA_Q_B]        = {mla, {c->q_rank, c->heads * QK_DIM}, "attn_q_b.weight", NULL},
        [T_MLA_KV_A]       = {mla, {hidden, LATENT_DIM + c->rope_dims}, "attn_kv_a_mqa.weight", NULL},
        [T_MLA_KV_NORM]    = {mla, {LATENT_DIM}, "attn_kv_a_norm.weight", NULL},
        [T_MLA_K_B]        = {mla, {QK_DIM - c->rope_dims, LATENT_DIM, c->heads}, "attn_k_b.weight", NULL},
        [T_MLA_V_B]        = {mla, {LATENT_DIM, V_DIM, c->heads}, "attn_v_b.weight", NULL},
        [T_MLA_OUT]        = {mla, {c->heads * V_DIM, hidden}, "attn_output.weight", NULL},

        [T_INDEX_Q]           = {index, {c->q_rank, c->index_heads * INDEX_DIM}, "indexer.attn_q_b.weight", NULL},
        [T_INDEX_K]           = {index, {hidden, INDEX_DIM}, "indexer.attn_k.weight", NULL},
        [T_INDEX_K_NORM]      = {index, {INDEX_DIM}, "indexer.k_norm.weight", NULL},
        [T_INDEX_K_NORM_BIAS] = {index, {INDEX_DIM}, "indexer.k_norm.bias", NULL},
        [T_INDEX_WEIGHTS]     = {index, {hidden, c->index_heads}, "indexer.proj.weight", NULL},
        [T_INDEX_POOL_GATE]   = {pooled, {hidden, INDEX_DIM}, "indexer_compressor_gate.weight",
                                 "indexer.pool_gate.weight"},
        [T_INDEX_POOL_BIAS]   = {pooled, {INDEX_DIM, INDEX_POOL}, "indexer_compressor_ape.weight",
                                 "indexer.pool_ape.weight"},

        [T_FFN_GATE]     = {ffn, {hidden, ffn_width}, moe ? "ffn_gate_shexp.weight" : "ffn_gate.weight", NULL},
        [T_FFN_UP]       = {ffn, {hidden, ffn_width}, moe ? "ffn_up_shexp.weight" : "ffn_up.weight", NULL},
        [T_FFN_DOWN]     = {ffn, {ffn_width, hidden}, moe ? "ffn_down_shexp.weight" : "ffn_down.weight", NULL},
        [T_ROUTER]       = {moe, {hidden, c->experts}, "ffn_gate_inp.weight", NULL},
        [T_ROUTER_BIAS]  = {moe, {c->experts}, "exp_probs_b.bias", NULL},
        [T_EXPERTS_GATE] = {moe, {hidden, c->expert_width, c->experts}, "ffn_gate_exps.weight", NULL},
        [T_EXPERTS_UP]   = {moe, {hidden, c->expert_width, c->experts}, "ffn_up_exps.weight", NULL},
        [T_EXPERTS_DOWN] = {moe, {c->expert_width, hidden, c->experts}, "ffn_down_exps.weight", NULL},

        [T_MTP_PROJECTION]     = {mtp, {2 * hidden, hidden}, "nextn.eh_proj.weight", NULL},
        [T_MTP_EMBEDDING_NORM] = {mtp, {hidden}, "nextn.enorm.weight", NULL},
        [T_MTP_HIDDEN_NORM]    = {mtp, {hidden}, "nextn.hnorm.weight", NULL},
        [T_MTP_OUTPUT_NORM]    = {mtp, {hidden}, "nextn.shared_head_norm.weight", NULL},
    };
    /* clang-format on */
    return table[role];
}

/* What the earliest conversions of Flash called the pooling tensors. */
static const struct {
    tensor_role role;
    const char *name;
} former_names[] = {
    {T_INDEX_POOL_GATE, "indexer.kpool_gate.weight"},
    {T_INDEX_POOL_GATE, "indexer.kpool_gate"},
    {T_INDEX_POOL_BIAS, "indexer.kpool_ape.weight"},
    {T_INDEX_POOL_BIAS, "indexer.kpool_ape"},
};

bool catalog_describe(const model_config *config, int layer, tensor_role role, tensor_spec *out) {
    const bool global = role < FIRST_LAYER_ROLE;
    const entry e = look_up(config, global ? 0 : layer, role);
    const char *name = config->dialect == DIALECT_FLASH_DS4 && e.ds4_name ? e.ds4_name : e.name;
    *out = (tensor_spec){.ne = {1, 1, 1, 1}};
    if (global)
        snprintf(out->name, sizeof out->name, "%s", name);
    else
        snprintf(out->name, sizeof out->name, "blk.%d.%s", layer, name);
    for (size_t i = 0; i < COUNT_OF(e.ne) && e.ne[i] > 0; i++) out->ne[out->dims++] = (uint64_t)e.ne[i];
    return e.present;
}

typedef struct {
    char text[GGUF_MAX_DIMS * 24];
} shape_text;

static shape_text show_shape(const uint64_t *ne, int dims) {
    shape_text shape = {{0}};
    for (int i = 0, at = 0; i < dims; i++)
        at += snprintf(shape.text + at, sizeof shape.text - (size_t)at, "%s%" PRIu64, i ? " x " : "", ne[i]);
    return shape;
}

static sluice_status bind_role(const gguf_tensor **out, const model_config *config, const gguf *file,
                               int layer, tensor_role role, sluice_error *err) {
    tensor_spec spec;
    const bool wanted = catalog_describe(config, layer, role, &spec);
    const gguf_tensor *tensor = gguf_find_tensor(file, spec.name);
    if (!wanted && tensor && role == T_FFN_UP) /* leaving it out would give fluent, wrong text */
        return FAIL(err, SLUICE_E_FORMAT,
                    "%s: tensor %s is a shared expert, but expert_shared_count is 0 or missing",
                    gguf_shard_path(file, 0), spec.name);
    if (!wanted) return SLUICE_OK;

    for (size_t i = 0; !tensor && i < COUNT_OF(former_names); i++) {
        if (former_names[i].role != role) continue;
        char name[sizeof spec.name];
        snprintf(name, sizeof name, "blk.%d.%s", layer, former_names[i].name);
        tensor = gguf_find_tensor(file, name);
    }
    if (!tensor)
        return FAIL(err, SLUICE_E_FORMAT, "%s: tensor %s (%s) is missing", gguf_shard_path(file, 0),
                    spec.name, show_shape(spec.ne, spec.dims).text);
    if (memcmp(tensor->ne, spec.ne, sizeof spec.ne) != 0)
        return FAIL(err, SLUICE_E_FORMAT, "%s: tensor %s has shape %s, but the model's keys call for %s",
                    gguf_shard_path(file, tensor->shard), tensor->name,
                    show_shape(tensor->ne, tensor->dims).text, show_shape(spec.ne, spec.dims).text);
    *out = tensor;
    return SLUICE_OK;
}

sluice_status catalog_bind(model_catalog *catalog, const model_config *config, const gguf *file,
                           sluice_error *err) {
    memset(catalog, 0, sizeof *catalog);
    for (int role = 0; role < FIRST_LAYER_ROLE; role++)
        TRY(bind_role(&catalog->global[role], config, file, 0, (tensor_role)role, err));
    for (int layer = 0; layer < config->layers + config->mtp_layers; layer++)
        for (int role = FIRST_LAYER_ROLE; role < TENSOR_ROLES; role++)
            TRY(bind_role(&catalog->layer[layer][role], config, file, layer, (tensor_role)role, err));
    return SLUICE_OK;
}

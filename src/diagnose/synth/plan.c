/* plan.c - the models that can be imitated: their sizes, keys, block types and weight scales.
 * Names and shapes come from the catalog. */
#include "diagnose/synth/plan.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"

/* ---- Block types. These see only matrices; `layer` is DRAFT for the draft block. ---- */

enum { DRAFT = MAX_LAYERS };
typedef quant_type type_rule(int layer, tensor_role role);

static bool is_routed(tensor_role role) {
    return role == T_EXPERTS_GATE || role == T_EXPERTS_UP || role == T_EXPERTS_DOWN;
}

static quant_type flash_q2_k_xl(int layer, tensor_role role) {
    const bool finer = layer == 11; /* one layer has more bits throughout */
    switch (role) {
    case T_OUTPUT: return QUANT_Q4_K;
    case T_EMBEDDING:
    case T_KDA_Q:
    case T_KDA_OUT: return QUANT_Q5_K;
    case T_KDA_K:
    case T_KDA_V: return QUANT_Q6_K;
    case T_MLA_Q_A:
    case T_MLA_OUT:
    case T_FFN_GATE:
    case T_FFN_UP: return finer ? QUANT_Q6_K : QUANT_Q5_K;
    case T_FFN_DOWN: return finer ? QUANT_Q8_0 : QUANT_Q6_K;
    case T_EXPERTS_GATE:
    case T_EXPERTS_UP: return layer == DRAFT ? QUANT_Q2_K : finer ? QUANT_IQ3_XXS : QUANT_IQ2_XS;
    case T_EXPERTS_DOWN:
        if (layer == DRAFT) return QUANT_Q3_K;
        return finer || layer == 12 || layer == 44 ? QUANT_IQ4_XS : QUANT_IQ3_XXS;
    default: return QUANT_Q8_0;
    }
}

static quant_type dsa_iq2_xxs(int layer, tensor_role role) {
    return !is_routed(role) ? QUANT_Q8_0 : layer == DRAFT ? QUANT_Q2_K : QUANT_IQ2_XXS;
}

static quant_type dsa_q2_k(int layer, tensor_role role) {
    (void)layer;
    return is_routed(role) ? QUANT_Q2_K : QUANT_Q8_0;
}

/* Flash's dense types, and experts that change type from layer to layer. */
static quant_type tiny_mixture(int layer, tensor_role role) {
    static const quant_type gates[] = {QUANT_Q2_K, QUANT_IQ2_XS, QUANT_IQ2_XXS, QUANT_IQ2_XS, QUANT_IQ1_M};
    static const quant_type downs[] = {QUANT_Q3_K, QUANT_IQ3_XXS, QUANT_Q2_K, QUANT_IQ3_XXS, QUANT_IQ4_XS};
    if (!is_routed(role)) return flash_q2_k_xl(layer, role);
    const size_t turn = layer == DRAFT ? 0 : (size_t)layer % COUNT_OF(gates);
    return role == T_EXPERTS_DOWN ? downs[turn] : gates[turn];
}

/* ---- Sizes ---- */

typedef struct {
    model_family family;
    int layers, dense_layers, hidden, vocab, heads, q_rank, index_heads, top_tokens;
    int dense_width, expert_width, experts, experts_used;
} sizes;

/* clang-format off */
/*                                       layers    hidden       heads     indexer   widths       experts */
static const sizes flash      = {FAMILY_FLASH, 45, 3, 4096, 154880, 64, 1536, 32, 2048, 12288, 2048, 288, 8};
static const sizes dsa        = {FAMILY_DSA,   78, 3, 6144, 154880, 64, 2048, 32, 2048, 12288, 2048, 256, 8};
static const sizes tiny_flash = {FAMILY_FLASH,  5, 1,  256,   1024,  2,  256,  4,   32,   512,  256,   8, 2};
static const sizes tiny_dsa   = {FAMILY_DSA,    5, 1,  256,   1024,  2,  256,  4,   32,   512,  256,   8, 2};
/* clang-format on */

typedef struct {
    const char *name;
    const sizes *size;
    type_rule *matrix_type;
} preset;

static const preset presets[] = {
    {"GLM-5.3-Flash-UD-Q2_K_XL", &flash, flash_q2_k_xl},
    {"GLM-5.2-IQ2_XXS", &dsa, dsa_iq2_xxs},
    {"GLM-5.2-Q2_K", &dsa, dsa_q2_k},
    {"tiny-flash", &tiny_flash, tiny_mixture},
    {"tiny-glm52", &tiny_dsa, tiny_mixture},
};

const char *synth_name(int index) {
    return index >= 0 && (size_t)index < COUNT_OF(presets) ? presets[index].name : NULL;
}

static sluice_status find_preset(const preset **out, const char *name, sluice_error *err) {
    char known[256];
    for (size_t i = 0, at = 0; i < COUNT_OF(presets); i++) {
        *out = &presets[i];
        if (name && strcmp(name, presets[i].name) == 0) return SLUICE_OK;
        at += (size_t)snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "", presets[i].name);
    }
    return FAIL(err, SLUICE_E_ARGUMENT, "there is no model \"%.64s\" to imitate; choose one of %s",
                name ? name : "", known);
}

/* As in the published files, every glm-dsa layer has an indexer's tensors. Which of them run is left to
 * config_read(). */
static void make_config(model_config *c, const sizes *s, int layers) {
    const bool is_flash = s->family == FAMILY_FLASH;
    *c = (model_config){
        .family = s->family,
        .dialect = is_flash ? DIALECT_FLASH : DIALECT_DSA,
        .layers = layers,
        .mtp_layers = 1,
        .hidden = s->hidden,
        .vocab = s->vocab,
        .streams = is_flash ? HC_STREAMS : 1,
        .kda_heads = is_flash ? s->heads : 0,
        .heads = s->heads,
        .q_rank = s->q_rank,
        .rope_dims = is_flash ? 0 : ROPE_DIMS,
        .index_heads = s->index_heads,
        .index_top_tokens = s->top_tokens,
        .index_pool = is_flash ? INDEX_POOL : 1,
        .dense_width = s->dense_width,
        .expert_width = s->expert_width,
        .shared_width = s->expert_width,
        .experts = s->experts,
        .experts_used = s->experts_used,
    };
    for (int i = 0; i <= layers; i++) {
        c->layer[i].mixer = is_flash && i < layers && i % 4 != 3 ? MIXER_KDA : MIXER_MLA;
        c->layer[i].moe = i >= s->dense_layers || i == layers;
    }
}

/* ---- Keys ---- */

typedef struct {
    const char *key;
    gguf_kind kind;
    double value;
} number_key;

static void put_numbers(gguf_writer *w, const char *architecture, const number_key *keys, size_t count) {
    for (size_t i = 0; i < count; i++) {
        char name[96];
        snprintf(name, sizeof name, "%s.%s", architecture, keys[i].key);
        gguf_put_number(w, name, keys[i].kind, keys[i].value);
    }
}

static void put_flash_keys(gguf_writer *w, const model_config *c) {
    static const number_key keys[] = {
        {"attention.layer_norm_epsilon", GGUF_F32, 1e-6},
        {"attention.indexer.kpool", GGUF_U32, INDEX_POOL},
        {"attention.indexer.index_share_mtp", GGUF_BOOL, true},
        {"ssm.conv_kernel", GGUF_U32, KDA_TAPS},
        {"kda.head_dim", GGUF_U32, KDA_DIM},
        {"kda.gate_lower_bound", GGUF_F32, -5},
        {"hyper_connection.count", GGUF_U32, HC_STREAMS},
        {"hyper_connection.sinkhorn_iterations", GGUF_U32, 20},
        {"hyper_connection.epsilon", GGUF_F32, 1e-6},
    };
    static const char *const clamps[] = {"glm5-next.swiglu_clamp_exp", "glm5-next.swiglu_clamp_shexp"};
    const int blocks = c->layers + c->mtp_layers;
    put_numbers(w, "glm5-next", keys, COUNT_OF(keys));
    gguf_put_number(w, "glm5-next.expert_shared_feed_forward_length", GGUF_U32, c->shared_width);
    gguf_put_array(w, "glm5-next.attention.head_count_kv", GGUF_I32, (uint64_t)blocks);
    for (int i = 0; i < blocks; i++) gguf_push_number(w, c->layer[i].mixer != MIXER_KDA);
    for (size_t k = 0; k < COUNT_OF(clamps); k++) {
        gguf_put_array(w, clamps[k], GGUF_F32, (uint64_t)blocks);
        for (int i = 0; i < blocks; i++) gguf_push_number(w, 10);
    }
}

static void put_keys(gguf_writer *w, const model_config *c, const preset *like) {
    const char *architecture = c->family == FAMILY_FLASH ? "glm5-next" : "glm-dsa";
    char name[96];
    snprintf(name, sizeof name, "%s (random weights)", like->name);
    gguf_put_text(w, "general.architecture", architecture);
    gguf_put_text(w, "general.type", "model");
    gguf_put_text(w, "general.name", name);
    gguf_put_number(w, "general.quantization_version", GGUF_U32, 2);
    gguf_put_number(w, "general.sampling.temp", GGUF_F32, 1);
    gguf_put_number(w, "general.sampling.top_p", GGUF_F32, 0.95);
    gguf_put_number(w, SYNTH_KEY, GGUF_BOOL, true);

    const number_key keys[] = {
        {"block_count", GGUF_U32, c->layers + c->mtp_layers},
        {"nextn_predict_layers", GGUF_U32, c->mtp_layers},
        {"leading_dense_block_count", GGUF_U32, MIN_OF(like->size->dense_layers, c->layers)},
        {"context_length", GGUF_U32, 1 << 20},
        {"embedding_length", GGUF_U32, c->hidden},
        {"vocab_size", GGUF_U32, c->vocab},
        {"feed_forward_length", GGUF_U32, c->dense_width},
        {"rope.dimension_count", GGUF_U32, c->rope_dims},
        {"attention.head_count", GGUF_U32, c->heads},
        {"attention.layer_norm_rms_epsilon", GGUF_F32, 1e-5},
        {"attention.q_lora_rank", GGUF_U32, c->q_rank},
        {"attention.kv_lora_rank", GGUF_U32, LATENT_DIM},
        {"attention.key_length", GGUF_U32, LATENT_DIM + c->rope_dims},
        {"attention.value_length", GGUF_U32, LATENT_DIM},
        {"attention.key_length_mla", GGUF_U32, QK_DIM},
        {"attention.value_length_mla", GGUF_U32, V_DIM},
        {"attention.indexer.head_count", GGUF_U32, c->index_heads},
        {"attention.indexer.key_length", GGUF_U32, INDEX_DIM},
        {"attention.indexer.top_k", GGUF_U32, c->index_top_tokens},
        {"expert_count", GGUF_U32, c->experts},
        {"expert_used_count", GGUF_U32, c->experts_used},
        {"expert_shared_count", GGUF_U32, 1},
        {"expert_feed_forward_length", GGUF_U32, c->expert_width},
        {"expert_group_count", GGUF_U32, 1},
        {"expert_group_used_count", GGUF_U32, 1},
        {"expert_gating_func", GGUF_U32, 2},
        {"expert_weights_scale", GGUF_F32, 2.5},
        {"expert_weights_norm", GGUF_BOOL, true},
    };
    put_numbers(w, architecture, keys, COUNT_OF(keys));
    if (c->family == FAMILY_FLASH) {
        put_flash_keys(w, c);
    } else {
        gguf_put_number(w, "glm-dsa.attention.head_count_kv", GGUF_U32, 1);
        gguf_put_number(w, "glm-dsa.rope.freq_base", GGUF_F32, 8e6);
    }
    synth_put_vocabulary(w, c->vocab, c->family);
}

/* ---- Tensors ---- */

static bool stays_f32(const synth_tensor *t) {
    const bool convolution = t->role == T_KDA_Q_CONV || t->role == T_KDA_K_CONV || t->role == T_KDA_V_CONV;
    return t->spec.dims == 1 || convolution || t->role == T_ROUTER || t->role == T_INDEX_WEIGHTS ||
           t->role == T_INDEX_POOL_BIAS;
}

static void distribute(synth_tensor *t, float mean, float deviation) {
    t->mean = mean;
    t->deviation = deviation;
}

/* A matrix keeps the size of its input, but one that writes to the residual has a quarter of that gain.
 * With larger branches, every token drifts towards the same state and picks the same experts. */
static void choose_distribution(synth_tensor *t) {
    const float unit_gain = 1 / sqrtf((float)t->spec.ne[0]);
    switch (t->role) {
    case T_EMBEDDING: distribute(t, 0, 1); break;
    case T_KDA_OUT:
    case T_MLA_OUT:
    case T_FFN_DOWN:
    case T_EXPERTS_DOWN: distribute(t, 0, unit_gain / 4); break;
    case T_MIXER_HC_BASE:
    case T_FFN_HC_BASE:
    case T_INDEX_POOL_BIAS: distribute(t, 0, 0.5f); break;
    case T_MIXER_HC_SCALE:
    case T_FFN_HC_SCALE: distribute(t, 0.5f, 0.1f); break;
    case T_KDA_DECAY_RATE: distribute(t, -1, 0.2f); break;
    case T_KDA_DECAY_BIAS:
        distribute(t, -4, 1);
        break; /* channels remember for a few to hundreds of tokens */
    case T_INDEX_K_NORM_BIAS: distribute(t, 0, 0.05f); break;
    case T_ROUTER_BIAS: distribute(t, 0, 0.005f); break;
    default:
        if (t->spec.dims == 1)
            distribute(t, 1, 0.05f); /* the norms */
        else
            distribute(t, 0, unit_gain);
    }
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const synth_tensor *)left)->spec.name, ((const synth_tensor *)right)->spec.name);
}

/* Adds roles [first, end) of one layer, in the order of their names, as published files have them. */
static void list_tensors(synth_plan *plan, const preset *like, int layer, int first, int end) {
    const size_t start = plan->tensor_count;
    for (int role = first; role < end; role++) {
        synth_tensor t = {.role = (tensor_role)role, .layer = layer, .type = QUANT_F32};
        if (!catalog_describe(&plan->config, layer, t.role, &t.spec)) continue;
        if (!stays_f32(&t)) t.type = like->matrix_type(layer == plan->config.layers ? DRAFT : layer, t.role);
        choose_distribution(&t);
        plan->tensors[plan->tensor_count++] = t;
    }
    qsort(plan->tensors + start, plan->tensor_count - start, sizeof *plan->tensors, compare_names);
}

/* The earlier tensor whose bytes `t` takes: its counterpart among the first `fold` MoE layers or, if that
 * has another type, the first one of the right type. NULL if it needs its own. A role has only one shape. */
static const synth_tensor *find_owner(const synth_plan *plan, const synth_tensor *t, int first_moe,
                                      int fold) {
    if (fold == 0 || !is_routed(t->role) || t->layer - first_moe < fold) return NULL;
    const synth_tensor *first = NULL;
    for (const synth_tensor *other = plan->tensors; other < t; other++) {
        if (other->role != t->role || other->type != t->type || other->folded) continue;
        if ((t->layer - other->layer) % fold == 0) return other;
        if (!first) first = other;
    }
    return first;
}

sluice_status synth_plan_make(synth_plan *plan, const synth_options *options, sluice_error *err) {
    memset(plan, 0, sizeof *plan);
    const preset *like;
    TRY(find_preset(&like, options->like, err));
    if (options->layers < 0 || options->layers > like->size->layers)
        return FAIL(err, SLUICE_E_ARGUMENT, "cannot keep %d layers of %s, which has %d", options->layers,
                    like->name, like->size->layers);
    if (options->fold < 0) return FAIL(err, SLUICE_E_ARGUMENT, "cannot fold into %d layers", options->fold);
    const int layers = options->layers ? options->layers : like->size->layers;
    make_config(&plan->config, like->size, layers);
    put_keys(&plan->header, &plan->config, like);

    plan->tensors = calloc(((size_t)layers + 1) * TENSOR_ROLES, sizeof *plan->tensors);
    if (!plan->tensors)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for the tensor table of %s", like->name);
    list_tensors(plan, like, 0, 0, FIRST_LAYER_ROLE);
    for (int layer = 0; layer <= layers; layer++)
        list_tensors(plan, like, layer, FIRST_LAYER_ROLE, TENSOR_ROLES);

    for (size_t i = 0; i < plan->tensor_count; i++) {
        synth_tensor *t = &plan->tensors[i];
        const synth_tensor *owner = find_owner(plan, t, like->size->dense_layers, options->fold);
        t->folded = owner != NULL;
        if (owner) {
            t->offset = owner->offset;
            gguf_put_tensor_at(&plan->header, t->spec.name, t->type, t->spec.dims, t->spec.ne, t->offset);
        } else {
            t->offset = gguf_put_tensor(&plan->header, t->spec.name, t->type, t->spec.dims, t->spec.ne);
        }
    }
    return SLUICE_OK;
}

void synth_plan_free(synth_plan *plan) {
    gguf_writer_free(&plan->header);
    free(plan->tensors);
    plan->tensors = NULL;
}

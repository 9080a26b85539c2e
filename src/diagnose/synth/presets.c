/* presets.c - the models that can be imitated: their sizes, keys, block types and weight scales. Names and
 * shapes come from the layers. */
#include "diagnose/synth/presets.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

/* ---- Tensors */

typedef struct {
    const char *name, *other_name;
    quant_type type, finer_type; /* in Flash's UD-Q2_K_XL; F32 in every preset, where it is that there */
    float mean, deviation; /* a matrix's deviation is a share of the one that keeps the size of its input */
    bool is_matrix;
    const layer_kind *kind; /* where the name is not enough */
} recipe;

#define NORM(tensor)                                                                                         \
    { tensor, .type = QUANT_F32, .mean = 1, .deviation = 0.05f }
#define VALUES(tensor, m, d)                                                                                 \
    { tensor, .type = QUANT_F32, .mean = (m), .deviation = (d) }
#define MATRIX(tensor, T)                                                                                    \
    { tensor, NULL, QUANT_##T, QUANT_##T, .deviation = 1, .is_matrix = true }

/* A matrix that writes to the residual has a quarter of the gain. With larger branches, every token drifts
 * towards the same state and is routed to the same experts. A row's place here seeds its tensor's values. */
/* clang-format off */
static const recipe RECIPES[] = {
    {"token_embd.weight", NULL, QUANT_Q5_K, QUANT_Q5_K, .deviation = 1},
    NORM("output_norm.weight"), MATRIX("output.weight", Q4_K),

    NORM("attn_norm.weight"), MATRIX("hc_attn_fn.weight", Q8_0),
    VALUES("hc_attn_base.weight", 0, 0.5f), VALUES("hc_attn_scale.weight", 0.5f, 0.1f),
    NORM("ffn_norm.weight"), MATRIX("hc_ffn_fn.weight", Q8_0),
    VALUES("hc_ffn_base.weight", 0, 0.5f), VALUES("hc_ffn_scale.weight", 0.5f, 0.1f),

    MATRIX("attn_q.weight", Q5_K), MATRIX("attn_k.weight", Q6_K), MATRIX("attn_v.weight", Q6_K),
    MATRIX("ssm_conv1d_q.weight", F32), MATRIX("ssm_conv1d_k.weight", F32), MATRIX("ssm_conv1d_v.weight", F32),
    MATRIX("ssm_f_a.weight", Q8_0), MATRIX("ssm_f_b.weight", Q8_0),
    VALUES("ssm_dt.bias", -4, 1), /* channels remember for a few to hundreds of tokens */
    VALUES("ssm_a", -1, 0.2f), MATRIX("ssm_beta.weight", Q8_0),
    MATRIX("ssm_g_a.weight", Q8_0), MATRIX("ssm_g_b.weight", Q8_0), NORM("ssm_norm.weight"),
    {"attn_output.weight", NULL, QUANT_Q5_K, QUANT_Q5_K, 0, 0.25f, true, &KDA_KIND},

    {"attn_q_a.weight", NULL, QUANT_Q5_K, QUANT_Q6_K, 0, 1, true, NULL},
    NORM("attn_q_a_norm.weight"), MATRIX("attn_q_b.weight", Q8_0),
    MATRIX("attn_kv_a_mqa.weight", Q8_0), NORM("attn_kv_a_norm.weight"),
    MATRIX("attn_k_b.weight", Q8_0), MATRIX("attn_v_b.weight", Q8_0),
    {"attn_output.weight", NULL, QUANT_Q5_K, QUANT_Q6_K, 0, 0.25f, true, &MLA_KIND},
    MATRIX("indexer.attn_q_b.weight", Q8_0), MATRIX("indexer.attn_k.weight", Q8_0),
    NORM("indexer.k_norm.weight"), VALUES("indexer.k_norm.bias", 0, 0.05f), MATRIX("indexer.proj.weight", F32),
    MATRIX("indexer_compressor_gate.weight", Q8_0), VALUES("indexer_compressor_ape.weight", 0, 0.5f),

    {"ffn_gate.weight", "ffn_gate_shexp.weight", QUANT_Q5_K, QUANT_Q6_K, 0, 1, true, NULL},
    {"ffn_up.weight", "ffn_up_shexp.weight", QUANT_Q5_K, QUANT_Q6_K, 0, 1, true, NULL},
    {"ffn_down.weight", "ffn_down_shexp.weight", QUANT_Q6_K, QUANT_Q8_0, 0, 0.25f, true, NULL},
    MATRIX("ffn_gate_inp.weight", F32), VALUES("exp_probs_b.bias", 0, 0.005f),
    {"ffn_gate_exps.weight", NULL, QUANT_IQ2_XS, QUANT_IQ3_XXS, 0, 1, true, NULL},
    {"ffn_up_exps.weight", NULL, QUANT_IQ2_XS, QUANT_IQ3_XXS, 0, 1, true, NULL},
    {"ffn_down_exps.weight", NULL, QUANT_IQ3_XXS, QUANT_IQ4_XS, 0, 0.25f, true, NULL},

    MATRIX("nextn.eh_proj.weight", Q8_0), NORM("nextn.enorm.weight"), NORM("nextn.hnorm.weight"),
    NORM("nextn.shared_head_norm.weight"),
};
/* clang-format on */

static const recipe *find_recipe(const sublayer *s, const char *name) {
    const recipe *r = RECIPES;
    while ((strcmp(r->name, name) != 0 && !(r->other_name && strcmp(r->other_name, name) == 0)) ||
           (r->kind && r->kind != s->kind))
        r++;
    return r;
}

/* ---- Block types. These see no tensor that stays F32. `layer` is DRAFT for the draft layer, and `part` is
 * an expert's, or DENSE. */

enum { DRAFT = MAX_LAYERS, DENSE = -1 };
typedef quant_type type_rule(const recipe *r, int layer, int part);

static quant_type flash_q2_k_xl(const recipe *r, int layer, int part) {
    if (layer == DRAFT && part != DENSE) return part == EXPERT_DOWN ? QUANT_Q3_K : QUANT_Q2_K;
    const bool finer = layer == 11 || (part == EXPERT_DOWN && (layer == 12 || layer == 44));
    return finer ? r->finer_type : r->type;
}

static quant_type dsa_iq2_xxs(const recipe *r, int layer, int part) {
    (void)r;
    return part == DENSE ? QUANT_Q8_0 : layer == DRAFT ? QUANT_Q2_K : QUANT_IQ2_XXS;
}

static quant_type dsa_q2_k(const recipe *r, int layer, int part) {
    (void)r, (void)layer;
    return part == DENSE ? QUANT_Q8_0 : QUANT_Q2_K;
}

/* Flash's dense types, and experts that change type from layer to layer. */
static quant_type tiny_mixture(const recipe *r, int layer, int part) {
    static const quant_type gates[] = {QUANT_Q2_K, QUANT_IQ2_XS, QUANT_IQ2_XXS, QUANT_IQ2_XS, QUANT_IQ1_M};
    static const quant_type downs[] = {QUANT_Q3_K, QUANT_IQ3_XXS, QUANT_Q2_K, QUANT_IQ3_XXS, QUANT_IQ4_XS};
    if (part == DENSE) return flash_q2_k_xl(r, layer, part);
    const size_t turn = layer == DRAFT ? 0 : (size_t)layer % COUNT_OF(gates);
    return part == EXPERT_DOWN ? downs[turn] : gates[turn];
}

/* ---- Sizes ---- */

typedef struct {
    bool is_flash; /* otherwise of the glm-dsa family */
    int layers, dense_layers, hidden, vocab, heads, q_rank, index_heads, top_tokens;
    int dense_width, expert_width, experts, experts_used;
} sizes;

/* clang-format off */
/*                                layers    hidden       heads     indexer   widths       experts */
static const sizes flash      = {true,  45, 3, 4096, 154880, 64, 1536, 32, 2048, 12288, 2048, 288, 8};
static const sizes dsa        = {false, 78, 3, 6144, 154880, 64, 2048, 32, 2048, 12288, 2048, 256, 8};
static const sizes tiny_flash = {true,   5, 1,  256,   1024,  2,  256,  4,   32,   512,  256,   8, 2};
static const sizes tiny_dsa   = {false,  5, 1,  256,   1024,  2,  256,  4,   32,   512,  256,   8, 2};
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

const char *sluice_synth_name(size_t index) {
    return index < COUNT_OF(presets) ? presets[index].name : synth_tower_name(index - COUNT_OF(presets));
}

static sluice_status find_preset(size_t *index, const char *name, sluice_error *err) {
    char known[256];
    for (size_t i = 0, at = 0; sluice_synth_name(i); i++) {
        *index = i;
        if (name && strcmp(name, sluice_synth_name(i)) == 0) return SLUICE_OK;
        at += (size_t)snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "", sluice_synth_name(i));
    }
    return FAIL(err, SLUICE_E_ARGUMENT, "there is no model \"%.64s\" to imitate; choose one of %s",
                name ? name : "", known);
}

enum { SINKHORN_ITERATIONS = 20 };

static bool attends(const sizes *s, int layer, int layers) {
    return !s->is_flash || layer == layers || layer % 4 == 3;
}

static int rope_dims(const sizes *s) {
    return s->is_flash ? 0 : ROPE_DIMS;
}

/* As in the published files, every glm-dsa layer has an indexer's tensors. Which of them run is left to
 * config_read(). */
static void make_config(model_config *c, const sizes *s, int layers) {
    c->layers = layers;
    c->draft_layers = 1;
    c->hidden = s->hidden;
    c->vocab = s->vocab;
    c->streams = s->is_flash ? HC_STREAMS : 1;
    c->experts = s->experts;
    c->experts_used = s->experts_used;
    c->expert_width = s->expert_width;
    const mhc_config mhc = {.sinkhorn_iterations = s->is_flash ? SINKHORN_ITERATIONS : 0};
    const sublayer kda = {.kind = &KDA_KIND, .kda = {.heads = s->heads}};
    const sublayer mla = {.kind = &MLA_KIND,
                          .mla = {.heads = s->heads,
                                  .q_rank = s->q_rank,
                                  .rope_dims = rope_dims(s),
                                  .index_heads = s->index_heads,
                                  .index_pool = s->is_flash ? INDEX_POOL : 1}};
    const sublayer dense = {.kind = &DENSE_KIND, .feed_forward = {.width = s->dense_width}};
    const sublayer mixture = {.kind = &MOE_KIND, .feed_forward = {.width = s->expert_width}};

    config_add_embedding(c);
    for (int i = 0; i < layers; i++)
        config_add_layer(c, mhc, attends(s, i, layers) ? mla : kda, i < s->dense_layers ? dense : mixture);
    config_add_head(c);
    config_add_draft_layer(c, mla, mixture);
}

/* ---- Keys ---- */

void synth_put_numbers(gguf_writer *w, const char *architecture, const number_key *keys, size_t count) {
    for (size_t i = 0; i < count; i++) {
        char name[96];
        snprintf(name, sizeof name, "%s.%s", architecture, keys[i].key);
        gguf_put_number(w, name, keys[i].kind, keys[i].value);
    }
}

static void put_flash_keys(gguf_writer *w, const model_config *c, const sizes *s) {
    static const number_key keys[] = {
        {"attention.layer_norm_epsilon", GGUF_F32, 1e-6},
        {"attention.indexer.kpool", GGUF_U32, INDEX_POOL},
        {"attention.indexer.index_share_mtp", GGUF_BOOL, true},
        {"ssm.conv_kernel", GGUF_U32, KDA_TAPS},
        {"kda.head_dim", GGUF_U32, KDA_DIM},
        {"kda.gate_lower_bound", GGUF_F32, -5},
        {"hyper_connection.count", GGUF_U32, HC_STREAMS},
        {"hyper_connection.sinkhorn_iterations", GGUF_U32, SINKHORN_ITERATIONS},
        {"hyper_connection.epsilon", GGUF_F32, 1e-6},
    };
    static const char *const clamps[] = {"glm5-next.swiglu_clamp_exp", "glm5-next.swiglu_clamp_shexp"};
    const int blocks = c->layers + c->draft_layers;
    synth_put_numbers(w, "glm5-next", keys, COUNT_OF(keys));
    gguf_put_number(w, "glm5-next.expert_shared_feed_forward_length", GGUF_U32, c->expert_width);
    gguf_put_array(w, "glm5-next.attention.head_count_kv", GGUF_I32, (uint64_t)blocks);
    for (int i = 0; i < blocks; i++) gguf_push_number(w, attends(s, i, c->layers));
    for (size_t k = 0; k < COUNT_OF(clamps); k++) {
        gguf_put_array(w, clamps[k], GGUF_F32, (uint64_t)blocks);
        for (int i = 0; i < blocks; i++) gguf_push_number(w, 10);
    }
}

static void put_keys(gguf_writer *w, const model_config *c, const preset *like) {
    const sizes *s = like->size;
    const char *architecture = s->is_flash ? "glm5-next" : "glm-dsa";
    char name[96];
    snprintf(name, sizeof name, "%s (random weights)", like->name);
    gguf_put_text(w, "general.architecture", architecture);
    gguf_put_text(w, "general.type", "model");
    gguf_put_text(w, "general.name", name);
    gguf_put_number(w, "general.quantization_version", GGUF_U32, 2);
    gguf_put_number(w, "general.sampling.temp", GGUF_F32, 1);
    gguf_put_number(w, "general.sampling.top_p", GGUF_F32, 0.95);
    gguf_put_number(w, SYNTHETIC_KEY, GGUF_BOOL, true);

    const number_key keys[] = {
        {"block_count", GGUF_U32, c->layers + c->draft_layers},
        {"nextn_predict_layers", GGUF_U32, c->draft_layers},
        {"leading_dense_block_count", GGUF_U32, MIN_OF(s->dense_layers, c->layers)},
        {"context_length", GGUF_U32, 1 << 20},
        {"embedding_length", GGUF_U32, c->hidden},
        {"vocab_size", GGUF_U32, c->vocab},
        {"feed_forward_length", GGUF_U32, s->dense_width},
        {"rope.dimension_count", GGUF_U32, rope_dims(s)},
        {"attention.head_count", GGUF_U32, s->heads},
        {"attention.layer_norm_rms_epsilon", GGUF_F32, 1e-5},
        {"attention.q_lora_rank", GGUF_U32, s->q_rank},
        {"attention.kv_lora_rank", GGUF_U32, LATENT_DIM},
        {"attention.key_length", GGUF_U32, LATENT_DIM + rope_dims(s)},
        {"attention.value_length", GGUF_U32, LATENT_DIM},
        {"attention.key_length_mla", GGUF_U32, QK_DIM},
        {"attention.value_length_mla", GGUF_U32, V_DIM},
        {"attention.indexer.head_count", GGUF_U32, s->index_heads},
        {"attention.indexer.key_length", GGUF_U32, INDEX_DIM},
        {"attention.indexer.top_k", GGUF_U32, s->top_tokens},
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
    synth_put_numbers(w, architecture, keys, COUNT_OF(keys));
    if (s->is_flash) {
        put_flash_keys(w, c, s);
    } else {
        gguf_put_number(w, "glm-dsa.attention.head_count_kv", GGUF_U32, 1);
        gguf_put_number(w, "glm-dsa.rope.freq_base", GGUF_F32, 8e6);
    }
    synth_put_vocabulary(w, c->vocab, !s->is_flash);
}

/* ---- The tensor table */

static int compare_names(const void *left, const void *right) {
    const synth_tensor *a = left, *b = right;
    return a->layer != b->layer ? a->layer - b->layer : strcmp(a->spec.name, b->spec.name);
}

static void list_tensors(synth_plan *plan, const preset *like, const sublayer *s) {
    const tensor_specs specs = sublayer_tensors(&plan->config, s);
    for (int i = 0, parts = 0; i < MAX_KIND_TENSORS; i++) {
        if (!specs.of[i].name) continue;
        const recipe *r = find_recipe(s, specs.of[i].name);
        synth_tensor *t = &plan->tensors[plan->tensor_count++];
        *t = (synth_tensor){.spec = tensor_as_stored(&plan->config, s, &specs.of[i]),
                            .seed = MAX_OF(s->layer, 0) * COUNT_OF(RECIPES) + (r - RECIPES),
                            .layer = s->layer,
                            .recipe = (int)(r - RECIPES),
                            .routed = specs.of[i].form == WEIGHT_EXPERTS,
                            .type = QUANT_F32,
                            .mean = r->mean};
        t->deviation = r->is_matrix ? 1 / sqrtf((float)t->spec.ne[0]) * r->deviation : r->deviation;
        if (r->type != QUANT_F32)
            t->type = like->matrix_type(r, s->layer == plan->config.layers ? DRAFT : s->layer,
                                        t->routed ? parts++ : DENSE);
    }
}

/* The earlier tensor whose bytes `t` takes: its counterpart among the first `fold` MoE layers or, if that has
 * another type, the first one of the right type. NULL if it needs its own. */
static const synth_tensor *find_owner(const synth_plan *plan, const synth_tensor *t, int first_moe,
                                      int fold) {
    if (fold == 0 || !t->routed || t->layer - first_moe < fold) return NULL;
    const synth_tensor *first = NULL;
    for (const synth_tensor *other = plan->tensors; other < t; other++) {
        if (other->recipe != t->recipe || other->type != t->type || other->folded) continue;
        if ((t->layer - other->layer) % fold == 0) return other;
        if (!first) first = other;
    }
    return first;
}

sluice_status synth_plan_make(synth_plan *plan, const sluice_synth_options *options, sluice_error *err) {
    memset(plan, 0, sizeof *plan);
    size_t index = 0;
    TRY(find_preset(&index, options->like, err));
    if (index >= COUNT_OF(presets))
        return synth_plan_tower(plan, index - COUNT_OF(presets), options->layers, err);
    const preset *like = &presets[index];
    if (options->layers < 0 || options->layers > like->size->layers)
        return FAIL(err, SLUICE_E_ARGUMENT, "cannot keep %d layers of %s, which has %d", options->layers,
                    like->name, like->size->layers);
    if (options->fold < 0) return FAIL(err, SLUICE_E_ARGUMENT, "cannot fold into %d layers", options->fold);
    const int layers = options->layers ? options->layers : like->size->layers;
    make_config(&plan->config, like->size, layers);
    put_keys(&plan->header, &plan->config, like);

    plan->tensors = calloc((size_t)plan->config.sublayers * MAX_KIND_TENSORS, sizeof *plan->tensors);
    if (!plan->tensors)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for the tensor table of %s", like->name);
    for (int i = 0; i < plan->config.sublayers; i++) list_tensors(plan, like, &plan->config.sublayer[i]);
    qsort(plan->tensors, plan->tensor_count, sizeof *plan->tensors,
          compare_names); /* as published files have them */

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

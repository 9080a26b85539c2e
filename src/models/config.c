/* config.c - turns the keys of each dialect into one model_config.
 * A key that would change the arithmetic is either obeyed or refused, never passed over. */
#include "models/config.h"

#include <float.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/arith.h"

enum {
    REQUIRED = -1, /* in place of a default */
    GATING_SIGMOID = 2,
    MAX_SINKHORN_ITERATIONS = 1000,
    SHARING_CONTEXT = 1 << 20 /* see owns_indexer() */
};

/* The first failure sticks, and later reads give harmless values, so that the code below can read like a
 * list of keys. Keys are named without the architecture's prefix. */
typedef struct {
    const gguf *file;
    char architecture[48];
    sluice_status status;
    sluice_error *err;
} reader;

static const gguf_value *find(const reader *r, const char *key) {
    char name[128];
    snprintf(name, sizeof name, "%s.%s", r->architecture, key);
    return gguf_find(r->file, name);
}

static bool block_has(const reader *r, int block, const char *tensor) {
    char name[64];
    snprintf(name, sizeof name, "blk.%d.%s", block, tensor);
    return gguf_find_tensor(r->file, name) != NULL;
}

__attribute__((format(printf, 4, 5))) static void refuse(reader *r, sluice_status status, const char *key,
                                                         const char *format, ...) {
    if (r->status != SLUICE_OK) return;
    char reason[256];
    va_list args;
    va_start(args, format);
    vsnprintf(reason, sizeof reason, format, args);
    va_end(args);
    r->status = FAIL(r->err, status, "key %s.%s %s", r->architecture, key, reason);
}

/* A string from the file, cut short and made safe to print. False if the value is no string. */
static bool copy_text(const gguf_value *value, char *out, size_t capacity) {
    gguf_string text = {0};
    const bool found = gguf_text(value, 0, &text);
    const size_t size = MIN_OF(text.size, capacity - 1);
    for (size_t i = 0; i < size; i++)
        out[i] = (char)(text.data[i] >= ' ' && text.data[i] <= '~' ? text.data[i] : '?');
    out[size] = 0;
    return found;
}

/* ---- Single values ---- */

static int integer(reader *r, const char *key, int least, int most, int fallback) {
    const gguf_value *value = find(r, key);
    int64_t number;
    if (!value && fallback != REQUIRED) return fallback;
    if (!value)
        refuse(r, SLUICE_E_FORMAT, key, "is missing");
    else if (gguf_is_array(value) || !gguf_integer(value, 0, &number))
        refuse(r, SLUICE_E_FORMAT, key, "is not an integer");
    else if (number >= least && number <= most)
        return (int)number;
    else if (least == most)
        refuse(r, SLUICE_E_UNSUPPORTED, key, "is %" PRId64 ", but Sluice runs only %d", number, least);
    else
        refuse(r, SLUICE_E_UNSUPPORTED, key, "is %" PRId64 ", but Sluice runs only %d to %d", number, least,
               most);
    return least;
}

static int require(reader *r, const char *key, int only) {
    return integer(r, key, only, only, REQUIRED);
}

static void require_if_present(reader *r, const char *key, int only) {
    integer(r, key, only, only, only);
}

static int multiple(reader *r, const char *key, int step, int most) {
    const int number = integer(r, key, step, most, REQUIRED);
    if (number % step != 0)
        refuse(r, SLUICE_E_UNSUPPORTED, key, "is %d, but Sluice runs only multiples of %d", number, step);
    return number;
}

/* A finite number other than 0, with the given sign. */
static float real(reader *r, const char *key, int sign, float fallback) {
    const gguf_value *value = find(r, key);
    double number;
    if (!value && fallback != REQUIRED) return fallback;
    if (!value)
        refuse(r, SLUICE_E_FORMAT, key, "is missing");
    else if (gguf_is_array(value) || !gguf_float(value, 0, &number))
        refuse(r, SLUICE_E_FORMAT, key, "is not a number");
    else if (sign * number >= FLT_MIN && sign * number <= FLT_MAX)
        return (float)number;
    else
        refuse(r, SLUICE_E_FORMAT, key, "is %g, but must be finite and %s", number,
               sign > 0 ? "positive" : "negative");
    return (float)sign;
}

/* ---- Values that may differ by block ----
 * One number serves every block. An array covers the trunk, and may leave out the draft block, which
 * then follows the last layer. */

static double block_value(reader *r, const char *key, int layers, int block) {
    const gguf_value *value = find(r, key);
    const size_t length = gguf_length(value);
    double number;
    if (!value)
        refuse(r, SLUICE_E_FORMAT, key, "is missing");
    else if (gguf_is_array(value) && length != (size_t)layers && length != (size_t)layers + 1)
        refuse(r, SLUICE_E_FORMAT, key, "has %zu entries, but the model has %d layers", length, layers);
    else if (!gguf_float(value, MIN_OF((size_t)block, length - 1), &number))
        refuse(r, SLUICE_E_FORMAT, key, "does not hold numbers");
    else
        return number;
    return 1;
}

static bool block_flag(reader *r, const char *key, int layers, int block) {
    const double flag = block_value(r, key, layers, block);
    if (flag != 0 && flag != 1)
        refuse(r, SLUICE_E_UNSUPPORTED, key, "is %g for block %d, but Sluice runs only 0 or 1", flag, block);
    return flag != 0;
}

/* Files write "no limit" as 0. */
static float block_clamp(reader *r, const char *key, int layers, int block) {
    const double limit = block_value(r, key, layers, block);
    if (!(limit >= 0))
        refuse(r, SLUICE_E_FORMAT, key, "is %g for block %d, but must be 0 or more", limit, block);
    return limit >= FLT_MIN && limit <= FLT_MAX ? (float)limit : INFINITY;
}

/* ---- The parts of a model ---- */

static sluice_status read_dialect(reader *r, model_config *c) {
    const char *name = r->architecture;
    if (!copy_text(gguf_find(r->file, "general.architecture"), r->architecture, sizeof r->architecture))
        return FAIL(r->err, SLUICE_E_FORMAT, "key general.architecture is missing or is not a string");
    if (strcmp(name, "glm-dsa") == 0) {
        c->family = FAMILY_DSA;
        c->dialect = DIALECT_DSA;
    } else if (strcmp(name, "glm5-next") == 0 || strcmp(name, "glm5next") == 0) {
        c->family = FAMILY_FLASH;
        c->dialect = find(r, "layer_types") && !find(r, "kda.head_dim") ? DIALECT_FLASH_DS4 : DIALECT_FLASH;
    } else if (strcmp(name, "clip") == 0) {
        return FAIL(
            r->err, SLUICE_E_UNSUPPORTED,
            "this is a vision encoder (an mmproj file, architecture \"clip\"); name the language model's "
            "file instead, which needs no encoder for text");
    } else {
        return FAIL(
            r->err, SLUICE_E_UNSUPPORTED,
            "the architecture is \"%s\", but Sluice runs only GLM-5.3-Flash (glm5-next, glm5next) and "
            "GLM-5.2 or 5.3 (glm-dsa)",
            name);
    }
    return SLUICE_OK;
}

static void read_trunk(reader *r, model_config *c) {
    c->mtp_layers = integer(r, "nextn_predict_layers", 0, 1, 0);
    c->layers = integer(r, "block_count", 1 + c->mtp_layers, MAX_LAYERS, REQUIRED) - c->mtp_layers;
    const int stated = integer(r, "trunk_block_count", 0, INT_MAX, c->layers);
    if (stated != c->layers)
        refuse(r, SLUICE_E_FORMAT, "trunk_block_count", "is %d, but block_count leaves %d", stated,
               c->layers);
    if (block_has(r, c->layers - 1, "nextn.eh_proj.weight"))
        refuse(r, SLUICE_E_FORMAT, "nextn_predict_layers", "is %d, which would run draft block %d as a layer",
               c->mtp_layers, c->layers - 1);
    /* The draft block is sometimes stripped from a file whose keys still count it. */
    if (!block_has(r, c->layers, "nextn.eh_proj.weight") && !block_has(r, c->layers, "attn_norm.weight"))
        c->mtp_layers = 0;

    const size_t tokens = gguf_length(gguf_find(r->file, "tokenizer.ggml.tokens"));
    c->vocab =
        integer(r, "vocab_size", 1, MAX_VOCAB, tokens >= 1 && tokens <= MAX_VOCAB ? (int)tokens : REQUIRED);
    c->hidden = multiple(r, "embedding_length", WIDTH_STEP, MAX_HIDDEN);
    c->max_context = integer(r, "context_length", 1, MAX_CONTEXT, REQUIRED);
    c->norm_eps = real(r, "attention.layer_norm_rms_epsilon", +1, REQUIRED);

    if (c->family == FAMILY_FLASH) {
        c->streams = require(r, "hyper_connection.count", HC_STREAMS);
        c->sinkhorn_iterations =
            integer(r, "hyper_connection.sinkhorn_iterations", 1, MAX_SINKHORN_ITERATIONS, REQUIRED);
        c->hc_eps = real(r, "hyper_connection.epsilon", +1, REQUIRED);
    } else {
        c->streams = 1;
        require_if_present(r, "hyper_connection.count", 1);
    }
}

static void read_rope(reader *r, model_config *c) {
    if (c->family == FAMILY_FLASH) {
        require_if_present(r, "rope.dimension_count", 0);
        require_if_present(r, "attention.rope_dimension_count", 0);
        return;
    }
    c->rope_dims = require(r, "rope.dimension_count", ROPE_DIMS);
    c->rope_base = real(r, "rope.freq_base", +1, REQUIRED);

    char scaling[32];
    if (copy_text(find(r, "rope.scaling.type"), scaling, sizeof scaling)) {
        if (strcmp(scaling, "none") != 0)
            refuse(r, SLUICE_E_UNSUPPORTED, "rope.scaling.type", "is \"%s\", but Sluice runs no RoPE scaling",
                   scaling);
        return;
    }
    static const char *const factors[] = {"rope.scaling.factor",
                                          "rope.scale_linear"}; /* alone, they mean linear */
    for (size_t i = 0; i < COUNT_OF(factors); i++) {
        double factor;
        if (gguf_float(find(r, factors[i]), 0, &factor) && factor != 0 && factor != 1)
            refuse(r, SLUICE_E_UNSUPPORTED, factors[i], "is %g, but Sluice runs no RoPE scaling", factor);
    }
}

static void read_mla(reader *r, model_config *c) {
    c->heads = integer(r, "attention.head_count", 1, MAX_WIDTH / QK_DIM, REQUIRED);
    c->q_rank = multiple(r, "attention.q_lora_rank", WIDTH_STEP, MAX_WIDTH);
    require(r, "attention.kv_lora_rank", LATENT_DIM);
    require_if_present(r, "attention.sliding_window", 0);
    if (c->dialect == DIALECT_FLASH_DS4) {
        require(r, "attention.key_length", QK_DIM);
        require(r, "attention.value_length", V_DIM);
    } else {
        require(r, "attention.key_length_mla", QK_DIM);
        require(r, "attention.value_length_mla", V_DIM);
        require_if_present(r, "attention.key_length", LATENT_DIM + c->rope_dims);
        require_if_present(r, "attention.value_length", LATENT_DIM);
    }
    if (c->family == FAMILY_DSA) require_if_present(r, "attention.head_count_kv", 1);
}

static void read_indexer(reader *r, model_config *c) {
    const char *pool =
        c->dialect == DIALECT_FLASH_DS4 ? "attention.indexer.pool_size" : "attention.indexer.kpool";
    c->index_pool = c->family == FAMILY_FLASH ? require(r, pool, INDEX_POOL) : integer(r, pool, 1, 1, 1);
    c->index_heads = integer(r, "attention.indexer.head_count", 1, MAX_WIDTH / INDEX_DIM, REQUIRED);
    c->index_top_tokens = multiple(r, "attention.indexer.top_k", c->index_pool, MAX_TOP_TOKENS);
    c->index_norm_eps = real(r, "attention.layer_norm_epsilon", +1, 1e-6f);
    require(r, "attention.indexer.key_length", INDEX_DIM);
    if (!integer(r, "attention.indexer.kpool_select_tail", 0, 1, true))
        refuse(r, SLUICE_E_UNSUPPORTED, "attention.indexer.kpool_select_tail",
               "is false, but Sluice always attends to the tokens of the unfinished pool");
}

static void read_kda(reader *r, model_config *c) {
    if (c->dialect == DIALECT_FLASH) {
        c->kda_heads = c->heads; /* it has no key of its own */
        c->kda_decay_floor = real(r, "kda.gate_lower_bound", -1, REQUIRED);
        require(r, "kda.head_dim", KDA_DIM);
        require(r, "ssm.conv_kernel", KDA_TAPS);
    } else if (c->dialect == DIALECT_FLASH_DS4) {
        c->kda_heads = integer(r, "linear_attention.head_count", 1, MAX_WIDTH / KDA_DIM, REQUIRED);
        c->kda_decay_floor = real(r, "linear_attention.gate_lower_bound", -1, REQUIRED);
        require(r, "linear_attention.head_dimension", KDA_DIM);
        require(r, "linear_attention.conv_kernel", KDA_TAPS);
    }
}

/* Tensors do not tell which layers run an indexer, since many files carry unused ones. Nor do the keys
 * of older glm-dsa files: there, the context length tells GLM-5.2 and later, which share selections on a
 * fixed schedule, from GLM-5 and 5.1, which do not. */
static bool owns_indexer(reader *r, const model_config *c, int layer) {
    if (find(r, "attention.indexer.types")) return block_flag(r, "attention.indexer.types", c->layers, layer);
    if (c->family == FAMILY_DSA && c->max_context >= SHARING_CONTEXT) return layer < 3 || layer % 4 == 2;
    return true;
}

static void read_mixers(reader *r, model_config *c) {
    const char *schedule = c->dialect == DIALECT_FLASH_DS4 ? "layer_types" : "attention.head_count_kv";
    bool selected = false;
    for (int i = 0; i < c->layers; i++) {
        if (c->family == FAMILY_FLASH && !block_flag(r, schedule, c->layers, i)) {
            c->layer[i].mixer = MIXER_KDA;
        } else if (owns_indexer(r, c, i)) {
            c->layer[i].mixer = MIXER_MLA;
            selected = true;
        } else {
            c->layer[i].mixer = MIXER_MLA_SHARED;
            if (!selected)
                refuse(r, SLUICE_E_FORMAT, "attention.indexer.types",
                       "is false for block %d, but no block before it makes a selection to share", i);
        }
    }
    if (c->mtp_layers) c->layer[c->layers].mixer = MIXER_MLA;
}

static void read_experts(reader *r, model_config *c) {
    c->experts = integer(r, "expert_count", 1, MAX_EXPERTS, REQUIRED);
    c->experts_used = integer(r, "expert_used_count", 1, MIN_OF(c->experts, MAX_EXPERTS_USED), REQUIRED);
    c->expert_width = multiple(r, "expert_feed_forward_length", WIDTH_STEP, MAX_WIDTH);
    c->expert_scale = real(r, "expert_weights_scale", +1, 1);
    c->expert_normalize = integer(r, "expert_weights_norm", 0, 1, false);

    const int gating = integer(r, "expert_gating_func", 0, INT_MAX, GATING_SIGMOID);
    if (gating != GATING_SIGMOID)
        refuse(r, SLUICE_E_UNSUPPORTED, "expert_gating_func", "is %d%s, but Sluice runs only %d (sigmoid)",
               gating, gating == 1 ? " (softmax)" : "", GATING_SIGMOID);
    integer(r, "expert_group_count", 0, 1, 1);
    integer(r, "expert_group_used_count", 0, 1, 1);

    /* Several shared experts are stored as one wide one. */
    const int shared = integer(r, "expert_shared_count", 0, MAX_WIDTH / c->expert_width, 0);
    c->shared_width = shared * c->expert_width;
    if (shared > 0 && find(r, "expert_shared_feed_forward_length"))
        c->shared_width = multiple(r, "expert_shared_feed_forward_length", WIDTH_STEP, MAX_WIDTH);
}

static void read_feed_forward(reader *r, model_config *c) {
    const int blocks = c->layers + c->mtp_layers;
    const int dense = integer(r, "leading_dense_block_count", 0, INT_MAX, 0);
    if (dense > 0) c->dense_width = multiple(r, "feed_forward_length", WIDTH_STEP, MAX_WIDTH);
    if (dense < blocks) read_experts(r, c);

    const char *routed_key = c->dialect == DIALECT_FLASH_DS4 ? "swiglu_limit" : "swiglu_clamp_exp";
    const bool clamped = c->family == FAMILY_FLASH || find(r, routed_key);
    for (int i = 0; i < blocks; i++) {
        layer_config *layer = &c->layer[i];
        layer->moe = i >= dense;
        layer->routed_clamp = clamped ? block_clamp(r, routed_key, c->layers, i) : INFINITY;
        layer->dense_clamp = find(r, "swiglu_clamp_shexp")
                                 ? block_clamp(r, "swiglu_clamp_shexp", c->layers, i)
                                 : layer->routed_clamp;
    }
}

sluice_status config_read(model_config *config, const gguf *file, sluice_error *err) {
    reader r = {.file = file, .err = err};
    memset(config, 0, sizeof *config);
    r.status = read_dialect(&r, config);
    if (r.status == SLUICE_OK) {
        read_trunk(&r, config);
        read_rope(&r, config);
        read_mla(&r, config);
        read_indexer(&r, config);
        read_kda(&r, config);
        read_mixers(&r, config);
        read_feed_forward(&r, config);
    }
    if (r.status != SLUICE_OK) error_prefix(err, "%s", gguf_shard_path(file, 0));
    return r.status;
}

/* dialects.h - the keys of the published files, as text that a test can edit.
 * A list is `key=value` items between spaces. A value is an integer, a number with a point, true, false, a
 * 'string, or an array of numbers after `[`. In a list of edits, `key=` removes the key. */
#ifndef SLUICE_TESTS_MODEL_DIALECTS_H
#define SLUICE_TESTS_MODEL_DIALECTS_H

#include <stdio.h>
#include <stdlib.h>

#include "gguf/files.h"

#define KEYS_OF_ALL                                                                                          \
    "nextn_predict_layers=1 context_length=1048576 vocab_size=154880 feed_forward_length=12288 "             \
    "leading_dense_block_count=3 attention.head_count=64 attention.layer_norm_rms_epsilon=1.e-5 "            \
    "attention.kv_lora_rank=512 attention.indexer.head_count=32 attention.indexer.key_length=128 "           \
    "attention.indexer.top_k=2048 expert_used_count=8 expert_shared_count=1 expert_weights_scale=2.5 "       \
    "expert_weights_norm=true expert_feed_forward_length=2048 "
#define KEYS_OF_FLASH                                                                                        \
    "block_count=46 embedding_length=4096 attention.q_lora_rank=1536 expert_count=288 "                      \
    "hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1.e-6 "
#define KEYS_OF_LLAMA_CPP                                                                                    \
    "attention.value_length=512 attention.key_length_mla=256 attention.value_length_mla=256 "                \
    "expert_group_count=1 expert_group_used_count=1 expert_gating_func=2 "

#define TIMES_11(x) x x x x x x x x x x x
#define FLASH_TRUNK "[" TIMES_11("0,0,0,1,") "0"

typedef struct {
    const char *architecture, *keys;
} dialect_keys;

static const dialect_keys flash_keys = {
    "glm5-next", KEYS_OF_ALL KEYS_OF_FLASH KEYS_OF_LLAMA_CPP
    "attention.head_count_kv=" FLASH_TRUNK ",1 attention.layer_norm_epsilon=1.e-6 attention.key_length=512 "
    "rope.dimension_count=0 attention.indexer.kpool=4 ssm.conv_kernel=4 kda.head_dim=128 "
    "kda.gate_lower_bound=-5. expert_shared_feed_forward_length=2048 "
    "swiglu_clamp_exp=[" TIMES_11("10.,10.,10.,10.,") "10.,10. swiglu_clamp_shexp=[" TIMES_11(
        "10.,10.,10.,10.,") "10.,10."};

static const dialect_keys antirez_keys = {
    "glm5-next", KEYS_OF_ALL KEYS_OF_FLASH
    "trunk_block_count=45 layer_types=" FLASH_TRUNK ",1 attention.key_length=256 attention.value_length=256 "
    "attention.rope_dimension_count=0 attention.indexer.pool_size=4 linear_attention.head_count=64 "
    "linear_attention.head_dimension=128 linear_attention.conv_kernel=4 "
    "linear_attention.gate_lower_bound=-5. swiglu_limit=10."};

static const dialect_keys dsa_keys = {
    "glm-dsa", KEYS_OF_ALL KEYS_OF_LLAMA_CPP
    "block_count=79 embedding_length=6144 attention.head_count_kv=1 attention.q_lora_rank=2048 "
    "attention.key_length=576 rope.dimension_count=64 rope.freq_base=8.e6 expert_count=256"};

static inline void put_item(gguf_writer *w, const char *key, const char *value, gguf_kind integers) {
    const gguf_kind kind = strchr(value, '.') ? GGUF_F32 : integers;
    if (*value == '\'') {
        gguf_put_text(w, key, value + 1);
    } else if (*value == 't' || *value == 'f') {
        gguf_put_number(w, key, GGUF_BOOL, *value == 't');
    } else if (*value == '[') {
        uint64_t length = 0;
        for (const char *at = value; at; at = strchr(at + 1, ',')) length++;
        gguf_put_array(w, key, kind, length);
        for (const char *at = value; at; at = strchr(at + 1, ',')) gguf_push_number(w, strtod(at + 1, NULL));
    } else if (*value) {
        gguf_put_number(w, key, kind, strtod(value, NULL));
    }
}

/* The first item with a key wins, and the edits come first. */
static inline void put_keys(gguf_writer *w, dialect_keys dialect, const char *edits, gguf_kind integers) {
    char list[4096], name[64], value[512], text[160];
    snprintf(list, sizeof list, " %s %s", edits, dialect.keys);
    gguf_put_text(w, "general.architecture", dialect.architecture);
    int used;
    for (const char *at = list; sscanf(at, " %63[^=]=%n", name, &used) == 1;) {
        const int size = (int)strcspn(at + used, " ");
        snprintf(value, sizeof value, "%.*s", size, at + used);
        at += used + size;
        snprintf(text, sizeof text, " %s=", name);
        if (strstr(list, text) != at - size - strlen(text)) continue;
        snprintf(text, sizeof text, "%s.%s", dialect.architecture, name);
        put_item(w, text, value, integers);
    }
}

#endif

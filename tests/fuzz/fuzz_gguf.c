/* The input is a byte of flags, the options of a plan, and one GGUF header, or those of several shards with
 * SHARD_BREAK between them. The files are sparse and huge, so that their size rules nothing out.
 *
 * A change to a width or a count would hardly ever leave the tensors agreeing with it. So with FIT_TENSORS
 * the header holds only keys, and gets the tensors that they call for. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/utf8.h"
#include "formats/gguf/writer.h"
#include "fuzz/fuzz.h"
#include "model/dialects.h"
#include "model/sublayers.h"

#define SHARD_BREAK "\n-SHARD-\n"
#define SPARSE_BYTES (1024 * GIB)

enum { FIT_TENSORS = 1, KEEP_SIZE = 2 };
enum { OPTION_BYTES = 12, MOST_SHARDS = 3, TENSOR_COUNT_AT = 8 };

void fuzz_setup(void) {}

/* ---- Seeds */

static void put_vocabulary(gguf_writer *w) {
    static const char *const tokens[] = {"a",        "b",          "Ġ",     "ab",    "Ġab", "<|endoftext|>",
                                         "<|user|>", "<|system|>", "<sop>", "[PAD9]"};
    gguf_put_text(w, "tokenizer.ggml.model", "gpt2");
    gguf_put_text(w, "tokenizer.ggml.pre", "glm4");
    gguf_put_array(w, "tokenizer.ggml.tokens", GGUF_STRING, COUNT_OF(tokens));
    for (size_t i = 0; i < COUNT_OF(tokens); i++) gguf_push_text(w, span_of(tokens[i]));
    gguf_put_array(w, "tokenizer.ggml.token_type", GGUF_I32, COUNT_OF(tokens));
    for (size_t i = 0; i < COUNT_OF(tokens); i++) gguf_push_number(w, tokens[i][0] == '<' ? 3 : 1);
    gguf_put_array(w, "tokenizer.ggml.merges", GGUF_STRING, 2);
    gguf_push_text(w, span_of("a b"));
    gguf_push_text(w, span_of("Ġ ab"));
    gguf_put_number(w, "tokenizer.ggml.eos_token_id", GGUF_U32, 5);
    gguf_put_text(w, "tokenizer.chat_template", "Reasoning Effort: <arg_key> 'low' enable_thinking");
}

/* Frees the writer. */
static void append_header(buffer *out, gguf_writer *w) {
    const uint64_t counts[] = {w->tensor_count, w->key_count};
    buffer_append(out, (span){"GGUF\3\0\0\0", TENSOR_COUNT_AT});
    buffer_append(out, (span){(const char *)counts, sizeof counts});
    buffer_append(out, buffer_span(&w->keys));
    buffer_append(out, buffer_span(&w->tensors));
    gguf_writer_free(w);
}

static void add_model(seed_sink *add, dialect_keys dialect, const char *edits, const char *options) {
    gguf_writer w = {0};
    put_keys(&w, dialect, edits, GGUF_U32);
    gguf_put_text(&w, "general.name", "seed");
    gguf_put_number(&w, "general.sampling.temp", GGUF_F64, 0.5);
    gguf_put_number(&w, "general.sampling.top_k", GGUF_I16, 40);
    put_vocabulary(&w);
    buffer seed = {0};
    buffer_append_byte(&seed, FIT_TENSORS);
    buffer_append(&seed, (span){options, OPTION_BYTES});
    append_header(&seed, &w);
    add(buffer_span(&seed));
    buffer_free(&seed);
}

static void add_shards(seed_sink *add, int count) {
    buffer seed = {0};
    buffer_append(&seed, (span){(char[1 + OPTION_BYTES]){0}, 1 + OPTION_BYTES});
    for (int i = 0; i < count; i++) {
        gguf_writer w = {0};
        gguf_put_text(&w, "general.architecture", "glm-dsa");
        gguf_put_number(&w, "general.alignment", GGUF_U32, 32);
        gguf_put_number(&w, "split.count", GGUF_U16, count);
        gguf_put_number(&w, "split.no", GGUF_U16, i);
        gguf_put_number(&w, "split.tensors.count", GGUF_I32, 2 * count);
        gguf_put_tensor(&w, i ? "t.1" : "t.0", QUANT_Q4_K, 3, (uint64_t[]){256, 2, 3});
        gguf_put_tensor(&w, i ? "t.3" : "t.2", QUANT_F32, 1, (uint64_t[]){5});
        if (i) buffer_append_string(&seed, SHARD_BREAK);
        append_header(&seed, &w);
    }
    add(buffer_span(&seed));
    buffer_free(&seed);
}

#define FIVE_BLOCKS "block_count=5 leading_dense_block_count=1 "

void fuzz_seeds(seed_sink *add) {
    /* As fuzz_one() reads them: resident, streamed from RAM, and from the disk. */
    static const char options[][OPTION_BYTES] = {{0, 0, 0, 70, 70, 0, 0, 0, 4, 5, 6, 7},
                                                 {1, 8, 0, 65, 70, 0, 0, 16, 4, 10, 11, 12},
                                                 {0, 1, 0, 0, 0, 66, 60, 1, 7}};
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        add_model(add, flash_keys,
                  FIVE_BLOCKS "attention.head_count_kv=[0,1,0,1,1 swiglu_clamp_exp=10. "
                              "swiglu_clamp_shexp=[0.,1.,2.,3. attention.indexer.kpool_select_tail=true",
                  options[i]);
        add_model(add, antirez_keys, FIVE_BLOCKS "trunk_block_count=4 layer_types=[0,0,0,1", options[i]);
        add_model(add, dsa_keys,
                  i ? FIVE_BLOCKS "attention.indexer.types=[1,0,0,1 rope.scaling.factor=1."
                    : FIVE_BLOCKS "rope.scaling.type='none",
                  options[i]);
    }
    add_shards(add, 1);
    add_shards(add, 2);
}

/* ---- Making the files */

/* From a byte to a terabyte and beyond, in steps of about a half. 0 is no limit. */
static uint64_t take_size(span *input) {
    const uint32_t code = take_number(input, 1) % 100;
    return code ? (uint64_t)(2 + code % 2) << code / 2 >> 1 : 0;
}

static sluice_engine_options take_options(span *input) {
    sluice_engine_options o = {.size = sizeof o, .threads = 1};
    o.parallel = (int)take_number(input, 1);
    o.context = (int)take_number(input, 1);
    o.context <<= (int)take_number(input, 1) % 20;
    o.vram_bytes = take_size(input);
    o.ram_bytes = take_size(input);
    o.unified_bytes = take_size(input);
    o.expert_cache_bytes = take_size(input);
    const uint32_t bits = take_number(input, 1);
    o.streaming = (sluice_streaming)(bits % 4);
    o.exact = bits >> 2 & 1;
    o.prefix_cache = bits >> 4 & 1;
    return o;
}

/* The first of four choices serves the dense matrices, and the others the experts of one layer after another.
 */
static quant_type type_for(const stored_tensor *spec, int layer, int part, uint32_t choices) {
#define TYPE_OF(name, id, weights, bytes) QUANT_##name,
    static const quant_type types[] = {QUANT_TYPES(TYPE_OF)};
    const uint32_t choice =
        part >= 0 ? (choices >> 8 * (1 + part) & 0xff) + layer * (choices >> 30) : choices & 0xff;
    const quant_type type = types[choice % COUNT_OF(types)];
    return spec->dims > 1 && spec->ne[0] % (uint64_t)quant_block_weights(type) == 0 ? type : QUANT_F32;
}

static void write_shard(const char *path, span header, bool sparse) {
    write_whole_file(path, header);
    if (sparse) REQUIRE(truncate(path, (off_t)SPARSE_BYTES) == 0);
}

/* Leaves the file as it is unless its keys describe a model. */
static void fit_tensors(const char *path, span header, uint32_t type_choices) {
    gguf *file;
    model_config config;
    if (gguf_open(&file, path, NULL) != SLUICE_OK) return;
    const bool described = gguf_tensor_count(file) == 0 && config_read(&config, file, NULL) == SLUICE_OK;
    gguf_close(file);
    if (!described) return;

    /* The draft layer is found by its tensors, so it has been left out. */
    const sublayer *attention = NULL;
    for (int i = 0; i < config.head; i++)
        if (config.sublayer[i].kind == &MLA_KIND && !config.sublayer[i].borrows)
            attention = &config.sublayer[i];
    if (attention && config.layers < MAX_LAYERS)
        config_add_draft_layer(&config, *attention, *feed_forward_of(&config, config.layers - 1));
    gguf_writer w = {0};
    for (const sublayer *s = config.sublayer; s < config.sublayer + config.sublayers; s++) {
        const tensor_specs specs = sublayer_tensors(&config, s);
        for (int i = 0; i < MAX_KIND_TENSORS; i++) {
            if (!specs.of[i].name || specs.of[i].refusal) continue;
            const stored_tensor t = tensor_as_stored(&config, s, &specs.of[i]);
            const int part = specs.of[i].form == WEIGHT_EXPERTS ? i % EXPERT_PARTS : -1;
            gguf_put_tensor_at(&w, t.name, type_for(&t, s->layer, part, type_choices), t.dims, t.ne, 0);
        }
    }
    buffer whole = {0};
    buffer_append(&whole, header);
    buffer_append(&whole, buffer_span(&w.tensors));
    memcpy(whole.data + TENSOR_COUNT_AT, &w.tensor_count, sizeof w.tensor_count);
    write_shard(path, buffer_span(&whole), true);
    buffer_free(&whole);
    gguf_writer_free(&w);
}

static fuzz_path shard_path(int index, int count) {
    char name[64];
    snprintf(name, sizeof name, "m-%05d-of-%05d.gguf", index + 1, count);
    return fuzz_scratch_path(name);
}

/* ---- The promises */

/* What a file says must not reach a terminal as anything but text. */
static void check_printable(const char *text) {
    if (!is_utf8(span_of(text))) fuzz_fail(__FILE__, __LINE__, "not UTF-8:", text);
    const span all = span_of(text);
    for (size_t offset = 0; offset < all.size;) REQUIRE(!utf8_is_control(utf8_next(all, &offset)));
}

static void check_refusal(sluice_status status, const sluice_error *err) {
    REQUIRE(err->status == status && err->message[0]);
    check_printable(err->message);
}

static void check_tensors(const char *path) {
    sluice_error err;
    gguf *file;
    if (gguf_open(&file, path, NULL) != SLUICE_OK) return;
    for (size_t i = 0; i < gguf_tensor_count(file); i++) {
        const gguf_tensor *t = gguf_tensor_at(file, i);
        char last;
        check_printable(t->name);
        REQUIRE(gguf_find_tensor(file, t->name) == t && t->bytes > 0);
        REQUIRE(t->offset + t->bytes <= gguf_shard_bytes(file, t->shard));
        if (i < 4) REQUIRE_OK(gguf_read(file, t, t->bytes - 1, &last, 1, &err));
    }
    gguf_close(file);
}

static void check_text(const sluice_model *model) {
    span text = span_of("ab ab<|user|>b  aab");
    sluice_error err;
    sluice_prompt *prompt;
    const sluice_status status =
        sluice_prompt_from_text(&prompt, model, (sluice_text){text.data, text.size}, &err);
    if (status != SLUICE_OK) {
        check_refusal(status, &err);
        return;
    }
    for (size_t i = 0; i < sluice_prompt_length(prompt); i++) {
        const int32_t id = sluice_prompt_tokens(prompt)[i];
        const sluice_text bytes = sluice_model_token(model, id);
        REQUIRE(id < sluice_model_describe(model)->vocab && bytes.size > 0 && bytes.size <= text.size);
        REQUIRE(memcmp(bytes.data, text.data, bytes.size) == 0);
        text = span_after(text, bytes.size);
    }
    REQUIRE(text.size == 0);
    sluice_prompt_free(prompt);
}

static void check_plan(const sluice_model *model, const sluice_engine_options *options) {
    sluice_error err;
    sluice_memory_plan p = {.size = sizeof p};
    const sluice_status status = sluice_plan(model, options, &p, &err);
    if (status != SLUICE_OK) {
        check_refusal(status, &err);
        return;
    }
    const sluice_model_info *info = sluice_model_describe(model);
    const uint64_t device[] = {p.dense_bytes, p.expert_bytes,     p.cache_bytes,
                               p.state_bytes, p.activation_bytes, p.driver_bytes};
    const uint64_t host[] = {p.ram_expert_bytes, p.prefix_cache_bytes, p.buffer_bytes, p.program_bytes};
    uint64_t device_bytes = 0, host_bytes = 0;
    for (size_t i = 0; i < COUNT_OF(device); i++)
        REQUIRE(checked_add(device_bytes, device[i], &device_bytes));
    for (size_t i = 0; i < COUNT_OF(host); i++) REQUIRE(checked_add(host_bytes, host[i], &host_bytes));
    REQUIRE(device_bytes <= p.device_budget_bytes);
    REQUIRE(host_bytes <= (p.unified ? p.device_budget_bytes - device_bytes : p.host_budget_bytes));
    REQUIRE(p.context >= 1 && p.context <= info->max_context && p.step_tokens >= 1);
    REQUIRE(p.device_experts >= MIN_OF(info->experts_used, p.experts) && p.device_experts <= p.experts);
    REQUIRE(p.device_experts + p.ram_experts + p.disk_experts >= p.experts);
    REQUIRE(isfinite(p.decode_tok_s) && p.decode_tok_s > 0 && isfinite(p.prefill_tok_s));
}

static void check_model(const char *path, const sluice_engine_options *options) {
    sluice_error err;
    sluice_model *model;
    const sluice_status status = sluice_model_open(&model, path, &err);
    if (status != SLUICE_OK) {
        REQUIRE(!model && status != SLUICE_E_MEMORY);
        check_refusal(status, &err);
        check_tensors(path);
        return;
    }
    const sluice_model_info *info = sluice_model_describe(model);
    check_printable(info->name);
    REQUIRE(info->layers > 0 && info->expert_layers <= info->layers && info->experts_used <= info->experts);
    REQUIRE(info->expert_bytes <= info->tensor_bytes && !sluice_model_tensor(model, info->tensors));
    check_text(model);
    check_plan(model, options);
    sluice_model_close(model);
}

void fuzz_one(span input) {
    const uint32_t flags = take_number(&input, 1);
    const sluice_engine_options options = take_options(&input);
    const uint32_t type_choices = take_number(&input, 4);
    span headers[MOST_SHARDS];
    int count = 0;
    do headers[count++] = take_until(&input, SHARD_BREAK);
    while (input.size && count < MOST_SHARDS);

    for (int i = 0; i < count; i++) write_shard(shard_path(i, count).text, headers[i], !(flags & KEEP_SIZE));
    const fuzz_path path = shard_path((int)(flags >> 4) % count, count);
    if (count == 1 && (flags & FIT_TENSORS) && headers[0].size > TENSOR_COUNT_AT + sizeof(uint64_t))
        fit_tensors(path.text, headers[0], type_choices);
    check_model(path.text, &options);
    for (int i = 0; i < count; i++) unlink(shard_path(i, count).text);
}

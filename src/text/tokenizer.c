/* Encoding has three stages: cut out control tokens (if asked to), split the rest into words, and merge
 * the bytes of each word. */
#include "text/tokenizer.h"

#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"
#include "text/bpe.h"
#include "text/words.h"

struct tokenizer {
    vocabulary vocab;
    word_pattern *words;
    bool starts_control[256]; /* by first byte */
    int32_t stops[TOKENIZER_MAX_STOPS];
    int stop_count;
};

sluice_status token_list_push(token_list *list, int32_t id, sluice_error *err) {
    if (list->count == list->capacity) {
        const size_t capacity = 2 * list->capacity + 64;
        int32_t *ids = reallocarray(list->ids, capacity, sizeof *ids);
        if (!ids) return FAIL(err, SLUICE_E_MEMORY, "out of memory for %zu tokens", capacity);
        list->ids = ids;
        list->capacity = capacity;
    }
    list->ids[list->count++] = id;
    return SLUICE_OK;
}

sluice_status token_list_check(const token_list *list, size_t more, sluice_error *err) {
    if (list->limit == 0 || list->count + more <= list->limit) return SLUICE_OK;
    return FAIL(err, SLUICE_E_CONTEXT,
                "the prompt has more than %zu tokens: shorten it, or raise the context (-c, --ctx)",
                list->limit);
}

void token_list_free(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}

static sluice_status require_name(const gguf *file, const char *key, const char *name, const char *alias,
                                  sluice_error *err) {
    gguf_string value;
    if (!gguf_text(gguf_find(file, key), 0, &value))
        return FAIL(err, SLUICE_E_FORMAT, "%s is missing or is not a string", key);
    const span found = {value.data, value.size};
    if (span_equal(found, span_of(name)) || (alias && span_equal(found, span_of(alias)))) return SLUICE_OK;
    return FAIL(err, SLUICE_E_UNSUPPORTED, "%s is \"%s\"; only GLM's \"%s\" is supported", key,
                utf8_excerpt_of(found).text, name);
}

/* Files differ in which of the three keys they carry, so the spelling comes first. */
static sluice_status find_stops(tokenizer *tok, const gguf *file, sluice_error *err) {
    static const struct {
        const char *key, *spelling;
    } stops[TOKENIZER_MAX_STOPS] = {{"tokenizer.ggml.eos_token_id", "<|endoftext|>"},
                                    {"tokenizer.ggml.eot_token_id", "<|user|>"},
                                    {"tokenizer.ggml.eom_token_id", "<|observation|>"}};
    for (size_t i = 0; i < COUNT_OF(stops); i++) {
        const gguf_value *value = gguf_find(file, stops[i].key);
        int64_t id = TOKEN_NONE;
        if (value && (!gguf_integer(value, 0, &id) || id < 0 || id >= tok->vocab.size))
            return FAIL(err, SLUICE_E_FORMAT, "%s is not one of the %d token ids", stops[i].key,
                        tok->vocab.size);
        const int32_t spelled = tokenizer_control(tok, stops[i].spelling);
        const int32_t stop = spelled != TOKEN_NONE ? spelled : (int32_t)id;
        if (stop != TOKEN_NONE && !tokenizer_is_stop(tok, stop)) tok->stops[tok->stop_count++] = stop;
    }
    return SLUICE_OK;
}

static sluice_status load(tokenizer *tok, const gguf *file, sluice_error *err) {
    TRY(require_name(file, "tokenizer.ggml.model", "gpt2", NULL, err));
    TRY(require_name(file, "tokenizer.ggml.pre", "glm4", "glm5", err));
    TRY(vocabulary_load(&tok->vocab, file, err));
    for (int i = 0; i < tok->vocab.control_count; i++)
        tok->starts_control[(uint8_t)vocabulary_bytes(&tok->vocab, tok->vocab.controls[i]).data[0]] = true;
    TRY(find_stops(tok, file, err));
    return word_pattern_open(&tok->words, err);
}

sluice_status tokenizer_open(tokenizer **out, const gguf *file, sluice_error *err) {
    *out = NULL;
    tokenizer *tok = calloc(1, sizeof *tok);
    if (!tok) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the tokenizer");
    const sluice_status status = load(tok, file, err);
    if (status != SLUICE_OK) {
        tokenizer_close(tok);
        return status;
    }
    *out = tok;
    return SLUICE_OK;
}

void tokenizer_close(tokenizer *tok) {
    if (!tok) return;
    word_pattern_close(tok->words);
    vocabulary_free(&tok->vocab);
    free(tok);
}

typedef struct {
    const tokenizer *tok;
    bpe_scratch scratch;
    token_list *out;
} encoder;

static sluice_status encode_word(void *context, span word, sluice_error *err) {
    encoder *e = context;
    TRY(bpe_encode(&e->tok->vocab, word, &e->scratch, e->out, err));
    return token_list_check(e->out, 0, err);
}

/* The longest control token that `text` begins with, or TOKEN_NONE. */
static int32_t leading_control(const tokenizer *tok, span text) {
    if (!tok->starts_control[(uint8_t)text.data[0]]) return TOKEN_NONE;
    int32_t best = TOKEN_NONE;
    size_t best_size = 0;
    for (int i = 0; i < tok->vocab.control_count; i++) {
        const span spelling = vocabulary_bytes(&tok->vocab, tok->vocab.controls[i]);
        if (spelling.size <= best_size || spelling.size > text.size) continue;
        if (memcmp(spelling.data, text.data, spelling.size) != 0) continue;
        best = tok->vocab.controls[i];
        best_size = spelling.size;
    }
    return best;
}

static sluice_status encode(encoder *e, span text, tokenize_mode mode, sluice_error *err) {
    size_t plain_size = 0;
    while (mode == TOKENIZE_CONTROL && plain_size < text.size) {
        const int32_t control = leading_control(e->tok, span_after(text, plain_size));
        if (control == TOKEN_NONE) {
            plain_size++;
            continue;
        }
        TRY(word_pattern_split(e->tok->words, (span){text.data, plain_size}, encode_word, e, err));
        TRY(token_list_check(e->out, 1, err));
        TRY(token_list_push(e->out, control, err));
        text = span_after(text, plain_size + tokenizer_bytes(e->tok, control).size);
        plain_size = 0;
    }
    return word_pattern_split(e->tok->words, text, encode_word, e, err);
}

sluice_status tokenizer_encode(const tokenizer *tok, span text, tokenize_mode mode, token_list *out,
                               sluice_error *err) {
    TRY(token_list_check(out, tokenizer_fewest_tokens(tok, text.size), err));
    if (text.size > GIB)
        return FAIL(err, SLUICE_E_ARGUMENT, "cannot tokenize %zu bytes of text; the limit is 1 GiB",
                    text.size);
    TRY(utf8_check(text, err));
    encoder e = {.tok = tok, .out = out};
    const size_t count_before = out->count;
    const sluice_status status = encode(&e, text, mode, err);
    if (status != SLUICE_OK) out->count = count_before;
    bpe_scratch_free(&e.scratch);
    return status;
}

size_t tokenizer_fewest_tokens(const tokenizer *tok, size_t bytes) {
    return bytes / tok->vocab.longest_bytes;
}

int32_t tokenizer_size(const tokenizer *tok) {
    return tok->vocab.size;
}

token_kind tokenizer_kind(const tokenizer *tok, int32_t id) {
    return id >= 0 && id < tok->vocab.size ? (token_kind)tok->vocab.kinds[id] : TOKEN_PADDING;
}

span tokenizer_bytes(const tokenizer *tok, int32_t id) {
    return tokenizer_kind(tok, id) == TOKEN_PADDING ? span_of("") : vocabulary_bytes(&tok->vocab, id);
}

int32_t tokenizer_control(const tokenizer *tok, const char *spelling) {
    const span wanted = span_of(spelling);
    const int32_t id = wanted.size ? leading_control(tok, wanted) : TOKEN_NONE;
    return tokenizer_bytes(tok, id).size == wanted.size ? id : TOKEN_NONE;
}

int tokenizer_stops(const tokenizer *tok, int32_t ids[TOKENIZER_MAX_STOPS]) {
    for (int i = 0; i < tok->stop_count; i++) ids[i] = tok->stops[i];
    return tok->stop_count;
}

bool tokenizer_is_stop(const tokenizer *tok, int32_t id) {
    for (int i = 0; i < tok->stop_count; i++)
        if (tok->stops[i] == id) return true;
    return false;
}

#include "text/vocabulary.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/random.h"
#include "base/utf8.h"

/* GLM has 154,880 tokens and 321,649 merges. At these limits, loading stays within 100 MB. */
enum { MAX_TOKENS = 1 << 20, MAX_MERGES = 1 << 19 };

/* Values of tokenizer.ggml.token_type. */
enum { TYPE_UNKNOWN = 2, TYPE_CONTROL = 3, TYPE_USER_DEFINED = 4, TYPE_UNUSED = 5 };

/* GPT-2 spells a visible byte as the character with that number, and the 68 others as U+0100 onwards.
 * Returns -1 for a character outside this alphabet. */
static int byte_of_character(uint32_t c) {
    if ((c > 0x20 && c < 0x7f) || (c > 0xa0 && c <= 0xff && c != 0xad)) return (int)c;
    if (c >= 0x100 && c <= 0x120) return (int)c - 0x100;
    if (c >= 0x121 && c <= 0x142) return (int)c - 0x121 + 0x7f;
    return c == 0x143 ? 0xad : -1;
}

static bool append_spelled_bytes(buffer *out, span spelling) {
    for (size_t offset = 0; offset < spelling.size;) {
        const int byte = byte_of_character(utf8_next(spelling, &offset));
        if (byte < 0) return false;
        buffer_append_byte(out, (char)byte);
    }
    return true;
}

static size_t slot_mask(size_t entries) {
    size_t slots = 2;
    while (slots < 2 * entries) slots *= 2;
    return slots - 1;
}

/* The slot that holds these bytes, or the free one where they belong. */
static size_t text_slot(const vocabulary *v, span bytes) {
    uint64_t hash = 0xcbf29ce484222325u; /* FNV-1a */
    for (size_t i = 0; i < bytes.size; i++) hash = (hash ^ (uint8_t)bytes.data[i]) * 0x100000001b3u;
    size_t slot = random_at(hash, 0) & v->text_mask;
    while (v->text_slots[slot] != TOKEN_NONE && !span_equal(vocabulary_bytes(v, v->text_slots[slot]), bytes))
        slot = (slot + 1) & v->text_mask;
    return slot;
}

static merge_rule *merge_slot(const vocabulary *v, int32_t left, int32_t right) {
    size_t slot = random_at((uint64_t)left << 32 | (uint32_t)right, 0) & v->merge_mask;
    for (;; slot = (slot + 1) & v->merge_mask) {
        merge_rule *rule = &v->merge_slots[slot];
        if (rule->rank == 0 || (rule->left == left && rule->right == right)) return rule;
    }
}

int32_t vocabulary_find(const vocabulary *v, span bytes) {
    return v->text_slots[text_slot(v, bytes)];
}

const merge_rule *vocabulary_merge(const vocabulary *v, int32_t left, int32_t right) {
    const merge_rule *rule = merge_slot(v, left, right);
    return rule->rank ? rule : NULL;
}

static token_kind classify(int32_t id, int64_t type, span spelling) {
    if (type == TYPE_UNUSED || spelling.size == 0) return TOKEN_PADDING;
    if (spelling.data[0] == '[') { /* converters agree on padding's name, but not on its type */
        char name[24];
        snprintf(name, sizeof name, "[PAD%d]", id);
        if (span_equal(spelling, span_of(name))) return TOKEN_PADDING;
    }
    const bool added = type == TYPE_UNKNOWN || type == TYPE_CONTROL || type == TYPE_USER_DEFINED;
    return added ? TOKEN_CONTROL : TOKEN_TEXT;
}

static sluice_status add_token(vocabulary *v, int32_t id, int64_t type, span spelling, sluice_error *err) {
    const token_kind kind = classify(id, type, spelling);
    if (kind == TOKEN_CONTROL) {
        if (v->control_count == VOCABULARY_MAX_CONTROLS)
            return FAIL(err, SLUICE_E_UNSUPPORTED, "the vocabulary has more than %d control tokens",
                        VOCABULARY_MAX_CONTROLS);
        if (utf8_valid_size(spelling) != spelling.size)
            return FAIL(err, SLUICE_E_FORMAT, "control token %d is not valid UTF-8", id);
        v->controls[v->control_count++] = id;
        buffer_append(&v->bytes, spelling);
    } else if (kind == TOKEN_TEXT && !append_spelled_bytes(&v->bytes, spelling)) {
        return FAIL(err, SLUICE_E_FORMAT, "token %d is not spelled in the byte-level alphabet", id);
    }
    TRY(buffer_status(&v->bytes, err));
    v->kinds[id] = (uint8_t)kind;
    v->offsets[id + 1] = (uint32_t)v->bytes.size; /* less than a header */
    v->longest_bytes = MAX_OF(v->longest_bytes, vocabulary_bytes(v, id).size);
    if (kind == TOKEN_TEXT) {
        int32_t *slot = &v->text_slots[text_slot(v, vocabulary_bytes(v, id))];
        if (*slot == TOKEN_NONE) *slot = id;
    }
    return SLUICE_OK;
}

static sluice_status load_tokens(vocabulary *v, const gguf *file, sluice_error *err) {
    const gguf_value *tokens = gguf_find(file, "tokenizer.ggml.tokens");
    const gguf_value *types = gguf_find(file, "tokenizer.ggml.token_type");
    const size_t count = gguf_length(tokens);
    if (count == 0) return FAIL(err, SLUICE_E_FORMAT, "tokenizer.ggml.tokens is missing or empty");
    if (count > MAX_TOKENS)
        return FAIL(err, SLUICE_E_UNSUPPORTED, "the vocabulary has %zu tokens; the limit is %d", count,
                    MAX_TOKENS);
    if (gguf_length(types) != count)
        return FAIL(err, SLUICE_E_FORMAT, "tokenizer.ggml.token_type has %zu entries for %zu tokens",
                    gguf_length(types), count);

    v->size = (int32_t)count;
    v->longest_bytes = 1;
    v->text_mask = slot_mask(count);
    v->offsets = calloc(count + 1, sizeof *v->offsets);
    v->kinds = calloc(count, sizeof *v->kinds);
    v->text_slots = calloc(v->text_mask + 1, sizeof *v->text_slots);
    if (!v->offsets || !v->kinds || !v->text_slots)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for %zu tokens", count);
    for (size_t slot = 0; slot <= v->text_mask; slot++) v->text_slots[slot] = TOKEN_NONE;

    for (int32_t id = 0; id < v->size; id++) {
        gguf_string spelling;
        int64_t type;
        if (!gguf_text(tokens, id, &spelling) || !gguf_integer(types, id, &type))
            return FAIL(err, SLUICE_E_FORMAT,
                        "tokenizer.ggml.tokens must hold strings, and tokenizer.ggml.token_type integers");
        TRY(add_token(v, id, type, (span){spelling.data, spelling.size}, err));
    }
    for (int i = 0; i < 256; i++) {
        const char byte = (char)i;
        v->byte_tokens[i] = vocabulary_find(v, (span){&byte, 1});
    }
    return SLUICE_OK;
}

/* Reads "left right". False unless both halves and the two joined are tokens. */
static bool parse_merge(const vocabulary *v, span line, buffer *scratch, merge_rule *rule) {
    const size_t space = span_find(line, " ");
    buffer_truncate(scratch, 0);
    if (space == line.size || !append_spelled_bytes(scratch, (span){line.data, space})) return false;
    const size_t left_size = scratch->size;
    if (!append_spelled_bytes(scratch, span_after(line, space + 1))) return false;
    const span joined = buffer_span(scratch);
    rule->left = vocabulary_find(v, (span){joined.data, left_size});
    rule->right = vocabulary_find(v, span_after(joined, left_size));
    rule->merged = vocabulary_find(v, joined);
    return rule->left != TOKEN_NONE && rule->right != TOKEN_NONE && rule->merged != TOKEN_NONE;
}

static sluice_status load_merges(vocabulary *v, const gguf *file, buffer *scratch, sluice_error *err) {
    const gguf_value *merges = gguf_find(file, "tokenizer.ggml.merges");
    const size_t count = gguf_length(merges);
    if (!merges) return FAIL(err, SLUICE_E_FORMAT, "tokenizer.ggml.merges is missing");
    if (count > MAX_MERGES)
        return FAIL(err, SLUICE_E_UNSUPPORTED, "the vocabulary has %zu merges; the limit is %d", count,
                    MAX_MERGES);
    v->merge_mask = slot_mask(count);
    v->merge_slots = calloc(v->merge_mask + 1, sizeof *v->merge_slots);
    if (!v->merge_slots) return FAIL(err, SLUICE_E_MEMORY, "out of memory for %zu merges", count);

    for (size_t i = 0; i < count; i++) {
        gguf_string line;
        merge_rule rule = {.rank = (uint32_t)i + 1};
        const bool known =
            gguf_text(merges, i, &line) && parse_merge(v, (span){line.data, line.size}, scratch, &rule);
        TRY(buffer_status(scratch, err));
        if (!known)
            return FAIL(err, SLUICE_E_FORMAT,
                        "entry %zu of tokenizer.ggml.merges is not two tokens that join into a third", i);
        *merge_slot(v, rule.left, rule.right) = rule;
    }
    return SLUICE_OK;
}

sluice_status vocabulary_load(vocabulary *v, const gguf *file, sluice_error *err) {
    TRY(load_tokens(v, file, err));
    buffer scratch = {0};
    const sluice_status status = load_merges(v, file, &scratch, err);
    buffer_free(&scratch);
    return status;
}

void vocabulary_free(vocabulary *v) {
    buffer_free(&v->bytes);
    free(v->offsets);
    free(v->kinds);
    free(v->text_slots);
    free(v->merge_slots);
}

/* value.c - reads the values of keys in place, from a header that shard.c has checked. */
#include <string.h>

#include "formats/gguf/shard.h"

bool gguf_is_array(const gguf_value *value) {
    return value && value->array;
}

size_t gguf_length(const gguf_value *value) {
    return value ? value->length : 0;
}

/* A number of any kind, in the low bytes. */
static uint64_t element_bits(const gguf_value *value, size_t index) {
    const size_t bytes = gguf_kind_bytes(value->kind);
    uint64_t bits = 0;
    memcpy(&bits, value->data + index * bytes, bytes);
    return bits;
}

bool gguf_integer(const gguf_value *value, size_t index, int64_t *out) {
    if (index >= gguf_length(value)) return false;
    const gguf_kind kind = value->kind;
    if (kind == GGUF_STRING || kind == GGUF_F32 || kind == GGUF_F64) return false;
    uint64_t bits = element_bits(value, index);
    if (kind == GGUF_U64 && bits > INT64_MAX) return false;
    if (kind == GGUF_BOOL) bits = bits != 0;
    if (kind == GGUF_I8 || kind == GGUF_I16 || kind == GGUF_I32) {
        const uint64_t sign = (uint64_t)1 << (8 * gguf_kind_bytes(kind) - 1);
        bits = (bits ^ sign) - sign;
    }
    *out = (int64_t)bits;
    return true;
}

bool gguf_float(const gguf_value *value, size_t index, double *out) {
    if (index >= gguf_length(value)) return false;
    int64_t integer;
    if (value->kind == GGUF_F32) {
        float single;
        memcpy(&single, value->data + index * sizeof single, sizeof single);
        *out = single;
    } else if (value->kind == GGUF_F64) {
        memcpy(out, value->data + index * sizeof *out, sizeof *out);
    } else if (gguf_integer(value, index, &integer)) {
        *out = (double)integer;
    } else {
        return false;
    }
    return true;
}

bool gguf_text(const gguf_value *value, size_t index, gguf_string *out) {
    if (index >= gguf_length(value) || value->kind != GGUF_STRING) return false;
    const char *at = value->data + value->starts[index];
    uint64_t size;
    memcpy(&size, at, sizeof size);
    *out = (gguf_string){at + sizeof size, size};
    return true;
}

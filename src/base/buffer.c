#include "base/buffer.h"

#include <stdint.h>
#include <stdlib.h>

#include "base/arith.h"

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r';
}

span span_trim_start(span text) {
    while (text.size && is_blank(text.data[0])) text = span_after(text, 1);
    return text;
}

span span_trim(span text) {
    while (text.size && is_blank(text.data[text.size - 1])) text.size--;
    return span_trim_start(text);
}

size_t span_find(span text, const char *needle) {
    const char *found = text.size ? memmem(text.data, text.size, needle, strlen(needle)) : NULL;
    return found ? (size_t)(found - text.data) : text.size;
}

/* Makes room for `extra` bytes and the terminator. */
static bool reserve(buffer *b, size_t extra) {
    if (extra < b->capacity - b->size) return true;
    if (extra > SIZE_MAX / 4 - b->size) return false;
    const size_t capacity = MAX_OF(b->size + extra + 1, 2 * b->capacity + 64);
    char *data = realloc(b->data, capacity);
    if (!data) return false;
    b->data = data;
    b->capacity = capacity;
    return true;
}

void buffer_append(buffer *b, span bytes) {
    if (bytes.size == 0 || b->failed) return;
    if (!reserve(b, bytes.size)) {
        b->failed = true;
        return;
    }
    memcpy(b->data + b->size, bytes.data, bytes.size);
    b->size += bytes.size;
    b->data[b->size] = '\0';
}

void buffer_append_string(buffer *b, const char *string) {
    buffer_append(b, span_of(string));
}

void buffer_append_byte(buffer *b, char byte) {
    if (b->failed || !reserve(b, 1)) {
        b->failed = true;
        return;
    }
    b->data[b->size++] = byte;
    b->data[b->size] = '\0';
}

void buffer_truncate(buffer *b, size_t size) {
    if (size >= b->size) return;
    b->size = size;
    b->data[size] = '\0';
}

void buffer_free(buffer *b) {
    free(b->data);
    *b = (buffer){0};
}

sluice_status buffer_status(const buffer *b, sluice_error *err) {
    if (b->failed)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory while growing a text of %zu bytes", b->size);
    return SLUICE_OK;
}

#include "base/emit.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/utf8.h"

static void put_string(buffer *out, span text) {
    buffer_append_byte(out, '"');
    while (text.size > 0) {
        size_t used = utf8_valid_size(text);
        json_write_escaped(out, (span){text.data, used});
        if (used < text.size) utf8_append(out, utf8_next(text, &used));
        text = span_after(text, used);
    }
    buffer_append_byte(out, '"');
}

static bool skip(const char **pattern, const char *conversion) {
    const size_t length = strlen(conversion);
    if (strncmp(*pattern, conversion, length) != 0) return false;
    *pattern += length;
    return true;
}

void emit(buffer *out, const char *pattern, ...) {
    va_list values;
    va_start(values, pattern);
    while (*pattern) {
        const size_t plain = strcspn(pattern, "'%");
        buffer_append(out, (span){pattern, plain});
        pattern += plain;

        char number[32] = "";
        if (skip(&pattern, "'")) {
            buffer_append_byte(out, '"');
        } else if (skip(&pattern, "%s")) {
            put_string(out, span_of(va_arg(values, const char *)));
        } else if (skip(&pattern, "%.*s")) {
            const int size = va_arg(values, int);
            put_string(out, (span){va_arg(values, const char *), size});
        } else if (skip(&pattern, "%d")) {
            snprintf(number, sizeof number, "%d", va_arg(values, int));
        } else if (skip(&pattern, "%zu")) {
            snprintf(number, sizeof number, "%zu", va_arg(values, size_t));
        } else if (skip(&pattern, "%g")) {
            /* JSON has no infinity. OpenAI writes this for the logarithm of 0. */
            const double value = va_arg(values, double);
            snprintf(number, sizeof number, "%.7g", isfinite(value) ? value : -9999.0);
        } else if (skip(&pattern, "%p")) {
            json_write(out, va_arg(values, json_object *));
        } else {
            assert(!*pattern);
        }
        buffer_append_string(out, number);
    }
    va_end(values);
}

void emit_nullable(buffer *out, const char *string) {
    if (string)
        put_string(out, span_of(string));
    else
        buffer_append_string(out, "null");
}

void emit_separator(buffer *out) {
    if (out->size > 0 && !strchr("[{", out->data[out->size - 1])) buffer_append_byte(out, ',');
}

void emit_event_start(buffer *out, const char *name) {
    if (name) {
        buffer_append_string(out, "event: ");
        buffer_append_string(out, name);
        buffer_append_byte(out, '\n');
    }
    buffer_append_string(out, "data: ");
}

void emit_event_end(buffer *out) {
    buffer_append_string(out, "\n\n");
}

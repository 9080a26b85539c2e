#include "base/emit.h"

#include <assert.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/utf8.h"

/* ---- Strings */

void json_write_escaped(buffer *out, span text) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    size_t start = 0;
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t byte = (uint8_t)text.data[i];
        if (byte >= 0x20 && byte != '"' && byte != '\\') continue;
        const char *known = byte ? strchr(special, byte) : NULL;
        char escape[8];
        if (known)
            snprintf(escape, sizeof escape, "\\%c", letters[known - special]);
        else
            snprintf(escape, sizeof escape, "\\u%04x", byte);
        buffer_append(out, (span){text.data + start, i - start});
        buffer_append_string(out, escape);
        start = i + 1;
    }
    buffer_append(out, span_after(text, start));
}

void json_write_string(buffer *out, span text) {
    buffer_append_byte(out, '"');
    json_write_escaped(out, text);
    buffer_append_byte(out, '"');
}

/* ---- Parsed values */

typedef struct {
    uint64_t digits;
    int exponent; /* the value is digits * 10^exponent */
} decimal;

/* Written without a decimal point, which would depend on the locale. */
static double decimal_value(decimal d) {
    char text[48];
    snprintf(text, sizeof text, "%" PRIu64 "e%d", d.digits, d.exponent);
    return strtod(text, NULL);
}

static decimal without_last_zeros(decimal d) {
    for (; d.digits && d.digits % 10 == 0; d.digits /= 10) d.exponent++;
    return d;
}

/* The fewest digits that read back as `magnitude`. A normal double keeps DBL_DIG digits, so any shorter form
 * shows among those, followed by zeros. */
static decimal shortest_decimal(double magnitude) {
    for (int places = isnormal(magnitude) ? DBL_DIG - 1 : 0;; places++) {
        char text[48];
        snprintf(text, sizeof text, "%.*e", places, magnitude);
        decimal d = {0};
        const char *c = text;
        for (; *c != 'e'; c++)
            if (*c >= '0' && *c <= '9') d.digits = d.digits * 10 + (uint64_t)(*c - '0');
        d.exponent = (int)strtol(c + 1, NULL, 10) - places;
        if (places == 16 || decimal_value(d) == magnitude) return d;
        /* Above a power of two, doubles lie twice as far apart: rounding up may work where nearest fails. */
        d.digits++;
        if (decimal_value(d) == magnitude) return d;
    }
}

/* As Python's repr(): 100.0, 0.0001, 1e-05, 1.5e+16. */
static void write_float(buffer *out, double value) {
    static const char zeros[] = "0000000000000000";
    const decimal d = without_last_zeros(shortest_decimal(fabs(value)));
    char digits[24], text[80];
    const int count = snprintf(digits, sizeof digits, "%" PRIu64, d.digits);
    const int point = count + d.exponent; /* digits before the decimal point */
    if (point < -3 || point > 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, point - 1);
    else if (point <= 0)
        snprintf(text, sizeof text, "0.%.*s%s", -point, zeros, digits);
    else if (point >= count)
        snprintf(text, sizeof text, "%s%.*s.0", digits, point - count, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", point, digits, digits + point);
    if (signbit(value)) buffer_append_byte(out, '-');
    buffer_append_string(out, text);
}

static void write_number(buffer *out, json_object *value, bool exact) {
    if (json_object_is_type(value, json_type_int)) {
        char text[24];
        const int64_t integer = json_object_get_int64(value);
        if (integer < 0)
            snprintf(text, sizeof text, "%" PRId64, integer);
        else
            snprintf(text, sizeof text, "%" PRIu64, json_object_get_uint64(value));
        buffer_append_string(out, text);
        return;
    }
    const char *source = json_object_get_userdata(value);
    if (source && (exact || !strpbrk(source, ".eE"))) /* a long integer always keeps its digits */
        buffer_append_string(out, source);
    else if (isfinite(json_object_get_double(value)))
        write_float(out, json_object_get_double(value));
    else
        buffer_append_string(out, "null");
}

static void write_value(buffer *out, json_object *value, bool exact);

static void write_array(buffer *out, json_object *array, bool exact) {
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < json_length(array); i++) {
        if (i) buffer_append_string(out, ", ");
        write_value(out, json_object_array_get_idx(array, i), exact);
    }
    buffer_append_byte(out, ']');
}

static void write_object(buffer *out, json_object *object, bool exact) {
    const char *separator = "";
    buffer_append_byte(out, '{');
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        buffer_append_string(out, separator);
        json_write_string(out, span_of(member.key));
        buffer_append_string(out, ": ");
        write_value(out, member.val, exact);
        separator = ", ";
    }
    buffer_append_byte(out, '}');
}

static void write_value(buffer *out, json_object *value, bool exact) {
    switch (json_object_get_type(value)) {
    case json_type_null: buffer_append_string(out, "null"); break;
    case json_type_boolean:
        buffer_append_string(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
    case json_type_double: write_number(out, value, exact); break;
    case json_type_string: json_write_string(out, json_text(value)); break;
    case json_type_array: write_array(out, value, exact); break;
    case json_type_object: write_object(out, value, exact); break;
    }
}

void json_write(buffer *out, json_object *value) {
    write_value(out, value, false);
}

void json_write_exact(buffer *out, json_object *value) {
    write_value(out, value, true);
}

/* ---- Patterns */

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
        } else if (skip(&pattern, "%" PRIu64)) {
            snprintf(number, sizeof number, "%" PRIu64, va_arg(values, uint64_t));
        } else if (skip(&pattern, "%i")) {
            buffer_append_string(out, va_arg(values, int) ? "true" : "false");
        } else if (skip(&pattern, "%.6g")) {
            const double value = va_arg(values, double);
            snprintf(number, sizeof number, isfinite(value) ? "%.6g" : "null", value);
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

static void start_line(buffer *out, int depth) {
    buffer_append_byte(out, '\n');
    for (int i = 0; i < depth; i++) buffer_append_string(out, "  ");
}

void emit_indented(buffer *out, span json) {
    int depth = 0;
    bool quoted = false, escaped = false;
    for (size_t i = 0; i < json.size; i++) {
        const char c = json.data[i];
        if (!quoted && (c == '}' || c == ']')) start_line(out, --depth);
        buffer_append_byte(out, c);
        if (c == '"' && !escaped) quoted = !quoted;
        escaped = c == '\\' && !escaped;
        if (quoted) continue;
        if (c == '{' || c == '[') start_line(out, ++depth);
        if (c == ',') start_line(out, depth);
        if (c == ':') buffer_append_byte(out, ' ');
    }
}

/* ---- Server-sent events */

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

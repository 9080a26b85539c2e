/* Parsing copies the text token by token, refusing what JSON does not allow and rewriting what json-c
 * would get wrong; json-c then checks the grammar and builds the values. */
#include "base/json.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"

/* json-c keeps the text of a float, so a long integer is disguised as one. Real exponents are copied in
 * lower case, which leaves this suffix unambiguous. */
static const char long_integer_mark[] = "E0";

typedef struct {
    span text;
    size_t at;
    buffer copy;
} scanner;

static char peek(const scanner *s) {
    if (s->at < s->text.size) return s->text.data[s->at];
    return '\0';
}

static bool accept_one_of(scanner *s, const char *choices) {
    if (!peek(s) || !strchr(choices, peek(s))) return false;
    s->at++;
    return true;
}

static size_t accept_digits(scanner *s) {
    const size_t start = s->at;
    while (peek(s) >= '0' && peek(s) <= '9') s->at++;
    return s->at - start;
}

static bool accept_word(scanner *s, const char *word) {
    const size_t size = strlen(word);
    if (s->text.size - s->at < size || memcmp(s->text.data + s->at, word, size) != 0) return false;
    s->at += size;
    return true;
}

static void copy_from(scanner *s, size_t start) {
    buffer_append(&s->copy, (span){s->text.data + start, s->at - start});
}

/* Each scan_ function returns what is wrong, or NULL. */
static const char *scan_number(scanner *s) {
    const size_t start = s->at;
    const bool negative = accept_word(s, "-");
    const char *digits = s->text.data + s->at;
    const size_t count = accept_digits(s);
    if (count == 0 || (count > 1 && digits[0] == '0')) return "a malformed number";
    const bool fraction = accept_word(s, ".");
    if (fraction && !accept_digits(s)) return "a malformed number";
    copy_from(s, start);
    if (accept_one_of(s, "eE")) {
        const size_t exponent = s->at;
        accept_one_of(s, "+-");
        if (!accept_digits(s)) return "a malformed number";
        buffer_append_byte(&s->copy, 'e');
        copy_from(s, exponent);
    } else if (!fraction && count >= 19) {
        if (count > 19 || memcmp(digits, negative ? "9223372036854775808" : "9223372036854775807", 19) > 0)
            buffer_append_string(&s->copy, long_integer_mark);
    }
    buffer_append_byte(&s->copy, ' '); /* json-c would read "1-2" as one number */
    return NULL;
}

/* Reads \uXXXX, or nothing. */
static bool accept_code_unit(scanner *s, uint32_t *unit) {
    const size_t start = s->at;
    char hex[5] = "";
    bool valid = accept_word(s, "\\u");
    for (int i = 0; i < 4 && valid; i++) {
        hex[i] = peek(s);
        valid = accept_one_of(s, "0123456789abcdefABCDEF");
    }
    if (valid)
        *unit = (uint32_t)strtoul(hex, NULL, 16);
    else
        s->at = start;
    return valid;
}

/* Surrogates are decoded here, because json-c mistakes some whole pairs for halves. */
static void copy_surrogate(scanner *s, uint32_t high) {
    const size_t next = s->at;
    uint32_t low;
    if (high < 0xdc00 && accept_code_unit(s, &low) && low >= 0xdc00 && low <= 0xdfff) {
        utf8_append(&s->copy, 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00));
    } else {
        s->at = next;
        utf8_append(&s->copy, UTF8_REPLACEMENT);
    }
}

static const char *scan_string(scanner *s) {
    size_t start = s->at++;
    bool has_zero = false;
    while (peek(s) != '"') {
        const size_t here = s->at;
        uint32_t unit;
        if (here == s->text.size) return "the text ends inside a string";
        if ((uint8_t)peek(s) < 0x20) return "a control character that is not escaped";
        if (peek(s) != '\\') {
            s->at++;
        } else if (!accept_code_unit(s, &unit)) {
            s->at++;
            if (!accept_one_of(s, "\"\\/bfnrt")) return "a malformed escape";
        } else if (unit >= 0xd800 && unit <= 0xdfff) {
            buffer_append(&s->copy, (span){s->text.data + start, here - start});
            copy_surrogate(s, unit);
            start = s->at;
        } else if (unit == 0) {
            has_zero = true;
        }
    }
    s->at++;
    while (accept_one_of(s, " \t\r\n")) continue;
    copy_from(s, start);
    return has_zero && peek(s) == ':' ? "a key that holds \\u0000" : NULL;
}

static const char *scan_token(scanner *s) {
    const size_t start = s->at;
    if (peek(s) == '"') return scan_string(s);
    if (peek(s) == '-' || (peek(s) >= '0' && peek(s) <= '9')) return scan_number(s);
    if (!accept_one_of(s, "{}[]:, \t\r\n") && !accept_word(s, "true") && !accept_word(s, "false") &&
        !accept_word(s, "null"))
        return "unexpected character";
    copy_from(s, start);
    return NULL;
}

/* Where in `text` the token lies that byte `copy_offset` of its copy came from. */
static size_t source_offset(span text, size_t copy_offset) {
    scanner s = {.text = text};
    size_t start = 0;
    while (s.at < text.size && s.copy.size <= copy_offset) {
        start = s.at;
        if (scan_token(&s)) break;
    }
    if (s.copy.size <= copy_offset) start = s.at;
    buffer_free(&s.copy);
    return start;
}

/* Takes the marks off long integers. False if a float is out of range. */
static bool settle_numbers(json_object *value) {
    if (json_object_is_type(value, json_type_double)) {
        char *mark = strstr(json_object_get_userdata(value), long_integer_mark);
        if (mark) *mark = '\0';
        return mark || isfinite(json_object_get_double(value));
    }
    if (json_object_is_type(value, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(value, member) {
            if (!settle_numbers(member.val)) return false;
        }
    }
    for (size_t i = 0; i < json_length(value); i++)
        if (!settle_numbers(json_object_array_get_idx(value, i))) return false;
    return true;
}

static sluice_status scan_and_build(scanner *s, json_tokener *tokener, json_object **out, sluice_error *err) {
    while (s->at < s->text.size) {
        const char *problem = scan_token(s);
        if (problem) return FAIL(err, SLUICE_E_ARGUMENT, "invalid JSON at byte %zu: %s", s->at, problem);
    }
    TRY(buffer_status(&s->copy, err));
    if (s->copy.size >= INT32_MAX)
        return FAIL(err, SLUICE_E_ARGUMENT, "the JSON text holds too many numbers");
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(tokener, buffer_span(&s->copy).data, (int)s->copy.size + 1);
    const enum json_tokener_error problem = json_tokener_get_error(tokener);
    if (problem == json_tokener_error_depth)
        return FAIL(err, SLUICE_E_ARGUMENT, "the JSON is nested more than %d deep", JSON_MAX_DEPTH);
    if (problem != json_tokener_success)
        return FAIL(err, SLUICE_E_ARGUMENT, "invalid JSON at byte %zu: %s",
                    source_offset(s->text, json_tokener_get_parse_end(tokener)),
                    json_tokener_error_desc(problem));
    if (!settle_numbers(*out)) return FAIL(err, SLUICE_E_ARGUMENT, "a JSON number is too large for a double");
    return SLUICE_OK;
}

sluice_status json_check_counts(span text, sluice_error *err) {
    size_t containers = 0, commas = 0;
    bool quoted = false;
    for (size_t i = 0; i < text.size; i++) {
        const char c = text.data[i];
        if (c == '"') quoted = !quoted;
        if (quoted) {
            i += c == '\\';
        } else {
            containers += c == '{' || c == '[';
            commas += c == ',';
        }
    }
    if (containers <= JSON_MAX_CONTAINERS && commas < JSON_MAX_VALUES) return SLUICE_OK;
    return FAIL(err, SLUICE_E_ARGUMENT,
                "the JSON has %zu values and %zu arrays or objects; the limits are %d and %d", commas + 1,
                containers, JSON_MAX_VALUES, JSON_MAX_CONTAINERS);
}

sluice_status json_parse(span text, json_object **out, sluice_error *err) {
    *out = NULL;
    if (text.size > GIB)
        return FAIL(err, SLUICE_E_ARGUMENT, "%zu bytes of JSON; the limit is 1 GiB", text.size);
    TRY(utf8_check(text, err));
    TRY(json_check_counts(text, err));
    json_tokener *tokener = json_tokener_new_ex(JSON_MAX_DEPTH);
    if (!tokener) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a JSON parser");
    scanner s = {.text = text};
    const sluice_status status = scan_and_build(&s, tokener, out, err);
    json_tokener_free(tokener);
    buffer_free(&s.copy);
    if (status != SLUICE_OK) {
        json_object_put(*out);
        *out = NULL;
    }
    return status;
}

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

static void write_number(buffer *out, json_object *value) {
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
    if (source && !strpbrk(source, ".eE"))
        buffer_append_string(out, source); /* a long integer */
    else if (isfinite(json_object_get_double(value)))
        write_float(out, json_object_get_double(value));
    else
        buffer_append_string(out, "null");
}

static void write_array(buffer *out, json_object *array) {
    buffer_append_byte(out, '[');
    for (size_t i = 0; i < json_length(array); i++) {
        if (i) buffer_append_string(out, ", ");
        json_write(out, json_object_array_get_idx(array, i));
    }
    buffer_append_byte(out, ']');
}

static void write_object(buffer *out, json_object *object) {
    const char *separator = "";
    buffer_append_byte(out, '{');
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        buffer_append_string(out, separator);
        json_write_string(out, span_of(member.key));
        buffer_append_string(out, ": ");
        json_write(out, member.val);
        separator = ", ";
    }
    buffer_append_byte(out, '}');
}

void json_write(buffer *out, json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: buffer_append_string(out, "null"); break;
    case json_type_boolean:
        buffer_append_string(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
    case json_type_double: write_number(out, value); break;
    case json_type_string: json_write_string(out, json_text(value)); break;
    case json_type_array: write_array(out, value); break;
    case json_type_object: write_object(out, value); break;
    }
}

json_object *json_member(json_object *object, const char *key) {
    json_object *member = NULL;
    json_object_object_get_ex(object, key, &member);
    return member;
}

size_t json_length(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

span json_text(json_object *value) {
    if (!json_object_is_type(value, json_type_string)) return (span){0};
    return (span){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

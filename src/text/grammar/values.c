/* The shapes for one conjunction: its strings, numbers and constants. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/emit.h"
#include "base/utf8.h"
#include "text/grammar/compiler.h"
#include "text/grammar/number.h"

shape *add_shape(builder *b, rule_draft *draft, shape_kind kind, unsigned type) {
    if (++draft->shape_count > MAX_ALTERNATIVES && !draft->loose) {
        b->keyword = NULL;
        builder_refuse(b, "a value has more than %d alternatives that are not constants", MAX_ALTERNATIVES);
    }
    shape *s = KEEP(b, shape, 1);
    s->kind = kind;
    s->type = (uint8_t)type;
    *(draft->last ? &draft->last->next : &draft->made->shapes) = s;
    return draft->last = s;
}

/* ---- Literals */

literal literal_of(builder *b, span text, uint32_t index) {
    int32_t *characters = KEEP(b, int32_t, text.size + 1), *end = characters;
    builder_spend(b, text.size);
    for (size_t at = 0; at < text.size;) *end++ = (int32_t)utf8_next(text, &at);
    *end = END_OF_LITERAL;
    return (literal){characters, index};
}

static int compare_characters(const int32_t *x, const int32_t *y) {
    while (*x == *y && *x != END_OF_LITERAL) x++, y++;
    return *x - *y;
}

static int compare_literals(const void *left, const void *right) {
    const literal *x = left, *y = right;
    const int order = compare_characters(x->characters, y->characters);
    return order ? order : (int)x->member - (int)y->member;
}

void string_set_literals(builder *b, string_shape *s, literal_list list) {
    literal *kept = KEEP(b, literal, list.count);
    builder_spend(b, 64 * list.count);
    if (list.count) qsort(list.at, list.count, sizeof *list.at, compare_literals);
    s->literals = kept;
    s->literal_count = 0;
    for (size_t i = 0; i < list.count; i++)
        if (i == 0 || compare_characters(list.at[i - 1].characters, list.at[i].characters) != 0)
            kept[s->literal_count++] = list.at[i];
}

static void add_literals(builder *b, rule_draft *draft, literal_list list, unsigned type) {
    if (list.count == 0) return;
    string_shape *s = &add_shape(b, draft, SHAPE_STRING, type)->string;
    s->raw = type != JSON_STRING;
    string_set_literals(b, s, list);
}

void finish_rule(builder *b, rule_draft *draft) {
    add_literals(b, draft, draft->strings, JSON_STRING);
    add_literals(b, draft, draft->numbers, JSON_NUMBER);
    add_literals(b, draft, draft->booleans, JSON_BOOLEAN);
    add_literals(b, draft, draft->nulls, JSON_NULL);
}

static void add_word(builder *b, literal_list *list, span text) {
    const literal word = literal_of(b, text, 0);
    PUSH(b, *list, word);
}

/* ---- Strings */

const dfa *pattern_of(compiler *c, span text) {
    buffer_truncate(&c->b->text, 0);
    buffer_append_byte(&c->b->text, '/');
    buffer_append(&c->b->text, text);
    const span key = builder_text(c->b);
    const size_t index = builder_intern(c->b, &c->pattern_index, key.data, key.size);
    if (index == c->patterns.count) PUSH(c->b, c->patterns, dfa_from_pattern(c->b, text));
    return c->patterns.at[index];
}

static const dfa *intersection_of(compiler *c, const dfa *x, const dfa *y) {
    if (!x || !y) return x ? x : y;
    const uintptr_t key[] = {0, (uintptr_t)x, (uintptr_t)y}; /* no pattern's key starts with a zero */
    const size_t index = builder_intern(c->b, &c->pattern_index, key, sizeof key);
    if (index == c->patterns.count) PUSH(c->b, c->patterns, dfa_intersect(c->b, x, y));
    return c->patterns.at[index];
}

string_shape gather_string(compiler *c, const conjunction *all, bool loose) {
    string_shape made = {.open = true, .max_length = ENDLESS};
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        schema_narrow(s, KEY_MIN_LENGTH, KEY_MAX_LENGTH, &made.min_length, &made.max_length);
        if (schema_uses(c->b, s, KEY_PATTERN))
            made.pattern = intersection_of(c, made.pattern, pattern_of(c, json_text(s->values[KEY_PATTERN])));
        if (loose || !schema_uses(c->b, s, KEY_FORMAT)) continue;
        const dfa *format =
            format_named(c->b, c->formats, json_text(s->values[KEY_FORMAT]), &made.max_length);
        made.pattern = intersection_of(c, made.pattern, format);
    }
    if (!loose) made.pattern = intersection_of(c, made.pattern, c->strings);
    return made;
}

bool string_set_pattern(builder *b, string_shape *s, const dfa *pattern) {
    if (s->min_length > s->max_length) return false;
    s->pattern = pattern;
    s->lengths = pattern ? dfa_lengths(b, pattern, s->min_length) : NULL;
    return string_is_viable(s, DFA_START, 0);
}

bool string_allows(builder *b, const string_shape *s, span text) {
    size_t length = 0;
    builder_spend(b, 2 * text.size);
    for (size_t at = 0; at < text.size; length++) utf8_next(text, &at);
    return length >= s->min_length && length <= s->max_length &&
           (!s->pattern || dfa_accepts(s->pattern, text));
}

/* ---- Numbers */

static const struct {
    keyword key, flag; /* in draft 4, a flag makes the bound exclusive */
    bool is_upper;
} bounds[] = {{KEY_MINIMUM, KEY_EXCLUSIVE_MINIMUM, false},
              {KEY_MAXIMUM, KEY_EXCLUSIVE_MAXIMUM, true},
              {KEY_EXCLUSIVE_MINIMUM, KEY_EXCLUSIVE_MINIMUM, false},
              {KEY_EXCLUSIVE_MAXIMUM, KEY_EXCLUSIVE_MAXIMUM, true}};

/* NULL if the schema lacks that one of `bounds`. */
static json_object *bound_of(builder *b, const schema *s, size_t which, bool *exclusive) {
    json_object *bound = s->values[bounds[which].key], *flag = s->values[bounds[which].flag];
    if (!schema_uses(b, s, bounds[which].key) || type_of_value(bound) == JSON_BOOLEAN) return NULL;
    *exclusive = flag == bound || (type_of_value(flag) == JSON_BOOLEAN && json_object_get_boolean(flag));
    return bound;
}

/* 1 if it has none. Validators disagree on multiples of a fraction, such as 0.07 of 0.01. */
static uint64_t divisor_of(builder *b, const schema *s) {
    if (!schema_uses(b, s, KEY_MULTIPLE_OF)) return 1;
    const long double divisor = number_value(s->values[KEY_MULTIPLE_OF]);
    if (divisor < 1 || divisor > 1e18L || divisor != floorl(divisor))
        builder_refuse(b, "only a whole number from 1 to 10^18 can be enforced");
    return (uint64_t)divisor;
}

static void add_number(builder *b, rule_draft *draft, const conjunction *all, unsigned types) {
    number_shape made = number_unbounded();
    if (!(types & TYPE_FRACTION)) number_add_divisor(b, &made, 1);
    for (size_t i = 0; i < all->count; i++) {
        for (size_t which = 0; which < COUNT_OF(bounds); which++) {
            bool exclusive;
            json_object *bound = bound_of(b, all->at[i], which, &exclusive);
            if (bound) number_add_bound(b, &made, bound, bounds[which].is_upper, exclusive);
        }
        if (all->at[i]->values[KEY_MULTIPLE_OF]) number_add_divisor(b, &made, divisor_of(b, all->at[i]));
    }
    if (number_finish(&made)) add_shape(b, draft, SHAPE_NUMBER, JSON_NUMBER)->number = made;
}

static bool number_allowed(builder *b, const schema *s, long double value) {
    for (size_t which = 0; which < COUNT_OF(bounds); which++) {
        bool exclusive;
        json_object *bound = bound_of(b, s, which, &exclusive);
        if (!bound) continue;
        const long double margin = (value - number_value(bound)) * (bounds[which].is_upper ? -1 : 1);
        if (margin < 0 || (margin == 0 && exclusive)) return false;
    }
    builder_spend(b, s->values[KEY_MULTIPLE_OF] ? 200 : 4);
    return !s->values[KEY_MULTIPLE_OF] || fmodl(value, (long double)divisor_of(b, s)) == 0;
}

static void add_number_constant(builder *b, rule_draft *draft, const conjunction *all, json_object *number,
                                unsigned types) {
    const long double value = number_value(number);
    for (size_t i = 0; i < all->count; i++)
        if (!number_allowed(b, all->at[i], value)) return;
    char whole[24];
    if (type_of_value(number) == JSON_NUMBER && fabsl(value) < 1e15L) { /* 1.0 is an integer too */
        snprintf(whole, sizeof whole, "%" PRId64, (int64_t)value);
        add_word(b, &draft->numbers, span_of(whole));
        /* A model that is shown 1.0 and 1.5 may write "1.", and must then still be free to mean the first. */
        if (json_object_is_type(number, json_type_int) || !(types & TYPE_FRACTION)) return;
    }
    builder_spend(b, 1000);
    buffer_truncate(&b->text, 0);
    json_write_exact(&b->text, number);
    add_word(b, &draft->numbers, builder_text(b));
}

/* ---- Constants */

bool values_equal(builder *b, json_object *x, json_object *y) {
    const unsigned type = type_of_value(x);
    builder_spend(b, 4);
    if (type != type_of_value(y)) return false;
    switch (type) {
    case JSON_NULL: return true;
    case JSON_BOOLEAN: return json_object_get_boolean(x) == json_object_get_boolean(y);
    case JSON_STRING: builder_spend(b, json_text(x).size / 32); return span_equal(json_text(x), json_text(y));
    case JSON_ARRAY:
        if (json_length(x) != json_length(y)) return false;
        for (size_t i = 0; i < json_length(x); i++)
            if (!values_equal(b, json_object_array_get_idx(x, i), json_object_array_get_idx(y, i)))
                return false;
        return true;
    case JSON_OBJECT: break;
    default: return number_value(x) == number_value(y);
    }
    json_object_iter entry;
    json_object_object_foreachC(x, entry) {
        json_object *other;
        builder_spend(b, 8 + strlen(entry.key) / 4);
        if (!json_object_object_get_ex(y, entry.key, &other) || !values_equal(b, entry.val, other))
            return false;
    }
    return json_object_object_length(x) == json_object_object_length(y);
}

static bool is_listed(builder *b, json_object *list, json_object *value) {
    for (size_t i = 0; i < json_length(list); i++)
        if (values_equal(b, json_object_array_get_idx(list, i), value)) return true;
    return false;
}

/* Whether every const and enum has the value. It was taken from `source`, which need not be searched. */
static bool all_list(builder *b, const conjunction *all, json_object *source, json_object *value) {
    builder_spend(b, 4 * all->count);
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        json_object *list = s->values[KEY_ENUM], *constant = s->values[KEY_CONST];
        if (schema_uses(b, s, KEY_CONST) && constant != value && !values_equal(b, constant, value))
            return false;
        if (schema_uses(b, s, KEY_ENUM) && list != source && !is_listed(b, list, value)) return false;
    }
    return true;
}

static void add_constants(compiler *c, rule_draft *draft, const conjunction *all, const schema *origin,
                          unsigned types) {
    builder *b = c->b;
    json_object *list = origin->present & KEY_BIT(KEY_CONST) ? NULL : origin->values[KEY_ENUM];
    const string_shape string = types & JSON_STRING ? gather_string(c, all, draft->loose) : (string_shape){0};
    for (size_t i = 0; i < (list ? json_length(list) : 1); i++) {
        json_object *value = list ? json_object_array_get_idx(list, i) : origin->values[KEY_CONST];
        builder_spend(b, 4);
        if (!(type_of_value(value) & types) || !all_list(b, all, list, value)) continue;
        switch (type_of_value(value)) {
        case JSON_NULL: add_word(b, &draft->nulls, span_of("null")); break;
        case JSON_BOOLEAN:
            add_word(b, &draft->booleans, span_of(json_object_get_boolean(value) ? "true" : "false"));
            break;
        case JSON_STRING:
            if (string_allows(b, &string, json_text(value))) add_word(b, &draft->strings, json_text(value));
            break;
        case JSON_ARRAY: add_array(c, draft, all, origin, value); break;
        case JSON_OBJECT: add_object(c, draft, all, origin, value); break;
        default: add_number_constant(b, draft, all, value, types);
        }
    }
}

void add_values(compiler *c, rule_draft *draft, const conjunction *all) {
    builder *b = c->b;
    unsigned types = TYPE_ANY;
    const schema *origin = NULL;
    for (size_t i = 0; i < all->count; i++) {
        const schema *s = all->at[i];
        types &= s->types;
        if ((s->present & KEY_BIT(KEY_CONST)) || (s->values[KEY_ENUM] && !origin)) origin = s;
    }
    if (origin) {
        add_constants(c, draft, all, origin, types);
        return;
    }
    if (types & JSON_STRING) {
        string_shape string = gather_string(c, all, draft->loose);
        if (string_set_pattern(b, &string, string.pattern))
            add_shape(b, draft, SHAPE_STRING, JSON_STRING)->string = string;
    }
    if (types & JSON_NUMBER) add_number(b, draft, all, types);
    if (types & JSON_ARRAY) add_array(c, draft, all, NULL, NULL);
    if (types & JSON_OBJECT) add_object(c, draft, all, NULL, NULL);
    if (types & JSON_NULL) add_word(b, &draft->nulls, span_of("null"));
    if (types & JSON_BOOLEAN) {
        add_word(b, &draft->booleans, span_of("true"));
        add_word(b, &draft->booleans, span_of("false"));
    }
}

#include "text/grammar/keywords.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"

typedef enum {
    ANYTHING,
    SCHEMA,
    SCHEMAS,
    SCHEMA_OR_LIST,
    SCHEMA_MAP,
    COUNT,
    NUMBER,
    BOUND,
    STRING,
    STRINGS,
    ARRAY
} form;

static const char *const form_names[] = {
    [SCHEMA] = "a schema: an object, true or false",
    [SCHEMAS] = "an array of one or more schemas",
    [SCHEMA_OR_LIST] = "a schema",
    [SCHEMA_MAP] = "an object whose members are schemas",
    [COUNT] = "a whole number that is not negative",
    [NUMBER] = "a number",
    [BOUND] = "a number",
    [STRING] = "a string",
    [STRINGS] = "an array of strings",
    [ARRAY] = "an array",
};

static const struct {
    const char *name;
    form form;
} enforced[KEY_COUNT] = {
    [KEY_REF] = {"$ref", STRING},
    [KEY_ALL_OF] = {"allOf", SCHEMAS},
    [KEY_ANY_OF] = {"anyOf", SCHEMAS},
    [KEY_ONE_OF] = {"oneOf", SCHEMAS},
    [KEY_TYPE] = {"type", ANYTHING},
    [KEY_CONST] = {"const", ANYTHING},
    [KEY_ENUM] = {"enum", ARRAY},
    [KEY_MIN_LENGTH] = {"minLength", COUNT},
    [KEY_MAX_LENGTH] = {"maxLength", COUNT},
    [KEY_PATTERN] = {"pattern", STRING},
    [KEY_FORMAT] = {"format", STRING},
    [KEY_MINIMUM] = {"minimum", NUMBER},
    [KEY_MAXIMUM] = {"maximum", NUMBER},
    [KEY_EXCLUSIVE_MINIMUM] = {"exclusiveMinimum", BOUND},
    [KEY_EXCLUSIVE_MAXIMUM] = {"exclusiveMaximum", BOUND},
    [KEY_MULTIPLE_OF] = {"multipleOf", NUMBER},
    [KEY_PREFIX_ITEMS] = {"prefixItems", SCHEMA_OR_LIST},
    [KEY_ITEMS] = {"items", SCHEMA_OR_LIST},
    [KEY_ADDITIONAL_ITEMS] = {"additionalItems", SCHEMA},
    [KEY_MIN_ITEMS] = {"minItems", COUNT},
    [KEY_MAX_ITEMS] = {"maxItems", COUNT},
    [KEY_PROPERTIES] = {"properties", SCHEMA_MAP},
    [KEY_REQUIRED] = {"required", STRINGS},
    [KEY_ADDITIONAL_PROPERTIES] = {"additionalProperties", SCHEMA},
    [KEY_PATTERN_PROPERTIES] = {"patternProperties", SCHEMA_MAP},
    [KEY_PROPERTY_NAMES] = {"propertyNames", SCHEMA},
    [KEY_DISCRIMINATOR] = {"discriminator", ANYTHING},
    [KEY_MIN_PROPERTIES] = {"minProperties", COUNT},
    [KEY_MAX_PROPERTIES] = {"maxProperties", COUNT},
};

enum { IS_FALSE = 1, IS_TRUE = 2, IS_EMPTY = 4 };

/* Every other assertion of drafts 3 to 2020-12. A word in neither list is an annotation. */
static const struct {
    const char *name;
    unsigned applies_to;
    unsigned harmless; /* the values that ask for nothing */
} unenforced[] = {
    {"not", JSON_ANY, IS_FALSE},
    {"if", JSON_ANY, 0},
    {"$dynamicRef", JSON_ANY, 0},
    {"$recursiveRef", JSON_ANY, 0},
    {"extends", JSON_ANY, 0},
    {"disallow", JSON_ANY, 0},
    {"divisibleBy", JSON_ANY, 0},
    {"uniqueItems", JSON_ARRAY, IS_FALSE},
    {"contains", JSON_ARRAY, 0},
    {"unevaluatedItems", JSON_ARRAY, IS_TRUE | IS_EMPTY},
    {"dependencies", JSON_OBJECT, IS_EMPTY},
    {"dependentRequired", JSON_OBJECT, IS_EMPTY},
    {"dependentSchemas", JSON_OBJECT, IS_EMPTY},
    {"unevaluatedProperties", JSON_OBJECT, IS_TRUE | IS_EMPTY},
};

static bool same_word(const char *a, const char *b) {
    return a[0] == b[0] && strcmp(a, b) == 0;
}

unsigned type_of_value(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: return JSON_NULL;
    case json_type_boolean: return JSON_BOOLEAN;
    case json_type_string: return JSON_STRING;
    case json_type_array: return JSON_ARRAY;
    case json_type_object: return JSON_OBJECT;
    default: break;
    }
    const double number = json_object_get_double(value);
    return number == floor(number) ? JSON_NUMBER : TYPE_FRACTION;
}

/* ---- The forms of values */

enum { SCHEMA_TYPES = JSON_OBJECT | JSON_BOOLEAN, NUMBER_TYPES = JSON_NUMBER | TYPE_FRACTION };

static bool is_array_of(builder *b, json_object *value, unsigned types) {
    builder_spend(b, 2 * json_length(value));
    for (size_t i = 0; i < json_length(value); i++)
        if (!(type_of_value(json_object_array_get_idx(value, i)) & types)) return false;
    return json_object_is_type(value, json_type_array);
}

static bool is_schema_map(builder *b, json_object *value) {
    if (!json_object_is_type(value, json_type_object)) return false;
    json_object_iter entry;
    json_object_object_foreachC(value, entry) {
        builder_spend(b, 4);
        if (!(type_of_value(entry.val) & SCHEMA_TYPES)) return false;
    }
    return true;
}

static bool has_form(builder *b, json_object *value, form wanted) {
    const unsigned type = type_of_value(value);
    switch (wanted) {
    case SCHEMA: return type & SCHEMA_TYPES;
    case SCHEMAS: return json_length(value) > 0 && is_array_of(b, value, SCHEMA_TYPES);
    case SCHEMA_OR_LIST: return (type & SCHEMA_TYPES) || is_array_of(b, value, SCHEMA_TYPES);
    case SCHEMA_MAP: return is_schema_map(b, value);
    case COUNT: return type == JSON_NUMBER && json_object_get_double(value) >= 0;
    case NUMBER: return type & NUMBER_TYPES;
    case BOUND: return type & (NUMBER_TYPES | JSON_BOOLEAN); /* a flag in draft 4 */
    case STRING: return type == JSON_STRING;
    case STRINGS: return is_array_of(b, value, JSON_STRING);
    case ARRAY: return type == JSON_ARRAY;
    default: return true;
    }
}

static unsigned type_named(builder *b, json_object *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"string", JSON_STRING},  {"object", JSON_OBJECT}, {"integer", JSON_NUMBER},
                 {"number", NUMBER_TYPES}, {"array", JSON_ARRAY},   {"null", JSON_NULL},
                 {"boolean", JSON_BOOLEAN}};
    builder_spend(b, 8);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (span_equal(json_text(name), span_of(names[i].name))) return names[i].types;
    builder_refuse(b,
                   "it must be string, number, integer, boolean, null, array or object, or a list of those");
}

static unsigned types_named(builder *b, json_object *names) {
    if (!json_object_is_type(names, json_type_array)) return type_named(b, names);
    unsigned types = 0;
    for (size_t i = 0; i < json_length(names); i++)
        types |= type_named(b, json_object_array_get_idx(names, i));
    return types;
}

/* ---- References */

/* A pointer in a URI's fragment has two layers of escapes. This undoes the URI's. */
static char *percent_decoded(builder *b, span text) {
    char *decoded = SCRATCH(b, char, text.size + 1), *end = decoded;
    builder_spend(b, text.size);
    for (size_t i = 0; i < text.size; i++, end++) {
        *end = text.data[i];
        if (*end == '%' && isxdigit((uint8_t)text.data[i + 1]) && isxdigit((uint8_t)text.data[i + 2])) {
            *end = (char)strtol((char[]){text.data[i + 1], text.data[i + 2], '\0'}, NULL, 16);
            i += 2;
        }
        if (!*end) builder_refuse(b, "it holds a zero byte");
    }
    return decoded;
}

/* Follows the part of a pointer after the slash at `*pointer`, which moves past it. */
static json_object *follow(json_object *from, char **pointer) {
    char *key = *pointer, *end = key, *at = key + 1;
    for (; *at && *at != '/'; at++) {
        const bool escaped = at[0] == '~' && (at[1] == '0' || at[1] == '1');
        *end++ = (char)(!escaped ? *at : *++at == '0' ? '~' : '/');
    }
    *end = '\0';
    *pointer = at;
    if (!json_object_is_type(from, json_type_array)) return json_member(from, key);
    const unsigned long index = strtoul(key, &end, 10);
    return isdigit((uint8_t)*key) && !*end ? json_object_array_get_idx(from, index) : NULL;
}

static void note_id(builder *b, schema_set *set, json_object *json) {
    const span id = json_text(json_member(json, "$id"));
    if (json != b->root && id.size && id.data[0] != '#') set->inner_id = json;
}

static json_object *resolve(builder *b, schema_set *set, span reference) {
    if (reference.data[0] != '#' || (reference.size > 1 && reference.data[1] != '/'))
        builder_refuse(b,
                       "only a pointer into this schema, such as #/$defs/name, can be followed, not \"%s\"",
                       utf8_excerpt_of(reference).text);
    json_object *target = b->root;
    for (char *pointer = percent_decoded(b, span_after(reference, 1)); *pointer && target;) {
        builder_spend(b, 16);
        target = follow(target, &pointer);
        note_id(b, set, target);
    }
    if (!(type_of_value(target) & SCHEMA_TYPES))
        builder_refuse(b, "there is no schema at \"%s\"", utf8_excerpt_of(reference).text);
    set->has_references = true;
    return target;
}

/* ---- Schemas */

void schema_refuse(builder *b, const schema *s, const char *name) {
    b->schema = s->json;
    b->keyword = name;
    builder_refuse(b, "this keyword cannot be enforced; remove it, and check it in the reply");
}

static unsigned simple_value_of(json_object *value) {
    if (json_object_is_type(value, json_type_boolean))
        return json_object_get_boolean(value) ? IS_TRUE : IS_FALSE;
    return json_object_is_type(value, json_type_object) && json_object_object_length(value) == 0 ? IS_EMPTY
                                                                                                 : 0;
}

static void read_unenforced(builder *b, schema *s, const char *name, json_object *value) {
    size_t i = 0;
    while (i < COUNT_OF(unenforced) && !same_word(unenforced[i].name, name)) i++;
    if (i == COUNT_OF(unenforced) || (simple_value_of(value) & unenforced[i].harmless)) return;
    if (same_word(name, "if") && !json_member(s->json, "then") && !json_member(s->json, "else")) return;
    if (same_word(name, "not") && (simple_value_of(value) & (IS_TRUE | IS_EMPTY)))
        s->types = 0; /* zod's way to say never */
    else if (unenforced[i].applies_to == JSON_ARRAY)
        s->refused_for_arrays = name;
    else if (unenforced[i].applies_to == JSON_OBJECT)
        s->refused_for_objects = name;
    else
        schema_refuse(b, s, name);
    s->present |= KEY_BIT(KEY_TYPE); /* so that it is not taken for a schema that allows everything */
}

static void read_keyword(builder *b, schema_set *set, schema *s, const char *name, json_object *value) {
    size_t key = 0;
    builder_spend(b, 40);
    while (key < KEY_COUNT && !same_word(enforced[key].name, name)) key++;
    b->keyword = name;
    if (key == KEY_COUNT) {
        if (same_word(name, "$id")) note_id(b, set, s->json);
        read_unenforced(b, s, name, value);
        return;
    }
    const form wanted = key == KEY_PREFIX_ITEMS && !has_form(b, value, ARRAY) ? ARRAY : enforced[key].form;
    if (!has_form(b, value, wanted)) builder_refuse(b, "it must be %s", form_names[wanted]);
    s->present |= KEY_BIT(key);
    s->values[key] = value;
    if (key == KEY_TYPE) s->types &= types_named(b, value);
    if (key == KEY_REF) s->target = resolve(b, set, json_text(value));
}

schema *schema_read(builder *b, schema_set *set, json_object *json) {
    const uintptr_t address = (uintptr_t)json;
    const size_t index = builder_intern(b, &set->index, &address, sizeof address);
    if (index < set->read.count) return set->read.at[index];
    schema *s = SCRATCH(b, schema, 1);
    PUSH(b, set->read, s);
    s->json = b->schema = json;
    s->types = TYPE_ANY;
    if (json_object_is_type(json, json_type_object)) {
        json_object_iter entry;
        json_object_object_foreachC(json, entry) {
            read_keyword(b, set, s, entry.key, entry.val);
        }
    } else if (!json_object_is_type(json, json_type_boolean)) {
        builder_refuse(b, "a schema must be an object, true or false");
    } else if (!json_object_get_boolean(json)) {
        s->present = KEY_BIT(KEY_TYPE);
        s->types = 0;
    }
    if (set->inner_id && set->has_references) schema_refuse(b, &(schema){.json = set->inner_id}, "$id");
    return s;
}

schema *schema_of_constant(builder *b, const schema *origin, json_object *value) {
    schema *s = SCRATCH(b, schema, 1);
    *s = (schema){.json = origin->json, .present = KEY_BIT(KEY_CONST), .types = TYPE_ANY};
    s->values[KEY_CONST] = value;
    return s;
}

bool schema_uses(builder *b, const schema *s, keyword key) {
    if (!(s->present & KEY_BIT(key))) return false;
    b->schema = s->json;
    b->keyword = enforced[key].name;
    return true;
}

static uint32_t as_length(json_object *count) {
    return (uint32_t)MIN_OF(json_object_get_double(count), (double)ENDLESS);
}

void schema_narrow(const schema *s, keyword min_key, keyword max_key, uint32_t *min, uint32_t *max) {
    if (s->values[min_key]) *min = MAX_OF(*min, as_length(s->values[min_key]));
    if (s->values[max_key]) *max = MIN_OF(*max, as_length(s->values[max_key]));
}

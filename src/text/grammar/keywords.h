/* keywords.h - one schema object, with its keywords found and checked, and its reference resolved. This is
 * the list of what is enforced and what is refused. It belongs to its builder's thread. */
#ifndef SLUICE_TEXT_GRAMMAR_KEYWORDS_H
#define SLUICE_TEXT_GRAMMAR_KEYWORDS_H

#include "text/grammar/shape.h"

typedef enum {
    KEY_REF,
    KEY_ALL_OF,
    KEY_ANY_OF,
    KEY_ONE_OF,
    KEY_TYPE,
    KEY_CONST,
    KEY_ENUM,
    KEY_MIN_LENGTH,
    KEY_MAX_LENGTH,
    KEY_PATTERN,
    KEY_FORMAT,
    KEY_MINIMUM,
    KEY_MAXIMUM,
    KEY_EXCLUSIVE_MINIMUM,
    KEY_EXCLUSIVE_MAXIMUM,
    KEY_MULTIPLE_OF,
    KEY_PREFIX_ITEMS,
    KEY_ITEMS,
    KEY_ADDITIONAL_ITEMS,
    KEY_MIN_ITEMS,
    KEY_MAX_ITEMS,
    KEY_PROPERTIES,
    KEY_REQUIRED,
    KEY_ADDITIONAL_PROPERTIES,
    KEY_PATTERN_PROPERTIES,
    KEY_PROPERTY_NAMES,
    KEY_DISCRIMINATOR,
    /* These are enforced only where they ask for nothing that the others do not. */
    KEY_MIN_PROPERTIES,
    KEY_MAX_PROPERTIES,
    KEY_COUNT
} keyword;

#define KEY_BIT(key) (1u << (key))

/* In a set of types, JSON_NUMBER alone means integers. */
enum { TYPE_FRACTION = JSON_ANY + 1, TYPE_ANY = JSON_ANY | TYPE_FRACTION };

typedef struct schema {
    json_object *json;
    uint32_t present; /* KEY_BIT of each; 0 if the schema allows everything */
    unsigned types;
    json_object *values[KEY_COUNT];
    json_object *target; /* of $ref */

    /* A keyword that cannot be enforced, and is a refusal if the value may be of that type. */
    const char *refused_for_arrays, *refused_for_objects;

    bool is_context;        /* it is some schema's `context` */
    struct schema *context; /* this one without its references and choices, once that was needed */
} schema;

/* What has been read of one root. Starts as {0}. */
typedef struct {
    interner index;
    LIST(schema *) read;
    json_object *inner_id; /* a schema with an $id of its own, which would change what references mean */
    bool has_references;
} schema_set;

/* Reads each schema once. */
schema *schema_read(builder *b, schema_set *set, json_object *json);

/* A schema for one value, which is part of a constant of `origin`. */
schema *schema_of_constant(builder *b, const schema *origin, json_object *value);

/* Whether the schema has the keyword. If so, refusals name it from now on. */
bool schema_uses(builder *b, const schema *s, keyword key);

/* Narrows a range of lengths by two keywords. */
void schema_narrow(const schema *s, keyword min_key, keyword max_key, uint32_t *min, uint32_t *max);

/* Refuses a keyword of the schema as one that cannot be enforced. */
_Noreturn void schema_refuse(builder *b, const schema *s, const char *name);

/* One type; a number that is no integer is TYPE_FRACTION. */
unsigned type_of_value(json_object *value);

#endif

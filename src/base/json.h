/* json.h - reads JSON strictly and exactly, with the same results under every version of json-c.
 * Values are json-c's: release them with json_object_put(). One thread uses a value at a time.
 * emit.h writes JSON. */
#ifndef SLUICE_BASE_JSON_H
#define SLUICE_BASE_JSON_H

#include <json-c/json.h>

#include "base/buffer.h"

enum { JSON_MAX_DEPTH = 128 }; /* the innermost value counts as a level */

/* A parsed object takes 800 bytes of memory for 3 of text, so size alone is no bound. */
enum { JSON_MAX_CONTAINERS = 1 << 18, JSON_MAX_VALUES = 1 << 21 };

/* SLUICE_E_ARGUMENT if the text is past those two limits. It allocates nothing, and checks no grammar. */
sluice_status json_check_counts(span text, sluice_error *err);

/* Parses one RFC 8259 value of at most 1 GiB; JSON's null gives NULL. Text that is malformed or past a limit
 * is SLUICE_E_ARGUMENT, and any failed allocation is SLUICE_E_MEMORY. An integer that int64_t cannot hold has
 * the type json_type_double, and keeps every digit when written. Half of a surrogate pair reads as U+FFFD. */
sluice_status json_parse(span text, json_object **out, sluice_error *err);

/* NULL if `object` is not an object, or the member is absent or null. */
json_object *json_member(json_object *object, const char *key);

/* 0 if `array` is not an array. */
size_t json_length(json_object *array);

/* {NULL, 0} if `value` is not a string. Terminated. */
span json_text(json_object *value);

#endif

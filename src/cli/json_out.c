#include "cli/json_out.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/console.h"

static void require_memory(bool got) {
    if (got) return;
    say("no memory for the JSON output");
    exit(EXIT_FAILURE);
}

static json_object *made(json_object *value) {
    require_memory(value != NULL);
    return value;
}

static json_object *put(json_object *parent, const char *key, json_object *value) {
    require_memory(
        (key ? json_object_object_add(parent, key, value) : json_object_array_add(parent, value)) == 0);
    return value;
}

json_object *json_root(void) {
    return made(json_object_new_object());
}

json_object *put_object(json_object *parent, const char *key) {
    return put(parent, key, made(json_object_new_object()));
}

json_object *put_array(json_object *parent, const char *key) {
    return put(parent, key, made(json_object_new_array()));
}

void put_text(json_object *parent, const char *key, const char *value) {
    put(parent, key, made(json_object_new_string(value)));
}

void put_bool(json_object *parent, const char *key, bool value) {
    put(parent, key, made(json_object_new_boolean(value)));
}

void put_count(json_object *parent, const char *key, uint64_t value) {
    put(parent, key, made(json_object_new_uint64(value)));
}

void put_number(json_object *parent, const char *key, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.6g", value);
    put(parent, key, isfinite(value) ? made(json_object_new_double_s(value, digits)) : NULL);
}

void json_print(json_object *root) {
    const char *text = json_object_to_json_string_ext(
        root, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
    require_memory(text != NULL);
    puts(text);
    json_object_put(root);
}

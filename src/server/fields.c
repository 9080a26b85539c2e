#include "server/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* ---- Refusals */

void refuse(refusal *why, int status, const char *format, ...) {
    if (why->status) return;
    why->status = status;
    va_list args;
    va_start(args, format);
    vsnprintf(why->message, sizeof why->message, format, args);
    va_end(args);
}

void refuse_field(refusal *why, const char *key, const char *format, ...) {
    if (why->status) return;
    if (why->list)
        snprintf(why->param, sizeof why->param, "%s[%zu]%s%s", why->list, why->index, key ? "." : "",
                 key ? key : "");
    else
        snprintf(why->param, sizeof why->param, "%s", key ? key : "the request");
    char complaint[sizeof why->message - sizeof why->param];
    va_list args;
    va_start(args, format);
    vsnprintf(complaint, sizeof complaint, format, args);
    va_end(args);
    refuse(why, STATUS_BAD_REQUEST, "%s %s", why->param, complaint);
}

void refuse_unsupported(refusal *why, const char *key, const char *what) {
    if (why->status) return;
    why->code = "unsupported_parameter";
    refuse_field(why, key, "is not supported: %s", what);
}

void refuse_error(refusal *why, const sluice_error *err) {
    const bool theirs = err->status == SLUICE_E_ARGUMENT || err->status == SLUICE_E_UNSUPPORTED ||
                        err->status == SLUICE_E_CONTEXT;
    if (!why->status && err->status == SLUICE_E_ARGUMENT) why->cause = "the prompt cannot be used";
    refuse(why, theirs ? STATUS_BAD_REQUEST : STATUS_FAILED, "%s", err->message);
}

void refuse_prompt(refusal *why, const sluice_error *err, size_t token_limit) {
    if (!why->status && err->status == SLUICE_E_CONTEXT) why->prompt_tokens = token_limit + 1;
    refuse_error(why, err);
}

void refuse_memory(refusal *why) {
    refuse(why, STATUS_FAILED, "the server has no memory for this request");
}

bool fields_within_limits(span json, refusal *why) {
    sluice_error err;
    if (json_check_counts(json, &err) == SLUICE_OK) return true;
    refuse(why, STATUS_TOO_LARGE, "%s", err.message);
    return false;
}

/* ---- Members */

static json_object *typed(refusal *why, json_object *object, const char *key, json_type type,
                          const char *wanted) {
    json_object *value = json_member(object, key);
    if (!value || json_object_is_type(value, type)) return value;
    refuse_field(why, key, "must be %s", wanted);
    return NULL;
}

json_object *field_object(refusal *why, json_object *object, const char *key) {
    return typed(why, object, key, json_type_object, "an object");
}

json_object *field_array(refusal *why, json_object *object, const char *key) {
    return typed(why, object, key, json_type_array, "an array");
}

span field_text(refusal *why, json_object *object, const char *key) {
    return json_text(typed(why, object, key, json_type_string, "a string"));
}

const char *field_string(refusal *why, json_object *object, const char *key) {
    const span text = field_text(why, object, key);
    if (span_of(text.data).size == text.size) return text.data;
    refuse_field(why, key, "must not hold a zero byte");
    return NULL;
}

const char *field_required_string(refusal *why, json_object *object, const char *key) {
    const char *string = field_string(why, object, key);
    if (!string) refuse_field(why, key, "is required");
    return string ? string : "";
}

bool field_flag(refusal *why, json_object *object, const char *key, bool fallback) {
    json_object *value = typed(why, object, key, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

/* NaN if `value` is no number. */
static double number_of(json_object *value) {
    const json_type type = json_object_get_type(value);
    return type == json_type_int || type == json_type_double ? json_object_get_double(value) : NAN;
}

float field_number(refusal *why, json_object *object, const char *key, float least, float most,
                   float fallback) {
    json_object *value = json_member(object, key);
    if (!value) return fallback;
    const double number = number_of(value);
    if (number >= least && number <= most) return (float)number;
    refuse_field(why, key, "must be a number from %g to %g", least, most);
    return fallback;
}

int64_t field_integer(refusal *why, json_object *object, const char *key, int64_t least, int64_t most,
                      int64_t fallback) {
    json_object *value = json_member(object, key);
    if (!value) return fallback;
    const double number = number_of(value);
    if (json_object_is_type(value, json_type_int) || (fabs(number) < 0x1p53 && number == floor(number))) {
        const int64_t integer = json_object_get_int64(value);
        if (integer >= least && integer <= most) return integer;
    }
    refuse_field(why, key, "must be a whole number from %" PRId64 " to %" PRId64, least, most);
    return fallback;
}

bool field_is(json_object *object, const char *key, const char *value) {
    json_object *member = json_member(object, key);
    return json_object_is_type(member, json_type_string) && span_equal(json_text(member), span_of(value));
}

static bool asks_for_something(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_array: return json_length(value) > 0;
    case json_type_object: return json_object_object_length(value) > 0;
    default: return json_object_get_boolean(value);
    }
}

void fields_refuse_lacking(refusal *why, json_object *object, const lacking_field *table) {
    for (; table->key; table++)
        if (asks_for_something(json_member(object, table->key)))
            refuse_unsupported(why, table->key, table->what);
}

void field_each(refusal *why, json_object *object, const char *key, field_visitor *visit, void *user) {
    json_object *array = field_array(why, object, key);
    const bool outermost = !why->list; /* only its index is shown */
    if (outermost) why->list = key;
    for (size_t i = 0; i < json_length(array) && !why->status; i++) {
        json_object *element = json_object_array_get_idx(array, i);
        if (outermost) why->index = i;
        if (json_object_is_type(element, json_type_object))
            visit(user, element);
        else
            refuse_field(why, outermost ? NULL : key, outermost ? "must be an object" : "must hold objects");
    }
    if (outermost) why->list = NULL;
}

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/arith.h"
#include "server/reader.h"

/* ---- Refusals and remarks */

safe_name safe_name_of(span name) {
    safe_name safe = {""};
    const size_t kept = MIN_OF(name.size, sizeof safe.text - sizeof "...");
    for (size_t i = 0; i < kept; i++) {
        const char c = name.data[i];
        const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
                           c == '_' || c == '-' || c == '.';
        safe.text[i] = (char)(plain ? c : '?');
    }
    if (kept < name.size) memcpy(safe.text + kept, "...", sizeof "...");
    return safe;
}

void refuse_field(body_reader *r, const char *key, const char *format, ...) {
    refusal *why = r->why;
    if (why->status) return;
    if (r->cursor.list)
        snprintf(why->param, sizeof why->param, "%s[%zu]%s%s", r->cursor.list, r->cursor.index,
                 key ? "." : "", key ? key : "");
    else
        snprintf(why->param, sizeof why->param, "%s", key ? key : "the request");
    char complaint[sizeof why->message - sizeof why->param];
    va_list args;
    va_start(args, format);
    vsnprintf(complaint, sizeof complaint, format, args);
    va_end(args);
    refuse(why, STATUS_BAD_REQUEST, "%s %s", why->param, complaint);
}

void refuse_unsupported(body_reader *r, const char *key, const char *remedy) {
    if (!r->why->status) r->why->code = "unsupported_parameter";
    refuse_field(r, key, "is not supported: %s", remedy);
}

void refuse_type(body_reader *r, json_object *element, const char *remedy) {
    if (!r->why->status) r->why->code = "unsupported_parameter";
    refuse_field(r, "type", "\"%s\" is not supported: %s", safe_name_of(span_of(type_of(element))).text,
                 remedy);
}

void *allocated(body_reader *r, void *memory) {
    if (!memory) refuse_memory(r->why);
    return memory;
}

bool fields_within_limits(body_reader *r, span json) {
    sluice_error err;
    if (json_check_counts(json, &err) == SLUICE_OK) return true;
    refuse(r->why, STATUS_TOO_LARGE, "%s", err.message);
    return false;
}

void remark(body_reader *r, const char *format, ...) {
    remark_list *remarks = &r->task->remarks;
    if (remarks->count == MAX_REMARKS) return;
    char *line = remarks->line[remarks->count];
    va_list args;
    va_start(args, format);
    vsnprintf(line, MAX_REMARK_BYTES, format, args);
    va_end(args);
    for (size_t i = 0; i < remarks->count; i++)
        if (strcmp(remarks->line[i], line) == 0) return;
    if (++remarks->count == MAX_REMARKS)
        snprintf(line, MAX_REMARK_BYTES, "left out more of a request than the log has named");
}

/* ---- Members */

/* Whether `member` was looked at or, if it is NULL, whether anything in `object` was. */
static bool was_looked_at(const field_cursor *cursor, json_object *object, json_object *member) {
    for (size_t i = cursor->first_lookup; i < cursor->lookups.count; i++) {
        const field_lookup *lookup = &cursor->lookups.item[i];
        if (lookup->object == object && (!member || lookup->member == member)) return true;
    }
    return false;
}

json_object *field_value(body_reader *r, json_object *object, const char *key) {
    if (!json_object_is_type(object, json_type_object)) return NULL;
    json_object *member = json_member(object, key);
    if (was_looked_at(&r->cursor, object, member)) return member;
    field_lookup *lookup = allocated(r, LIST_ADD(r->cursor.lookups));
    if (lookup) *lookup = (field_lookup){object, member};
    return member;
}

static json_object *typed(body_reader *r, json_object *object, const char *key, json_type type,
                          const char *wanted) {
    json_object *value = field_value(r, object, key);
    if (!value || json_object_is_type(value, type)) return value;
    refuse_field(r, key, "must be %s", wanted);
    return NULL;
}

json_object *field_object(body_reader *r, json_object *object, const char *key) {
    return typed(r, object, key, json_type_object, "an object");
}

json_object *field_array(body_reader *r, json_object *object, const char *key) {
    return typed(r, object, key, json_type_array, "an array");
}

span field_text(body_reader *r, json_object *object, const char *key) {
    return json_text(typed(r, object, key, json_type_string, "a string"));
}

const char *field_string(body_reader *r, json_object *object, const char *key) {
    const span text = field_text(r, object, key);
    if (span_of(text.data).size == text.size) return text.data;
    refuse_field(r, key, "must not hold a zero byte");
    return NULL;
}

const char *field_required_string(body_reader *r, json_object *object, const char *key) {
    const char *string = field_string(r, object, key);
    if (!string) refuse_field(r, key, "is required");
    return string ? string : "";
}

span field_replayed(body_reader *r, json_object *object, const char *key) {
    return json_text(field_value(r, object, key));
}

bool field_flag(body_reader *r, json_object *object, const char *key, bool fallback) {
    json_object *value = typed(r, object, key, json_type_boolean, "true or false");
    return value ? json_object_get_boolean(value) : fallback;
}

/* NaN if `value` is no number. */
static double number_of(json_object *value) {
    const json_type type = json_object_get_type(value);
    return type == json_type_int || type == json_type_double ? json_object_get_double(value) : NAN;
}

float field_number(body_reader *r, json_object *object, const char *key, float least, float most,
                   float fallback) {
    json_object *value = field_value(r, object, key);
    if (!value) return fallback;
    const double number = number_of(value);
    if (number >= least && number <= most) return (float)number;
    refuse_field(r, key, "must be a number from %g to %g", least, most);
    return fallback;
}

int64_t field_integer(body_reader *r, json_object *object, const char *key, int64_t least, int64_t most,
                      int64_t fallback) {
    json_object *value = field_value(r, object, key);
    const double number = number_of(value);
    if (!value || number == -1) return fallback;
    if (json_object_is_type(value, json_type_int) || (fabs(number) < 0x1p53 && number == floor(number))) {
        const int64_t integer = json_object_get_int64(value);
        if (integer >= least && integer <= most) return integer;
    }
    refuse_field(r, key, "must be a whole number from %" PRId64 " to %" PRId64, least, most);
    return fallback;
}

bool field_is(body_reader *r, json_object *object, const char *key, const char *value) {
    const span text = field_replayed(r, object, key);
    return text.data && span_equal(text, span_of(value));
}

const char *type_of(json_object *object) {
    const span type = json_text(json_member(object, "type"));
    return type.data ? type.data : "";
}

bool type_is(json_object *object, const char *type) {
    return strcmp(type_of(object), type) == 0;
}

bool type_begins(json_object *object, const char *prefix) {
    return strncmp(type_of(object), prefix, strlen(prefix)) == 0;
}

static bool asks_for_something(json_object *value, double neutral) {
    switch (json_object_get_type(value)) {
    case json_type_null: return false;
    case json_type_array: return json_length(value) > 0;
    case json_type_object: return json_object_object_length(value) > 0;
    case json_type_string: return json_text(value).size > 0;
    default: return json_object_get_double(value) != neutral && json_object_get_double(value) != -1;
    }
}

void fields_refuse_lacking(body_reader *r, json_object *object, const lacking_field *table) {
    for (; table->key; table++)
        if (asks_for_something(field_value(r, object, table->key), table->neutral))
            refuse_unsupported(r, table->key, table->remedy);
}

/* ---- What nobody read */

/* Labels, and hints for another server's cache. Wherever they stand, they change no reply. */
static bool is_bookkeeping(const char *key) {
    static const char *const keys[] = {"id",
                                       "type",
                                       "status",
                                       "index",
                                       "model",
                                       "metadata",
                                       "user",
                                       "annotations",
                                       "logprobs",
                                       "signature",
                                       "cache_control",
                                       "prompt_cache_key",
                                       "prompt_cache_breakpoint"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (strcmp(key, keys[i]) == 0) return true;
    return false;
}

/* `parent` is one of our own keys, or "". */
static void remark_unread(body_reader *r, json_object *object, const char *parent) {
    if (!json_object_is_type(object, json_type_object) || r->why->status) return;
    json_object_iter member;
    json_object_object_foreachC(object, member) {
        if (!member.val || r->task->remarks.count == MAX_REMARKS) continue;
        if (was_looked_at(&r->cursor, member.val, NULL))
            remark_unread(r, member.val, member.key);
        else if (!was_looked_at(&r->cursor, object, member.val) && !is_bookkeeping(member.key))
            remark(r, "ignored the field %s%s%s", parent, *parent ? "." : "",
                   safe_name_of(span_of(member.key)).text);
    }
}

void fields_remark_unread(body_reader *r) {
    remark_unread(r, r->body, "");
}

void fields_skip_rest(body_reader *r) {
    r->cursor.skip_rest = true;
}

/* ---- Lists */

static void visit_each(body_reader *r, json_object *array, const char *key, field_visitor *visit,
                       bool objects) {
    field_cursor *cursor = &r->cursor;
    const field_cursor outer = *cursor;
    if (!outer.list) cursor->list = key;
    cursor->first_lookup = outer.lookups.count;
    for (size_t i = 0; i < json_length(array) && !r->why->status; i++) {
        json_object *element = json_object_array_get_idx(array, i);
        if (!outer.list) cursor->index = i;
        cursor->skip_rest = false;
        if (!objects || json_object_is_type(element, json_type_object))
            visit(r, element);
        else
            refuse_field(r, outer.list ? key : NULL, outer.list ? "must hold objects" : "must be an object");
        if (!cursor->skip_rest) remark_unread(r, element, key);
        cursor->lookups.count = cursor->first_lookup;
    }
    cursor->list = outer.list;
    cursor->first_lookup = outer.first_lookup;
    cursor->skip_rest = outer.skip_rest;
}

void field_each(body_reader *r, json_object *object, const char *key, field_visitor *visit) {
    visit_each(r, field_array(r, object, key), key, visit, true);
}

void field_each_as(body_reader *r, json_object *object, const char *key, const char *name,
                   field_visitor *visit) {
    visit_each(r, field_array(r, object, key), name, visit, true);
}

void field_each_value(body_reader *r, json_object *object, const char *key, field_visitor *visit) {
    visit_each(r, field_array(r, object, key), key, visit, false);
}

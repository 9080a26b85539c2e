#include "base/emit.h"
#include "server/reader.h"

static const char ANY_OBJECT[] = "{\"type\": \"object\"}";

/* NULL if the request is refused, as it is for a second format. */
static answer_format *start_format(body_reader *r, const char *field) {
    answer_format *format = &r->task->format;
    if (format->field) refuse_field(r, field, "cannot be used with %s: give one format", format->field);
    if (r->why->status) return NULL;
    format->field = field;
    return format;
}

/* From `text`, unless that is NULL. */
static void set_schema(body_reader *r, const char *field, json_object *schema, const char *text) {
    answer_format *format = start_format(r, field);
    if (!format) return;
    if (text)
        buffer_append_string(&format->text, text);
    else
        json_write_exact(&format->text, schema);
    if (format->text.failed) refuse_memory(r->why);
    r->task->request.json_schema = buffer_span(&format->text).data;
}

/* vLLM and SGLang also take a schema as JSON in a string. */
static void read_schema(body_reader *r, json_object *from, const char *key, const char *field) {
    json_object *schema = field_value(r, from, key);
    const char *text = json_text(schema).data ? field_string(r, from, key) : NULL;
    if (schema && (!text || *text)) set_schema(r, field, schema, text);
}

static void read_choices(body_reader *r, json_object *from, const char *key, const char *field) {
    json_object *list = field_array(r, from, key);
    const size_t count = json_length(list);
    answer_format *format = count ? start_format(r, field) : NULL;
    if (format) format->choices = allocated(r, calloc(count, sizeof *format->choices));
    if (!format || !format->choices) return;
    for (size_t i = 0; i < count && !r->why->status; i++) {
        const span choice = json_text(json_object_array_get_idx(list, i));
        if (!choice.data) refuse_field(r, field, "must hold strings");
        format->choices[i].size = choice.size;
        buffer_append(&format->text, choice);
    }
    if (format->text.failed) refuse_memory(r->why);
    if (r->why->status) return;
    const char *next = buffer_span(&format->text).data; /* it no longer moves */
    for (size_t i = 0; i < count; next += format->choices[i++].size) format->choices[i].data = next;
    r->task->request.choices = format->choices;
    r->task->request.choice_count = count;
}

void format_read_typed(body_reader *r, json_object *format, const char *field) {
    if (!format || json_object_object_length(format) == 0 || type_is(format, "text")) return;
    json_object *wrapped = field_object(r, format, "json_schema"), *holder = wrapped ? wrapped : format;
    json_object *schema = field_value(r, holder, "schema");
    field_value(r, holder, "name");
    field_flag(r, holder, "strict", true); /* a schema is enforced either way */
    if (!type_is(format, "json_schema") && !type_is(format, "json_object"))
        refuse_unsupported(r, field, "its type must be text, json_object or json_schema");
    else if (schema) /* llama.cpp takes one with json_object too */
        set_schema(r, field, schema, NULL);
    else if (type_is(format, "json_object"))
        set_schema(r, field, NULL, ANY_OBJECT);
    else
        refuse_field(r, field, "of type json_schema needs a \"schema\"");
}

static void read_structured_outputs(body_reader *r, json_object *options) {
    static const char remedy[] = "in structured_outputs, use json, json_object or choice";
    static const lacking_field lacking[] = {
        {"regex", remedy, 0}, {"grammar", remedy, 0}, {"structural_tag", remedy, 0}, {0}};
    fields_refuse_lacking(r, options, lacking);
    read_schema(r, options, "json", "structured_outputs.json");
    read_choices(r, options, "choice", "structured_outputs.choice");
    if (field_flag(r, options, "json_object", false))
        set_schema(r, "structured_outputs.json_object", NULL, ANY_OBJECT);
}

void format_read(body_reader *r, json_object *from) {
    format_read_typed(r, field_object(r, from, "response_format"), "response_format");
    if (field_is(r, from, "format", "json"))
        set_schema(r, "format", NULL, ANY_OBJECT);
    else
        read_schema(r, from, "format", "format");
    read_schema(r, from, "json_schema", "json_schema");
    read_schema(r, from, "guided_json", "guided_json");
    read_choices(r, from, "guided_choice", "guided_choice");
    read_structured_outputs(r, field_object(r, from, "structured_outputs"));
}

void format_free(answer_format *format) {
    buffer_free(&format->text);
    free(format->choices);
    *format = (answer_format){0};
}

#include "text/arguments.h"

/* The type of a JSON value that begins with this byte; 0 if none does. */
static unsigned type_starting_with(char byte) {
    switch (byte) {
    case '{': return VALUE_OBJECT;
    case '[': return VALUE_ARRAY;
    case 't':
    case 'f': return VALUE_BOOLEAN;
    case 'n': return VALUE_NULL;
    default: return byte == '-' || (byte >= '0' && byte <= '9') ? VALUE_NUMBER : 0;
    }
}

void arguments_open(argument_writer *w, json_object *tool) {
    w->tool = tool;
    w->has_members = false;
    buffer_append_byte(&w->json, '{');
}

void arguments_close(argument_writer *w) {
    buffer_append_byte(&w->json, '}');
}

void argument_begin(argument_writer *w, span key) {
    if (w->has_members) buffer_append_byte(&w->json, ',');
    json_write_string(&w->json, key);
    buffer_append_byte(&w->json, ':');
    buffer_truncate(&w->value, 0);
    w->types = tool_argument_types(w->tool, key.data);
    w->has_members = true;
    w->in_string = false;
}

void argument_append(argument_writer *w, span text) {
    if (text.size == 0) return;
    const bool first = !w->in_string && w->value.size == 0;
    if (first && (w->types & VALUE_STRING) && !(w->types & type_starting_with(text.data[0]))) {
        w->in_string = true;
        buffer_append_byte(&w->json, '"');
    }
    if (w->in_string)
        json_write_escaped(&w->json, text);
    else
        buffer_append(&w->value, text);
}

static bool is_allowed_json(argument_writer *w, span text) {
    if (text.size == 0 || !(w->types & type_starting_with(text.data[0]))) return false;
    json_object *parsed;
    const sluice_status status = json_parse(text, &parsed, NULL);
    json_object_put(parsed);
    if (status == SLUICE_E_MEMORY) w->json.failed = true;
    return status == SLUICE_OK;
}

void argument_end(argument_writer *w) {
    if (w->in_string) {
        buffer_append_byte(&w->json, '"');
        return;
    }
    const span raw = buffer_span(&w->value), trimmed = span_trim(raw);
    /* Where a string is allowed, "7\n" is one: as a number it would lose its newline. */
    const bool spaced_string = (w->types & VALUE_STRING) && trimmed.size != raw.size;
    if (!spaced_string && is_allowed_json(w, trimmed))
        buffer_append(&w->json, trimmed);
    else
        json_write_string(&w->json, raw);
}

sluice_status arguments_status(const argument_writer *w, sluice_error *err) {
    TRY(buffer_status(&w->json, err));
    return buffer_status(&w->value, err);
}

void arguments_free(argument_writer *w) {
    buffer_free(&w->json);
    buffer_free(&w->value);
}

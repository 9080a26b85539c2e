/* emit.h - writes all of our JSON. Most comes from a pattern, so that the code shows what goes on the wire:
 *
 *     emit(out, "{'index':%d,'text':%.*s}", index, SPAN(text));
 *
 * A ' becomes ". The conversions are printf's, so the compiler checks them, but each writes a JSON value:
 *
 *     %s, %.*s   a quoted string, in which invalid UTF-8 becomes U+FFFD
 *     %d, %zu    an integer, as is "%" PRIu64
 *     %i         true or false
 *     %g         a number with a float's precision, or -9999 if it is not finite, as in OpenAI's logprobs
 *     %.6g       a number with six digits, or null if it is not finite
 *     %p         a json_object
 *
 * Any thread, on a buffer of its own. */
#ifndef SLUICE_BASE_EMIT_H
#define SLUICE_BASE_EMIT_H

#include "base/json.h"

#define SPAN(text) (int)(text).size, (text).data

void emit(buffer *out, const char *pattern, ...) __attribute__((format(printf, 2, 3)));

/* A string, or null for NULL. */
void emit_nullable(buffer *out, const char *string);

/* A comma, unless an array or an object has just opened. */
void emit_separator(buffer *out);

/* Copies JSON that has no spaces between its tokens, and gives each member and element a line. */
void emit_indented(buffer *out, span json);

/* Writes what Python's json.dumps(value, ensure_ascii=False) would: the form that the models were
 * trained on. Keys keep their order. */
void json_write(buffer *out, json_object *value);

/* Likewise, but a number with a fraction or an exponent keeps the digits that json_parse() read. */
void json_write_exact(buffer *out, json_object *value);

/* Writes valid UTF-8 as a JSON string, or as part of one without the quotes. */
void json_write_string(buffer *out, span text);
void json_write_escaped(buffer *out, span text);

/* A server-sent event is JSON on one line between these two. `name` may be NULL. */
void emit_event_start(buffer *out, const char *name);
void emit_event_end(buffer *out);

#endif

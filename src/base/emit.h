/* emit.h - writes JSON from a pattern, so that the code shows what goes on the wire:
 *
 *     emit(out, "{'index':%d,'text':%.*s}", index, SPAN(text));
 *
 * A ' becomes ". The conversions are printf's, so the compiler checks them, but each writes a JSON value:
 *
 *     %s, %.*s   a quoted string, in which invalid UTF-8 becomes U+FFFD
 *     %d, %zu    an integer
 *     %g         a number with a float's precision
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

/* A server-sent event is JSON on one line between these two. `name` may be NULL. */
void emit_event_start(buffer *out, const char *name);
void emit_event_end(buffer *out);

#endif

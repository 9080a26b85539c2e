/* arguments.h - writes a call's keys and values, as the model spells them, as one JSON object.
 * The model writes a string raw and anything else as JSON, so only the schema tells 7 from "7". A string
 * is passed on as it arrives. Any other value waits for its end, and then goes out as written if it is
 * JSON of a type that the schema allows, or else as a string. Nothing is lost either way.
 * One writer belongs to one thread. */
#ifndef SLUICE_TEXT_ARGUMENTS_H
#define SLUICE_TEXT_ARGUMENTS_H

#include "text/tools.h"

/* Starts as {0}. */
typedef struct {
    buffer json;  /* written so far; the caller may empty it at any time */
    buffer value; /* waits while its type is in doubt */
    json_object *tool;
    unsigned types;
    bool has_members, in_string;
} argument_writer;

/* Starts an object. `tool` is NULL for one that the request did not define. */
void arguments_open(argument_writer *w, json_object *tool);
void arguments_close(argument_writer *w);

/* Between these two, the value comes in pieces of valid UTF-8. `key` is terminated. */
void argument_begin(argument_writer *w, span key);
void argument_append(argument_writer *w, span text);
void argument_end(argument_writer *w);

sluice_status arguments_status(const argument_writer *w, sluice_error *err);
void arguments_free(argument_writer *w);

#endif

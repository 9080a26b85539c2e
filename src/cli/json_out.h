/* json_out.h - builds the object that --json prints. Running out of memory here ends the program, so that
 * no script is handed an object with parts missing. */
#ifndef SLUICE_CLI_JSON_OUT_H
#define SLUICE_CLI_JSON_OUT_H

#include <json-c/json.h>
#include <stdbool.h>
#include <stdint.h>

json_object *json_root(void);

/* Each adds a member to an object or, with a NULL key, an element to an array. */
json_object *put_object(json_object *parent, const char *key);
json_object *put_array(json_object *parent, const char *key);
void put_text(json_object *parent, const char *key, const char *value);
void put_bool(json_object *parent, const char *key, bool value);
void put_count(json_object *parent, const char *key, uint64_t value);
void put_number(json_object *parent, const char *key, double value); /* null unless it is finite */

/* Prints it on standard output, and frees it. */
void json_print(json_object *root);

#endif

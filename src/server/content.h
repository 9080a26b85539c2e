/* content.h - the parts of a message or of a tool's result, in all the APIs' spellings, which do not clash.
 * Text is read, in whatever wrapping it comes, and so are images if the model can see. Anything else becomes
 * a note to the model and a remark for the log. A note depends on its part alone, so the prefix cache still
 * holds on the next turn. Whether such a part is refused instead depends on where it stands, which
 * conversation.c decides. The reader's thread only.
 */
#ifndef SLUICE_SERVER_CONTENT_H
#define SLUICE_SERVER_CONTENT_H

#include "server/fields.h"

/* Adds the member `key` of `object` to the last message: a string, or an array of parts for `visit`. */
void content_add(body_reader *r, json_object *object, const char *key, field_visitor *visit);

/* Adds one part. An API's own visitor ends with this. */
void content_add_part(body_reader *r, json_object *part);

/* Adds the note for media of that type, which a message holds outside its parts. */
void content_add_media(body_reader *r, const char *type);

/* Adds "[kind: title; detail]", to say what the text after it is. Either span may be empty. */
void content_add_heading(body_reader *r, const char *kind, span title, span detail);

/* Tells the model if a result's members say that the tool failed, or has not finished. */
void content_add_outcome(body_reader *r, json_object *result);

/* Adds a note that shows the type and the text of an item that has no place in the chat format. */
void content_add_note(body_reader *r, json_object *item);

#endif

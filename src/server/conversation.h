/* conversation.h - gathers messages and tools from any wire API, piece by piece, and makes the prompt.
 * Text is copied; names and ids are not, unless it says so. After a refusal every function does nothing.
 * One thread. */
#ifndef SLUICE_SERVER_CONVERSATION_H
#define SLUICE_SERVER_CONVERSATION_H

#include "server/fields.h"
#include "server/list.h"

enum { MAX_TOOL_NAME_BYTES = 256 }; /* the library's limit */

typedef struct {
    sluice_role role;
    buffer text, reasoning;
    bool has_reasoning; /* otherwise the renderer looks for tags in the text */
    LIST_OF(sluice_call) calls;
    const char *call_id;
    LIST_OF(const char *) tool_names;
} turn;

/* Starts as {.why = ...}. */
typedef struct {
    refusal *why;
    const char *joiner; /* goes between the pieces of a message, except an assistant's; may be NULL */
    sluice_effort effort;
    sluice_history history;
    bool continue_last;
    size_t token_limit;

    LIST_OF(turn) turns;
    buffer tools;                     /* a JSON array that is still open */
    LIST_OF(const char *) tool_names; /* of those */
    LIST_OF(char *) copies;
} conversation;

void conversation_free(conversation *c);

/* A copy that lasts as long as the conversation; "" after a refusal. Empties `text`. */
const char *conversation_keep(conversation *c, buffer *text);

/* Reads a message's "role": system, developer, user, assistant or tool. */
sluice_role conversation_read_role(conversation *c, json_object *message);

void conversation_start(conversation *c, sluice_role role);
void conversation_start_result(conversation *c, const char *call_id);

/* NULL if there is none. */
const turn *conversation_last(const conversation *c);

/* These add to the last message. */
void conversation_add_text(conversation *c, span text);
void conversation_add_reasoning(conversation *c, span text);
void conversation_add_call(conversation *c, sluice_call call);
void conversation_add_found_tool(conversation *c, const char *name);

/* Adds the member `key` of `object`: a string, or an array of parts, which go to `visit`. */
void conversation_add_content(conversation *c, json_object *object, const char *key, field_visitor *visit,
                              void *user);

/* For a part whose type the API's reader does not know. */
void conversation_refuse_part(conversation *c, json_object *part);

typedef struct {
    const char *name;
    span description;        /* may be {0} */
    json_object *parameters; /* may be NULL */
    bool deferred;           /* shown only once a search has found it */
} tool_offer;

void conversation_offer(conversation *c, tool_offer tool);

/* Offers a function object as it stands, since the order of its keys shows in the prompt. */
void conversation_offer_function(conversation *c, json_object *function);

bool conversation_offers(const conversation *c, const char *name);

/* NULL after a refusal. */
sluice_prompt *conversation_render(conversation *c, const sluice_model *model);

#endif

/* conversation.h - gathers messages from any wire API, and makes the prompt.
 * It copies all that it is given, so the body's tree can be freed first. Whatever a client replays is taken,
 * however broken: a refusal would come again with every later request. The reader's thread only. */
#ifndef SLUICE_SERVER_CONVERSATION_H
#define SLUICE_SERVER_CONVERSATION_H

#include "server/images.h"

typedef struct {
    sluice_role role;
    buffer text, reasoning;
    bool has_reasoning; /* otherwise the renderer looks for tags in the text */
    LIST_OF(sluice_call) calls;
    const char *call_id;
    LIST_OF(const char *) tool_names;
    LIST_OF(sluice_image) images;     /* the message owns their files */
    LIST_OF(image_facts) image_facts; /* one for each */

    bool ends_in_paragraph; /* what is added next starts after a blank line */
    bool replayed;          /* a user's message that is not, or not all, what a person has just sent */
    bool expires;           /* it is left out once a user's message or a result follows it */
} turn;

/* The first part that the model cannot read, in the latest user's message that has one. */
typedef struct {
    bool present;
    size_t turn;
    const char *list; /* where it stands in the request */
    size_t index;
    safe_name type;
    char reason[320]; /* of an image that the model could have seen; otherwise empty */
} unreadable_part;

typedef struct {
    const char *joiner; /* goes between the parts of a message, except an assistant's; may be NULL */
    sluice_effort effort;
    bool reasoning_off; /* whatever the effort */
    sluice_history history;
    bool continue_last;
    size_t first_message; /* of the request, where a summary stands for those before it */

    LIST_OF(turn) turns;
    unreadable_part unreadable;
    LIST_OF(char *) copies;
} conversation;

void conversation_free(conversation *c);

/* Reads a message's "role", and refuses a user's message that has no "content" at all. */
sluice_role conversation_read_role(body_reader *r, json_object *message);

/* Each gives the last message, or NULL if there is none or the request is refused. */
turn *conversation_last(body_reader *r);
turn *conversation_start(body_reader *r, sluice_role role);
turn *conversation_start_result(body_reader *r, span call_id);

/* Continues the last message if it has that role. */
turn *conversation_join(body_reader *r, sluice_role role);

/* Adds, as the user's, a summary that stands for earlier messages. */
void conversation_add_summary(body_reader *r, span summary);

/* ---- These add to the last message */

void conversation_add_text(body_reader *r, span text);
void conversation_add_reasoning(body_reader *r, span text);

/* Starts a paragraph that stands apart from the text around it. The caller writes it to the buffer that this
 * gives, which is NULL after a refusal. */
buffer *conversation_open_paragraph(body_reader *r);
void conversation_add_paragraph(body_reader *r, const char *text);

/* `arguments` is an object, or a string that holds one. With a `key`, it is the value of that one argument.
 */
void conversation_add_call(body_reader *r, span id, span name, const char *key, json_object *arguments);
void conversation_add_found_tool(body_reader *r, span name);

/* Takes over the file. */
void conversation_add_image(body_reader *r, buffer *file, image_facts facts);

/* Records that the last message holds a part that the model cannot read. */
void conversation_mark_unreadable(body_reader *r, const char *type);

/* Likewise, of an image in the message `t`, which stands at list[index] in the request. */
void conversation_mark_bad_image(body_reader *r, const turn *t, const char *list, size_t index,
                                 const char *reason);

/* Sets the task's prompt. `tools` is as in sluice_chat. */
void conversation_render(body_reader *r, const char *tools);

#endif

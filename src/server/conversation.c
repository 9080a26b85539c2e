#include "server/conversation.h"

#include "base/arith.h"
#include "base/emit.h"

void conversation_free(conversation *c) {
    for (size_t i = 0; i < c->turns.count; i++) {
        turn *t = &c->turns.item[i];
        buffer_free(&t->text);
        buffer_free(&t->reasoning);
        free(t->calls.item);
        free(t->tool_names.item);
    }
    for (size_t i = 0; i < c->copies.count; i++) free(c->copies.item[i]);
    free(c->turns.item);
    free(c->tool_names.item);
    free(c->copies.item);
    buffer_free(&c->tools);
}

/* Passes on the result of an allocation. */
static void *checked(conversation *c, void *allocated) {
    if (!allocated) refuse_memory(c->why);
    return allocated;
}

const char *conversation_keep(conversation *c, buffer *text) {
    char **slot = checked(c, text->failed ? NULL : LIST_ADD(c->copies));
    if (slot) *slot = checked(c, strdup(buffer_span(text).data));
    buffer_free(text);
    return slot && *slot ? *slot : "";
}

/* ---- Messages */

sluice_role conversation_read_role(conversation *c, json_object *message) {
    static const char *const names[] = {[SLUICE_ROLE_USER] = "user",
                                        [SLUICE_ROLE_ASSISTANT] = "assistant",
                                        [SLUICE_ROLE_SYSTEM] = "system",
                                        [SLUICE_ROLE_DEVELOPER] = "developer",
                                        [SLUICE_ROLE_TOOL] = "tool"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (field_is(message, "role", names[i])) return (sluice_role)i;
    refuse_field(c->why, "role", "must be system, developer, user, assistant or tool");
    return SLUICE_ROLE_USER;
}

static turn *last_turn(const conversation *c) {
    return c->why->status || c->turns.count == 0 ? NULL : &c->turns.item[c->turns.count - 1];
}

const turn *conversation_last(const conversation *c) {
    return last_turn(c);
}

void conversation_start(conversation *c, sluice_role role) {
    turn *t = c->why->status ? NULL : checked(c, LIST_ADD(c->turns));
    if (t) t->role = role;
}

void conversation_start_result(conversation *c, const char *call_id) {
    conversation_start(c, SLUICE_ROLE_TOOL);
    turn *t = last_turn(c);
    if (t) t->call_id = call_id;
}

void conversation_add_text(conversation *c, span text) {
    turn *t = last_turn(c);
    if (!t || text.size == 0) return;
    /* The model's own words must come back as it wrote them. */
    if (t->text.size > 0 && t->role != SLUICE_ROLE_ASSISTANT) buffer_append_string(&t->text, c->joiner);
    buffer_append(&t->text, text);
}

void conversation_add_reasoning(conversation *c, span text) {
    turn *t = last_turn(c);
    if (!t) return;
    t->has_reasoning = true;
    buffer_append(&t->reasoning, text);
}

void conversation_add_call(conversation *c, sluice_call call) {
    fields_within_limits(span_of(call.arguments), c->why); /* the renderer parses them */
    turn *t = last_turn(c);
    sluice_call *slot = t ? checked(c, LIST_ADD(t->calls)) : NULL;
    if (slot) *slot = call;
}

void conversation_add_found_tool(conversation *c, const char *name) {
    turn *t = last_turn(c);
    const char **slot = t ? checked(c, LIST_ADD(t->tool_names)) : NULL;
    if (slot) *slot = name;
}

void conversation_add_content(conversation *c, json_object *object, const char *key, field_visitor *visit,
                              void *user) {
    json_object *content = json_member(object, key);
    if (json_object_is_type(content, json_type_string))
        conversation_add_text(c, json_text(content));
    else if (json_object_is_type(content, json_type_array))
        field_each(c->why, object, key, visit, user);
    else if (content)
        refuse_field(c->why, key, "must be a string or an array");
}

void conversation_refuse_part(conversation *c, json_object *part) {
    const char *type = field_required_string(c->why, part, "type");
    if (c->why->status) return;
    c->why->code = "unsupported_parameter";
    c->why->cause = "a message holds content that is not text";
    refuse_field(c->why, NULL,
                 "holds content of type \"%.64s\", which is not supported: Sluice reads only text", type);
}

/* ---- Tools */

static void start_tool(conversation *c, const char *name) {
    const char **slot = checked(c, LIST_ADD(c->tool_names));
    if (slot) *slot = name;
    buffer_append_byte(&c->tools, c->tools.size ? ',' : '[');
}

void conversation_offer(conversation *c, tool_offer tool) {
    start_tool(c, tool.name);
    emit(&c->tools, "{'name':%s", tool.name);
    if (tool.description.data) emit(&c->tools, ",'description':%.*s", SPAN(tool.description));
    if (tool.parameters) emit(&c->tools, ",'parameters':%p", (void *)tool.parameters);
    emit(&c->tools, tool.deferred ? ",'defer_loading':true}" : "}");
}

void conversation_offer_function(conversation *c, json_object *function) {
    start_tool(c, field_required_string(c->why, function, "name"));
    field_object(c->why, function, "parameters");
    emit(&c->tools, "{'function':%p}", (void *)function);
}

bool conversation_offers(const conversation *c, const char *name) {
    for (size_t i = 0; i < c->tool_names.count; i++)
        if (strcmp(c->tool_names.item[i], name) == 0) return true;
    return false;
}

/* ---- The prompt */

static sluice_text text_of(conversation *c, const buffer *b) {
    if (b->failed) refuse_memory(c->why);
    return (sluice_text){buffer_span(b).data, b->size};
}

static sluice_message message_of(conversation *c, const turn *t) {
    return (sluice_message){.size = sizeof(sluice_message),
                            .role = t->role,
                            .text = text_of(c, &t->text),
                            .reasoning = t->has_reasoning ? text_of(c, &t->reasoning) : (sluice_text){0},
                            .calls = t->calls.item,
                            .call_count = t->calls.count,
                            .call_id = t->call_id,
                            .tool_names = t->tool_names.item,
                            .tool_name_count = t->tool_names.count};
}

sluice_prompt *conversation_render(conversation *c, const sluice_model *model) {
    if (c->turns.count == 0) refuse(c->why, STATUS_BAD_REQUEST, "a request needs at least one message");
    sluice_message *messages = last_turn(c) ? checked(c, calloc(c->turns.count, sizeof *messages)) : NULL;
    if (!messages) return NULL;
    for (size_t i = 0; i < c->turns.count; i++) messages[i] = message_of(c, &c->turns.item[i]);
    if (c->tools.size) buffer_append_byte(&c->tools, ']');
    const sluice_text tools = text_of(c, &c->tools);
    const sluice_chat chat = {.size = sizeof chat,
                              .messages = messages,
                              .message_count = c->turns.count,
                              .tools = tools.size ? tools.data : NULL,
                              .effort = c->effort,
                              .history = c->history,
                              .continue_last = c->continue_last,
                              .token_limit = c->token_limit};
    sluice_prompt *prompt = NULL;
    sluice_error err;
    if (!c->why->status && sluice_prompt_from_chat(&prompt, model, &chat, &err) != SLUICE_OK)
        refuse_prompt(c->why, &err, c->token_limit);
    free(messages);
    return prompt;
}

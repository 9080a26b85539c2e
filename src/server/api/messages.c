/* messages.c - Anthropic's POST /v1/messages. Reasoning travels as "thinking" blocks. */
#include <stdio.h>

#include "server/api.h"

/* Clients hand a block's signature back unread. If the thinking is not to be shown, it follows this there,
 * so that the next turn still has it. */
static const char SIGNATURE[] = "sluice1:";

static bool starts_with(span text, const char *prefix) {
    return text.size >= strlen(prefix) && memcmp(text.data, prefix, strlen(prefix)) == 0;
}

/* ---- The request */

/* Claude Code opens the system text with a line that differs in every request, and would defeat the cache. */
static void add_system_text(conversation *c, span text) {
    if (starts_with(text, "x-anthropic-billing-header:"))
        text = span_trim_start(span_after(text, span_find(text, "\n")));
    if (text.size == 0) return;
    if (!conversation_last(c)) conversation_start(c, SLUICE_ROLE_SYSTEM);
    conversation_add_text(c, text);
}

static void read_system_block(void *user, json_object *block) {
    conversation *c = user;
    if (field_is(block, "type", "text"))
        add_system_text(c, field_text(c->why, block, "text"));
    else
        conversation_refuse_part(c, block);
}

static void read_text_block(void *user, json_object *block) {
    conversation *c = user;
    if (field_is(block, "type", "text"))
        conversation_add_text(c, field_text(c->why, block, "text"));
    else
        conversation_refuse_part(c, block);
}

static void read_result_text(void *user, json_object *block) {
    if (!field_is(block, "type", "tool_reference")) read_text_block(user, block);
}

/* A result shows either text or the tools that a search found, so one with both becomes two. */
static void read_found_tool(void *user, json_object *block) {
    conversation *c = user;
    const turn *last = conversation_last(c);
    if (!last || !field_is(block, "type", "tool_reference")) return;
    if (last->text.size > 0) conversation_start_result(c, last->call_id);
    conversation_add_found_tool(c, field_required_string(c->why, block, "tool_name"));
}

/* A user's message holds results and text, which are separate messages to the model. */
static void read_user_result(void *user, json_object *block) {
    conversation *c = user;
    if (!field_is(block, "type", "tool_result")) return;
    conversation_start_result(c, field_string(c->why, block, "tool_use_id"));
    conversation_add_content(c, block, "content", read_result_text, c);
    if (json_length(json_member(block, "content")) > 0)
        field_each(c->why, block, "content", read_found_tool, c);
}

static void read_user_text(void *user, json_object *block) {
    conversation *c = user;
    if (field_is(block, "type", "tool_result")) return;
    const turn *last = conversation_last(c);
    if (last && last->role == SLUICE_ROLE_TOOL) conversation_start(c, SLUICE_ROLE_USER);
    read_text_block(c, block);
}

static void read_user_message(conversation *c, json_object *message) {
    const size_t earlier = c->turns.count;
    if (json_length(json_member(message, "content")) > 0)
        field_each(c->why, message, "content", read_user_result, c);
    if (c->turns.count == earlier) conversation_start(c, SLUICE_ROLE_USER);
    conversation_add_content(c, message, "content", read_user_text, c);
}

static void read_thinking(conversation *c, json_object *block) {
    const span shown = field_text(c->why, block, "thinking");
    const span signature = field_text(c->why, block, "signature");
    const bool hidden = shown.size == 0 && starts_with(signature, SIGNATURE);
    conversation_add_reasoning(c, hidden ? span_after(signature, strlen(SIGNATURE)) : shown);
}

static void read_tool_use(conversation *c, json_object *block) {
    buffer arguments = {0};
    json_object *input = field_object(c->why, block, "input");
    if (input) json_write(&arguments, input);
    conversation_add_call(c, (sluice_call){.id = field_string(c->why, block, "id"),
                                           .name = field_required_string(c->why, block, "name"),
                                           .arguments = conversation_keep(c, &arguments)});
}

static void read_assistant_block(void *user, json_object *block) {
    conversation *c = user;
    if (field_is(block, "type", "thinking"))
        read_thinking(c, block);
    else if (field_is(block, "type", "tool_use"))
        read_tool_use(c, block);
    else if (!field_is(block, "type", "redacted_thinking")) /* another model's, and unreadable */
        read_text_block(c, block);
}

static void read_message(void *user, json_object *message) {
    conversation *c = user;
    const sluice_role role = conversation_read_role(c, message);
    const turn *last = conversation_last(c);
    if (role == SLUICE_ROLE_USER) {
        read_user_message(c, message);
    } else if (role == SLUICE_ROLE_ASSISTANT) {
        if (!last || last->role != role) conversation_start(c, role);
        conversation_add_reasoning(c, (span){0}); /* tags in the text are text */
        conversation_add_content(c, message, "content", read_assistant_block, c);
    } else {
        conversation_start(c, role);
        conversation_add_content(c, message, "content", read_text_block, c);
    }
}

static void read_tool(void *user, json_object *tool) {
    conversation *c = user;
    if (json_member(tool, "type") && !field_is(tool, "type", "custom"))
        refuse_unsupported(c->why, "type", "Sluice has no built-in tools; give a name and an input_schema");
    conversation_offer(c, (tool_offer){.name = field_required_string(c->why, tool, "name"),
                                       .description = field_text(c->why, tool, "description"),
                                       .parameters = field_object(c->why, tool, "input_schema"),
                                       .deferred = field_flag(c->why, tool, "defer_loading", false)});
}

static void read_tool_choice(task *t, conversation *c) {
    json_object *choice = field_object(c->why, t->body, "tool_choice");
    t->request.single_call = field_flag(c->why, choice, "disable_parallel_tool_use", false);
    if (field_is(choice, "type", "tool"))
        task_choose_tools(t, c, SLUICE_TOOLS_NAMED, field_required_string(c->why, choice, "name"));
    else if (field_is(choice, "type", "any"))
        task_choose_tools(t, c, SLUICE_TOOLS_REQUIRED, NULL);
    else if (field_is(choice, "type", "none"))
        task_choose_tools(t, c, SLUICE_TOOLS_NONE, NULL);
    else if (choice && !field_is(choice, "type", "auto"))
        refuse_field(c->why, "tool_choice.type", "must be auto, any, tool or none");
}

static void read_context_edit(void *user, json_object *edit) {
    conversation *c = user;
    if (!starts_with(field_text(c->why, edit, "type"), "clear_thinking"))
        refuse_unsupported(c->why, "type", "of the context's edits Sluice makes only clear_thinking");
    const bool all = field_is(edit, "keep", "all") || field_is(json_member(edit, "keep"), "type", "all");
    c->history = all ? SLUICE_HISTORY_KEEP : SLUICE_HISTORY_CLEAR;
}

static void read_request(task *t, refusal *why) {
    static const char no_schema[] = "Sluice cannot hold a reply to JSON; name a tool in tool_choice instead";
    static const lacking_field lacking[] = {{"output_format", no_schema},
                                            {"container", "Sluice runs no tools itself"},
                                            {"mcp_servers", "Sluice runs no tools itself"},
                                            {0}};
    json_object *body = t->body;
    fields_refuse_lacking(why, body, lacking);
    if (json_member(json_member(body, "output_config"), "format"))
        refuse_unsupported(why, "output_config.format", no_schema);
    task_read_max_tokens(t, "max_tokens", why);

    conversation c = {.why = why, .token_limit = t->token_limit, .joiner = "\n\n"};
    task_read_reasoning(t, &c, SLUICE_EFFORT_OFF); /* in this API, a client that wants thinking asks */
    t->hide_reasoning = field_is(json_member(body, "thinking"), "display", "omitted");
    field_each(why, field_object(why, body, "context_management"), "edits", read_context_edit, &c);
    field_each(why, body, "tools", read_tool, &c);
    read_tool_choice(t, &c);
    if (json_object_is_type(json_member(body, "system"), json_type_string))
        add_system_text(&c, field_text(why, body, "system"));
    else
        field_each(why, body, "system", read_system_block, &c);
    if (json_length(field_array(why, body, "messages")) == 0)
        refuse_field(why, "messages", "needs at least one message");
    field_each(why, body, "messages", read_message, &c);

    const turn *last = conversation_last(&c);
    c.continue_last = last && last->role == SLUICE_ROLE_ASSISTANT && last->calls.count == 0;
    t->prompt = conversation_render(&c, t->model);
    conversation_free(&c);
}

/* ---- Errors */

static const char *error_type(int status) {
    switch (status) {
    case STATUS_UNAUTHORIZED: return "authentication_error";
    case STATUS_FORBIDDEN: return "permission_error";
    case STATUS_NOT_FOUND: return "not_found_error";
    case STATUS_TOO_LARGE: return "request_too_large";
    case STATUS_BUSY: return "rate_limit_error";
    case STATUS_FAILED: return "api_error";
    case STATUS_UNAVAILABLE: return "overloaded_error";
    default: return "invalid_request_error";
    }
}

static void write_error(buffer *out, const refusal *why) {
    /* Claude Code knows an overflow by these words, and then shortens the history itself. */
    char overflow[sizeof why->message + 96];
    snprintf(overflow, sizeof overflow, "prompt is too long: %zu tokens > %d maximum; %s", why->prompt_tokens,
             why->context - 1, why->message);
    emit(out, "{'type':'error','error':{'type':%s,'message':%s}}", error_type(why->status),
         why->context ? overflow : why->message);
}

/* ---- The reply */

static void emit_signature(answer *a, const part *p) {
    emit(&a->out, "'signature':'");
    buffer_append_string(&a->out, SIGNATURE);
    if (a->task->hide_reasoning) json_write_escaped(&a->out, buffer_span(&p->text));
    emit(&a->out, "'");
}

/* A part that has only just started gives the empty block that a stream needs. */
static void emit_block(answer *a, const part *p) {
    buffer *out = &a->out;
    if (p->kind == PART_TEXT) {
        emit(out, "{'type':'text','text':%.*s", SPAN(p->text));
    } else if (p->kind == PART_REASONING) {
        const span shown = a->task->hide_reasoning ? (span){0} : buffer_span(&p->text);
        emit(out, "{'type':'thinking','thinking':%.*s,", SPAN(shown));
        if (a->task->stream)
            emit(out, "'signature':''");
        else
            emit_signature(a, p);
    } else {
        const wire_id id = answer_part_id(a, "toolu_", p);
        emit(out, "{'type':'tool_use','id':%s,'name':%.*s,'input':", id.text, SPAN(p->name));
        buffer_append(out, p->complete ? buffer_span(&p->text) : span_of("{}"));
    }
    emit(out, "}");
}

static const char *stop_reason(const answer *a) {
    switch (a->result.end) {
    case SLUICE_END_CALLS: return "tool_use";
    case SLUICE_END_STOP: return "stop_sequence";
    case SLUICE_END_LENGTH: return "max_tokens";
    default: return "end_turn";
    }
}

static void emit_stop(answer *a) {
    emit(&a->out, "'stop_reason':%s,'stop_sequence':", stop_reason(a));
    if (a->result.end == SLUICE_END_STOP)
        emit(&a->out, "%.*s", SPAN(a->task->stops[a->result.stop_index]));
    else
        emit(&a->out, "null");
}

/* Here the input does not count what was cached. */
static void emit_usage(answer *a) {
    const sluice_result *r = &a->result;
    emit(&a->out,
         "'usage':{'input_tokens':%d,'cache_creation_input_tokens':0,'cache_read_input_tokens':%d,"
         "'output_tokens':%d,'output_tokens_details':{'thinking_tokens':%d}}",
         r->prompt_tokens - r->cached_tokens, r->cached_tokens, r->reply_tokens, r->reasoning_tokens);
}

static void emit_message(answer *a, bool ended) {
    const wire_id id = answer_id(a, "msg_");
    emit(&a->out, "{'id':%s,'type':'message','role':'assistant','model':%s,'content':[", id.text,
         a->model_name);
    for (size_t i = 0; i < a->parts.count; i++) {
        emit_separator(&a->out);
        emit_block(a, &a->parts.item[i]);
    }
    emit(&a->out, "],");
    if (ended)
        emit_stop(a);
    else
        emit(&a->out, "'stop_reason':null,'stop_sequence':null");
    emit(&a->out, ",");
    emit_usage(a);
    emit(&a->out, "}");
}

static void write_whole(answer *a) {
    emit_message(a, true);
}

static void start_event(answer *a, const char *type) {
    emit_event_start(&a->out, type);
    emit(&a->out, "{'type':%s", type);
}

static void end_event(answer *a) {
    emit(&a->out, "}");
    emit_event_end(&a->out);
}

static void stream_begin(answer *a) {
    start_event(a, "message_start");
    emit(&a->out, ",'message':");
    emit_message(a, false);
    end_event(a);
}

static void stream_heartbeat(answer *a) {
    start_event(a, "ping");
    end_event(a);
}

static void stream_part_start(answer *a, const part *p) {
    start_event(a, "content_block_start");
    emit(&a->out, ",'index':%zu,'content_block':", answer_index(a, p));
    emit_block(a, p);
    end_event(a);
}

static void stream_delta(answer *a, const part *p, part_delta delta) {
    static const struct {
        const char *type, *key;
    } names[] = {[PART_REASONING] = {"thinking_delta", "thinking"},
                 [PART_TEXT] = {"text_delta", "text"},
                 [PART_CALL] = {"input_json_delta", "partial_json"}};
    if (p->kind == PART_REASONING && a->task->hide_reasoning) return;
    start_event(a, "content_block_delta");
    emit(&a->out, ",'index':%zu,'delta':{'type':%s,%s:%.*s}", answer_index(a, p), names[p->kind].type,
         names[p->kind].key, SPAN(delta.text));
    end_event(a);
}

static void stream_part_end(answer *a, const part *p) {
    if (p->kind == PART_REASONING) {
        start_event(a, "content_block_delta");
        emit(&a->out, ",'index':%zu,'delta':{'type':'signature_delta',", answer_index(a, p));
        emit_signature(a, p);
        emit(&a->out, "}");
        end_event(a);
    }
    start_event(a, "content_block_stop");
    emit(&a->out, ",'index':%zu", answer_index(a, p));
    end_event(a);
}

static void stream_end(answer *a) {
    start_event(a, "message_delta");
    emit(&a->out, ",'delta':{");
    emit_stop(a);
    emit(&a->out, "},");
    emit_usage(a);
    end_event(a);
    start_event(a, "message_stop");
    end_event(a);
}

static void stream_fail(answer *a, const refusal *why) {
    emit_event_start(&a->out, "error");
    write_error(&a->out, why);
    emit_event_end(&a->out);
}

const api messages_api = {.name = "messages",
                          .read = read_request,
                          .write_error = write_error,
                          .write_whole = write_whole,
                          .stream_begin = stream_begin,
                          .stream_part_start = stream_part_start,
                          .stream_part_end = stream_part_end,
                          .stream_delta = stream_delta,
                          .stream_end = stream_end,
                          .stream_fail = stream_fail,
                          .stream_heartbeat = stream_heartbeat};

static void write_count(buffer *out, const task *t) {
    emit(out, "{'input_tokens':%zu}", sluice_prompt_length(t->prompt));
}

const api messages_count_api = {
    .name = "count_tokens", .read = read_request, .write_error = write_error, .write_count = write_count};

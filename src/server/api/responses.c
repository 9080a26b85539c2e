/* responses.c - OpenAI's POST /v1/responses, with no state: the client sends the whole history each time.
 * Reasoning travels as "reasoning" items.
 *
 * The model knows only functions. One inside a namespace is shown to it as "namespace.name", and a custom
 * tool as a function of one string. The task's notes map such names back. */
#include "base/arith.h"
#include "server/api/openai.h"

/* ---- The request: tools */

typedef struct {
    task *task;
    conversation *conversation;
    const char *space; /* the namespace that is being read, or NULL */
    json_object *custom_parameters;
} tool_reader;

static const char *flat_name(conversation *c, const char *space, const char *name) {
    if (!space || strcmp(space, "functions") == 0) return name; /* that is the default one */
    if (strlen(space) >= MAX_TOOL_NAME_BYTES) /* at once, since each of its tools would copy it */
        refuse_field(c->why, NULL,
                     "has a namespace that is too long: with a tool's name it may take %d bytes",
                     MAX_TOOL_NAME_BYTES);
    buffer flat = {0};
    buffer_append_string(&flat, space);
    buffer_append_byte(&flat, '.');
    buffer_append_string(&flat, name);
    return conversation_keep(c, &flat);
}

static const char *read_flat_name(conversation *c, json_object *object) {
    return flat_name(c, field_string(c->why, object, "namespace"),
                     field_required_string(c->why, object, "name"));
}

/* Takes over `value`, which is NULL if it could not be made. */
static void set_member(refusal *why, json_object *object, const char *key, json_object *value) {
    if (object && value && json_object_object_add(object, key, value) == 0) return;
    json_object_put(value);
    refuse_memory(why);
}

/* A note is the tool itself, marked with its namespace. */
static void note_tool(tool_reader *r, const char *shown_name, json_object *tool) {
    refusal *why = r->conversation->why;
    json_object *note = json_object_new_object();
    set_member(why, note, "tool", json_object_get(tool));
    if (r->space) set_member(why, note, "namespace", json_object_new_string(r->space));
    if (!r->task->notes) r->task->notes = json_object_new_object();
    set_member(why, r->task->notes, shown_name, note);
}

/* The model is shown a custom tool's grammar, but is not held to it. */
static span describe_custom(conversation *c, json_object *tool) {
    const span grammar = field_text(c->why, field_object(c->why, tool, "format"), "definition");
    buffer text = {0};
    buffer_append(&text, field_text(c->why, tool, "description"));
    if (grammar.size) buffer_append_string(&text, "\n\nThe input follows this grammar:\n");
    buffer_append(&text, grammar);
    return span_of(conversation_keep(c, &text));
}

/* Codex lists these unasked. They would run on the server, so the model is not told of them. */
static bool is_left_out(json_object *tool) {
    const span type = json_text(json_member(tool, "type"));
    return (type.size && span_find(type, "web_search") == 0) || field_is(tool, "type", "tool_search") ||
           field_is(tool, "type", "image_generation");
}

static void read_tool(void *user, json_object *tool) {
    tool_reader *r = user;
    conversation *c = r->conversation;
    const bool custom = field_is(tool, "type", "custom");
    if (custom || field_is(tool, "type", "function")) {
        const char *name = flat_name(c, r->space, field_required_string(c->why, tool, "name"));
        if (custom || r->space) note_tool(r, name, tool);
        if (custom)
            conversation_offer(c, (tool_offer){name, describe_custom(c, tool), r->custom_parameters, false});
        else
            conversation_offer(c, (tool_offer){name, field_text(c->why, tool, "description"),
                                               field_object(c->why, tool, "parameters"), false});
    } else if (field_is(tool, "type", "namespace") && !r->space) {
        r->space = field_required_string(c->why, tool, "name");
        field_each(c->why, tool, "tools", read_tool, r);
        r->space = NULL;
    } else if (!is_left_out(tool)) {
        refuse_unsupported(c->why, "type", "Sluice runs no tools itself; use function, custom or namespace");
    }
}

static void read_tools(task *t, conversation *c) {
    static const char one_string[] =
        "{\"type\": \"object\", \"properties\": {\"input\": {\"type\": \"string\"}}, "
        "\"required\": [\"input\"]}";
    tool_reader r = {.task = t, .conversation = c};
    if (json_parse(span_of(one_string), &r.custom_parameters, NULL) != SLUICE_OK) refuse_memory(c->why);
    field_each(c->why, t->body, "tools", read_tool, &r);
    json_object_put(r.custom_parameters);

    json_object *choice = json_member(t->body, "tool_choice");
    const bool named = field_is(choice, "type", "function") || field_is(choice, "type", "custom");
    openai_read_tool_choice(t, c, named ? read_flat_name(c, choice) : NULL);
}

/* ---- The request: input */

static void read_part(void *user, json_object *piece) {
    conversation *c = user;
    if (field_is(piece, "type", "input_text") || field_is(piece, "type", "output_text"))
        conversation_add_text(c, field_text(c->why, piece, "text"));
    else if (field_is(piece, "type", "refusal"))
        conversation_add_text(c, field_text(c->why, piece, "refusal"));
    else
        conversation_refuse_part(c, piece);
}

/* A turn of the assistant's is a run of items. Reasoning after its text or calls begins another. */
static void join_assistant(conversation *c, bool reasoning) {
    const turn *last = conversation_last(c);
    if (!last || last->role != SLUICE_ROLE_ASSISTANT || (reasoning && (last->text.size || last->calls.count)))
        conversation_start(c, SLUICE_ROLE_ASSISTANT);
    conversation_add_reasoning(c, (span){0}); /* tags in the text are text */
}

static void read_reasoning_part(void *user, json_object *piece) {
    conversation *c = user;
    conversation_add_reasoning(c, field_text(c->why, piece, "text"));
}

static void read_call(conversation *c, json_object *item, bool custom) {
    sluice_call call = {.id = field_string(c->why, item, "call_id"), .name = read_flat_name(c, item)};
    if (custom) {
        const span input = field_text(c->why, item, "input");
        buffer arguments = {0};
        emit(&arguments, "{'input':%.*s}", SPAN(input));
        call.arguments = conversation_keep(c, &arguments);
    } else {
        call.arguments = field_string(c->why, item, "arguments");
    }
    join_assistant(c, false);
    conversation_add_call(c, call);
}

static void read_item(void *user, json_object *item) {
    conversation *c = user;
    const bool custom_call = field_is(item, "type", "custom_tool_call");
    if (field_is(item, "type", "message") || (!json_member(item, "type") && json_member(item, "role"))) {
        const sluice_role role = conversation_read_role(c, item);
        if (role == SLUICE_ROLE_ASSISTANT)
            join_assistant(c, false);
        else
            conversation_start(c, role);
        conversation_add_content(c, item, "content", read_part, c);
    } else if (field_is(item, "type", "reasoning")) {
        join_assistant(c, true);
        const char *key = json_length(json_member(item, "content")) ? "content" : "summary";
        field_each(c->why, item, key, read_reasoning_part, c);
    } else if (custom_call || field_is(item, "type", "function_call")) {
        read_call(c, item, custom_call);
    } else if (field_is(item, "type", "function_call_output") ||
               field_is(item, "type", "custom_tool_call_output")) {
        conversation_start_result(c, field_string(c->why, item, "call_id"));
        conversation_add_content(c, item, "output", read_part, c);
    } else {
        refuse_unsupported(c->why, "type", "send messages, reasoning, calls and their outputs, each in full");
    }
}

static void refuse_lacking(task *t, refusal *why) {
    static const char stateless[] = "Sluice stores no responses; send the whole history as input";
    static const lacking_field lacking[] = {{"previous_response_id", stateless},
                                            {"conversation", stateless},
                                            {"background", stateless},
                                            {"prompt", "Sluice stores no prompts"},
                                            {"context_management", "Sluice never shortens a history"},
                                            {"moderation", "Sluice has no moderation model"},
                                            {0}};
    fields_refuse_lacking(why, t->body, lacking);
    if (json_member(t->body, "truncation") && !field_is(t->body, "truncation", "disabled"))
        refuse_unsupported(why, "truncation", "Sluice never shortens a history");
    openai_read_format(why, field_object(why, field_object(why, t->body, "text"), "format"), "text.format");
}

static void read_logprobs(task *t, refusal *why) {
    t->request.top_logprobs = (int)field_integer(why, t->body, "top_logprobs", 0, SLUICE_MAX_TOP_LOGPROBS, 0);
    t->request.logprobs = t->request.top_logprobs > 0;
    json_object *include = field_array(why, t->body, "include");
    for (size_t i = 0; i < json_length(include); i++)
        t->request.logprobs |= span_equal(json_text(json_object_array_get_idx(include, i)),
                                          span_of("message.output_text.logprobs"));
}

/* The API repeats the request's settings. Of the tools, these are the ones that the model was shown. */
static void keep_settings(task *t, refusal *why) {
    json_object *tools = json_member(t->body, "tools"), *choice = json_member(t->body, "tool_choice");
    emit(&t->settings, "'store':false,'temperature':%g,'top_p':%g,'max_output_tokens':%p,'metadata':%p,",
         t->sampling.temperature, t->sampling.top_p, (void *)json_member(t->body, "max_output_tokens"),
         (void *)json_member(t->body, "metadata"));
    emit(&t->settings,
         t->request.single_call ? "'parallel_tool_calls':false," : "'parallel_tool_calls':true,");
    if (choice)
        emit(&t->settings, "'tool_choice':%p,'tools':[", (void *)choice);
    else
        emit(&t->settings, "'tool_choice':'auto','tools':[");
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i);
        if (is_left_out(tool)) continue;
        emit_separator(&t->settings);
        emit(&t->settings, "%p", (void *)tool);
    }
    emit(&t->settings, "]");
    if (t->settings.failed) refuse_memory(why);
    if (t->settings.size > 2 * MIB)
        refuse(why, STATUS_TOO_LARGE, "tools and metadata, which every response repeats, may take 2 MiB");
}

static void read_request(task *t, refusal *why) {
    json_object *body = t->body;
    refuse_lacking(t, why);
    read_logprobs(t, why);
    task_read_max_tokens(t, "max_output_tokens", why);
    field_object(why, body, "metadata");

    conversation c = {.why = why, .token_limit = t->token_limit, .joiner = "\n\n"};
    task_read_reasoning(t, &c, SLUICE_EFFORT_MAX);
    read_tools(t, &c);
    keep_settings(t, why);
    const span instructions = field_text(why, body, "instructions");
    if (instructions.size > 0) conversation_start(&c, SLUICE_ROLE_SYSTEM);
    conversation_add_text(&c, instructions);
    json_object *input = json_member(body, "input");
    if (!input) refuse_field(why, "input", "is required");
    if (json_object_is_type(input, json_type_string)) conversation_start(&c, SLUICE_ROLE_USER);
    conversation_add_content(&c, body, "input", read_item, &c);
    t->prompt = conversation_render(&c, t->model);
    conversation_free(&c);
}

/* ---- The reply: items */

static json_object *note_of(const answer *a, const part *p) {
    return p->kind == PART_CALL ? json_member(a->task->notes, buffer_span(&p->name).data) : NULL;
}

static bool is_custom(const answer *a, const part *p) {
    return field_is(json_member(note_of(a, p), "tool"), "type", "custom");
}

static wire_id item_id(const answer *a, const part *p) {
    static const char *const prefixes[] = {
        [PART_REASONING] = "rs_", [PART_TEXT] = "msg_", [PART_CALL] = "fc_"};
    return answer_part_id(a, is_custom(a, p) ? "ctc_" : prefixes[p->kind], p);
}

/* Nothing of a call that was cut short. If the model gave no "input", the tool gets what it did give. */
static void emit_custom_input(answer *a, const part *p) {
    json_object *arguments = NULL;
    if (p->complete && json_parse(buffer_span(&p->text), &arguments, NULL) == SLUICE_E_MEMORY)
        a->out.failed = true;
    span input = json_text(json_member(arguments, "input"));
    if (p->complete && !input.data) input = buffer_span(&p->text);
    emit(&a->out, "%.*s", SPAN(input));
    json_object_put(arguments);
}

static void emit_call(answer *a, const part *p) {
    json_object *note = note_of(a, p), *space = json_member(note, "namespace");
    const span name =
        note ? json_text(json_member(json_member(note, "tool"), "name")) : buffer_span(&p->name);
    const wire_id call_id = answer_part_id(a, "call_", p);
    emit(&a->out, "'call_id':%s,'name':%.*s,", call_id.text, SPAN(name));
    if (space) emit(&a->out, "'namespace':%p,", (void *)space);
    if (is_custom(a, p)) {
        emit(&a->out, "'type':'custom_tool_call','input':");
        emit_custom_input(a, p);
    } else {
        emit(&a->out, "'type':'function_call','arguments':%.*s", SPAN(p->text));
    }
}

static void emit_content(answer *a, const part *p) {
    if (p->kind == PART_REASONING) {
        emit(&a->out, "{'type':'reasoning_text','text':%.*s}", SPAN(p->text));
        return;
    }
    emit(&a->out, "{'type':'output_text','text':%.*s,'annotations':[],'logprobs':", SPAN(p->text));
    openai_emit_scores(a, p->first_score, p->score_count);
    emit(&a->out, "}");
}

static void emit_item(answer *a, const part *p, bool started) {
    const wire_id id = item_id(a, p);
    const char *status = started ? "in_progress" : p->complete ? "completed" : "incomplete";
    emit(&a->out, "{'id':%s,'status':%s,", id.text, status);
    if (p->kind == PART_CALL) {
        emit_call(a, p);
    } else {
        emit(&a->out, p->kind == PART_TEXT ? "'type':'message','role':'assistant','content':["
                                           : "'type':'reasoning','summary':[],'content':[");
        if (!started) emit_content(a, p);
        emit(&a->out, "]");
    }
    emit(&a->out, "}");
}

/* ---- The reply: the response */

/* Leaves the object open, after a comma. */
static void emit_response_head(answer *a, const char *status) {
    const wire_id id = answer_id(a, "resp_");
    emit(&a->out, "{'id':%s,'object':'response','created_at':%zu,'model':%s,'status':%s,", id.text,
         a->created, a->model_name, status);
    buffer_append(&a->out, buffer_span(&a->task->settings));
    emit(&a->out, ",");
}

static void write_whole(answer *a) {
    const sluice_result *r = &a->result;
    const bool cut = r->end == SLUICE_END_LENGTH;
    emit_response_head(a, cut ? "incomplete" : "completed");
    emit(&a->out,
         cut ? "'incomplete_details':{'reason':'max_output_tokens'}," : "'incomplete_details':null,");
    emit(&a->out, "'error':null,'output':[");
    for (size_t i = 0; i < a->parts.count; i++) {
        emit_separator(&a->out);
        emit_item(a, &a->parts.item[i], false);
    }
    emit(&a->out,
         "],'usage':{'input_tokens':%d,'input_tokens_details':{'cached_tokens':%d,'cache_write_tokens':0},"
         "'output_tokens':%d,'output_tokens_details':{'reasoning_tokens':%d},'total_tokens':%d}}",
         r->prompt_tokens, r->cached_tokens, r->reply_tokens, r->reasoning_tokens,
         r->prompt_tokens + r->reply_tokens);
}

/* ---- The reply: events. Each start leaves the object after a comma. */

static void start_event(answer *a, const char *type) {
    emit_event_start(&a->out, type);
    emit(&a->out, "{'type':%s,'sequence_number':%d,", type, a->events++);
}

static void start_part_event(answer *a, const char *type, const part *p) {
    const wire_id id = item_id(a, p);
    start_event(a, type);
    emit(&a->out, "'item_id':%s,'output_index':%zu,", id.text, answer_index(a, p));
    if (p->kind != PART_CALL) emit(&a->out, "'content_index':0,");
}

static void end_event(answer *a) {
    emit(&a->out, "}");
    emit_event_end(&a->out);
}

static void emit_progress_event(answer *a, const char *type) {
    start_event(a, type);
    emit(&a->out, "'response':");
    emit_response_head(a, "in_progress");
    emit(&a->out, "'output':[]}");
    end_event(a);
}

static void emit_item_event(answer *a, const part *p, bool started) {
    start_event(a, started ? "response.output_item.added" : "response.output_item.done");
    emit(&a->out, "'output_index':%zu,'item':", answer_index(a, p));
    emit_item(a, p, started);
    end_event(a);
}

static void emit_content_event(answer *a, const char *type, const part *p) {
    start_part_event(a, type, p);
    emit(&a->out, "'part':");
    emit_content(a, p);
    end_event(a);
}

static void emit_text_event(answer *a, const char *type, const part *p, const char *key, part_delta delta) {
    start_part_event(a, type, p);
    emit(&a->out, "%s:%.*s", key, SPAN(delta.text));
    if (p->kind == PART_TEXT) {
        emit(&a->out, ",'logprobs':");
        openai_emit_scores(a, delta.first_score, delta.score_count);
    }
    end_event(a);
}

static void emit_custom_event(answer *a, const char *type, const part *p, const char *key) {
    start_part_event(a, type, p);
    emit(&a->out, "%s:", key);
    emit_custom_input(a, p);
    end_event(a);
}

static const struct {
    const char *delta, *done, *key;
} TEXT_EVENTS[] = {
    [PART_REASONING] = {"response.reasoning_text.delta", "response.reasoning_text.done", "text"},
    [PART_TEXT] = {"response.output_text.delta", "response.output_text.done", "text"},
    [PART_CALL] = {"response.function_call_arguments.delta", "response.function_call_arguments.done",
                   "arguments"}};

static void stream_heartbeat(answer *a) {
    emit_progress_event(a, "response.in_progress");
}

static void stream_begin(answer *a) {
    emit_progress_event(a, "response.created");
    stream_heartbeat(a);
}

static void stream_part_start(answer *a, const part *p) {
    emit_item_event(a, p, true);
    if (p->kind != PART_CALL) emit_content_event(a, "response.content_part.added", p);
}

static void stream_delta(answer *a, const part *p, part_delta delta) {
    if (!is_custom(a, p)) emit_text_event(a, TEXT_EVENTS[p->kind].delta, p, "delta", delta);
}

static void stream_part_end(answer *a, const part *p) {
    if (p->complete && is_custom(a, p)) {
        emit_custom_event(a, "response.custom_tool_call_input.delta", p, "delta");
        emit_custom_event(a, "response.custom_tool_call_input.done", p, "input");
    } else if (p->complete || p->kind != PART_CALL) {
        emit_text_event(a, TEXT_EVENTS[p->kind].done, p, TEXT_EVENTS[p->kind].key,
                        (part_delta){buffer_span(&p->text), p->first_score, p->score_count});
    }
    if (p->kind != PART_CALL) emit_content_event(a, "response.content_part.done", p);
    emit_item_event(a, p, false);
}

static void stream_end(answer *a) {
    start_event(a, a->result.end == SLUICE_END_LENGTH ? "response.incomplete" : "response.completed");
    emit(&a->out, "'response':");
    write_whole(a);
    end_event(a);
}

static void stream_fail(answer *a, const refusal *why) {
    start_event(a, "response.failed");
    emit(&a->out, "'response':");
    emit_response_head(a, "failed");
    emit(&a->out, "'output':[],'error':{'code':%s,'message':%s}}",
         why->context                   ? "context_length_exceeded"
         : why->status >= STATUS_FAILED ? "server_error"
                                        : "invalid_prompt",
         why->message);
    end_event(a);
}

const api responses_api = {.name = "responses",
                           .streams_overflow = true,
                           .read = read_request,
                           .write_error = openai_write_error,
                           .write_whole = write_whole,
                           .stream_begin = stream_begin,
                           .stream_part_start = stream_part_start,
                           .stream_part_end = stream_part_end,
                           .stream_delta = stream_delta,
                           .stream_end = stream_end,
                           .stream_fail = stream_fail,
                           .stream_heartbeat = stream_heartbeat};

static void write_count(buffer *out, const task *t) {
    emit(out, "{'object':'response.input_tokens','input_tokens':%zu}", sluice_prompt_length(t->prompt));
}

const api responses_count_api = {.name = "input_tokens",
                                 .read = read_request,
                                 .write_error = openai_write_error,
                                 .write_count = write_count};

static void refuse_compaction(task *t, refusal *why) {
    (void)t;
    refuse(why, STATUS_NOT_FOUND, "Sluice does not compact a history: ask for a summary on /v1/responses");
}

const api responses_compact_api = {
    .name = "compact", .read = refuse_compaction, .write_error = openai_write_error};

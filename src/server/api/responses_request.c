/* responses_request.c - reads the body of OpenAI's POST /v1/responses, and of its routes that count and
 * compact. */
#include "base/arith.h"
#include "server/api/responses.h"

enum { MAX_SETTINGS_MIB = 2 };

/* ---- Tools */

#define STRINGS "{'type': 'array', 'items': {'type': 'string'}}"

static const built_in_tool BUILT_IN_TOOLS[] = {
    {"shell", "shell_call", "action", "{\"commands\": []}", "Runs shell commands, one after another.",
     "{'type': 'object', 'properties': {'commands': " STRINGS ", 'timeout_ms': {'type': 'integer'}, "
     "'max_output_length': {'type': 'integer'}}, 'required': ['commands']}"},
    {"local_shell", "local_shell_call", "action", "{\"type\": \"exec\", \"command\": [], \"env\": {}}",
     "Runs a program. command holds its name and then its arguments.",
     "{'type': 'object', 'properties': {'command': " STRINGS ", 'env': {'type': 'object'}, "
     "'working_directory': {'type': 'string'}, 'timeout_ms': {'type': 'integer'}}, 'required': ['command']}"},
    {"apply_patch", "apply_patch_call", "operation",
     "{\"type\": \"update_file\", \"path\": \"\", \"diff\": \"\"}",
     "Creates, changes or deletes one file. To create it, start each line of diff with +. To change it, "
     "start each "
     "hunk with a line @@, and each of its lines with a space if it stays, - if it goes, or + if it is new.",
     "{'type': 'object', 'properties': {'type': {'type': 'string', 'enum': ['create_file', 'update_file', "
     "'delete_file']}, 'path': {'type': 'string'}, 'diff': {'type': 'string'}}, 'required': ['type', "
     "'path']}"},
    {"tool_search", "tool_search_call", "arguments", "{}", NULL, NULL}};

const built_in_tool *responses_built_in(const char *type, const char *suffix) {
    for (const built_in_tool *tool = BUILT_IN_TOOLS; tool < BUILT_IN_TOOLS + COUNT_OF(BUILT_IN_TOOLS);
         tool++) {
        const size_t size = strlen(tool->type);
        if (strncmp(type, tool->type, size) == 0 && strcmp(type + size, suffix) == 0) return tool;
    }
    return NULL;
}

static bool is_run_by_client(json_object *tool) {
    json_object *environment = json_member(tool, "environment");
    if (type_is(tool, "tool_search"))
        return span_equal(json_text(json_member(tool, "execution")), span_of("client"));
    if (type_is(tool, "shell")) return !environment || type_is(environment, "local");
    return type_is(tool, "function") || type_is(tool, "custom") || type_is(tool, "namespace") ||
           responses_built_in(type_of(tool), "");
}

static void read_tool(body_reader *r, json_object *tool);

static void read_namespace(body_reader *r, json_object *tool) {
    const char *outer = r->tools.space;
    r->tools.space = field_required_string(r, tool, "name");
    if (outer) refuse_type(r, tool, "a namespace cannot hold another");
    if (strlen(r->tools.space) >= MAX_TOOL_NAME_BYTES) /* at once, since each of its tools would copy it */
        refuse_field(r, NULL, "has a namespace that is too long: with a tool's name it may take %d bytes",
                     MAX_TOOL_NAME_BYTES);
    field_each(r, tool, "tools", read_tool);
    r->tools.space = outer;
}

static void read_tool(body_reader *r, json_object *tool) {
    const built_in_tool *built_in = r->tools.space ? NULL : responses_built_in(type_of(tool), "");
    if (!*field_required_string(r, tool, "type") || !is_run_by_client(tool)) {
        /* Codex lists these even when it offers nothing else. */
        toolset_leave_out(r, tool,
                          type_begins(tool, "web_search") || type_is(tool, "tool_search") ||
                              type_is(tool, "image_generation"));
        return;
    }
    if (type_is(tool, "namespace")) {
        read_namespace(r, tool);
        return;
    }
    tool_offer offer = {.kind = built_in                  ? TOOL_BUILT_IN
                                : type_is(tool, "custom") ? TOOL_CUSTOM
                                                          : TOOL_FUNCTION,
                        .name = built_in ? built_in->type : field_required_string(r, tool, "name"),
                        .description = field_text(r, tool, "description"),
                        .grammar = json_text(json_member(field_object(r, tool, "format"), "definition")),
                        .parameters = field_object(r, tool, "parameters"),
                        .deferred = field_flag(r, tool, "defer_loading", false),
                        .strict = field_flag(r, tool, "strict", false)};
    field_value(r, tool, "execution");
    if (built_in && built_in->schema) {
        offer.description = span_of(built_in->description);
        offer.schema = built_in->schema;
    }
    toolset_offer(r, offer);
}

static void read_tools(body_reader *r) {
    json_object *tools = field_array(r, r->body, "tools");
    r->tools.never_deferred = true;
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i);
        if (type_is(tool, "tool_search") && is_run_by_client(tool)) r->tools.never_deferred = false;
    }
    field_each(r, r->body, "tools", read_tool);
}

/* The caller frees it. */
static buffer read_flat_name(body_reader *r, json_object *object) {
    const buffer name =
        toolset_flat_name(field_replayed(r, object, "namespace"), field_replayed(r, object, "name"));
    if (name.failed) refuse_memory(r->why);
    return name;
}

/* The name by which the model knows what `reference` refers to: empty if it knows none. The caller frees it.
 */
static buffer read_reference(body_reader *r, json_object *reference) {
    fields_skip_rest(r);
    if (responses_built_in(type_of(reference), ""))
        return toolset_flat_name((span){0}, span_of(type_of(reference)));
    const bool named =
        type_is(reference, "function") || type_is(reference, "custom") || type_is(reference, "namespace");
    return read_flat_name(r, named ? reference : NULL);
}

/* A tool that the model was not told of needs no leave. */
static void read_allowed_tool(body_reader *r, json_object *reference) {
    buffer name = read_reference(r, reference);
    if (*field_required_string(r, reference, "type") && is_run_by_client(reference))
        (type_is(reference, "namespace") ? toolset_allow_namespace : toolset_allow)(r, buffer_span(&name));
    else if (type_is(reference, "tool_search") && tool_alias_find(&r->task->aliases, buffer_span(&name)))
        toolset_allow(r, buffer_span(&name)); /* only its definition says who runs it */
    buffer_free(&name);
}

static void read_tool_choice(body_reader *r) {
    json_object *choice = json_member(r->body, "tool_choice");
    buffer flat = read_flat_name(r, choice);
    span name = {0};
    if (responses_built_in(type_of(choice), ""))
        name = span_of(type_of(choice));
    else if (type_is(choice, "function") || type_is(choice, "custom"))
        name = buffer_span(&flat);
    openai_read_tool_choice(r, name, read_allowed_tool);
    buffer_free(&flat);
}

/* ---- Changes in mid-conversation */

static void read_added_tool(body_reader *r, json_object *entry) {
    json_object *definition = field_value(r, entry, "definition"),
                *reference = json_member(entry, "reference");
    if (definition) {
        read_tool(r, definition);
        return;
    }
    buffer name = read_reference(r, reference);
    (type_is(reference, "namespace") ? toolset_show_namespace : toolset_show)(r, buffer_span(&name));
    buffer_free(&name);
}

static void read_removed_tool(body_reader *r, json_object *reference) {
    buffer name = read_reference(r, reference);
    if (type_is(reference, "namespace")) buffer_append_string(&name, ".*");
    if (name.size) toolset_withdraw(r, buffer_span(&name));
    buffer_free(&name);
}

static void read_text_format(body_reader *r, json_object *object) {
    json_object *format = field_object(r, field_object(r, object, "text"), "format");
    if (format) r->format = format;
}

static void read_configuration_update(body_reader *r, json_object *item) {
    json_object *tools = field_object(r, item, "tools");
    options_change_effort(r, field_object(r, item, "reasoning"));
    read_text_format(r, item);
    if (!tools) return;
    conversation_start(r, SLUICE_ROLE_SYSTEM);
    r->tools.place = TOOLS_IN_MESSAGE;
    if (json_member(tools, "replace"))
        conversation_add_paragraph(r, "[From here on, only the tools that are named below are available.]");
    field_each(r, tools, "remove", read_removed_tool);
    field_each(r, tools, "replace", read_added_tool);
    field_each(r, tools, "add", read_added_tool);
}

/* A client may give all its tools this way, before any message. They then go where the model expects them. */
static void read_additional_tools(body_reader *r, json_object *item) {
    const turn *last = conversation_last(r);
    const bool at_start = !last || (r->conversation.turns.count == 1 && last->role != SLUICE_ROLE_USER);
    r->tools.place = at_start ? TOOLS_AT_START : TOOLS_IN_MESSAGE;
    if (!at_start) conversation_start(r, SLUICE_ROLE_SYSTEM);
    field_value(r, item, "role");
    field_each(r, item, "tools", read_tool);
}

/* ---- Items */

/* A turn of the assistant's is a run of items. Reasoning after its text or calls begins another. */
static void join_assistant(body_reader *r, bool reasoning) {
    const turn *last = conversation_join(r, SLUICE_ROLE_ASSISTANT);
    if (last && reasoning && (last->text.size || last->calls.count))
        conversation_start(r, SLUICE_ROLE_ASSISTANT);
    conversation_add_reasoning(r, (span){0}); /* tags in the text are text */
}

static void read_message(body_reader *r, json_object *item) {
    const sluice_role role = conversation_read_role(r, item);
    if (role == SLUICE_ROLE_ASSISTANT)
        join_assistant(r, false);
    else
        conversation_start(r, role);
    content_add(r, item, "content", content_add_part);
}

static void read_agent_message(body_reader *r, json_object *item) {
    turn *t = conversation_start(r, SLUICE_ROLE_USER);
    if (t) t->replayed = true;
    content_add_heading(r, "From the agent", field_replayed(r, item, "author"), (span){0});
    content_add_heading(r, "To the agent", field_replayed(r, item, "recipient"), (span){0});
    content_add(r, item, "content", content_add_part);
}

static void read_reasoning_part(body_reader *r, json_object *entry) {
    conversation_add_reasoning(r, field_replayed(r, entry, "text"));
}

static void read_reasoning(body_reader *r, json_object *item) {
    const bool whole = json_length(field_value(r, item, "content")) > 0;
    const bool summarised = json_length(field_value(r, item, "summary")) > 0;
    join_assistant(r, true);
    if (whole || summarised) field_each_value(r, item, whole ? "content" : "summary", read_reasoning_part);
}

static void read_call(body_reader *r, json_object *item, const char *key, const char *member) {
    buffer name = read_flat_name(r, item);
    join_assistant(r, false);
    conversation_add_call(r, field_replayed(r, item, "call_id"), buffer_span(&name), key,
                          field_value(r, item, member));
    buffer_free(&name);
}

static void read_function_call(body_reader *r, json_object *item) {
    read_call(r, item, NULL, "arguments");
}

static void read_custom_call(body_reader *r, json_object *item) {
    read_call(r, item, "input", "input");
}

static void read_built_in_call(body_reader *r, json_object *item, const built_in_tool *tool) {
    join_assistant(r, false);
    conversation_add_call(r, field_replayed(r, item, "call_id"), span_of(tool->type), NULL,
                          field_value(r, item, tool->member));
    fields_skip_rest(r);
}

static void read_output(body_reader *r, json_object *item) {
    const span call_id = field_replayed(r, item, "call_id");
    conversation_start_result(r, call_id.data ? call_id : field_replayed(r, item, "id"));
    content_add_outcome(r, item);
    content_add(r, item, "output", content_add_part);
}

static void read_found_tools(body_reader *r, json_object *item) {
    conversation_start_result(r, field_replayed(r, item, "call_id"));
    r->tools.place = TOOLS_IN_RESULT;
    field_each(r, item, "tools", read_tool);
    fields_skip_rest(r);
}

static void read_compaction(body_reader *r, json_object *item) {
    const span content = field_replayed(r, item, "encrypted_content");
    const size_t prefix = strlen(RESPONSES_SUMMARY_PREFIX);
    if (content.size == 0) return; /* only a marker */
    if (strncmp(content.data, RESPONSES_SUMMARY_PREFIX, prefix) != 0) {
        refuse_type(
            r, item,
            "another server encrypted it, and the history in it would be lost; start a new conversation");
        return;
    }
    conversation_add_summary(r, span_after(content, prefix));
}

static void read_compaction_trigger(body_reader *r, json_object *item) {
    (void)item;
    r->task->compacts = r->cursor.index + 1 == json_length(json_member(r->body, "input"));
}

static void refuse_reference(body_reader *r, json_object *item) {
    refuse_type(r, item, "Sluice stores no items; send each in full, as clients do with store set to false");
}

static void read_item(body_reader *r, json_object *item) {
    static const struct {
        const char *type;
        field_visitor *read;
    } kinds[] = {{"message", read_message},
                 {"agent_message", read_agent_message},
                 {"reasoning", read_reasoning},
                 {"function_call", read_function_call},
                 {"custom_tool_call", read_custom_call},
                 {"function_call_output", read_output},
                 {"custom_tool_call_output", read_output},
                 {"tool_search_output", read_found_tools},
                 {"additional_tools", read_additional_tools},
                 {"configuration_update", read_configuration_update},
                 {"compaction", read_compaction},
                 {"compaction_summary", read_compaction}, /* these two are Codex's spellings */
                 {"context_compaction", read_compaction},
                 {"compaction_trigger", read_compaction_trigger},
                 {"item_reference", refuse_reference}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (!type_is(item, kinds[i].type)) continue;
        kinds[i].read(r, item);
        return;
    }
    const built_in_tool *called = responses_built_in(type_of(item), "_call");
    if (called) {
        read_built_in_call(r, item, called);
    } else if (responses_built_in(type_of(item), "_call_output")) {
        read_output(r, item);
    } else if (*type_of(item)) { /* as the assistant's own text, the model would learn to write such notes */
        conversation_start(r, SLUICE_ROLE_SYSTEM);
        content_add_note(r, item);
    } else if (json_member(item, "id") && !json_member(item, "role")) {
        refuse_unsupported(r, "id", "Sluice stores no items, so it can follow no item_reference");
    } else {
        read_message(r, item);
    }
}

/* ---- The request */

static void refuse_lacking(body_reader *r) {
    static const char stateless[] = "Sluice stores no responses; send the whole history as input",
                      whole[] = "Sluice shortens a history only on /v1/responses/compact";
    static const lacking_field lacking[] = {{"previous_response_id", stateless, 0},
                                            {"conversation", stateless, 0},
                                            {"background", stateless, 0},
                                            {"background_options", stateless, 0},
                                            {"prompt", "Sluice stores no prompts", 0},
                                            {"context_management", whole, 0},
                                            {0}};
    json_object *body = r->body;
    fields_refuse_lacking(r, body, lacking);
    if (json_member(body, "truncation") && !field_is(r, body, "truncation", "disabled"))
        refuse_unsupported(r, "truncation", whole);
    if (field_flag(r, field_object(r, body, "multi_agent"), "enabled", false))
        refuse_unsupported(r, "multi_agent", "Sluice runs no agents itself");
    if (field_flag(r, body, "store", false)) remark(r, "ignored the field store");
}

static void read_logprobs(body_reader *r) {
    sluice_request *request = &r->task->request;
    request->top_logprobs = (int)field_integer(r, r->body, "top_logprobs", 0, SLUICE_MAX_TOP_LOGPROBS, 0);
    request->logprobs = request->top_logprobs > 0;
    json_object *include = field_array(r, r->body, "include");
    for (size_t i = 0; i < json_length(include); i++)
        request->logprobs |= span_equal(json_text(json_object_array_get_idx(include, i)),
                                        span_of("message.output_text.logprobs"));
}

/* Every response repeats the request's settings, and a stream does so with each heartbeat. Of the tools,
 * these are the ones that the model was offered. */
static void keep_settings(body_reader *r) {
    task *t = r->task;
    buffer *out = &t->settings;
    json_object *tools = json_member(r->body, "tools"), *choice = json_member(r->body, "tool_choice");
    emit(out, "'store':false,'temperature':%g,'top_p':%g,'metadata':%p,'parallel_tool_calls':%i,",
         t->sampling.temperature, t->sampling.top_p, (void *)field_object(r, r->body, "metadata"),
         !t->request.single_call);
    if (t->request.max_tokens)
        emit(out, "'max_output_tokens':%d,", t->request.max_tokens);
    else
        emit(out, "'max_output_tokens':null,");
    emit(out, "'text':{'format':");
    if (*type_of(r->format))
        json_write_exact(out, r->format);
    else
        emit(out, "{'type':'text'}");
    emit(out, "},");
    if (choice)
        emit(out, "'tool_choice':%p,'tools':[", (void *)choice);
    else
        emit(out, "'tool_choice':'auto','tools':[");
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *tool = json_object_array_get_idx(tools, i);
        if (!is_run_by_client(tool)) continue;
        emit_separator(out);
        json_write(out, tool);
    }
    emit(out, "]");
    if (out->failed) refuse_memory(r->why);
    if (out->size <= MAX_SETTINGS_MIB * MIB) return;
    refuse(
        r->why, STATUS_TOO_LARGE,
        "tools, text.format and metadata, which every response repeats, take %zu bytes; the limit is %d MiB",
        out->size, MAX_SETTINGS_MIB);
    buffer_free(out);
}

static void ask_for_summary(body_reader *r) {
    r->task->compacts = true;
    r->task->request.tool_choice = SLUICE_TOOLS_NONE;
    r->task->request.json_schema = NULL; /* the format is for the turns, not for their summary */
    r->task->request.choice_count = 0;
    format_free(&r->task->format);
    r->conversation.reasoning_off = true; /* all the room that is left goes to the summary */
    conversation_start(r, SLUICE_ROLE_USER);
    conversation_add_paragraph(
        r, "Summarize this conversation. You will go on from the summary alone, so keep what the user asked "
           "for, "
           "what has been done and learned, the names and paths that matter, and what remains to do.");
}

void responses_read(body_reader *r) {
    json_object *body = r->body;
    r->conversation.joiner = "\n\n";
    refuse_lacking(r);
    read_logprobs(r);
    read_text_format(r, body);
    read_tools(r);

    const span instructions = field_text(r, body, "instructions"),
               question = field_replayed(r, body, "input");
    if (instructions.size > 0) conversation_start(r, SLUICE_ROLE_SYSTEM);
    conversation_add_text(r, instructions);
    if (question.data) {
        conversation_start(r, SLUICE_ROLE_USER);
        conversation_add_text(r, question);
    } else if (json_object_is_type(json_member(body, "input"), json_type_array)) {
        field_each(r, body, "input", read_item);
    } else {
        refuse_field(r, "input", "is required, as a string or an array");
    }
    format_read_typed(r, r->format, "text.format");
    read_tool_choice(r);
    if (r->task->compacts) ask_for_summary(r);
    if (r->task->api->stream_begin && !r->why->status) keep_settings(r); /* the other routes repeat nothing */
}

void responses_read_compaction(body_reader *r) {
    if (r->task->stream) refuse_unsupported(r, "stream", "this route answers with one object");
    responses_read(r);
    if (!r->task->compacts) ask_for_summary(r);
}

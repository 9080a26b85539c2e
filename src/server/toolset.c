#include "base/emit.h"
#include "server/reader.h"

/* ---- Aliases */

const tool_alias *tool_alias_find(const tool_aliases *aliases, span name) {
    for (size_t i = 0; i < aliases->count; i++)
        if (span_equal(span_of(aliases->item[i].name), name)) return &aliases->item[i];
    return NULL;
}

void tool_aliases_free(tool_aliases *aliases) {
    for (size_t i = 0; i < aliases->count; i++) free(aliases->item[i].name);
    free(aliases->item);
}

static void add_alias(body_reader *r, const char *name, size_t space_bytes, tool_kind kind) {
    if (r->task->aliases.count == MAX_TOOL_ALIASES) {
        refuse_field(r, NULL, "is one tool too many: %d may be custom tools or in a namespace",
                     MAX_TOOL_ALIASES);
        return;
    }
    tool_alias *alias = allocated(r, LIST_ADD(r->task->aliases));
    if (alias)
        *alias = (tool_alias){allocated(r, strdup(name)), space_bytes, kind, r->tools.offered.count - 1};
}

buffer toolset_flat_name(span space, span name) {
    buffer flat = {0};
    if (space.size > 0 && !span_equal(space, span_of("functions"))) { /* that is the default one */
        buffer_append(&flat, space);
        buffer_append_byte(&flat, '.');
    }
    buffer_append(&flat, name);
    return flat;
}

/* ---- Changes in mid-conversation */

/* `name` is terminated. */
static offered_tool *find_tool(const toolset *tools, span name) {
    json_object *index = name.data ? json_member(tools->by_name, name.data) : NULL;
    return index ? &tools->offered.item[json_object_get_int(index)] : NULL;
}

static void write_availability(buffer *out, span name, const char *state) {
    buffer_append_string(out, "[The tool ");
    buffer_append(out, name);
    buffer_append_string(out, state);
}

/* A reference takes a few bytes and shows a whole definition, so a result shows it once, and other messages
 * only if none has yet. */
static void show_tool(body_reader *r, offered_tool *tool, span name) {
    const size_t message = r->conversation.turns.count;
    if (r->tools.place == TOOLS_IN_RESULT) {
        if (tool->shown_in != message) conversation_add_found_tool(r, name);
    } else {
        buffer *text = conversation_open_paragraph(r);
        if (!text || r->tools.json.failed) return;
        write_availability(text, name, " is now available.]");
        if (tool->deferred && !tool->shown_in) {
            buffer_append_string(text, "\n<tools>\n");
            buffer_append(text, (span){r->tools.json.data + tool->offset, tool->size});
            buffer_append_string(text, "}\n</tools>");
        }
    }
    tool->shown_in = message;
}

void toolset_show(body_reader *r, span name) {
    offered_tool *tool = find_tool(&r->tools, name);
    if (tool)
        show_tool(r, tool, name);
    else
        remark(r, "ignored a reference to a tool that the request does not define");
}

void toolset_show_namespace(body_reader *r, span space) {
    const tool_aliases *aliases = &r->task->aliases;
    buffer *text = conversation_open_paragraph(r);
    if (!text) return;
    write_availability(text, space, ".* is now available.]");
    for (size_t i = 0; i < aliases->count; i++) {
        const tool_alias *alias = &aliases->item[i];
        offered_tool *tool = &r->tools.offered.item[alias->index];
        if (tool->deferred && !tool->shown_in && span_equal((span){alias->name, alias->space_bytes}, space))
            show_tool(r, tool, span_of(alias->name));
    }
}

void toolset_withdraw(body_reader *r, span name) {
    buffer *text = conversation_open_paragraph(r);
    if (text) write_availability(text, name, " is no longer available.]");
}

/* ---- Offering. The JSON has the spaces of the models' own templates, since it may be shown as it is. */

/* Lists a tool whose definition the caller then writes. Of two with one name, the first is the one found. */
static offered_tool *start_tool(body_reader *r, span name) {
    toolset *tools = &r->tools;
    if (name.size == 0 || name.size > MAX_TOOL_NAME_BYTES)
        refuse_field(r, "name", "must have 1 to %d bytes, with its namespace", MAX_TOOL_NAME_BYTES);
    if (!tools->by_name) tools->by_name = allocated(r, json_object_new_object());
    offered_tool *tool = r->why->status ? NULL : allocated(r, LIST_ADD(tools->offered));
    if (!tool) return NULL;
    if (!find_tool(tools, name)) {
        json_object *index = json_object_new_int((int)tools->offered.count - 1);
        if (!index || json_object_object_add(tools->by_name, name.data, index) != 0) {
            json_object_put(index);
            refuse_memory(r->why);
        }
    }
    buffer_append_byte(&tools->json, tools->json.size ? ',' : '[');
    tool->offset = tools->json.size;
    return tool;
}

static void write_description(buffer *out, const tool_offer *tool) {
    if (!tool->description.data && !tool->grammar.size) return;
    emit(out, ", 'description': '");
    json_write_escaped(out, tool->description);
    if (tool->grammar.size) emit(out, "\\n\\nThe input follows this grammar:\\n");
    json_write_escaped(out, tool->grammar);
    emit(out, "'");
}

static void write_parameters(buffer *out, const tool_offer *tool) {
    static const char one_string[] =
        "{'type': 'object', 'properties': {'input': {'type': 'string'}}, 'required': ['input']}";
    const char *schema = tool->kind == TOOL_CUSTOM ? one_string : tool->schema;
    if (schema || tool->parameters) emit(out, ", 'parameters': ");
    if (!schema && tool->parameters) (tool->strict ? json_write_exact : json_write)(out, tool->parameters);
    for (; schema && *schema; schema++) buffer_append_byte(out, (char)(*schema == '\'' ? '"' : *schema));
}

static void define_tool(body_reader *r, span name, const tool_offer *offer) {
    toolset *tools = &r->tools;
    offered_tool *tool = start_tool(r, name);
    if (!tool) return;
    const size_t own_bytes = strlen(offer->name),
                 space_bytes = name.size > own_bytes ? name.size - own_bytes - 1 : 0;
    if (offer->kind != TOOL_FUNCTION || space_bytes) add_alias(r, name.data, space_bytes, offer->kind);
    emit(&tools->json, "{'name': %.*s", SPAN(name));
    write_description(&tools->json, offer);
    write_parameters(&tools->json, offer);
    if (offer->examples) emit(&tools->json, ", 'input_examples': %p", (void *)offer->examples);
    tool->size = tools->json.size - tool->offset;
    tool->deferred = tools->place != TOOLS_AT_START || (offer->deferred && !tools->never_deferred);
    if (offer->strict) emit(&tools->json, ", 'strict': true"); /* for the library: the model never sees it */
    emit(&tools->json, tool->deferred ? ", 'defer_loading': true}" : "}");
    r->task->has_strict_tool |= offer->strict;
}

void toolset_offer(body_reader *r, tool_offer tool) {
    toolset *tools = &r->tools;
    buffer flat = toolset_flat_name(span_of(tools->space), span_of(tool.name));
    const span name = buffer_span(&flat);
    if (flat.failed) refuse_memory(r->why);
    /* A search may find a tool again, and a built-in one has nothing new to say the second time. */
    const bool repeated =
        find_tool(tools, name) && (tools->place == TOOLS_IN_RESULT || tool.kind == TOOL_BUILT_IN);
    if (!repeated) define_tool(r, name, &tool);
    if (tools->place != TOOLS_AT_START && !r->why->status)
        show_tool(r, repeated ? find_tool(tools, name) : &tools->offered.item[tools->offered.count - 1],
                  name);
    buffer_free(&flat);
}

void toolset_offer_function(body_reader *r, json_object *function) {
    field_object(r, function, "parameters");
    r->task->has_strict_tool |= field_flag(r, function, "strict", false);
    if (start_tool(r, span_of(field_required_string(r, function, "name")))) {
        emit(&r->tools.json, "{'function':");
        json_write_exact(&r->tools.json, function);
        emit(&r->tools.json, "}");
    }
    fields_skip_rest(r);
}

void toolset_leave_out(body_reader *r, json_object *tool, bool even_if_alone) {
    toolset *tools = &r->tools;
    remark(r, "did not tell the model of a tool of type %s, which Sluice cannot serve",
           safe_name_of(span_of(type_of(tool))).text);
    fields_skip_rest(r);
    if (even_if_alone || tools->hosted || !span_equal(span_of(r->cursor.list), span_of("tools"))) return;
    tools->hosted = tool;
    tools->hosted_index = r->cursor.index;
}

/* ---- The choice of tool */

static void refuse_unknown_choice(body_reader *r, const char *key, span name) {
    if (!r->why->status) r->why->cause = "tool_choice names a tool that the model is not offered";
    refuse_field(r, key, "names \"%s\", which is not among the tools that the model is offered",
                 safe_name_of(name).text);
}

void toolset_allow(body_reader *r, span name) {
    task *t = r->task;
    offered_tool *tool = find_tool(&r->tools, name);
    if (!tool) refuse_unknown_choice(r, NULL, name);
    char **copy = tool && !tool->allowed ? allocated(r, LIST_ADD(t->allowed_tools)) : NULL;
    if (!copy) return;
    *copy = allocated(r, strdup(name.data));
    tool->allowed = true;
    t->request.allowed_tools = (const char *const *)t->allowed_tools.item;
    t->request.allowed_tool_count = t->allowed_tools.count;
}

void toolset_allow_namespace(body_reader *r, span space) {
    const tool_aliases *aliases = &r->task->aliases;
    bool found = false;
    for (const tool_alias *alias = aliases->item; alias && alias < aliases->item + aliases->count; alias++) {
        if (!alias->space_bytes || !span_equal((span){alias->name, alias->space_bytes}, space)) continue;
        if (!r->tools.offered.item[alias->index].allowed) toolset_allow(r, span_of(alias->name));
        found = true;
    }
    if (!found) refuse_unknown_choice(r, NULL, space);
}

void toolset_choose(body_reader *r, sluice_tool_choice choice, span name) {
    task *t = r->task;
    const toolset *tools = &r->tools;
    if (tools->hosted && tools->offered.count == 0 && choice != SLUICE_TOOLS_NONE) {
        r->cursor.list = "tools";
        r->cursor.index = tools->hosted_index;
        refuse_type(r, tools->hosted, "Sluice runs no tools itself; offer a function");
    }
    if (r->why->status) return;
    t->request.tool_choice = choice;
    if (choice == SLUICE_TOOLS_REQUIRED && tools->offered.count == 0)
        refuse_field(r, "tool_choice", "demands a call, but the request offers no function");
    if (choice != SLUICE_TOOLS_NAMED) return;
    if (find_tool(tools, name))
        t->request.tool_name = t->tool_name = allocated(r, strdup(name.data));
    else
        refuse_unknown_choice(r, "tool_choice", name);
}

/* ---- The whole */

span toolset_finish(body_reader *r) {
    buffer *json = &r->tools.json;
    json_object_put(r->tools.by_name);
    r->tools.by_name = NULL;
    if (json->size) buffer_append_byte(json, ']');
    if (json->failed) refuse_memory(r->why);
    return json->size ? buffer_span(json) : (span){0};
}

void toolset_free(toolset *tools) {
    buffer_free(&tools->json);
    free(tools->offered.item);
    json_object_put(tools->by_name);
}

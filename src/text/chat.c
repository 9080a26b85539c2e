/* The prompt, with no white space around any tag:
 *
 *   [gMASK]<sop><|system|>Reasoning Effort: Max<|system|>{tools}<|system|>S<|user|>U
 *   <|assistant|><think>R</think>A<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>
 *   <|observation|><tool_response>T</tool_response><|assistant|><think>
 *
 * Text gathers until the next tag and is then encoded in one piece, as the whole string would be. */
#include "text/chat.h"

#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"
#include "text/tools.h"

/* A result names a tool in a few bytes, and shows all of its definition. No context holds this much. */
enum { MAX_FOUND_MIB = 16 };

/* After the first failure every put_ function does nothing, so rendering reads like the template. */
typedef struct {
    const tokenizer *tok;
    chat_variant variant;
    const chat_request *request;
    tool_set tools;
    buffer text;        /* since the last tag */
    size_t found_bytes; /* of the definitions that results have shown */
    chat_prompt *out;
    sluice_status status;
    sluice_error *err;
} renderer;

static void encode_text(renderer *r) {
    if (r->status == SLUICE_OK) r->status = buffer_status(&r->text, r->err);
    if (r->status == SLUICE_OK)
        r->status = tokenizer_encode(r->tok, buffer_span(&r->text), TOKENIZE_PLAIN, &r->out->tokens, r->err);
    buffer_truncate(&r->text, 0);
}

static void put_text(renderer *r, span text) {
    const size_t fewest = tokenizer_fewest_tokens(r->tok, r->text.size + text.size);
    if (r->status == SLUICE_OK) r->status = token_list_check(&r->out->tokens, fewest, r->err);
    if (r->status == SLUICE_OK) buffer_append(&r->text, text);
}

static void put_string(renderer *r, const char *text) {
    put_text(r, span_of(text));
}

static void put_tag(renderer *r, const char *tag) {
    encode_text(r);
    if (r->status != SLUICE_OK) return;
    const int32_t id = tokenizer_control(r->tok, tag);
    if (id != TOKEN_NONE)
        r->status = token_list_push(&r->out->tokens, id, r->err);
    else
        r->status = FAIL(
            r->err, SLUICE_E_UNSUPPORTED,
            "the chat format needs the token %s, which this model's vocabulary lacks; use a raw prompt", tag);
}

/* Every boundary is followed by a tag or by the end, so encoding here changes no token. */
static void put_boundary(renderer *r) {
    encode_text(r);
    r->out->boundaries[r->out->boundary_count++] = r->out->tokens.count;
}

static void put_effort(renderer *r) {
    const chat_effort effort = r->request->effort;
    if (r->variant == CHAT_GLM_5_2 && effort == CHAT_EFFORT_OFF) return;
    const bool high = effort == CHAT_EFFORT_HIGH || r->variant == CHAT_GLM_5_2;
    put_tag(r, "<|system|>");
    put_string(r, "Reasoning Effort: ");
    put_string(r, effort == CHAT_EFFORT_MAX ? "Max" : high ? "High" : "Low");
}

static void put_tool_line(renderer *r, json_object *tool) {
    const char *separator = "";
    put_string(r, "{");
    json_object_iter member;
    json_object_object_foreachC(tool, member) {
        if (strcmp(member.key, "strict") == 0 || strcmp(member.key, "defer_loading") == 0) continue;
        put_string(r, separator);
        json_write_string(&r->text, span_of(member.key));
        put_string(r, ": ");
        json_write(&r->text, member.val);
        separator = ", ";
    }
    put_string(r, "}\n");
}

static void put_argument_key(renderer *r, const char *key) {
    put_tag(r, "<arg_key>");
    put_string(r, key);
    put_tag(r, "</arg_key>");
    put_tag(r, "<arg_value>");
}

/* The wording is what the models were trained on. */
static void put_tools(renderer *r) {
    if (r->tools.count == 0) return;
    put_tag(r, "<|system|>");
    put_string(r, "\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
                  "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n");
    for (size_t i = 0; i < r->tools.count && r->status == SLUICE_OK; i++) {
        json_object *tool = tool_at(&r->tools, i);
        if (!json_object_get_boolean(json_member(tool, "defer_loading"))) put_tool_line(r, tool);
    }
    put_string(r, "</tools>\n\nFor each function call, output the function name and arguments within the "
                  "following XML format:\n");
    put_tag(r, "<tool_call>");
    put_string(r, "{function-name}");
    put_argument_key(r, "{arg-key-1}");
    put_string(r, "{arg-value-1}");
    put_tag(r, "</arg_value>");
    put_argument_key(r, "{arg-key-2}");
    put_string(r, "{arg-value-2}");
    put_tag(r, "</arg_value>");
    put_string(r, "...");
    put_tag(r, "</tool_call>");
}

/* A reply that ran out of tokens leaves an unfinished object in the client's history. It stops inside a
 * string, after a value or after a key, and one of these endings completes it. NULL if none does. */
static json_object *parse_arguments(renderer *r, const char *arguments) {
    static const char *const endings[] = {"", "\"}", "}", "\"\"}"};
    json_object *object = NULL;
    buffer text = {0};
    sluice_status status = SLUICE_E_ARGUMENT;
    for (size_t i = 0; i < COUNT_OF(endings) && status == SLUICE_E_ARGUMENT; i++) {
        buffer_truncate(&text, 0);
        buffer_append_string(&text, arguments);
        buffer_append_string(&text, endings[i]);
        status = text.failed ? SLUICE_E_MEMORY : json_parse(buffer_span(&text), &object, NULL);
    }
    buffer_free(&text);
    if (status == SLUICE_E_MEMORY && r->status == SLUICE_OK)
        r->status = FAIL(r->err, SLUICE_E_MEMORY, "out of memory for a call's arguments");
    return object;
}

static void put_call(renderer *r, const chat_call *call) {
    put_tag(r, "<tool_call>");
    put_string(r, call->name);
    if (r->status != SLUICE_OK) return;
    json_object *arguments = parse_arguments(r, call->arguments);
    if (json_object_is_type(arguments, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(arguments, member) {
            put_argument_key(r, member.key);
            if (json_object_is_type(member.val, json_type_string))
                put_text(r, json_text(member.val));
            else
                json_write(&r->text, member.val);
            put_tag(r, "</arg_value>");
        }
    }
    json_object_put(arguments);
    put_tag(r, "</tool_call>");
}

/* Python's str.isspace(). */
static bool is_space(uint32_t c) {
    return (c >= 0x09 && c <= 0x0d) || (c >= 0x1c && c <= 0x20) || c == 0x85 || c == 0xa0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 || c == 0x202f || c == 0x205f ||
           c == 0x3000;
}

static span strip(span text) {
    size_t start = 0, end = 0;
    for (size_t offset = 0; offset < text.size;) {
        const size_t here = offset;
        if (is_space(utf8_next(text, &offset))) continue;
        if (end == 0) start = here;
        end = offset;
    }
    return span_after((span){text.data, end}, start);
}

/* All of `text` if there is no `tag`. */
static span after_last(span text, const char *tag) {
    for (size_t at = span_find(text, tag); at < text.size; at = span_find(text, tag))
        text = span_after(text, at + strlen(tag));
    return text;
}

typedef struct {
    span reasoning, text;
    bool inline_reasoning;
} assistant_turn;

/* Some clients keep the reasoning inside the text. */
static assistant_turn split_reasoning(const chat_message *m) {
    const size_t close = span_find(m->text, "</think>");
    if (m->reasoning.data || close == m->text.size) return (assistant_turn){m->reasoning, m->text, false};
    return (assistant_turn){after_last((span){m->text.data, close}, "<think>"),
                            after_last(m->text, "</think>"), true};
}

static void put_assistant(renderer *r, const chat_message *m, bool keep_reasoning) {
    const assistant_turn turn = split_reasoning(m);
    put_tag(r, "<|assistant|>");
    put_tag(r, "<think>");
    if (keep_reasoning) put_text(r, turn.reasoning);
    put_tag(r, "</think>");
    put_text(r, strip(turn.text));
    for (size_t i = 0; i < m->call_count; i++) put_call(r, &m->calls[i]);
}

/* Opens the model's turn with what `m` holds of it. Nothing is stripped: the reply continues the text. */
static void put_open_turn(renderer *r, const chat_message *m) {
    assistant_turn turn = split_reasoning(m);
    const span open = span_of("<think>");
    if (!turn.reasoning.data && turn.text.size && span_find(turn.text, open.data) == 0)
        turn = (assistant_turn){.reasoning = span_after(turn.text, open.size)};
    r->out->in_reasoning =
        turn.text.size == 0 && !turn.inline_reasoning && r->request->effort != CHAT_EFFORT_OFF;
    put_tag(r, "<|assistant|>");
    put_tag(r, "<think>");
    put_text(r, turn.reasoning);
    if (!r->out->in_reasoning) put_tag(r, "</think>");
    put_text(r, turn.text);
}

static void put_found_tool(renderer *r, const char *name) {
    json_object *tool = tool_find(&r->tools, name);
    if (!tool || r->status != SLUICE_OK) return;
    const size_t before = r->text.size;
    put_tool_line(r, tool);
    r->found_bytes += r->text.size - before;
    if (r->found_bytes > MAX_FOUND_MIB * MIB)
        r->status = FAIL(r->err, SLUICE_E_ARGUMENT,
                         "the tools that the results refer to come to more than %d MiB; refer to fewer",
                         MAX_FOUND_MIB);
}

static void put_result(renderer *r, const chat_message *m) {
    put_tag(r, "<tool_response>");
    if (m->tool_name_count) {
        put_string(r, "<tools>\n");
        for (size_t i = 0; i < m->tool_name_count; i++) put_found_tool(r, m->tool_names[i]);
        put_string(r, "</tools>");
    } else {
        put_text(r, m->text);
    }
    put_tag(r, "</tool_response>");
}

/* A call, and the result that answers it. */
typedef struct {
    const char *id;
    size_t position;
    const chat_message *result;
} pairing;

static int by_id(const void *a, const void *b) {
    return strcmp(((const pairing *)a)->id, ((const pairing *)b)->id);
}

static int by_position(const void *a, const void *b) {
    const size_t first = ((const pairing *)a)->position, second = ((const pairing *)b)->position;
    return (first > second) - (first < second);
}

/* Fills one pairing per call. False unless every id is present and unique, and every result has its call. */
static bool pair_results(const chat_message *caller, const chat_message *results, size_t count,
                         pairing *pairs) {
    for (size_t i = 0; i < caller->call_count; i++) {
        if (span_of(caller->calls[i].id).size == 0) return false;
        pairs[i] = (pairing){.id = caller->calls[i].id, .position = i};
    }
    qsort(pairs, caller->call_count, sizeof *pairs, by_id);
    for (size_t i = 1; i < caller->call_count; i++)
        if (by_id(&pairs[i - 1], &pairs[i]) == 0) return false;
    for (size_t i = 0; i < count; i++) {
        const pairing key = {.id = results[i].call_id};
        pairing *pair = key.id ? bsearch(&key, pairs, caller->call_count, sizeof *pairs, by_id) : NULL;
        if (!pair || pair->result) return false;
        pair->result = &results[i];
    }
    qsort(pairs, caller->call_count, sizeof *pairs, by_position);
    return true;
}

/* Renders the run of tool messages that starts at `first`, and returns its length. The prompt has no call
 * ids, so GLM-5.3 puts the results in the order of the calls. */
static size_t put_results(renderer *r, size_t first) {
    const chat_message *results = &r->request->messages[first];
    size_t count = 1;
    while (first + count < r->request->message_count && results[count].role == CHAT_TOOL) count++;

    const chat_message *caller = first > 0 && results[-1].role == CHAT_ASSISTANT ? &results[-1] : NULL;
    pairing *pairs = NULL;
    if (r->variant == CHAT_GLM_5_3 && caller && caller->call_count) {
        pairs = calloc(caller->call_count, sizeof *pairs);
        if (!pairs)
            r->status = FAIL(r->err, SLUICE_E_MEMORY, "out of memory for %zu calls", caller->call_count);
    }
    const bool paired = pairs && pair_results(caller, results, count, pairs);

    put_tag(r, "<|observation|>");
    for (size_t i = 0, done = 0; done < count; i++) {
        const chat_message *result = paired ? pairs[i].result : &results[i];
        if (!result) continue;
        if (done++) put_boundary(r);
        put_result(r, result);
    }
    free(pairs);
    return count;
}

/* The first message whose reasoning is kept. */
static size_t first_with_reasoning(const renderer *r) {
    const chat_history history = r->request->history;
    if (history == CHAT_HISTORY_KEEP || (history == CHAT_HISTORY_DEFAULT && r->variant == CHAT_GLM_5_3))
        return 0;
    size_t index = r->request->message_count;
    while (index > 0 && r->request->messages[index - 1].role != CHAT_USER) index--;
    return index;
}

static void put_conversation(renderer *r) {
    const chat_request *request = r->request;
    put_tag(r, "[gMASK]");
    put_tag(r, "<sop>");
    put_effort(r);
    put_tools(r);

    const size_t finished = request->message_count - request->prefill, keep_from = first_with_reasoning(r);
    for (size_t i = 0; i < finished && r->status == SLUICE_OK; i++) {
        const chat_message *m = &request->messages[i];
        put_boundary(r);
        if (m->role == CHAT_ASSISTANT) {
            put_assistant(r, m, i >= keep_from);
        } else if (m->role == CHAT_TOOL) {
            i += put_results(r, i) - 1;
        } else {
            put_tag(r, m->role == CHAT_USER ? "<|user|>" : "<|system|>");
            put_text(r, m->text);
        }
    }
    put_boundary(r);
    put_open_turn(r, request->prefill ? &request->messages[finished] : &(chat_message){0});
    if (request->prefill) put_boundary(r);
    encode_text(r);
}

static sluice_status check_message(const chat_message *m, sluice_error *err) {
    if ((unsigned)m->role > CHAT_TOOL) return FAIL(err, SLUICE_E_ARGUMENT, "unknown role %d", (int)m->role);
    TRY(utf8_check(m->text, err));
    TRY(utf8_check(m->reasoning, err));
    for (size_t i = 0; i < m->call_count; i++) {
        if (!m->calls[i].name) return FAIL(err, SLUICE_E_ARGUMENT, "call %zu has no name", i);
        TRY(utf8_check(span_of(m->calls[i].name), err));
        TRY(utf8_check(span_of(m->calls[i].arguments), err));
        TRY(json_check_counts(span_of(m->calls[i].arguments), err));
    }
    for (size_t i = 0; i < m->tool_name_count; i++)
        if (!m->tool_names[i]) return FAIL(err, SLUICE_E_ARGUMENT, "tool name %zu is NULL", i);
    return SLUICE_OK;
}

static sluice_status check_request(const chat_request *request, sluice_error *err) {
    if ((unsigned)request->effort > CHAT_EFFORT_OFF || (unsigned)request->history > CHAT_HISTORY_CLEAR)
        return FAIL(err, SLUICE_E_ARGUMENT, "unknown effort %d or history %d", (int)request->effort,
                    (int)request->history);
    if (request->message_count == 0)
        return FAIL(err, SLUICE_E_ARGUMENT, "a conversation needs at least one message");
    for (size_t i = 0; i < request->message_count; i++) {
        const sluice_status status = check_message(&request->messages[i], err);
        if (status == SLUICE_OK) continue;
        error_prefix(err, "message %zu", i);
        return status;
    }
    const chat_message *last = &request->messages[request->message_count - 1];
    if (request->prefill && (last->role != CHAT_ASSISTANT || last->call_count))
        return FAIL(err, SLUICE_E_ARGUMENT, "only an assistant message without tool calls can be continued");
    return SLUICE_OK;
}

sluice_status chat_render(const tokenizer *tok, chat_variant variant, const chat_request *request,
                          chat_prompt *out, sluice_error *err) {
    *out = (chat_prompt){.tokens.limit = request->token_limit};
    TRY(check_request(request, err));
    out->boundaries = calloc(request->message_count + 1, sizeof *out->boundaries);
    if (!out->boundaries)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for %zu messages", request->message_count);

    renderer r = {.tok = tok, .variant = variant, .request = request, .out = out, .err = err};
    r.status = tool_set_parse(&r.tools, request->tools, err);
    if (r.status == SLUICE_OK) put_conversation(&r);
    tool_set_free(&r.tools);
    buffer_free(&r.text);
    if (r.status != SLUICE_OK) chat_prompt_free(out);
    return r.status;
}

void chat_prompt_free(chat_prompt *prompt) {
    token_list_free(&prompt->tokens);
    free(prompt->boundaries);
    *prompt = (chat_prompt){0};
}

static span text_of_key(const gguf *file, const char *key) {
    gguf_string value;
    return gguf_text(gguf_find(file, key), 0, &value) ? (span){value.data, value.size} : (span){0};
}

static bool contains(span text, const char *part) {
    return span_find(text, part) < text.size;
}

/* Publishers edit the templates, so they are told apart by the efforts that they know, not by a hash. */
chat_variant chat_detect(const gguf *file, const char **warning) {
    const span source = text_of_key(file, "tokenizer.chat_template");
    *warning = NULL;
    if (contains(source, "Reasoning Effort: ") && contains(source, "<arg_key>")) {
        if (contains(source, "'low'") || contains(source, "\"low\"")) return CHAT_GLM_5_3;
        if (contains(source, "enable_thinking")) return CHAT_GLM_5_2;
    }
    if (span_equal(text_of_key(file, "general.architecture"), span_of("glm-dsa"))) {
        *warning = source.size
                       ? "the file's chat template is not one that Sluice knows; using GLM-5.2's format"
                       : "the file has no chat template; using GLM-5.2's format";
        return CHAT_GLM_5_2;
    }
    *warning = source.size
                   ? "the file's chat template is not one that Sluice knows; using GLM-5.3-Flash's format"
                   : "the file has no chat template; using GLM-5.3-Flash's format";
    return CHAT_GLM_5_3;
}

sluice_status chat_parse_effort(const char *name, chat_effort *out, sluice_error *err) {
    static const struct {
        const char *name;
        chat_effort effort;
    } efforts[] = {{"none", CHAT_EFFORT_OFF},  {"off", CHAT_EFFORT_OFF},     {"minimal", CHAT_EFFORT_LOW},
                   {"low", CHAT_EFFORT_LOW},   {"medium", CHAT_EFFORT_HIGH}, {"high", CHAT_EFFORT_HIGH},
                   {"xhigh", CHAT_EFFORT_MAX}, {"max", CHAT_EFFORT_MAX}};
    for (size_t i = 0; i < COUNT_OF(efforts); i++) {
        if (strcmp(name, efforts[i].name) != 0) continue;
        *out = efforts[i].effort;
        return SLUICE_OK;
    }
    return FAIL(err, SLUICE_E_ARGUMENT, "unknown reasoning effort \"%s\"; use none, low, medium, high or max",
                utf8_excerpt_of(span_of(name)).text);
}

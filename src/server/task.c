#include "server/task.h"

#include <limits.h>

#include "base/arith.h"
#include "server/api.h"

/* ---- Sampling and stopping, which every route takes in every API's spelling */

static void read_sampling(task *t, uint64_t seed, refusal *why) {
    sluice_sampling *s = &t->sampling;
    json_object *body = t->body;
    s->size = sizeof *s;
    sluice_model_sampling(t->model, s);
    s->temperature = field_number(why, body, "temperature", 0, 100, s->temperature);
    s->top_p = field_number(why, body, "top_p", 0, 1, s->top_p);
    s->min_p = field_number(why, body, "min_p", 0, 1, s->min_p);
    s->top_k = (int)field_integer(why, body, "top_k", -1, INT_MAX, s->top_k);
    s->top_k = MAX_OF(s->top_k, 0); /* some clients write -1 for off */
    s->repeat_penalty = field_number(why, body, "repetition_penalty", 0.01f, 100, s->repeat_penalty);
    s->repeat_penalty = field_number(why, body, "repeat_penalty", 0.01f, 100, s->repeat_penalty);
    s->presence_penalty = field_number(why, body, "presence_penalty", -100, 100, s->presence_penalty);
    s->frequency_penalty = field_number(why, body, "frequency_penalty", -100, 100, s->frequency_penalty);
    s->seed = (uint64_t)field_integer(why, body, "seed", INT64_MIN, INT64_MAX, (int64_t)seed);
}

static void read_biases(task *t, refusal *why) {
    json_object *biases = field_object(why, t->body, "logit_bias");
    if (!biases) return;
    const int vocab = sluice_model_describe(t->model)->vocab;
    json_object_iter member;
    json_object_object_foreachC(biases, member) {
        char *end;
        const long token = strtol(member.key, &end, 10);
        const json_type type = json_object_get_type(member.val);
        const double bias = json_object_get_double(member.val);
        const bool number = type == json_type_int || type == json_type_double;
        if (end == member.key || *end || token < 0 || token >= vocab || !number || bias < -100 ||
            bias > 100) {
            refuse_field(why, "logit_bias", "must map token ids below %d to numbers from -100 to 100", vocab);
            return;
        }
        sluice_logit_bias *slot = LIST_ADD(t->biases);
        if (!slot) {
            refuse_memory(why);
            return;
        }
        *slot = (sluice_logit_bias){(int32_t)token, (float)bias};
    }
    t->request.logit_biases = t->biases.item;
    t->request.logit_bias_count = t->biases.count;
}

static void add_stop(task *t, const char *key, json_object *value, refusal *why) {
    const span text = json_text(value);
    if (!text.data || text.size > MAX_STOP_BYTES || t->request.stop_count == MAX_STOPS)
        refuse_field(why, key, "must be a string or up to %d strings, of at most %d bytes each", MAX_STOPS,
                     MAX_STOP_BYTES);
    if (why->status || text.size == 0) return;
    char *copy = malloc(text.size);
    if (copy)
        t->stops[t->request.stop_count++] = (sluice_text){memcpy(copy, text.data, text.size), text.size};
    else
        refuse_memory(why);
}

static void read_stops(task *t, const char *key, refusal *why) {
    json_object *stops = json_member(t->body, key);
    if (stops && !json_object_is_type(stops, json_type_array)) add_stop(t, key, stops, why);
    for (size_t i = 0; i < json_length(stops); i++)
        add_stop(t, key, json_object_array_get_idx(stops, i), why);
}

void task_read_max_tokens(task *t, const char *key, refusal *why) {
    const int64_t most = field_integer(why, t->body, key, 1, INT64_MAX, t->request.max_tokens);
    t->request.max_tokens = (int)MIN_OF(most, INT_MAX);
}

/* ---- Reasoning */

static void read_effort(conversation *c, json_object *object, const char *key) {
    const char *name = field_string(c->why, object, key);
    if (name && sluice_parse_effort(name, &c->effort, NULL) != SLUICE_OK)
        refuse_field(c->why, key, "must be none, minimal, low, medium, high, xhigh or max");
}

static void read_history(conversation *c, json_object *object) {
    if (!json_member(object, "clear_thinking")) return;
    c->history =
        field_flag(c->why, object, "clear_thinking", false) ? SLUICE_HISTORY_CLEAR : SLUICE_HISTORY_KEEP;
}

void task_read_reasoning(task *t, conversation *c, sluice_effort by_default) {
    refusal *why = c->why;
    json_object *thinking = field_object(why, t->body, "thinking");
    json_object *reasoning = field_object(why, t->body, "reasoning");
    json_object *template = field_object(why, t->body, "chat_template_kwargs");
    const bool disabled = field_is(thinking, "type", "disabled");
    if (thinking && !disabled && !field_is(thinking, "type", "enabled") &&
        !field_is(thinking, "type", "adaptive"))
        refuse_field(why, "thinking.type", "must be enabled, adaptive or disabled");

    c->effort = thinking ? SLUICE_EFFORT_MAX : by_default;
    read_effort(c, template, "reasoning_effort");
    read_effort(c, field_object(why, t->body, "output_config"), "effort");
    read_effort(c, reasoning, "effort");
    read_effort(c, t->body, "reasoning_effort");
    read_history(c, template);
    read_history(c, thinking);

    /* To the engine a cap of 0 is no cap. To a client it is no reasoning. */
    int64_t cap = field_integer(why, reasoning, "max_tokens", 0, INT_MAX, -1);
    cap = field_integer(why, thinking, "budget_tokens", 0, INT_MAX, cap);
    t->request.max_reasoning_tokens = (int)MAX_OF(cap, 0);
    if (disabled || cap == 0 || !field_flag(why, t->body, "enable_thinking", true) ||
        !field_flag(why, template, "enable_thinking", true) || !field_flag(why, reasoning, "enabled", true))
        c->effort = SLUICE_EFFORT_OFF;
}

/* ---- Tools */

void task_choose_tools(task *t, conversation *c, sluice_tool_choice choice, const char *name) {
    if (c->why->status) return;
    t->request.tool_choice = choice;
    if (choice == SLUICE_TOOLS_REQUIRED && c->tool_names.count == 0)
        refuse_field(c->why, "tool_choice", "demands a call, but the request offers no function");
    if (choice != SLUICE_TOOLS_NAMED) return;
    if (!conversation_offers(c, name)) {
        c->why->cause = "tool_choice names a tool that is not offered";
        refuse_field(c->why, "tool_choice", "names \"%.256s\", which is not among the tools", name);
    }
    t->request.tool_name = t->tool_name = strdup(name);
    if (!t->tool_name) refuse_memory(c->why);
}

/* ---- The whole */

static void parse_body(task *t, span body, refusal *why) {
    if (!fields_within_limits(body, why)) return;
    sluice_error err;
    const sluice_status status = json_parse(body, &t->body, &err);
    if (status == SLUICE_E_MEMORY)
        refuse_memory(why);
    else if (status != SLUICE_OK)
        refuse(why, STATUS_BAD_REQUEST, "the body is not usable: %s", err.message);
    else if (!json_object_is_type(t->body, json_type_object))
        refuse(why, STATUS_BAD_REQUEST, "the body must be a JSON object");
}

static void check_fit(const task *t, int context, refusal *why) {
    sluice_error err;
    if (!why->status && !t->api->write_count && sluice_prompt_check(t->prompt, context, &err) != SLUICE_OK) {
        refuse_error(why, &err);
        if (err.status == SLUICE_E_CONTEXT) why->prompt_tokens = sluice_prompt_length(t->prompt);
    }
    if (!why->prompt_tokens) return;
    why->context = context;
    why->streamed = t->stream && t->api->streams_overflow;
}

bool task_read(task *t, const api *from, const sluice_model *model, span body, int context, uint64_t seed,
               refusal *why) {
    *t = (task){.api = from,
                .token_limit = 2 * (size_t)context,
                .model = model,
                .request = {.size = sizeof t->request, .sampling = &t->sampling, .stops = t->stops}};
    parse_body(t, body, why);

    /* Other servers' ways to constrain a reply. */
    static const char unconstrained[] = "Sluice cannot hold a reply to a schema or a grammar";
    static const lacking_field lacking[] = {{"grammar", unconstrained},
                                            {"json_schema", unconstrained},
                                            {"guided_json", unconstrained},
                                            {"structured_outputs", unconstrained},
                                            {"ignore_eos", "ban the stop tokens with logit_bias"},
                                            {0}};
    fields_refuse_lacking(why, t->body, lacking);
    if (field_integer(why, t->body, "n", 1, INT_MAX, 1) > 1)
        refuse_unsupported(why, "n", "send one request for each reply");
    t->stream = field_flag(why, t->body, "stream", false);
    read_sampling(t, seed, why);
    read_biases(t, why);
    read_stops(t, "stop", why);
    read_stops(t, "stop_sequences", why);
    if (!why->status) from->read(t, why);
    json_object_put(t->body);
    t->body = NULL;
    t->request.prompt = t->prompt;
    check_fit(t, context, why);
    return !why->status;
}

void task_free(task *t) {
    sluice_prompt_free(t->prompt);
    free(t->biases.item);
    free(t->tool_name);
    json_object_put(t->notes);
    buffer_free(&t->settings);
    for (size_t i = 0; i < t->request.stop_count; i++) free((char *)t->stops[i].data);
}

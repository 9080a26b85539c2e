/* chat_completions.c - OpenAI's POST /v1/chat/completions. Reasoning travels as "reasoning_content". */
#include "server/api/openai.h"

static const char ID_PREFIX[] = "chatcmpl-", CHUNK[] = "chat.completion.chunk";

/* ---- The request */

static void read_part(void *user, json_object *piece) {
    conversation *c = user;
    if (field_is(piece, "type", "text"))
        conversation_add_text(c, field_text(c->why, piece, "text"));
    else if (field_is(piece, "type", "refusal"))
        conversation_add_text(c, field_text(c->why, piece, "refusal"));
    else
        conversation_refuse_part(c, piece);
}

static void read_call(void *user, json_object *call) {
    conversation *c = user;
    json_object *function = field_object(c->why, call, "function");
    json_object *arguments = json_member(function, "arguments");
    sluice_call read = {.id = field_string(c->why, call, "id"),
                        .name = field_required_string(c->why, function, "name")};
    if (json_object_is_type(arguments, json_type_object)) { /* as the model's own template takes them */
        buffer text = {0};
        json_write(&text, arguments);
        read.arguments = conversation_keep(c, &text);
    } else {
        read.arguments = field_string(c->why, function, "arguments");
    }
    conversation_add_call(c, read);
}

static void read_message(void *user, json_object *message) {
    conversation *c = user;
    const sluice_role role = conversation_read_role(c, message);
    if (role == SLUICE_ROLE_TOOL)
        conversation_start_result(c, field_string(c->why, message, "tool_call_id"));
    else
        conversation_start(c, role);
    conversation_add_content(c, message, "content", read_part, c);
    if (role != SLUICE_ROLE_ASSISTANT) return;

    static const lacking_field lacking[] = {
        {"function_call", "use tool_calls"}, {"audio", "Sluice reads only text"}, {0}};
    fields_refuse_lacking(c->why, message, lacking);
    span reasoning = field_text(c->why, message, "reasoning_content");
    if (!reasoning.data) reasoning = field_text(c->why, message, "reasoning");
    if (reasoning.data) conversation_add_reasoning(c, reasoning);
    field_each(c->why, message, "tool_calls", read_call, c);
}

static void read_tool(void *user, json_object *tool) {
    conversation *c = user;
    json_object *function = field_object(c->why, tool, "function");
    if (function)
        conversation_offer_function(c, function);
    else
        refuse_unsupported(c->why, NULL, "a tool must have a \"function\"");
}

static void refuse_lacking(task *t, refusal *why) {
    static const lacking_field lacking[] = {{"functions", "use tools"},
                                            {"function_call", "use tool_choice"},
                                            {"audio", "Sluice writes only text"},
                                            {"moderation", "Sluice has no moderation model"},
                                            {"store", "Sluice stores no replies"},
                                            {0}};
    fields_refuse_lacking(why, t->body, lacking);
    if (json_member(t->body, "web_search_options"))
        refuse_unsupported(why, "web_search_options", "Sluice runs no tools itself");
    json_object *modalities = field_array(why, t->body, "modalities");
    for (size_t i = 0; i < json_length(modalities); i++)
        if (!span_equal(json_text(json_object_array_get_idx(modalities, i)), span_of("text")))
            refuse_unsupported(why, "modalities", "Sluice writes only text");
    openai_read_format(why, field_object(why, t->body, "response_format"), "response_format");
}

static void read_request(task *t, refusal *why) {
    json_object *body = t->body;
    refuse_lacking(t, why);
    openai_read_stream_options(t, why);
    task_read_max_tokens(t, "max_tokens", why);
    task_read_max_tokens(t, "max_completion_tokens", why);
    t->request.logprobs = field_flag(why, body, "logprobs", false);
    t->request.top_logprobs = (int)field_integer(why, body, "top_logprobs", 0, SLUICE_MAX_TOP_LOGPROBS, 0);
    if (t->request.top_logprobs && !t->request.logprobs) refuse_field(why, "top_logprobs", "needs logprobs");

    conversation c = {.why = why,
                      .token_limit = t->token_limit,
                      .continue_last = field_flag(why, body, "continue_final_message", false)};
    task_read_reasoning(t, &c, SLUICE_EFFORT_MAX);
    field_each(why, body, "tools", read_tool, &c);
    json_object *chosen = json_member(json_member(body, "tool_choice"), "function");
    openai_read_tool_choice(t, &c, field_string(why, chosen, "name"));
    field_each(why, body, "messages", read_message, &c);
    t->prompt = conversation_render(&c, t->model);
    conversation_free(&c);
}

/* ---- The reply */

/* Writes the members of a call, without the braces. */
static void emit_call(answer *a, const part *call) {
    const wire_id id = answer_part_id(a, "call_", call);
    emit(&a->out, "'id':%s,'type':'function','function':{'name':%.*s,'arguments':%.*s}", id.text,
         SPAN(call->name), SPAN(call->text));
}

/* What follows the message or the delta, to the end of "choices". */
static void emit_choice_end(answer *a, size_t first_score, size_t score_count, const char *finish_reason) {
    if (score_count > 0 || (a->task->request.logprobs && !a->task->stream)) {
        emit(&a->out, ",'logprobs':{'content':");
        openai_emit_scores(a, first_score, score_count);
        emit(&a->out, ",'refusal':null}");
    } else {
        emit(&a->out, ",'logprobs':null");
    }
    emit(&a->out, ",'finish_reason':");
    emit_nullable(&a->out, finish_reason);
    emit(&a->out, "}]");
}

static void write_whole(answer *a) {
    buffer *out = &a->out;
    openai_emit_head(a, ID_PREFIX, "chat.completion");
    emit(out, "'choices':[{'index':0,'message':{'role':'assistant','content':");
    if (a->calls > 0 && !answer_has(a, PART_TEXT))
        emit(out, "null");
    else
        answer_emit_joined(a, PART_TEXT);
    if (answer_has(a, PART_REASONING)) {
        emit(out, ",'reasoning_content':");
        answer_emit_joined(a, PART_REASONING);
    }
    if (a->calls > 0) {
        emit(out, ",'tool_calls':[");
        for (size_t i = 0; i < a->parts.count; i++) {
            if (a->parts.item[i].kind != PART_CALL) continue;
            emit_separator(out);
            emit(out, "{");
            emit_call(a, &a->parts.item[i]);
            emit(out, "}");
        }
        emit(out, "]");
    }
    emit(out, "}");
    emit_choice_end(a, 0, a->scores.count, openai_finish_reason(a));
    emit(out, ",");
    openai_emit_usage(a);
    emit(out, "}");
}

/* The members of the delta go between these two. */
static void start_chunk(answer *a) {
    emit_event_start(&a->out, NULL);
    openai_emit_head(a, ID_PREFIX, CHUNK);
    emit(&a->out, "'choices':[{'index':0,'delta':{");
}

static void end_chunk(answer *a, part_delta delta, const char *finish_reason) {
    emit(&a->out, "}");
    emit_choice_end(a, delta.first_score, delta.score_count, finish_reason);
    emit(&a->out, "}");
    emit_event_end(&a->out);
}

static void stream_begin(answer *a) {
    start_chunk(a);
    emit(&a->out, "'role':'assistant','content':''");
    end_chunk(a, (part_delta){0}, NULL);
}

static void stream_heartbeat(answer *a) {
    start_chunk(a);
    end_chunk(a, (part_delta){0}, NULL);
}

static void stream_part_start(answer *a, const part *p) {
    if (p->kind != PART_CALL) return;
    start_chunk(a);
    emit(&a->out, "'tool_calls':[{'index':%d,", a->calls - 1);
    emit_call(a, p);
    emit(&a->out, "}]");
    end_chunk(a, (part_delta){0}, NULL);
}

static void stream_delta(answer *a, const part *p, part_delta delta) {
    start_chunk(a);
    if (p->kind == PART_CALL)
        emit(&a->out, "'tool_calls':[{'index':%d,'function':{'arguments':%.*s}}]", a->calls - 1,
             SPAN(delta.text));
    else
        emit(&a->out, "%s:%.*s", p->kind == PART_TEXT ? "content" : "reasoning_content", SPAN(delta.text));
    end_chunk(a, delta, NULL);
}

static void stream_end(answer *a) {
    start_chunk(a);
    end_chunk(a, (part_delta){0}, openai_finish_reason(a));
    openai_end_stream(a, ID_PREFIX, CHUNK);
}

const api chat_completions_api = {.name = "chat_completions",
                                  .read = read_request,
                                  .write_error = openai_write_error,
                                  .write_whole = write_whole,
                                  .stream_begin = stream_begin,
                                  .stream_part_start = stream_part_start,
                                  .stream_delta = stream_delta,
                                  .stream_end = stream_end,
                                  .stream_fail = openai_fail_stream,
                                  .stream_heartbeat = stream_heartbeat};

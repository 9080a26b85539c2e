#include "server/api/openai.h"

#include <stdio.h>

static const char *error_type(int status) {
    switch (status) {
    case STATUS_UNAUTHORIZED: return "authentication_error";
    case STATUS_FORBIDDEN: return "permission_error";
    case STATUS_BUSY: return "rate_limit_error";
    default: return status >= STATUS_FAILED ? "server_error" : "invalid_request_error";
    }
}

void openai_write_error(buffer *out, const refusal *why) {
    /* Clients know an overflow by this code or by these words, and then shorten the history themselves. */
    char overflow[sizeof why->message + 64];
    snprintf(overflow, sizeof overflow, "This model's maximum context length is %d tokens; %s", why->context,
             why->message);
    emit(out, "{'error':{'message':%s,'type':%s,'param':", why->context ? overflow : why->message,
         error_type(why->status));
    emit_nullable(out, *why->param ? why->param : NULL);
    emit(out, ",'code':");
    emit_nullable(out, why->context ? "context_length_exceeded" : why->code);
    emit(out, "}}");
}

void openai_read_format(refusal *why, json_object *format, const char *key) {
    if (format && !field_is(format, "type", "text"))
        refuse_unsupported(why, key,
                           "Sluice cannot hold a reply to JSON; name a function in tool_choice instead");
}

void openai_read_tool_choice(task *t, conversation *c, const char *name) {
    json_object *body = t->body;
    t->request.single_call = !field_flag(c->why, body, "parallel_tool_calls", true);
    if (name)
        task_choose_tools(t, c, SLUICE_TOOLS_NAMED, name);
    else if (field_is(body, "tool_choice", "none"))
        task_choose_tools(t, c, SLUICE_TOOLS_NONE, NULL);
    else if (field_is(body, "tool_choice", "required"))
        task_choose_tools(t, c, SLUICE_TOOLS_REQUIRED, NULL);
    else if (json_member(body, "tool_choice") && !field_is(body, "tool_choice", "auto"))
        refuse_field(c->why, "tool_choice", "must be none, auto, required or one function");
}

/* Leaves the object open. */
static void emit_logprob(answer *a, sluice_logprob score) {
    const sluice_text bytes = sluice_model_token(a->task->model, score.token);
    emit_separator(&a->out);
    emit(&a->out, "{'token':%.*s,'logprob':%g,'bytes':[", SPAN(bytes), score.logprob);
    for (size_t i = 0; i < bytes.size; i++) emit(&a->out, i ? ",%d" : "%d", (uint8_t)bytes.data[i]);
    emit(&a->out, "]");
}

void openai_emit_scores(answer *a, size_t first, size_t count) {
    emit(&a->out, "[");
    for (size_t i = first; i < first + count; i++) {
        const token_score *score = &a->scores.item[i];
        emit_logprob(a, score->drawn);
        emit(&a->out, ",'top_logprobs':[");
        for (int rank = 0; rank < score->top_count; rank++) {
            emit_logprob(a, score->top[rank]);
            emit(&a->out, "}");
        }
        emit(&a->out, "]}");
    }
    emit(&a->out, "]");
}

void openai_read_stream_options(task *t, refusal *why) {
    t->stream_usage = field_flag(why, field_object(why, t->body, "stream_options"), "include_usage", false);
}

const char *openai_finish_reason(const answer *a) {
    switch (a->result.end) {
    case SLUICE_END_CALLS: return "tool_calls";
    case SLUICE_END_LENGTH: return "length";
    default: return "stop";
    }
}

void openai_emit_head(answer *a, const char *id_prefix, const char *object) {
    const wire_id id = answer_id(a, id_prefix);
    emit(&a->out, "{'id':%s,'object':%s,'created':%zu,'model':%s,", id.text, object, a->created,
         a->model_name);
}

void openai_emit_usage(answer *a) {
    const sluice_result *r = &a->result;
    emit(&a->out,
         "'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d,"
         "'prompt_tokens_details':{'cached_tokens':%d},'completion_tokens_details':{'reasoning_tokens':%d}}",
         r->prompt_tokens, r->reply_tokens, r->prompt_tokens + r->reply_tokens, r->cached_tokens,
         r->reasoning_tokens);
}

static void emit_done(buffer *out) {
    emit_event_start(out, NULL);
    emit(out, "[DONE]");
    emit_event_end(out);
}

void openai_end_stream(answer *a, const char *id_prefix, const char *object) {
    if (a->task->stream_usage) {
        emit_event_start(&a->out, NULL);
        openai_emit_head(a, id_prefix, object);
        emit(&a->out, "'choices':[],");
        openai_emit_usage(a);
        emit(&a->out, "}");
        emit_event_end(&a->out);
    }
    emit_done(&a->out);
}

void openai_fail_stream(answer *a, const refusal *why) {
    emit_event_start(&a->out, NULL);
    openai_write_error(&a->out, why);
    emit_event_end(&a->out);
    emit_done(&a->out);
}

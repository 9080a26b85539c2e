/* completions.c - OpenAI's POST /v1/completions: text or token ids, continued with no chat format. */
#include <stdio.h>

#include "base/utf8.h"
#include "server/api/openai.h"

static const char ID_PREFIX[] = "cmpl-", OBJECT[] = "text_completion";

enum { DEFAULT_MAX_TOKENS = 16 }; /* the API's own */

/* ---- The request */

static void read_token_ids(body_reader *r, json_object *list) {
    task *t = r->task;
    const size_t count = json_length(list);
    int32_t *ids = allocated(r, calloc(count + 1, sizeof *ids));
    if (!ids) return;
    for (size_t i = 0; i < count; i++) {
        json_object *id = json_object_array_get_idx(list, i);
        ids[i] = json_object_get_int(id); /* saturates, and so stays out of range */
        if (!json_object_is_type(id, json_type_int))
            refuse_unsupported(r, "prompt", "send one string, or one array of token ids");
    }
    sluice_error err;
    if (!r->why->status && sluice_prompt_from_tokens(&t->prompt, t->model, ids, count, &err) != SLUICE_OK)
        refuse_error(r->why, &err);
    free(ids);
}

static void read_prompt(body_reader *r) {
    task *t = r->task;
    json_object *prompt = field_value(r, r->body, "prompt");
    if (json_length(prompt) == 1 && !json_object_is_type(json_object_array_get_idx(prompt, 0), json_type_int))
        prompt = json_object_array_get_idx(prompt, 0); /* a batch of one */
    const span text = json_text(prompt);
    sluice_error err;
    if (json_object_is_type(prompt, json_type_array))
        read_token_ids(r, prompt);
    else if (!text.data)
        refuse_field(r, "prompt", "must be a string or an array of token ids");
    else if (sluice_prompt_from_text_within(&t->prompt, t->model, (sluice_text){text.data, text.size},
                                            task_token_limit(t->context), &err) != SLUICE_OK)
        task_refuse_prompt(t, &err, r->why);
}

static void read_request(body_reader *r) {
    static const lacking_field lacking[] = {
        {"suffix", "Sluice only continues a text", 0}, {"tools", "use /v1/chat/completions", 0}, {0}};
    sluice_request *request = &r->task->request;
    fields_refuse_lacking(r, r->body, lacking);
    openai_read_stream_options(r);
    if (request->max_tokens == 0) request->max_tokens = DEFAULT_MAX_TOKENS;
    const int64_t logprobs = field_integer(r, r->body, "logprobs", 0, SLUICE_MAX_TOP_LOGPROBS, -1);
    request->logprobs = logprobs >= 0;
    request->top_logprobs = request->logprobs ? (int)logprobs : 0;
    if (!r->why->status) read_prompt(r);
}

/* ---- The reply */

/* Tokens are keys here, so one that is part of a character is spelled out, as "bytes:\xf0\x9f". */
static void emit_token(answer *a, int32_t token) {
    const sluice_text bytes = sluice_model_token(a->task->model, token);
    emit_separator(&a->out);
    if (utf8_valid_size((span){bytes.data, bytes.size}) == bytes.size) {
        emit(&a->out, "%.*s", SPAN(bytes));
        return;
    }
    emit(&a->out, "'bytes:");
    for (size_t i = 0; i < bytes.size; i++) {
        char escaped[8];
        snprintf(escaped, sizeof escaped, "\\\\x%02x", (uint8_t)bytes.data[i]);
        buffer_append_string(&a->out, escaped);
    }
    emit(&a->out, "'");
}

static void emit_logprobs(answer *a, size_t first, size_t count) {
    buffer *out = &a->out;
    const token_score *scores = a->scores.item;
    const size_t end = first + count;
    emit(out, "{'tokens':[");
    for (size_t i = first; i < end; i++) emit_token(a, scores[i].drawn.token);
    emit(out, "],'token_logprobs':[");
    for (size_t i = first; i < end; i++) emit(out, i > first ? ",%g" : "%g", scores[i].drawn.logprob);
    emit(out, "],'text_offset':[");
    for (size_t i = first; i < end; i++) emit(out, i > first ? ",%zu" : "%zu", scores[i].offset);
    emit(out, "],'top_logprobs':[");
    for (size_t i = first; i < end; i++) {
        emit(out, i > first ? ",{" : "{");
        for (int rank = 0; rank < scores[i].top_count; rank++) {
            emit_token(a, scores[i].top[rank].token);
            emit(out, ":%g", scores[i].top[rank].logprob);
        }
        emit(out, "}");
    }
    emit(out, "]}");
}

/* Leaves the object open. */
static void emit_completion(answer *a, part_delta delta, const char *finish_reason) {
    openai_emit_head(a, ID_PREFIX, OBJECT);
    emit(&a->out, "'choices':[{'index':0,'text':%.*s,'finish_reason':", SPAN(delta.text));
    emit_nullable(&a->out, finish_reason);
    emit(&a->out, ",'logprobs':");
    if (a->task->request.logprobs)
        emit_logprobs(a, delta.first_score, delta.score_count);
    else
        emit(&a->out, "null");
    emit(&a->out, "}]");
}

static void write_whole(answer *a) {
    const span text = a->parts.count ? buffer_span(&a->parts.item[0].text) : (span){0};
    emit_completion(a, (part_delta){text, 0, a->scores.count}, openai_finish_reason(a));
    emit(&a->out, ",");
    openai_emit_usage(a);
    emit(&a->out, "}");
}

static void emit_chunk(answer *a, part_delta delta, const char *finish_reason) {
    emit_event_start(&a->out, NULL);
    emit_completion(a, delta, finish_reason);
    emit(&a->out, "}");
    emit_event_end(&a->out);
}

static void stream_heartbeat(answer *a) {
    emit_chunk(a, (part_delta){0}, NULL);
}

static void stream_delta(answer *a, const part *p, part_delta delta) {
    (void)p;
    emit_chunk(a, delta, NULL);
}

static void stream_end(answer *a) {
    emit_chunk(a, (part_delta){0}, openai_finish_reason(a));
    openai_end_stream(a, ID_PREFIX, OBJECT);
}

const api completions_api = {.name = "completions",
                             .raw = true,
                             .takes_zero_tokens = true,
                             .read = read_request,
                             .write_error = openai_write_error,
                             .write_whole = write_whole,
                             .stream_delta = stream_delta,
                             .stream_end = stream_end,
                             .stream_fail = openai_fail_stream,
                             .stream_heartbeat = stream_heartbeat};

/* A reply is
 *
 *     reasoning </think> text { <tool_call> name { <arg_key> k </arg_key><arg_value> v </arg_value> }
 * </tool_call> }
 *
 * and a stop token. But a model also writes these tags when it talks about them, or puts them in a file, and
 * sometimes it leaves one out. So a tag in doubt is held until what follows decides:
 *
 * - <tool_call> opens a call if a name and then <arg_key> or </tool_call> follow. Inside the reasoning, the
 *   name must be one of the tools.
 * - </arg_value> ends a value if the next tag can follow one, unless the value quotes a whole argument.
 * - </tool_call> in a value that was never closed ends it if the turn ends or another call begins.
 *
 * Otherwise the tag was text, and is passed on as such. */
#include <ctype.h>
#include <stdlib.h>

#include "text/reply_state.h"

/* How long a <tool_call> may stay in doubt: a name, with room for white space and stray tags. */
enum { MAX_HELD_NAME_BYTES = TOOL_MAX_NAME_BYTES + 128 };

const char *reply_tag_spelling(reply_tag tag) {
    static const char *const spellings[TAG_OTHER] = {"<think>",      "</think>",     "<tool_call>",
                                                     "</tool_call>", "<arg_key>",    "</arg_key>",
                                                     "<arg_value>",  "</arg_value>", "<|observation|>"};
    return spellings[tag];
}

static void emit(reply *r, reply_event_kind kind, span text) {
    if (r->end != REPLY_OPEN || !r->options.on_event || (text.size == 0 && kind != REPLY_CALL_END)) return;
    buffer_truncate(&r->event_text, 0);
    buffer_append(&r->event_text, text);
    if (r->event_text.failed) return;
    r->options.on_event(r->options.context,
                        &(reply_event){kind, buffer_span(&r->event_text), r->finished_calls});
}

static void emit_and_clear(reply *r, reply_event_kind kind, buffer *text) {
    emit(r, kind, buffer_span(text));
    buffer_truncate(text, 0);
}

static void put_answer(reply *r, span text) {
    if (r->after_call) text = span_trim_start(text);
    if (span_trim_start(text).size) {
        r->has_text = true;
        r->after_call = false;
    }
    const bool stopped = stop_push(r->stops, text, &r->released, &r->stop_index);
    emit_and_clear(r, REPLY_TEXT, &r->released);
    if (stopped) r->end = REPLY_END_STRING;
}

static void flush_answer(reply *r) {
    stop_flush(r->stops, &r->released);
    emit_and_clear(r, REPLY_TEXT, &r->released);
}

static void put_prose(reply *r, span text) {
    if (r->end != REPLY_OPEN) return;
    if (r->state == IN_REASONING)
        emit(r, REPLY_REASONING, text);
    else
        put_answer(r, text);
}

static void hold(reply *r, reply_state state, reply_tag tag) {
    r->state = state;
    buffer_truncate(&r->held, 0);
    buffer_append_string(&r->held, reply_tag_spelling(tag));
}

/* What was held is text after all. */
static void release_held(reply *r) {
    if (r->state == IN_NAME) {
        r->state = r->outside;
        if (r->state == IN_REASONING) r->reasoning_tokens += (int64_t)r->name_tokens.count + 1;
        put_prose(r, buffer_span(&r->held));
    } else {
        r->state = IN_VALUE;
        argument_append(&r->arguments, buffer_span(&r->held));
    }
}

static void put_text(reply *r, span text) {
    switch (r->state) {
    case IN_REASONING:
    case IN_TEXT: put_prose(r, text); break;
    case IN_NAME:
        buffer_append(&r->held, text);
        buffer_append(&r->word, text);
        if (r->held.size > MAX_HELD_NAME_BYTES) release_held(r);
        break;
    case IN_KEY: buffer_append(&r->word, text); break;
    case AFTER_KEY: break;
    case IN_VALUE: argument_append(&r->arguments, text); break;
    case AT_VALUE_END:
    case AT_CALL_END:
        buffer_append(&r->held, text);
        if (span_trim_start(text).size) release_held(r);
        break;
    }
}

static void put_characters(reply *r) {
    put_text(r, buffer_span(&r->characters));
    buffer_truncate(&r->characters, 0);
}

/* Cuts `word` down to `part` of it, which is then terminated. */
static span keep_of_word(reply *r, span part) {
    if (part.size) memmove(r->word.data, part.data, part.size);
    buffer_truncate(&r->word, part.size);
    return buffer_span(&r->word);
}

static json_object *find_tool(const reply *r, span name) {
    char text[TOOL_MAX_NAME_BYTES + 1] = "";
    if (name.size > TOOL_MAX_NAME_BYTES || memchr(name.data, 0, name.size)) return NULL;
    memcpy(text, name.data, name.size);
    return tool_find(&r->tools, text);
}

/* The name so far, without white space, and without any tag that was spelled out after it. */
static span current_name(const reply *r) {
    const span name = span_trim(buffer_span(&r->word));
    return find_tool(r, name) ? name : span_trim((span){name.data, span_find(name, "<")});
}

static bool looks_like_name(span name) {
    for (size_t i = 0; i < name.size; i++) {
        const char c = name.data[i];
        const bool letter = (uint8_t)c < 0x80 && (isalnum((uint8_t)c) || c == '_');
        if (!letter && (i == 0 || c == '\0' || !strchr("-.:/", c))) return false;
    }
    return name.size > 0;
}

static void open_name(reply *r) {
    r->outside = r->state;
    hold(r, IN_NAME, TAG_CALL);
    buffer_truncate(&r->word, 0);
    r->name_tokens.count = 0;
}

static void open_key(reply *r) {
    r->state = IN_KEY;
    buffer_truncate(&r->word, 0);
}

static void open_value(reply *r) {
    r->state = IN_VALUE;
    r->quotes_call = false;
    r->quoted_values = 0;
    argument_begin(&r->arguments, keep_of_word(r, span_trim(buffer_span(&r->word))));
}

static void start_call(reply *r) {
    flush_answer(r);
    emit(r, REPLY_CALL_START, current_name(r));
    arguments_open(&r->arguments, find_tool(r, current_name(r)));
}

static void end_call(reply *r) {
    if (r->state >= IN_VALUE) argument_end(&r->arguments);
    arguments_close(&r->arguments);
    emit_and_clear(r, REPLY_CALL_ARGUMENTS, &r->arguments.json);
    emit(r, REPLY_CALL_END, (span){0});
    r->finished_calls++;
    r->after_call = true;
    r->state = IN_TEXT;
}

static void tag_in_prose(reply *r, reply_tag tag, span spelling) {
    const bool may_call = r->tools.count && r->options.tool_choice != REPLY_TOOLS_NONE;
    /* Before the answer has begun, or with thinking off, a tag for reasoning cannot be part of the text. */
    const bool not_answering = r->state == IN_TEXT && (!r->has_text || r->after_call);
    const bool thinking_off = r->options.start == REPLY_START_TEXT;
    if (tag == TAG_CALL && may_call) {
        open_name(r);
    } else if (tag == TAG_THINK_END && (r->state == IN_REASONING || not_answering || thinking_off)) {
        r->state = IN_TEXT;
    } else if (tag == TAG_THINK &&
               (not_answering || (r->state == IN_REASONING && r->reasoning_tokens == 0))) {
        flush_answer(r);
        r->state = IN_REASONING;
    } else if (!(r->after_call && tag >= TAG_CALL_END && tag <= TAG_VALUE_END)) {
        r->reasoning_tokens += r->state == IN_REASONING;
        put_prose(r, spelling);
    }
}

static void tag_in_name(reply *r, reply_tag tag, span spelling) {
    const span name = current_name(r);
    const bool known = find_tool(r, name) != NULL;
    /* A tool that does not exist is still reported, so that the client can tell the model. */
    const bool callable = known || (r->outside == IN_TEXT && looks_like_name(name));
    if (tag == TAG_KEY && callable) {
        start_call(r);
        open_key(r);
    } else if ((tag == TAG_CALL_END && callable) || (tag == TAG_CALL && known)) {
        start_call(r);
        end_call(r);
        if (tag == TAG_CALL) open_name(r);
    } else if (callable ||
               (name.size == 0 && tag != TAG_THINK_END && tag != TAG_CALL_END && tag != TAG_KEY)) {
        buffer_append(&r->held, spelling); /* a stray tag */
        if (r->held.size > MAX_HELD_NAME_BYTES) release_held(r);
    } else {
        release_held(r);
        tag_in_prose(r, tag, spelling);
    }
}

static void tag_in_key(reply *r, reply_tag tag) {
    if (tag == TAG_KEY_END) r->state = AFTER_KEY;
    if (tag == TAG_KEY) open_key(r);
    if (tag == TAG_VALUE) open_value(r);
    if (tag == TAG_CALL_END) end_call(r);
}

static void tag_in_value(reply *r, reply_tag tag, span spelling) {
    if (tag == TAG_VALUE_END && r->quoted_values == 0) {
        hold(r, AT_VALUE_END, tag);
    } else if (tag == TAG_CALL_END) {
        hold(r, AT_CALL_END, tag);
    } else {
        if (tag == TAG_CALL) r->quotes_call = true;
        if (tag == TAG_VALUE && r->previous_tag == TAG_KEY_END) r->quoted_values++;
        if (tag == TAG_VALUE_END) r->quoted_values--;
        argument_append(&r->arguments, spelling);
    }
}

static void tag_at_end(reply *r, reply_tag tag, span spelling) {
    if (r->state == AT_VALUE_END && tag == TAG_KEY) {
        argument_end(&r->arguments);
        open_key(r);
    } else if (r->state == AT_VALUE_END && tag == TAG_CALL_END) {
        end_call(r);
    } else if (tag == TAG_CALL && !r->quotes_call) {
        end_call(r);
        open_name(r);
    } else {
        release_held(r);
        tag_in_value(r, tag, spelling);
    }
}

static void put_tag(reply *r, reply_tag tag, span spelling) {
    switch (r->state) {
    case IN_REASONING:
    case IN_TEXT: tag_in_prose(r, tag, spelling); break;
    case IN_NAME: tag_in_name(r, tag, spelling); break;
    case IN_KEY:
    case AFTER_KEY: tag_in_key(r, tag); break;
    case IN_VALUE: tag_in_value(r, tag, spelling); break;
    case AT_VALUE_END:
    case AT_CALL_END: tag_at_end(r, tag, spelling); break;
    }
}

static void end_reply(reply *r, reply_end reason) {
    flush_answer(r);
    if (r->end == REPLY_OPEN) r->end = reason;
}

static void end_turn(reply *r) {
    if (r->state == IN_NAME && !find_tool(r, current_name(r))) release_held(r);
    if (r->state == AT_VALUE_END || r->state == AT_CALL_END) end_call(r);
    end_reply(r, r->state >= IN_NAME ? REPLY_END_LENGTH
                 : r->finished_calls ? REPLY_END_CALLS
                                     : REPLY_END_TURN);
}

static reply_tag tag_of(const reply *r, int32_t token) {
    int tag = 0;
    while (tag < TAG_OTHER && r->tags[tag] != token) tag++;
    return (reply_tag)tag;
}

static sluice_status memory_status(const reply *r, sluice_error *err) {
    TRY(buffer_status(&r->characters, err));
    TRY(buffer_status(&r->released, err));
    TRY(buffer_status(&r->held, err));
    TRY(buffer_status(&r->word, err));
    TRY(buffer_status(&r->event_text, err));
    return arguments_status(&r->arguments, err);
}

sluice_status reply_push(reply *r, int32_t token, sluice_error *err) {
    if (r->end != REPLY_OPEN || tokenizer_kind(r->tok, token) == TOKEN_PADDING) return SLUICE_OK;
    const span bytes = tokenizer_bytes(r->tok, token);
    const reply_tag tag = r->options.start == REPLY_START_RAW ? TAG_OTHER : tag_of(r, token);
    const bool stop = tokenizer_is_stop(r->tok, token);
    if (stop || tag != TAG_OTHER) {
        utf8_stream_flush(&r->decoder, &r->characters);
        put_characters(r);
        if (stop)
            end_turn(r);
        else
            put_tag(r, tag, bytes);
    } else {
        if (r->state == IN_NAME) TRY(token_list_push(&r->name_tokens, token, err));
        r->reasoning_tokens += r->state == IN_REASONING;
        utf8_stream_push(&r->decoder, bytes, &r->characters);
        put_characters(r);
    }
    r->previous_tag = tag;
    emit_and_clear(r, REPLY_CALL_ARGUMENTS, &r->arguments.json);
    return memory_status(r, err);
}

sluice_status reply_finish(reply *r, sluice_error *err) {
    if (r->end != REPLY_OPEN) return SLUICE_OK;
    /* Half a name is dropped, since no client can use it. Prose is kept. */
    if (r->state == IN_NAME && current_name(r).size && !looks_like_name(current_name(r))) release_held(r);
    end_reply(r, REPLY_END_LENGTH);
    return memory_status(r, err);
}

reply_end reply_ended(const reply *r) {
    return r->end;
}

size_t reply_stop_index(const reply *r) {
    return r->stop_index;
}

int64_t reply_reasoning_tokens(const reply *r) {
    return r->reasoning_tokens;
}

static sluice_status prepare(reply *r, const reply_options *options, sluice_error *err) {
    if ((unsigned)options->start > REPLY_START_REASONING ||
        (unsigned)options->tool_choice > REPLY_TOOLS_NAMED)
        return FAIL(err, SLUICE_E_ARGUMENT, "unknown start %d or tool choice %d", (int)options->start,
                    (int)options->tool_choice);
    if (options->max_reasoning_tokens < 0)
        return FAIL(err, SLUICE_E_ARGUMENT, "the cap on reasoning tokens is negative; use 0 for none");
    r->options =
        (reply_options){.start = options->start,
                        .tool_choice = options->tool_choice,
                        .single_call = options->single_call || options->tool_choice == REPLY_TOOLS_NAMED,
                        .max_reasoning_tokens = options->max_reasoning_tokens,
                        .on_event = options->on_event,
                        .context = options->context};
    r->state = options->start == REPLY_START_REASONING ? IN_REASONING : IN_TEXT;
    for (int tag = 0; tag < TAG_OTHER; tag++)
        r->tags[tag] = tokenizer_control(r->tok, reply_tag_spelling((reply_tag)tag));
    TRY(tool_set_parse(&r->tools, options->tools, err));
    TRY(stop_open(&r->stops, options->stops, options->stop_count, err));
    return reply_prepare_constraint(r, options, err);
}

sluice_status reply_open(reply **out, const tokenizer *tok, const reply_options *options, sluice_error *err) {
    *out = NULL;
    reply *r = calloc(1, sizeof *r);
    if (!r) return FAIL(err, SLUICE_E_MEMORY, "out of memory for a reply");
    r->tok = tok;
    const sluice_status status = prepare(r, options, err);
    if (status == SLUICE_OK)
        *out = r;
    else
        reply_close(r);
    return status;
}

void reply_close(reply *r) {
    if (!r) return;
    for (size_t i = 0; i < r->callable_count; i++) token_list_free(&r->callable[i]);
    free(r->callable);
    free(r->listed);
    token_list_free(&r->name_tokens);
    arguments_free(&r->arguments);
    buffer_free(&r->characters);
    buffer_free(&r->released);
    buffer_free(&r->held);
    buffer_free(&r->word);
    buffer_free(&r->event_text);
    stop_close(r->stops);
    tool_set_free(&r->tools);
    free(r);
}

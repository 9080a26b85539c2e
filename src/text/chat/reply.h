/* reply.h - turns the tokens that a model draws into sluice.h's events for reasoning, text and tool calls. It
 * also says which tokens may come next. One reply belongs to one thread.
 *
 *     while (!reply_ended(r) && tokens remain) reply_push(r, draw(reply_constraint(r)), err);
 *     reply_finish(r, err);
 *
 * Every event is valid UTF-8, and joined together the events do not depend on how the text was cut into
 * tokens. Only SLUICE_EVENT_CALL_END has no text. Time is linear. */
#ifndef SLUICE_TEXT_CHAT_REPLY_H
#define SLUICE_TEXT_CHAT_REPLY_H

#include "text/chat/chat.h"

typedef struct reply reply;

typedef enum {
    REPLY_START_RAW,      /* no chat format: all is text, and special tokens show their spelling */
    REPLY_START_TEXT,     /* the prompt has closed the reasoning */
    REPLY_START_REASONING /* chat_prompt.in_reasoning */
} reply_start;

typedef enum { TOKENS_ANY, TOKENS_EXCEPT, TOKENS_ONLY } token_rule;

typedef struct {
    token_rule rule;
    const int32_t *ids; /* distinct; never empty for TOKENS_ONLY */
    size_t count;
} token_constraint;

/* `chat` must outlive the reply. `tools` is as in sluice_chat; without any, a call's tags are text. Of
 * `options` it takes the stop strings, the choice of tools, the cap on reasoning, and the callback, whose
 * result it ignores. */
sluice_status reply_open(reply **out, const chat_template *chat, reply_start start, const char *tools,
                         const sluice_request *options, sluice_error *err);
void reply_close(reply *r);

/* What the next token may be, valid until the next call. Padding is the sampler's to exclude. */
token_constraint reply_constraint(reply *r);

/* Takes any token, also one that the constraint ruled out. Tokens after the end are ignored. */
sluice_status reply_push(reply *r, int32_t token, sluice_error *err);

/* No more tokens will come: releases what was held back, except half a character. */
sluice_status reply_finish(reply *r, sluice_error *err);

bool reply_in_reasoning(const reply *r);
bool reply_ended(const reply *r);

/* Only `reasoning_tokens` is filled, and once the reply has ended, `end` and `stop_index`. A reply whose last
 * call is unfinished or cannot be read ends with SLUICE_END_LENGTH. */
const sluice_result *reply_result(const reply *r);

#endif

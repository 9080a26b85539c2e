/* reply.h - turns the tokens that a model draws into events: reasoning, text and tool calls. It also
 * says which tokens may come next. One reply belongs to one thread.
 *
 *     while (!reply_ended(r) && tokens remain) reply_push(r, draw(reply_constraint(r)), err);
 *     reply_finish(r, err);
 *
 * Only control tokens are tags; text that spells one is text. Every event is valid UTF-8, and joined
 * together the events do not depend on how the text was cut into tokens. Time is linear. */
#ifndef SLUICE_TEXT_REPLY_H
#define SLUICE_TEXT_REPLY_H

#include "text/tokenizer.h"

typedef struct reply reply;

typedef enum {
    REPLY_REASONING,
    REPLY_TEXT,
    REPLY_CALL_START,     /* `text` is the tool's whole name */
    REPLY_CALL_ARGUMENTS, /* `text` is the next piece of a JSON object */
    REPLY_CALL_END        /* the object is complete; a call that was cut short never gets this */
} reply_event_kind;

typedef struct {
    reply_event_kind kind;
    span text; /* terminated, and valid during the callback; empty only for REPLY_CALL_END */
    int call;  /* which call, from 0 */
} reply_event;

typedef enum {
    REPLY_START_RAW,      /* no chat format: all is text, and control tokens show their spelling */
    REPLY_START_TEXT,     /* the prompt has closed the reasoning */
    REPLY_START_REASONING /* chat_prompt.in_reasoning */
} reply_start;

typedef enum {
    REPLY_TOOLS_AUTO,
    REPLY_TOOLS_NONE,
    REPLY_TOOLS_REQUIRED,
    REPLY_TOOLS_NAMED
} reply_tool_choice;

/* Nothing here need outlive reply_open(), except `context`. */
typedef struct {
    reply_start start;
    const char *tools; /* as in chat_request; without tools, a call's tags are text */
    reply_tool_choice tool_choice;
    const char *tool_name;        /* for REPLY_TOOLS_NAMED */
    bool single_call;             /* the turn ends after one call */
    int64_t max_reasoning_tokens; /* 0 for no cap */
    const span *stops;            /* strings that end the reply, looked for in its text only */
    size_t stop_count;
    void (*on_event)(void *context, const reply_event *event);
    void *context;
} reply_options;

typedef enum {
    REPLY_OPEN,       /* not ended */
    REPLY_END_TURN,   /* a stop token, and no calls */
    REPLY_END_CALLS,  /* a stop token after complete calls */
    REPLY_END_STRING, /* a stop string */
    REPLY_END_LENGTH  /* reply_finish() came first, or a stop token fell inside a call */
} reply_end;

typedef enum { TOKENS_ANY, TOKENS_EXCEPT, TOKENS_ONLY } token_rule;

typedef struct {
    token_rule rule;
    const int32_t *ids; /* distinct; never empty for TOKENS_ONLY */
    size_t count;
} token_constraint;

/* `tok` must outlive the reply. */
sluice_status reply_open(reply **out, const tokenizer *tok, const reply_options *options, sluice_error *err);
void reply_close(reply *r);

/* What the next token may be, valid until the next call. Padding is the sampler's to exclude. */
token_constraint reply_constraint(reply *r);

/* Takes any token, also one that the constraint ruled out. Tokens after the end are ignored. */
sluice_status reply_push(reply *r, int32_t token, sluice_error *err);

/* No more tokens will come: releases what was held back, except half a character. */
sluice_status reply_finish(reply *r, sluice_error *err);

reply_end reply_ended(const reply *r);
size_t reply_stop_index(const reply *r); /* which of `stops` gave REPLY_END_STRING */
int64_t reply_reasoning_tokens(const reply *r);

#endif

/* reply_state.h - the inside of a reply. reply.c moves it on, token by token; reply_constraint.c reads
 * from it what may come next. Nothing else includes this file. */
#ifndef SLUICE_TEXT_REPLY_STATE_H
#define SLUICE_TEXT_REPLY_STATE_H

#include "base/utf8.h"
#include "text/arguments.h"
#include "text/reply.h"
#include "text/stop.h"

typedef enum {
    TAG_THINK,
    TAG_THINK_END,
    TAG_CALL,
    TAG_CALL_END,
    TAG_KEY,
    TAG_KEY_END,
    TAG_VALUE,
    TAG_VALUE_END,
    TAG_OBSERVATION,
    TAG_OTHER /* any other token; also the number of tags */
} reply_tag;

/* The states from IN_NAME on are inside a call. */
typedef enum {
    IN_REASONING,
    IN_TEXT,
    IN_NAME,      /* after <tool_call>, which may yet turn out to be prose */
    IN_KEY,       /* after <arg_key> */
    AFTER_KEY,    /* after </arg_key> */
    IN_VALUE,     /* after <arg_value> */
    AT_VALUE_END, /* after </arg_value>, which may yet turn out to be part of the value */
    AT_CALL_END   /* after a </tool_call> inside a value, of which the same is true */
} reply_state;

struct reply {
    const tokenizer *tok;
    reply_options options; /* without the pointers that the caller may have freed */
    int32_t tags[TAG_OTHER];
    tool_set tools;
    stop_matcher *stops;

    reply_state state;
    reply_state outside; /* in IN_NAME: the state in which <tool_call> came */
    reply_end end;
    reply_tag previous_tag;
    size_t stop_index;
    int64_t reasoning_tokens;
    int finished_calls;
    bool has_text;   /* the answer holds more than white space */
    bool after_call; /* and only white space since */

    utf8_stream decoder;
    buffer characters; /* that the latest token completed */
    buffer released;   /* by the stop matcher */
    buffer held;       /* verbatim, from a tag whose meaning is in doubt */
    buffer word;       /* the name or key so far */
    buffer event_text;
    token_list name_tokens;

    argument_writer arguments;
    bool quotes_call;     /* the value holds a <tool_call> */
    size_t quoted_values; /* how many </arg_key><arg_value> inside the value are still open */

    token_list *callable; /* when a call is forced: the names that it may have, sorted by their ids */
    size_t callable_count;
    int32_t *listed; /* what reply_constraint() returns */
};

const char *reply_tag_spelling(reply_tag tag);

/* Checks that the options can be enforced, and fills `callable` and `listed`. */
sluice_status reply_prepare_constraint(reply *r, const reply_options *options, sluice_error *err);

#endif

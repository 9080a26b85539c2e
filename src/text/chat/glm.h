/* glm.h - what the files of GLM's chat format share. glm_render.c writes prompts, glm_parse.c reads replies,
 * and glm_constraint.c tells from the parser's state what may come next. */
#ifndef SLUICE_TEXT_CHAT_GLM_H
#define SLUICE_TEXT_CHAT_GLM_H

#include "text/chat/format.h"
#include "text/chat/lookahead.h"

/* The variants. */
enum { GLM_5_3 /* Flash too */, GLM_5_2 };

/* The special tokens that mean something in a reply. */
typedef enum {
    TAG_THINK,
    TAG_THINK_END,
    TAG_CALL,
    TAG_CALL_END,
    TAG_KEY,
    TAG_KEY_END,
    TAG_VALUE,
    TAG_VALUE_END,
    TAG_RESULT,
    TAG_RESULT_END,
    TAG_OBSERVATION,
    TAG_OTHER /* any other token; also the number of tags */
} glm_tag;

const char *glm_tag_spelling(glm_tag tag);

/* Where the model is, going by the tags that it wrote last. */
typedef enum {
    IN_REASONING,
    IN_TEXT,
    IN_NAME,      /* after <tool_call>, which may yet turn out to be prose */
    IN_KEY,       /* after <arg_key> */
    AFTER_KEY,    /* after </arg_key> */
    IN_VALUE,     /* after <arg_value> */
    AT_VALUE_END, /* after </arg_value>, which may yet turn out to be part of the value */
    AT_CALL_END,  /* after a </tool_call> inside a value, of which the same is true */
    AFTER_CALL    /* after the </tool_call> of a call that is not yet reported as finished */
} glm_place;

/* A search of the queue for the tag that closes the open value. It resumes as the queue grows. */
typedef struct {
    size_t next, open_quotes, closing_tag;
    char previous, before_previous;
    bool at_closing_tag;
    bool likely_slip; /* what the tags at the front are if the search fails */
} closing_search;

typedef struct {
    reply *reply;
    int32_t tags[TAG_OTHER];
    lookahead queue;

    /* The answer. */
    bool has_text;   /* it holds more than white space */
    bool after_call; /* only white space has come since one */
    bool in_word;    /* it ends with a letter or a digit */

    /* The open value. */
    bool in_value, value_has_text;
    bool value_lacks_tag; /* some other tag was taken for its <arg_value> */
    bool quotes_tags, quotes_argument_tags;
    closing_search search;
    int failed_searches;

    /* The constraint. */
    token_list name_tokens; /* since the last <tool_call> */
    token_list *callable;   /* when a call is forced: the names that it may have, sorted by their ids */
    size_t callable_count;
    int32_t *listed; /* what glm_constrain() returns */
} glm_parser;

glm_place glm_place_of(const glm_parser *p);

/* At AT_CALL_END: whether a stop token would be taken to end the call. */
bool glm_may_stop(const glm_parser *p);

/* Checks that the options can be enforced, and fills `callable` and `listed`. */
sluice_status glm_prepare_constraint(glm_parser *p, span tool_name, sluice_error *err);

/* As in chat_format. */
sluice_status glm_open_parser(reply *r, const sluice_request *options, sluice_error *err);
void glm_close_parser(reply *r);
sluice_status glm_parse(reply *r, int32_t token, span text, sluice_error *err);
sluice_status glm_finish(reply *r, bool cut, sluice_error *err);
token_constraint glm_constrain(reply *r);

#endif

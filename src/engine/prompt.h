/* prompt.h - what a sluice_prompt is: valid ids, any images, and how to read the reply to them. Immutable. */
#ifndef SLUICE_ENGINE_PROMPT_H
#define SLUICE_ENGINE_PROMPT_H

#include "engine/images.h"
#include "engine/model_file.h"
#include "text/chat/reply.h"

/* Where a later prompt of the same conversation, or of one like it, is apt to depart from this one. */
enum {
    MARK_PREAMBLE, /* the end of the tools and the first system messages, which other conversations share */
    MARK_QUESTION, /* the start of the last user message, which may be edited */
    MARK_ANSWER,   /* the reasoning that follows it, which the next user message may clear */
    PROMPT_MARKS
};

struct sluice_prompt {
    const sluice_model *file;
    chat_prompt rendered;       /* has no boundaries unless it came from a conversation */
    image_set *images;          /* NULL for none. These replace those in `rendered`. */
    size_t marks[PROMPT_MARKS]; /* in tokens; 0 for none */
    reply_start start;
    bool continues; /* the reply goes on from text of the caller's */
    char *tools;    /* as in sluice_chat */
};

/* Refuses a prompt that is missing or empty, or that was made for another model. */
sluice_status prompt_check_usable(const sluice_prompt *prompt, const sluice_model *file, sluice_error *err);

/* Refuses a form of answer that cannot follow the request's prompt. */
sluice_status prompt_check_answerable(const sluice_request *asked, sluice_error *err);

#endif

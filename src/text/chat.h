/* chat.h - turns a conversation into a prompt, as the models' own chat templates do.
 * Only the renderer makes control tokens: whatever a message or a tool definition holds stays text.
 * It keeps no state, so any thread may call it.
 *
 * It departs from the templates where they are at fault:
 * - a developer message is rendered as a system message, not dropped;
 * - absent text renders as nothing, not as "None";
 * - an effort that a model lacks becomes the nearest one, not Max;
 * - GLM-5.3 has no switch for thinking, so "off" is its Low effort with the reasoning already closed;
 * - a call whose arguments were cut short keeps those that can be read, and does not fail. */
#ifndef SLUICE_TEXT_CHAT_H
#define SLUICE_TEXT_CHAT_H

#include "text/tokenizer.h"

typedef enum { CHAT_GLM_5_3 /* Flash too */, CHAT_GLM_5_2 } chat_variant;

typedef enum { CHAT_USER, CHAT_ASSISTANT, CHAT_SYSTEM, CHAT_DEVELOPER, CHAT_TOOL } chat_role;

typedef enum {
    CHAT_EFFORT_MAX,  /* the models' default */
    CHAT_EFFORT_HIGH, /* also what "medium" means */
    CHAT_EFFORT_LOW,  /* High on GLM-5.2, which has nothing lower */
    CHAT_EFFORT_OFF   /* no reasoning */
} chat_effort;

/* What becomes of the reasoning in turns before the last user message. */
typedef enum {
    CHAT_HISTORY_DEFAULT, /* GLM-5.3 keeps it, GLM-5.2 clears it */
    CHAT_HISTORY_KEEP,
    CHAT_HISTORY_CLEAR
} chat_history;

typedef struct {
    const char *id; /* may be NULL */
    const char *name;
    const char *arguments; /* a JSON object; NULL or "" for none */
} chat_call;

typedef struct {
    chat_role role;
    span text;

    /* An assistant's. If reasoning.data is NULL, a "<think>...</think>" that opens `text` stands for it. */
    span reasoning;
    const chat_call *calls;
    size_t call_count;

    /* A tool's. */
    const char *call_id;           /* may be NULL */
    const char *const *tool_names; /* deferred tools that a search found: shown in place of `text` */
    size_t tool_name_count;
} chat_message;

/* {0} gives the defaults. */
typedef struct {
    const chat_message *messages;
    size_t message_count;
    const char *tools; /* a JSON array of {"name", "description", "parameters"}, each bare or as the
                          "function" of a wrapper; may be NULL */
    chat_effort effort;
    chat_history history;
    bool prefill; /* the last message is the start of the assistant's reply, which the model continues */
    size_t token_limit; /* as in sluice_chat */
} chat_request;

typedef struct {
    token_list tokens;
    /* message_count + 1 ascending token offsets: where each message starts, then where the last ends. */
    size_t *boundaries;
    size_t boundary_count;
    bool in_reasoning; /* the prompt ends inside <think> */
} chat_prompt;

/* The variant that the file's template describes. If the template is missing or unknown: the default for
 * the file's architecture, and in `*warning` a constant sentence to show. Otherwise `*warning` is NULL. */
chat_variant chat_detect(const gguf *file, const char **warning);

/* Reads the names that clients use: none, off, minimal, low, medium, high, xhigh, max. */
sluice_status chat_parse_effort(const char *name, chat_effort *out, sluice_error *err);

/* After a failure `out` is empty. */
sluice_status chat_render(const tokenizer *tok, chat_variant variant, const chat_request *request,
                          chat_prompt *out, sluice_error *err);
void chat_prompt_free(chat_prompt *prompt);

#endif

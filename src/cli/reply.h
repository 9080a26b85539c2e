/* reply.h - what `run` and `chat` share: the options that shape a reply, and showing it on standard output as
 * it comes. Main thread only. */
#ifndef SLUICE_CLI_REPLY_H
#define SLUICE_CLI_REPLY_H

#include "cli/session.h"

/* ---- Options */

typedef struct {
    const char *system;
    int effort; /* a sluice_effort, or EFFORT_NOT_GIVEN */
    int max_tokens;
    sluice_sampling sampling;
} reply_options;

enum { EFFORT_NOT_GIVEN = -1 };

/* A target for the options below: every value is marked as not given, and the seed is random. */
reply_options reply_options_unset(void);

option_parser parse_effort; /* int */

#define REPLY_OPTIONS(r)                                                                                     \
    {OPTION_OF(0, "system", "TEXT", "a system message", parse_text, &(r)->system), .once = true},            \
        {OPTION_OF(0, "think", "LEVEL", "how long to reason: off, low, high or max, the default",            \
                   parse_effort, &(r)->effort)},                                                             \
        INT_OPTION('n', "max-tokens", &(r)->max_tokens, 1, MAX_TOKENS,                                       \
                   "the longest reply; by default, until the context is full"),                              \
        SAMPLING_OPTIONS(&(r)->sampling)

#define SAMPLING_OPTIONS(s)                                                                                  \
    FLOAT_OPTION("temp", &(s)->temperature, 0, 100, "the temperature; 0 is greedy"),                         \
        INT_OPTION(0, "top-k", &(s)->top_k, 0, MAX_TOKENS, "keep the N likeliest tokens; 0 is off"),         \
        FLOAT_OPTION("top-p", &(s)->top_p, 0, 1, "keep the likeliest tokens that add up to X; 1 is off"),    \
        FLOAT_OPTION("min-p", &(s)->min_p, 0, 1,                                                             \
                     "drop tokens under X times as likely as the best; 0 is off"),                           \
        FLOAT_OPTION("repeat-penalty", &(s)->repeat_penalty, 0.01, 100,                                      \
                     "divide the logits of the reply's tokens by X; 1 is off"),                              \
        FLOAT_OPTION("presence-penalty", &(s)->presence_penalty, -100, 100,                                  \
                     "subtract X from the logits of the reply's tokens"),                                    \
        FLOAT_OPTION("frequency-penalty", &(s)->frequency_penalty, -100, 100,                                \
                     "the same, once for each appearance"),                                                  \
        SEED_OPTION(&(s)->seed, "the same seed gives the same reply; by default, or with -1, a random one")

/* What was given, and the model's defaults for the rest. */
sluice_sampling sampling_resolve(const sluice_sampling *given, const sluice_model *model);

/* How far a prompt is tokenized. One that just misses the context is still told its exact length. */
static inline size_t token_limit_for(int context) {
    return 2 * (size_t)context;
}

/* A conversation as the options ask for it, to be rendered for that context. */
sluice_chat reply_chat(const reply_options *r, const sluice_message *messages, size_t count, int context);

/* ---- Showing */

typedef struct {
    size_t prompt_tokens;
    int cached_tokens;                     /* negative until that is known */
    bool terminal, in_reasoning, mid_line; /* of standard output */
    sluice_result result;                  /* once the reply has ended */
} reply_view;

reply_view reply_view_begin(const sluice_prompt *prompt);

/* A request's on_event, whose `user` is the view. Cancels once interrupted(), or if a write fails. */
bool reply_view_show(void *user, const sluice_event *event);

typedef struct {
    char text[64];
} acceptance;

/* Such as "; drafts 41 of 52 accepted (79%)", to go in a closing line. Empty if there were none. */
acceptance describe_drafts(const sluice_result *result);

#endif

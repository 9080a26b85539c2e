/* sampling.h - the options that override a model's own way of drawing tokens. */
#ifndef SLUICE_CLI_SAMPLING_H
#define SLUICE_CLI_SAMPLING_H

#include "cli/session.h"

/* A target for the options below: every value is marked as not given, and the seed is random. */
sluice_sampling sampling_unset(void);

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
        SEED_OPTION(&(s)->seed, "the same seed gives the same reply; by default, a random one")

/* What was given, and the model's defaults for the rest. */
sluice_sampling sampling_resolve(const sluice_sampling *given, const sluice_model *model);

#endif

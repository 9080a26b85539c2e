/* drafts.h - the --draft option, and how drafts fared. */
#ifndef SLUICE_CLI_DRAFTS_H
#define SLUICE_CLI_DRAFTS_H

#include "cli/options.h"

option_parser parse_draft; /* int, as sluice_engine_options.draft */

#define DRAFT_OPTION(target, by_default)                                                                     \
    {                                                                                                        \
        OPTION_OF(0, "draft", "N|auto",                                                                      \
                  "tokens to guess ahead, 0 to 4; changes only speed; by default " by_default, parse_draft,  \
                  (int *){target})                                                                           \
    }

typedef struct {
    char text[64];
} acceptance;

/* Such as "; drafts 41 of 52 accepted (79%)", to go in a closing line. Empty if there were none. */
acceptance describe_drafts(const sluice_result *result);

#endif

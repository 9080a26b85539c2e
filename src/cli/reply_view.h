/* reply_view.h - shows a reply on standard output as it comes. Main thread only. */
#ifndef SLUICE_CLI_REPLY_VIEW_H
#define SLUICE_CLI_REPLY_VIEW_H

#include "sluice.h"

typedef struct {
    size_t prompt_tokens;
    int cached_tokens;                     /* negative until that is known */
    bool terminal, in_reasoning, mid_line; /* of standard output */
    sluice_result result;                  /* once the reply has ended */
} reply_view;

reply_view reply_view_begin(const sluice_prompt *prompt);

/* A request's on_event, whose `user` is the view. Cancels once interrupted(), or if a write fails. */
bool reply_view_show(void *user, const sluice_event *event);

#endif

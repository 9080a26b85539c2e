#include "cli/drafts.h"

#include <stdio.h>
#include <string.h>

#include "cli/console.h"

bool parse_draft(const option *o, const char *text, sluice_error *wanted) {
    int count;
    if (strcmp(text, "auto") == 0)
        *(int *)o->target = SLUICE_DRAFT_AUTO;
    else if (parse_int(&(option){.target = &count, .most = SLUICE_MAX_DRAFTS}, text, wanted))
        *(int *)o->target = count > 0 ? count : SLUICE_DRAFT_OFF;
    else
        return fail(wanted, "auto, or a whole number from 0 to %d", SLUICE_MAX_DRAFTS);
    return true;
}

acceptance describe_drafts(const sluice_result *result) {
    acceptance a = {""};
    if (result->drafted_tokens > 0)
        snprintf(a.text, sizeof a.text, "; drafts %d of %d accepted (%.0f%%)", result->accepted_tokens,
                 result->drafted_tokens, 100.0 * result->accepted_tokens / result->drafted_tokens);
    return a;
}

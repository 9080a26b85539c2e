#include "server/refusal.h"

#include <stdarg.h>
#include <stdio.h>

void refuse(refusal *why, int status, const char *format, ...) {
    if (why->status) return;
    why->status = status;
    va_list args;
    va_start(args, format);
    vsnprintf(why->message, sizeof why->message, format, args);
    va_end(args);
}

void refuse_error(refusal *why, const sluice_error *err) {
    const bool theirs = err->status == SLUICE_E_ARGUMENT || err->status == SLUICE_E_UNSUPPORTED ||
                        err->status == SLUICE_E_CONTEXT;
    if (!why->status && err->status == SLUICE_E_ARGUMENT)
        why->cause = "the prompt or its tools cannot be used";
    refuse(why, theirs ? STATUS_BAD_REQUEST : STATUS_FAILED, "%s", err->message);
}

void refuse_memory(refusal *why) {
    refuse(why, STATUS_UNAVAILABLE, "the server has no memory for this request");
}

void refuse_overflow(refusal *why, const sluice_model *model, int context, size_t tokens, bool more) {
    if (why->status) return;
    why->code = "context_length_exceeded";
    why->context = context;
    why->prompt_tokens = tokens + more;
    refuse(
        why, STATUS_BAD_REQUEST,
        "the prompt has %s%zu tokens, and a context of %d must hold it and a reply: shorten it, or raise the "
        "server's context with -c (--ctx), which this model allows up to %d",
        more ? "more than " : "", tokens, context, sluice_model_describe(model)->max_context);
}

#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_set(sluice_error *err, sluice_status code, const char *format, ...) {
    if (!err) return;
    va_list args;
    va_start(args, format);
    err->status = code;
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void error_prefix(sluice_error *err, const char *format, ...) {
    if (!err) return;
    char context[sizeof err->message], cause[sizeof err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    memcpy(cause, err->message, sizeof cause);
    error_set(err, err->status, "%s: %s", context, cause);
}

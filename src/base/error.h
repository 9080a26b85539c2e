/* error.h - how the library reports a failure. It never prints and never exits: a function
 * returns a status, and describes a failure in the caller's sluice_error, which may be NULL. */
#ifndef SLUICE_BASE_ERROR_H
#define SLUICE_BASE_ERROR_H

#include "sluice.h"

/* Records a failure and evaluates to `code`. A macro, so that analysers see the value. */
#define FAIL(err, code, ...) (error_set((err), (code), __VA_ARGS__), (code))

/* Returns a failed status to the caller. For functions that have nothing to release. */
#define TRY(call)                                                                                            \
    do {                                                                                                     \
        const sluice_status try_status = (call);                                                             \
        if (try_status != SLUICE_OK) return try_status;                                                      \
    } while (0)

void error_set(sluice_error *err, sluice_status code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Puts context in front of a recorded message: "<context>: <message>". */
void error_prefix(sluice_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif

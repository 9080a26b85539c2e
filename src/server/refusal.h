/* refusal.h - why a request is not served, for the client and for the log.
 * The first refusal stands, and later ones change nothing. One thread uses a refusal at a time. */
#ifndef SLUICE_SERVER_REFUSAL_H
#define SLUICE_SERVER_REFUSAL_H

#include "sluice.h"

enum {
    STATUS_OK = 200,
    STATUS_NO_CONTENT = 204,
    STATUS_BAD_REQUEST = 400,
    STATUS_UNAUTHORIZED = 401,
    STATUS_FORBIDDEN = 403,
    STATUS_NOT_FOUND = 404,
    STATUS_BAD_METHOD = 405,
    STATUS_TOO_LARGE = 413,
    STATUS_BAD_ENCODING = 415,
    STATUS_BUSY = 429,
    STATUS_FAILED = 500,
    STATUS_UNAVAILABLE = 503
};

/* Starts as {0}. Each API writes it in its own shape. Log only refusal_cause(). */
typedef struct {
    int status;       /* HTTP's; 0 while nothing is wrong */
    const char *code; /* for programs, in OpenAI's words; may be NULL */
    char param[96];   /* the field at fault; may be empty */
    char message[640];
    const char *cause; /* a constant for the log, if the message quotes the request */
    bool streamed;     /* the client expects it as the last event of a stream whose status is 200 */

    int context;          /* set if the context overflows */
    size_t prompt_tokens; /* then the prompt's length, or the least that it can be */
} refusal;

/* Why, in words that hold nothing of a prompt. */
static inline const char *refusal_cause(const refusal *why) {
    return why->cause ? why->cause : why->message;
}

void refuse(refusal *why, int status, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Passes on a failure of the library's. */
void refuse_error(refusal *why, const sluice_error *err);
void refuse_memory(refusal *why);

/* `tokens` leave no room in the context. If `more`, there are more than that, which nobody has counted. */
void refuse_overflow(refusal *why, const sluice_model *model, int context, size_t tokens, bool more);

#endif

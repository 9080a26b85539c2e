/* fields.h - reads the members of a request, and says why one is refused.
 * The first refusal stands and reading goes on harmlessly, so a mapper reads like a list of fields and checks
 * once, at its end. A member that is null counts as absent. One thread uses a refusal at a time. */
#ifndef SLUICE_SERVER_FIELDS_H
#define SLUICE_SERVER_FIELDS_H

#include "base/json.h"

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

    int context;          /* set if the prompt overflows the context */
    size_t prompt_tokens; /* then the prompt's length, or the least that it can be */

    const char *list; /* the list that is being read, if any, and where: these go in front of `param` */
    size_t index;
} refusal;

/* Why, in words that hold nothing of a prompt. */
static inline const char *refusal_cause(const refusal *why) {
    return why->cause ? why->cause : why->message;
}

void refuse(refusal *why, int status, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* A 400 whose message is the field's name followed by `format`. `key` may be NULL inside a list. */
void refuse_field(refusal *why, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A 400 for something that the API has and we lack. */
void refuse_unsupported(refusal *why, const char *key, const char *what);

/* Passes on a failure of the library's. */
void refuse_error(refusal *why, const sluice_error *err);
void refuse_prompt(refusal *why, const sluice_error *err, size_t token_limit);
void refuse_memory(refusal *why);

/* A 413 for JSON that has too many values to parse. */
bool fields_within_limits(span json, refusal *why);

/* Each gives its fallback, NULL or {NULL, 0} if the member is absent or refused. */
json_object *field_object(refusal *why, json_object *object, const char *key);
json_object *field_array(refusal *why, json_object *object, const char *key);
span field_text(refusal *why, json_object *object, const char *key);
const char *field_string(refusal *why, json_object *object, const char *key); /* with no zero byte */
bool field_flag(refusal *why, json_object *object, const char *key, bool fallback);
float field_number(refusal *why, json_object *object, const char *key, float least, float most,
                   float fallback);
int64_t field_integer(refusal *why, json_object *object, const char *key, int64_t least, int64_t most,
                      int64_t fallback);

/* Refuses a request that lacks the member, and then gives "". */
const char *field_required_string(refusal *why, json_object *object, const char *key);

bool field_is(json_object *object, const char *key, const char *value);

/* What may not be asked for: any value but false, "", [] or {}. A table ends with {0}. */
typedef struct {
    const char *key, *what;
} lacking_field;

void fields_refuse_lacking(refusal *why, json_object *object, const lacking_field *table);

/* Visits the elements of the array `key`, which must be objects, until there is a refusal. */
typedef void field_visitor(void *user, json_object *element);
void field_each(refusal *why, json_object *object, const char *key, field_visitor *visit, void *user);

#endif

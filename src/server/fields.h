/* fields.h - reads the members of a request, and says why one is refused. A null counts as absent.
 * It remembers which members were looked at. Any other is named in a remark for the log, so a field that no
 * reader knows is never dropped without a word. The reader's thread only. */
#ifndef SLUICE_SERVER_FIELDS_H
#define SLUICE_SERVER_FIELDS_H

#include "base/json.h"
#include "server/list.h"
#include "server/refusal.h"

typedef struct body_reader body_reader;

typedef struct {
    json_object *object, *member; /* the member is NULL if it was absent */
} field_lookup;

typedef struct {
    const char *list; /* the outermost list that is being read, if any, and where: refusals name these */
    size_t index;
    LIST_OF(field_lookup) lookups;
    size_t first_lookup; /* of those in the element that is being read */
    bool skip_rest;
} field_cursor;

/* ---- Refusals and remarks. Both are logged, so a client's words enter them only through safe_name_of(). */

/* A short copy that holds only letters, digits and the punctuation of names. */
typedef struct {
    char text[52];
} safe_name;

safe_name safe_name_of(span name);

/* A 400 whose message is the field's name followed by `format`. `key` may be NULL inside a list. */
void refuse_field(body_reader *r, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* A 400 for something that the API has and we lack. */
void refuse_unsupported(body_reader *r, const char *key, const char *remedy);

/* Likewise, for an element of a list, by its type. */
void refuse_type(body_reader *r, json_object *element, const char *remedy);

/* Passes on the result of an allocation, and refuses the request if it is NULL. */
void *allocated(body_reader *r, void *memory);

/* A 413 for JSON that has too many values to parse. */
bool fields_within_limits(body_reader *r, span json);

void remark(body_reader *r, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* ---- Members. Each gives its fallback, NULL or {NULL, 0} if the member is absent or refused. */

json_object *field_value(body_reader *r, json_object *object, const char *key);
json_object *field_object(body_reader *r, json_object *object, const char *key);
json_object *field_array(body_reader *r, json_object *object, const char *key);
span field_text(body_reader *r, json_object *object, const char *key);
const char *field_string(body_reader *r, json_object *object, const char *key); /* with no zero byte */
bool field_flag(body_reader *r, json_object *object, const char *key, bool fallback);
float field_number(body_reader *r, json_object *object, const char *key, float least, float most,
                   float fallback);

/* As on other local servers, -1 means that it is not set. */
int64_t field_integer(body_reader *r, json_object *object, const char *key, int64_t least, int64_t most,
                      int64_t fallback);

/* Refuses a request that lacks the member, and then gives "". */
const char *field_required_string(body_reader *r, json_object *object, const char *key);

/* For what a client replays, which is never refused: a member that is no string counts as absent. */
span field_replayed(body_reader *r, json_object *object, const char *key);

bool field_is(body_reader *r, json_object *object, const char *key, const char *value);

/* The member "type", or "". */
const char *type_of(json_object *object);
bool type_is(json_object *object, const char *type);
bool type_begins(json_object *object, const char *prefix);

/* What may not be asked for. "", [], {} and -1 ask for nothing, and neither does `neutral`, where false is 0
 * and true is 1. A table ends with {0}. */
typedef struct {
    const char *key, *remedy;
    double neutral;
} lacking_field;

void fields_refuse_lacking(body_reader *r, json_object *object, const lacking_field *table);

/* ---- Lists */

typedef void field_visitor(body_reader *r, json_object *element);

/* Visits the elements of the array `key` until there is a refusal. For field_each() they must be objects. */
void field_each(body_reader *r, json_object *object, const char *key, field_visitor *visit);
void field_each_value(body_reader *r, json_object *object, const char *key, field_visitor *visit);

/* As field_each(), for a list that refusals must call by a longer `name`. */
void field_each_as(body_reader *r, json_object *object, const char *key, const char *name,
                   field_visitor *visit);

/* The element that is being visited is dealt with as a whole, so its other members need no remarks. */
void fields_skip_rest(body_reader *r);

/* Remarks on the members of the body that were not looked at. Lists do this for their own elements. */
void fields_remark_unread(body_reader *r);

#endif

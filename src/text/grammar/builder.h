/* builder.h - the memory, the work limit and the way out of one compilation. One thread uses a builder.
 *
 * Everything that the compiler makes comes from two pools, so nothing is released on the way. That lets a
 * refusal leave by longjmp() from any depth, and no function that takes a builder returns a status. */
#ifndef SLUICE_TEXT_GRAMMAR_BUILDER_H
#define SLUICE_TEXT_GRAMMAR_BUILDER_H

#include <setjmp.h>

#include "text/grammar/grammar.h"

typedef struct {
    struct pool_chunk *chunks;
    size_t bytes, free_bytes; /* in all, and in the newest chunk */
} pool;

void pool_free(pool *p);

typedef struct {
    pool kept, scratch;
    buffer text; /* for brief use by anyone */
    size_t steps, max_bytes;

    /* What is being compiled, for a refusal to name. Any may be missing. */
    span tool;
    json_object *root, *schema;
    const char *keyword;

    jmp_buf exit;
    sluice_error error;
} builder;

/* Runs `build`, with `max_bytes` as in grammar.h. If it succeeds, the caller owns `*kept`. */
sluice_status builder_run(void (*build)(builder *, void *), void *context, size_t max_bytes, pool *kept,
                          sluice_error *err);

_Noreturn void builder_refuse(builder *b, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Counts work, and refuses past the limit. A step is a few nanoseconds. */
void builder_spend(builder *b, size_t steps);

/* Zeroed memory that lasts as long as the result, or as the compilation. */
void *builder_take(builder *b, pool *from, size_t bytes);
#define KEEP(b, type, count) ((type *)builder_take((b), &(b)->kept, sizeof(type) * (size_t)(count)))
#define SCRATCH(b, type, count) ((type *)builder_take((b), &(b)->scratch, sizeof(type) * (size_t)(count)))

/* What `b->text` holds. */
span builder_text(builder *b);

/* A growing array in scratch memory. Starts as {0}. */
#define LIST(type)                                                                                           \
    struct {                                                                                                 \
        type *at; /* NOLINT(bugprone-macro-parentheses) */                                                   \
        size_t count;                                                                                        \
    }
#define PUSH(b, list, ...)                                                                                   \
    ((list).at = builder_grow((b), (list).at, (list).count, sizeof(__typeof__(*(list).at))),                 \
     (list).at[(list).count] = (__VA_ARGS__), (list).count++)
void *builder_grow(builder *b, void *items, size_t count, size_t item_bytes);

/* Numbers distinct keys from 0, in the order in which they were first seen. Starts as {0}. */
typedef struct {
    LIST(span) keys;
    uint32_t *slots; /* a key's number plus 1; at most half are used */
    size_t slot_count;
} interner;

/* A key is new if its number is the count of keys before the call. Copies of keys are aligned. */
size_t builder_intern(builder *b, interner *table, const void *key, size_t bytes);
bool interner_has(builder *b, const interner *table, const void *key, size_t bytes);

#endif

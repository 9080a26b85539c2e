/* answer.h - a reply as it grows: the engine's events gathered into parts, and written by the task's API.
 * Streamed and whole replies are written from the same parts, so they agree. Needs no socket. One thread. */
#ifndef SLUICE_SERVER_ANSWER_H
#define SLUICE_SERVER_ANSWER_H

#include "server/task.h"

typedef enum { PART_REASONING, PART_TEXT, PART_CALL } part_kind;

/* A run of reasoning, a run of text, or one call. */
typedef struct {
    part_kind kind;
    buffer text;   /* a call's arguments */
    buffer name;   /* a call's */
    bool complete; /* not still open, and not cut short */
    size_t first_score, score_count;
} part;

/* A token of the text, with its logprob. Those of reasoning and calls are not kept. */
typedef struct {
    sluice_logprob drawn;
    size_t offset; /* characters in the text's earlier tokens */
    int top_count;
    sluice_logprob top[SLUICE_MAX_TOP_LOGPROBS];
} token_score;

/* The text that was just added to the last part. */
typedef struct {
    span text;
    size_t first_score, score_count;
} part_delta;

typedef struct {
    char text[48];
} wire_id;

typedef struct {
    const task *task;
    const char *model_name;
    uint64_t nonce; /* makes its ids its own */
    size_t created; /* Unix time */

    LIST_OF(part) parts;
    LIST_OF(token_score) scores;
    size_t placed_scores; /* the others wait for the text that they complete */
    size_t characters;    /* in the placed ones */
    bool part_open;
    int calls;
    int events; /* written so far, for an API that numbers them */
    sluice_result result;

    buffer out; /* what is ready to send; if memory ran out for anything here, out.failed is set */
} answer;

/* The task and the name must outlive the answer. A stream's first events are in `out` afterwards. */
void answer_begin(answer *a, const task *t, const char *model_name, uint64_t nonce);
void answer_free(answer *a);

/* Takes any event but the last. */
void answer_take(answer *a, const sluice_event *event);

/* Writes a stream's last events, or the whole reply. */
void answer_end(answer *a, const sluice_result *result);

/* Writes a stream's error event, or the whole error. */
void answer_fail(answer *a, const refusal *why);

/* ---- For the APIs' writers */

wire_id answer_id(const answer *a, const char *prefix);
wire_id answer_part_id(const answer *a, const char *prefix, const part *p);

static inline size_t answer_index(const answer *a, const part *p) {
    return (size_t)(p - a->parts.item);
}

/* NULL unless the part calls a tool that is no plain function. */
const tool_alias *answer_alias(const answer *a, const part *p);

/* Writes all the parts of one kind as one JSON string. */
void answer_emit_joined(answer *a, part_kind kind);
bool answer_has(const answer *a, part_kind kind);

#endif

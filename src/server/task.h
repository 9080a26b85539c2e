/* task.h - the one request that every wire API maps to.
 * Reading is a function of the body and the model alone: no socket, no engine. With compiling, it checks all
 * that sluice_submit() would, because a stream's headers leave before the engine has seen the request.
 * Any thread may read and compile one. After that it does not change, so the threads that serve it may share
 * it. */
#ifndef SLUICE_SERVER_TASK_H
#define SLUICE_SERVER_TASK_H

#include "server/format.h"
#include "server/images.h"
#include "server/toolset.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 4096 };

/* As the context of a request that is only counted. */
enum { TASK_COUNT_CONTEXT = 1 << 20 };

enum { MAX_REMARKS = 32, MAX_REMARK_BYTES = 160 };

/* What was left out of a request or replaced, as sentences for the log. They hold names, and no content. */
typedef struct {
    size_t count;
    char line[MAX_REMARKS][MAX_REMARK_BYTES];
} remark_list;

typedef enum {
    REASONING_SHOWN,
    REASONING_IN_SIGNATURE, /* where the API has one: the client hands it back unread */
    REASONING_LEFT_OUT
} reasoning_display;

typedef struct api api;

typedef struct {
    const api *api;
    const sluice_model *model;
    int context;
    remark_list remarks;

    bool stream;
    bool stream_usage; /* a last chunk gives the counts */
    bool prefill_only; /* the client only warms the prefix cache, and gets no token */
    bool compacts;     /* the reply is a summary, which the client will send in place of this history */
    bool has_history;  /* there are earlier messages, which a client could shorten */
    bool has_strict_tool;
    reasoning_display reasoning;
    tool_aliases aliases;
    buffer settings; /* members of JSON that the reply repeats */

    sluice_request request; /* points at the members below, so a task does not move */
    sluice_prompt *prompt;
    sluice_sampling sampling;
    sluice_text stops[MAX_STOPS];
    LIST_OF(sluice_logit_bias) biases;
    answer_format format;
    char *tool_name;
    LIST_OF(char *) allowed_tools;
    size_t image_bytes; /* of the files in the prompt */
    size_t tool_bytes;  /* of memory, for the definitions in the prompt and in the engine */
} task;

/* Refuses a prompt that leaves no room for a reply in `context`. `seed` serves unless the request has its
 * own. The task keeps nothing of `body`. Free it after a refusal too. With no `resources`, only the headers
 * of images are checked. */
bool task_read(task *t, const api *from, const sluice_model *model, span body, int context, uint64_t seed,
               const image_resources *resources, refusal *why);
void task_free(task *t);

/* The most memory that task_read() can take, beside the body itself. It allocates nothing. */
size_t task_read_bytes(span body, int context);

/* Whether the reply is held to a schema, to choices, or to certain calls. The task must then be compiled. */
bool task_is_constrained(const task *t);

/* Makes the request's grammar, within `room_bytes` of memory. A 413 means that more room might do. */
bool task_compile(task *t, size_t room_bytes, refusal *why);

/* The most that the first task_compile() adds for the model's vocabulary, and keeps until it is closed. */
size_t task_vocabulary_bytes(const sluice_model *model);

/* The memory that a read task holds, with the copies that the engine makes of it. */
size_t task_bytes(const task *t);

/* Twice the context, so that a prompt that only just overflows is still counted exactly. */
static inline size_t task_token_limit(int context) {
    return 2 * (size_t)context;
}

/* Passes on the library's failure to make the task's prompt. */
void task_refuse_prompt(const task *t, const sluice_error *err, refusal *why);

#endif

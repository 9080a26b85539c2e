/* task.h - the one request that every wire API maps to, and the fields that they read alike.
 * Reading is a function of the body and the model alone: no socket, no engine. It checks all that
 * sluice_submit() would, because a stream's headers leave before the engine has seen the request.
 * Any thread may read one. After that it does not change, so the threads that serve it may share it. */
#ifndef SLUICE_SERVER_TASK_H
#define SLUICE_SERVER_TASK_H

#include "server/conversation.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 4096 };

/* As the context of a request that is only counted. */
enum { TASK_COUNT_CONTEXT = 1 << 20 };

enum { MAX_REMARKS = 32, MAX_REMARK_BYTES = 160 };

/* What was left out of a request or replaced, as sentences for the log. They hold names, and no content. */
typedef struct {
    size_t count;
    char line[MAX_REMARKS][MAX_REMARK_BYTES];
} remark_list;

typedef struct api api;

typedef struct {
    const api *api;
    const sluice_model *model;
    remark_list remarks;
    size_t token_limit;
    json_object *body;  /* only while it is read */
    buffer settings;    /* members of JSON that the reply repeats */
    json_object *notes; /* what an API's reader leaves for its writer; may be NULL */
    bool stream;
    bool stream_usage;   /* a last chunk gives the counts */
    bool hide_reasoning; /* its text is not to be shown */

    sluice_request request; /* points at the members below, so a task does not move */
    sluice_prompt *prompt;
    sluice_sampling sampling;
    sluice_text stops[MAX_STOPS];
    LIST_OF(sluice_logit_bias) biases;
    char *tool_name;
    size_t tool_bytes;
} task;

/* Refuses a prompt that leaves no room for a reply in `context`. `seed` serves unless the request has its
 * own. The task keeps nothing of `body`. Free it after a refusal too. */
bool task_read(task *t, const api *from, const sluice_model *model, span body, int context, uint64_t seed,
               refusal *why);
void task_free(task *t);

/* The most memory that task_read() can take, beside the body itself. It allocates nothing. */
size_t task_read_bytes(span body, int context);

/* The memory that a read task holds, with the copies that the engine makes of it. */
size_t task_bytes(const task *t);

/* ---- For the APIs' readers */

void task_read_max_tokens(task *t, const char *key, refusal *why);

/* Every spelling of effort, of a cap on reasoning, and of what becomes of earlier reasoning. */
void task_read_reasoning(task *t, conversation *c, sluice_effort by_default);

/* Call it once the tools are offered. `name` is for SLUICE_TOOLS_NAMED. */
void task_choose_tools(task *t, conversation *c, sluice_tool_choice choice, const char *name);

#endif

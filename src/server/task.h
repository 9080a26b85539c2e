/* task.h - the one request that every wire API maps to, and the fields that they read alike.
 * Reading is a function of the body and the model alone: no socket, no engine. It checks all that
 * sluice_submit() would, because a stream's headers leave before the engine has seen the request.
 * The HTTP thread owns a task. Once it is read, the engine's thread may also read `request`. */
#ifndef SLUICE_SERVER_TASK_H
#define SLUICE_SERVER_TASK_H

#include "server/conversation.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 4096 };

typedef struct api api;

typedef struct {
    const api *api;
    const sluice_model *model;
    json_object *body;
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
} task;

/* `seed` serves unless the request has its own. Free the task after a refusal too. */
bool task_read(task *t, const api *from, const sluice_model *model, span body, uint64_t seed, refusal *why);
void task_free(task *t);

/* Whether the prompt leaves room for a reply. */
bool task_fits(const task *t, int context, refusal *why);

/* ---- For the APIs' readers */

void task_read_max_tokens(task *t, const char *key, refusal *why);

/* Every spelling of effort, of a cap on reasoning, and of what becomes of earlier reasoning. */
void task_read_reasoning(task *t, conversation *c, sluice_effort by_default);

/* Call it once the tools are offered. `name` is for SLUICE_TOOLS_NAMED. */
void task_choose_tools(task *t, conversation *c, sluice_tool_choice choice, const char *name);

#endif

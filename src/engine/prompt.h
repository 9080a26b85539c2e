/* prompt.h - what a sluice_prompt is: valid ids, and how to read the reply to them. Immutable. */
#ifndef SLUICE_ENGINE_PROMPT_H
#define SLUICE_ENGINE_PROMPT_H

#include "engine/model_file.h"
#include "text/reply.h"

struct sluice_prompt {
    const sluice_model *file;
    chat_prompt rendered; /* has no boundaries unless it came from a conversation */
    reply_start start;
    char *tools; /* as in sluice_chat */
};

/* Refuses a prompt that is missing or empty, or that was made for another model. */
sluice_status prompt_check_usable(const sluice_prompt *prompt, const sluice_model *file, sluice_error *err);

#endif

/* responses.h - what the reader and the writer of OpenAI's Responses API share.
 * There is no state: the client sends the whole history each time. Reasoning travels as "reasoning" items. */
#ifndef SLUICE_SERVER_API_RESPONSES_H
#define SLUICE_SERVER_API_RESPONSES_H

#include "server/api/openai.h"

/* Opens the "encrypted_content" of a compaction item that holds one of our own summaries. */
#define RESPONSES_SUMMARY_PREFIX "sluice1:"

/* A tool that the client runs and the API defines. To the model it is a function that is named as its type.
 */
typedef struct {
    const char *type, *call_type;
    const char *member;               /* of a call's item, which holds the arguments */
    const char *defaults;             /* a JSON object with the arguments that a call's item must have */
    const char *description, *schema; /* NULL if the request gives them */
} built_in_tool;

/* The tool whose type, followed by `suffix`, is `type`; otherwise NULL. */
const built_in_tool *responses_built_in(const char *type, const char *suffix);

void responses_read(body_reader *r);

/* For /v1/responses/compact. */
void responses_read_compaction(body_reader *r);

#endif

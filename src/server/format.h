/* format.h - the form that a request demands of its answer: JSON that fits a schema, or one of a few texts.
 * Every route takes it in OpenAI's, llama.cpp's, Ollama's, vLLM's and SGLang's spellings. The schema is only
 * copied here, and task_compile() judges it. The reader's thread only. */
#ifndef SLUICE_SERVER_FORMAT_H
#define SLUICE_SERVER_FORMAT_H

#include "server/fields.h"

typedef struct {
    const char *field; /* that asked for it; NULL if any answer will do */
    buffer text;       /* the schema, or the choices end to end */
    sluice_text *choices;
} answer_format;

/* Reads the spellings that every route takes. `from` may be NULL. */
void format_read(body_reader *r, json_object *from);

/* Reads an object whose type is text, json_object or json_schema, or NULL. `field` is a constant. */
void format_read_typed(body_reader *r, json_object *format, const char *field);

void format_free(answer_format *format);

#endif

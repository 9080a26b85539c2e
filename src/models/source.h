/* source.h - a model's files, opened and understood, with no weights read. Immutable once open. */
#ifndef SLUICE_MODEL_SOURCE_H
#define SLUICE_MODEL_SOURCE_H

#include "models/catalog.h"

typedef struct {
    gguf *file;
    model_config config;
    model_catalog catalog;
} model_source;

sluice_status source_open(model_source **out, const char *path, sluice_error *err);
void source_close(model_source *source);

#endif

#include "models/source.h"

#include <stdlib.h>

sluice_status source_open(model_source **out, const char *path, sluice_error *err) {
    *out = NULL;
    model_source *source = calloc(1, sizeof *source);
    if (!source) return FAIL(err, SLUICE_E_MEMORY, "out of memory to open %s", path);
    sluice_status status = gguf_open(&source->file, path, err);
    if (status == SLUICE_OK) status = config_read(&source->config, source->file, err);
    if (status == SLUICE_OK) status = catalog_bind(&source->catalog, &source->config, source->file, err);
    if (status == SLUICE_OK)
        *out = source;
    else
        source_close(source);
    return status;
}

void source_close(model_source *source) {
    if (!source) return;
    gguf_close(source->file);
    free(source);
}

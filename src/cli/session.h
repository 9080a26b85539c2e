/* session.h - the model and the engine that a command works with, and the options that choose them.
 * A session starts as {0}. */
#ifndef SLUICE_CLI_SESSION_H
#define SLUICE_CLI_SESSION_H

#include "cli/options.h"

enum { MAX_TOKENS = 1 << 30, MAX_THREADS = 1024 }; /* that an option can ask for */

typedef struct {
    const char *path; /* NULL for the demo model */
    int device;       /* a sluice_device */
    sluice_engine_options options;

    sluice_model *model;
    const sluice_model_info *info;
    sluice_engine *engine;
} session;

extern const char *const DEVICE_NAMES[]; /* by sluice_device */

#define MODEL_OPTION(s)                                                                                      \
    TEXT_OPTION('m', "model", "FILE", &(s)->path,                                                            \
                "a GGUF file, or any shard of one; by default, the demo model")

#define THREADS_OPTION(target)                                                                               \
    INT_OPTION('t', "threads", target, 1, MAX_THREADS, "CPU threads; by default, one for each CPU")

/* For every command that plans or runs a model. */
#define ENGINE_OPTIONS(s, default_context)                                                                   \
    CHOICE_OPTION("device", "auto|cuda|cpu", &(s)->device, DEVICE_NAMES,                                     \
                  "auto, the default, takes the GPU if one opens; cuda never falls back"),                   \
        INT_OPTION('c', "ctx", &(s)->options.context, 1, MAX_TOKENS,                                         \
                   "tokens of context; by default, " default_context),                                       \
        THREADS_OPTION(&(s)->options.threads)

/* Reads the headers, which is quick. Commands check all that they can before they load. */
bool session_open(session *s, sluice_error *err);

/* Loads the weights, showing progress. */
bool session_load(session *s, sluice_error *err);

void session_close(session *s);

#endif

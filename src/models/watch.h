/* watch.h - the diagnostics that look inside a step: tracing, and verifying weights. Both wait for the
 * device again and again, so a watched step is slow and is never recorded. A model that has neither has no
 * watch. It belongs to the model's thread. */
#ifndef SLUICE_MODEL_WATCH_H
#define SLUICE_MODEL_WATCH_H

#include "models/profile.h"

typedef struct watch watch;

enum { NO_LAYER = -1 };

/* Verifying begins with the dense weights, so `m` must have loaded them. */
sluice_status watch_open(watch **out, model *m, const model_hooks *hooks, sluice_error *err);
void watch_close(watch *w);

/* `batch` must last until watch_end_step(), which returns what the device reported in between. */
void watch_begin_step(watch *w, const char *kind, const model_batch *batch, int rows);
void watch_layer(watch *w, int layer);
void watch_stage(watch *w, stage next);
sluice_status watch_end_step(watch *w, sluice_error *err);

/* Checks each expert that `op` would run: that its addresses lie in memory for experts, and that the bytes
 * there are the file's. */
sluice_status watch_experts(watch *w, int layer, const step *s, const experts_op *op, sluice_error *err);

#endif

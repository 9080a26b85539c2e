/* monitor.h - what the engine is doing, for whoever watches: its speed, and where each expert lies.
 * Only the engine's thread may ask the engine. So a look returns the last survey and orders the next, and
 * while nobody looks there are none. */
#ifndef SLUICE_SERVER_MONITOR_H
#define SLUICE_SERVER_MONITOR_H

#include "base/buffer.h"

typedef struct monitor monitor;

/* Since the start, over all requests, ended or not. Differences give speeds. */
typedef struct {
    uint64_t tokens;
    double seconds; /* of the steps that did that work */
} tally;

typedef struct {
    tally prefill; /* without cached tokens */
    tally decode;  /* without a reply's first token, which comes with its prompt */
} tallies;

sluice_status monitor_open(monitor **out, const sluice_model_info *model, sluice_error *err);
void monitor_close(monitor *m);

/* ---- The engine's thread */

void monitor_count_step(monitor *m, int read_tokens, int drawn_tokens, double seconds);

/* Does nothing unless someone has looked since the last survey, and that one is no longer fresh. */
void monitor_survey(monitor *m, sluice_engine *engine);

/* ---- Any thread */

/* Appends a sluice_tier for each expert, layer by layer. False, with nothing set, before the first survey. */
bool monitor_look(monitor *m, tallies *work, buffer *tiers);

#endif

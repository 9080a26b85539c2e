/* metrics.h - what the server counts, in Prometheus's text format. The worker keeps them, under its lock. */
#ifndef SLUICE_SERVER_METRICS_H
#define SLUICE_SERVER_METRICS_H

#include "base/buffer.h"

typedef enum {
    OUTCOME_COMPLETED,
    OUTCOME_CANCELLED, /* the client left, or the server stopped */
    OUTCOME_FAILED,
    OUTCOME_REFUSED, /* it never reached the engine */
    OUTCOME_COUNT
} outcome;

enum { METRICS_BUCKETS = 11 };

/* Starts as {0}. Tokens and seconds are counted when a request ends. */
typedef struct {
    int running, waiting;
    uint64_t requests[OUTCOME_COUNT];
    uint64_t prompt_tokens, cached_tokens, reply_tokens, reasoning_tokens;
    uint64_t drafted_tokens, accepted_tokens;
    double prompt_seconds, reply_seconds;

    /* From a request's arrival to its first token. */
    uint64_t waits_within[METRICS_BUCKETS], waits;
    double waited_seconds;
} metrics;

void metrics_count(metrics *m, const sluice_result *result, double queued_seconds);

/* `engine` is NULL unless it is ready. */
void metrics_write(const metrics *m, const sluice_engine_info *engine, const sluice_traffic *experts,
                   buffer *out);

#endif

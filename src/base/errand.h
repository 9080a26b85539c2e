/* errand.h - a thread that runs one slow call at a time, while its owner does something else.
 * Whatever the call uses is the call's from errand_start() until errand_wait() has returned true.
 * It has one owner. The thread takes no signals. */
#ifndef SLUICE_BASE_ERRAND_H
#define SLUICE_BASE_ERRAND_H

#include "base/error.h"

typedef struct errand errand;

sluice_status errand_open(errand **out, void (*call)(void *context), void *context, sluice_error *err);

/* Waits for a call that is under way. */
void errand_close(errand *e);

/* No call may be under way. */
void errand_start(errand *e);

enum { ERRAND_FOREVER = -1 };

/* Whether no call is under way, after waiting at most so long for that. */
bool errand_wait(errand *e, int milliseconds);

#endif

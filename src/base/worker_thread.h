/* worker_thread.h - a thread that runs one slow call at a time, while its owner does something else.
 * Whatever the call uses is the call's from worker_thread_start() until worker_thread_wait() has returned
 * true. It has one owner. The thread takes no signals. */
#ifndef SLUICE_BASE_WORKER_THREAD_H
#define SLUICE_BASE_WORKER_THREAD_H

#include "base/error.h"

typedef struct worker_thread worker_thread;

sluice_status worker_thread_open(worker_thread **out, void (*call)(void *context), void *context,
                                 sluice_error *err);

/* Waits for a call that is under way. */
void worker_thread_close(worker_thread *e);

/* No call may be under way. */
void worker_thread_start(worker_thread *e);

enum { WORKER_THREAD_FOREVER = -1 };

/* Whether no call is under way, after waiting at most so long for that. */
bool worker_thread_wait(worker_thread *e, int milliseconds);

#endif

/* pool.h - a fixed set of threads that share the items of one loop. After a loop they poll for the next for a
 * millisecond, and then sleep. One thread at a time may call pool_run(), and a task may not call it again. */
#ifndef SLUICE_BASE_POOL_H
#define SLUICE_BASE_POOL_H

#include <stdint.h>

#include "base/error.h"

typedef struct pool pool;

/* `worker` is in [0, pool_threads()); the thread that called pool_run() is worker 0. */
typedef void pool_task(void *context, int64_t item, int worker);

/* `threads` counts the caller. 0 means one for each CPU that the process may use: see machine.h. */
sluice_status pool_open(pool **out, int threads, sluice_error *err);
void pool_close(pool *p);
int pool_threads(const pool *p);

/* Calls `task` once for each item in [0, items), started in order, and returns when all are done. */
void pool_run(pool *p, int64_t items, pool_task *task, void *context);

#endif

/* memory_rate.h - how fast a device's memory is, which sets the floor under a decode step. */
#ifndef SLUICE_ENGINE_BENCH_MEMORY_RATE_H
#define SLUICE_ENGINE_BENCH_MEMORY_RATE_H

#include "ops/backend.h"

/* Times large copies, counting the bytes read and the bytes written. `planned_bytes` are known to fit
 * and are not allocated yet. The CPU copies on `threads` threads. Takes a fraction of a second. */
sluice_status memory_rate(backend *be, uint64_t planned_bytes, int threads, double *bytes_per_second,
                          sluice_error *err);

#endif

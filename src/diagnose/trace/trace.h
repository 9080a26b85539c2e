/* trace.h - the diagnostics that an engine can open with: tracing, verifying weights, and measuring its
 * memory. They need only a stage, so this folder lies before the engine in the layering, and the rest of
 * diagnose/ after it. The stage's thread only. */
#ifndef SLUICE_DIAGNOSE_TRACE_TRACE_H
#define SLUICE_DIAGNOSE_TRACE_TRACE_H

#include "runtime/stage.h"

/* ---- Hooks, which wait for the device again and again */

typedef struct {
    step_hook *tracer, *verifier; /* NULL unless the options ask for them */
} diagnostics;

/* stage_load() as the options say, with the hooks that they ask for. Free those once the stage has closed,
 * after a failure too. */
sluice_status stage_load_with_diagnostics(stage *s, const sluice_engine_options *options, diagnostics *out,
                                          sluice_error *err);
void diagnostics_free(diagnostics *d);

/* Compares the dense weights with the file at once, and each expert before it runs. */
sluice_status verify_open(step_hook **out, stage *s, sluice_error *err);

/* ---- The rates that set the floor under a step, in bytes a second. Each takes under a second. */

/* Times large copies, counting the bytes read and the bytes written. `planned_bytes` are known to fit and are
 * not allocated yet. The CPU copies on `threads` threads. */
sluice_status measure_memory(device_context *dev, uint64_t planned_bytes, int threads, double *rate,
                             sluice_error *err);

/* Times copies from pinned RAM, and reads of experts, with the calls that streamed steps make. */
sluice_status measure_streaming(expert_store *s, double *pcie_rate, double *disk_rate, sluice_error *err);

#endif

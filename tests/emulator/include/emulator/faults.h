/* faults.h - makes the emulated GPU fail. */
#ifndef SLUICE_TESTS_EMULATOR_FAULTS_H
#define SLUICE_TESTS_EMULATOR_FAULTS_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of the calls that put work on a stream, wait for it or make a graph, the one so many from now fails and
 * does nothing; 0 is none. If `sticky`, so do all after it, until this is called again. Returns how many were
 * left of the count before. */
int emulator_fail_call(int calls, bool sticky);

#ifdef __cplusplus
}
#endif

#endif

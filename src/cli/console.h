/* console.h - what the user sees on standard error, and how they interrupt. Main thread only. */
#ifndef SLUICE_CLI_CONSOLE_H
#define SLUICE_CLI_CONSOLE_H

#include "base/buffer.h"
#include "hub/observer.h"
#include "sluice.h"

/* Takes any of descriptors 0 to 2 that is closed, so that no file gets its number. Standard input then reads
 * as empty, messages are dropped, and a write to standard output still fails. False if that cannot be done.
 */
bool reserve_standard_descriptors(void);

/* From now on a closed pipe or a file size limit is a failed write, and the first Ctrl-C or SIGTERM only
 * sets interrupted(), so that work can stop cleanly. A second ends the process. */
void catch_signals(void);
bool interrupted(void); /* any thread */

/* For a command that goes on after Ctrl-C: forgets that, and catches the next. False after another signal. */
bool forget_interrupt(void);

/* One line, as "sluice: ...". */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* From now on each whole line, with its newline, or each drawing of the progress bar goes to `write_text` in
 * one call. NULL restores standard error. */
void console_redirect(void (*write_text)(const char *text));

/* Records one of the program's own failures, and evaluates to false. A macro, so that analysers see that. */
#define fail(err, ...) (record_failure((err), __VA_ARGS__), false)
void record_failure(sluice_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The exit status of a command that has succeeded or not. Says why not. */
int conclude(bool ok, const sluice_error *err);

/* Sends on what was printed to standard output. False if that has ever failed. */
bool flush_output(void);

/* Prints what emit() wrote, indented, and frees it. If any of it was lost for lack of memory, nothing is
 * printed, so that no script is handed an object with parts missing. */
bool print_json(buffer *json, sluice_error *err);

/* Turns a failed write to standard output into the exit status. A reader that has left, as `head` does,
 * is no failure. */
int conclude_output(int exit_status);

/* ---- Progress: a bar on a terminal, and otherwise a line now and then. A quick job shows nothing. */

typedef enum {
    PROGRESS_BYTES,
    PROGRESS_TOKENS,
    PROGRESS_TRANSFER /* bytes, with their rate */
} progress_unit;

void progress_begin(const char *label, progress_unit unit);

/* A sluice_progress that ignores `user`, and cancels once interrupted(). */
bool progress_update(void *user, uint64_t done, uint64_t total);

/* Takes the bar off the screen until the next update. */
void progress_clear(void);

/* All of the above, for downloads. */
extern const hub_observer CONSOLE_OBSERVER;

static inline double gib(uint64_t bytes) {
    return (double)bytes / 0x1p30;
}

#endif

/* logger.h - a log that holds nobody up. Lines wait in a fixed buffer for a thread that does the writing.
 * While the file takes nothing, as with a pipe that nobody reads, they are dropped and counted. Any thread.
 */
#ifndef SLUICE_SERVER_LOGGER_H
#define SLUICE_SERVER_LOGGER_H

#include "base/error.h"

typedef struct logger logger;

sluice_status logger_open(logger **out, int fd, sluice_error *err);

/* Gives the last lines a moment to be written. NULL does nothing. */
void logger_close(logger *log);

/* Writes all of `text` as it is, or none of it. */
void logger_write(logger *log, const char *text);

/* One line, as "sluice: ...". */
void logger_say(logger *log, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Likewise, unless the line is among the last thousand that were given to this function. */
void logger_say_once(logger *log, const char *line);

#endif

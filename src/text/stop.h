/* stop.h - finds stop strings in text that arrives in chunks. Text that may be the start of one is held
 * back until that is known. The string that ends first wins (the longer, if two do), so the result does
 * not depend on where the chunks split. One matcher belongs to one thread. */
#ifndef SLUICE_TEXT_STOP_H
#define SLUICE_TEXT_STOP_H

#include "base/buffer.h"

enum { STOP_MAX_STRINGS = 64, STOP_MAX_BYTES = 4096 };

typedef struct stop_matcher stop_matcher;

/* Copies the strings, which are valid UTF-8. Empty ones never match. */
sluice_status stop_open(stop_matcher **out, const span *strings, size_t count, sluice_error *err);
void stop_close(stop_matcher *m);

/* Appends to `out` the text that is now known to precede any stop string: whole characters, if `text` has
 * whole characters. Returns true, and which string in `*index`, at a match; the rest is dropped. */
bool stop_push(stop_matcher *m, span text, buffer *out, size_t *index);

/* The text has ended without a match: appends what was held, and starts afresh. */
void stop_flush(stop_matcher *m, buffer *out);

#endif

/* watch.h - notices that a model's files have been written to since their headers were read.
 *
 * A file that is renamed, replaced by a rename or deleted is still the one that is open, and counts as
 * unchanged. Checking after a read proves that the read gave the original bytes, since Linux updates a file's
 * times before it writes. Any thread may check. */
#ifndef SLUICE_FORMATS_GGUF_WATCH_H
#define SLUICE_FORMATS_GGUF_WATCH_H

#include "formats/gguf/gguf.h"

typedef struct gguf_watch gguf_watch;

/* A `lasting` watch can tell a write from a chmod, and takes some milliseconds to close. Any other counts
 * both as a change. */
sluice_status gguf_watch_open(gguf_watch **out, const gguf *file, bool lasting, sluice_error *err);
void gguf_watch_close(gguf_watch *w);

/* SLUICE_E_IO, naming the file, once one has changed. Putting it back does not undo that. */
sluice_status gguf_watch_check(const gguf_watch *w, sluice_error *err);

#endif

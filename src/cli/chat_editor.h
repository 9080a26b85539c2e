/* chat_editor.h - the user's messages. A terminal gets line editing, a history, and pastes that stay one
 * message. Anything else gives a message a line. Nothing is stored on disk. Main thread only. */
#ifndef SLUICE_CLI_CHAT_EDITOR_H
#define SLUICE_CLI_CHAT_EDITOR_H

#include "sluice.h"

typedef struct editor editor;

bool editor_open(editor **out, sluice_error *err);
void editor_close(editor *e);

bool editor_is_interactive(const editor *e);

/* Gives the next message, which is valid until the next call, or NULL data at the end of the input. On a
 * terminal Ctrl-C only discards what was typed. Any other interruption is a failure. */
bool editor_read(editor *e, sluice_text *message, sluice_error *err);

#endif

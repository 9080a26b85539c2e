/* messages.h - what the reader and the writer of Anthropic's API share. Reasoning travels as "thinking". */
#ifndef SLUICE_SERVER_API_MESSAGES_H
#define SLUICE_SERVER_API_MESSAGES_H

#include "server/api.h"

/* Clients hand a block's signature back unread. If the thinking is not to be shown, it follows this there,
 * so that the next turn still has it. */
#define MESSAGES_SIGNATURE "sluice1:"

void messages_read(body_reader *r);

#endif

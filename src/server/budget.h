/* budget.h - the server's memory. The plan counts one total, which is divided by a request's stages:
 *
 *     connections   a fixed amount for each: its thread's stack, its headers, a small reply
 *     bodies        claimed as their bytes arrive, so a size that is only declared costs nothing
 *     parsing       one large slot and two small ones, for JSON trees, tokens, schemas and images
 *     replies       prompts in the queue, replies as they grow, and what a client has not read yet
 *
 * A request takes these in that order and no stage borrows from another, so uploads cannot end a reply that
 * is under way. In each share the last eighth is for small requests, so a huge one does not hold them up.
 * When a share runs short, clients that hold some of it and have stalled lose their connections. Any thread.
 */
#ifndef SLUICE_SERVER_BUDGET_H
#define SLUICE_SERVER_BUDGET_H

#include "server/connections.h"
#include "server/refusal.h"

typedef struct budget budget;

/* `vocabulary_bytes` are kept for good by the first schema. They come out of the share for parsing. */
sluice_status budget_open(budget **out, uint64_t total_bytes, size_t vocabulary_bytes, sluice_error *err);
void budget_close(budget *b);

/* How many connections it has room for. */
int budget_connections(const budget *b);

/* ---- Bodies and replies */

typedef enum { SHARE_BODIES, SHARE_REPLIES, SHARE_COUNT } share_kind;

/* One thread uses it at a time, and it must not move or outlive its
 * connection until it is released. */
typedef struct claim {
    budget *budget;
    share_kind share;
    connection *connection;

    size_t bytes; /* at least what was asked for */
    bool waiting;
    struct claim *next;
} claim;

static inline claim claim_of(budget *b, share_kind share, connection *holder) {
    return (claim){.budget = b, .share = share, .connection = holder};
}

/* A 413 if one claim of this size could never be met. */
bool claim_could_fit(const claim *c, uint64_t bytes, refusal *why);

/* Makes the claim cover `bytes`, more or fewer than before, if that is possible at once. */
bool claim_try(claim *c, size_t bytes);

/* Likewise, but waits a few seconds for the memory. Then it is a 503. */
bool claim_wait(claim *c, size_t bytes, refusal *why);

void claim_release(claim *c);

/* ---- Parsing */

/* The size of a small slot, or of the large one. */
size_t budget_slot_bytes(const budget *b, bool large);

/* Waits for a slot of at least `bytes`. A 413 if there is none so large. */
bool budget_start_parsing(budget *b, size_t bytes, refusal *why);

/* Makes a slot that is held for `*held_bytes` cover `bytes`, waiting for the large one if need be. A 413 if
 * none is so large, and the slot is then as it was. */
bool budget_extend_parsing(budget *b, size_t *held_bytes, size_t bytes, refusal *why);

/* Returns what was freed meanwhile to the system, and the slot to the next request. */
void budget_end_parsing(budget *b, size_t bytes);

#endif

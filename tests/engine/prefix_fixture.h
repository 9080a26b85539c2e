/* prefix_fixture.h - engines with a prefix cache, prompts that share beginnings, and an agent's conversation.
 */
#ifndef SLUICE_TESTS_ENGINE_PREFIX_FIXTURE_H
#define SLUICE_TESTS_ENGINE_PREFIX_FIXTURE_H

#include <stdio.h>
#include <stdlib.h>

#include "engine/engine.h"
#include "engine/fixture.h"

enum { FLASH, GLM_5_2 };

/* Quicker than the tiny models, and their indexers select from a few dozen tokens on. */
static inline test_path narrow_model(int family) {
    return source_path(family == FLASH ? "tests/fixtures/models/flash-narrow/model-00001-of-00003.gguf"
                                       : "tests/fixtures/models/dsa-narrow/model.gguf");
}

/* The smallest cap that gives Flash so many snapshots. */
static inline uint64_t ram_for_snapshots(int count) {
    const rig r = rig_open(narrow_model(FLASH), 1, 1);
    const uint64_t bytes = count * stage_state_bytes(r.engine->stage);
    rig_close(r);
    return bytes;
}

typedef struct {
    int32_t id[MOST_TOKENS];
    int count;
} token_run;

/* The first `kept` tokens of `base`, then `added` others, of which the first differs from the base's. */
static inline token_run branch(const token_run *base, int kept, int added, uint64_t seed) {
    token_run run = *base;
    for (run.count = kept; run.count < kept + added; run.count++)
        run.id[run.count] = (base->id[run.count] + 1 + (int32_t)random_below(&seed, 255)) % 256;
    return run;
}

static inline token_run random_run(int count, uint64_t seed) {
    return branch(&(token_run){0}, 0, count, seed);
}

/* With logprobs, which show a change in any bit of the logits. */
static inline void submit_prompt(rig r, record *heard, const sluice_prompt *prompt, int max_tokens) {
    sluice_error err;
    const sluice_sampling greedy = sampling_at(0, 0);
    sluice_request options = request_for(heard, prompt, &greedy, max_tokens);
    options.logprobs = true;
    ASSERT_OK(sluice_submit(r.engine, &options, NULL, &err));
}

static inline void submit_run(rig r, record *heard, const token_run *run, int max_tokens) {
    sluice_prompt *prompt = prompt_of(r, run->id, run->count);
    submit_prompt(r, heard, prompt, max_tokens);
    sluice_prompt_free(prompt);
}

/* Every hold on a page is a sequence's or an entry's, and no two entries have one snapshot. */
static inline void check_books(rig r) {
    const sluice_engine *e = r.engine;
    const prefix_cache *cache = e->prefixes.cache;
    int *holders = calloc(e->pages.count, sizeof *holders), unheld = 0;
    bool taken[MAX_PREFIXES] = {0};
    for (int i = 0; i < e->info.parallel; i++)
        for (int p = 0; p < e->sequences[i].page_count; p++) holders[e->sequences[i].pages[p]]++;
    for (int i = 0; cache && i < cache->count; i++) {
        const prefix_entry *entry = &cache->entry[i];
        for (int p = 0; p < CEIL_DIV(entry->length, PAGE_TOKENS); p++) holders[entry->pages[p]]++;
        if (entry->snapshot == SNAPSHOT_NONE) continue;
        ck_assert(!taken[entry->snapshot]);
        taken[entry->snapshot] = true;
    }
    for (int page = 0; page < e->pages.count; page++) unheld += holders[page] == 0;
    const bool balanced = memcmp(holders, e->pages.holders, e->pages.count * sizeof *holders) == 0;
    free(holders);
    ck_assert(balanced && unheld == e->pages.free_count);
}

static inline void run_to_the_end(rig r) {
    while (sluice_engine_step(r.engine)) continue;
    check_books(r);
}

enum { REPLY_TOKENS = 2 };

static inline record ask(rig r, const token_run *run) {
    record heard = {0};
    submit_run(r, &heard, run, REPLY_TOKENS);
    run_to_the_end(r);
    ck_assert_msg(heard.count > 0, "%s", heard.result.error.message);
    return heard;
}

static inline bool same_bits(const record *a, const record *b) {
    for (int i = 0; i < a->count; i++)
        if (a->logprobs[i] != b->logprobs[i]) return false;
    return same_tokens(a, b) && a->logprobs[0] < 0;
}

/* The tokens that `cached` did not read, once its reply has proved to be that of an engine with no cache. */
static inline int ask_both(rig cached, rig plain, const token_run *run) {
    const record got = ask(cached, run), expected = ask(plain, run);
    ck_assert(same_bits(&got, &expected));
    ck_assert_int_eq(expected.cached, 0);
    return got.cached;
}

/* ---- An agent: a user's message now and then, and otherwise a call and its result in each turn. */

enum { AGENT_TURNS = 20, AGENT_CONTEXT = 1024 };

typedef struct {
    sluice_message message[2 * AGENT_TURNS + 1];
    char text[2 * AGENT_TURNS + 1][96];
    size_t count;
    sluice_history history;
} conversation;

static inline sluice_message *say(conversation *c, sluice_role role, const char *text) {
    char *copy = c->text[c->count];
    snprintf(copy, sizeof *c->text, "%s", text);
    c->message[c->count] =
        (sluice_message){.size = sizeof(sluice_message), .role = role, .text = {copy, strlen(copy)}};
    return &c->message[c->count++];
}

static inline void take_turn(conversation *c, int turn) {
    static const sluice_call call = {.name = "ls"};
    const bool from_user = turn % 7 == 0;
    if (turn == 0) {
        say(c, SLUICE_ROLE_SYSTEM, "Be brief.");
    } else {
        sluice_message *m = say(c, SLUICE_ROLE_ASSISTANT, from_user ? "Done." : "");
        m->reasoning = (sluice_text){"Hmm...", 1 + turn % 5};
        m->calls = &call;
        m->call_count = !from_user;
    }
    say(c, from_user ? SLUICE_ROLE_USER : SLUICE_ROLE_TOOL, from_user ? "Go on." : "a.c");
}

/* Also gives where each message starts, and then the open turn. */
static inline token_run render(rig r, const conversation *c, int starts[]) {
    sluice_error err;
    sluice_prompt *prompt;
    const sluice_chat chat = {
        .size = sizeof chat, .messages = c->message, .message_count = c->count, .history = c->history};
    ASSERT_OK(sluice_prompt_from_chat(&prompt, r.model, &chat, &err));
    token_run run = {.count = (int)sluice_prompt_length(prompt)};
    memcpy(run.id, sluice_prompt_tokens(prompt), run.count * sizeof *run.id);
    for (size_t i = 0; i <= c->count; i++) starts[i] = (int)prompt->rendered.boundaries[i];
    sluice_prompt_free(prompt);
    return run;
}

static inline record ask_chat(rig r, const conversation *c) {
    sluice_error err;
    sluice_prompt *prompt;
    const sluice_chat chat = {
        .size = sizeof chat, .messages = c->message, .message_count = c->count, .history = c->history};
    ASSERT_OK(sluice_prompt_from_chat(&prompt, r.model, &chat, &err));
    record heard = {0};
    submit_prompt(r, &heard, prompt, REPLY_TOKENS);
    sluice_prompt_free(prompt);
    run_to_the_end(r);
    return heard;
}

/* Asks, and checks that reading began no earlier than the first message that differs from `*before`. */
static inline record ask_next(rig r, const conversation *c, token_run *before) {
    int starts[COUNT_OF(c->message) + 1] = {0}, same = 0, changed = 0;
    const token_run now = render(r, c, starts);
    while (same < MIN_OF(now.count, before->count) && now.id[same] == before->id[same]) same++;
    for (size_t i = 0; i <= c->count && starts[i] <= same; i++) changed = starts[i];
    const record heard = ask_chat(r, c);
    ck_assert_msg(
        heard.cached >= changed && heard.cached <= same,
        "with %zu messages, %d tokens were cached, and the first change is at %d, in a message at %d",
        c->count, heard.cached, same, changed);
    *before = now;
    return heard;
}

#endif

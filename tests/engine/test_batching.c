/* Everything at once: requests that join and leave, drafts, paused prompts, streaming and too few pages. */
#include "engine/draft_fixture.h"

enum { CONTEXT = 3 * PAGE_TOKENS, REQUESTS = 9, PARALLEL = 6 };

typedef struct {
    int prompt_tokens, reply_tokens;
    sluice_sampling sampling;
    record alone, heard;
    uint64_t id;
} user;

/* Most replies cross into a new page, later than admission looks ahead. The prompts begin alike. */
static void make_users(int index, user users[REQUESTS]) {
    const rig r =
        rig_for_case(index, false, (sluice_engine_options){.context = CONTEXT, .draft = SLUICE_DRAFT_OFF});
    for (int i = 0; i < REQUESTS; i++) {
        user *u = &users[i];
        *u = (user){.prompt_tokens = i % 4 == 3 ? i : (1 + i / 7) * PAGE_TOKENS - 40 + i,
                    .reply_tokens = 46,
                    .sampling = sampling_at((float)(i % 2), i)};
        u->sampling.presence_penalty = i % 3 ? 0 : -2;
        sluice_prompt *prompt = random_prompt(r, u->prompt_tokens, i % 2);
        u->alone = answer_scored(r, prompt, u->sampling, u->reply_tokens);
        sluice_prompt_free(prompt);
    }
    rig_close(r);
}

/* As the plan does where a context for each request would not fit. */
static void shrink_pages(sluice_engine *e, int count) {
    sluice_error err;
    const page_pool old = e->pages;
    page_pool_close(&e->pages);
    ASSERT_OK(page_pool_open(&e->pages, count, &err));
    e->pages.reclaim = old.reclaim;
    e->pages.reclaim_context = old.reclaim_context;
}

typedef struct {
    int drafts_in_pauses, shared_checks, suspensions;
} events;

static void meddle(sluice_engine *e, user *users, uint64_t *random, events *seen) {
    const scheduler *s = &e->scheduler;
    int drafting = 0;
    for (request *const *r = s->running; r < s->running + PARALLEL; r++) {
        if (!*r) continue;
        plant_drafts(*r, &users[(*r)->id - 1].alone, (int)random_below(random, MAX_MTP_DRAFTS + 2));
        drafting += (*r)->sequence->draft_count > 0;
    }
    seen->shared_checks += drafting > 1;
    seen->drafts_in_pauses += drafting > 0 && s->prompts.paused_at;
    seen->suspensions += s->queue.first && s->queue.first->reported_position >= 0;
}

START_TEST(a_reply_depends_on_nothing_around_it) {
    const int index = _i % 2;
    const bool streamed = _i / 2 % 2, few_pages = _i / 4;
    static user users[REQUESTS];
    make_users(index, users);
    const sluice_engine_options options = {.context = CONTEXT,
                                           .parallel = PARALLEL,
                                           .draft = (_i + 3) % (MAX_MTP_DRAFTS + 1),
                                           .prefix_cache = _i % 3 == 0};
    const rig r = rig_for_case(index, streamed, options);
    scheduler *s = &r.engine->scheduler;
    s->shared_slice_seconds = s->lone_slice_seconds = 0;
    if (few_pages) {
        shrink_pages(r.engine, CONTEXT / PAGE_TOKENS + options.prefix_cache);
        s->admission_tokens = 0;
    }

    uint64_t random = _i;
    events seen = {0};
    user *leaver = &users[4];
    for (int joined = 0; joined < REQUESTS || sluice_engine_describe(r.engine)->requests_running;) {
        if (joined < REQUESTS && (joined < 2 || random_below(&random, 5) == 0)) {
            user *u = &users[joined];
            sluice_prompt *prompt = random_prompt(r, u->prompt_tokens, joined++ % 2);
            u->id = submit_scored(r, &u->heard, prompt, u->sampling, u->reply_tokens);
            sluice_prompt_free(prompt);
        }
        if (s->prompts.paused_at && leaver->heard.prompt_events > 0) sluice_cancel(r.engine, leaver->id);
        sluice_engine_step(r.engine);
        meddle(r.engine, users, &random, &seen);
    }
    while (sluice_engine_step(r.engine)) meddle(r.engine, users, &random, &seen);

    for (user *u = users; u < users + REQUESTS; u++) {
        ck_assert_int_eq(u->heard.done, 1);
        if (u == leaver) u->alone.count = u->heard.count;
        ck_assert_msg(same_bits(&u->heard, &u->alone), "request %d: %s", (int)(u - users),
                      u->heard.result.error.message);
    }
    ck_assert((seen.suspensions > 0) == few_pages);
    if (options.draft > 0 && !few_pages) ck_assert(seen.drafts_in_pauses > 0 && seen.shared_checks > 0);
    if (!options.prefix_cache) ck_assert_int_eq(r.engine->pages.free_count, r.engine->pages.count);
    rig_close(r);
}
END_TEST

START_TEST(a_cancelled_prompt_ends_at_the_next_pause) {
    const rig r =
        rig_for_case(_i / 2, _i % 2, (sluice_engine_options){.context = CONTEXT, .prefix_cache = true});
    sluice_prompt *prompt = random_prompt(r, 90, 1), *opening = random_prompt(r, 30, 1);
    const sluice_sampling greedy = sampling_at(0, 0);
    const rig fresh = rig_for_case(_i / 2, false, (sluice_engine_options){.context = CONTEXT});
    sluice_prompt *same = random_prompt(fresh, 90, 1);
    const record expected = answer_scored(fresh, same, greedy, 3);

    answer_scored(r, opening, greedy, 1);
    r.engine->scheduler.lone_slice_seconds = 0;
    record cancelled = {0};
    const uint64_t id = submit_scored(r, &cancelled, prompt, greedy, 3);
    for (int i = 0; i < 2; i++) sluice_engine_step(r.engine);
    ck_assert_int_eq(r.engine->scheduler.prompts.paused_at, 2);
    sluice_cancel(r.engine, id);
    ck_assert(!sluice_engine_step(r.engine) && cancelled.done && cancelled.prompt_read == 29);

    const record again = answer_scored(r, prompt, greedy, 3);
    ck_assert(again.cached == 29 && same_bits(&again, &expected));
    sluice_prompt_free(prompt);
    sluice_prompt_free(opening);
    sluice_prompt_free(same);
    rig_close(fresh);
    rig_close(r);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("batching");
    TCase *tests = tcase_create("batching");
    tcase_set_timeout(tests, 900);
    tcase_add_loop_test(tests, a_reply_depends_on_nothing_around_it, 0, 4 * FAMILIES);
    tcase_add_loop_test(tests, a_cancelled_prompt_ends_at_the_next_pause, 0, 2 * FAMILIES);
    suite_add_tcase(suite, tests);
    return suite;
}

#include "engine/prefix_fixture.h"

static rig open_cached(test_path path, int context, int parallel, uint64_t ram_bytes) {
    return rig_open_with(path, (sluice_engine_options){.context = context,
                                                       .parallel = parallel,
                                                       .prefix_cache = true,
                                                       .cache_ram_bytes = ram_bytes});
}

START_TEST(the_same_prompt_again_reads_only_its_last_token) {
    static const int lengths[] = {1, 2, 20, PAGE_TOKENS + 1, 300};
    const rig r = open_cached(narrow_model(_i), 320, 1, 0);
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        const token_run run = random_run(lengths[i], i);
        const record first = ask(r, &run), second = ask(r, &run);
        ck_assert(first.cached == 0 && second.cached == run.count - 1 && same_bits(&first, &second));
    }
    rig_close(r);
}
END_TEST

/* On either side of a page's end. The first branch shares a partly filled page with the second. */
START_TEST(a_prefix_of_any_length_resumes_to_the_same_bits_and_stays_as_it_was) {
    const rig r = open_cached(narrow_model(_i), 96, 1, 0), plain = rig_open(narrow_model(_i), 96, 1);
    for (int length = PAGE_TOKENS - 3; length <= PAGE_TOKENS + 2; length++) {
        const token_run trunk = random_run(length + 1, length), left = branch(&trunk, length, 9, 1),
                        right = branch(&trunk, length, 6, 2), further = branch(&left, left.count, 3, 3);
        ask(r, &trunk);
        ck_assert_int_eq(ask(r, &left).cached, length);
        ck_assert_int_eq(ask_both(r, plain, &right), length);
        ck_assert_int_eq(ask_both(r, plain, &further), left.count - 1);
    }
    rig_close(r);
    rig_close(plain);
}
END_TEST

/* Decode steps may round differently, so what they computed must not stand in for a prefill. */
START_TEST(a_reply_is_read_again_as_part_of_the_next_prompt) {
    const rig r = open_cached(narrow_model(_i), 64, 1, 0);
    token_run run = random_run(10, 1);
    record heard = {0};
    submit_run(r, &heard, &run, 8);
    run_to_the_end(r);
    for (int i = 0; i < heard.count; i++) run.id[run.count++] = heard.tokens[i];
    ck_assert_int_eq(ask(r, &run).cached, 9);
    rig_close(r);
}
END_TEST

/* Every other loop clears the reasoning whenever the user speaks, which changes turns long past. */
START_TEST(an_agent_reads_only_from_the_first_message_that_changed) {
    const test_path path = narrow_model(_i % FAMILIES);
    const rig r = open_cached(path, AGENT_CONTEXT, 1, ram_for_snapshots(6));
    conversation c = {.history = _i / FAMILIES ? SLUICE_HISTORY_CLEAR : SLUICE_HISTORY_KEEP};
    token_run before = {0};
    record last;
    for (int turn = 0; turn < AGENT_TURNS; turn++) {
        take_turn(&c, turn);
        last = ask_next(r, &c, &before);
        const token_run unrelated = random_run(4, turn);
        ask(r, &unrelated);
    }
    const rig plain = rig_open(path, AGENT_CONTEXT, 1);
    const record expected = ask_chat(plain, &c);
    ck_assert(same_bits(&last, &expected));
    rig_close(plain);

    /* A client may replay the last turn in its own way. */
    c.message[c.count - 2].reasoning.size = 0;
    ask_next(r, &c, &before);
    c.message[c.count - 2].text = (sluice_text){"Here.", 5};
    ask_next(r, &c, &before);
    rig_close(r);
}
END_TEST

START_TEST(a_first_prompt_is_cut_after_its_preamble_and_around_its_question) {
    static const char *const lengthy =
        "0123456789 9876543210 0123456789 9876543210 0123456789 9876543210 0123456789";
    const rig r = open_cached(narrow_model(_i), AGENT_CONTEXT, 1, 0);
    conversation c = {.history = SLUICE_HISTORY_CLEAR};
    static const sluice_role roles[] = {SLUICE_ROLE_SYSTEM, SLUICE_ROLE_USER,      SLUICE_ROLE_ASSISTANT,
                                        SLUICE_ROLE_USER,   SLUICE_ROLE_ASSISTANT, SLUICE_ROLE_TOOL};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        say(&c, roles[i], lengthy)->reasoning = (sluice_text){"Hm.", 3};
    token_run before = {0};
    ask_next(r, &c, &before);
    say(&c, SLUICE_ROLE_USER, "And now?");
    ask_next(r, &c, &before);
    for (int kept = 3; kept >= 1; kept -= 2) {
        c.count = kept;
        say(&c, SLUICE_ROLE_USER, "Something else.");
        ask_next(r, &c, &before);
    }
    rig_close(r);
}
END_TEST

START_TEST(a_long_prompt_resumes_near_a_change_and_then_at_it) {
    const rig r = open_cached(narrow_model(FLASH), 640, 1, 0);
    const int interval = r.engine->prefixes.interval, fork = interval + 2 * PAGE_TOKENS;
    const token_run first = random_run(fork + 80, 1), second = branch(&first, fork + 5, 80, 2),
                    third = branch(&first, fork + 3, 10, 3);
    ck_assert_int_eq(ask(r, &first).prompt_events, 4); /* the start, two steps, and the last token */
    ck_assert_int_eq(ask(r, &second).cached, interval);
    ck_assert_int_eq(ask(r, &third).cached, fork);
    rig_close(r);
}
END_TEST

/* With the least room that is allowed. */
START_TEST(titles_do_not_displace_a_long_chat_but_a_new_chat_does_in_time) {
    const rig r = open_cached(narrow_model(_i), 320, 1, ram_for_snapshots(2));
    const token_run chat = random_run(300, 1);
    ask(r, &chat);
    for (int i = 0; i < 8; i++) {
        const token_run title = random_run(8, 10 + i);
        ask(r, &title);
    }
    ck_assert_int_eq(ask(r, &chat).cached, chat.count - 1);

    const token_run brief[] = {random_run(12, 2), random_run(12, 3)};
    for (int i = 0; i < 16; i++) ask(r, &brief[i % 2]);
    for (int i = 0; i < 2; i++) ck_assert_int_eq(ask(r, &brief[i]).cached, brief[i].count - 1);
    rig_close(r);
}
END_TEST

/* Beside another request, so that steps end where no snapshot is due. */
START_TEST(a_cancelled_prompt_resumes_where_it_stopped) {
    const rig r = open_cached(narrow_model(_i), 256, 2, 0), plain = rig_open(narrow_model(_i), 256, 1);
    const token_run run = random_run(200, 1), other = random_run(180, 2);
    record stopped = {.cancel_at = 1}, beside = {.cancel_after = 1};
    submit_run(r, &stopped, &run, REPLY_TOKENS);
    submit_run(r, &beside, &other, REPLY_TOKENS);
    run_to_the_end(r);
    ck_assert(stopped.result.error.status == SLUICE_E_CANCELLED &&
              beside.result.error.status == SLUICE_E_CANCELLED);
    ck_assert(stopped.prompt_read > 0 && stopped.prompt_read < run.count - 1);
    ck_assert_int_eq(ask_both(r, plain, &run), stopped.prompt_read);
    ck_assert_int_eq(ask(r, &other).cached, other.count - 1);
    rig_close(r);
    rig_close(plain);
}
END_TEST

/* The NaN comes in prefill, then with the last token, when the rest has already been kept. */
START_TEST(nothing_that_a_faulted_request_computed_is_kept) {
    enum { POISONED = 300, GOOD = 6 };
    const test_path path = write_tiny(_i);
    poison_embedding(path, POISONED);
    const rig r = open_cached(path, 64, 1, 0), plain = rig_open(path, 64, 1);
    const token_run good = random_run(GOOD + 1, 1);
    token_run bad = branch(&good, GOOD, 5, 2);
    ask(r, &good);
    for (int at = bad.count - 3; at < bad.count; at += 2) {
        token_run run = bad;
        run.id[at] = POISONED;
        for (int tries = 0; tries < 2; tries++) {
            record heard = {0};
            submit_run(r, &heard, &run, REPLY_TOKENS);
            run_to_the_end(r);
            ck_assert(heard.result.error.status == SLUICE_E_NUMERIC && heard.cached == GOOD);
        }
    }
    ck_assert_int_eq(ask_both(r, plain, &bad), GOOD);
    rig_close(r);
    rig_close(plain);
}
END_TEST

START_TEST(the_cap_on_ram_holds_or_is_refused) {
    sluice_error err;
    const uint64_t cap = ram_for_snapshots(3) + 1;
    const rig r = open_cached(narrow_model(FLASH), 64, 1, cap);
    const token_run run = random_run(5, 1);
    ask(r, &run);
    const sluice_engine_info *info = sluice_engine_describe(r.engine);
    ck_assert(info->snapshots == 3 && info->snapshots_used == 1 && info->pages_used == 1 &&
              info->cache_ram_bytes <= cap);

    sluice_engine *refused;
    const sluice_engine_options options = {
        .size = sizeof options, .prefix_cache = true, .cache_ram_bytes = cap / 2};
    ASSERT_FAILS(sluice_engine_open(&refused, r.model, &options, &err), SLUICE_E_MEMORY, "raise the cap");
    rig_close(r);
}
END_TEST

/* Prompts branch from one another at random, and come, go and are cancelled at any step. The pool has only
 * the one spare page that resuming needs, so entries are lost all the time. The later loops have a directory,
 * and stream their experts.
 */
START_TEST(no_history_changes_a_reply_or_leaks_a_page) {
    enum { CONTEXT = 3 * PAGE_TOKENS, PARALLEL = 2, REQUESTS = 36 };
    const test_path path = narrow_model(_i % FAMILIES), folder = scratch_path(_i % FAMILIES ? "a" : "b");
    const rig plain = rig_open(path, CONTEXT, 1),
              r = rig_open_with(
                  path, (sluice_engine_options){
                            .context = CONTEXT,
                            .parallel = PARALLEL,
                            .prefix_cache = true,
                            .cache_ram_bytes = _i % FAMILIES == FLASH ? ram_for_snapshots(5) : 0,
                            .cache_dir = _i / FAMILIES ? folder.text : NULL,
                            .streaming = _i / FAMILIES ? SLUICE_STREAMING_ALWAYS : SLUICE_STREAMING_AUTO});
    int32_t hidden[64], hidden_count = 0;
    while (r.engine->pages.free_count > PARALLEL * CONTEXT / PAGE_TOKENS + 1)
        hidden[hidden_count++] = page_take(&r.engine->pages);

    token_run *runs = calloc(REQUESTS, sizeof *runs);
    record *heard = calloc(REQUESTS, sizeof *heard);
    uint64_t random = (uint64_t)_i;
    for (int i = 0; i < REQUESTS; i++) {
        const int back = 1 + (int)random_below(&random, 5);
        const token_run *base = &runs[MAX_OF(i - back, 0)];
        const int whole = base->count, some = (int)random_below(&random, whole + 1);
        int kept = random_below(&random, 4) ? whole : some;
        if (kept > CONTEXT - 50) kept = some / 2;
        runs[i] = branch(base, kept, (kept == 0) + (int)random_below(&random, 45), random_next(&random));
        heard[i].cancel_at = random_below(&random, 6) ? 0 : 1 + (int)random_below(&random, runs[i].count);
        submit_run(r, &heard[i], &runs[i], REPLY_TOKENS);
        for (uint32_t steps = random_below(&random, 6); steps > 0; steps--) sluice_engine_step(r.engine);
    }
    while (sluice_engine_step(r.engine)) continue;
    while (hidden_count > 0) page_release(&r.engine->pages, hidden[--hidden_count]);
    check_books(r);

    int resumed = 0;
    for (int i = 0; i < REQUESTS; i++) {
        resumed += heard[i].cached > 0;
        if (heard[i].cancel_at) continue;
        const record expected = ask(plain, &runs[i]);
        ck_assert_msg(same_bits(&heard[i], &expected), "request %d differs: %s", i,
                      heard[i].result.error.message);
    }
    ck_assert_int_ge(resumed, REQUESTS / 4);
    for (int i = 0; i < r.engine->pages.count; i++) ck_assert_int_ne(page_take(&r.engine->pages), PAGE_NONE);
    ck_assert_int_eq(r.engine->prefixes.cache->count, 0);
    free(runs);
    free(heard);
    rig_close(r);
    rig_close(plain);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("prefix cache");
    TCase *tests = tcase_create("prefix cache");
    tcase_set_timeout(tests, 300);
    tcase_add_loop_test(tests, the_same_prompt_again_reads_only_its_last_token, 0, FAMILIES);
    tcase_add_loop_test(tests, a_prefix_of_any_length_resumes_to_the_same_bits_and_stays_as_it_was, 0,
                        FAMILIES);
    tcase_add_loop_test(tests, a_reply_is_read_again_as_part_of_the_next_prompt, 0, FAMILIES);
    tcase_add_loop_test(tests, an_agent_reads_only_from_the_first_message_that_changed, 0, 2 * FAMILIES);
    tcase_add_loop_test(tests, a_first_prompt_is_cut_after_its_preamble_and_around_its_question, 0, FAMILIES);
    tcase_add_test(tests, a_long_prompt_resumes_near_a_change_and_then_at_it);
    tcase_add_loop_test(tests, titles_do_not_displace_a_long_chat_but_a_new_chat_does_in_time, 0, FAMILIES);
    tcase_add_loop_test(tests, a_cancelled_prompt_resumes_where_it_stopped, 0, FAMILIES);
    tcase_add_loop_test(tests, nothing_that_a_faulted_request_computed_is_kept, 0, FAMILIES);
    tcase_add_test(tests, the_cap_on_ram_holds_or_is_refused);
    TCase *property = tcase_create("property");
    tcase_set_timeout(property, 300);
    tcase_add_loop_test(property, no_history_changes_a_reply_or_leaks_a_page, 0, 2 * FAMILIES);
    suite_add_tcase(suite, property);
    suite_add_tcase(suite, tests);
    return suite;
}

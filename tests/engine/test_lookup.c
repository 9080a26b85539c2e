/* Prompt lookup, against a search of every position. */
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/random.h"
#include "engine/lookup.h"
#include "support/harness.h"

static int match_at(const int32_t *tokens, int length, int source) {
    int match = 0;
    while (match < MIN_OF(source, LONGEST_MATCH) && tokens[source - 1 - match] == tokens[length - 1 - match])
        match++;
    return match < SHORTEST_MATCH ? 0 : match;
}

/* Random tokens, and runs that are copied from earlier ones. */
static void write_text(int32_t *tokens, int count, int vocab, uint64_t *random) {
    for (int i = 0, source = -1; i < count; i++) {
        if (i > 0 && random_below(random, 20) == 0) source = source < 0 ? (int)random_below(random, i) : -1;
        tokens[i] = source < 0 ? (int32_t)random_below(random, vocab) : tokens[source++];
    }
}

START_TEST(it_finds_the_longest_then_the_latest_match_and_stays_with_one_that_holds) {
    enum { COUNT = 200 };
    sluice_error err;
    lookup l;
    ASSERT_OK(lookup_open(&l, COUNT, &err));
    uint64_t random = 1;
    for (int run = 0; run < 50; run++) {
        int32_t tokens[COUNT];
        write_text(tokens, COUNT, 6 + run, &random);
        lookup_reset(&l);
        for (int length = 1 + run; length <= COUNT; length += 1 + (int)random_below(&random, 3)) {
            while (l.match > 0 && l.length < length) lookup_follow(&l, tokens);
            int best = l.match > 0 ? l.source : 0;
            for (int source = length - 1; source > 0; source--)
                if (match_at(tokens, length, source) > match_at(tokens, length, best)) best = source;
            lookup_search(&l, tokens, length);
            ck_assert(l.match == match_at(tokens, length, best) && (l.match == 0 || l.source == best));
        }
    }
    lookup_close(&l);
}
END_TEST

START_TEST(a_loop_is_copied_past_the_end) {
    sluice_error err;
    const int32_t tokens[] = {9, 1, 2, 1, 2, 1};
    int32_t drafts[5] = {0};
    lookup l;
    ASSERT_OK(lookup_open(&l, COUNT_OF(tokens), &err));
    lookup_search(&l, tokens, COUNT_OF(tokens));
    lookup_copy(&l, tokens, drafts, COUNT_OF(drafts));
    ck_assert(memcmp(drafts, (int32_t[]){2, 1, 2, 1, 2}, sizeof drafts) == 0);
    lookup_close(&l);
}
END_TEST

/* The text has so few words that every short chain is full. */
START_TEST(a_long_prompt_is_indexed_by_parts_and_an_early_passage_is_found) {
    enum { PROMPT = 250000, PASSAGE = 1000, QUOTED = 24 };
    sluice_error err;
    int32_t *tokens = calloc(PROMPT, sizeof *tokens);
    uint64_t random = 2;
    for (int i = 0; i < PROMPT; i++)
        tokens[i] = i < PROMPT - QUOTED ? (int32_t)random_below(&random, 6) : tokens[i - PROMPT + PASSAGE];
    lookup l;
    ASSERT_OK(lookup_open(&l, PROMPT, &err));
    for (int searches = 1; l.indexed < PROMPT; searches++) {
        l.match = 0;
        lookup_search(&l, tokens, PROMPT);
        ck_assert_int_eq(l.indexed, MIN_OF(searches * INDEXED_AT_ONCE, PROMPT));
    }
    ck_assert(l.source == PASSAGE && l.match >= QUOTED);
    lookup_close(&l);
    free(tokens);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("lookup");
    TCase *tests = tcase_create("lookup");
    tcase_set_timeout(tests, 300);
    tcase_add_test(tests, it_finds_the_longest_then_the_latest_match_and_stays_with_one_that_holds);
    tcase_add_test(tests, a_loop_is_copied_past_the_end);
    tcase_add_test(tests, a_long_prompt_is_indexed_by_parts_and_an_early_passage_is_found);
    suite_add_tcase(suite, tests);
    return suite;
}

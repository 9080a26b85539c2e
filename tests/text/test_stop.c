#include "base/arith.h"
#include "base/random.h"
#include "support/harness.h"
#include "text/stop.h"

START_TEST(a_partial_match_is_held_until_it_is_decided) {
    sluice_error err;
    stop_matcher *m;
    const span stops[] = {span_of(""), span_of("END")};
    ASSERT_OK(stop_open(&m, stops, 2, &err));
    buffer out = {0};
    size_t index = 0;
    ck_assert(!stop_push(m, span_of("xE"), &out, &index));
    ck_assert_str_eq(buffer_span(&out).data, "x");
    ck_assert(!stop_push(m, span_of("NEN"), &out, &index));
    ck_assert_str_eq(buffer_span(&out).data, "xEN");
    ck_assert(stop_push(m, span_of("D and more"), &out, &index));
    ck_assert_str_eq(buffer_span(&out).data, "xEN");
    ck_assert_uint_eq(index, 1);
    buffer_free(&out);
    stop_close(m);
}
END_TEST

static span random_word(uint64_t *seed, char *storage, size_t size) {
    for (size_t i = 0; i < size; i++) storage[i] = "aab"[random_below(seed, 3)];
    return (span){storage, size};
}

/* The length of the text before the match that ends first. */
static size_t plain_search(span text, const span *stops, size_t count) {
    for (size_t end = 1; end <= text.size; end++)
        for (size_t start = 0; start < end; start++)
            for (size_t i = 0; i < count; i++)
                if (span_equal((span){text.data + start, end - start}, stops[i])) return start;
    return text.size;
}

START_TEST(any_split_agrees_with_a_plain_search) {
    sluice_error err;
    uint64_t seed = 1;
    for (int round = 0; round < 3000; round++) {
        char storage[4][32];
        span stops[3];
        for (int i = 0; i < 3; i++) stops[i] = random_word(&seed, storage[i], 3 + random_below(&seed, 6));
        const span text = random_word(&seed, storage[3], random_below(&seed, 32));
        stop_matcher *m;
        ASSERT_OK(stop_open(&m, stops, 3, &err));
        buffer out = {0};
        bool found = false;
        size_t index = 0;
        for (size_t at = 0, size; at < text.size && !found; at += size) {
            size = random_below(&seed, (uint32_t)(text.size - at) + 1);
            found = stop_push(m, (span){text.data + at, size}, &out, &index);
        }
        stop_flush(m, &out);
        ck_assert(span_equal(buffer_span(&out), (span){text.data, plain_search(text, stops, 3)}));
        ck_assert(found == (out.size < text.size));
        ck_assert(!found || span_equal(stops[index], (span){text.data + out.size, stops[index].size}));
        buffer_free(&out);
        stop_close(m);
    }
}
END_TEST

START_TEST(unusable_strings_are_refused) {
    sluice_error err;
    stop_matcher *m;
    static const char long_string[STOP_MAX_BYTES + 1];
    span stops[STOP_MAX_STRINGS + 1] = {span_of("a"), span_of("\xf0\x9f")};
    ASSERT_FAILS(stop_open(&m, stops, 2, &err), SLUICE_E_ARGUMENT, "stop string 1: invalid UTF-8");
    ASSERT_FAILS(stop_open(&m, stops, COUNT_OF(stops), &err), SLUICE_E_ARGUMENT, "65 stop strings");
    stops[0] = (span){long_string, sizeof long_string};
    ASSERT_FAILS(stop_open(&m, stops, 1, &err), SLUICE_E_ARGUMENT, "4097 bytes");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("stop");
    TCase *tests = tcase_create("stop");
    tcase_set_timeout(tests, 60);
    tcase_add_test(tests, a_partial_match_is_held_until_it_is_decided);
    tcase_add_test(tests, any_split_agrees_with_a_plain_search);
    tcase_add_test(tests, unusable_strings_are_refused);
    suite_add_tcase(suite, tests);
    return suite;
}

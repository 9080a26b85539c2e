#include "base/arith.h"
#include "base/random.h"
#include "base/utf8.h"
#include "support/harness.h"

START_TEST(every_character_reads_back) {
    buffer text = {0};
    for (uint32_t c = 0; c <= 0x10ffff; c++) utf8_append(&text, c);
    ck_assert_uint_eq(utf8_valid_size(buffer_span(&text)), text.size);
    size_t offset = 0, wrong = 0;
    for (uint32_t c = 0; c <= 0x10ffff; c++)
        wrong +=
            utf8_next(buffer_span(&text), &offset) != (c >= 0xd800 && c <= 0xdfff ? UTF8_REPLACEMENT : c);
    ck_assert(wrong == 0 && offset == text.size);
    buffer_free(&text);
}
END_TEST

START_TEST(malformed_sequences_are_found) {
    const char *const texts[] = {"é\x80",         "é\xc0\xaf",     "é\xe0\x9f\xbf",     "é\xf0\x8f\xbf\xbf",
                                 "é\xed\xa0\x80", "é\xf0\x9f\x98", "é\xf4\x90\x80\x80", "é\xf5\x80\x80\x80",
                                 "é\xe2\x82 ",    "é\xff"};
    sluice_error err;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        ASSERT_FAILS(utf8_check(span_of(texts[i]), &err), SLUICE_E_ARGUMENT, "at byte 2");
}
END_TEST

START_TEST(a_stream_holds_half_a_character) {
    utf8_stream stream = {0};
    buffer out = {0};
    utf8_stream_push(&stream, span_of("a\xf0\x9f"), &out);
    ck_assert_str_eq(buffer_span(&out).data, "a");
    utf8_stream_push(&stream, span_of("\x98\x80\xf0\x9fz\xe2"), &out);
    ck_assert_str_eq(buffer_span(&out).data, "a😀\ufffdz");
    utf8_stream_flush(&stream, &out);
    ck_assert_str_eq(buffer_span(&out).data, "a😀\ufffdz\ufffd");
    buffer_free(&out);
}
END_TEST

START_TEST(a_stream_is_always_valid_and_ignores_splits) {
    static const char alphabet[] = "a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe1\xed\xf0\xf1\xf4\xff";
    uint64_t seed = 1;
    char bytes[20000];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = alphabet[random_below(&seed, sizeof alphabet - 1)];
    const span text = {bytes, sizeof bytes};
    buffer whole = {0}, streamed = {0};
    for (size_t at = 0; at < text.size;) utf8_append(&whole, utf8_next(text, &at));
    utf8_stream stream = {0};
    for (size_t at = 0, size; at < text.size; at += size) {
        const size_t before = streamed.size;
        size = random_below(&seed, 6);
        size = MIN_OF(size, text.size - at);
        utf8_stream_push(&stream, (span){bytes + at, size}, &streamed);
        ck_assert_int_eq(utf8_check(span_after(buffer_span(&streamed), before), NULL), SLUICE_OK);
    }
    utf8_stream_flush(&stream, &streamed);
    ck_assert(span_equal(buffer_span(&streamed), buffer_span(&whole)));
    buffer_free(&whole);
    buffer_free(&streamed);
}
END_TEST

START_TEST(a_buffer_remembers_a_lost_write) {
    sluice_error err;
    buffer b = {0};
    buffer_append_string(&b, "kept");
    buffer_append(&b, (span){"", SIZE_MAX - 2});
    buffer_append_string(&b, " and ignored");
    ck_assert_str_eq(buffer_span(&b).data, "kept");
    ASSERT_FAILS(buffer_status(&b, &err), SLUICE_E_MEMORY, "out of memory");
    buffer_free(&b);
}
END_TEST

START_TEST(an_excerpt_is_short_and_printable) {
    const utf8_excerpt odd = utf8_excerpt_of((span){"a\0\x1b\xc2\x9b\xff\xc3\xa9", 8});
    ck_assert_str_eq(odd.text, "a?\?\?\ufffdé");
    buffer text = {0};
    for (int i = 0; i < 100; i++) {
        utf8_append(&text, i < _i ? 'a' : 0x1f600);
        const utf8_excerpt excerpt = utf8_excerpt_of(buffer_span(&text));
        const span kept = {excerpt.text, span_find(span_of(excerpt.text), "...")};
        ck_assert(utf8_valid_size(kept) == kept.size && memcmp(kept.data, text.data, kept.size) == 0);
        ck_assert_str_eq(excerpt.text + kept.size, kept.size < text.size ? "..." : "");
    }
    buffer_free(&text);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("utf8");
    TCase *tests = tcase_create("utf8");
    tcase_set_timeout(tests, 60);
    tcase_add_test(tests, every_character_reads_back);
    tcase_add_test(tests, malformed_sequences_are_found);
    tcase_add_test(tests, a_stream_holds_half_a_character);
    tcase_add_test(tests, a_stream_is_always_valid_and_ignores_splits);
    tcase_add_loop_test(tests, an_excerpt_is_short_and_printable, 0, 4);
    tcase_add_test(tests, a_buffer_remembers_a_lost_write);
    suite_add_tcase(suite, tests);
    return suite;
}

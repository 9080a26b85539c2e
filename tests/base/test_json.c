#include "base/arith.h"
#include "base/json.h"
#include "support/harness.h"

/* The second column is json.dumps(json.loads(first), ensure_ascii=False), except for halves of pairs. */
static const char *const rewritten[][2] = {
    {" {\"b\":1,\"a\":[true,null,{}],\"b\":[]} ", "{\"b\": [], \"a\": [true, null, {}]}"},
    {"null", "null"},
    {"[-0,-0.0,1.50,1E0,1e2,1e15,1e16,0.0001,0.00001,1e-999]",
     "[0, -0.0, 1.5, 1.0, 100.0, 1000000000000000.0, 1e+16, 0.0001, 1e-05, 0.0]"},
    {"[5.6843418860808015e-14,5e-324,1.7976931348623157e308]",
     "[5.684341886080802e-14, 5e-324, 1.7976931348623157e+308]"},
    {"[9223372036854775807,9223372036854775808,-9223372036854775809]",
     "[9223372036854775807, 9223372036854775808, -9223372036854775809]"},
    {"123456789012345678901234567890", "123456789012345678901234567890"},
    {"123456789012345678901234567890E0", "1.2345678901234568e+29"},
    {"\"\\u00e9\\/\\u0000\\u001f\\b\\\"\\\\\"", "\"é/\\u0000\\u001f\\b\\\"\\\\\""},
    {"\"\\ud83d\\ude00 \\ud836\\udc00 \\ud83d\\u0041 \\ude00\"", "\"😀 \U0001d800 \ufffdA \ufffd\""},
};

START_TEST(values_are_written_as_python_writes_them) {
    sluice_error err;
    json_object *value;
    ASSERT_OK(json_parse(span_of(rewritten[_i][0]), &value, &err));
    buffer text = {0};
    json_write(&text, value);
    ck_assert_str_eq(buffer_span(&text).data, rewritten[_i][1]);
    buffer_free(&text);
    json_object_put(value);
}
END_TEST

static const char *const refused[][2] = {
    {"", "at byte 0"},
    {"[NaN]", "at byte 1"},
    {"-Infinity", "malformed number"},
    {"[1e999]", "too large"},
    {"{'a':1}", "at byte 1"},
    {"True", "at byte 0"},
    {"007", "malformed number"},
    {"1.", "malformed number"},
    {"[1-2]", "at byte 2"},
    {"[1,2,3,]", "at byte 7"},
    {"[1,2", "at byte 4"},
    {"{} {}", "at byte 3"},
    {"[1] // note", "at byte 4"},
    {"\"a\nb\"", "control character"},
    {"\"\\x41\"", "malformed escape"},
    {"\"\\u12", "malformed escape"},
    {"\"abc", "ends inside a string"},
    {"\"\xff\"", "invalid UTF-8"},
    {"{\"a\\u0000b\" : 1}", "a key"},
};

START_TEST(malformed_text_is_refused_with_its_offset) {
    sluice_error err;
    json_object *value;
    ASSERT_FAILS(json_parse(span_of(refused[_i][0]), &value, &err), SLUICE_E_ARGUMENT, refused[_i][1]);
    ck_assert_ptr_null(value);
}
END_TEST

START_TEST(depth_is_limited) {
    sluice_error err;
    char text[2 * (JSON_MAX_DEPTH + 1)];
    for (size_t i = 0; i < sizeof text; i++) text[i] = i < sizeof text / 2 ? '[' : ']';
    json_object *value;
    ASSERT_FAILS(json_parse((span){text, sizeof text}, &value, &err), SLUICE_E_ARGUMENT,
                 "more than 128 deep");
    ASSERT_OK(json_parse((span){text + 1, sizeof text - 2}, &value, &err));
    json_object_put(value);
}
END_TEST

static buffer array_of(const char *element, size_t count) {
    buffer text = {0};
    for (size_t i = 0; i < count; i++) {
        buffer_append_byte(&text, i ? ',' : '[');
        buffer_append_string(&text, element);
    }
    buffer_append_byte(&text, ']');
    return text;
}

START_TEST(counts_are_limited) {
    static const struct {
        const char *element;
        size_t most;
    } cases[] = {
        {"{}", JSON_MAX_CONTAINERS - 1}, {"[]", JSON_MAX_CONTAINERS - 1}, {"\"\\\"[,\"", JSON_MAX_VALUES}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        sluice_error err;
        json_object *value;
        buffer most = array_of(cases[i].element, cases[i].most),
               more = array_of(cases[i].element, cases[i].most + 1);
        ASSERT_OK(json_check_counts(buffer_span(&most), &err));
        ASSERT_FAILS(json_parse(buffer_span(&more), &value, &err), SLUICE_E_ARGUMENT,
                     "limits are 2097152 and 262144");
        buffer_free(&most);
        buffer_free(&more);
    }
}
END_TEST

START_TEST(an_integer_is_never_clamped) {
    sluice_error err;
    json_object *value;
    ASSERT_OK(
        json_parse(span_of("{\"fits\":-9223372036854775808,\"long\":9223372036854775808}"), &value, &err));
    ck_assert(json_object_is_type(json_member(value, "fits"), json_type_int));
    ck_assert(json_object_is_type(json_member(value, "long"), json_type_double));
    json_object_put(value);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("json");
    TCase *tests = tcase_create("json");
    tcase_add_loop_test(tests, values_are_written_as_python_writes_them, 0, COUNT_OF(rewritten));
    tcase_add_loop_test(tests, malformed_text_is_refused_with_its_offset, 0, COUNT_OF(refused));
    tcase_add_test(tests, depth_is_limited);
    tcase_add_test(tests, counts_are_limited);
    tcase_add_test(tests, an_integer_is_never_clamped);
    suite_add_tcase(suite, tests);
    return suite;
}

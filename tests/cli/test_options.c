#include "cli/options.h"
#include "support/harness.h"

START_TEST(sizes_are_read_as_people_type_them) {
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"0", 0},
                 {"4096", 4096},
                 {"7B", 7},
                 {"1k", 1024},
                 {"512M", 512ULL << 20},
                 {"24G", 24ULL << 30},
                 {"24g", 24ULL << 30},
                 {"24GB", 24ULL << 30},
                 {"24GiB", 24ULL << 30},
                 {"24 gib", 24ULL << 30},
                 {".5G", 1ULL << 29},
                 {"1.5T", 3ULL << 39}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        sluice_error wanted;
        uint64_t bytes = 1;
        ck_assert_msg(parse_size(&(option){.target = &bytes}, cases[i].text, &wanted), "%s", cases[i].text);
        ck_assert_uint_eq(bytes, cases[i].bytes);
    }
}
END_TEST

START_TEST(anything_else_is_not_a_size) {
    static const char *const cases[] = {"",    "G",    ".",      "-1G",  "+1G", " 1G",
                                        "1G ", "1 ",   "1.5",    "1e3",  "0x1", "inf",
                                        "1Gi", "1GBs", "1.2.3G", "1,5G", "24X", "99999999T"};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        sluice_error wanted;
        uint64_t bytes;
        ck_assert_msg(!parse_size(&(option){.target = &bytes}, cases[i], &wanted), "'%s' was taken",
                      cases[i]);
    }
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("options");
    TCase *tests = tcase_create("sizes");
    tcase_add_test(tests, sizes_are_read_as_people_type_them);
    tcase_add_test(tests, anything_else_is_not_a_size);
    suite_add_tcase(suite, tests);
    return suite;
}

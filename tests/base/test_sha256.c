#include <string.h>

#include "base/arith.h"
#include "base/sha256.h"
#include "support/harness.h"

/* Runs of "a", on both sides of each length at which the padding takes another block. */
static const struct {
    size_t size;
    sha256_hash hash;
} cases[] = {
    {0, {{0xe3b0c442, 0x98fc1c14, 0x9afbf4c8, 0x996fb924, 0x27ae41e4, 0x649b934c, 0xa495991b, 0x7852b855}}},
    {55, {{0x9f4390f8, 0xd30c2dd9, 0x2ec9f095, 0xb65e2b9a, 0xe9b0a925, 0xa5258e24, 0x1c9f1e91, 0x0f734318}}},
    {56, {{0xb35439a4, 0xac6f0948, 0xb6d6f9e3, 0xc6af0f5f, 0x590ce20f, 0x1bde7090, 0xef797068, 0x6ec6738a}}},
    {63, {{0x7d3e74a0, 0x5d7db15b, 0xce4ad9ec, 0x0658ea98, 0xe3f06eee, 0xcf16b4c6, 0xfff2da45, 0x7ddc2f34}}},
    {64, {{0xffe054fe, 0x7ae0cb6d, 0xc65c3af9, 0xb61d5209, 0xf439851d, 0xb43d0ba5, 0x997337df, 0x154668eb}}},
    {1000,
     {{0x41edece4, 0x2d63e8d9, 0xbf515a9b, 0xa6932e1c, 0x20cbc9f5, 0xa5d13464, 0x5adb5db1, 0xb9737ea3}}},
};

START_TEST(hashes_are_those_of_sha256sum) {
    char text[1000];
    memset(text, 'a', sizeof text);
    const sha256_hash hash = sha256(text, cases[_i].size);
    ck_assert_mem_eq(&hash, &cases[_i].hash, sizeof hash);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("sha256");
    TCase *tests = tcase_create("sha256");
    tcase_add_loop_test(tests, hashes_are_those_of_sha256sum, 0, COUNT_OF(cases));
    suite_add_tcase(suite, tests);
    return suite;
}

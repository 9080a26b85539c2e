/* harness.h - what every C test program shares. A program defines test_suite(); main() is here. */
#ifndef SLUICE_TESTS_HARNESS_H
#define SLUICE_TESTS_HARNESS_H

#include <check.h>

#include "base/error.h"

Suite *test_suite(void);

/* Ends the program as skipped, saying why. Call it from test_suite(). */
__attribute__((noreturn)) void skip_program(const char *reason);

typedef struct {
    char text[1024];
} test_path;

/* A path under the repository's root. SLUICE_SOURCE_DIR names the root for a copied binary. */
test_path source_path(const char *relative);

/* A path in a folder that is removed when the program ends. */
test_path scratch_path(const char *name);

/* For calls that take `&err`, a local sluice_error. */
#define ASSERT_OK(call) ck_assert_msg((call) == SLUICE_OK, "%s: %s", #call, err.message)
#define ASSERT_FAILS(call, code, text)                                                                       \
    do {                                                                                                     \
        ck_assert_int_eq((call), (code));                                                                    \
        ck_assert_msg(strstr(err.message, (text)) != NULL, "\"%s\" lacks \"%s\"", err.message, (text));      \
    } while (0)

#endif

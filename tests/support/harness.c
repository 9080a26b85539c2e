#include "support/harness.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_SKIPPED = 77 };

static char scratch[512];

static test_path join(const char *folder, const char *name) {
    test_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text) abort();
    return path;
}

test_path source_path(const char *relative) {
    const char *root = getenv("SLUICE_SOURCE_DIR");
    return join(root ? root : SOURCE_DIR, relative);
}

test_path scratch_path(const char *name) {
    return join(scratch, name);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch(void) {
    nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

void skip_program(const char *reason) {
    printf("SKIPPED: %s\n", reason);
    remove_scratch();
    exit(EXIT_SKIPPED);
}

int main(void) {
    const char *temporary = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/sluice-test-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(scratch)) {
        perror(scratch);
        return EXIT_FAILURE;
    }
    setenv("CK_DEFAULT_TIMEOUT", "600", 0); /* a guard against hangs, not a measure of speed */
    SRunner *runner = srunner_create(test_suite());
    srunner_run_all(runner, CK_ENV);
    const int passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    remove_scratch();
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}

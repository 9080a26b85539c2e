/* entry.c - libFuzzer's entry points, and the scratch folder that lasts as long as the program. */
#include <stdio.h>
#include <stdlib.h>

#include "fuzz/fuzz.h"

static fuzz_path scratch;
static const char *seed_folder;

fuzz_path fuzz_scratch_path(const char *name) {
    return fuzz_join(scratch.text, name);
}

static void remove_scratch(void) {
    remove_tree(scratch.text);
}

static void write_seed(span seed) {
    static int count;
    char name[32];
    snprintf(name, sizeof name, "seed-%02d", count++);
    write_whole_file(fuzz_join(seed_folder, name).text, seed);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    const char *temporary = getenv("TMPDIR");
    scratch = fuzz_join(temporary ? temporary : "/tmp", "sluice-fuzz-XXXXXX");
    REQUIRE(mkdtemp(scratch.text) && atexit(remove_scratch) == 0);
    fuzz_setup();
    for (int i = 1; i < *argc; i++)
        if (strncmp((*argv)[i], "--seeds=", strlen("--seeds=")) == 0)
            seed_folder = (*argv)[i] + strlen("--seeds=");
    if (seed_folder) fuzz_seeds(write_seed);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_one((span){(const char *)data, size});
    return 0;
}

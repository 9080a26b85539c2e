/* replay.c - runs a fuzz target without libFuzzer: on the files that are named, or else on its seeds. */
#include <stdlib.h>

#include "fuzz/fuzz.h"

int main(int argc, char **argv) {
    LLVMFuzzerInitialize(&argc, &argv);
    if (argc == 1) fuzz_seeds(fuzz_one);
    for (int i = 1; i < argc; i++) {
        buffer input = read_whole_file(argv[i]);
        fuzz_one(buffer_span(&input));
        buffer_free(&input);
    }
    return EXIT_SUCCESS;
}

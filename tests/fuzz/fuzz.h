/* fuzz.h - what the fuzz targets share. A target defines the three functions below, and aborts when the code
 * under test breaks a promise. Everything here runs on one thread. */
#ifndef SLUICE_TESTS_FUZZ_FUZZ_H
#define SLUICE_TESTS_FUZZ_FUZZ_H

#include <stdint.h>

#include "base/arith.h"
#include "base/buffer.h"

/* ---- A target */

void fuzz_setup(void);

/* Gives `add` the inputs that a run starts from. */
typedef void seed_sink(span seed);
void fuzz_seeds(seed_sink *add);

void fuzz_one(span input);

/* ---- libFuzzer's entry points. With --seeds=FOLDER, the first also writes the seeds there. */

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* ---- Promises */

_Noreturn void fuzz_fail(const char *file, int line, const char *what, const char *detail);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition, ""))

/* For calls that take `&err`, a local sluice_error. */
#define REQUIRE_OK(call) ((call) == SLUICE_OK ? (void)0 : fuzz_fail(__FILE__, __LINE__, #call, err.message))

bool is_utf8(span text);

/* Whether it is JSON, even if past json_parse()'s own limits. */
bool is_json(span text);

/* ---- Taking an input apart. One that has run out gives zeros. */

uint32_t take_number(span *input, size_t bytes);

/* What precedes the first `separator`, or everything. The separator is taken too. */
span take_until(span *input, const char *separator);

/* ---- Seeds and files */

/* Appends JSON in which ' stands for ". */
void append_quoted(buffer *out, const char *json);

typedef struct {
    char text[1024];
} fuzz_path;

fuzz_path fuzz_join(const char *folder, const char *name);

/* Under the repository's root. SLUICE_SOURCE_DIR names the root for a copied binary. */
fuzz_path fuzz_source_path(const char *relative);

/* In a folder that is removed when the program ends. */
fuzz_path fuzz_scratch_path(const char *name);

void write_whole_file(const char *path, span bytes);
buffer read_whole_file(const char *path);

/* Removes a file, or a folder with all that it holds. */
void remove_tree(const char *path);

#endif

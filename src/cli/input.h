/* input.h - text from an argument, a file or standard input.
 *
 * A file is read as its author meant it: a byte order mark is dropped, UTF-16 that has one is converted,
 * and if every line ends in CRLF, or every line in CR, lines end in LF. What is then not UTF-8 is refused.
 * An argument is taken as it is, for the tokenizer to check. */
#ifndef SLUICE_CLI_INPUT_H
#define SLUICE_CLI_INPUT_H

#include "cli/options.h"

typedef struct {
    char *data; /* terminated, with no other zero byte; the caller frees it, also after a failure */
    size_t size;
    const char *origin; /* for messages */
} input;

/* A path of "-" is standard input. */
bool input_read(input *in, const char *path, sluice_error *err);

/* Puts the input's origin in front of the library's complaint about its contents. Returns false. */
bool input_blame(const input *in, sluice_error *err);

/* ---- The prompt of a command. With neither field, it comes on standard input. */

typedef struct {
    const char *text, *path;
} prompt_source;

#define PROMPT_OPTIONS(source)                                                                               \
    TEXT_OPTION('p', "prompt", "TEXT", &(source)->text, "the text"),                                         \
        TEXT_OPTION('f', "file", "FILE", &(source)->path,                                                    \
                    "read the text from a file; by default, standard input")

/* What is wrong with how the options were used, or NULL. */
const char *prompt_source_misuse(const prompt_source *source);

bool prompt_source_read(const prompt_source *source, input *in, sluice_error *err);

#endif

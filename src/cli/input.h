/* input.h - text from an argument, a file or standard input.
 *
 * A file is read as its author meant it: a byte order mark is dropped, UTF-16 that has one is converted,
 * and if every line ends in CRLF, or every line in CR, lines end in LF. What is then not UTF-8 is refused.
 * An argument is taken as it is, for the tokenizer to check. Main thread only. */
#ifndef SLUICE_CLI_INPUT_H
#define SLUICE_CLI_INPUT_H

#include "base/buffer.h"
#include "cli/options.h"

/* Some fifty times what the longest context holds. It stops a model or an endless pipe given by mistake. */
enum { MAX_INPUT_MIB = 256 };

typedef struct {
    buffer text;        /* with no zero byte; the caller frees it, also after a failure */
    const char *origin; /* for messages */
} input;

/* A path of "-" is standard input. */
bool input_read(input *in, const char *path, sluice_error *err);

/* Likewise, for a file that is not text: its bytes are left as they are. */
bool input_read_bytes(input *in, const char *path, sluice_error *err);

/* Puts the input's origin in front of the library's complaint about its contents. Returns false. */
bool input_blame(const input *in, sluice_error *err);

/* ---- The prompt of a command: each -p and -f in their order, then what is piped to standard input.
 *
 * Beside -p or -f, the command before ours in a shell's pipeline is waited for, however slow. Any other pipe
 * may be one that a script has merely left open. So its first byte gets a few seconds, after which the
 * command says so and goes on. Text that comes later is a failure. */

typedef struct {
    struct {
        const char *text, *path; /* one of them */
    } part[MAX_LIST];
    size_t count;
    bool watching_stdin; /* it stayed open and silent, and was left out */
} prompt_source;

option_parser parse_prompt_text, parse_prompt_file; /* prompt_source */

#define PROMPT_OPTIONS(source)                                                                               \
    {OPTION_OF('p', "prompt", "TEXT", "the text; may be repeated, and piped input follows it",               \
               parse_prompt_text, source)},                                                                  \
    {                                                                                                        \
        OPTION_OF('f', "file", "FILE",                                                                       \
                  "read text from a file, or with - from standard input; may be repeated",                   \
                  parse_prompt_file, source)                                                                 \
    }

/* What is wrong with how the options were used, or NULL. */
const char *prompt_source_misuse(const prompt_source *source);

/* As a `message`, the parts have a blank line between them, and the newline that ends a file is dropped.
 * Otherwise nothing is added or dropped. */
bool prompt_source_read(prompt_source *source, bool message, input *in, sluice_error *err);

/* False if text has come on standard input since it was left out. It never waits. */
bool prompt_source_is_whole(prompt_source *source, sluice_error *err);

#endif

#include "text/words.h"

#include <stdint.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* The classes are spelled out so as to equal those of Oniguruma, which the vendor's tokenizer uses.
 * PCRE2's \s also takes U+180E, and the PCRE2 in stable distributions stops at Unicode 14: the ranges
 * are the letters and numbers of Unicode 15 and 16. */
#define SPACE "\\t-\\r\\x{85}\\p{Z}"
#define LETTER                                                                                               \
    "\\p{L}\\x{1c89}-\\x{1c8a}\\x{a7cb}-\\x{a7cd}\\x{a7da}-\\x{a7dc}\\x{105c0}-\\x{105f3}"                   \
    "\\x{10d4a}-\\x{10d65}\\x{10d6f}-\\x{10d85}\\x{10ec2}-\\x{10ec4}\\x{1123f}-\\x{11240}"                   \
    "\\x{11380}-\\x{11389}\\x{1138b}\\x{1138e}\\x{11390}-\\x{113b5}\\x{113b7}\\x{113d1}\\x{113d3}"           \
    "\\x{11bc0}-\\x{11be0}\\x{11f02}\\x{11f04}-\\x{11f10}\\x{11f12}-\\x{11f33}\\x{1342f}"                    \
    "\\x{13441}-\\x{13446}\\x{13460}-\\x{143fa}\\x{16100}-\\x{1611d}\\x{16d40}-\\x{16d6c}\\x{18cff}"         \
    "\\x{1b132}\\x{1b155}\\x{1df25}-\\x{1df2a}\\x{1e030}-\\x{1e06d}\\x{1e4d0}-\\x{1e4eb}"                    \
    "\\x{1e5d0}-\\x{1e5ed}\\x{1e5f0}\\x{2b739}\\x{2ebf0}-\\x{2ee5d}\\x{31350}-\\x{323af}"
#define NUMBER                                                                                               \
    "\\p{N}\\x{10d40}-\\x{10d49}\\x{116d0}-\\x{116e3}\\x{11bf0}-\\x{11bf9}\\x{11f50}-\\x{11f59}"             \
    "\\x{16130}-\\x{16139}\\x{16d70}-\\x{16d79}\\x{1ccf0}-\\x{1ccf9}\\x{1d2c0}-\\x{1d2d3}"                   \
    "\\x{1e4f0}-\\x{1e4f9}\\x{1e5f1}-\\x{1e5fa}"

/* Some alternative matches at every character. Only single characters repeat, so matching needs no
 * stack, and a run is walked a bounded number of times. */
static const char expression[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
                                 "|[^\\r\\n" LETTER NUMBER "]?[" LETTER "]+"
                                 "|[" NUMBER "]{1,3}"
                                 "| ?[^" SPACE LETTER NUMBER "]+[\\r\\n]*"
                                 "|[" SPACE "]*[\\r\\n]+"
                                 "|[" SPACE "]+(?![^" SPACE "])"
                                 "|[" SPACE "]+";

struct word_pattern {
    pcre2_code *code;
    pcre2_match_context *limits;
};

static sluice_status pcre2_failure(int code, sluice_error *err) {
    PCRE2_UCHAR message[128] = "";
    pcre2_get_error_message(code, message, sizeof message);
    const bool memory = code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED;
    return FAIL(err, memory ? SLUICE_E_MEMORY : SLUICE_E_UNSUPPORTED,
                "the pre-tokenizer failed: PCRE2 says \"%s\"", (const char *)message);
}

sluice_status word_pattern_open(word_pattern **out, sluice_error *err) {
    *out = NULL;
    word_pattern *pattern = calloc(1, sizeof *pattern);
    if (!pattern) return pcre2_failure(PCRE2_ERROR_NOMEMORY, err);
    int code = 0;
    PCRE2_SIZE offset;
    pattern->code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED,
                                  &code, &offset, NULL);
    pattern->limits = pcre2_match_context_create(NULL);
    if (!pattern->code || !pattern->limits) {
        if (pattern->code) code = PCRE2_ERROR_NOMEMORY;
        word_pattern_close(pattern);
        return pcre2_failure(code, err);
    }
    /* The default limit counts each step back through a long run of spaces. */
    pcre2_set_match_limit(pattern->limits, UINT32_MAX);
    /* Where there is no JIT, or executable memory is denied, the interpreter gives the same words. */
    (void)pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE);
    *out = pattern;
    return SLUICE_OK;
}

void word_pattern_close(word_pattern *pattern) {
    if (!pattern) return;
    pcre2_code_free(pattern->code);
    pcre2_match_context_free(pattern->limits);
    free(pattern);
}

sluice_status word_pattern_split(const word_pattern *pattern, span text, word_visitor visit, void *context,
                                 sluice_error *err) {
    if (text.size == 0) return SLUICE_OK;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match) return pcre2_failure(PCRE2_ERROR_NOMEMORY, err);
    sluice_status status = SLUICE_OK;
    while (text.size && status == SLUICE_OK) {
        /* Left to check UTF-8 itself, PCRE2 would read the whole remaining text for every word. */
        const int code = pcre2_match(pattern->code, (PCRE2_SPTR)text.data, text.size, 0, PCRE2_NO_UTF_CHECK,
                                     match, pattern->limits);
        if (code < 0) {
            status = pcre2_failure(code, err);
            break;
        }
        const span word = {text.data, pcre2_get_ovector_pointer(match)[1]};
        status = visit(context, word, err);
        text = span_after(text, word.size);
    }
    pcre2_match_data_free(match);
    return status;
}

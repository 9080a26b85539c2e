#include "text/pretokenizer.h"

#include <stdint.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

struct pretokenizer {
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

sluice_status pretokenizer_open(pretokenizer **out, const char *expression, sluice_error *err) {
    *out = NULL;
    pretokenizer *pre = calloc(1, sizeof *pre);
    if (!pre) return pcre2_failure(PCRE2_ERROR_NOMEMORY, err);
    int code = 0;
    PCRE2_SIZE offset;
    pre->code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED,
                              &code, &offset, NULL);
    pre->limits = pcre2_match_context_create(NULL);
    if (!pre->code || !pre->limits) {
        if (pre->code) code = PCRE2_ERROR_NOMEMORY;
        pretokenizer_close(pre);
        return pcre2_failure(code, err);
    }
    /* The default limit counts each step back through a long run of spaces. */
    pcre2_set_match_limit(pre->limits, UINT32_MAX);
    /* Where there is no JIT, or executable memory is denied, the interpreter gives the same words. */
    (void)pcre2_jit_compile(pre->code, PCRE2_JIT_COMPLETE);
    *out = pre;
    return SLUICE_OK;
}

void pretokenizer_close(pretokenizer *pre) {
    if (!pre) return;
    pcre2_code_free(pre->code);
    pcre2_match_context_free(pre->limits);
    free(pre);
}

sluice_status pretokenizer_split(const pretokenizer *pre, span text, word_visitor visit, void *context,
                                 sluice_error *err) {
    if (text.size == 0) return SLUICE_OK;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match) return pcre2_failure(PCRE2_ERROR_NOMEMORY, err);
    sluice_status status = SLUICE_OK;
    while (text.size && status == SLUICE_OK) {
        /* Left to check UTF-8 itself, PCRE2 would read the whole remaining text for every word. */
        const int code = pcre2_match(pre->code, (PCRE2_SPTR)text.data, text.size, 0, PCRE2_NO_UTF_CHECK,
                                     match, pre->limits);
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

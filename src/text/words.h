/* words.h - the pre-tokenizer: GLM's regular expression, which cuts text into the words that byte-pair
 * encoding never crosses. The only user of PCRE2. An open pattern may be used by any thread. */
#ifndef SLUICE_TEXT_WORDS_H
#define SLUICE_TEXT_WORDS_H

#include "base/buffer.h"

typedef struct word_pattern word_pattern;
typedef sluice_status (*word_visitor)(void *context, span word, sluice_error *err);

sluice_status word_pattern_open(word_pattern **out, sluice_error *err);
void word_pattern_close(word_pattern *pattern);

/* Visits the words of `text`, which the caller has checked to be UTF-8. Together they are the whole text. */
sluice_status word_pattern_split(const word_pattern *pattern, span text, word_visitor visit, void *context,
                                 sluice_error *err);

#endif

/* regex.h - a pattern's syntax tree, between regex.c, which parses it, and nfa.c, which makes its DFA.
 * It is in a builder's scratch memory, and belongs to that thread. */
#ifndef SLUICE_TEXT_GRAMMAR_REGEX_H
#define SLUICE_TEXT_GRAMMAR_REGEX_H

#include "text/grammar/dfa.h"

typedef enum { RE_SET, RE_BEGIN, RE_END, RE_SEQUENCE, RE_CHOICE, RE_REPEAT, RE_MATCH } regex_kind;

typedef LIST(char_range) char_set;

typedef struct regex {
    regex_kind kind;
    struct regex *last_child, *previous; /* children are listed backwards, as the NFA is built */
    uint32_t min, max;                   /* of a repeat */
    char_set set;
    bool negated;
    bool *holds; /* [interval_count], for a set */
} regex;

/* The strings in which it finds a match. */
const dfa *regex_to_dfa(builder *b, regex *r);

#endif

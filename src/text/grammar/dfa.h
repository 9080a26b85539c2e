/* dfa.h - sets of strings, as deterministic automata over code points: patterns, formats and their
 * intersections. A DFA never changes once made, so any thread may read it. */
#ifndef SLUICE_TEXT_GRAMMAR_DFA_H
#define SLUICE_TEXT_GRAMMAR_DFA_H

#include "text/grammar/builder.h"

enum { LAST_CHARACTER = 0x10ffff, FIRST_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, LAST_SURROGATE = 0xdfff };
enum { DFA_DEAD = 0, DFA_START = 1, DFA_MAX_STATES = 20000 };

static inline uint32_t join_surrogates(uint32_t high, uint32_t low) {
    return 0x10000 + ((high - FIRST_SURROGATE) << 10) + (low - LOW_SURROGATE);
}

/* A length with no bound, or of a string that does not exist. Sums of two lengths fit in 32 bits. */
enum { ENDLESS = INT32_MAX };

typedef struct {
    uint32_t first, last;
} char_range;

/* Code points are cut into intervals whose members all behave alike. A transition that could never lead to
 * acceptance goes to DFA_DEAD, as do all of the surrogates'. */
typedef struct {
    uint32_t state_count, interval_count;
    const uint32_t *starts; /* [interval_count], ascending from 0 */
    uint8_t ascii[128];     /* the interval of each */
    uint16_t *next;         /* [state_count][interval_count] */
    uint32_t *shortest;     /* [state_count]: characters to acceptance, so 0 in a state that accepts */
    bool *takes_all;        /* [state_count]: it accepts whatever follows */
    bool only_ascii;
} dfa;

uint32_t dfa_search(const dfa *d, uint32_t character);

static inline uint32_t dfa_interval(const dfa *d, uint32_t character) {
    return character < 128 ? d->ascii[character] : dfa_search(d, character);
}

static inline uint16_t dfa_next(const dfa *d, uint32_t state, uint32_t interval) {
    return d->next[(size_t)state * d->interval_count + interval];
}

bool dfa_accepts(const dfa *d, span text);

/* The strings in which an ECMA-262 pattern finds a match. In regex.c. */
const dfa *dfa_from_pattern(builder *b, span pattern);

/* For these two, NULL stands for all strings. */
const dfa *dfa_intersect(builder *b, const dfa *x, const dfa *y);
const dfa *dfa_subtract(builder *b, const dfa *x, const dfa *y);

/* [at_least + 1][state_count]: in row k, the length of the shortest way to acceptance that has k or more
 * characters. With it, a pattern and both bounds on a length leave no dead end. */
const uint32_t *dfa_lengths(builder *b, const dfa *d, uint32_t at_least);

/* ---- Making a DFA, a state at a time. State 0 is there from the start. */

typedef struct {
    dfa *made;
    LIST(uint32_t) cuts;
    LIST(uint16_t) next;
    LIST(bool) accepts;
} dfa_draft;

/* Fixes the intervals, once `cuts` holds their starts in any order. */
void dfa_begin(builder *b, dfa_draft *draft);

/* Adds a state, after its transitions have been pushed. */
void dfa_add_state(builder *b, dfa_draft *draft, bool accepts);
const dfa *dfa_finish(builder *b, dfa_draft *draft);

/* ---- Formats, in formats.c */

enum { FORMAT_COUNT = 12 };

typedef struct {
    const dfa *strings[FORMAT_COUNT];
} format_set;

void formats_build(builder *b, format_set *formats);

/* NULL for a name that JSON Schema does not define, which is an annotation. May lower `*max_length`. */
const dfa *format_named(builder *b, const format_set *formats, span name, uint32_t *max_length);

#endif

/* A pattern becomes a syntax tree, then Thompson's NFA, then a DFA by the subset construction. The dialect is
 * ECMA-262's with the u flag, less what a DFA cannot do. */
#include <ctype.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"
#include "text/grammar/dfa.h"

enum { MAX_GROUP_DEPTH = 64 };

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

/* ---- Parsing */

typedef struct {
    builder *b;
    span text;
    size_t at;
    int depth;
} parser;

static bool take(parser *p, const char *word) {
    const size_t size = strlen(word);
    if (p->text.size - p->at < size || memcmp(p->text.data + p->at, word, size) != 0) return false;
    p->at += size;
    return true;
}

static int peek(const parser *p) {
    return p->at < p->text.size ? (uint8_t)p->text.data[p->at] : -1;
}

static _Noreturn void refuse(const parser *p, const char *what) {
    builder_refuse(p->b, "%s, at byte %zu of the pattern", what, p->at);
}

static uint32_t take_character(parser *p) {
    if (peek(p) < 0) refuse(p, "it ends too soon");
    return utf8_next(p->text, &p->at);
}

static regex *new_regex(parser *p, regex_kind kind) {
    regex *r = SCRATCH(p->b, regex, 1);
    r->kind = kind;
    return r;
}

static regex *adopt(regex *parent, regex *child) {
    child->previous = parent->last_child;
    parent->last_child = child;
    return parent;
}

static uint32_t take_hex(parser *p, int digits) {
    uint32_t value = 0;
    for (int i = 0; i < digits; i++, p->at++) {
        if (!isxdigit(peek(p))) refuse(p, "a malformed escape");
        value = 16 * value + (uint32_t)(isdigit(peek(p)) ? peek(p) - '0' : (peek(p) | 32) - 'a' + 10);
    }
    return value;
}

static uint32_t take_unicode_escape(parser *p) {
    if (take(p, "{")) {
        uint32_t value = 0;
        do value = 16 * value + take_hex(p, 1);
        while (value <= LAST_CHARACTER && !take(p, "}"));
        if (value > LAST_CHARACTER) refuse(p, "a malformed escape");
        return value;
    }
    const uint32_t high = take_hex(p, 4);
    const size_t after = p->at;
    if (high >= FIRST_SURROGATE && high < LOW_SURROGATE && take(p, "\\u") && peek(p) != '{') {
        const uint32_t low = take_hex(p, 4);
        if (low >= LOW_SURROGATE && low <= LAST_SURROGATE)
            return 0x10000 + ((high - FIRST_SURROGATE) << 10) + (low - LOW_SURROGATE);
    }
    p->at = after;
    return high;
}

/* Reads \d, \s, \w or a complement of one, if that is next. */
static bool take_class_escape(parser *p, char_set *set) {
    static const struct {
        const char *name, *complement;
        char_range ranges[11]; /* ascending, then zeros */
    } classes[] = {
        {"\\d", "\\D", {{'0', '9'}}},
        {"\\w", "\\W", {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
        {"\\s",
         "\\S",
         {{9, 13},
          {32, 32},
          {0xa0, 0xa0},
          {0x1680, 0x1680},
          {0x2000, 0x200a},
          {0x2028, 0x2029},
          {0x202f, 0x202f},
          {0x205f, 0x205f},
          {0x3000, 0x3000},
          {0xfeff, 0xfeff}}},
    };
    for (size_t i = 0; i < COUNT_OF(classes) && peek(p) == '\\'; i++) {
        const bool complement = take(p, classes[i].complement);
        if (!complement && !take(p, classes[i].name)) continue;
        uint32_t gap = 0;
        for (const char_range *r = classes[i].ranges; r->last; gap = r++->last + 1)
            PUSH(p->b, *set, complement ? (char_range){gap, r->first - 1} : *r);
        if (complement) PUSH(p->b, *set, (char_range){gap, LAST_CHARACTER});
        return true;
    }
    return false;
}

static uint32_t take_literal(parser *p, bool in_brackets) {
    if (!take(p, "\\")) return take_character(p);
    const uint32_t c = take_character(p);
    switch (c) {
    case 't': return '\t';
    case 'n': return '\n';
    case 'v': return '\v';
    case 'f': return '\f';
    case 'r': return '\r';
    case 'x': return take_hex(p, 2);
    case 'u': return take_unicode_escape(p);
    case 'p':
    case 'P': refuse(p, "a Unicode property cannot be enforced; list the characters instead");
    default: break;
    }
    if (c == 'b' && in_brackets) return '\b';
    if (c == '0' && !isdigit(peek(p))) return 0;
    if (c == 'c' && peek(p) < 128 && isalpha(peek(p))) return take_character(p) % 32;
    if (c < 128 && isalnum((int)c))
        refuse(p, "a word boundary, backreference or unknown escape cannot be enforced");
    return c;
}

static void parse_brackets(parser *p, regex *r) {
    r->negated = take(p, "^");
    while (!take(p, "]")) {
        if (take_class_escape(p, &r->set)) continue;
        char_range range;
        range.first = range.last = take_literal(p, true);
        if (take(p, "-")) {
            /* Before the end or a class, a hyphen is itself. */
            if (peek(p) == ']' || take_class_escape(p, &r->set))
                PUSH(p->b, r->set, (char_range){'-', '-'});
            else
                range.last = take_literal(p, true);
        }
        if (range.last < range.first) refuse(p, "a range is out of order");
        PUSH(p->b, r->set, range);
    }
}

static regex *parse_choice(parser *p);

static regex *parse_group(parser *p) {
    if (++p->depth > MAX_GROUP_DEPTH) refuse(p, "groups are nested more than 64 deep");
    regex *r = parse_choice(p);
    if (!take(p, ")")) refuse(p, "a group is not closed");
    p->depth--;
    return r;
}

static void skip_group_prefix(parser *p) {
    if (take(p, "?=") || take(p, "?!") || take(p, "?<=") || take(p, "?<!"))
        refuse(p, "a lookaround cannot be enforced, except for a lookahead just after the first ^");
    if (take(p, "?<") || take(p, "?P<")) {
        while (take_character(p) != '>') builder_spend(p->b, 1);
    } else if (!take(p, "?:") && peek(p) == '?') {
        refuse(p, "flags cannot be enforced");
    }
}

static regex *parse_atom(parser *p) {
    if (take(p, "^")) return new_regex(p, RE_BEGIN);
    if (take(p, "$")) return new_regex(p, RE_END);
    if (take(p, "(")) {
        skip_group_prefix(p);
        return parse_group(p);
    }
    if (peek(p) == '*' || peek(p) == '+' || peek(p) == '?') refuse(p, "there is nothing to repeat");
    regex *r = new_regex(p, RE_SET);
    if (take(p, "[")) {
        parse_brackets(p, r);
    } else if (take(p, ".")) {
        static const char_range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
        for (size_t i = 0; i < COUNT_OF(line_ends); i++) PUSH(p->b, r->set, line_ends[i]);
        r->negated = true;
    } else if (!take_class_escape(p, &r->set)) {
        const uint32_t c = take_literal(p, false);
        PUSH(p->b, r->set, (char_range){c, c});
    }
    return r;
}

static bool take_count(parser *p, uint32_t *count) {
    if (!isdigit(peek(p))) return false;
    for (*count = 0; isdigit(peek(p)); p->at++) {
        if (*count > DFA_MAX_STATES) refuse(p, "a count is too large; use minLength and maxLength");
        *count = 10 * *count + (uint32_t)(peek(p) - '0');
    }
    return true;
}

static bool take_quantifier(parser *p, uint32_t *min, uint32_t *max) {
    *min = peek(p) == '+';
    *max = peek(p) == '?' ? 1 : ENDLESS;
    if (take(p, "*") || take(p, "+") || take(p, "?")) return true;
    const size_t start = p->at;
    if (take(p, "{,")) refuse(p, "dialects differ on {,n}; write {0,n}");
    if (take(p, "{") && take_count(p, min)) {
        if (take(p, ","))
            take_count(p, max);
        else
            *max = *min;
        if (*max < *min) refuse(p, "a count is out of order");
        if (take(p, "}")) return true;
    }
    p->at = start; /* any other brace is itself */
    return false;
}

static regex *parse_sequence(parser *p) {
    regex *sequence = new_regex(p, RE_SEQUENCE);
    while (peek(p) >= 0 && peek(p) != '|' && peek(p) != ')') {
        regex *item = parse_atom(p);
        uint32_t min, max;
        if (take_quantifier(p, &min, &max)) {
            item = adopt(new_regex(p, RE_REPEAT), item);
            item->min = min;
            item->max = max;
            take(p, "?"); /* a lazy repeat matches the same strings */
        }
        adopt(sequence, item);
    }
    return sequence;
}

static regex *parse_choice(parser *p) {
    regex *choice = new_regex(p, RE_CHOICE);
    do adopt(choice, parse_sequence(p));
    while (take(p, "|"));
    return choice;
}

/* ---- The NFA */

typedef struct {
    regex_kind kind; /* RE_CHOICE goes to both `next` and `other` without reading */
    uint32_t next, other, visit;
    const regex *set;
} nfa_state;

typedef struct {
    builder *b;
    LIST(nfa_state) states;
    LIST(regex *) sets;
    uint32_t visit;           /* counts closures, to mark the states that one has seen */
    uint32_t *stack, *subset; /* [states.count] */
    size_t stack_size, subset_size;
} nfa;

enum { NFA_MATCH = 0 };

static uint32_t add_state(nfa *n, regex_kind kind, uint32_t next, uint32_t other, const regex *set) {
    return (uint32_t)PUSH(n->b, n->states, (nfa_state){kind, next, other, 0, set});
}

/* Adds states that match `r` and go on to `next`. Returns the first. */
static uint32_t emit(nfa *n, const regex *r, uint32_t next) {
    builder_spend(n->b, 4);
    uint32_t first = next;
    switch (r->kind) {
    case RE_SEQUENCE:
        for (const regex *item = r->last_child; item; item = item->previous) first = emit(n, item, first);
        return first;
    case RE_CHOICE:
        first = emit(n, r->last_child, next);
        for (const regex *item = r->last_child->previous; item; item = item->previous)
            first = add_state(n, RE_CHOICE, emit(n, item, next), first, NULL);
        return first;
    case RE_REPEAT:
        if (r->max == ENDLESS) {
            first = add_state(n, RE_CHOICE, next, next, NULL);
            const uint32_t body = emit(n, r->last_child, first);
            n->states.at[first].other = body;
        }
        for (uint32_t i = r->min; i < r->max && r->max != ENDLESS; i++)
            first = add_state(n, RE_CHOICE, emit(n, r->last_child, first), next, NULL);
        for (uint32_t i = 0; i < r->min; i++) first = emit(n, r->last_child, first);
        return first;
    default: return add_state(n, r->kind, next, 0, r);
    }
}

static void list_sets(nfa *n, regex *r) {
    if (r->kind == RE_SET) PUSH(n->b, n->sets, r);
    for (regex *child = r->last_child; child; child = child->previous) list_sets(n, child);
}

static void cut_intervals(nfa *n, dfa_draft *draft) {
    bool is_cut[129] = {0}; /* most cuts are these, many times over */
    for (size_t s = 0; s < n->sets.count; s++) {
        const char_set *set = &n->sets.at[s]->set;
        for (size_t i = 0; i < 2 * set->count; i++) {
            const uint32_t cut = i % 2 ? set->at[i / 2].last + 1 : set->at[i / 2].first;
            if (cut >= COUNT_OF(is_cut) || !is_cut[cut]) PUSH(n->b, draft->cuts, cut);
            if (cut < COUNT_OF(is_cut)) is_cut[cut] = true;
        }
    }
    dfa_begin(n->b, draft);
    const dfa *d = draft->made;
    for (size_t s = 0; s < n->sets.count; s++) {
        regex *r = n->sets.at[s];
        r->holds = memset(SCRATCH(n->b, bool, d->interval_count), r->negated, d->interval_count);
        for (size_t i = 0; i < r->set.count; i++) {
            const uint32_t first = dfa_interval(d, r->set.at[i].first);
            const uint32_t count = dfa_interval(d, r->set.at[i].last) - first + 1;
            builder_spend(n->b, 8 + count / 32);
            memset(r->holds + first, !r->negated, count);
        }
    }
}

/* ---- The subset construction */

static void reach(nfa *n, uint32_t state) {
    if (n->states.at[state].visit == n->visit) return;
    n->states.at[state].visit = n->visit;
    n->stack[n->stack_size++] = state;
}

/* Makes `subset` the states, in order, that can be reached from `from` without reading. True if one is the
 * match: a pattern is not anchored, so then the others do not matter. */
static bool close_over(nfa *n, const uint32_t *from, size_t count, bool at_begin, bool at_end) {
    size_t work = 2;
    n->visit++;
    n->subset_size = 0;
    for (size_t i = 0; i < count; i++) reach(n, from[i]);
    for (; n->stack_size; work++) {
        const uint32_t id = n->stack[--n->stack_size];
        const nfa_state *s = &n->states.at[id];
        if (s->kind == RE_CHOICE) reach(n, s->other);
        if (s->kind == RE_CHOICE || (s->kind == RE_BEGIN && at_begin) || (s->kind == RE_END && at_end)) {
            reach(n, s->next);
        } else if (s->kind != RE_BEGIN) {
            size_t place = n->subset_size++;
            for (; place && n->subset[place - 1] > id; place--) n->subset[place] = n->subset[place - 1];
            n->subset[place] = id;
            builder_spend(n->b, (n->subset_size - place) / 4);
        }
    }
    builder_spend(n->b, 2 * work);
    const bool matched = n->subset_size && n->subset[0] == NFA_MATCH;
    if (matched) n->subset_size = 1;
    return matched;
}

/* Where the states of `from` go on reading a character of the interval. Returns how many. */
static size_t move(const nfa *n, span from, uint32_t interval, uint32_t *to) {
    size_t count = 0;
    for (size_t i = 0; i < from.size / sizeof(uint32_t); i++) {
        const nfa_state *s = &n->states.at[((const uint32_t *)from.data)[i]];
        if (s->kind == RE_MATCH || (s->kind == RE_SET && s->set->holds[interval])) to[count++] = s->next;
    }
    return count;
}

static const dfa *determinize(builder *b, regex *r) {
    nfa n = {.b = b};
    add_state(&n, RE_MATCH, NFA_MATCH, 0, NULL);
    const uint32_t start = emit(&n, r, NFA_MATCH);
    dfa_draft draft = {0};
    list_sets(&n, r);
    cut_intervals(&n, &draft);
    n.stack = SCRATCH(b, uint32_t, n.states.count);
    n.subset = SCRATCH(b, uint32_t, n.states.count);
    uint32_t *moved = SCRATCH(b, uint32_t, n.states.count + 1),
             *known = SCRATCH(b, uint32_t, n.states.count + 1);
    close_over(&n, &start, 1, false, false);
    const bool starts_anywhere = n.subset_size > 0;

    /* Only in the first state does ^ hold, so one byte more keeps its key apart from all others. */
    interner subsets = {0};
    builder_intern(b, &subsets, "", 0);
    close_over(&n, &start, 1, true, false);
    memcpy(moved, n.subset, n.subset_size * sizeof *moved);
    builder_intern(b, &subsets, moved, n.subset_size * sizeof *moved + 1);

    size_t known_count = 0, known_target = DFA_DEAD; /* neighbouring intervals often move alike */
    for (size_t state = DFA_START; state < subsets.keys.count; state++) {
        const span from = subsets.keys.at[state];
        const size_t from_count = from.size / sizeof(uint32_t);
        builder_spend(b, (from_count + 2) * draft.made->interval_count / 2);
        for (uint32_t i = 0; i < draft.made->interval_count; i++) {
            size_t count = move(&n, from, i, moved);
            if (starts_anywhere) moved[count++] = start;
            if (count && (count != known_count || memcmp(moved, known, count * sizeof *moved) != 0)) {
                close_over(&n, moved, count, false, false);
                known_target = builder_intern(b, &subsets, n.subset, n.subset_size * sizeof *n.subset);
                known_count = count;
                memcpy(known, moved, count * sizeof *moved);
            }
            PUSH(b, draft.next, count ? (uint16_t)known_target : DFA_DEAD);
        }
        dfa_add_state(b, &draft,
                      close_over(&n, (const uint32_t *)from.data, from_count, state == DFA_START, true));
    }
    return dfa_finish(b, &draft);
}

static const dfa *determinize_anchored(parser *p, regex *r) {
    return determinize(p->b, adopt(adopt(new_regex(p, RE_SEQUENCE), new_regex(p, RE_BEGIN)), r));
}

/* A lookahead at the very start, as zod and pydantic write them, is one more condition on the whole string.
 */
const dfa *dfa_from_pattern(builder *b, span pattern) {
    parser p = {.b = b, .text = pattern};
    const dfa *conditions = NULL;
    builder_spend(b, 8 * pattern.size);
    for (bool anchored = take(&p, "^"); anchored;) {
        if (take(&p, "(?="))
            conditions = dfa_intersect(b, conditions, determinize_anchored(&p, parse_group(&p)));
        else if (take(&p, "(?!"))
            conditions = dfa_subtract(b, conditions, determinize_anchored(&p, parse_group(&p)));
        else
            break;
    }
    if (!conditions) p.at = 0;
    regex *r = conditions ? parse_sequence(&p) : parse_choice(&p);
    if (peek(&p) == '|') refuse(&p, "a lookahead cannot be enforced in one of several alternatives");
    if (peek(&p) >= 0) refuse(&p, "a group is not opened");
    return conditions ? dfa_intersect(b, conditions, determinize_anchored(&p, r)) : determinize(b, r);
}

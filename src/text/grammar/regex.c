/* Parses a pattern. The dialect is ECMA-262's with the u flag, less what a DFA cannot do. */
#include "text/grammar/regex.h"

#include <ctype.h>

#include "base/arith.h"
#include "base/utf8.h"

enum { MAX_GROUP_DEPTH = 64 };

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
        if (low >= LOW_SURROGATE && low <= LAST_SURROGATE) return join_surrogates(high, low);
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

static const dfa *anchored_dfa(parser *p, regex *r) {
    return regex_to_dfa(p->b, adopt(adopt(new_regex(p, RE_SEQUENCE), new_regex(p, RE_BEGIN)), r));
}

/* A lookahead at the very start, as zod and pydantic write them, is one more condition on the whole string.
 */
const dfa *dfa_from_pattern(builder *b, span pattern) {
    parser p = {.b = b, .text = pattern};
    const dfa *conditions = NULL;
    builder_spend(b, 8 * pattern.size);
    for (bool anchored = take(&p, "^"); anchored;) {
        if (take(&p, "(?="))
            conditions = dfa_intersect(b, conditions, anchored_dfa(&p, parse_group(&p)));
        else if (take(&p, "(?!"))
            conditions = dfa_subtract(b, conditions, anchored_dfa(&p, parse_group(&p)));
        else
            break;
    }
    if (!conditions) p.at = 0;
    regex *r = conditions ? parse_sequence(&p) : parse_choice(&p);
    if (peek(&p) == '|') refuse(&p, "a lookahead cannot be enforced in one of several alternatives");
    if (peek(&p) >= 0) refuse(&p, "a group is not opened");
    return conditions ? dfa_intersect(b, conditions, anchored_dfa(&p, r)) : regex_to_dfa(b, r);
}

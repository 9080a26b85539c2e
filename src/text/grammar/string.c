/* Reads text a byte at a time. Bytes are decoded, from UTF-8 or from JSON's escapes, and characters are
 * matched with the shape's literals, pattern and lengths. Part of a character stands for a range of them, and
 * is allowed only if one in that range is. */
#include "base/arith.h"
#include "text/grammar/automaton.h"

/* ---- Characters */

static bool may_name(const cursor *c, uint32_t index) {
    const member *members = c->shape->string.members;
    return !members || (index >= c->member && index <= members[c->member].last_next &&
                        rule_fits(members[index].value, c->depth));
}

void string_begin(cursor *c) {
    const string_shape *s = &c->shape->string;
    c->phase = IN_TEXT;
    c->end = s->literal_count;
    c->state = s->open && may_name(c, s->member_count) ? DFA_START : DFA_DEAD;
}

/* The first of the cursor's literals whose next character is `character` or greater. */
static uint32_t first_literal_from(const cursor *c, uint32_t character) {
    const literal *literals = c->shape->string.literals;
    uint32_t low = c->first, high = c->end;
    while (low < high) {
        const uint32_t middle = (low + high) / 2;
        if (literals[middle].characters[c->count] < (int32_t)character)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool any_literal_allowed(const cursor *c, uint32_t first, uint32_t end) {
    for (uint32_t i = first; i < end; i++)
        if (may_name(c, c->shape->string.literals[i].member)) return true;
    return false;
}

/* Whether any character from `low` to `high` may come next. */
static bool could_take(const cursor *c, uint32_t low, uint32_t high) {
    const string_shape *s = &c->shape->string;
    if (low > high || (low >= FIRST_SURROGATE && high <= LAST_SURROGATE)) return false;
    if (c->state != DFA_DEAD && !s->pattern && c->count < s->max_length) return true;
    if (c->state != DFA_DEAD && s->pattern)
        for (uint32_t i = dfa_interval(s->pattern, low), last = dfa_interval(s->pattern, high); i <= last;
             i++)
            if (string_is_viable(s, dfa_next(s->pattern, c->state, i), c->count + 1)) return true;
    return any_literal_allowed(c, first_literal_from(c, low), first_literal_from(c, high + 1));
}

static bool take(cursor *c, uint32_t character) {
    const string_shape *s = &c->shape->string;
    if (character == 0 && s->members) return false; /* json_parse() refuses such a key */
    if (c->first < c->end) {
        c->first = first_literal_from(c, character);
        c->end = first_literal_from(c, character + 1);
    }
    c->count++;
    c->phase = IN_TEXT;
    c->pending = c->missing = c->size = 0;
    if (s->pattern) c->state = dfa_next(s->pattern, c->state, dfa_interval(s->pattern, character));
    if (!string_is_viable(s, c->state, c->count)) c->state = DFA_DEAD;
    if (c->first < c->end) return c->state != DFA_DEAD || any_literal_allowed(c, c->first, c->end);
    /* What no longer matters is forgotten, so that the cursor repeats and its mask can be used again. */
    c->first = c->end = 0;
    if (s->max_length == ENDLESS) c->count = MIN_OF(c->count, s->min_length);
    return c->state != DFA_DEAD;
}

bool string_is_whole(const cursor *c, uint16_t *named) {
    const string_shape *s = &c->shape->string;
    if (c->phase != IN_TEXT) return false;
    /* A declared key is never one of the others, however it is spelled, so it cannot come twice. */
    if (c->first < c->end && s->literals[c->first].characters[c->count] == END_OF_LITERAL) {
        *named = (uint16_t)s->literals[c->first].member;
        return may_name(c, *named);
    }
    *named = (uint16_t)s->member_count;
    return c->state != DFA_DEAD && c->count >= s->min_length &&
           (!s->pattern || s->pattern->shortest[c->state] == 0);
}

bool string_is_free(const cursor *c) {
    const dfa *pattern = c->shape->string.pattern;
    return c->state != DFA_DEAD && (!pattern || pattern->takes_all[c->state]);
}

void string_add_literal_bytes(const cursor *c, byte_set *set) {
    const string_shape *s = &c->shape->string;
    if (!s->raw) {
        byte_set_add(set, '"');
        byte_set_add(set, '\\');
    }
    for (uint32_t i = first_literal_from(c, 0); i < c->end;) {
        const uint32_t character = (uint32_t)s->literals[i].characters[c->count];
        if (character >= 0x80) {
            set->bits[3] = UINT64_MAX; /* every byte that starts such a character */
            return;
        }
        byte_set_add(set, (uint8_t)character);
        i = i + 1 < c->end ? first_literal_from(c, character + 1) : c->end;
    }
}

/* ---- UTF-8 */

static bool continue_utf8(cursor *c) {
    static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    if (c->missing == 0) return take(c, c->pending);
    const uint32_t low = c->pending << (6 * c->missing), high = low + (1u << (6 * c->missing)) - 1;
    return could_take(c, MAX_OF(low, least[c->size]), MIN_OF(high, LAST_CHARACTER));
}

static bool begin_utf8(cursor *c, uint8_t byte) {
    if (byte < 0xc2 || byte > 0xf4) return false;
    c->phase = IN_UTF8;
    c->size = byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
    c->missing = (uint16_t)(c->size - 1);
    c->pending = byte & (0x7fu >> c->size);
    return continue_utf8(c);
}

/* ---- Escapes */

/* Whether \u and a code unit from `low` to `high` may come next. Outside free text, printable ASCII has only
 * its plain spelling, or else no byte of a key or a date would ever be forced. */
static bool could_take_unit(const cursor *c, uint32_t low, uint32_t high) {
    const uint32_t least_high = MAX_OF(low, FIRST_SURROGATE), most_high = MIN_OF(high, LOW_SURROGATE - 1);
    return could_take(c, low, MIN_OF(high, 0x1f)) ||
           could_take(c, MAX_OF(low, string_is_free(c) ? 0 : 0x80), high) ||
           (least_high <= most_high && could_take(c, join_surrogates(least_high, LOW_SURROGATE),
                                                  join_surrogates(most_high, LAST_SURROGATE)));
}

static bool read_hex(cursor *c, uint8_t byte) {
    const uint8_t letter = byte | 32;
    const bool is_digit = byte >= '0' && byte <= '9';
    if (!is_digit && (letter < 'a' || letter > 'f')) return false;
    c->pending = 16 * c->pending + (uint32_t)(is_digit ? byte - '0' : letter - 'a' + 10);
    c->missing--;
    const uint32_t bits = c->pending << (4 * c->missing);
    const uint32_t low = bits & 0xffff, high = low + (1u << (4 * c->missing)) - 1;
    if (c->phase == IN_LOW_HEX) {
        if (high < LOW_SURROGATE || low > LAST_SURROGATE) return false;
        const uint32_t first = join_surrogates(bits >> 16, MAX_OF(low, LOW_SURROGATE));
        if (c->missing == 0) return take(c, first);
        return could_take(c, first, join_surrogates(bits >> 16, MIN_OF(high, LAST_SURROGATE)));
    }
    if (!could_take_unit(c, low, high)) return false;
    if (c->missing) return true;
    if (low < FIRST_SURROGATE || low > LAST_SURROGATE) return take(c, low);
    c->phase = AT_LOW_BACKSLASH;
    return true;
}

static bool read_escape(cursor *c, uint8_t byte) {
    switch (byte) {
    case '"':
    case '\\': return take(c, byte);
    case '/': return string_is_free(c) && take(c, byte);
    case 'b': return take(c, '\b');
    case 'f': return take(c, '\f');
    case 'n': return take(c, '\n');
    case 'r': return take(c, '\r');
    case 't': return take(c, '\t');
    case 'u':
        c->phase = IN_HEX;
        c->missing = 4;
        return could_take_unit(c, 0, 0xffff);
    default: return false;
    }
}

bool string_read(cursor *c, uint8_t byte) {
    const bool raw = c->shape->string.raw;
    switch (c->phase) {
    case IN_TEXT:
        if (byte >= 0x80) return begin_utf8(c, byte);
        if (raw || byte != '\\') return (raw || byte >= ' ') && take(c, byte);
        c->phase = AFTER_BACKSLASH;
        return could_take_unit(c, 0, 0xffff) || could_take(c, '"', '"') || could_take(c, '\\', '\\');
    case IN_UTF8:
        c->pending = c->pending << 6 | (byte & 0x3fu);
        c->missing--;
        return (byte & 0xc0) == 0x80 && continue_utf8(c);
    case AFTER_BACKSLASH: return read_escape(c, byte);
    case AT_LOW_BACKSLASH: c->phase = AT_LOW_U; return byte == '\\';
    case AT_LOW_U:
        c->phase = IN_LOW_HEX;
        c->missing = 4;
        return byte == 'u';
    default: return read_hex(c, byte);
    }
}

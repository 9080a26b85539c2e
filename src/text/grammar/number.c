#include "text/grammar/number.h"

#include <math.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/emit.h"
#include "text/grammar/automaton.h"

enum { FRACTION_DIGITS = 18, EXPONENT_DIGITS = 2 };

#define ONE ((fixed)1000000000000000000)
#define NO_FRACTION_FROM ((fixed)1000000000000000 * ONE)
#define LARGEST ((10 * ONE - 1) * ONE)

static fixed round_up(fixed value, fixed unit) {
    const fixed rest = value % unit;
    return value - rest + (rest > 0 ? unit : 0);
}

static fixed power_of_ten(uint32_t exponent) {
    uint64_t power = 1;
    while (exponent--) power *= 10;
    return power;
}

/* ---- Compiling */

number_shape number_unbounded(void) {
    return (number_shape){.min = -LARGEST, .max = LARGEST, .exponents = true};
}

bool number_is_unbounded(const number_shape *n) {
    return n->exponents && n->min == -LARGEST && n->max == LARGEST;
}

long double number_value(json_object *number) {
    if (json_object_is_type(number, json_type_int)) return (long double)json_object_get_int64(number);
    return json_object_get_double(number);
}

/* A JSON number below 10^19, times `sign`, rounded up. */
static fixed parse_rounding_up(const char *text, int sign) {
    fixed value = 0;
    long exponent = FRACTION_DIGITS;
    if (*text == '-') sign = -sign;
    for (bool in_fraction = false; *text && *text != 'e'; text++) {
        if (*text == '.') in_fraction = true;
        if (*text < '0') continue;
        value = 10 * value + (fixed)sign * (*text - '0');
        exponent -= in_fraction;
    }
    if (*text == 'e') exponent += strtol(text + 1, NULL, 10);
    for (; exponent > 0; exponent--) value *= 10;
    for (; exponent < 0 && value != 0 && value != 1; exponent++) value = round_up(value, 10) / 10;
    return value;
}

/* The shortest decimal that reads as `value`, as a bound that rounding cannot carry a number across. */
static fixed shortest_decimal(builder *b, double value) {
    if (fabs(value) >= 0x1p53) return (fixed)value * ONE;
    if (fabs(value) < 1e-18) return value > 0;
    builder_spend(b, 1000);
    json_object *number = json_object_new_double(value);
    buffer_truncate(&b->text, 0);
    if (number) json_write(&b->text, number);
    b->text.failed |= !number;
    json_object_put(number);
    return parse_rounding_up(builder_text(b).data, 1);
}

/* The least number that is above `sign` times the bound, or equal to it unless it is exclusive. */
static fixed lower_bound(builder *b, json_object *bound, int sign, bool exclusive) {
    const double value = sign * json_object_get_double(bound);
    if (value <= -1e19) return -LARGEST;
    if (value >= 1e19) builder_refuse(b, "it needs a number of more than 19 digits");
    if (fabs(value) < 1e15) {
        if (!exclusive && value == floor(value)) return (fixed)(int64_t)value * ONE;
        return shortest_decimal(b, exclusive ? nextafter(value, INFINITY) : value);
    }
    /* Here only integers are written. Some readers keep the bound's digits, and some take it for a double. */
    buffer_truncate(&b->text, 0);
    json_write(&b->text, bound);
    const char *text = builder_text(b).data;
    fixed least = parse_rounding_up(text, sign);
    if (strchr(text, 'e')) least = MAX_OF(least, shortest_decimal(b, value));
    return round_up(least + exclusive, ONE);
}

void number_add_bound(builder *b, number_shape *n, json_object *bound, bool is_upper, bool exclusive) {
    const fixed least = lower_bound(b, bound, is_upper ? -1 : 1, exclusive);
    if (is_upper)
        n->max = MIN_OF(n->max, -least);
    else
        n->min = MAX_OF(n->min, least);
    if (json_object_get_double(bound) != 0) n->exponents = false;
}

void number_add_divisor(builder *b, number_shape *n, uint64_t divisor) {
    uint64_t common = divisor, other = n->divisor = MAX_OF(n->divisor, 1);
    while (other) {
        const uint64_t rest = common % other;
        common = other;
        other = rest;
    }
    if (!checked_mul(n->divisor, divisor / common, &n->divisor))
        builder_refuse(b, "it needs a number of more than 19 digits");
    n->exponents = false;
}

bool number_finish(number_shape *n) {
    if (n->divisor) {
        n->min = round_up(n->min, n->divisor * ONE);
        n->max = -round_up(-n->max, n->divisor * ONE);
    }
    return n->min <= n->max;
}

/* ---- Matching. The digits so far stand for ranges of magnitudes, of which one must meet the bounds. */

static bool reaches(const cursor *c, fixed from, fixed to) {
    const number_shape *n = &c->shape->number;
    from = MAX_OF(from, c->state ? -n->max : n->min);
    to = MIN_OF(to, c->state ? -n->min : n->max);
    return from <= to && (n->divisor <= 1 || round_up(from, n->divisor * ONE) <= to);
}

static fixed last_digit_unit(const cursor *c) {
    return power_of_ten(FRACTION_DIGITS - c->count);
}

/* Whether the digits so far, followed by none that is worth `unit` or more, can meet the bounds. */
static bool reaches_within(const cursor *c, fixed unit) {
    return reaches(c, c->digits * unit, c->digits * unit + unit - 1);
}

bool number_is_whole(const cursor *c) {
    if (c->phase != IN_WHOLE && c->phase != IN_FRACTION) return c->phase == IN_EXPONENT;
    const fixed value = c->digits * last_digit_unit(c);
    return reaches(c, value, value);
}

static bool read_digit(cursor *c, unsigned digit) {
    if (c->phase >= AFTER_E) {
        c->phase = IN_EXPONENT;
        return ++c->count <= EXPONENT_DIGITS;
    }
    if (c->digits >= ONE || (c->phase == IN_WHOLE && c->digits == 0)) return false;
    c->digits = 10 * c->digits + digit;
    if (c->phase >= AFTER_POINT) {
        c->phase = IN_FRACTION;
        return ++c->count <= FRACTION_DIGITS && reaches_within(c, last_digit_unit(c));
    }
    c->phase = IN_WHOLE;
    if (c->digits == 0) return reaches_within(c, ONE);
    const fixed most = c->state ? -c->shape->number.min : c->shape->number.max;
    for (fixed unit = ONE; c->digits * unit <= most; unit *= 10)
        if (reaches_within(c, unit)) return true;
    return false;
}

bool number_read(cursor *c, uint8_t byte) {
    const number_shape *n = &c->shape->number;
    if (byte >= '0' && byte <= '9') return read_digit(c, byte - (unsigned)'0');
    if (byte == '-' && c->phase == AT_START) {
        c->phase = AFTER_MINUS;
        c->state = 1;
        return n->min < 0;
    }
    if (byte == '.' && c->phase == IN_WHOLE) {
        c->phase = AFTER_POINT;
        return !n->divisor && c->digits * ONE < NO_FRACTION_FROM && reaches_within(c, ONE);
    }
    if ((byte == 'e' || byte == 'E') && n->exponents && c->phase != IN_EXPONENT && number_is_whole(c)) {
        c->phase = AFTER_E;
        c->count = 0;
        return true;
    }
    if ((byte != '+' && byte != '-') || c->phase != AFTER_E) return false;
    c->phase = AFTER_EXPONENT_SIGN;
    return true;
}

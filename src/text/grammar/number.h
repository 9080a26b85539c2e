/* number.h - turns a schema's bounds into a number_shape, in exact decimal arithmetic. Any thread.
 *
 * A reply's number has at most 19 digits, at most 18 of them after the point, and no fraction from 10^15 up.
 * Whoever reads it will round it to a double, so an exclusive bound moves to the next double: 1 minus 10^-18
 * is not below 1 for them. */
#ifndef SLUICE_TEXT_GRAMMAR_NUMBER_H
#define SLUICE_TEXT_GRAMMAR_NUMBER_H

#include "text/grammar/shape.h"

number_shape number_unbounded(void);
bool number_is_unbounded(const number_shape *n);
void number_add_bound(builder *b, number_shape *n, json_object *bound, bool is_upper, bool exclusive);
void number_add_divisor(builder *b, number_shape *n, uint64_t divisor);

/* Call it last. False if no number is left. */
bool number_finish(number_shape *n);

/* Exact for any int64_t or double. */
long double number_value(json_object *number);

#endif

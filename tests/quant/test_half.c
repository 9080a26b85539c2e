/* Every binary16 value, and every boundary between two of them, against the format's definition. */
#include <float.h>
#include <math.h>

#include "formats/quant/half.h"
#include "support/harness.h"

enum { SIGN = 0x8000, INFINITE = 0x7c00 };

/* For INFINITE this gives 65,536, the value that rounding treats it as. */
static float defined_magnitude(int bits) {
    const int exponent = bits >> 10, fraction = bits & 1023;
    return exponent ? ldexpf((float)(1024 + fraction), exponent - 25) : ldexpf((float)fraction, -24);
}

static void expect_value(int bits, float value) {
    if (float_to_bits(half_to_float((uint16_t)bits)) != float_to_bits(value))
        ck_abort_msg("%04x reads as %a, not %a", bits, half_to_float((uint16_t)bits), value);
}

static void expect_rounding(float value, int bits) {
    if (half_from_float(value) != bits || half_from_float(-value) != (bits | SIGN))
        ck_abort_msg("%a rounds to %04x, not %04x", value, half_from_float(value), bits);
}

START_TEST(every_half_reads_as_defined) {
    for (int bits = 0; bits <= INFINITE; bits++) {
        const float value = bits == INFINITE ? INFINITY : defined_magnitude(bits);
        expect_value(bits, value);
        expect_value(bits | SIGN, -value);
    }
    for (int bits = INFINITE + 1; bits < SIGN; bits++)
        ck_assert(isnan(half_to_float((uint16_t)bits)) && isnan(half_to_float((uint16_t)(bits | SIGN))));
}
END_TEST

START_TEST(floats_round_to_the_nearest_half_and_ties_to_even) {
    for (int bits = 0; bits < INFINITE; bits++) {
        const float middle = (defined_magnitude(bits) + defined_magnitude(bits + 1)) / 2;
        expect_rounding(defined_magnitude(bits), bits);
        expect_rounding(nextafterf(middle, 0), bits);
        expect_rounding(middle, bits + (bits & 1));
        expect_rounding(nextafterf(middle, INFINITY), bits + 1);
    }
    expect_rounding(FLT_TRUE_MIN, 0);
    expect_rounding(FLT_MAX, INFINITE);
    expect_rounding(INFINITY, INFINITE);
    ck_assert(isnan(half_to_float(half_from_float(float_from_bits(0x7f800001)))));
}
END_TEST

START_TEST(every_finite_bfloat_reads_as_defined) {
    for (int bits = 0; bits < 0x7f80; bits++) {
        const int exponent = bits >> 7, fraction = bits & 127;
        const float value =
            exponent ? ldexpf((float)(128 + fraction), exponent - 134) : ldexpf((float)fraction, -133);
        if (bfloat_to_float((uint16_t)bits) != value || bfloat_to_float((uint16_t)(bits | SIGN)) != -value)
            ck_abort_msg("%04x does not read as %a", bits, value);
    }
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("half");
    TCase *cases = tcase_create("half");
    tcase_add_test(cases, every_half_reads_as_defined);
    tcase_add_test(cases, floats_round_to_the_nearest_half_and_ties_to_even);
    tcase_add_test(cases, every_finite_bfloat_reads_as_defined);
    suite_add_tcase(suite, cases);
    return suite;
}

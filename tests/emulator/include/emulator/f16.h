/* f16.h - conversions between f16 and f32, by the processor where it has them. */
#ifndef SLUICE_TESTS_EMULATOR_F16_H
#define SLUICE_TESTS_EMULATOR_F16_H

#include <stdint.h>

#if defined(__FLT16_MAX__) && (defined(__F16C__) || defined(__aarch64__))
#define EMULATOR_NATIVE_F16
#else
#include "formats/quant/half.h"
#endif

namespace emulator {

/* The f16 in the low half of `bits`. */
inline float widen(uint32_t bits) {
#ifdef EMULATOR_NATIVE_F16
    return __builtin_bit_cast(_Float16, uint16_t(bits));
#else
    return half_to_float(uint16_t(bits));
#endif
}

inline uint16_t narrow(float value) {
#ifdef EMULATOR_NATIVE_F16
    return __builtin_bit_cast(uint16_t, _Float16(value));
#else
    return half_from_float(value);
#endif
}

/* An inexact sum becomes whichever neighbour is odd. It is then never a false tie, and narrows to the same
 * f16 as the exact sum would. */
inline float sum_rounded_to_odd(float a, float b) {
    const float sum = a + b, b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
    if (!(error < 0 || error > 0)) return sum;
    const uint32_t toward_zero = __builtin_bit_cast(uint32_t, sum) - ((error < 0) != (sum < 0));
    return __builtin_bit_cast(float, toward_zero | 1);
}

} // namespace emulator

#endif

/* rank.h - orders floats as unsigned integers, so that the k-th largest can be found digit by digit.
 * Shared by the host and by GPU kernels. */
#ifndef SLUICE_OPS_RANK_H
#define SLUICE_OPS_RANK_H

#include <stdint.h>
#include <string.h>

#include "base/portable.h"

/* A larger value has a larger key, and the two zeros share one. */
PORTABLE uint32_t rank_key(float value) {
    uint32_t bits;
    value += 0.0f;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

PORTABLE float rank_value(uint32_t key) {
    const uint32_t bits = key >> 31 ? key & 0x7fffffffu : ~key;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Orders by value, and among equal values puts the lower index first. Never 0. */
PORTABLE uint64_t rank_with_index(float value, int32_t index) {
    return (uint64_t)rank_key(value) << 32 | ~(uint32_t)index;
}

PORTABLE float ranked_value(uint64_t rank) {
    return rank_value((uint32_t)(rank >> 32));
}

PORTABLE int32_t ranked_index(uint64_t rank) {
    return (int32_t) ~(uint32_t)rank;
}

#endif

/* random.h - reproducible random numbers (SplitMix64). The same seed gives the same values on
 * every machine and device. Not for secrets. */
#ifndef SLUICE_BASE_RANDOM_H
#define SLUICE_BASE_RANDOM_H

#include <stdint.h>

#include "base/portable.h"

#define RANDOM_STRIDE 0x9e3779b97f4a7c15ULL

/* Value number `index` of the stream that starts at `seed`, without walking there. */
PORTABLE uint64_t random_at(uint64_t seed, uint64_t index) {
    uint64_t z = seed + (index + 1) * RANDOM_STRIDE;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
}

PORTABLE uint64_t random_next(uint64_t *state) {
    const uint64_t value = random_at(*state, 0);
    *state += RANDOM_STRIDE;
    return value;
}

/* Uniform in [0, bound). */
PORTABLE uint32_t random_below(uint64_t *state, uint32_t bound) {
    return (uint32_t)(((random_next(state) >> 32) * bound) >> 32);
}

/* Uniform in [-1, 1). */
PORTABLE float random_signed(uint64_t *state) {
    return (float)(random_next(state) >> 40) * 0x1p-23f - 1.0f;
}

#endif

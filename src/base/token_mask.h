/* token_mask.h - a set of tokens as a bit mask: token `id` is bit id % 32 of word id / 32. Shared by the host
 * and by GPU kernels. */
#ifndef SLUICE_BASE_TOKEN_MASK_H
#define SLUICE_BASE_TOKEN_MASK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/portable.h"

PORTABLE size_t token_mask_words(int32_t vocab) {
    return ((size_t)vocab + 31) / 32;
}

PORTABLE bool mask_allows(const uint32_t *mask, int32_t id) {
    return mask[(uint32_t)id / 32] >> ((uint32_t)id % 32) & 1;
}

PORTABLE void mask_allow(uint32_t *mask, int32_t id) {
    mask[(uint32_t)id / 32] |= 1u << ((uint32_t)id % 32);
}

PORTABLE void mask_forbid(uint32_t *mask, int32_t id) {
    mask[(uint32_t)id / 32] &= ~(1u << ((uint32_t)id % 32));
}

#endif

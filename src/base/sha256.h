/* sha256.h - SHA-256, as FIPS 180-4 defines it, for names that nobody can make collide. Any thread. */
#ifndef SLUICE_BASE_SHA256_H
#define SLUICE_BASE_SHA256_H

#include <stddef.h>
#include <stdint.h>

enum { SHA256_WORDS = 8 };

/* In hexadecimal, one after the other, these are the usual spelling. */
typedef struct {
    uint32_t word[SHA256_WORDS];
} sha256_hash;

sha256_hash sha256(const void *data, size_t size);

#endif

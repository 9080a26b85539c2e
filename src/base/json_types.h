/* json_types.h - sets of JSON types, as bits. Integers are numbers. Any thread. */
#ifndef SLUICE_BASE_JSON_TYPES_H
#define SLUICE_BASE_JSON_TYPES_H

#include <stdint.h>

enum {
    JSON_STRING = 1,
    JSON_NUMBER = 2,
    JSON_BOOLEAN = 4,
    JSON_NULL = 8,
    JSON_ARRAY = 16,
    JSON_OBJECT = 32,
    JSON_ANY = 63
};

/* The type of a JSON value that begins with this byte; 0 if none does. */
static inline unsigned json_type_starting_with(uint32_t byte) {
    switch (byte) {
    case '"': return JSON_STRING;
    case '{': return JSON_OBJECT;
    case '[': return JSON_ARRAY;
    case 't':
    case 'f': return JSON_BOOLEAN;
    case 'n': return JSON_NULL;
    default: return byte == '-' || (byte >= '0' && byte <= '9') ? JSON_NUMBER : 0;
    }
}

#endif

/* format.h - the constants of GGUF version 3, shared by the reader and the writer.
 *
 *   "GGUF", u32 version, u64 tensor count, u64 key count
 *   each key:     string name, u32 kind, value          (an array: u32 kind, u64 length, elements)
 *   each tensor:  string name, u32 dims, u64 ne[dims], u32 type, u64 offset from the start of the data
 *   padding to the alignment, then the data
 *
 * Numbers are little-endian. A string is a u64 length and that many bytes. */
#ifndef SLUICE_FORMATS_GGUF_FORMAT_H
#define SLUICE_FORMATS_GGUF_FORMAT_H

#include <stddef.h>

enum { GGUF_VERSION = 3, GGUF_DEFAULT_ALIGNMENT = 32 };

typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_KINDS
} gguf_kind;

/* The size of a value; for a string or an array, the least that it can be. */
static inline size_t gguf_kind_bytes(gguf_kind kind) {
    static const unsigned char bytes[GGUF_KINDS] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};
    return bytes[kind];
}

#endif

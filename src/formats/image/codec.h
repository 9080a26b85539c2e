/* codec.h - what image.c asks of each file format. A codec wraps one library, and hands the file's rows to a
 * resizer from top to bottom. Sizes here are the file's own, before any orientation. */
#ifndef SLUICE_FORMATS_IMAGE_CODEC_H
#define SLUICE_FORMATS_IMAGE_CODEC_H

#include "formats/image/resize.h"

typedef struct {
    uint32_t width, height;
    span exif;             /* within the file; empty if it has none */
    uint64_t decode_bytes; /* need only be right for a size that is within the limits */
} image_layout;

/* A codec describes damage in a few words, with SLUICE_E_FORMAT, and image.c makes a sentence of them. */
typedef struct {
    const char *name;
    sluice_status (*read_layout)(span file, image_layout *layout, sluice_error *err);
    sluice_status (*decode)(span file, resizer *rows, sluice_error *err); /* after read_layout() passed */
} image_codec;

extern const image_codec PNG_CODEC, JPEG_CODEC, WEBP_CODEC, GIF_CODEC;

#define FAIL_CUT_SHORT(err) FAIL(err, SLUICE_E_FORMAT, "it is cut short")
#define FAIL_NO_MEMORY(err) FAIL(err, SLUICE_E_MEMORY, "out of memory for decoding an image")

static inline bool has_bytes(span file, size_t at, const char *bytes, size_t count) {
    return at <= file.size && count <= file.size - at && memcmp(file.data + at, bytes, count) == 0;
}

/* An unsigned number of up to four bytes. What lies past the end of the file reads as zeros. */
static inline uint32_t number_at(span file, size_t at, size_t bytes, bool big_endian) {
    uint32_t number = 0;
    for (size_t i = 0; i < bytes && at + i < file.size; i++)
        number |= (uint32_t)(uint8_t)file.data[at + i] << 8 * (big_endian ? bytes - 1 - i : i);
    return number;
}

#endif

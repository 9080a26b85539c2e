/* png.c - PNG through libpng. Samples of 16 bits keep their high byte, and colour profiles are ignored. */
#include <png.h>
#include <stdlib.h>

#include "formats/image/codec.h"

/* A chunk is its length, its type, its data and a checksum. The first, IHDR, has a fixed place. */
enum { SIGNATURE_BYTES = 8, CHUNK_FRAME_BYTES = 12, WIDTH_AT = 16, HEIGHT_AT = 20, INTERLACE_AT = 28 };

/* libpng would reach an eXIf chunk that follows the pixels only by decoding them, so the chunks are walked
 * here. */
static sluice_status read_layout(span file, image_layout *layout, sluice_error *err) {
    if (file.size <= INTERLACE_AT) return FAIL_CUT_SHORT(err);
    if (!has_bytes(file, 4, "\r\n\x1a\n\0\0\0\rIHDR", 12))
        return FAIL(err, SLUICE_E_FORMAT, "it does not start with a header");
    layout->width = number_at(file, WIDTH_AT, 4, true);
    layout->height = number_at(file, HEIGHT_AT, 4, true);
    /* libpng has two rows of up to 8 bytes a pixel. No row of an interlaced file is whole before the last
     * pass. */
    const uint64_t rows_kept = file.data[INTERLACE_AT] ? layout->height : 1;
    layout->decode_bytes = layout->width * (16 + 4 * rows_kept) + 256 * KIB;

    for (size_t at = SIGNATURE_BYTES; at + CHUNK_FRAME_BYTES <= file.size;) {
        const size_t length = number_at(file, at, 4, true);
        if (length > file.size - at - CHUNK_FRAME_BYTES) break;
        if (has_bytes(file, at + 4, "IEND", 4)) return SLUICE_OK;
        if (has_bytes(file, at + 4, "eXIf", 4)) layout->exif = (span){file.data + at + 8, length};
        at += CHUNK_FRAME_BYTES + length;
    }
    return FAIL_CUT_SHORT(err);
}

typedef struct {
    span rest;
    size_t allowance; /* of bytes that libpng may still read for this row */
    png_structp png;
    png_infop info;
    uint8_t *pixels;
    bool out_of_memory;
    sluice_error *err;
} decoder;

static void on_error(png_structp png, const char *message) {
    const decoder *d = png_get_error_ptr(png);
    error_set(d->err, SLUICE_E_FORMAT, "%s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) {
    (void)png, (void)message;
}

static void *allocate(png_structp png, png_alloc_size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) ((decoder *)png_get_mem_ptr(png))->out_of_memory = true;
    return memory;
}

static void read_bytes(png_structp png, png_bytep out, size_t count) {
    decoder *d = png_get_io_ptr(png);
    if (count > d->rest.size) png_error(png, "it is cut short");
    if (count > d->allowance) png_error(png, "it has more data than its pixels need");
    memcpy(out, d->rest.data, count);
    d->rest = span_after(d->rest, count);
    d->allowance -= count;
}

static void read_rows(decoder *d, resizer *rows) {
    png_set_read_fn(d->png, d, read_bytes);
    /* Chunks that do not make pixels are skipped unread, however large, so no compressed text is inflated. */
    png_set_keep_unknown_chunks(d->png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_chunk_malloc_max(d->png, 0);
    png_set_user_limits(d->png, IMAGE_MAX_SIDE, IMAGE_MAX_SIDE);
    png_read_info(d->png, d->info);
    const size_t stored_row_bytes = png_get_rowbytes(d->png, d->info);

    png_set_expand(d->png);
    png_set_strip_16(d->png);
    png_set_gray_to_rgb(d->png);
    const int passes = png_set_interlace_handling(d->png);
    png_read_update_info(d->png, d->info);
    const size_t height = png_get_image_height(d->png, d->info),
                 row_bytes = png_get_rowbytes(d->png, d->info);
    d->pixels = png_malloc(d->png, row_bytes * (passes > 1 ? height : 1));

    for (int pass = 1; pass <= passes; pass++)
        for (size_t y = 0; y < height; y++) {
            /* After the last row libpng inflates whatever is left, which could be a thousand times the file.
             */
            d->allowance = 2 * stored_row_bytes + 128 * KIB;
            uint8_t *row = d->pixels + (passes > 1 ? y * row_bytes : 0);
            png_read_row(d->png, row, NULL);
            if (pass == passes) resizer_add_row(rows, row, png_get_channels(d->png, d->info));
        }
}

static sluice_status catch_errors(decoder *d, resizer *rows) {
    if (setjmp(png_jmpbuf(d->png))) return d->out_of_memory ? FAIL_NO_MEMORY(d->err) : SLUICE_E_FORMAT;
    read_rows(d, rows);
    return SLUICE_OK;
}

static sluice_status decode(span file, resizer *rows, sluice_error *err) {
    decoder d = {.rest = file, .allowance = file.size, .err = err};
    d.png = png_create_read_struct_2(PNG_LIBPNG_VER_STRING, &d, on_error, on_warning, &d, allocate, NULL);
    d.info = png_create_info_struct(d.png);
    const sluice_status status = d.info ? catch_errors(&d, rows) : FAIL_NO_MEMORY(err);
    png_destroy_read_struct(&d.png, &d.info, NULL);
    free(d.pixels);
    return status;
}

const image_codec PNG_CODEC = {"PNG", read_layout, decode};

#include "formats/image/image.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "formats/image/codec.h"

/* ---- Which format */

#define SEND_INSTEAD "use PNG, JPEG, WebP or GIF"
#define MAGIC(at, bytes) (at), (bytes), sizeof(bytes) - 1

static const struct {
    size_t at;
    const char *bytes;
    size_t count;
    const image_codec *codec;
    const char *refused; /* the name of a format that has no codec */
} SIGNATURES[] = {
    {MAGIC(0, "\x89PNG"), .codec = &PNG_CODEC},
    {MAGIC(0, "\xff\xd8\xff"), .codec = &JPEG_CODEC},
    {MAGIC(0, "GIF8"), .codec = &GIF_CODEC},
    {MAGIC(8, "WEBP"), .codec = &WEBP_CODEC},
    {MAGIC(4, "ftypavi"), .refused = "AVIF"},
    {MAGIC(4, "ftyphe"), .refused = "HEIC"},
    {MAGIC(4, "ftypmif1"), .refused = "HEIF (HEIC or AVIF)"},
    {MAGIC(4, "ftyp"), .refused = "MP4 or QuickTime"},
    {MAGIC(0, "BM"), .refused = "BMP"},
    {MAGIC(0, "II*\0"), .refused = "TIFF"},
    {MAGIC(0, "MM\0*"), .refused = "TIFF"},
    {MAGIC(0, "%PDF"), .refused = "PDF"},
    {MAGIC(0, "\xff\x0a"), .refused = "JPEG XL"},
    {MAGIC(4, "JXL "), .refused = "JPEG XL"},
    {MAGIC(4, "jP  "), .refused = "JPEG 2000"},
};

static sluice_status refuse_format(const char *name, sluice_error *err) {
    return FAIL(err, SLUICE_E_UNSUPPORTED, "the file's format is %s, which is not read: " SEND_INSTEAD, name);
}

static sluice_status find_codec(span file, const image_codec **codec, sluice_error *err) {
    if (!file.size) return FAIL(err, SLUICE_E_FORMAT, "the image is empty");
    for (size_t i = 0; i < COUNT_OF(SIGNATURES); i++) {
        if (!has_bytes(file, SIGNATURES[i].at, SIGNATURES[i].bytes, SIGNATURES[i].count)) continue;
        *codec = SIGNATURES[i].codec;
        return *codec ? SLUICE_OK : refuse_format(SIGNATURES[i].refused, err);
    }
    const span start = {file.data, MIN_OF(file.size, 1024)};
    if (span_find(start, "<svg") < start.size) return refuse_format("SVG", err);
    return FAIL(err, SLUICE_E_UNSUPPORTED, "the file is not an image of a known format: " SEND_INSTEAD);
}

static sluice_status name_damage(const image_codec *codec, sluice_status status, sluice_error *err) {
    if (status == SLUICE_E_FORMAT) error_prefix(err, "the %s file is damaged", codec->name);
    return status;
}

/* ---- Headers */

/* EXIF is a small TIFF file, whose first directory may have the orientation. Viewers show a file upright if
 * that is missing or makes no sense. */
static int orientation_in(span exif) {
    enum { ORIENTATION_TAG = 0x112, ENTRY_BYTES = 12, TYPE_LONG = 4 };
    if (has_bytes(exif, MAGIC(0, "Exif\0\0"))) exif = span_after(exif, 6);
    const bool big = has_bytes(exif, MAGIC(0, "MM"));
    if (number_at(exif, 2, 2, big) != 42) return 1;
    const size_t directory = number_at(exif, 4, 4, big), entries = number_at(exif, directory, 2, big);
    for (size_t i = 0, at = directory + 2; i < entries; i++, at += ENTRY_BYTES) {
        if (number_at(exif, at, 2, big) != ORIENTATION_TAG) continue;
        const uint32_t value =
            number_at(exif, at + 8, number_at(exif, at + 2, 2, big) == TYPE_LONG ? 4 : 2, big);
        return value >= 1 && value <= 8 ? (int)value : 1;
    }
    return 1;
}

static sluice_status check_limits(const image_layout *layout, const char *format, sluice_error *err) {
    const uint32_t width = layout->width, height = layout->height;
    if (!width || !height) return FAIL(err, SLUICE_E_FORMAT, "it has no pixels");
    if (MAX_OF(width, height) > IMAGE_MAX_SIDE || (uint64_t)width * height > IMAGE_MAX_PIXELS)
        return FAIL(err, SLUICE_E_UNSUPPORTED,
                    "the image has %" PRIu32 " x %" PRIu32 " pixels, and the limits are %d megapixels and %d "
                    "pixels a side: make it smaller",
                    width, height, IMAGE_MAX_PIXELS / 1000000, IMAGE_MAX_SIDE);
    if (layout->decode_bytes > IMAGE_MAX_DECODE_BYTES)
        return FAIL(
            err, SLUICE_E_UNSUPPORTED,
            "this %s file of %" PRIu32 " x %" PRIu32 " pixels takes %" PRIu64 " MiB to decode, and the "
            "limit is %d MiB: make it smaller, or save it as a baseline JPEG or a PNG with no interlacing",
            format, width, height, CEIL_DIV(layout->decode_bytes, MIB), IMAGE_MAX_DECODE_BYTES >> 20);
    return SLUICE_OK;
}

static sluice_status read_header(span file, const image_codec **codec, image_header *header,
                                 sluice_error *err) {
    TRY(find_codec(file, codec, err));
    image_layout layout = {0};
    sluice_status status = (*codec)->read_layout(file, &layout, err);
    /* A size past the limits is the more useful thing to say of a file that is also damaged. */
    if (status == SLUICE_OK || (layout.width && layout.height)) {
        const sluice_status limits = check_limits(&layout, (*codec)->name, err);
        if (limits != SLUICE_OK) status = limits;
    }
    if (status != SLUICE_OK) return name_damage(*codec, status, err);

    const int orientation = orientation_in(layout.exif);
    *header = (image_header){.format = (*codec)->name,
                             .width = (int)(orientation >= 5 ? layout.height : layout.width),
                             .height = (int)(orientation >= 5 ? layout.width : layout.height),
                             .orientation = orientation,
                             .decode_bytes = layout.decode_bytes};
    return SLUICE_OK;
}

sluice_status image_read_header(span file, image_header *header, sluice_error *err) {
    const image_codec *codec;
    return read_header(file, &codec, header, err);
}

/* ---- The canvas */

typedef struct {
    int64_t columns, rows;
} grid;

static grid grid_over(int64_t width, int64_t height, int cell) {
    return (grid){CEIL_DIV(width, cell), CEIL_DIV(height, cell)};
}

/* The grid of the tallest copy of the image, in the same proportions, that fits the budget. */
static grid largest_grid(int64_t width, int64_t height, const image_budget *budget) {
    grid best = {1, 1};
    for (int64_t low = 1, high = height; low <= high;) {
        const int64_t middle = (low + high) / 2;
        const grid tried = grid_over(MAX_OF(width * middle / height, 1), middle, budget->cell);
        if (tried.columns * tried.rows <= budget->max_tokens)
            best = tried, low = middle + 1;
        else
            high = middle - 1;
    }
    return best;
}

image_canvas image_fit(const image_header *header, const image_budget *budget) {
    const double width = header->width, height = header->height;
    const double min_pixels = (double)budget->min_tokens * budget->cell * budget->cell;
    grid cells = grid_over(header->width, header->height, budget->cell);
    if (cells.columns * cells.rows < budget->min_tokens) {
        const double growth = sqrt(min_pixels / (width * height));
        cells = grid_over((int64_t)ceil(width * growth), (int64_t)ceil(height * growth), budget->cell);
    }
    if (cells.columns * cells.rows > budget->max_tokens)
        cells = largest_grid(header->width, header->height, budget);

    image_canvas canvas = {.width = (int)cells.columns * budget->cell,
                           .height = (int)cells.rows * budget->cell,
                           .tokens = (int)(cells.columns * cells.rows)};
    double scale = fmin(canvas.width / width, canvas.height / height);
    if (width * height >= min_pixels) scale = fmin(scale, 1); /* only a small image is enlarged */
    canvas.content_width = (int)fmin(fmax(floor(width * scale), 1), canvas.width);
    canvas.content_height = (int)fmin(fmax(floor(height * scale), 1), canvas.height);
    return canvas;
}

/* ---- Decoding */

uint64_t image_working_bytes(const image_header *header, const image_canvas *canvas) {
    return header->decode_bytes + resizer_bytes(header, canvas);
}

sluice_status image_decode(span file, const image_canvas *canvas, uint8_t *pixels, sluice_error *err) {
    const image_codec *codec;
    image_header header;
    TRY(read_header(file, &codec, &header, err));
    resizer *rows = pixels ? resizer_new(&header, canvas, pixels) : NULL;
    if (pixels && !rows) return FAIL_NO_MEMORY(err);
    const sluice_status status = codec->decode(file, rows, err);
    free(rows);
    return name_damage(codec, status, err);
}

sluice_status sluice_image_verify(sluice_text file, sluice_error *err) {
    return image_decode(file, NULL, NULL, err);
}

uint64_t sluice_image_verify_bytes(sluice_text file) {
    image_header header;
    return image_read_header(file, &header, NULL) == SLUICE_OK ? header.decode_bytes : 0;
}

/* jpeg.c - JPEG through libjpeg-turbo, with its default arithmetic, which is also Pillow's. */
#include <setjmp.h>
#include <stdio.h> /* jpeglib.h needs it */

#include <jpeglib.h>

#include <jerror.h>

#include "formats/image/codec.h"

/* ---- Markers */

enum { MARKER_APP1 = 0xe1, MARKER_SCAN = 0xda, MARKER_END = 0xd9 };

/* Padding, an escaped 0xff, a restart and the start of the image have no length after them. */
static bool stands_alone(uint8_t marker) {
    return marker <= 1 || marker == 0xff || (marker >= 0xd0 && marker < MARKER_END);
}

/* Finds the EXIF data and the end of the image. Each scan is a pass over every block, and can be a dozen
 * bytes long, so they are counted before any is decoded. */
static sluice_status walk_markers(span file, image_layout *layout, sluice_error *err) {
    int scans = 0;
    for (size_t at = 0; at + 1 < file.size;) {
        const char *found = memchr(file.data + at, 0xff, file.size - 1 - at);
        if (!found) break;
        at = (size_t)(found - file.data) + 1;
        const uint8_t marker = (uint8_t)file.data[at];
        if (marker == MARKER_END) return SLUICE_OK;
        if (stands_alone(marker)) continue;

        const size_t length = MAX_OF(number_at(file, at + 1, 2, true), 2);
        if (length >= file.size - at) break;
        const span data = {file.data + at + 3, length - 2};
        if (marker == MARKER_APP1 && !layout->exif.size && has_bytes(data, 0, "Exif\0\0", 6))
            layout->exif = data;
        if (marker == MARKER_SCAN && ++scans > IMAGE_MAX_JPEG_SCANS)
            return FAIL(err, SLUICE_E_UNSUPPORTED,
                        "the JPEG file has more than %d scans: save it as a baseline JPEG",
                        IMAGE_MAX_JPEG_SCANS);
        at += 1 + length;
    }
    return FAIL_CUT_SHORT(err);
}

/* ---- The library */

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr handlers;
    jmp_buf escape;
    span file;
    image_layout *layout; /* to fill; without it, the rows are decoded */
    resizer *rows;
    sluice_error *err;
} decoder;

static void on_error(j_common_ptr jpeg) {
    longjmp(((decoder *)jpeg->client_data)->escape, 1);
}

/* libjpeg only warns of missing or corrupt data, and goes on with grey. Cameras do cause the warnings that
 * are let through here, and no pixel is lost by them. */
static void on_message(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    const bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                          code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && !harmless) on_error(jpeg);
}

static void describe(struct jpeg_decompress_struct *jpeg, image_layout *layout) {
    layout->width = jpeg->image_width;
    layout->height = jpeg->image_height;
    layout->decode_bytes = (uint64_t)jpeg->image_width * 256 + 256 * KIB; /* a few rows of blocks */
    if (!jpeg_has_multiple_scans(jpeg)) return;
    for (int i = 0; i < jpeg->num_components; i++) {
        const jpeg_component_info *plane = &jpeg->comp_info[i];
        layout->decode_bytes += (uint64_t)(plane->width_in_blocks + MAX_SAMP_FACTOR) *
                                (plane->height_in_blocks + MAX_SAMP_FACTOR) * sizeof(JBLOCK);
    }
}

/* In place. As Adobe's programs write them, the samples are the light that each ink lets through. */
static void cmyk_to_rgb(uint8_t *row, size_t width) {
    for (size_t x = 0; x < width; x++) {
        const unsigned light = row[4 * x + 3];
        for (size_t c = 0; c < 3; c++) row[3 * x + c] = (uint8_t)((row[4 * x + c] * light + 127) / 255);
    }
}

static void read_rows(struct jpeg_decompress_struct *jpeg, resizer *rows) {
    const bool inks = jpeg->out_color_space == JCS_CMYK;
    if (!inks) jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY row = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->output_width * 4, 1);
    while (jpeg->output_scanline < jpeg->output_height) {
        jpeg_read_scanlines(jpeg, row, 1);
        if (inks) cmyk_to_rgb(row[0], jpeg->output_width);
        resizer_add_row(rows, row[0], 3);
    }
}

static sluice_status explain(decoder *d) {
    const int code = d->handlers.msg_code;
    if (code == JERR_OUT_OF_MEMORY) return FAIL_NO_MEMORY(d->err);
    if (code == JWRN_JPEG_EOF) return FAIL_CUT_SHORT(d->err);
    char message[JMSG_LENGTH_MAX];
    d->handlers.format_message((j_common_ptr)&d->jpeg, message);
    if (code == JERR_BAD_PRECISION || code == JERR_SOF_UNSUPPORTED || code == JERR_IMAGE_TOO_BIG)
        return FAIL(d->err, SLUICE_E_UNSUPPORTED, "this kind of JPEG file is not read: %s", message);
    return FAIL(d->err, SLUICE_E_FORMAT, "%s", message);
}

static sluice_status catch_errors(decoder *d) {
    if (setjmp(d->escape)) return explain(d);
    jpeg_create_decompress(&d->jpeg);
    jpeg_mem_src(&d->jpeg, (const unsigned char *)d->file.data, d->file.size);
    jpeg_read_header(&d->jpeg, TRUE);
    if (d->layout)
        describe(&d->jpeg, d->layout);
    else
        read_rows(&d->jpeg, d->rows);
    return SLUICE_OK;
}

static sluice_status run(decoder *d) {
    d->jpeg.err = jpeg_std_error(&d->handlers);
    d->jpeg.client_data = d;
    d->handlers.error_exit = on_error;
    d->handlers.emit_message = on_message;
    const sluice_status status = catch_errors(d);
    jpeg_destroy_decompress(&d->jpeg);
    return status;
}

static sluice_status read_layout(span file, image_layout *layout, sluice_error *err) {
    TRY(run(&(decoder){.file = file, .layout = layout, .err = err}));
    return walk_markers(file, layout, err);
}

static sluice_status decode(span file, resizer *rows, sluice_error *err) {
    return run(&(decoder){.file = file, .rows = rows, .err = err});
}

const image_codec JPEG_CODEC = {"JPEG", read_layout, decode};

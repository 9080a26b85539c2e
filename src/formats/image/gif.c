/* gif.c - a GIF's first frame, through giflib. As in Pillow, the image grows to hold a frame that overhangs
 * it, and around a smaller frame lies the transparent colour, or else the palette's first. */
#include <gif_lib.h>
#include <stdlib.h>

#include "formats/image/codec.h"

enum { COLOURS = 256, RGBA = 4 };

typedef struct {
    span rest;
    bool ran_out;
    GifFileType *gif;
    int transparent; /* an index, or NO_TRANSPARENT_COLOR */
    size_t width, height;
} decoder;

static int read_bytes(GifFileType *gif, GifByteType *out, int wanted) {
    decoder *d = gif->UserData;
    const size_t count = MIN_OF((size_t)wanted, d->rest.size);
    d->ran_out |= count < (size_t)wanted;
    memcpy(out, d->rest.data, count);
    d->rest = span_after(d->rest, count);
    return (int)count;
}

static sluice_status explain(const decoder *d, int code, sluice_error *err) {
    if (d->ran_out) return FAIL_CUT_SHORT(err);
    if (code == D_GIF_ERR_NOT_ENOUGH_MEM) return FAIL_NO_MEMORY(err);
    const char *message = GifErrorString(code);
    return FAIL(err, SLUICE_E_FORMAT, "%s", message ? message : "its data cannot be decoded");
}

static sluice_status check(const decoder *d, int result, sluice_error *err) {
    return result == GIF_OK ? SLUICE_OK : explain(d, d->gif->Error, err);
}

static sluice_status read_extension(decoder *d, sluice_error *err) {
    int kind;
    GifByteType *block; /* its first byte is its length */
    TRY(check(d, DGifGetExtension(d->gif, &kind, &block), err));
    GraphicsControlBlock control;
    if (block && kind == GRAPHICS_EXT_FUNC_CODE &&
        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
        d->transparent = control.TransparentColor;
    while (block) TRY(check(d, DGifGetExtensionNext(d->gif, &block), err));
    return SLUICE_OK;
}

/* Reads up to the first frame's pixels. The caller closes d->gif, whatever this returns. */
static sluice_status open_frame(decoder *d, span file, sluice_error *err) {
    *d = (decoder){.rest = file, .transparent = NO_TRANSPARENT_COLOR};
    int code = 0;
    d->gif = DGifOpen(d, read_bytes, &code);
    if (!d->gif) return explain(d, code, err);
    for (;;) {
        GifRecordType record;
        TRY(check(d, DGifGetRecordType(d->gif, &record), err));
        if (record == IMAGE_DESC_RECORD_TYPE) break;
        if (record != EXTENSION_RECORD_TYPE) return FAIL(err, SLUICE_E_FORMAT, "it has no frame");
        TRY(read_extension(d, err));
    }
    TRY(check(d, DGifGetImageDesc(d->gif), err));
    const GifImageDesc *frame = &d->gif->Image;
    if (frame->Width <= 0 || frame->Height <= 0)
        return FAIL(err, SLUICE_E_FORMAT, "its first frame is empty");
    d->width = (size_t)MAX_OF(d->gif->SWidth, frame->Left + frame->Width);
    d->height = (size_t)MAX_OF(d->gif->SHeight, frame->Top + frame->Height);
    return SLUICE_OK;
}

static sluice_status skip_pixels(decoder *d, sluice_error *err) {
    int code_bits;
    GifByteType *block;
    TRY(check(d, DGifGetCode(d->gif, &code_bits, &block), err));
    while (block) TRY(check(d, DGifGetCodeNext(d->gif, &block), err));
    return SLUICE_OK;
}

static sluice_status read_layout(span file, image_layout *layout, sluice_error *err) {
    decoder d;
    sluice_status status = open_frame(&d, file, err);
    if (status == SLUICE_OK) status = skip_pixels(&d, err);
    DGifCloseFile(d.gif, NULL);
    *layout = (image_layout){.width = (uint32_t)d.width,
                             .height = (uint32_t)d.height,
                             .decode_bytes = d.width * (d.height + RGBA) + 64 * KIB};
    return status;
}

static sluice_status read_indices(decoder *d, uint8_t *indices, sluice_error *err) {
    static const struct {
        int first, step;
    } PASSES[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}}; /* a plain file's, then an interlaced one's */
    const GifImageDesc frame = d->gif->Image;
    memset(indices, MAX_OF(d->transparent, 0), d->width * d->height);
    for (size_t pass = frame.Interlace; pass < (frame.Interlace ? COUNT_OF(PASSES) : 1); pass++)
        for (int y = PASSES[pass].first; y < frame.Height; y += PASSES[pass].step)
            TRY(check(d, DGifGetLine(d->gif, indices + (frame.Top + y) * d->width + frame.Left, frame.Width),
                      err));
    return SLUICE_OK;
}

static void add_rows(const decoder *d, const uint8_t *indices, uint8_t *row, resizer *rows) {
    const ColorMapObject *map = d->gif->Image.ColorMap ? d->gif->Image.ColorMap : d->gif->SColorMap;
    uint8_t palette[COLOURS][RGBA];
    for (int i = 0; i < COLOURS; i++) {
        const uint8_t grey = map ? 0 : (uint8_t)i;
        const GifColorType c = map && i < map->ColorCount ? map->Colors[i] : (GifColorType){grey, grey, grey};
        memcpy(palette[i], (uint8_t[]){c.Red, c.Green, c.Blue, i == d->transparent ? 0 : 255}, RGBA);
    }
    for (size_t y = 0; y < d->height; y++) {
        for (size_t x = 0; x < d->width; x++) memcpy(row + x * RGBA, palette[*indices++], RGBA);
        resizer_add_row(rows, row, RGBA);
    }
}

static sluice_status read_rows(decoder *d, resizer *rows, sluice_error *err) {
    uint8_t *indices = malloc(d->width * (d->height + RGBA)); /* and one row of colours */
    if (!indices) return FAIL_NO_MEMORY(err);
    const sluice_status status = read_indices(d, indices, err);
    if (status == SLUICE_OK) add_rows(d, indices, indices + d->width * d->height, rows);
    free(indices);
    return status;
}

static sluice_status decode(span file, resizer *rows, sluice_error *err) {
    decoder d;
    sluice_status status = open_frame(&d, file, err);
    if (status == SLUICE_OK) status = read_rows(&d, rows, err);
    DGifCloseFile(d.gif, NULL);
    return status;
}

const image_codec GIF_CODEC = {"GIF", read_layout, decode};

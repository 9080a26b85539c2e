/* Usage: image_driver MIN_TOKENS MAX_TOKENS [WIDTH HEIGHT] < FILE
 * Writes one line of numbers about the image and then its canvas, or the error on one line, with status 1.
 * Given a size, it reads no file and writes the line alone. It leaves stderr to the libraries, which must not
 * use it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "formats/image/image.h"

static image_canvas describe(const image_header *header, const image_budget *budget) {
    const image_canvas c = image_fit(header, budget);
    printf("%d %d %d %d %d %d %d %" PRIu64 "\n", header->width, header->height, c.content_width,
           c.content_height, c.width, c.height, c.tokens, image_working_bytes(header, &c));
    return c;
}

static sluice_status decode(span file, const image_budget *budget, sluice_error *err) {
    image_header header;
    TRY(image_read_header(file, &header, err));
    const image_canvas canvas = describe(&header, budget);
    uint8_t *pixels = malloc(image_canvas_bytes(&canvas));
    if (!pixels) abort();
    const sluice_status status = image_decode(file, &canvas, pixels, err);
    if (status == SLUICE_OK) fwrite(pixels, 1, image_canvas_bytes(&canvas), stdout);
    free(pixels);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 3) return 2;
    const image_budget budget = {28, atoi(argv[1]), atoi(argv[2])};
    if (argc == 5) {
        describe(&(image_header){.width = atoi(argv[3]), .height = atoi(argv[4]), .orientation = 1}, &budget);
        return 0;
    }
    buffer file = {0};
    char block[1 << 16];
    for (size_t size; (size = fread(block, 1, sizeof block, stdin)) > 0;)
        buffer_append(&file, (span){block, size});
    sluice_error err;
    const sluice_status status = decode(buffer_span(&file), &budget, &err);
    if (status != SLUICE_OK) puts(err.message);
    buffer_free(&file);
    return status != SLUICE_OK;
}

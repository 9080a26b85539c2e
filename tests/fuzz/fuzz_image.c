/* The input is an image file. It is refused with a message, or fills a canvas that keeps to the budget. */
#include <stdlib.h>

#include "formats/image/image.h"
#include "fuzz/fuzz.h"

enum { MOST_PIXELS = 1 << 18 }; /* more would find nothing new, slowly */

void fuzz_setup(void) {}

void fuzz_seeds(seed_sink *add) {
    static const char *const names[] = {"palette.png", "turned.png",    "turned.jpg",  "cmyk-progressive.jpg",
                                        "lossy.webp",  "animated.webp", "animated.gif"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        buffer file =
            read_whole_file(fuzz_join(fuzz_source_path("tests/fixtures/images").text, names[i]).text);
        add(buffer_span(&file));
        buffer_free(&file);
    }
}

static bool is_refusal(sluice_status status, const sluice_error *err) {
    return (status == SLUICE_E_FORMAT || status == SLUICE_E_UNSUPPORTED) && err->status == status &&
           err->message[0] && is_utf8(span_of(err->message));
}

void fuzz_one(span input) {
    image_header header;
    sluice_error err = {0};
    sluice_status status = image_read_header(input, &header, &err);
    if (status != SLUICE_OK) {
        REQUIRE(is_refusal(status, &err));
        return;
    }
    /* Small cells, so that even the seeds are sometimes shrunk. */
    const image_budget budget = {.cell = 2 + (int)(input.size % 7), .min_tokens = 6, .max_tokens = 20};
    const image_canvas canvas = image_fit(&header, &budget);
    REQUIRE(canvas.tokens >= 1 && canvas.tokens <= budget.max_tokens);
    REQUIRE(canvas.width * canvas.height == canvas.tokens * budget.cell * budget.cell);
    REQUIRE(header.decode_bytes <= IMAGE_MAX_DECODE_BYTES);
    if (header.width * header.height > MOST_PIXELS) return;

    uint8_t *pixels = malloc(image_canvas_bytes(&canvas));
    REQUIRE(pixels);
    status = image_decode(input, &canvas, pixels, &err);
    REQUIRE(status == SLUICE_OK || is_refusal(status, &err));
    REQUIRE(image_decode(input, &canvas, NULL, &err) == status);
    free(pixels);
}

/* The resize is antialiased bicubic in integers, as PyTorch does it for 8-bit images: first along the shown
 * x, then along y, with 8-bit values between. A tower amplifies a difference of one level, so the rounding
 * here is part of the model. Both passes run in the file's own orientation, with mirrored filters where the
 * image is mirrored, and only the finished rows are turned. */
#include "formats/image/resize.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

enum { RGB = 3, MOST_FRACTION_BITS = 22 };

/* The samples that one output is made from. */
typedef struct {
    int first, count;
} window;

/* Along one of the file's axes. */
typedef struct {
    int inputs, outputs;
    bool mirrored;
    int taps; /* the longest window */
    int fraction_bits;
    window *windows;  /* [outputs] */
    int16_t *weights; /* [outputs][taps] */
} filter;

struct resizer {
    filter across, down;
    bool transposed; /* the file's rows are shown as columns, so the pass down the file comes first */
    int rows_in, rows_out;

    uint8_t *opaque;   /* [across.inputs][RGB] */
    uint8_t *narrowed; /* [across.outputs][RGB] */
    size_t ring_row_bytes;
    uint8_t *ring;    /* [down.taps][ring_row_bytes]: the latest rows */
    int32_t *sums;    /* [ring_row_bytes] */
    uint8_t *blended; /* [ring_row_bytes] */

    uint8_t *origin;                /* where the first pixel of the first row goes */
    ptrdiff_t pixel_step, row_step; /* in bytes of the canvas */
};

/* ---- Filters */

static double cubic(double x) {
    const double a = -0.5;
    x = fabs(x);
    if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? ((a * x - 5 * a) * x + 8 * a) * x - 4 * a : 0;
}

/* Shrinking widens the kernel, which is what removes aliasing. */
static double stretch_of(const filter *f) {
    return MAX_OF((double)f->inputs / f->outputs, 1.0);
}

static filter filter_between(int inputs, int outputs, bool mirrored) {
    filter f = {.inputs = inputs, .outputs = outputs, .mirrored = mirrored};
    if (inputs != outputs) f.taps = MIN_OF(2 * (int)ceil(2 * stretch_of(&f)) + 1, inputs);
    return f;
}

/* One output's kernel, in the order in which the image is shown. */
typedef struct {
    window samples;
    double centre, squeeze, total;
} kernel;

static double weight_of(const kernel *k, int tap) {
    return cubic((k->samples.first + tap - k->centre + 0.5) * k->squeeze) / k->total;
}

static kernel kernel_of(const filter *f, int output) {
    const double centre = (double)f->inputs / f->outputs * (output + 0.5), reach = 2 * stretch_of(f);
    const int first = MAX_OF((int)(centre - reach + 0.5), 0);
    const int end = MIN_OF((int)(centre + reach + 0.5), f->inputs);
    kernel k = {{first, end - first}, centre, 1 / stretch_of(f), 1};
    double total = 0;
    for (int tap = 0; tap < k.samples.count; tap++) total += weight_of(&k, tap);
    k.total = total;
    return k;
}

/* As many as leave the largest weight within 16 signed bits. */
static int fraction_bits_of(const filter *f) {
    double largest = 0;
    for (int output = 0; output < f->outputs; output++) {
        const kernel k = kernel_of(f, output);
        for (int tap = 0; tap < k.samples.count; tap++) largest = fmax(largest, weight_of(&k, tap));
    }
    int bits = MOST_FRACTION_BITS;
    while (lround(ldexp(largest, bits)) > INT16_MAX) bits--;
    return bits;
}

static void fill_filter(filter *f) {
    if (!f->taps) return;
    f->fraction_bits = fraction_bits_of(f);
    for (int output = 0; output < f->outputs; output++) {
        const kernel k = kernel_of(f, f->mirrored ? f->outputs - 1 - output : output);
        const int count = k.samples.count;
        assert(count <= f->taps);
        f->windows[output] = f->mirrored ? (window){f->inputs - k.samples.first - count, count} : k.samples;
        int16_t *weights = f->weights + (size_t)output * f->taps;
        for (int tap = 0; tap < count; tap++)
            weights[tap] =
                (int16_t)lround(ldexp(weight_of(&k, f->mirrored ? count - 1 - tap : tap), f->fraction_bits));
    }
}

/* ---- Memory: one block, which starts with the resizer */

static resizer describe(const image_header *header, const image_canvas *canvas) {
    const int turn = header->orientation;
    const bool mirrors_rows = turn == 2 || turn == 3 || turn == 7 || turn == 8;
    const bool mirrors_columns = turn == 3 || turn == 4 || turn == 6 || turn == 7;
    resizer r = {.transposed = turn >= 5};
    const filter x =
        filter_between(header->width, canvas->content_width, r.transposed ? mirrors_columns : mirrors_rows);
    const filter y =
        filter_between(header->height, canvas->content_height, r.transposed ? mirrors_rows : mirrors_columns);
    r.across = r.transposed ? y : x;
    r.down = r.transposed ? x : y;
    r.ring_row_bytes = (size_t)(r.transposed ? r.across.inputs : r.across.outputs) * RGB;
    return r;
}

static void *carve(char *block, size_t *used, size_t bytes) {
    const size_t start = ROUND_UP(*used, 16);
    *used = start + bytes;
    return block ? block + start : NULL;
}

/* Returns the block's size. With no block, that is all that it does. */
static size_t lay_out(resizer *r, char *block) {
    size_t used = sizeof *r;
    filter *filters[] = {&r->across, &r->down};
    for (size_t i = 0; i < COUNT_OF(filters); i++) {
        filter *f = filters[i];
        f->windows = carve(block, &used, (size_t)f->outputs * sizeof(window));
        f->weights = carve(block, &used, (size_t)f->outputs * f->taps * sizeof(int16_t));
    }
    r->opaque = carve(block, &used, (size_t)r->across.inputs * RGB);
    r->narrowed = carve(block, &used, (size_t)r->across.outputs * RGB);
    r->ring = carve(block, &used, r->down.taps * r->ring_row_bytes);
    r->sums = carve(block, &used, r->ring_row_bytes * sizeof(int32_t));
    r->blended = carve(block, &used, r->ring_row_bytes);
    return used;
}

uint64_t resizer_bytes(const image_header *header, const image_canvas *canvas) {
    resizer r = describe(header, canvas);
    return lay_out(&r, NULL);
}

/* A mirrored axis starts at its far end and walks back. */
static ptrdiff_t start_axis(resizer *r, const filter *f, ptrdiff_t step) {
    if (!f->mirrored) return step;
    r->origin += (f->outputs - 1) * step;
    return -step;
}

resizer *resizer_new(const image_header *header, const image_canvas *canvas, uint8_t *pixels) {
    assert(canvas->content_width <= canvas->width && canvas->content_height <= canvas->height);
    resizer *r = malloc(resizer_bytes(header, canvas));
    if (!r) return NULL;
    *r = describe(header, canvas);
    lay_out(r, (char *)r);
    fill_filter(&r->across);
    fill_filter(&r->down);

    const ptrdiff_t line = (ptrdiff_t)canvas->width * RGB;
    r->origin = memset(pixels, 0, image_canvas_bytes(canvas));
    r->pixel_step = start_axis(r, &r->across, r->transposed ? line : RGB);
    r->row_step = start_axis(r, &r->down, r->transposed ? RGB : line);
    return r;
}

/* ---- Rows */

static uint8_t to_level(int32_t sum, int fraction_bits) {
    const int32_t level = (sum + (1 << (fraction_bits - 1))) >> fraction_bits;
    return (uint8_t)MIN_OF(MAX_OF(level, 0), 255);
}

static const uint8_t *lay_over_white(resizer *r, const uint8_t *restrict rgba) {
    uint8_t *restrict out = r->opaque;
    for (int x = r->across.inputs; x > 0; x--, rgba += 4, out += RGB) {
        const unsigned alpha = rgba[RGB];
        if (alpha == 255)
            memcpy(out, rgba, RGB);
        else
            for (int c = 0; c < RGB; c++) out[c] = (uint8_t)(255 - ((255u - rgba[c]) * alpha + 127) / 255);
    }
    return r->opaque;
}

static const uint8_t *resize_across(resizer *r, const uint8_t *row) {
    const filter f = r->across;
    if (!f.taps) return row;
    uint8_t *restrict out = r->narrowed;
    for (int x = 0; x < f.outputs; x++, out += RGB) {
        const int16_t *weights = f.weights + (size_t)x * f.taps;
        const uint8_t *in = row + (size_t)f.windows[x].first * RGB;
        int32_t sums[RGB] = {0};
        for (int tap = 0; tap < f.windows[x].count; tap++, in += RGB)
            for (int c = 0; c < RGB; c++) sums[c] += weights[tap] * in[c];
        for (int c = 0; c < RGB; c++) out[c] = to_level(sums[c], f.fraction_bits);
    }
    return r->narrowed;
}

static uint8_t *ring_row(const resizer *r, int row) {
    return r->ring + (size_t)(row % r->down.taps) * r->ring_row_bytes;
}

/* The next output of the pass down the file, all of whose rows are in the ring. */
static const uint8_t *blend_rows(resizer *r) {
    const window rows = r->down.windows[r->rows_out];
    const size_t bytes = r->ring_row_bytes;
    const int fraction_bits = r->down.fraction_bits;
    int32_t *restrict sums = memset(r->sums, 0, bytes * sizeof *sums);
    for (int tap = 0; tap < rows.count; tap++) {
        const int16_t weight = r->down.weights[(size_t)r->rows_out * r->down.taps + tap];
        const uint8_t *in = ring_row(r, rows.first + tap);
        for (size_t i = 0; i < bytes; i++) sums[i] += weight * in[i];
    }
    uint8_t *out = r->blended;
    for (size_t i = 0; i < bytes; i++) out[i] = to_level(sums[i], fraction_bits);
    return out;
}

static void draw_row(resizer *r, const uint8_t *row) {
    if (r->transposed) row = resize_across(r, row);
    uint8_t *out = r->origin + r->rows_out++ * r->row_step;
    const ptrdiff_t step = r->pixel_step, count = r->across.outputs;
    if (step == RGB)
        memcpy(out, row, (size_t)count * RGB);
    else
        for (ptrdiff_t x = 0; x < count; x++) memcpy(out + x * step, row + x * RGB, RGB);
}

static bool can_blend(const resizer *r) {
    if (r->rows_out == r->down.outputs) return false;
    const window rows = r->down.windows[r->rows_out];
    return rows.first + rows.count <= r->rows_in;
}

void resizer_add_row(resizer *r, const uint8_t *row, int channels) {
    if (!r) return;
    assert(r->rows_in < r->down.inputs);
    const int index = r->rows_in++;
    if (channels > RGB) row = lay_over_white(r, row);
    if (!r->transposed) row = resize_across(r, row);
    if (!r->down.taps) {
        draw_row(r, row);
        return;
    }
    memcpy(ring_row(r, index), row, r->ring_row_bytes);
    while (can_blend(r)) draw_row(r, blend_rows(r));
}

/* dot.h - rows of weights, as they lie in the file, times a few vectors. Thread-safe.
 *
 * For a block format the vector is first packed: each group of 16 values is rounded to 16-bit levels under
 * a scale of its own, so an outlier costs only its 15 neighbours any precision. A group of weights times a
 * group of values is then an exact integer. Plain numbers (F32, F16, BF16) are multiplied in f32.
 *
 * dot.c is the specification. Each instruction set in simd/ gives the same bits as it, and no result
 * depends on the other rows or vectors of a call. A value that is not finite makes its products so too. */
#ifndef SLUICE_FORMATS_QUANT_DOT_H
#define SLUICE_FORMATS_QUANT_DOT_H

#include <stddef.h>

#include "formats/quant/quant.h"

enum {
    DOT_SUMS = 16, /* running sums in a product: group or column i goes to sum i % 16 */
    DOT_SPAN = DOT_SUMS * QUANT_GROUP,
    DOT_VECTORS = 16,            /* the most in one call */
    DOT_LEVEL = 127 * 256 + 127, /* the largest level: some kernels hold one as two signed bytes */
    DOT_COLS_STEP = 32           /* a count of columns is a multiple of this, and whole blocks */
};

/* A group with no larger value counts as zeros, so that the inverse of a scale is finite. */
#define DOT_TINY 0x1p-100f

/* DOT_SPAN values of a packed vector, whose last span is filled up with zeros. */
typedef struct {
    int16_t level[DOT_SPAN]; /* in an order that only the kernels which packed it know */
    float scale[DOT_SUMS];   /* NaN for a group that is not finite */
    float sum[DOT_SUMS];     /* of the group's rounded values, for the weights' offset */
    int32_t bias[DOT_SUMS];  /* -128 times the sum of its levels, for kernels whose weights are unsigned */
} dot_span;

typedef struct {
    const float *x;         /* read for plain numbers */
    const dot_span *packed; /* read for block formats */
    float *y;
} dot_vector;

typedef struct {
    const char *name;
    /* Writes dot_spans(cols) spans. */
    void (*pack)(dot_span *out, const float *x, int cols);
    /* y[r] = (row r) . x, for each of `count` vectors. */
    void (*multiply)(quant_type type, const void *weights, int rows, int cols, const dot_vector *vectors,
                     int count);
    /* y += the sum of x[r] * (row r), row after row. For F16 and F32 only. */
    void (*add_rows)(quant_type type, const void *weights, int rows, int cols, const dot_vector *vectors,
                     int count);
} dot_kernels;

static inline int64_t dot_spans(int cols) {
    return (cols + DOT_SPAN - 1) / DOT_SPAN;
}

static inline bool dot_needs_packing(quant_type type) {
    return type != QUANT_F32 && type != QUANT_F16 && type != QUANT_BF16;
}

/* But for the first, each is NULL on a processor that cannot run it. */
const dot_kernels *dot_scalar(void);
const dot_kernels *dot_avx2(void);
const dot_kernels *dot_avx512(void);
const dot_kernels *dot_neon(void);

const dot_kernels *dot_fastest(void);

#endif

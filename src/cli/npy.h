/* npy.h - writes a float32 matrix in NumPy's format, a row at a time. The file gets its name only when it
 * is whole, so a failure leaves what was there before. A pipe or a device is written directly. */
#ifndef SLUICE_CLI_NPY_H
#define SLUICE_CLI_NPY_H

#include <stdio.h>

#include "sluice.h"

/* Starts as {0}. */
typedef struct {
    FILE *file;
    char *path;
    char *partial_path; /* NULL when writing directly */
    size_t columns;
} npy_writer;

bool npy_open(npy_writer *w, const char *path, size_t rows, size_t columns, sluice_error *err);
bool npy_write_row(npy_writer *w, const float *row, sluice_error *err);
bool npy_commit(npy_writer *w, sluice_error *err);

/* Removes a file that was not committed. Safe at any point. */
void npy_close(npy_writer *w);

#endif

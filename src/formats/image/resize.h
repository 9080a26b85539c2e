/* resize.h - takes a file's rows as they are decoded, and draws them on the canvas, turned upright and
 * resized. It keeps only the few rows that the filter spans, so a large photo is never held whole. One thread
 * uses a resizer. */
#ifndef SLUICE_FORMATS_IMAGE_RESIZE_H
#define SLUICE_FORMATS_IMAGE_RESIZE_H

#include "formats/image/image.h"

typedef struct resizer resizer;

uint64_t resizer_bytes(const image_header *header, const image_canvas *canvas);

/* Blackens `pixels`. NULL if memory runs out. Release it with free(). */
resizer *resizer_new(const image_header *header, const image_canvas *canvas, uint8_t *pixels);

/* The file's next row, in RGB or RGBA. A NULL resizer ignores it. */
void resizer_add_row(resizer *r, const uint8_t *row, int channels);

#endif

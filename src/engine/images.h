/* images.h - a prompt's images: their files, which are decoded only when a step needs them, and the keys that
 * stand for them in the prefix cache. Immutable, and shared by a prompt and its requests on any threads. */
#ifndef SLUICE_ENGINE_IMAGES_H
#define SLUICE_ENGINE_IMAGES_H

#include <stdatomic.h>

#include "base/sha256.h"
#include "text/chat/chat.h"

typedef struct {
    placed_image placed; /* its file is a copy */
    sha256_hash hash;    /* of the file */
} prompt_image;

typedef struct {
    atomic_int holders;
    size_t count;
    prompt_image image[]; /* by position. The files follow. */
} image_set;

static inline int image_start(const prompt_image *image) {
    return (int)image->placed.start;
}

static inline int image_end(const prompt_image *image) {
    return image_start(image) + image->placed.canvas.tokens;
}

/* No images give NULL, which the next two accept. */
sluice_status image_set_new(image_set **out, const placed_image *images, size_t count, sluice_error *err);
image_set *image_set_hold(image_set *set);
void image_set_release(image_set *set);

/* The first image that ends after `position`, or NULL. */
const prompt_image *image_after(const image_set *set, int position);

/* Turns a prompt's ids into its keys. A text token's key is its id. An image's placeholders, and the token
 * that opens it, get negative keys: each is 31 bits of a hash of the file, its canvas and the `tower`, so it
 * takes SHA256_WORDS of them in a row to tell images apart for certain. */
void image_set_write_keys(const image_set *set, const uint64_t tower[2], int32_t *ids);

#endif

#include "engine/images.h"

#include <stdlib.h>

static int by_start(const void *a, const void *b) {
    const size_t first = ((const prompt_image *)a)->placed.start,
                 second = ((const prompt_image *)b)->placed.start;
    return (first > second) - (first < second);
}

sluice_status image_set_new(image_set **out, const placed_image *images, size_t count, sluice_error *err) {
    *out = NULL;
    if (count == 0) return SLUICE_OK;
    size_t bytes = sizeof(image_set) + count * sizeof(prompt_image);
    for (size_t i = 0; i < count; i++) bytes += images[i].file.size;
    image_set *set = malloc(bytes);
    if (!set) return FAIL(err, SLUICE_E_MEMORY, "no memory for %zu images of %zu bytes in all", count, bytes);
    atomic_init(&set->holders, 1);
    set->count = count;
    char *copy = (char *)(set->image + count);
    for (size_t i = 0; i < count; copy += images[i++].file.size) {
        const span file = images[i].file;
        set->image[i] = (prompt_image){images[i], sha256(file.data, file.size)};
        set->image[i].placed.file.data = memcpy(copy, file.data, file.size);
    }
    qsort(set->image, count, sizeof *set->image, by_start);
    *out = set;
    return SLUICE_OK;
}

image_set *image_set_hold(image_set *set) {
    if (set) atomic_fetch_add(&set->holders, 1);
    return set;
}

void image_set_release(image_set *set) {
    if (set && atomic_fetch_sub(&set->holders, 1) == 1) free(set);
}

const prompt_image *image_after(const image_set *set, int position) {
    for (size_t i = 0; set && i < set->count; i++)
        if (image_end(&set->image[i]) > position) return &set->image[i];
    return NULL;
}

/* The id stays part of a key, since in a prompt of ids any token may open an image. */
void image_set_write_keys(const image_set *set, const uint64_t tower[2], int32_t *ids) {
    for (const prompt_image *image = set->image; image < set->image + set->count; image++) {
        const image_canvas *canvas = &image->placed.canvas;
        uint64_t facts[SHA256_WORDS + 6] = {
            tower[0], tower[1], canvas->width, canvas->height, canvas->content_width, canvas->content_height};
        for (int i = 0; i < SHA256_WORDS; i++) facts[COUNT_OF(facts) - 1 - i] = image->hash.word[i];
        const sha256_hash hash = sha256(facts, sizeof facts);
        const int first = MAX_OF(image_start(image) - 1, 0);
        for (int offset = 0; first + offset < image_end(image); offset++) {
            const uint32_t key =
                hash.word[offset % SHA256_WORDS] + (uint32_t)offset + (uint32_t)ids[first + offset];
            ids[first + offset] = -1 - (int32_t)(key & INT32_MAX);
        }
    }
}

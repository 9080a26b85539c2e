/* images.h - a request's images, for a model that has a vision tower. The reader's thread only.
 *
 * As the body is read, each is taken out of its base64 and its header is checked. Once all are known to fit
 * the context, those that the server has not seen before are decoded, and the pixels thrown away. That costs
 * a few milliseconds for a screenshot, and finds damage while the request can still get a 400, or the image a
 * note. The engine decodes an image again only if the prefix cache lacks it. */
#ifndef SLUICE_SERVER_IMAGES_H
#define SLUICE_SERVER_IMAGES_H

#include <stdatomic.h>

#include "server/fields.h"

enum {
    MAX_NEW_MEGAPIXELS = 2000, /* that one request may have decoded */
    REMEMBERED_IMAGES = 4096
};

/* Hashes of the latest files that decoded. Starts as {0}. Any thread may use it, with no lock: a lost entry
 * only costs another decoding. */
typedef struct {
    atomic_uint next;
    _Atomic uint64_t hashes[REMEMBERED_IMAGES];
} sound_images;

/* What the server lends to the reading of one request. */
typedef struct {
    sound_images *sound;
    /* Makes sure of `bytes` beyond task_read_bytes(), and may wait for them. A refusal if there are never so
     * many. */
    bool (*reserve)(void *user, size_t bytes, refusal *why);
    void *user;
} image_resources;

/* What is known of one of a message's images, beside its file. */
typedef struct {
    uint64_t pixels, hash;
    size_t tokens;
    const char *list; /* where it stands in the request */
    size_t index;
} image_facts;

/* Whether the last message can hold an image. */
bool images_are_seen(body_reader *r);

/* Adds an image to the last message, or the note that says why it cannot be read. `source` is a part of any
 * API's, a data URL or bare base64. */
void images_add(body_reader *r, json_object *source);

/* Decodes the images that are new, and puts notes in place of those that fail. */
void images_verify(body_reader *r);

#endif

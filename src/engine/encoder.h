/* encoder.h - turns images into embeddings just before the step that reads them, so one that the prefix cache
 * supplies costs nothing.
 *
 *     worker thread   | decode |                          | decode |
 *     engine thread            | tower | | tower | | tower |        | tower | prefill step |
 *     replies         x x x x x         x         x         x x x x
 *
 * There is one buffer of embeddings, as large as the largest image. It serves one prompt at a time, and holds
 * as many of its next images as fit, so that a single step can take them all with the text around them.
 * Engine thread only. */
#ifndef SLUICE_ENGINE_ENCODER_H
#define SLUICE_ENGINE_ENCODER_H

#include "base/worker_thread.h"
#include "engine/images.h"
#include "runtime/stage.h"

typedef struct image_encoder image_encoder;

/* One prompt's use of the encoder. It must not move until it has been released. */
typedef struct {
    image_encoder *encoder;
    image_set *images;     /* NULL for none */
    sluice_result *result; /* takes the figures about images */
} image_reader;

enum { MOST_ENCODED_IMAGES = 256 };

struct image_encoder {
    stage *stage;
    int capacity; /* in tokens */
    host_buffer pixels, embeddings;

    const image_reader *owner;
    embedding_span span[MOST_ENCODED_IMAGES];
    int span_count, used;                                            /* `used` counts tokens */
    enum { ENCODER_IDLE, ENCODER_DECODING, ENCODER_IN_TOWER } state; /* of the owner's next image */
    tower_job job;

    /* The worker's while it runs. It may outlast the request that it began for. */
    worker_thread *worker;
    image_set *decoded_set;
    const prompt_image *decoded;
    sluice_error decode_error;
};

/* Takes zeros, and does nothing on a stage with no tower. Closing is safe after a failure. */
sluice_status encoder_open(image_encoder *e, stage *s, sluice_error *err);
void encoder_close(image_encoder *e);

typedef enum {
    IMAGES_READY,    /* nothing more can be done for them before a step */
    IMAGES_DECODING, /* ask again later */
    IMAGES_WORKED    /* the tower ran, and may have paused: ask again before any prefill step */
} image_progress;

typedef struct {
    int start, count; /* the tokens that the next step would take */
    double deadline;  /* for the tower */
    int wait_ms;      /* for the worker */
} encoding_slice;

/* Moves the next image among those tokens on. After a failure the reader must be released. */
sluice_status reader_encode(image_reader *r, encoding_slice slice, image_progress *progress,
                            sluice_error *err);

/* How many of `count` tokens from `start` on need no image that is yet to be encoded. */
int reader_ready_tokens(const image_reader *r, int start, int count);

/* Gives a segment of such tokens its embeddings. */
void reader_fill_segment(const image_reader *r, batch_segment *segment);

/* Follows a step: the buffer is free again once `length` has passed all that it holds. */
void reader_advance(const image_reader *r, int length);

/* Gives up the buffer, and any image that is under way. */
void reader_release(const image_reader *r);

#endif

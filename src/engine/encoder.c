#include "engine/encoder.h"

#include "base/clock.h"

static void decode(void *context) {
    image_encoder *e = context;
    const placed_image *image = &e->decoded->placed;
    e->decode_error.status = image_decode(image->file, &image->canvas, e->pixels.data, &e->decode_error);
}

sluice_status encoder_open(image_encoder *e, stage *s, sluice_error *err) {
    const vision_sizes sizes = vision_sizes_of(&s->plan.limits, s->plan.is_gpu);
    if (sizes.tokens == 0) return SLUICE_OK;
    e->stage = s;
    e->capacity = sizes.tokens;
    TRY(host_buffer_open(&e->pixels, s->device, sizes.pixel_bytes, err));
    TRY(host_buffer_open(&e->embeddings, s->device, sizes.embedding_bytes, err));
    return worker_thread_open(&e->worker, decode, e, err);
}

void encoder_close(image_encoder *e) {
    if (!e->stage) return;
    if (e->worker) worker_thread_close(e->worker);
    image_set_release(e->decoded_set);
    host_buffer_close(&e->pixels, e->stage->device);
    host_buffer_close(&e->embeddings, e->stage->device);
    *e = (image_encoder){0};
}

/* ---- What a reader has */

static bool owns_buffer(const image_reader *r) {
    return r->images && r->encoder->owner == r;
}

static int encoded_end(const image_reader *r) {
    const image_encoder *e = r->encoder;
    if (!owns_buffer(r) || e->span_count == 0) return 0;
    return e->span[e->span_count - 1].start + e->span[e->span_count - 1].count;
}

static const prompt_image *next_image(const image_reader *r, int start) {
    return image_after(r->images, MAX_OF(start, encoded_end(r)));
}

int reader_ready_tokens(const image_reader *r, int start, int count) {
    const prompt_image *next = next_image(r, start);
    return next ? MIN_OF(count, MAX_OF(image_start(next) - start, 0)) : count;
}

void reader_fill_segment(const image_reader *r, batch_segment *segment) {
    if (!owns_buffer(r)) return;
    segment->spans = r->encoder->span;
    segment->span_count = r->encoder->span_count;
}

void reader_advance(const image_reader *r, int length) {
    if (owns_buffer(r) && length >= encoded_end(r) && r->encoder->state == ENCODER_IDLE) reader_release(r);
}

void reader_release(const image_reader *r) {
    if (!owns_buffer(r)) return;
    image_encoder *e = r->encoder;
    if (e->state == ENCODER_IN_TOWER) stage_abandon_prefill(e->stage);
    e->owner = NULL;
    e->state = ENCODER_IDLE;
    e->span_count = e->used = 0;
}

/* ---- Encoding */

static bool has_room_for(const image_reader *r, const prompt_image *image) {
    const image_encoder *e = r->encoder;
    return (!e->owner || e->owner == r) && e->span_count < MOST_ENCODED_IMAGES &&
           e->used + image->placed.canvas.tokens <= e->capacity;
}

static void start_decoding(image_reader *r, const prompt_image *image) {
    image_encoder *e = r->encoder;
    image_set_release(e->decoded_set);
    e->decoded_set = image_set_hold(r->images);
    e->decoded = image;
    e->owner = r;
    e->state = ENCODER_DECODING;
    worker_thread_start(e->worker);
}

static sluice_status finish_decoding(image_reader *r, const prompt_image *image, sluice_error *err) {
    image_encoder *e = r->encoder;
    image_set_release(e->decoded_set);
    e->decoded_set = NULL;
    const sluice_error *why = &e->decode_error;
    if (why->status != SLUICE_OK) {
        if (why->status != SLUICE_E_MEMORY) r->result->bad_image = image->placed.number;
        return FAIL(err, why->status, "image %d: %.450s", image->placed.number, why->message);
    }
    float *free_rows = (float *)e->embeddings.data + (int64_t)e->used * e->stage->config->hidden;
    e->job = (tower_job){.canvas = image->placed.canvas, .pixels = e->pixels.data, .embeddings = free_rows};
    e->state = ENCODER_IN_TOWER;
    return SLUICE_OK;
}

static sluice_status run_tower(image_reader *r, const prompt_image *image, double deadline,
                               sluice_error *err) {
    image_encoder *e = r->encoder;
    const double start = clock_seconds();
    TRY(stage_encode(e->stage, &e->job, deadline, err));
    r->result->image_seconds += clock_seconds() - start;
    if (!e->job.finished) return SLUICE_OK;
    r->result->encoded_images++;
    e->span[e->span_count++] = (embedding_span){image_start(image), e->job.canvas.tokens, e->job.embeddings};
    e->used += e->job.canvas.tokens;
    e->state = ENCODER_IDLE;
    return SLUICE_OK;
}

sluice_status reader_encode(image_reader *r, encoding_slice slice, image_progress *progress,
                            sluice_error *err) {
    image_encoder *e = r->encoder;
    const prompt_image *image = next_image(r, slice.start);
    *progress = IMAGES_READY;
    if (!image || image_start(image) >= slice.start + slice.count || !has_room_for(r, image))
        return SLUICE_OK;

    *progress = IMAGES_DECODING;
    if (e->state == ENCODER_IDLE) {
        if (!worker_thread_wait(e->worker, slice.wait_ms)) return SLUICE_OK; /* with a cancelled request's */
        start_decoding(r, image);
    }
    if (e->state == ENCODER_DECODING) {
        if (!worker_thread_wait(e->worker, slice.wait_ms)) return SLUICE_OK;
        TRY(finish_decoding(r, image, err));
    }
    *progress = IMAGES_WORKED;
    return run_tower(r, image, slice.deadline, err);
}

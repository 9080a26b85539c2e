/* A sequence's memory: mapping and copying its pages, and saving them and its state to the host. */
#include <assert.h>

#include "base/arith.h"
#include "models/instance.h"

/* A page is one piece in each of the caches. */
typedef struct {
    uint8_t *first; /* page 0's piece */
    uint64_t bytes;
} page_piece;

enum { MAX_PIECES = 2 * MAX_LAYERS };

static int list_pieces(const model *m, page_piece pieces[MAX_PIECES]) {
    int count = 0;
    for (const layer_memory *l = m->memory.layer; l < m->memory.layer + m->weights.layers; l++) {
        if (l->latents.data)
            pieces[count++] =
                (page_piece){l->latents.data,
                             PAGE_TOKENS * quant_bytes(l->latents.type, LATENT_DIM + l->latents.rope_dims)};
        if (l->keys.data)
            pieces[count++] =
                (page_piece){l->keys.data, PAGE_TOKENS / l->keys.pool * quant_bytes(l->keys.type, INDEX_DIM)};
    }
    return count;
}

void model_map_page(model *m, int sequence, int index, int32_t page) {
    assert(sequence < m->limits.sequences && index < m->memory.pages_per_sequence && page >= 0 &&
           page < m->limits.pages);
    const int64_t entry = (int64_t)sequence * m->memory.pages_per_sequence + index;
    ((int32_t *)m->host_page_table.data)[entry] = page;
    m->stale_from = m->stale_from == m->stale_to ? entry : MIN_OF(m->stale_from, entry);
    m->stale_to = MAX_OF(m->stale_to, entry + 1);
}

void model_copy_page(model *m, int32_t to, int32_t from) {
    page_piece pieces[MAX_PIECES];
    const int count = list_pieces(m, pieces);
    for (const page_piece *p = pieces; p < pieces + count; p++)
        device_copy(m->be->device, STREAM_COMPUTE, p->first + to * p->bytes, p->first + from * p->bytes,
                    p->bytes);
}

uint64_t model_page_bytes(const model *m) {
    page_piece pieces[MAX_PIECES];
    const int count = list_pieces(m, pieces);
    uint64_t bytes = 0;
    for (int i = 0; i < count; i++) bytes += pieces[i].bytes;
    return bytes;
}

sluice_status model_save_page(model *m, int32_t page, void *host, sluice_error *err) {
    page_piece pieces[MAX_PIECES];
    const int count = list_pieces(m, pieces);
    uint8_t *to = host;
    for (const page_piece *p = pieces; p < pieces + count; to += p++->bytes)
        device_copy(m->be->device, STREAM_COMPUTE, to, p->first + page * p->bytes, p->bytes);
    return device_synchronize(m->be->device, STREAM_COMPUTE, err);
}

sluice_status model_load_page(model *m, int32_t page, const void *host, sluice_error *err) {
    page_piece pieces[MAX_PIECES];
    const int count = list_pieces(m, pieces);
    const uint8_t *from = host;
    for (const page_piece *p = pieces; p < pieces + count; from += p++->bytes)
        device_copy(m->be->device, STREAM_COMPUTE, p->first + page * p->bytes, from, p->bytes);
    return device_synchronize(m->be->device, STREAM_COMPUTE, err);
}

uint64_t model_state_bytes(const model *m) {
    return m->memory.state_bytes;
}

static uint8_t *state_of(const model *m, int sequence) {
    return m->memory.states + sequence * m->memory.state_bytes;
}

static sluice_status copy_state(model *m, void *to, const void *from, sluice_error *err) {
    if (m->memory.state_bytes == 0) return SLUICE_OK;
    device_copy(m->be->device, STREAM_COMPUTE, to, from, m->memory.state_bytes);
    return device_synchronize(m->be->device, STREAM_COMPUTE, err);
}

sluice_status model_save_state(model *m, int sequence, void *host, sluice_error *err) {
    return copy_state(m, host, state_of(m, sequence), err);
}

sluice_status model_load_state(model *m, int sequence, const void *host, sluice_error *err) {
    return copy_state(m, state_of(m, sequence), host, err);
}

#include "engine/sequence.h"

#include <assert.h>
#include <stdlib.h>

#include "base/arith.h"

sluice_status sequence_open(sequence *s, int vocab, const tokenizer *tok, sluice_error *err) {
    s->pages = calloc(CEIL_DIV(s->context, PAGE_TOKENS), sizeof *s->pages);
    if (!s->pages) return FAIL(err, SLUICE_E_MEMORY, "no memory for a page table of %d tokens", s->context);
    return sampler_open(&s->sampler, s->model, s->number, vocab, tok, err);
}

void sequence_close(sequence *s) {
    sequence_truncate(s, 0);
    sampler_close(s->sampler);
    free(s->pages);
    *s = (sequence){0};
}

sluice_status sequence_segment(sequence *s, const int32_t *tokens, int count, model_segment *segment,
                               sluice_error *err) {
    assert(count > 0 && count <= s->context - s->length);
    while (s->page_count < CEIL_DIV(s->length + count, PAGE_TOKENS)) {
        const int32_t page = page_take(s->pool);
        if (page == PAGE_NONE)
            return FAIL(err, SLUICE_E_MEMORY, "all %d cache pages are in use", s->pool->count);
        model_map_page(s->model, s->number, s->page_count, page);
        s->pages[s->page_count++] = page;
    }
    *segment = (model_segment){.sequence = s->number, .start = s->length, .count = count, .tokens = tokens};
    return SLUICE_OK;
}

sluice_status sequence_run(sequence *s, model_batch batch, const int32_t *tokens, int count,
                           const sample_request *sampling, sluice_error *err) {
    model_segment segment;
    TRY(sequence_segment(s, tokens, count, &segment, err));
    segment.sampling = sampling;
    batch.segments = 1;
    batch.segment = &segment;
    TRY(model_step(s->model, &batch, err));
    if (segment.status != SLUICE_OK) return model_segment_error(&segment, err);
    s->length += count;
    return SLUICE_OK;
}

void sequence_truncate(sequence *s, int length) {
    assert(length <= s->length);
    while (s->page_count > CEIL_DIV(length, PAGE_TOKENS)) page_release(s->pool, s->pages[--s->page_count]);
    s->length = length;
}

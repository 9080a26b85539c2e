/* kv_cache.c - a sequence's memory: mapping and copying its pages, and saving them and its state to the host.
 * A page is one extent in each paged cache that the layers declare. */
#include <assert.h>

#include "base/arith.h"
#include "runtime/stage.h"

void stage_map_page(stage *s, int sequence, int index, int32_t page) {
    assert(sequence < s->plan.limits.sequences && index < s->memory.pages_per_sequence && page >= 0 &&
           page < s->plan.limits.pages);
    const int64_t entry = (int64_t)sequence * s->memory.pages_per_sequence + index;
    ((int32_t *)s->host_page_table.data)[entry] = page;
    s->stale_from = s->stale_from == s->stale_to ? entry : MIN_OF(s->stale_from, entry);
    s->stale_to = MAX_OF(s->stale_to, entry + 1);
}

/* A page's saved form, which has the extents one after another; or, if that is NULL, a page on the device. */
typedef struct {
    uint8_t *saved;
    int32_t page;
} page_place;

static uint8_t *extent_at(page_place place, uint8_t *cache, uint64_t bytes, uint64_t saved_offset) {
    return place.saved ? place.saved + saved_offset : cache + place.page * bytes;
}

static sluice_status copy_page(stage *s, page_place to, page_place from, sluice_error *err) {
    const plan_limits *limits = &s->plan.limits;
    uint64_t offset = 0;
    for (int index = 0; index < loaded_sublayers(s->config, limits); index++) {
        const cache_specs specs = sublayer_caches(&s->config->sublayer[index], cache_type(limits));
        for (int i = 0; i < MAX_KIND_CACHES; i++) {
            if (specs.of[i].kind != CACHE_PAGED) continue;
            uint8_t *cache = s->memory.sublayer[index].cache[i];
            const uint64_t bytes = cache_page_bytes(&specs.of[i]);
            device_copy(s->device, STREAM_COMPUTE, extent_at(to, cache, bytes, offset),
                        extent_at(from, cache, bytes, offset), bytes);
            offset += bytes;
        }
    }
    return stage_synchronize(s, err);
}

uint64_t stage_page_bytes(const stage *s) {
    return s->memory.caches.page_bytes;
}

sluice_status stage_copy_page(stage *s, int32_t to, int32_t from, sluice_error *err) {
    return copy_page(s, (page_place){.page = to}, (page_place){.page = from}, err);
}

sluice_status stage_save_page(stage *s, int32_t page, void *host, sluice_error *err) {
    return copy_page(s, (page_place){.saved = host}, (page_place){.page = page}, err);
}

sluice_status stage_load_page(stage *s, int32_t page, const void *host, sluice_error *err) {
    return copy_page(s, (page_place){.page = page}, (page_place){.saved = (uint8_t *)host}, err);
}

/* ---- States */

uint64_t stage_state_bytes(const stage *s) {
    return s->memory.caches.state_bytes;
}

static uint8_t *state_of(const stage *s, int sequence) {
    return s->memory.states + sequence * stage_state_bytes(s);
}

static sluice_status copy_state(stage *s, void *to, const void *from, sluice_error *err) {
    if (stage_state_bytes(s) == 0) return SLUICE_OK;
    device_copy(s->device, STREAM_COMPUTE, to, from, stage_state_bytes(s));
    return stage_synchronize(s, err);
}

sluice_status stage_save_state(stage *s, int sequence, void *host, sluice_error *err) {
    return copy_state(s, host, state_of(s, sequence), err);
}

sluice_status stage_load_state(stage *s, int sequence, const void *host, sluice_error *err) {
    return copy_state(s, state_of(s, sequence), host, err);
}

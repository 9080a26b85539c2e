#include "engine/prefix/reading.h"

#include "base/arith.h"

static void add_mark(reading *r, int position) {
    int at = r->mark_count++;
    for (; at > 0 && r->marks[at - 1] > position; at--) r->marks[at] = r->marks[at - 1];
    r->marks[at] = position;
}

void reading_init(reading *r, const sluice_prompt *prompt) {
    *r = (reading){.end = (int)sluice_prompt_length(prompt) - 1};
    add_mark(r, r->end);
    for (int i = 0; i < PROMPT_MARKS; i++)
        if (prompt->marks[i] > 0 && prompt->marks[i] < (size_t)r->end) add_mark(r, (int)prompt->marks[i]);
}

sluice_status reading_start(reading *r, const prefixes *shared, uint64_t request, sequence *s,
                            const int32_t *tokens, sluice_error *err) {
    r->prefixes = shared;
    r->request = request;
    prefix_cache *cache = shared->cache;
    if (!cache) return SLUICE_OK;
    if (shared->disk) prefix_disk_fetch(shared->disk, tokens, r->end);
    const prefix_match match = prefix_cache_match(cache, tokens, r->end);
    TRY(prefix_cache_restore(cache, match, s, err));
    r->resumed_at = r->kept_at = s->length;

    /* Where two prompts have parted a third may part too, as when a system prompt ends with the time. */
    const int fork = match.known / PAGE_TOKENS * PAGE_TOKENS;
    if (fork > match.length && r->end - fork >= shared->least_gap && r->mark_count < MAX_MARKS)
        add_mark(r, fork);
    prefix_cache_mark(cache, tokens, r->marks, r->mark_count);
    return SLUICE_OK;
}

static bool takes_snapshots(const reading *r) {
    return r->prefixes->cache && r->prefixes->cache->state_bytes > 0;
}

/* The first position from `position` on at which a step must end. */
static int next_cut(const reading *r, int position) {
    for (int i = 0; i < r->mark_count && takes_snapshots(r); i++)
        if (r->marks[i] >= position && r->marks[i] - r->kept_at >= r->prefixes->least_gap) return r->marks[i];
    return r->end;
}

int reading_next(const reading *r, const sequence *s) {
    return s->length < r->end ? next_cut(r, s->length + 1) - s->length : 0;
}

static sluice_status keep(reading *r, const sequence *s, const int32_t *tokens, sluice_error *err) {
    TRY(prefix_cache_keep(r->prefixes->cache, s, tokens, r->request, err));
    prefix_cache_mark(r->prefixes->cache, tokens, r->marks, r->mark_count);
    r->kept_at = s->length;
    return SLUICE_OK;
}

sluice_status reading_advance(reading *r, const sequence *s, const int32_t *tokens, sluice_error *err) {
    if (!r->prefixes->cache) return SLUICE_OK;
    const bool due = s->length == next_cut(r, s->length) || s->length - r->kept_at >= r->prefixes->interval;
    return due ? keep(r, s, tokens, err) : SLUICE_OK;
}

void reading_finish(reading *r, const sequence *s, const int32_t *tokens, bool sound) {
    prefix_cache *cache = r->prefixes->cache;
    if (!cache) return;
    if (sound && s->length > r->kept_at && s->length <= r->end) sound = keep(r, s, tokens, NULL) == SLUICE_OK;
    if (sound)
        prefix_cache_trust(cache, r->request);
    else
        prefix_cache_distrust(cache, r->request, r->resumed_at);
}

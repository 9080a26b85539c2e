#include "text/stop.h"

#include <stdint.h>
#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"

/* One string, searched for by Knuth-Morris-Pratt. */
typedef struct {
    char *bytes;
    size_t size;
    uint16_t *border; /* [n]: the longest proper prefix of the first n bytes that also ends them */
    size_t matched;   /* the text so far ends with this many of its bytes */
} pattern;

struct stop_matcher {
    pattern patterns[STOP_MAX_STRINGS];
    size_t count;
    span held; /* the longest partial match: the start of a pattern, so it needs no storage */
};

static size_t advance(const pattern *p, size_t matched, char byte) {
    while (matched > 0 && p->bytes[matched] != byte) matched = p->border[matched];
    return matched + (p->bytes[matched] == byte);
}

static sluice_status pattern_init(pattern *p, span string, sluice_error *err) {
    if (string.size == 0) return SLUICE_OK;
    if (string.size > STOP_MAX_BYTES)
        return FAIL(err, SLUICE_E_ARGUMENT, "%zu bytes, but the limit is %d", string.size, STOP_MAX_BYTES);
    TRY(utf8_check(string, err));
    p->bytes = malloc(string.size);
    p->border = calloc(string.size + 1, sizeof *p->border);
    if (!p->bytes || !p->border) return FAIL(err, SLUICE_E_MEMORY, "out of memory");
    memcpy(p->bytes, string.data, string.size);
    p->size = string.size;
    for (size_t n = 1; n < p->size; n++) p->border[n + 1] = (uint16_t)advance(p, p->border[n], p->bytes[n]);
    return SLUICE_OK;
}

sluice_status stop_open(stop_matcher **out, const span *strings, size_t count, sluice_error *err) {
    *out = NULL;
    if (count > STOP_MAX_STRINGS)
        return FAIL(err, SLUICE_E_ARGUMENT, "%zu stop strings, but the limit is %d", count, STOP_MAX_STRINGS);
    stop_matcher *m = calloc(1, sizeof *m);
    if (!m) return FAIL(err, SLUICE_E_MEMORY, "out of memory for stop strings");
    m->count = count;
    for (size_t i = 0; i < count; i++) {
        const sluice_status status = pattern_init(&m->patterns[i], strings[i], err);
        if (status == SLUICE_OK) continue;
        error_prefix(err, "stop string %zu", i);
        stop_close(m);
        return status;
    }
    *out = m;
    return SLUICE_OK;
}

void stop_close(stop_matcher *m) {
    if (!m) return;
    for (size_t i = 0; i < m->count; i++) {
        free(m->patterns[i].bytes);
        free(m->patterns[i].border);
    }
    free(m);
}

static void restart(stop_matcher *m) {
    m->held = (span){0};
    for (size_t i = 0; i < m->count; i++) m->patterns[i].matched = 0;
}

/* Takes one byte. Returns true if it completes a string; `held` is then that string. */
static bool take_byte(stop_matcher *m, char byte, size_t *index) {
    span partial = {0}, whole = {0};
    for (size_t i = 0; i < m->count; i++) {
        pattern *p = &m->patterns[i];
        if (p->size == 0) continue;
        p->matched = advance(p, p->matched, byte);
        if (p->matched > partial.size) partial = (span){p->bytes, p->matched};
        if (p->matched == p->size && p->size > whole.size) {
            whole = (span){p->bytes, p->size};
            *index = i;
        }
    }
    m->held = whole.size ? whole : partial;
    return whole.size > 0;
}

bool stop_push(stop_matcher *m, span text, buffer *out, size_t *index) {
    const span earlier = m->held;
    bool found = false;
    size_t taken = 0;
    while (taken < text.size && !found) found = take_byte(m, text.data[taken++], index);

    const size_t released = earlier.size + taken - m->held.size;
    buffer_append(out, (span){earlier.data, MIN_OF(released, earlier.size)});
    if (released > earlier.size) buffer_append(out, (span){text.data, released - earlier.size});
    if (found) restart(m);
    return found;
}

void stop_flush(stop_matcher *m, buffer *out) {
    buffer_append(out, m->held);
    restart(m);
}

#include "text/grammar/dfa.h"

#include <stdlib.h>

#include "base/arith.h"
#include "base/utf8.h"

uint32_t dfa_search(const dfa *d, uint32_t character) {
    uint32_t low = 0, high = d->interval_count;
    while (high - low > 1) {
        const uint32_t middle = (low + high) / 2;
        *(d->starts[middle] <= character ? &low : &high) = middle;
    }
    return low;
}

bool dfa_accepts(const dfa *d, span text) {
    uint32_t state = DFA_START;
    for (size_t at = 0; at < text.size;) state = dfa_next(d, state, dfa_interval(d, utf8_next(text, &at)));
    return d->shortest[state] == 0;
}

static int compare_cuts(const void *a, const void *b) {
    return (int)*(const uint32_t *)a - (int)*(const uint32_t *)b;
}

void dfa_begin(builder *b, dfa_draft *draft) {
    static const uint32_t always[] = {0, 128, FIRST_SURROGATE, LAST_SURROGATE + 1};
    for (size_t i = 0; i < COUNT_OF(always); i++) PUSH(b, draft->cuts, always[i]);
    builder_spend(b, 32 * draft->cuts.count);
    uint32_t *cuts = draft->cuts.at, count = 1;
    qsort(cuts, draft->cuts.count, sizeof *cuts, compare_cuts);
    for (size_t i = 1; i < draft->cuts.count && cuts[i] <= LAST_CHARACTER; i++)
        if (cuts[i] != cuts[count - 1]) cuts[count++] = cuts[i];

    dfa *d = draft->made = KEEP(b, dfa, 1);
    d->interval_count = count;
    d->starts = memcpy(KEEP(b, uint32_t, count), cuts, count * sizeof *cuts);
    for (uint8_t i = 0; cuts[i] < 128; i++) memset(d->ascii + cuts[i], i, cuts[i + 1] - cuts[i]);
    for (uint32_t i = 0; i < count; i++) PUSH(b, draft->next, DFA_DEAD);
    dfa_add_state(b, draft, false);
}

void dfa_add_state(builder *b, dfa_draft *draft, bool accepts) {
    if (draft->accepts.count == DFA_MAX_STATES)
        builder_refuse(b, "too complex: it needs more than %d states; simplify it", DFA_MAX_STATES);
    PUSH(b, draft->accepts, accepts);
}

/* One more than the least of `lengths` among the states that follow. */
static uint32_t shortest_through(const dfa *d, uint32_t state, const uint32_t *lengths) {
    uint32_t least = ENDLESS;
    for (uint32_t i = 0; i < d->interval_count; i++)
        least = MIN_OF(least, lengths[dfa_next(d, state, i)] + 1);
    return least;
}

/* States are numbered as they are found from the start, so going backwards takes few rounds. */
static void find_shortest(builder *b, dfa *d) {
    for (bool changed = true; changed;) {
        changed = false;
        builder_spend(b, (size_t)d->state_count * d->interval_count / 2);
        for (uint32_t state = d->state_count - 1; state > DFA_DEAD; state--) {
            const uint32_t length = shortest_through(d, state, d->shortest);
            if (length >= d->shortest[state]) continue;
            d->shortest[state] = length;
            changed = true;
        }
    }
}

const dfa *dfa_finish(builder *b, dfa_draft *draft) {
    dfa *d = draft->made;
    const uint32_t surrogates = dfa_search(d, FIRST_SURROGATE), after = dfa_search(d, LAST_SURROGATE + 1);
    d->state_count = (uint32_t)draft->accepts.count;
    d->next =
        memcpy(KEEP(b, uint16_t, draft->next.count), draft->next.at, draft->next.count * sizeof *d->next);
    d->shortest = KEEP(b, uint32_t, d->state_count);
    d->takes_all = KEEP(b, bool, d->state_count);
    for (size_t state = 0; state < d->state_count; state++) {
        d->shortest[state] = draft->accepts.at[state] ? 0 : ENDLESS;
        for (uint32_t i = surrogates; i < after; i++) d->next[state * d->interval_count + i] = DFA_DEAD;
    }
    find_shortest(b, d);
    d->only_ascii = true;
    for (size_t state = DFA_START; state < d->state_count; state++) {
        uint16_t *row = &d->next[state * d->interval_count];
        uint32_t loops = 0;
        for (uint32_t i = 0; i < d->interval_count; i++) {
            if (d->shortest[row[i]] == ENDLESS) row[i] = DFA_DEAD;
            if (row[i] != DFA_DEAD && d->starts[i] >= 128) d->only_ascii = false;
            loops += row[i] == state;
        }
        d->takes_all[state] = loops == d->interval_count - (after - surrogates);
    }
    return d;
}

/* The product construction: a state is a pair of states. */
static const dfa *combine(builder *b, const dfa *x, const dfa *y, bool y_must_accept) {
    dfa_draft draft = {0};
    for (uint32_t i = 0; i < x->interval_count; i++) PUSH(b, draft.cuts, x->starts[i]);
    for (uint32_t i = 0; i < y->interval_count; i++) PUSH(b, draft.cuts, y->starts[i]);
    dfa_begin(b, &draft);

    interner pairs = {0};
    builder_intern(b, &pairs, (uint16_t[]){DFA_DEAD, DFA_DEAD}, 2 * sizeof(uint16_t));
    builder_intern(b, &pairs, (uint16_t[]){DFA_START, DFA_START}, 2 * sizeof(uint16_t));
    for (size_t state = DFA_START; state < pairs.keys.count; state++) {
        const uint16_t *from = (const uint16_t *)pairs.keys.at[state].data;
        builder_spend(b, 2 * (size_t)draft.made->interval_count);
        for (uint32_t i = 0; i < draft.made->interval_count; i++) {
            const uint32_t character = draft.made->starts[i];
            const uint16_t to[] = {dfa_next(x, from[0], dfa_interval(x, character)),
                                   dfa_next(y, from[1], dfa_interval(y, character))};
            const bool dead = to[0] == DFA_DEAD || (y_must_accept && to[1] == DFA_DEAD);
            PUSH(b, draft.next, dead ? DFA_DEAD : (uint16_t)builder_intern(b, &pairs, to, sizeof to));
        }
        dfa_add_state(b, &draft, x->shortest[from[0]] == 0 && (y->shortest[from[1]] == 0) == y_must_accept);
    }
    return dfa_finish(b, &draft);
}

const dfa *dfa_intersect(builder *b, const dfa *x, const dfa *y) {
    if (!x || !y || x == y) return x ? x : y;
    return combine(b, x, y, true);
}

const dfa *dfa_subtract(builder *b, const dfa *x, const dfa *y) {
    const span all = span_of("");
    return combine(b, x ? x : dfa_from_pattern(b, all), y ? y : dfa_from_pattern(b, all), false);
}

const uint32_t *dfa_lengths(builder *b, const dfa *d, uint32_t at_least) {
    if (at_least == 0) return d->shortest;
    const size_t states = d->state_count;
    builder_spend(b, at_least * states * d->interval_count / 2);
    uint32_t *rows = memcpy(KEEP(b, uint32_t, (at_least + 1) * states), d->shortest, states * sizeof *rows);
    for (size_t k = 1; k <= at_least; k++)
        for (uint32_t state = 0; state < states; state++)
            rows[k * states + state] = shortest_through(d, state, rows + (k - 1) * states);
    return rows;
}

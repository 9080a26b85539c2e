/* A syntax tree becomes Thompson's NFA, and that a DFA by the subset construction. */
#include "base/arith.h"
#include "text/grammar/regex.h"

/* ---- The NFA */

typedef struct {
    regex_kind kind; /* RE_CHOICE goes to both `next` and `other` without reading */
    uint32_t next, other, visit;
    const regex *set;
} nfa_state;

typedef struct {
    builder *b;
    LIST(nfa_state) states;
    LIST(regex *) sets;
    uint32_t visit;           /* counts closures, to mark the states that one has seen */
    uint32_t *stack, *subset; /* [states.count] */
    size_t stack_size, subset_size;
} nfa;

enum { NFA_MATCH = 0 };

static uint32_t add_state(nfa *n, regex_kind kind, uint32_t next, uint32_t other, const regex *set) {
    return (uint32_t)PUSH(n->b, n->states, (nfa_state){kind, next, other, 0, set});
}

/* Adds states that match `r` and go on to `next`. Returns the first. */
static uint32_t emit(nfa *n, const regex *r, uint32_t next) {
    builder_spend(n->b, 4);
    uint32_t first = next;
    switch (r->kind) {
    case RE_SEQUENCE:
        for (const regex *item = r->last_child; item; item = item->previous) first = emit(n, item, first);
        return first;
    case RE_CHOICE:
        first = emit(n, r->last_child, next);
        for (const regex *item = r->last_child->previous; item; item = item->previous)
            first = add_state(n, RE_CHOICE, emit(n, item, next), first, NULL);
        return first;
    case RE_REPEAT:
        if (r->max == ENDLESS) {
            first = add_state(n, RE_CHOICE, next, next, NULL);
            const uint32_t body = emit(n, r->last_child, first);
            n->states.at[first].other = body;
        }
        for (uint32_t i = r->min; i < r->max && r->max != ENDLESS; i++)
            first = add_state(n, RE_CHOICE, emit(n, r->last_child, first), next, NULL);
        for (uint32_t i = 0; i < r->min; i++) first = emit(n, r->last_child, first);
        return first;
    default: return add_state(n, r->kind, next, 0, r);
    }
}

static void list_sets(nfa *n, regex *r) {
    if (r->kind == RE_SET) PUSH(n->b, n->sets, r);
    for (regex *child = r->last_child; child; child = child->previous) list_sets(n, child);
}

static void cut_intervals(nfa *n, dfa_draft *draft) {
    bool is_cut[129] = {0}; /* most cuts are these, many times over */
    for (size_t s = 0; s < n->sets.count; s++) {
        const char_set *set = &n->sets.at[s]->set;
        for (size_t i = 0; i < 2 * set->count; i++) {
            const uint32_t cut = i % 2 ? set->at[i / 2].last + 1 : set->at[i / 2].first;
            if (cut >= COUNT_OF(is_cut) || !is_cut[cut]) PUSH(n->b, draft->cuts, cut);
            if (cut < COUNT_OF(is_cut)) is_cut[cut] = true;
        }
    }
    dfa_begin(n->b, draft);
    const dfa *d = draft->made;
    for (size_t s = 0; s < n->sets.count; s++) {
        regex *r = n->sets.at[s];
        r->holds = memset(SCRATCH(n->b, bool, d->interval_count), r->negated, d->interval_count);
        for (size_t i = 0; i < r->set.count; i++) {
            const uint32_t first = dfa_interval(d, r->set.at[i].first);
            const uint32_t count = dfa_interval(d, r->set.at[i].last) - first + 1;
            builder_spend(n->b, 8 + count / 32);
            memset(r->holds + first, !r->negated, count);
        }
    }
}

/* ---- The subset construction */

static void reach(nfa *n, uint32_t state) {
    if (n->states.at[state].visit == n->visit) return;
    n->states.at[state].visit = n->visit;
    n->stack[n->stack_size++] = state;
}

/* Makes `subset` the states, in order, that can be reached from `from` without reading. True if one is the
 * match: a pattern is not anchored, so then the others do not matter. */
static bool close_over(nfa *n, const uint32_t *from, size_t count, bool at_begin, bool at_end) {
    size_t work = 2;
    n->visit++;
    n->subset_size = 0;
    for (size_t i = 0; i < count; i++) reach(n, from[i]);
    for (; n->stack_size; work++) {
        const uint32_t id = n->stack[--n->stack_size];
        const nfa_state *s = &n->states.at[id];
        if (s->kind == RE_CHOICE) reach(n, s->other);
        if (s->kind == RE_CHOICE || (s->kind == RE_BEGIN && at_begin) || (s->kind == RE_END && at_end)) {
            reach(n, s->next);
        } else if (s->kind != RE_BEGIN) {
            size_t place = n->subset_size++;
            for (; place && n->subset[place - 1] > id; place--) n->subset[place] = n->subset[place - 1];
            n->subset[place] = id;
            builder_spend(n->b, (n->subset_size - place) / 4);
        }
    }
    builder_spend(n->b, 2 * work);
    const bool matched = n->subset_size && n->subset[0] == NFA_MATCH;
    if (matched) n->subset_size = 1;
    return matched;
}

/* Where the states of `from` go on reading a character of the interval. Returns how many. */
static size_t move(const nfa *n, span from, uint32_t interval, uint32_t *to) {
    size_t count = 0;
    for (size_t i = 0; i < from.size / sizeof(uint32_t); i++) {
        const nfa_state *s = &n->states.at[((const uint32_t *)from.data)[i]];
        if (s->kind == RE_MATCH || (s->kind == RE_SET && s->set->holds[interval])) to[count++] = s->next;
    }
    return count;
}

const dfa *regex_to_dfa(builder *b, regex *r) {
    nfa n = {.b = b};
    add_state(&n, RE_MATCH, NFA_MATCH, 0, NULL);
    const uint32_t start = emit(&n, r, NFA_MATCH);
    dfa_draft draft = {0};
    list_sets(&n, r);
    cut_intervals(&n, &draft);
    n.stack = SCRATCH(b, uint32_t, n.states.count);
    n.subset = SCRATCH(b, uint32_t, n.states.count);
    uint32_t *moved = SCRATCH(b, uint32_t, n.states.count + 1),
             *known = SCRATCH(b, uint32_t, n.states.count + 1);
    close_over(&n, &start, 1, false, false);
    const bool starts_anywhere = n.subset_size > 0;

    /* Only in the first state does ^ hold, so one byte more keeps its key apart from all others. */
    interner subsets = {0};
    builder_intern(b, &subsets, "", 0);
    close_over(&n, &start, 1, true, false);
    memcpy(moved, n.subset, n.subset_size * sizeof *moved);
    builder_intern(b, &subsets, moved, n.subset_size * sizeof *moved + 1);

    size_t known_count = 0, known_target = DFA_DEAD; /* neighbouring intervals often move alike */
    for (size_t state = DFA_START; state < subsets.keys.count; state++) {
        const span from = subsets.keys.at[state];
        const size_t from_count = from.size / sizeof(uint32_t);
        builder_spend(b, (from_count + 2) * draft.made->interval_count / 2);
        for (uint32_t i = 0; i < draft.made->interval_count; i++) {
            size_t count = move(&n, from, i, moved);
            if (starts_anywhere) moved[count++] = start;
            if (count && (count != known_count || memcmp(moved, known, count * sizeof *moved) != 0)) {
                close_over(&n, moved, count, false, false);
                known_target = builder_intern(b, &subsets, n.subset, n.subset_size * sizeof *n.subset);
                known_count = count;
                memcpy(known, moved, count * sizeof *moved);
            }
            PUSH(b, draft.next, count ? (uint16_t)known_target : DFA_DEAD);
        }
        dfa_add_state(b, &draft,
                      close_over(&n, (const uint32_t *)from.data, from_count, state == DFA_START, true));
    }
    return dfa_finish(b, &draft);
}

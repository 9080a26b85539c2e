#include "base/arith.h"
#include "runtime/ranks/group.h"

#define BYTES_OF(pointer, count) ((span){(const char *)(pointer), (size_t)(count) * sizeof *(pointer)})

sluice_status message_take(span *message, void *out, size_t bytes, sluice_error *err) {
    if (message->size < bytes)
        return FAIL(err, SLUICE_E_FORMAT,
                    "a message from rank 0 ends too soon; install the same build everywhere");
    if (out && bytes > 0) memcpy(out, message->data, bytes);
    *message = span_after(*message, bytes);
    return SLUICE_OK;
}

size_t call_struct_bytes(void) {
    return sizeof(call_header) + sizeof(stage_order) + sizeof(segment_commit) + sizeof(draft_slot);
}

void calls_free(call_state *c) {
    buffer_free(&c->mappings);
    buffer_free(&c->forced_ids);
    buffer_free(&c->added);
    buffer_free(&c->message);
    for (int r = 0; r < SLUICE_MAX_RANKS; r++) buffer_free(&c->answer[r]);
}

/* ---- Sending and waiting */

void note_progress(rank_group *g, int position) {
    atomic_store_explicit(&g->peers.position, g->calls.made << 30 | (uint64_t)position, memory_order_relaxed);
}

static void begin_call(call_state *c, call_kind kind, int first, int second) {
    c->header.kind = kind;
    c->header.argument[0] = first;
    c->header.argument[1] = second;
    buffer_truncate(&c->added, 0);
}

static void send_to(rank_group *g, int rank) {
    call_state *c = &g->calls;
    sluice_error cause;
    c->header.mappings = (int32_t)(c->mappings.size / sizeof(page_mapping));
    c->header.forced_ids = (int32_t)(c->forced_ids.size / sizeof(int32_t));
    buffer_truncate(&c->message, 0);
    buffer_append(&c->message, BYTES_OF(&c->header, 1));
    const buffer *parts[] = {&c->mappings, &c->forced_ids, &c->added};
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        buffer_append(&c->message, buffer_span(parts[i]));
        c->message.failed |= parts[i]->failed;
    }
    if (group_outcome(g, buffer_status(&c->message, &cause), &cause, NULL) == SLUICE_OK)
        peers_send(&g->peers, rank - 1, buffer_span(&c->message));
}

static void count_call(rank_group *g) {
    call_state *c = &g->calls;
    const call_kind kind = c->header.kind;
    const bool slow = kind == CALL_OPEN || kind == CALL_LOAD || kind == CALL_FILL || kind == CALL_CLOSE;
    buffer_truncate(&c->mappings, 0);
    buffer_truncate(&c->forced_ids, 0);
    c->awaited++;
    c->made++;
    note_progress(g, 0);
    atomic_store(&g->peers.due_seconds,
                 atomic_load(&g->peers.timeout_seconds) * (slow ? SLOW_WORK_TIMEOUTS : 1));
}

static void send_to_all(rank_group *g) {
    for (int r = 1; r < g->ranks; r++) send_to(g, r);
    count_call(g);
}

sluice_status calls_conclude(rank_group *g, sluice_status status, const sluice_error *cause,
                             sluice_error *err) {
    call_state *c = &g->calls;
    TRY(group_outcome(g, status, cause, err));
    if (c->awaited == 0) return SLUICE_OK;
    note_progress(g, CALL_MADE);
    for (; c->awaited > 0; c->awaited--)
        for (int r = 1; r < g->ranks; r++) {
            sluice_error lost;
            TRY(group_outcome(g, peers_receive(&g->peers, r - 1, &c->answer[r], 0, &lost), &lost, err));
        }
    atomic_store(&g->peers.due_seconds, 0);
    return SLUICE_OK;
}

void read_answer(const rank_group *g, int rank, void *out, size_t bytes) {
    const span answer = buffer_span(&g->calls.answer[rank]);
    memset(out, 0, bytes);
    memcpy(out, answer.data, MIN_OF(bytes, answer.size));
}

/* ---- Opening and closing */

sluice_status calls_collect_offers(rank_group *g, sluice_error *err) {
    begin_call(&g->calls, CALL_OFFER, 0, 0);
    send_to_all(g);
    TRY(calls_conclude(g, SLUICE_OK, NULL, err));
    for (int r = 1; r < g->ranks; r++) {
        const int neighbours = g->offer[r].neighbours;
        read_answer(g, r, &g->offer[r], sizeof g->offer[r]);
        g->offer[r].neighbours = neighbours;
    }
    return SLUICE_OK;
}

sluice_status calls_open_stages(rank_group *g, stage *s, int sample_layer, sluice_error *err) {
    if (!g) return SLUICE_OK;
    for (int r = 1; r < g->ranks; r++) {
        const rank_plan *p = &g->plan[r];
        const stage_order order = {sample_layer, p->limits, p->machine, plan_device_bytes(&p->plan)};
        begin_call(&g->calls, CALL_OPEN, 0, 0);
        buffer_append(&g->calls.added, BYTES_OF(&order, 1));
        send_to(g, r);
    }
    count_call(g);
    s->ranks = g;
    return calls_conclude(g, SLUICE_OK, NULL, err);
}

void calls_end(rank_group *g) {
    atomic_store(&g->peers.is_ending, true);
    begin_call(&g->calls, CALL_END, 0, 0);
    for (int r = 1; r < g->ranks; r++) send_to(g, r);
}

/* ---- A stage's calls */

void tell_ranks(stage *s, call_kind kind, int first, int second, span added) {
    if (!stage_leads(s)) return;
    begin_call(&s->ranks->calls, kind, first, second);
    buffer_append(&s->ranks->calls.added, added);
    send_to_all(s->ranks);
}

void tell_mapping(stage *s, page_mapping mapping) {
    if (stage_leads(s)) buffer_append(&s->ranks->calls.mappings, BYTES_OF(&mapping, 1));
}

void tell_forced_ids(stage *s, int first_layer, const int32_t *ids, uint64_t count) {
    if (!stage_leads(s)) return;
    s->ranks->calls.header.first_forced_layer = first_layer;
    buffer_append(&s->ranks->calls.forced_ids, BYTES_OF(ids, count));
}

static void add_batch(buffer *out, const batch *b) {
    const flat_batch flat = {b->decode, b->reproducible, b->segments};
    buffer_append(out, BYTES_OF(&flat, 1));
    for (const batch_segment *g = b->segment; g < b->segment + b->segments; g++) {
        const flat_segment segment = {g->sequence,         g->start,     g->count, g->drafts,
                                      g->sampling != NULL, g->span_count};
        buffer_append(out, BYTES_OF(&segment, 1));
        buffer_append(out, BYTES_OF(g->tokens, g->count));
        for (int i = 0; i < g->span_count; i++) {
            const int32_t extent[] = {g->spans[i].start, g->spans[i].count};
            buffer_append(out, BYTES_OF(extent, 2));
        }
    }
}

void describe_run(stage *s, const batch *b, int first_layer, int end_layer) {
    if (!stage_leads(s)) return;
    begin_call(&s->ranks->calls, CALL_RUN, first_layer, end_layer);
    add_batch(&s->ranks->calls.added, b);
}

void describe_commit(stage *s, const batch *b, const segment_commit *commits) {
    if (!stage_leads(s)) return;
    begin_call(&s->ranks->calls, CALL_COMMIT, 0, 0);
    add_batch(&s->ranks->calls.added, b);
    buffer_append(&s->ranks->calls.added, BYTES_OF(commits, b->segments));
}

void describe_draft(stage *s, int round, const draft_slot *slots, int count) {
    if (!stage_leads(s)) return;
    begin_call(&s->ranks->calls, CALL_DRAFT, round, count);
    for (int i = 0; i < count; i++) {
        draft_slot flat = slots[i];
        flat.sampling = (draw){0};
        buffer_append(&s->ranks->calls.added, BYTES_OF(&flat, 1));
    }
}

graph_use tell_step(stage *s, graph_use own) {
    call_state *c = &s->ranks->calls;
    if (stage_follows(s)) {
        if (c->generation != c->header.graph_use.generation) device_drop_graphs(s->device);
        c->generation = c->header.graph_use.generation;
        return c->header.graph_use;
    }
    own.graphs &= c->others_allow_graphs;
    c->header.graph_use = own;
    c->header.prefill_paused = s->prefill_paused;
    send_to_all(s->ranks);
    return own;
}

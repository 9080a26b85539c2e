/* One layer of a pass. The experts that the device lacks come in waves, through two borrowed buffers:
 *
 *   transfer   | wave 0 | wave 1 | wave 2 | wave 3 |
 *   compute    | mixer  | 0 |    | 1, next mixer | 2 |
 *
 * Each wave is sent as soon as the one before it is queued to run, so the link always has work, and the host
 * waits for the disk while the device computes. Nothing is evicted, but vacant slots keep what passes by. */
#include "base/arith.h"
#include "runtime/experts/state.h"

static const uint8_t *on_device(const expert_store *s, int layer, int expert) {
    return directory_find(&s->directory, layout_id(s->layout, layer, expert), TIER_DEVICE);
}

/* Moves the cursor to a layer that has experts left. False at the end of the step. */
static bool find_next_wave(expert_store *s) {
    pass_cursor *at = &s->pass;
    while (at->layer < at->end_layer &&
           (!layout_has_experts(s->layout, at->layer) || at->expert == s->layout->experts)) {
        at->layer++;
        at->expert = 0;
    }
    return at->layer < at->end_layer;
}

/* A layer's waves are equally large: behind a small one the link would wait for a buffer. */
static int transfers_in_wave(const expert_store *s, uint64_t record_bytes) {
    int absent = 0;
    for (int e = s->pass.expert; e < s->layout->experts; e++) absent += !on_device(s, s->pass.layer, e);
    const int most = (int)MIN_OF(s->options.sizes->wave_bytes / record_bytes, MAX_EXPERTS);
    return absent == 0 ? 0 : CEIL_DIV(absent, CEIL_DIV(absent, most));
}

static sluice_status send_next_wave(expert_store *s, sluice_error *err) {
    if (!find_next_wave(s)) return SLUICE_OK;
    backend *be = s->be;
    pass_cursor *at = &s->pass;
    const int turn = at->sent++ % WAVES;
    wave *w = &s->wave[turn];
    TRY(device_event_synchronize(be->device, w->arrived, err)); /* its table has left the host */
    device_stream_wait(be->device, STREAM_TRANSFER, w->used);

    uint8_t *buffer = s->pool + s->borrowed_bytes + turn * s->options.sizes->wave_bytes;
    const uint64_t record_bytes = layout_record_bytes(s->layout, layout_id(s->layout, at->layer, 0));
    const int wanted = transfers_in_wave(s, record_bytes);
    int count = 0;
    wave_begin(s, w, at->layer);
    for (; at->expert < s->layout->experts; at->expert++) {
        const expert_id id = layout_id(s->layout, at->layer, at->expert);
        const uint8_t *record = on_device(s, at->layer, at->expert);
        if (record) {
            s->traffic->device_hits++;
        } else {
            if (count == wanted) break;
            uint8_t *to = directory_place(&s->directory, id, TIER_DEVICE);
            if (!to) to = buffer + count * record_bytes;
            s->transfers[count++] = move_prepare(s, id, to);
            record = to;
        }
        wave_add(s, w, id, record);
    }
    TRY(move_up(s, s->transfers, count, err));
    wave_send(s, w);
    return SLUICE_OK;
}

sluice_status pass_run_layer(expert_store *s, int layer, const step *st, const experts_op *op,
                             sluice_error *err) {
    pass_cursor *at = &s->pass;
    if (at->sent == 0) TRY(send_next_wave(s, err));
    while (at->run < at->sent && s->wave[at->run % WAVES].layer == layer) {
        const wave *w = &s->wave[at->run++ % WAVES];
        TRY(wave_run(s, w, st, *op, err));
        device_event_record(s->be->device, STREAM_COMPUTE, w->used);
        TRY(send_next_wave(s, err));
    }
    return SLUICE_OK;
}

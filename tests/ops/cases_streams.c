/* What a device does besides operations: copies, events, graphs and timestamps. */
#include <string.h>
#include <sys/mman.h>

#include "ops/trial.h"

enum { ROUNDS = 3, VALUES = 1024 };

/* One of these lies in pinned memory, and one on the device. */
typedef struct {
    float table[VALUES], residual[VALUES];
    step_row row;
    step_segment segment;
    uint64_t times_ns[2];
} exchanged;

typedef struct {
    backend *be;
    exchanged *host, *device;
    device_event *uploaded, *done;
} round_trip;

static void embed_and_fetch(void *context) {
    const round_trip *r = context;
    backend *be = r->be;
    exchanged *device = r->device;
    const step s = {.decode = true,
                    .rows = 1,
                    .segments = 1,
                    .max_length = 1,
                    .segment = &device->segment,
                    .row = &device->row};
    const embed_op op = {{device->table, QUANT_F32, 1, VALUES}, 1, device->residual, NULL};
    for (int i = 0; i < 2; i++) {
        device_timestamp(be->device, &device->times_ns[i]);
        be->ops->embed(be, &s, &op);
    }
    device_copy(be->device, STREAM_COMPUTE, r->host, device, sizeof *device);
}

static sluice_status go_round(trial *t, round_trip *r, sluice_error *err) {
    backend *be = r->be;
    const uint64_t key = t->suite->graph_keys++;
    TRY(device_event_synchronize(be->device, r->done, err)); /* never recorded, so it stands for no work */
    for (int round = 1; round <= ROUNDS; round++) {
        *r->host = (exchanged){.segment.count = 1};
        for (int i = 0; i < VALUES; i++) r->host->table[i] = (float)(round + i);
        device_copy(be->device, STREAM_TRANSFER, r->device, r->host, sizeof *r->host);
        device_event_record(be->device, STREAM_TRANSFER, r->uploaded);
        device_stream_wait(be->device, STREAM_COMPUTE, r->uploaded);
        device_run_graph(be->device, key, embed_and_fetch, r);
        device_event_record(be->device, STREAM_COMPUTE, r->done);
        TRY(device_event_synchronize(be->device, r->done, err));
        for (int i = 0; i < VALUES; i++)
            if (r->host->residual[i] != (float)(round + i))
                trial_fail(t, "round %d fetched stale values", round);
        if (r->host->times_ns[0] == 0 || r->host->times_ns[1] < r->host->times_ns[0])
            trial_fail(t, "the time stamps of round %d are missing or out of order", round);
    }
    return device_synchronize(be->device, STREAM_TRANSFER, err);
}

static sluice_status with_events(trial *t, round_trip *r, sluice_error *err) {
    backend *be = r->be;
    TRY(device_event_create(be->device, &r->uploaded, err));
    sluice_status status = device_event_create(be->device, &r->done, err);
    if (status == SLUICE_OK) {
        status = go_round(t, r, err);
        device_event_destroy(be->device, r->done);
    }
    device_event_destroy(be->device, r->uploaded);
    return status;
}

static sluice_status with_memory(trial *t, sluice_error *err) {
    enum { PINNED_BYTES = 1 << 16 }; /* whole pages on any machine */
    backend *be = t->suite->tested;
    void *device,
        *host = mmap(NULL, PINNED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) return FAIL(err, SLUICE_E_MEMORY, "cannot map %d bytes", PINNED_BYTES);
    sluice_status status = device_pin(be->device, host, PINNED_BYTES, err);
    if (status == SLUICE_OK) {
        status = device_allocate(be->device, sizeof(exchanged), &device, err);
        if (status == SLUICE_OK) {
            status = with_events(t, &(round_trip){.be = be, .host = host, .device = device}, err);
            device_release(be->device, device);
        }
        device_unpin(be->device, host);
    }
    munmap(host, PINNED_BYTES);
    return status;
}

void stream_cases(trial_suite *suite) {
    const layout shape = decode_rows(1, 0);
    trial t;
    if (!trial_begin(&t, suite, SMALL, &shape, "streams/a-graph-sees-new-contents")) return;
    sluice_error err;
    if (with_memory(&t, &err) != SLUICE_OK) trial_fail(&t, "%s", err.message);
    trial_end(&t);
}

/* What a device does besides operations: copies, events, graphs and timestamps. */
#include <string.h>
#include <sys/mman.h>

#include "device/host_buffer.h"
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

/* More pieces than one kernel takes, of any length and alignment, go up and come back to other places. */
static sluice_status copy_pieces(trial *t, round_trip *r, sluice_error *err) {
    enum { PIECES = 70 };
    device_context *dev = r->be->device;
    device_piece up[PIECES], down[PIECES];
    float want[VALUES] = {0};
    *r->host = (exchanged){0};
    for (int i = 0, at = 0; i < PIECES; i++) {
        const int count = i == 0 ? 300 : 1 + i % 12;
        for (int k = at; k < at + count; k++) r->host->table[k] = want[k] = (float)(k + 1);
        up[i] = (device_piece){r->device->table + at, r->host->table + at, count * sizeof(float)};
        down[i] = (device_piece){r->host->residual + at, r->device->table + at, count * sizeof(float)};
        at += count + i % 2;
    }
    device_fill(dev, STREAM_COMPUTE, r->device, POISON_BYTE, sizeof *r->device);
    const host_buffer buffer = {(uint8_t *)r->host, sizeof *r->host, BUFFER_PINNED};
    host_buffer_copy(&buffer, dev, up, PIECES);
    host_buffer_copy(&buffer, dev, down, PIECES);
    TRY(device_synchronize(dev, STREAM_COMPUTE, err));
    for (int i = 0; i < VALUES; i++)
        if (r->host->residual[i] != want[i])
            trial_fail(t, "value %d came back as %g", i, r->host->residual[i]);
    return SLUICE_OK;
}

typedef sluice_status stream_test(trial *t, round_trip *r, sluice_error *err);

static sluice_status with_memory(trial *t, stream_test *test, sluice_error *err) {
    enum { PINNED_BYTES = 1 << 16 }; /* whole pages on any machine */
    backend *be = t->suite->tested;
    void *device,
        *host = mmap(NULL, PINNED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) return FAIL(err, SLUICE_E_MEMORY, "cannot map %d bytes", PINNED_BYTES);
    sluice_status status = device_pin(be->device, host, PINNED_BYTES, err);
    if (status == SLUICE_OK) {
        status = device_allocate(be->device, sizeof(exchanged), &device, err);
        if (status == SLUICE_OK) {
            status = test(t, &(round_trip){.be = be, .host = host, .device = device}, err);
            device_release(be->device, device);
        }
        device_unpin(be->device, host);
    }
    munmap(host, PINNED_BYTES);
    return status;
}

static void stream_case(trial_suite *suite, const char *name, stream_test *test) {
    const layout shape = decode_rows(1, 0);
    trial t;
    if (!trial_begin(&t, suite, SMALL, &shape, "streams/%s", name)) return;
    sluice_error err;
    if (with_memory(&t, test, &err) != SLUICE_OK) trial_fail(&t, "%s", err.message);
    trial_end(&t);
}

void stream_cases(trial_suite *suite) {
    stream_case(suite, "a-graph-sees-new-contents", with_events);
    stream_case(suite, "pieces-go-up-and-down", copy_pieces);
}

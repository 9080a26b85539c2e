/* What a backend does besides operations: copies, fences, recorded programs and time stamps. */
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
} mailbox;

typedef struct {
    backend *be;
    mailbox *host, *device;
    backend_fence *uploaded, *done;
} round_trip;

static void embed_and_fetch(void *context) {
    const round_trip *r = context;
    backend *be = r->be;
    mailbox *device = r->device;
    const step s = {.decode = true,
                    .rows = 1,
                    .segments = 1,
                    .max_length = 1,
                    .segment = &device->segment,
                    .row = &device->row};
    const embed_op op = {{device->table, QUANT_F32, 1, VALUES}, 1, device->residual};
    for (int i = 0; i < 2; i++) {
        be->call->stamp(be, &device->times_ns[i]);
        be->call->embed(be, &s, &op);
    }
    be->call->copy(be, QUEUE_COMPUTE, r->host, device, sizeof *device);
}

static sluice_status go_round(trial *t, round_trip *r, sluice_error *err) {
    backend *be = r->be;
    const uint64_t key = t->suite->replay_keys++;
    TRY(be->call->wait(be, r->done, err)); /* never signalled, so it stands for no work */
    for (int round = 1; round <= ROUNDS; round++) {
        *r->host = (mailbox){.segment.count = 1};
        for (int i = 0; i < VALUES; i++) r->host->table[i] = (float)(round + i);
        be->call->copy(be, QUEUE_TRANSFER, r->device, r->host, sizeof *r->host);
        be->call->signal(be, QUEUE_TRANSFER, r->uploaded);
        be->call->follow(be, QUEUE_COMPUTE, r->uploaded);
        be->call->replay(be, key, embed_and_fetch, r);
        be->call->signal(be, QUEUE_COMPUTE, r->done);
        TRY(be->call->wait(be, r->done, err));
        for (int i = 0; i < VALUES; i++)
            if (r->host->residual[i] != (float)(round + i))
                trial_fail(t, "round %d fetched stale values", round);
        if (r->host->times_ns[0] == 0 || r->host->times_ns[1] < r->host->times_ns[0])
            trial_fail(t, "the time stamps of round %d are missing or out of order", round);
    }
    return be->call->finish(be, QUEUE_TRANSFER, err);
}

static sluice_status with_fences(trial *t, round_trip *r, sluice_error *err) {
    backend *be = r->be;
    TRY(be->call->fence_open(be, &r->uploaded, err));
    sluice_status status = be->call->fence_open(be, &r->done, err);
    if (status == SLUICE_OK) {
        status = go_round(t, r, err);
        be->call->fence_close(be, r->done);
    }
    be->call->fence_close(be, r->uploaded);
    return status;
}

static sluice_status with_memory(trial *t, sluice_error *err) {
    enum { PINNED_BYTES = 1 << 16 }; /* whole pages on any machine */
    backend *be = t->suite->tested;
    void *device,
        *host = mmap(NULL, PINNED_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) return FAIL(err, SLUICE_E_MEMORY, "cannot map %d bytes", PINNED_BYTES);
    sluice_status status = be->call->pin(be, host, PINNED_BYTES, err);
    if (status == SLUICE_OK) {
        status = be->call->allocate(be, sizeof(mailbox), &device, err);
        if (status == SLUICE_OK) {
            status = with_fences(t, &(round_trip){.be = be, .host = host, .device = device}, err);
            be->call->release(be, device);
        }
        be->call->unpin(be, host);
    }
    munmap(host, PINNED_BYTES);
    return status;
}

void queue_cases(trial_suite *suite) {
    const layout shape = decode_rows(1, 0);
    trial t;
    if (!trial_begin(&t, suite, SMALL, &shape, "queues/replay-sees-new-contents")) return;
    sluice_error err;
    if (with_memory(&t, &err) != SLUICE_OK) trial_fail(&t, "%s", err.message);
    trial_end(&t);
}

/* The rates of the link and of the disk, which set the floor under a streamed step. Both are timed with
 * the calls that steps make. */
#include "base/arith.h"
#include "base/clock.h"
#include "base/random.h"
#include "runtime/experts/state.h"

enum { ROUNDS = 2, COPIES = 64, READS = 48 };

static sluice_status time_link(expert_store *s, double *rate, sluice_error *err) {
    backend *be = s->be;
    const uint64_t bytes = s->layout->largest_record_bytes;
    const double start = clock_seconds();
    for (int i = 0; i < COPIES; i++)
        device_copy(be->device, STREAM_TRANSFER, s->pool, s->bounce + i % BOUNCE_BUFFERS * bytes, bytes);
    TRY(device_synchronize(be->device, STREAM_TRANSFER, err));
    *rate = (double)(COPIES * bytes) / (clock_seconds() - start);
    return SLUICE_OK;
}

/* An expert that RAM holds is read into its slot again, which changes nothing. */
static sluice_status time_disk(expert_store *s, uint64_t seed, double *rate, sluice_error *err) {
    for (int count = 0; count < READS;) {
        const expert_id id = (expert_id)random_below(&seed, (uint32_t)layout_ids(s->layout));
        if (layout_has_experts(s->layout, layout_layer(s->layout, id)))
            s->transfers[count++] = (transfer){.id = id, .from_disk = true};
    }
    const uint64_t bytes_before = s->traffic->disk_bytes;
    const double start = clock_seconds();
    TRY(move_up(s, s->transfers, READS, err));
    *rate = (double)(s->traffic->disk_bytes - bytes_before) / (clock_seconds() - start);
    return SLUICE_OK;
}

static sluice_status time_both(expert_store *s, double *link_rate, double *disk_rate, sluice_error *err) {
    *link_rate = *disk_rate = 0;
    TRY(move_loan(s, s->layout->largest_record_bytes, err));
    for (int round = 0; round < ROUNDS; round++) {
        double link, read;
        TRY(time_disk(s, round, &read, err));
        TRY(time_link(s, &link, err));
        *link_rate = MAX_OF(*link_rate, link);
        *disk_rate = MAX_OF(*disk_rate, read);
    }
    return move_loan(s, 0, err);
}

sluice_status store_measure(expert_store *s, double *link_rate, double *disk_rate, sluice_error *err) {
    store_lock(s);
    const sluice_status status = time_both(s, link_rate, disk_rate, err);
    store_unlock(s, status);
    return status;
}

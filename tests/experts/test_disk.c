/* A store on a troubled disk. The linker sends this program's pread(), open() and io_uring_queue_init() here.
 */
#include <errno.h>
#include <liburing.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "experts/rig.h"
#include "support/wrap.h"

static bool denies_ring, refuses_direct, stutters;
static atomic_int reads, failing_read, gathering, gathered, delay_us;

WRAP(int, io_uring_queue_init, (unsigned entries, struct io_uring *ring, unsigned flags)) {
    return denies_ring ? -EPERM : real_io_uring_queue_init(entries, ring, flags);
}

WRAP(int, open, (const char *path, int flags, mode_t mode)) {
    if (!refuses_direct || !(flags & O_DIRECT)) return real_open(path, flags, mode);
    errno = EINVAL;
    return -1;
}

WRAP(ssize_t, pread, (int fd, void *to, size_t bytes, off_t offset)) {
    const int number = atomic_fetch_add(&reads, 1) + 1;
    /* A slow disk: no read ends until enough have begun. Reads that came one by one would hang here. */
    if (atomic_load(&gathering) > 0) {
        atomic_fetch_add(&gathered, 1);
        while (atomic_load(&gathered) < atomic_load(&gathering)) usleep(1000);
    }
    if (atomic_load(&delay_us) > 0) usleep(atomic_load(&delay_us));
    if (number == atomic_load(&failing_read) || (stutters && number % 3 == 0)) {
        memset(to, 0x55, bytes / 2);
        errno = number == atomic_load(&failing_read) ? EIO : EINTR;
        return -1;
    }
    const ssize_t got = real_pread(fd, to, bytes, offset);
    if (!stutters || got < 2) return got;
    memset((char *)to + got / 2, 0x55, got - got / 2);
    return got / 2;
}

static atomic_uint_fast64_t dropped_bytes;

/* In place of the C library's. */
int posix_fadvise(int fd, off_t offset, off_t len, int advise) {
    (void)fd, (void)offset;
    if (advise == POSIX_FADV_DONTNEED) dropped_bytes += len;
    return 0;
}

static const rig_shape SHAPE = {.layers = 4, .experts = 12, .used = 4, .mixed = true};

static void write_experts(void) {
    denies_ring = refuses_direct = stutters = false;
    failing_read = gathering = gathered = delay_us = 0;
    rig_write(SHAPE);
}

/* Filling leaves the background nothing to do, so every later read is a step's. */
static void open_full(int ram_percent) {
    rig_open(rig_sizes(0, ram_percent, 3, 0), 0, NULL);
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
}

static sluice_status decode_and_prefetch(void) {
    rig.random = 1;
    rig_pick_randomly(rig_prefetch_rows(), SHAPE.experts);
    TRY(rig_step(true, 2, 0));
    return rig_step(false, rig_prefetch_rows(), 0);
}

START_TEST(reads_fall_back_and_are_continued) {
    denies_ring = _i & 1;
    refuses_direct = _i & 2;
    open_full(30);
    stutters = true;
    const char *method = disk_method(rig.store->disk);
    if (denies_ring || refuses_direct) ck_assert_ptr_nonnull(strstr(method, "on threads"));
    if (refuses_direct) ck_assert_ptr_nonnull(strstr(method, "buffered"));
    ASSERT_OK(decode_and_prefetch());
    ck_assert_uint_gt(rig_traffic(false).disk_reads, 0);
    rig_close();
}
END_TEST

START_TEST(buffered_reads_leave_the_page_cache) {
    refuses_direct = true;
    open_full(0);
    dropped_bytes = 0;
    ASSERT_OK(decode_and_prefetch());
    ck_assert_uint_gt(rig_traffic(false).disk_bytes, 0);
    ck_assert_uint_ge(dropped_bytes, rig_traffic(true).disk_bytes + rig_traffic(false).disk_bytes);
    rig_close();
}
END_TEST

START_TEST(a_layers_reads_are_all_in_flight_at_once) {
    denies_ring = true;
    open_full(0);
    rig_pick_the_last();
    gathering = SHAPE.used * EXPERT_PARTS;
    ASSERT_OK(rig_step(true, 1, 0));
    ck_assert_int_eq(gathered, (intmax_t)3 * gathering);
    rig_close();
}
END_TEST

/* Both bounds hold however slow the machine is. */
START_TEST(the_disks_time_counts_reads_that_overlap_once) {
    enum { DELAY_US = 5000, EXPERT_LAYERS = 3 };
    denies_ring = true;
    open_full(0);
    rig_pick_the_last();
    delay_us = DELAY_US;
    const double start = clock_seconds();
    ASSERT_OK(rig_step(true, 1, 0));
    const double step_seconds = clock_seconds() - start;
    ck_assert_double_ge(rig_traffic(true).disk_seconds, EXPERT_LAYERS * DELAY_US * 1e-6);
    ck_assert_double_le(rig_traffic(true).disk_seconds, step_seconds);
    ck_assert_double_eq(rig_traffic(false).disk_seconds, 0);
    rig_close();
}
END_TEST

/* From a cold start, so that some reads are bound for RAM slots. The background may meet the failure first.
 */
START_TEST(any_read_may_fail) {
    denies_ring = true;
    int failures = 0;
    for (int n = 1;; n++) {
        rig_open(rig_sizes(0, 40, 3, 0), n % LAZY_SETTINGS, NULL);
        failing_read = reads + n;
        const sluice_status status = decode_and_prefetch();
        const bool reached = reads >= failing_read;
        failing_read = 0;
        if (status != SLUICE_OK) {
            ASSERT_FAILS(status, SLUICE_E_IO, "experts.gguf at byte ");
            ck_assert(strstr(err.message, "layer ") && strstr(err.message, "(Q8_0)") &&
                      strstr(err.message, "Input/output"));
            failures++;
        }
        ASSERT_OK(decode_and_prefetch());
        rig_close();
        if (!reached) break;
    }
    ck_assert_int_gt(failures, 40);
}
END_TEST

/* This one reaches io_uring too, where the machine allows it. */
START_TEST(a_file_that_shrinks_is_not_read_again_even_once_it_is_whole) {
    denies_ring = _i;
    open_full(30);
    const uint64_t bytes = file_size(rig.path.text), kept = bytes / 2 + 5;
    resize_file(rig.path.text, kept);
    ASSERT_FAILS(decode_and_prefetch(), SLUICE_E_IO, "experts.gguf has changed");
    patch_file(rig.path.text, kept, rig.file_bytes + kept, bytes - kept);
    ASSERT_FAILS(decode_and_prefetch(), SLUICE_E_IO, "experts.gguf has changed");
    rig_close();
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("disk");
    TCase *cases = tcase_create("disk");
    tcase_add_checked_fixture(cases, write_experts, rig_erase);
    tcase_add_loop_test(cases, reads_fall_back_and_are_continued, 0, 4);
    tcase_add_test(cases, buffered_reads_leave_the_page_cache);
    tcase_add_test(cases, a_layers_reads_are_all_in_flight_at_once);
    tcase_add_test(cases, the_disks_time_counts_reads_that_overlap_once);
    tcase_add_test(cases, any_read_may_fail);
    tcase_add_loop_test(cases, a_file_that_shrinks_is_not_read_again_even_once_it_is_whole, 0, 2);
    suite_add_tcase(suite, cases);
    return suite;
}

/* The store's promises, whatever its sizes and whichever stream runs first. */
#include "experts/rig.h"

static const rig_shape MIXED = {.layers = 8, .experts = 24, .used = 3, .mixed = true};
enum { MIXED_EXPERTS = 6 * 24, RESERVABLE_BYTES = 200000 };

static void write_mixed(void) {
    rig_write(MIXED);
}

static int below(int bound) {
    return (int)random_below(&rig.random, (uint32_t)bound);
}

static void random_step(void) {
    const int kind = below(6);
    const bool decode = kind < 4;
    const int rows = decode      ? 1 + (kind == 0) * below(DECODE_ROWS)
                     : kind == 4 ? 1 + below(rig_prefetch_rows() - 1)
                                 : rig_prefetch_rows();
    rig_pick_randomly(rows, MIXED.experts);
    ASSERT_OK(rig_step(decode, rows, decode ? 0 : below(RESERVABLE_BYTES)));
}

static sluice_status accept_all(step_hook *hook, int layer, const step *s, const experts_op *op,
                                sluice_error *e) {
    (void)hook, (void)layer, (void)s, (void)op, (void)e;
    return SLUICE_OK;
}

/* With an inspector, vacated slots are poisoned. */
START_TEST(every_pick_runs_once_on_the_files_bytes) {
    static const int percents[] = {0, 10, 30, 60, 100};
    rig.random = (uint64_t)_i;
    const int ram_percent = percents[below(5)];
    rig.expected_layers = _i / 30 * 4;
    rig_open(rig_sizes(percents[_i / 6 % 5], ram_percent, 1 + below(12), RESERVABLE_BYTES),
             _i % LAZY_SETTINGS, _i / 3 % 2 ? accept_all : NULL);
    for (int i = 0; i < 20; i++) {
        if (below(12) == 0) ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
        random_step();
    }
    store_close(rig.store);
    rig.store = NULL;
    rig.expected_layers = 0;
    ck_assert_int_eq(lazy_state_of(rig.be)->pageable_copies, 0);
    rig_close();
}
END_TEST

/* With `_i`, no layer follows, as when a step fails. */
START_TEST(expected_experts_are_fetched_before_their_layer_and_counted_once) {
    rig_open(rig_sizes(30, 0, 1, 0), 0, NULL);
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    rig_pick_the_last();
    const dispatch_step next = {.decode = true, .rows = 1, .first_layer = 1, .end_layer = 2};
    ASSERT_OK(rig_begin(&next));
    ASSERT_OK(dispatch_expect(&rig.dispatch, 1, rig_ids(1), MIXED.used, &err));
    ck_assert_uint_gt(rig_traffic(true).disk_bytes, 0);
    dispatch_end(&rig.dispatch, _i ? SLUICE_E_IO : rig_layers(&next));
    if (_i) ASSERT_OK(rig_run(next, 0));
    ck_assert_uint_eq(rig_traffic(true).disk_reads, MIXED.used);
    ck_assert_uint_eq(rig_traffic(true).device_hits, 0);
    rig_close();
}
END_TEST

START_TEST(ram_that_holds_everything_is_never_written_from_the_device) {
    rig_open(rig_sizes(20, 100, 4, RESERVABLE_BYTES), 0, NULL);
    for (int i = 0; i < 60; i++) random_step();
    const sluice_traffic decode = rig_traffic(true), prefill = rig_traffic(false);
    ck_assert_uint_gt(decode.ram_hits, 0);
    ck_assert_uint_eq(decode.demoted_bytes + prefill.demoted_bytes, 0);
    ck_assert_uint_le(decode.disk_reads + prefill.disk_reads, MIXED_EXPERTS);
    rig_close();
}
END_TEST

/* Neither tier holds all the experts, so they must hold different ones. */
START_TEST(tiers_that_together_hold_everything_spare_the_disk) {
    rig.random = (uint64_t)_i;
    rig_plan sizes = rig_sizes(85, 0, 1, 0);
    const uint64_t workspace_bytes = 30000;
    sizes.store.slots[TIER_RAM] =
        store_ram_to_spare_disk(&rig.layout, &sizes.store, workspace_bytes + 2 * sizes.chunk_bytes);
    ck_assert_int_lt(sizes.store.slots[TIER_RAM].of[0], rig.layout.class_of[0].experts);
    rig_open(sizes, _i % LAZY_SETTINGS, NULL);
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    for (int i = 0; i < 200; i++) {
        const int rows = i % 10 ? 1 : 1 + below(2 * rig_prefetch_rows());
        rig_pick_randomly(rows, MIXED.experts);
        ASSERT_OK(rig_step(rows == 1, rows, rows == 1 ? 0 : workspace_bytes));
    }
    ck_assert_uint_gt(rig_traffic(true).demoted_bytes + rig_traffic(false).demoted_bytes, 0);
    ck_assert_uint_eq(rig_traffic(true).disk_reads + rig_traffic(false).disk_reads, 0);
    rig_close();
}
END_TEST

/* A prompt of either kind borrows a quarter of the cache, and picks nearly everything. */
START_TEST(a_prompt_does_not_flush_the_hot_set) {
    rig_open(rig_sizes(85, 0, 3, 0), 0, NULL);
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    rig_pick_the_last();
    for (int i = 0; i < 10; i++) ASSERT_OK(rig_step(true, 1, 0));
    const int rows = rig_prefetch_rows() - _i;
    rig_pick_randomly(rows, MIXED.experts);
    ASSERT_OK(rig_step(false, rows, rig.sizes.store.region_bytes / 4));
    ck_assert_uint_gt(rig_traffic(false).disk_reads, MIXED_EXPERTS / 4);

    const uint64_t reads = rig_traffic(true).disk_reads;
    rig_pick_the_last();
    ASSERT_OK(rig_step(true, 1, 0));
    ck_assert_uint_eq(rig_traffic(true).disk_reads, reads);
    rig_close();
}
END_TEST

START_TEST(prefetching_takes_each_expert_once_and_a_short_prompt_only_its_picks) {
    rig_open(rig_sizes(0, 0, 5, 0), 0, NULL);
    rig_pick_randomly(20, MIXED.used);
    ASSERT_OK(rig_step(false, 20, 0));
    const sluice_traffic picked = rig_traffic(false);
    ck_assert_uint_eq(picked.device_hits + picked.disk_reads, (uint64_t)6 * MIXED.used);

    rig_pick_randomly(rig_prefetch_rows(), MIXED.experts);
    ASSERT_OK(rig_step(false, rig_prefetch_rows(), 0));
    const sluice_traffic all = rig_traffic(false);
    ck_assert_uint_eq(all.device_hits + all.disk_reads,
                      picked.device_hits + picked.disk_reads + MIXED_EXPERTS);
    rig_close();
}
END_TEST

/* Every row picks the same few, which are not among those sent early. */
START_TEST(a_prompt_that_would_use_most_experts_sends_the_next_layers_hottest_early) {
    rig_open(rig_sizes(60, 100, 1, 0), _i, NULL);
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    const int rows = rig_prefetch_rows() / 2, early = MIXED.experts / 12;
    for (int layer = 0; layer < MIXED.layers; layer++)
        for (int i = 0; i < rows * MIXED.used; i++) rig_ids(layer)[i] = MIXED.experts - 1 - i % MIXED.used;
    ASSERT_OK(rig_step(false, rows, 0));
    ck_assert_uint_eq(rig_traffic(false).ram_hits, 6 * MIXED.used + 5 * early);
    rig_close();
}
END_TEST

/* As when other users decode during a long prompt. With an inspector, a vacated slot is overwritten. */
START_TEST(a_prompt_in_chunks_keeps_its_workspace_through_the_decode_steps_between) {
    rig.random = (uint64_t)_i;
    rig_open(rig_sizes(_i / 6 % 2 ? 60 : 0, 50 * below(3), 1 + below(12), RESERVABLE_BYTES),
             _i % LAZY_SETTINGS, _i / 3 % 2 ? accept_all : NULL);
    if (below(2)) ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    dispatch_step chunk = {.rows = rig_prefetch_rows(), .workspace_bytes = RESERVABLE_BYTES};
    for (; chunk.first_layer < MIXED.layers; chunk.first_layer = chunk.end_layer) {
        chunk.end_layer += 1 + below(MIN_OF(3, MIXED.layers - chunk.first_layer));
        chunk.continues = chunk.first_layer > 0;
        chunk.keeps_reserved =
            chunk.continues && below(2); /* asking for the same memory again does as well */
        rig_pick_randomly(chunk.rows, MIXED.experts);
        ASSERT_OK(rig_run(chunk, RESERVABLE_BYTES));

        const dispatch_step between = {.decode = true,
                                       .rows = 1 + below(DECODE_ROWS),
                                       .end_layer = MIXED.layers,
                                       .keeps_reserved = true};
        rig_pick_randomly(between.rows, MIXED.experts);
        ASSERT_OK(rig_run(between, RESERVABLE_BYTES));
    }
    const sluice_traffic pass = rig_traffic(false);
    ck_assert_uint_eq(pass.device_hits + pass.ram_hits + pass.disk_reads, MIXED_EXPERTS);
    random_step();
    rig_close();
}
END_TEST

static uint64_t written_bytes(const uint8_t *from, uint64_t bytes, uint8_t *snapshot) {
    device_copy(rig.be->device, STREAM_TRANSFER, snapshot, from, bytes);
    ASSERT_OK(device_synchronize(rig.be->device, STREAM_TRANSFER, &err));
    uint64_t written = 0;
    for (uint64_t i = 0; i < bytes; i += DISK_BLOCK_BYTES) written += snapshot[i] != 0xff;
    return written * DISK_BLOCK_BYTES;
}

/* The device's memory starts as 0xff, and is watched from outside: calling the store would keep it busy. */
START_TEST(an_idle_store_fills_itself) {
    rig_open(rig_sizes(100, 0, 1, 0), 0, NULL);
    ASSERT_OK(rig_begin(&(dispatch_step){.decode = true, .rows = 1}));
    dispatch_end(&rig.dispatch, device_synchronize(rig.be->device, STREAM_COMPUTE, &err));
    uint8_t *snapshot = malloc(rig.sizes.store.region_bytes);
    ck_assert_ptr_nonnull(snapshot);
    while (written_bytes(rig.device_memory, rig.sizes.store.region_bytes, snapshot) <
           rig.sizes.store.region_bytes / 100 * 95)
        usleep(10000);
    free(snapshot);

    rig_pick_randomly(DECODE_ROWS, MIXED.experts);
    ASSERT_OK(rig_step(true, DECODE_ROWS, 0));
    ck_assert_uint_gt(rig_traffic(true).device_hits, 4 * rig_traffic(true).disk_reads);
    rig_close();
}
END_TEST

START_TEST(a_device_failure_at_any_wait_leaves_no_slot_trusted) {
    enum { WAITS = 90 };
    int failures = 0;
    for (int n = 1; n <= WAITS; n++) {
        rig.random = 1;
        rig_open(rig_sizes(30, 40, 4, 0), EAGER_COMPUTE, NULL);
        ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
        lazy_state_of(rig.be)->waits_left = n;
        for (int i = 0; i < 4; i++) {
            const int rows = i == 1 ? rig_prefetch_rows() : i == 2 ? rig_prefetch_rows() / 2 : 2;
            rig_pick_randomly(rows, MIXED.experts);
            failures += rig_step(rows == 2, rows, 0) == SLUICE_E_DEVICE;
        }
        rig_close();
    }
    ck_assert_int_gt(failures, WAITS / 2); /* the background may meet one first */
}
END_TEST

/* Beside one copy for each miss: the picks, their event and the wait; the hits; then for each of two chunks a
 * table, its event, the stream's wait, one repacking, and its misses. */
START_TEST(a_decoded_layer_makes_few_calls) {
    rig_open(rig_sizes(30, 100, 1, 0), 0, NULL);
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    const int64_t before = lazy_state_of(rig.be)->calls;
    rig_pick_the_last();
    ASSERT_OK(rig_step(true, 1, 0));
    ck_assert_uint_eq(rig_traffic(true).ram_hits, (uint64_t)6 * MIXED.used);
    ck_assert_int_le(lazy_state_of(rig.be)->calls - before, 6 * (4 + 2 * 5 + MIXED.used) + 3);
    rig_close();
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("store");
    TCase *cases = tcase_create("store");
    tcase_add_unchecked_fixture(cases, write_mixed, rig_erase);
    tcase_add_loop_test(cases, every_pick_runs_once_on_the_files_bytes, 0, 60);
    tcase_add_loop_test(cases, expected_experts_are_fetched_before_their_layer_and_counted_once, 0, 2);
    tcase_add_test(cases, ram_that_holds_everything_is_never_written_from_the_device);
    tcase_add_loop_test(cases, tiers_that_together_hold_everything_spare_the_disk, 0, 6);
    tcase_add_loop_test(cases, a_prompt_does_not_flush_the_hot_set, 0, 2);
    tcase_add_test(cases, prefetching_takes_each_expert_once_and_a_short_prompt_only_its_picks);
    tcase_add_loop_test(cases, a_prompt_in_chunks_keeps_its_workspace_through_the_decode_steps_between, 0,
                        24);
    tcase_add_loop_test(cases, a_prompt_that_would_use_most_experts_sends_the_next_layers_hottest_early, 0,
                        LAZY_SETTINGS);
    tcase_add_test(cases, an_idle_store_fills_itself);
    tcase_add_test(cases, a_device_failure_at_any_wait_leaves_no_slot_trusted);
    tcase_add_test(cases, a_decoded_layer_makes_few_calls);
    suite_add_tcase(suite, cases);
    return suite;
}

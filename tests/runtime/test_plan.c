/* Plans for the published models on many machines. The files are headers, with a hole for the weights. */
#include <stdlib.h>

#include "base/arith.h"
#include "base/random.h"
#include "diagnose/synth/presets.h"
#include "gguf/files.h"
#include "runtime/plan.h"

enum { FLASH, GLM_IQ2, GLM_Q2K, TINY, MODELS };
static model_source *source[MODELS];
static memory_plan plan;
static sluice_error err;

static void write_headers(void) {
    for (int i = 0; i < MODELS; i++) {
        synth_plan synth;
        ASSERT_OK(synth_plan_make(&synth,
                                  &(sluice_synth_options){.size = sizeof(sluice_synth_options),
                                                          .like = sluice_synth_name(i),
                                                          .fold = 1},
                                  &err));
        ASSERT_OK(source_open(&source[i], save_gguf(&synth.header, sluice_synth_name(i)).text, &err));
        synth.header = (gguf_writer){0};
        synth_plan_free(&synth);
    }
}

static void close_sources(void) {
    for (int i = 0; i < MODELS; i++) source_close(source[i]);
}

static plan_machine discrete(uint64_t vram_bytes, uint64_t ram_bytes) {
    return (plan_machine){
        true, false, vram_bytes, vram_bytes - 500 * MIB, {ram_bytes, ram_bytes - 2 * GIB, 100 * MIB}};
}

static plan_machine unified(uint64_t bytes, uint64_t in_use_bytes) {
    return (plan_machine){true, true, bytes, GIB, {bytes, bytes - in_use_bytes, 100 * MIB}};
}

static sluice_status make(int model, plan_limits limits, plan_machine machine) {
    return plan_for(&plan, source[model], &limits, &machine, &err);
}

static uint64_t total_bytes(void) {
    return plan_device_bytes(&plan) + plan.driver_bytes + plan_host_bytes(&plan);
}

START_TEST(a_model_larger_than_the_machine_streams_or_is_refused_with_the_remedy) {
    ASSERT_OK(make(GLM_IQ2, (plan_limits){0}, unified(121 * GIB, 4 * GIB)));
    ck_assert(!plan.layout.resident && plan.needs_disk);
    const plan_limits never = {.streaming = SLUICE_STREAMING_NEVER};
    ASSERT_FAILS(make(GLM_IQ2, never, unified(121 * GIB, 4 * GIB)), SLUICE_E_MEMORY,
                 "111.10 GiB is available; drop --no-ssd-streaming");
    ck_assert_ptr_nonnull(strstr(err.message, "needs 19"));
    ASSERT_FAILS(make(GLM_IQ2, never, discrete(80 * GIB, 64 * GIB)), SLUICE_E_MEMORY,
                 "drop --no-ssd-streaming");
    ASSERT_OK(make(GLM_IQ2, never, discrete(140 * GIB, 128 * GIB)));
    ck_assert(!plan.layout.resident && !plan.needs_disk);

    ASSERT_FAILS(make(GLM_IQ2, (plan_limits){0}, discrete(16 * GIB, 512 * GIB)), SLUICE_E_MEMORY,
                 "of VRAM even with");
    ASSERT_FAILS(make(GLM_IQ2, (plan_limits){.context = 131072}, discrete(24 * GIB, 64 * GIB)),
                 SLUICE_E_MEMORY, "lower --ctx");
    ASSERT_FAILS(make(FLASH, (plan_limits){.vram_bytes = GIB}, discrete(24 * GIB, 64 * GIB)), SLUICE_E_MEMORY,
                 "raise --vram");
    ASSERT_FAILS(make(FLASH, (plan_limits){.ram_bytes = MIB}, discrete(24 * GIB, 64 * GIB)), SLUICE_E_MEMORY,
                 "raise --ram");
}
END_TEST

START_TEST(a_unified_machine_is_one_pool_with_room_for_the_system) {
    ASSERT_OK(make(FLASH, (plan_limits){0}, unified(128 * GIB, 30 * GIB)));
    ck_assert(plan.unified && !plan.layout.resident && plan.ram_expert_bytes == 0);
    ck_assert_uint_le(total_bytes() - 100 * MIB, 92 * GIB);
    ck_assert_uint_gt(total_bytes(), 91 * GIB);
    ASSERT_OK(make(FLASH, (plan_limits){0}, unified(121 * GIB, 4 * GIB)));
    ck_assert(plan.layout.resident);
}
END_TEST

START_TEST(a_small_pc_is_not_refused) {
    ASSERT_OK(make(FLASH, (plan_limits){0}, discrete(16 * GIB, 8 * GIB)));
    ck_assert_uint_gt(plan.expert_bytes, 7 * GIB);
    ck_assert_uint_gt(plan.ram_expert_bytes, 4 * GIB);
    ck_assert_int_ge(plan.limits.step_rows, 4096);
}
END_TEST

START_TEST(the_smallest_cache_is_the_one_that_the_refusal_names) {
    const plan_machine machine = discrete(24 * GIB, 64 * GIB);
    ASSERT_FAILS(make(FLASH, (plan_limits){.expert_cache_bytes = MIB}, machine), SLUICE_E_MEMORY,
                 "to at least ");
    const uint64_t least = strtoull(strstr(err.message, "to at least ") + 12, NULL, 10) * KIB;
    ASSERT_OK(make(FLASH, (plan_limits){.expert_cache_bytes = least}, machine));
    ASSERT_FAILS(make(FLASH, (plan_limits){.expert_cache_bytes = least - 1}, machine), SLUICE_E_MEMORY,
                 "--expert-cache");
}
END_TEST

START_TEST(spare_pages_and_long_steps_give_way_to_residence) {
    ASSERT_OK(make(FLASH, (plan_limits){0}, discrete(140 * GIB, 64 * GIB)));
    const uint64_t vram_bytes = plan_device_bytes(&plan) + plan.driver_bytes - 1;
    ASSERT_OK(make(FLASH, (plan_limits){.vram_bytes = vram_bytes, .spare_pages = 2048},
                   discrete(140 * GIB, 64 * GIB)));
    ck_assert(plan.layout.resident && plan.limits.step_rows == 2048 && plan.limits.pages == 512);
}
END_TEST

START_TEST(optional_drafts_never_push_experts_to_a_slower_tier) {
    const plan_machine h200 = discrete(140 * GIB, 128 * GIB);
    plan_limits limits = {.drafts = true, .drafts_optional = true};
    ASSERT_OK(make(FLASH, limits, h200));
    ck_assert(plan.limits.drafts && plan.layout.resident);

    ASSERT_OK(make(FLASH, (plan_limits){0}, h200));
    limits.vram_bytes = plan_device_bytes(&plan) + plan.driver_bytes;
    ASSERT_OK(make(FLASH, limits, h200));
    ck_assert(!plan.limits.drafts && plan.layout.resident);
    limits.drafts_optional = false;
    ASSERT_OK(make(FLASH, limits, h200));
    ck_assert(plan.limits.drafts && !plan.layout.resident);

    limits = (plan_limits){.drafts = true, .drafts_optional = true, .vram_bytes = 24 * GIB};
    ASSERT_OK(make(FLASH, limits, h200));
    ck_assert(plan.limits.drafts && !plan.layout.resident && !plan.needs_disk);
}
END_TEST

START_TEST(many_users_share_pages_and_leave_the_experts_room) {
    const plan_limits limits = {.context = 131072, .sequences = 16, .pages = 2048, .spare_pages = 15 * 2048};
    ASSERT_OK(make(FLASH, limits, discrete(140 * GIB, 128 * GIB)));
    ck_assert(plan.layout.resident && plan.limits.pages == 16 * 2048);
    ASSERT_OK(make(FLASH, limits, discrete(24 * GIB, 128 * GIB)));
    ck_assert(plan.limits.pages > 2048 && plan.limits.pages < 4 * 2048);
    ck_assert_uint_gt(plan.expert_bytes, 8 * GIB);
}
END_TEST

/* Spread evenly over the orders of magnitude from 1/64 of `most`. */
static uint64_t some_bytes(uint64_t *random, uint64_t most) {
    return (most / 2 + random_next(random) % (most / 2)) >> random_below(random, 6);
}

static uint64_t maybe_bytes(uint64_t *random, uint64_t most) {
    return random_below(random, 4) == 0 ? some_bytes(random, most) : 0;
}

static void assert_within(const plan_limits *limits, const plan_machine *machine) {
    const uint64_t device = plan_device_bytes(&plan) + plan.driver_bytes, host = plan_host_bytes(&plan);
    const uint64_t in_ram = host + (machine->shares_host_memory ? device : 0);
    ck_assert_uint_lt(in_ram - machine->ram.process_bytes, machine->ram.available_bytes);
    if (!machine->shares_host_memory) ck_assert_uint_lt(plan_device_bytes(&plan), machine->vram_free_bytes);
    if (limits->ram_bytes) ck_assert_uint_le(in_ram, limits->ram_bytes);
    if (limits->vram_bytes && machine->is_gpu) ck_assert_uint_le(device, limits->vram_bytes);
    if (limits->unified_bytes) ck_assert_uint_lt(device + host, limits->unified_bytes);
    if (limits->streaming == SLUICE_STREAMING_NEVER) ck_assert(!plan.needs_disk);
    if (limits->streaming == SLUICE_STREAMING_ALWAYS) ck_assert(!plan.layout.resident);
    ck_assert_int_ge((int64_t)plan.limits.pages * PAGE_TOKENS, (int64_t)limits->context * limits->sequences);
    if (plan.layout.resident) {
        if (limits->expert_cache_bytes) ck_assert_uint_le(plan.expert_bytes, limits->expert_cache_bytes);
        return;
    }
    const expert_layout *layout = &plan.layout;
    const slot_counts fewest = slots_fewest(layout), *slots = plan.store.slots;
    ck_assert_uint_le(slots_bytes(layout, &slots[TIER_DEVICE]), plan.store.region_bytes);
    ck_assert_uint_le(plan.reserved_bytes + slots_bytes(layout, &fewest), plan.store.region_bytes);
    ck_assert_uint_ge(plan.chunk_bytes, layout->largest_record_bytes);
    if (limits->expert_cache_bytes)
        ck_assert_uint_le(slots_bytes(layout, &slots[TIER_DEVICE]), limits->expert_cache_bytes);
    if (plan.unified) ck_assert_uint_eq(plan.ram_expert_bytes, 0);
    for (int c = 0; c < layout->classes; c++) {
        const int device_slots = slots[TIER_DEVICE].of[c], all = layout->class_of[c].experts;
        ck_assert(device_slots >= layout->used && device_slots <= all && slots[TIER_RAM].of[c] <= all);
        if (!plan.needs_disk) ck_assert_int_ge(device_slots + slots[TIER_RAM].of[c], all);
    }
}

START_TEST(any_plan_keeps_every_limit_and_more_memory_never_hurts) {
    uint64_t random = 1;
    int streamed = 0, resident = 0, refused = 0;
    for (int i = 0; i < 600; i++) {
        const int model = i % MODELS;
        const uint64_t ram = some_bytes(&random, 1024 * GIB), vram = some_bytes(&random, 512 * GIB);
        plan_machine machine = random_below(&random, 2) ? discrete(vram, ram) : unified(ram, ram / 8);
        machine.is_gpu = !machine.shares_host_memory || random_below(&random, 2);
        plan_limits limits = {.context = 1 + (int)some_bytes(&random, model == TINY ? 4000 : 200000),
                              .sequences = 1 + (int)random_below(&random, 3),
                              .spare_pages = (int)maybe_bytes(&random, 4096),
                              .drafts = i % 3 > 0,
                              .drafts_optional = i % 3 > 1,
                              .vram_bytes = maybe_bytes(&random, 256 * GIB),
                              .ram_bytes = maybe_bytes(&random, 256 * GIB),
                              .unified_bytes = maybe_bytes(&random, 256 * GIB),
                              .expert_cache_bytes = maybe_bytes(&random, model == TINY ? 4 * MIB : 8 * GIB),
                              .host_reserve_bytes = maybe_bytes(&random, 4 * GIB),
                              .streaming = (sluice_streaming)random_below(&random, 3)};
        if (make(model, limits, machine) != SLUICE_OK) {
            ck_assert_msg(err.status == SLUICE_E_MEMORY && strstr(err.message, "iB") &&
                              strstr(err.message, "; "),
                          "%s", err.message);
            refused++;
            continue;
        }
        assert_within(&limits, &machine);
        const bool was_resident = plan.layout.resident;
        *(was_resident ? &resident : &streamed) += 1;

        machine.vram_free_bytes += 8 * GIB, machine.vram_total_bytes += 8 * GIB;
        machine.ram.available_bytes += 16 * GIB, machine.ram.total_bytes += 16 * GIB;
        ASSERT_OK(make(model, limits, machine));
        assert_within(&limits, &machine);
        if (was_resident) ck_assert(plan.layout.resident);
    }
    ck_assert_msg(streamed > 50 && resident > 50 && refused > 50, "%d, %d, %d", streamed, resident, refused);
}
END_TEST

START_TEST(a_tower_takes_vram_only_where_text_has_no_use_for_it) {
    synth_plan synth;
    ASSERT_OK(synth_plan_make(&synth, &(sluice_synth_options){.like = "vision"}, &err));
    tower_source *tower;
    ASSERT_OK(tower_open(&tower, save_gguf(&synth.header, "vision").text, &err));
    synth.header = (gguf_writer){0};
    synth_plan_free(&synth);
    const plan_limits seeing = {.tower = tower};

    ASSERT_OK(make(FLASH, seeing, discrete(140 * GIB, 128 * GIB)));
    ck_assert(plan.layout.resident && !plan.limits.tower_in_ram && plan.tower_bytes > GIB);
    const uint64_t just_enough = plan_device_bytes(&plan) + plan.driver_bytes - plan.tower_bytes;
    const plan_machine machines[] = {discrete(24 * GIB, 128 * GIB),
                                     discrete(just_enough + 600 * MIB, 128 * GIB)};
    for (size_t i = 0; i < COUNT_OF(machines); i++) {
        ASSERT_OK(make(FLASH, (plan_limits){0}, machines[i]));
        const memory_plan blind = plan;
        ASSERT_OK(make(FLASH, seeing, machines[i]));
        ck_assert(plan.limits.tower_in_ram && plan.vision_bytes > GIB && plan.layout.resident == (i == 1));
        ck_assert(plan.expert_bytes == blind.expert_bytes && plan.limits.step_rows == blind.limits.step_rows);
    }
    ASSERT_OK(make(FLASH, seeing, unified(64 * GIB, 4 * GIB)));
    ck_assert(!plan.limits.tower_in_ram && total_bytes() <= plan.both.bytes);
    ASSERT_FAILS(make(FLASH, seeing, discrete(4 * GIB, 128 * GIB)), SLUICE_E_MEMORY, "--no-mmproj");
    tower_close(tower);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("plan");
    TCase *cases = tcase_create("plan");
    tcase_add_unchecked_fixture(cases, write_headers, close_sources);
    tcase_add_test(cases, a_model_larger_than_the_machine_streams_or_is_refused_with_the_remedy);
    tcase_add_test(cases, a_unified_machine_is_one_pool_with_room_for_the_system);
    tcase_add_test(cases, a_small_pc_is_not_refused);
    tcase_add_test(cases, the_smallest_cache_is_the_one_that_the_refusal_names);
    tcase_add_test(cases, spare_pages_and_long_steps_give_way_to_residence);
    tcase_add_test(cases, optional_drafts_never_push_experts_to_a_slower_tier);
    tcase_add_test(cases, many_users_share_pages_and_leave_the_experts_room);
    tcase_add_test(cases, any_plan_keeps_every_limit_and_more_memory_never_hurts);
    tcase_add_test(cases, a_tower_takes_vram_only_where_text_has_no_use_for_it);
    suite_add_tcase(suite, cases);
    return suite;
}

/* The store's misses against a separate simulation, which shares no code with it: plain counts that decay at
 * every token, and a search of all experts for each victim. */
#include <math.h>

#include "experts/rig.h"

enum { LAYERS = 12, EXPERTS = 64, USED = 4, ALL = LAYERS * EXPERTS };

typedef struct {
    double count[ALL]; /* by expert * LAYERS + layer, which is also the order of ties */
    bool cached[ALL];
    int slots, used_slots;
    uint64_t hits, misses;
} simulation;

static bool is_among(const int32_t *expert_ids, int expert) {
    for (int i = 0; i < USED; i++)
        if (expert_ids[i] == expert) return true;
    return false;
}

static void evict_coldest(simulation *s, int layer, const int32_t *expert_ids) {
    int coldest = -1;
    for (int i = 0; i < ALL; i++) {
        if (!s->cached[i] || (i % LAYERS == layer && is_among(expert_ids, i / LAYERS))) continue;
        if (coldest < 0 || s->count[i] <= s->count[coldest]) coldest = i;
    }
    s->cached[MAX_OF(coldest, 0)] = false;
    s->used_slots--;
}

static void simulate_token(simulation *s, bool fetches) {
    for (int i = 0; i < ALL; i++) s->count[i] *= pow(0.5, 1.0 / HALF_LIFE_TICKS);
    for (int layer = 0; layer < LAYERS; layer++)
        for (const int32_t *pick = rig_ids(layer); pick < rig_ids(layer) + USED; pick++) {
            const int id = *pick * LAYERS + layer;
            s->count[id]++;
            if (!fetches) continue;
            *(s->cached[id] ? &s->hits : &s->misses) += 1;
            if (s->cached[id]) continue;
            if (s->used_slots == s->slots) evict_coldest(s, layer, rig_ids(layer));
            s->cached[id] = true;
            s->used_slots++;
        }
}

static void simulate_fill(simulation *s) {
    for (; s->used_slots < s->slots; s->used_slots++) {
        int hottest = 0;
        for (int i = 0; i < ALL; i++)
            if (!s->cached[i] && (s->cached[hottest] || s->count[i] > s->count[hottest])) hottest = i;
        s->cached[hottest] = true;
    }
}

/* Like real routing, a token shares some picks with the one before. */
static void pick_next_token(void) {
    for (int layer = 0; layer < LAYERS; layer++)
        for (int i = 0; i < USED; i++) {
            const int32_t fresh = (int32_t)random_below(&rig.random, 1 + random_below(&rig.random, EXPERTS));
            if (random_below(&rig.random, 10) >= 3 && !is_among(rig_ids(layer), fresh))
                rig_ids(layer)[i] = fresh;
        }
}

START_TEST(misses_agree_with_a_simulation) {
    static const int percents[] = {0, 4, 20, 50, 80};
    rig_write((rig_shape){LAYERS, EXPERTS, USED, false});
    rig_open(rig_sizes(percents[_i / 2], _i % 2 ? 100 : 0, 1, 0), 0, NULL);
    simulation s = {.slots = rig.sizes.store.slots[TIER_DEVICE].of[0]};
    rig_pick_randomly(1, EXPERTS);
    for (int token = 0; token < 200; token++) {
        int32_t expert_ids[LAYERS * USED];
        pick_next_token();
        for (int i = 0; i < LAYERS * USED; i++) expert_ids[i] = rig_ids(i / USED)[i % USED];
        store_note_ids(rig.store, expert_ids);
        simulate_token(&s, false);
    }
    ASSERT_OK(store_fill(rig.store, NULL, NULL, &err));
    simulate_fill(&s);

    for (int token = 0; token < 100; token++) {
        pick_next_token();
        ASSERT_OK(rig_step(true, 1, 0));
        simulate_token(&s, true);
    }
    const sluice_traffic traffic = rig_traffic(true);
    ck_assert_uint_eq(traffic.device_hits, s.hits);
    ck_assert_uint_eq(_i % 2 ? traffic.ram_hits : traffic.disk_reads, s.misses);
    ck_assert_uint_gt(s.misses, 0);
    /* It beats chance even where it is smaller than one token's picks, and evicting by recency hits nothing.
     */
    if (_i >= 2) ck_assert_uint_gt(s.hits, (s.hits + s.misses) * percents[_i / 2] / 100);
    rig_close();
    rig_erase();
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("policy");
    TCase *cases = tcase_create("policy");
    tcase_add_loop_test(cases, misses_agree_with_a_simulation, 0, 10);
    suite_add_tcase(suite, cases);
    return suite;
}

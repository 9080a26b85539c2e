/* A streamed expert's address has the alignment that kernels need, or its file is refused. */
#include <stdalign.h>
#include <string.h>

#include "runtime/experts/layout.h"
#include "support/harness.h"

enum { EXPERTS = 3, WEIGHTS = 256 };

static const struct {
    quant_type type;
    int alignment;
} NEEDS[] = {{QUANT_F32, 16},  {QUANT_BF16, 16}, {QUANT_Q4_K, 16}, {QUANT_IQ4_XS, 8},
             {QUANT_IQ1_M, 8}, {QUANT_Q2_K, 4},  {QUANT_Q8_0, 2},  {QUANT_IQ2_XXS, 2}};

START_TEST(an_expert_is_aligned_or_refused) {
    static alignas(DISK_BLOCK_BYTES) uint8_t record[2 * EXPERT_PARTS * DISK_BLOCK_BYTES];
    static expert_layout layout;
    const quant_type type = NEEDS[_i].type;
    for (uint64_t offset = 4080; offset <= 4096; offset++) {
        const gguf_tensor t = {
            .name = "stack", .type = type, .offset = offset, .bytes = EXPERTS * quant_bytes(type, WEIGHTS)};
        layout = (expert_layout){.experts = EXPERTS, .used = 1};
        sluice_error err;
        const sluice_status status = layout_add_layer(&layout, (const gguf_tensor *[]){&t, &t, &t}, &err);
        if (offset % NEEDS[_i].alignment != 0) {
            ck_assert_int_eq(status, SLUICE_E_UNSUPPORTED);
            ck_assert(strstr(err.message, "stack") && strstr(err.message, quant_name(type)));
            ck_assert_ptr_nonnull(strstr(err.message, "general.alignment"));
            continue;
        }
        ck_assert_int_eq(status, SLUICE_OK);
        for (expert_id id = 0; id < EXPERTS; id++)
            for (int part = 0; part < EXPERT_PARTS; part++)
                ck_assert_int_eq(
                    (uintptr_t)layout_address(&layout, id, record).part[part] % NEEDS[_i].alignment, 0);
    }
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("layout");
    TCase *cases = tcase_create("layout");
    tcase_add_loop_test(cases, an_expert_is_aligned_or_refused, 0, sizeof NEEDS / sizeof *NEEDS);
    suite_add_tcase(suite, cases);
    return suite;
}

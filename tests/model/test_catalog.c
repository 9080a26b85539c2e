/* Binding the tiny models' tensor tables, whole and with one tensor changed. */
#include "base/arith.h"
#include "diagnose/synth/plan.h"
#include "gguf/files.h"

static synth_plan plan;
static gguf *file;
static model_config config;
static model_catalog catalog;
static sluice_error err;

static void plan_model(const char *like) {
    ASSERT_OK(synth_plan_make(&plan, &(synth_options){.like = like}, &err));
}

static void release(void) {
    gguf_close(file);
    file = NULL;
    synth_plan_free(&plan);
}

static tensor_spec *spec_of(const char *name) {
    size_t i = 0;
    while (i < plan.tensor_count && strcmp(plan.tensors[i].spec.name, name) != 0) i++;
    ck_assert_uint_lt(i, plan.tensor_count);
    return &plan.tensors[i].spec;
}

static void rename_tensor(const char *from, const char *to) {
    memcpy(spec_of(from)->name, to, strlen(to) + 1);
}

/* Saves the plan's keys with its tensors as they are now, and binds them. */
static sluice_status bind_plan(void) {
    gguf_writer w = {.key_count = plan.header.key_count};
    buffer_append(&w.keys, buffer_span(&plan.header.keys));
    for (const synth_tensor *t = plan.tensors; t < plan.tensors + plan.tensor_count; t++)
        gguf_put_tensor(&w, t->spec.name, QUANT_F32, t->spec.dims, t->spec.ne);
    gguf_close(file);
    ASSERT_OK(gguf_open(&file, save_gguf(&w, "model.gguf").text, &err));
    ASSERT_OK(config_read(&config, file, &err));
    return catalog_bind(&catalog, &config, file, &err);
}

START_TEST(flash_binds_each_kind_of_layer) {
    plan_model("tiny-flash");
    ASSERT_OK(bind_plan());
    ck_assert_str_eq(catalog.global[T_OUTPUT]->name, "output.weight");
    ck_assert_str_eq(catalog.layer[0][T_KDA_OUT]->name, "blk.0.attn_output.weight");
    ck_assert_str_eq(catalog.layer[3][T_MLA_OUT]->name, "blk.3.attn_output.weight");
    ck_assert_str_eq(catalog.layer[0][T_FFN_UP]->name, "blk.0.ffn_up.weight");
    ck_assert_str_eq(catalog.layer[1][T_FFN_UP]->name, "blk.1.ffn_up_shexp.weight");
    ck_assert(!catalog.layer[0][T_MLA_OUT] && !catalog.layer[3][T_KDA_OUT] && !catalog.layer[0][T_ROUTER]);
    ck_assert(catalog.layer[4][T_FFN_HC_FN] && !catalog.layer[4][T_MTP_PROJECTION]);
    ck_assert(!catalog.layer[5][T_FFN_HC_FN] && catalog.layer[5][T_MTP_PROJECTION] &&
              catalog.layer[5][T_INDEX_Q]);
}
END_TEST

START_TEST(filler_indexers_are_neither_bound_nor_needed) {
    plan_model("tiny-glm52");
    rename_tensor("blk.4.indexer.attn_k.weight", "other");
    ASSERT_OK(bind_plan());
    ck_assert(gguf_find_tensor(file, "blk.3.indexer.attn_k.weight") && !catalog.layer[3][T_INDEX_K]);
    ck_assert(catalog.layer[2][T_INDEX_K] && !catalog.layer[2][T_INDEX_POOL_GATE] &&
              !catalog.layer[2][T_FFN_HC_FN]);
}
END_TEST

START_TEST(the_former_names_of_the_pooling_tensors_are_accepted) {
    plan_model("tiny-flash");
    rename_tensor("blk.3.indexer_compressor_gate.weight", "blk.3.indexer.kpool_gate");
    rename_tensor("blk.3.indexer_compressor_ape.weight", "blk.3.indexer.kpool_ape.weight");
    rename_tensor("blk.5.indexer_compressor_gate.weight", "blk.5.indexer.kpool_gate.weight");
    rename_tensor("blk.5.indexer_compressor_ape.weight", "blk.5.indexer.kpool_ape");
    ASSERT_OK(bind_plan());
    ck_assert_str_eq(catalog.layer[3][T_INDEX_POOL_GATE]->name, "blk.3.indexer.kpool_gate");
    ck_assert_str_eq(catalog.layer[5][T_INDEX_POOL_BIAS]->name, "blk.5.indexer.kpool_ape");
}
END_TEST

START_TEST(trailing_dimensions_of_one_are_accepted) {
    plan_model("tiny-flash");
    for (size_t i = 0; i < plan.tensor_count; i++) plan.tensors[i].spec.dims = GGUF_MAX_DIMS;
    ASSERT_OK(bind_plan());
}
END_TEST

START_TEST(every_missing_or_misshapen_tensor_is_named) {
    plan_model("tiny-flash");
    for (size_t i = 0; i < plan.tensor_count; i++) {
        tensor_spec *spec = &plan.tensors[i].spec;
        const tensor_spec original = *spec;
        spec->name[0] = '_';
        ASSERT_FAILS(bind_plan(), SLUICE_E_FORMAT, original.name);
        *spec = original;
        spec->dims = GGUF_MAX_DIMS;
        spec->ne[i % GGUF_MAX_DIMS] *= 2;
        ASSERT_FAILS(bind_plan(), SLUICE_E_FORMAT, original.name);
        *spec = original;
    }
    *spec_of("output.weight") = (tensor_spec){"output.weight", 2, {1024, 256, 1, 1}};
    ASSERT_FAILS(bind_plan(), SLUICE_E_FORMAT,
                 "has shape 1024 x 256, but the model's keys call for 256 x 1024");
}
END_TEST

START_TEST(a_shared_expert_is_never_left_out_silently) {
    plan_model("tiny-glm52");
    ASSERT_OK(bind_plan());
    config.shared_width = 0;
    ASSERT_FAILS(catalog_bind(&catalog, &config, file, &err), SLUICE_E_FORMAT, "blk.1.ffn_up_shexp.weight");
    for (size_t i = 0; i < plan.tensor_count; i++)
        if (strstr(plan.tensors[i].spec.name, "shexp")) plan.tensors[i].spec.name[0] = '_';
    ASSERT_FAILS(bind_plan(), SLUICE_E_FORMAT, "blk.1.ffn_gate_shexp.weight (256 x 256) is missing");
    config.shared_width = 0;
    ASSERT_OK(catalog_bind(&catalog, &config, file, &err));
    ck_assert(catalog.layer[0][T_FFN_UP] && !catalog.layer[1][T_FFN_UP]);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("catalog");
    TCase *cases = tcase_create("catalog");
    tcase_add_checked_fixture(cases, NULL, release);
    tcase_add_test(cases, flash_binds_each_kind_of_layer);
    tcase_add_test(cases, filler_indexers_are_neither_bound_nor_needed);
    tcase_add_test(cases, the_former_names_of_the_pooling_tensors_are_accepted);
    tcase_add_test(cases, trailing_dimensions_of_one_are_accepted);
    tcase_add_test(cases, every_missing_or_misshapen_tensor_is_named);
    tcase_add_test(cases, a_shared_expert_is_never_left_out_silently);
    suite_add_tcase(suite, cases);
    return suite;
}

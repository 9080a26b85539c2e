/* Sets of three shards, the first with keys alone, whole and with one part wrong. */
#include <stdio.h>

#include "gguf/files.h"

static const char *const names[] = {"m-00001-of-00003.gguf", "m-00002-of-00003.gguf",
                                    "m-00003-of-00003.gguf"};

static void put_split(gguf_writer *w, int index, int count, int tensors) {
    gguf_put_number(w, "split.no", GGUF_U16, index);
    gguf_put_number(w, "split.count", GGUF_U16, count);
    gguf_put_number(w, "split.tensors.count", GGUF_I32, tensors);
}

/* Its one tensor, if it has one, begins with its own name. */
static test_path save_shard(const char *name, int index, int count, int tensors, const char *tensor) {
    gguf_writer w = {0};
    put_split(&w, index, count, tensors);
    if (tensor) gguf_put_tensor(&w, tensor, QUANT_F32, 1, (uint64_t[]){8});
    const uint64_t data_start = gguf_writer_data_start(&w);
    const test_path path = save_gguf(&w, name);
    if (tensor) patch_file(path.text, data_start, tensor, strlen(tensor));
    return path;
}

static void save_set(void) {
    gguf_writer w = {0};
    gguf_put_text(&w, "general.name", "set");
    put_split(&w, 0, 3, 2);
    const uint64_t unpadded = 24 + w.keys.size;
    ck_assert_uint_lt(unpadded, gguf_writer_file_bytes(&w));
    resize_file(save_gguf(&w, names[0]).text, unpadded);
    save_shard(names[1], 1, 3, 2, "two");
    save_shard(names[2], 2, 3, 2, "three");
}

static void assert_whole_from_any_shard(void) {
    for (int given = 0; given < 3; given++) {
        sluice_error err;
        gguf *file;
        char bytes[32];
        ASSERT_OK(gguf_open(&file, scratch_path(names[given]).text, &err));
        ck_assert(gguf_shard_count(file) == 3 && gguf_tensor_count(file) == 2 &&
                  gguf_find(file, "general.name"));
        for (int shard = 1; shard < 3; shard++) {
            const gguf_tensor *tensor = gguf_tensor_at(file, shard - 1);
            const test_path path = scratch_path(names[shard]);
            ck_assert_int_eq(tensor->shard, shard);
            ck_assert_str_eq(gguf_shard_path(file, shard), path.text);
            ck_assert_uint_eq(gguf_shard_bytes(file, shard), file_size(path.text));
            ASSERT_OK(gguf_read(file, tensor, 0, bytes, sizeof bytes, &err));
            ck_assert_str_eq(bytes, tensor->name);
        }
        gguf_close(file);
    }
}

static void assert_set_refused(sluice_status code, const char *text) {
    assert_refused(scratch_path(names[0]).text, code, text);
}

static void move(const char *from, const char *to) {
    ck_assert_int_eq(rename(scratch_path(from).text, scratch_path(to).text), 0);
}

START_TEST(any_shard_opens_the_set) {
    assert_whole_from_any_shard();
}
END_TEST

START_TEST(shards_may_be_links_to_files_named_by_hash) {
    static const char *const blobs[] = {"9f3a", "07c1", "e5d2"};
    for (int i = 0; i < 3; i++) {
        move(names[i], blobs[i]);
        ck_assert_int_eq(symlink(blobs[i], scratch_path(names[i]).text), 0);
    }
    assert_whole_from_any_shard();
    assert_refused(scratch_path(blobs[1]).text, SLUICE_E_FORMAT,
                   "its name should end in -00002-of-00003.gguf");
}
END_TEST

START_TEST(a_missing_shard_is_named) {
    char text[64];
    snprintf(text, sizeof text, "shard %d of 3: cannot open", _i + 1);
    unlink(scratch_path(names[_i]).text);
    assert_refused(scratch_path(names[(_i + 1) % 3]).text, SLUICE_E_IO, text);
    assert_refused(scratch_path(names[(_i + 2) % 3]).text, SLUICE_E_IO, names[_i]);
}
END_TEST

START_TEST(a_shard_short_of_its_last_byte_is_named_with_both_sizes) {
    const test_path path = scratch_path(names[2]);
    resize_file(path.text, file_size(path.text) - 1);
    assert_set_refused(SLUICE_E_FORMAT,
                       "m-00003-of-00003.gguf is truncated: it should have 192 bytes, but has 191");
}
END_TEST

START_TEST(swapped_shards_are_named) {
    move(names[1], "spare");
    move(names[2], names[1]);
    move("spare", names[2]);
    assert_set_refused(SLUICE_E_FORMAT, "m-00002-of-00003.gguf holds shard 3 of 3");
    assert_refused(scratch_path(names[2]).text, SLUICE_E_FORMAT, "m-00003-of-00003.gguf holds shard 2 of 3");
}
END_TEST

START_TEST(a_shard_of_another_model_is_named) {
    save_shard(names[2], 2, 4, 2, "three");
    assert_set_refused(SLUICE_E_FORMAT,
                       "m-00003-of-00003.gguf belongs to another model: it is one of 4 files");
    save_shard(names[2], 2, 3, 9, "three");
    assert_set_refused(SLUICE_E_FORMAT, "different models, of 9 and 2 tensors");
    save_shard(names[2], 2, 3, 2, "two");
    assert_set_refused(SLUICE_E_FORMAT, "tensor two is in both");
    save_shard(names[2], 2, 3, 2, NULL);
    assert_set_refused(SLUICE_E_FORMAT, "hold 1 tensors, not the 2");
}
END_TEST

START_TEST(impossible_split_keys_are_named) {
    assert_refused(save_shard(names[0], 3, 3, 2, NULL).text, SLUICE_E_FORMAT, "split.no");
    assert_refused(save_shard(names[0], 0, 65535, 2, NULL).text, SLUICE_E_FORMAT, "split.count");
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("shards");
    TCase *cases = tcase_create("shards");
    tcase_add_checked_fixture(cases, save_set, NULL);
    tcase_add_test(cases, any_shard_opens_the_set);
    tcase_add_test(cases, shards_may_be_links_to_files_named_by_hash);
    tcase_add_loop_test(cases, a_missing_shard_is_named, 0, 3);
    tcase_add_test(cases, a_shard_short_of_its_last_byte_is_named_with_both_sizes);
    tcase_add_test(cases, swapped_shards_are_named);
    tcase_add_test(cases, a_shard_of_another_model_is_named);
    tcase_add_test(cases, impossible_split_keys_are_named);
    suite_add_tcase(suite, cases);
    return suite;
}

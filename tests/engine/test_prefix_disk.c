#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "engine/directory_fixture.h"

static void flip_bit(const char *path, off_t offset) {
    uint8_t byte = 0;
    const int fd = open(path, O_RDWR);
    ck_assert_int_eq(pread(fd, &byte, 1, offset), 1);
    byte ^= 1;
    ck_assert_int_eq(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

/* ---- Restarts */

START_TEST(an_agent_loses_nothing_to_a_restart_after_every_turn) {
    setting s = setting_for(narrow_model(_i), "agent", _i, AGENT_CONTEXT);
    conversation c = {.history = SLUICE_HISTORY_CLEAR};
    token_run before = {0};
    record last;
    for (int turn = 0; turn < AGENT_TURNS; turn++) {
        const rig r = start(&s);
        take_turn(&c, turn);
        last = ask_next(r, &c, &before);
        const token_run unrelated = random_run(4, turn);
        ask(r, &unrelated);
        rig_close(r);
        ck_assert_str_eq(s.log, "");
    }
    const rig plain = rig_open(s.model, AGENT_CONTEXT, 1);
    const record expected = ask_chat(plain, &c);
    ck_assert(same_bits(&last, &expected));
    rig_close(plain);
}
END_TEST

START_TEST(a_stored_state_gives_the_same_bits_on_either_side_of_a_node_boundary) {
    setting s = setting_for(narrow_model(_i), "lengths", _i, CONTEXT);
    const rig first = start(&s);
    token_run run = random_run(CONTEXT, 1);
    record expected[5];
    for (int i = 0; i < 5; i++) {
        run.count = NODE_TOKENS - 1 + i;
        expected[i] = ask(first, &run);
    }
    /* While that engine is still open. Each prompt finds the one before it in memory, and more on disk. */
    const rig second = start(&s);
    for (int i = 0; i < 5; i++) {
        run.count = NODE_TOKENS - 1 + i;
        const record warm = ask(second, &run), cold = ask_anew(&s, &run);
        ck_assert(warm.cached == run.count - 1 && same_bits(&warm, &expected[i]));
        ck_assert(cold.cached == run.count - 1 && same_bits(&cold, &expected[i]));
    }
    rig_close(first);
    rig_close(second);
}
END_TEST

START_TEST(closing_saves_a_prompt_that_was_cut_short) {
    setting s = setting_for(narrow_model(_i), "closing", _i, CONTEXT);
    const token_run run = random_run(300, 1);
    const rig r = start(&s);
    record stopped = {0};
    submit_run(r, &stopped, &run, REPLY_TOKENS);
    sluice_engine_step(r.engine);
    rig_close(r);
    ck_assert(stopped.prompt_read > 0 && stopped.count == 0);
    ck_assert_int_eq(ask_anew(&s, &run).cached, stopped.prompt_read);
}
END_TEST

/* ---- What must not be believed */

static void set_time(const char *path, struct timespec time) {
    ck_assert_int_eq(utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, 0), 0);
}

static off_t offset_of(test_path path, const char *name, bool middle) {
    sluice_error err;
    gguf *file;
    ASSERT_OK(gguf_open(&file, path.text, &err));
    const gguf_tensor *t = gguf_find_tensor(file, name);
    const off_t offset = (off_t)(t->offset + (middle ? t->bytes / 2 : t->bytes - 8));
    gguf_close(file);
    return offset;
}

/* Each change is one that a single part of the fingerprint can see. */
START_TEST(other_weights_or_other_rounding_share_nothing) {
    setting s = setting_for(write_tiny(_i), "weights", _i, 64);
    const token_run run = random_run(4, 1);
    const struct timespec written = examine(s.model.text).st_mtim;
    ask_anew(&s, &run);
    ck_assert_int_eq(ask_anew(&s, &run).cached, 3);

    const off_t unused = offset_of(s.model, "token_embd.weight", false);
    flip_bit(s.model.text, unused);
    ck_assert_int_eq(ask_anew(&s, &run).cached, 0);
    flip_bit(s.model.text, unused);

    const off_t changes[] = {offset_of(s.model, "token_embd.weight", true),
                             offset_of(s.model, "output.weight", false)};
    for (size_t i = 0; i < COUNT_OF(changes); i++) {
        flip_bit(s.model.text, changes[i]);
        set_time(s.model.text, written);
        ck_assert_int_eq(ask_anew(&s, &run).cached, 0);
        flip_bit(s.model.text, changes[i]);
    }
    set_time(s.model.text, written);
    ck_assert_int_eq(ask_anew(&s, &run).cached, 3);
    s.exact = true;
    ck_assert_int_eq(ask_anew(&s, &run).cached, 0);
}
END_TEST

START_TEST(a_damaged_file_is_ignored_and_rebuilt) {
    setting s = setting_for(narrow_model(_i), "damage", _i, 64);
    const token_run run = random_run(8, 1);
    const record expected = ask_anew(&s, &run);
    const file_path path = look(&s).path[0];
    const off_t size = examine(path.text).st_size;
    /* A bit of each field, of the tokens, of the pages and of the end; then a size, as its complement. */
    const off_t damages[] = {0,  8,  12, 16,  19,       20, 24,  31,          32,
                             40, 56, 64, 200, size - 1, ~0, ~63, ~(size - 1), ~(size + 1)};
    for (size_t i = 0; i < COUNT_OF(damages); i++) {
        if (damages[i] >= 0)
            flip_bit(path.text, damages[i]);
        else
            ck_assert_int_eq(truncate(path.text, ~damages[i]), 0);
        const record rebuilt = ask_anew(&s, &run);
        ck_assert_msg(rebuilt.cached == 0 && strstr(s.log, "removed a file"), "damage %zu went unseen", i);
        ck_assert(same_bits(&rebuilt, &expected));
    }
    ck_assert_int_eq(ask_anew(&s, &run).cached, run.count - 1);
}
END_TEST

START_TEST(whatever_else_has_the_name_of_a_node_makes_way) {
    setting s = setting_for(narrow_model(_i), "intruders", _i, 64);
    const token_run run = random_run(8, 1);
    ask_anew(&s, &run);
    const file_path path = look(&s).path[0];
    enum { LINK, PIPE, FOLDER, SOCKET, KINDS };
    for (int kind = 0; kind < KINDS; kind++) {
        ck_assert_int_eq(unlink(path.text), 0);
        ck_assert_int_eq(kind == LINK     ? symlink(".", path.text)
                         : kind == FOLDER ? mkdir(path.text, 0700)
                                          : mknod(path.text, (kind == PIPE ? S_IFIFO : S_IFSOCK) | 0600, 0),
                         0);
        ck_assert_int_eq(ask_anew(&s, &run).cached, 0);
        ck_assert_msg(ask_anew(&s, &run).cached == run.count - 1, "kind %d stayed in the way", kind);
    }
}
END_TEST

/* Root obeys a file's mode only without its capabilities. Each test is a process of its own. */
static void drop_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    ck_assert_int_eq(syscall(SYS_capset, &header, none), 0);
}

START_TEST(a_file_that_may_not_be_read_is_rebuilt) {
    setting s = setting_for(narrow_model(_i), "forbidden", _i, 64);
    const token_run run = random_run(8, 1);
    ask_anew(&s, &run);
    ck_assert_int_eq(chmod(look(&s).path[0].text, 0), 0);
    drop_capabilities();
    ck_assert_int_eq(ask_anew(&s, &run).cached, 0);
    ck_assert_ptr_nonnull(strstr(s.log, "Permission denied"));
    ck_assert_int_eq(ask_anew(&s, &run).cached, run.count - 1);
}
END_TEST

START_TEST(a_full_folder_in_the_way_is_named_and_kept) {
    setting s = setting_for(narrow_model(_i), "obstacle", _i, 64);
    const token_run run = random_run(8, 1);
    const record expected = ask_anew(&s, &run);
    const file_path node_path = look(&s).path[0];
    const file_path obstacles[] = {node_path, in_folder(&s, "unfinished")};
    for (const file_path *path = obstacles; path < obstacles + COUNT_OF(obstacles); path++) {
        ck_assert(unlink(node_path.text) == 0 && mkdir(path->text, 0700) == 0);
        const int folder = open(path->text, O_RDONLY);
        ck_assert_int_eq(mkdirat(folder, "theirs", 0700), 0);

        const record heard = ask_anew(&s, &run);
        ck_assert(heard.cached == 0 && same_bits(&heard, &expected));
        ck_assert_msg(strstr(s.log, strrchr(path->text, '/')) && strstr(s.log, "move it elsewhere") &&
                          !strstr(s.log, "removed a file"),
                      "the log says: %s", s.log);

        ck_assert_int_eq(unlinkat(folder, "theirs", AT_REMOVEDIR), 0);
        close(folder);
        ask_anew(&s, &run);
        ck_assert_int_eq(ask_anew(&s, &run).cached, run.count - 1);
    }
}
END_TEST

START_TEST(a_sound_prefix_is_found_behind_many_damaged_ones) {
    enum { SOUND = 5, DAMAGED = 6 };
    setting s = setting_for(narrow_model(_i), "behind", _i, 64);
    token_run run = random_run(SOUND + DAMAGED + 1, 1);
    const int count = run.count;
    run.count = SOUND + 1;
    ask_anew(&s, &run);
    const file_path sound = look(&s).path[0];
    while (run.count++ < count) ask_anew(&s, &run);
    const contents all = look(&s);
    ck_assert_int_eq(all.count, 1 + DAMAGED);
    for (size_t i = 0; i < all.count; i++)
        if (strcmp(all.path[i].text, sound.text) != 0)
            flip_bit(all.path[i].text, examine(all.path[i].text).st_size - 1);
    run.count = count;
    ck_assert_int_eq(ask_anew(&s, &run).cached, SOUND);
}
END_TEST

START_TEST(one_prompt_repairs_all_its_nodes) {
    setting s = setting_for(narrow_model(_i), "repair", _i, CONTEXT);
    const token_run run = random_run(NODE_TOKENS + 9, 1);
    ask_anew(&s, &run);
    const contents stored = look(&s);
    ck_assert_uint_eq(stored.count, 2);
    for (size_t i = 0; i < stored.count; i++)
        flip_bit(stored.path[i].text, examine(stored.path[i].text).st_size - 1);
    ck_assert_int_eq(ask_anew(&s, &run).cached, 0);
    ck_assert_int_eq(ask_anew(&s, &run).cached, run.count - 1);
}
END_TEST

START_TEST(a_faulted_request_is_not_saved) {
    enum { POISONED = 300 };
    setting s = setting_for(write_tiny(_i), "fault", _i, 64);
    poison_embedding(s.model, POISONED);
    token_run run = random_run(5, 1);
    run.id[4] = POISONED;
    const rig r = start(&s);
    record heard = {0};
    submit_run(r, &heard, &run, REPLY_TOKENS);
    run_to_the_end(r);
    rig_close(r);
    ck_assert(heard.result.error.status == SLUICE_E_NUMERIC && look(&s).count == 0);
}
END_TEST

/* ---- The folder */

START_TEST(a_failed_save_costs_no_reply_and_leaves_no_file) {
    setting s = setting_for(narrow_model(FLASH), "full", 0, 64);
    const token_run runs[] = {random_run(8, 1), random_run(8, 2)};
    const rig r = start(&s);
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){ram_for_snapshots(1), before.rlim_max});
    ask(r, &runs[0]);
    setrlimit(RLIMIT_FSIZE, &before);
    ck_assert(strstr(s.log, "was not saved") && look(&s).count == 0);
    ck_assert_int_ne(access(in_folder(&s, "unfinished").text, F_OK), 0);

    /* As a process that was killed leaves it. */
    close(creat(in_folder(&s, "unfinished").text, 0600));
    ask(r, &runs[1]);
    ck_assert_uint_eq(look(&s).count, 1);
    rig_close(r);
}
END_TEST

START_TEST(the_folder_is_private_and_drops_the_least_recently_used) {
    umask(0);
    setting s = setting_for(narrow_model(_i), "cap", _i, 256);
    const token_run runs[] = {random_run(8, 1), random_run(8, 2), random_run(8, 3), random_run(250, 4)};
    ask_anew(&s, &runs[0]);
    ck_assert_int_eq(examine(s.directory.text).st_mode & 0777, 0700);
    ck_assert_int_eq(examine(look(&s).path[0].text).st_mode & 0777, 0600);
    chmod(in_folder(&s, "").text, 0777);
    close(creat(in_folder(&s, "notes.txt").text, 0600));

    s.cap_bytes = 2 * look(&s).bytes;
    ask_anew(&s, &runs[1]);
    ask_anew(&s, &runs[0]);
    ask_anew(&s, &runs[2]);
    ck_assert_uint_eq(look(&s).bytes, s.cap_bytes);
    ck_assert_int_eq(ask_anew(&s, &runs[0]).cached, 7);
    ck_assert_int_eq(ask_anew(&s, &runs[1]).cached, 0);

    s.cap_bytes /= 2;
    ask_anew(&s, &runs[3]);
    ck_assert_ptr_nonnull(strstr(s.log, "raise it"));
    ck_assert_int_eq(ask_anew(&s, &runs[1]).cached, 7);
    ck_assert_int_eq(examine(in_folder(&s, "").text).st_mode & 0777, 0700);
    examine(in_folder(&s, "notes.txt").text);
}
END_TEST

START_TEST(a_directory_that_cannot_serve_is_refused) {
    sluice_error err;
    const rig r = rig_open(narrow_model(FLASH), 1, 1);
    const test_path file = scratch_path("file"), linked = scratch_path("linked");
    close(creat(file.text, 0600));
    ck_assert(mkdir(linked.text, 0700) == 0 && symlink(".", scratch_path("linked/prefixes").text) == 0);
    sluice_engine *refused;
    sluice_engine_options options = {.size = sizeof options, .cache_dir = file.text};
    ASSERT_FAILS(sluice_engine_open(&refused, r.model, &options, &err), SLUICE_E_IO, "Not a directory");
    options.cache_dir = linked.text;
    ASSERT_FAILS(sluice_engine_open(&refused, r.model, &options, &err), SLUICE_E_IO, "not a link");
    options.cache_dir = "";
    ASSERT_FAILS(sluice_engine_open(&refused, r.model, &options, &err), SLUICE_E_ARGUMENT, "empty");
    rig_close(r);
}
END_TEST

/* With room for three prompts of five, each process keeps removing what the other is about to read. */
START_TEST(two_processes_share_a_directory) {
    enum { PROMPTS = 5, ROUNDS = 30 };
    setting s = setting_for(narrow_model(_i), "shared", _i, 64);
    token_run runs[PROMPTS];
    record *expected = calloc(PROMPTS, sizeof *expected);
    for (int i = 0; i < PROMPTS; i++) {
        runs[i] = random_run(6, i);
        expected[i] = ask_anew(&s, &runs[i]);
    }
    s.cap_bytes = look(&s).bytes / PROMPTS * 3;
    unlink(look(&s).path[0].text);

    const pid_t child = fork();
    uint64_t random = child == 0;
    bool right = true;
    for (int round = 0; round < ROUNDS; round++) {
        const uint32_t i = random_below(&random, PROMPTS);
        const record heard = ask_anew(&s, &runs[i]);
        right = right && same_bits(&heard, &expected[i]) && s.log[0] == '\0';
    }
    free(expected);
    if (child == 0) _exit(!right);
    int status = -1;
    waitpid(child, &status, 0);
    ck_assert(right && status == 0);
    ck_assert_uint_le(look(&s).bytes, s.cap_bytes);
}
END_TEST

/* The stored file is never made again: every release must read it, and write the same. */
START_TEST(format_1_stays_as_it_is) {
    sluice_error err;
    char pages[] = "pages", state[] = "state!";
    const prefix_node written = {.parent = {1, 2},
                                 .start = NODE_TOKENS,
                                 .count = 3,
                                 .tokens = {7, 8, 154879},
                                 .pages = pages,
                                 .page_bytes = strlen(pages),
                                 .state = state,
                                 .state_bytes = strlen(state)};
    const node_name name = node_name_of(&written);
    char relative[256];
    snprintf(relative, sizeof relative, "tests/fixtures/prefixes/%s", name.text);
    const int fd = open(source_path(relative).text, O_RDONLY);
    ck_assert_msg(fd >= 0 && is_node_name(name.text), "%s is not the stored node's name", name.text);

    char read_pages[sizeof pages] = "", read_state[sizeof state] = "";
    prefix_node stored = {.pages = read_pages, .state = read_state};
    ASSERT_OK(node_read_head(fd, name.text, &stored, &err));
    ck_assert(stored.page_bytes == written.page_bytes && stored.state_bytes == written.state_bytes);
    ASSERT_OK(node_read_body(fd, name.text, &stored, &err));
    const node_name stored_name = node_name_of(&stored);
    ck_assert_str_eq(stored_name.text, name.text);
    ck_assert(strcmp(read_pages, pages) == 0 && strcmp(read_state, state) == 0);

    char old_bytes[128] = "", new_bytes[128] = "";
    const int again = open(scratch_path("node").text, O_RDWR | O_CREAT, 0600);
    ASSERT_OK(node_write(again, name.text, &written, &err));
    ck_assert_int_eq(pread(fd, old_bytes, sizeof old_bytes, 0), pread(again, new_bytes, sizeof new_bytes, 0));
    ck_assert_mem_eq(old_bytes, new_bytes, sizeof old_bytes);
    close(fd);
    close(again);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("prefix disk");
    TCase *tests = tcase_create("prefix disk");
    tcase_set_timeout(tests, 300);
    tcase_add_loop_test(tests, an_agent_loses_nothing_to_a_restart_after_every_turn, 0, FAMILIES);
    tcase_add_loop_test(tests, a_stored_state_gives_the_same_bits_on_either_side_of_a_node_boundary, 0,
                        FAMILIES);
    tcase_add_loop_test(tests, closing_saves_a_prompt_that_was_cut_short, 0, FAMILIES);
    tcase_add_loop_test(tests, other_weights_or_other_rounding_share_nothing, 0, FAMILIES);
    tcase_add_loop_test(tests, a_damaged_file_is_ignored_and_rebuilt, 0, FAMILIES);
    tcase_add_loop_test(tests, whatever_else_has_the_name_of_a_node_makes_way, 0, FAMILIES);
    tcase_add_loop_test(tests, a_file_that_may_not_be_read_is_rebuilt, 0, FAMILIES);
    tcase_add_loop_test(tests, a_full_folder_in_the_way_is_named_and_kept, 0, FAMILIES);
    tcase_add_loop_test(tests, a_sound_prefix_is_found_behind_many_damaged_ones, 0, FAMILIES);
    tcase_add_loop_test(tests, one_prompt_repairs_all_its_nodes, 0, FAMILIES);
    tcase_add_loop_test(tests, a_faulted_request_is_not_saved, 0, FAMILIES);
    tcase_add_test(tests, a_failed_save_costs_no_reply_and_leaves_no_file);
    tcase_add_loop_test(tests, the_folder_is_private_and_drops_the_least_recently_used, 0, FAMILIES);
    tcase_add_test(tests, a_directory_that_cannot_serve_is_refused);
    tcase_add_loop_test(tests, two_processes_share_a_directory, 0, FAMILIES);
    tcase_add_test(tests, format_1_stays_as_it_is);
    suite_add_tcase(suite, tests);
    return suite;
}

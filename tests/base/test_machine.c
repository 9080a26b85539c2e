/* Reading memory and CPU limits, from made-up /proc and /sys trees. */
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/arith.h"
#include "base/machine.h"
#include "support/harness.h"

static test_path root;

static void put(const char *name, const char *text) {
    char path[2048];
    snprintf(path, sizeof path, "%s/%s", root.text, name);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    ck_assert_ptr_nonnull(file);
    fputs(text, file);
    fclose(file);
}

static void begin_tree(const char *name, const char *cgroups) {
    root = scratch_path(name);
    put("proc/meminfo",
        "MemTotal:       67108864 kB\nMemFree:         1048576 kB\nMemAvailable:   41943040 kB\n");
    put("proc/self/status", "Name:\tsluice\nVmHWM:\t 9999 kB\nVmRSS:\t    2048 kB\n");
    put("proc/self/cgroup", cgroups);
}

static void assert_ram(uint64_t total_bytes, uint64_t available_bytes) {
    const machine_ram ram = machine_read_ram(root.text);
    ck_assert_uint_eq(ram.total_bytes, total_bytes);
    ck_assert_uint_eq(ram.available_bytes, available_bytes);
    ck_assert_uint_eq(ram.process_bytes, 2 * MIB);
}

START_TEST(the_tightest_v2_group_holds_and_its_page_cache_is_available) {
    begin_tree("v2", "0::/a/b\n");
    put("sys/fs/cgroup/a/b/memory.max", "max\n");
    assert_ram(64 * GIB, 40 * GIB);
    put("sys/fs/cgroup/a/memory.max", "8589934592\n");
    put("sys/fs/cgroup/a/memory.current", "6442450944\n");
    put("sys/fs/cgroup/a/memory.stat", "file 5368709120\ninactive_file 2147483648\nactive_file 1073741824\n");
    assert_ram(8 * GIB, 5 * GIB);
    put("sys/fs/cgroup/a/b/memory.high", "1073741824\n");
    assert_ram(GIB, GIB);
    put("sys/fs/cgroup/a/b/memory.current", "2147483648\n");
    assert_ram(GIB, 0);
}
END_TEST

START_TEST(a_v1_container_sees_its_group_at_the_mount) {
    begin_tree("v1", "5:cpu:/other\nnonsense\n4:memory:/docker/1234\n0::/\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_ram(64 * GIB, 40 * GIB);
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "4294967296\n");
    put("sys/fs/cgroup/memory/memory.usage_in_bytes", "3221225472\n");
    put("sys/fs/cgroup/memory/memory.stat", "inactive_file 5\ntotal_inactive_file 1073741824\n");
    assert_ram(4 * GIB, 2 * GIB);
}
END_TEST

static int allowed_cpus(void) {
    cpu_set_t mask;
    ck_assert_int_eq(sched_getaffinity(0, sizeof mask, &mask), 0);
    return CPU_COUNT(&mask);
}

static void assert_cpus(int quota) {
    ck_assert_int_eq(machine_usable_cpus(root.text), MIN_OF(quota, allowed_cpus()));
}

START_TEST(the_tightest_v2_quota_holds_in_whole_cpus) {
    begin_tree("cpu-v2", "0::/a/b\n");
    put("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
    assert_cpus(INT32_MAX);
    const struct {
        const char *text;
        int cpus;
    } quotas[] = {{"200000 100000\n", 2}, {"190000 100000\n", 1},    {"1000 100000\n", 1},
                  {"20000 10000\n", 2},   {"100000 0\n", INT32_MAX}, {"100000", INT32_MAX},
                  {"", INT32_MAX}};
    for (size_t i = 0; i < COUNT_OF(quotas); i++) {
        put("sys/fs/cgroup/a/cpu.max", quotas[i].text);
        assert_cpus(quotas[i].cpus);
    }
    put("sys/fs/cgroup/a/b/cpu.max", "800000 100000\n");
    put("sys/fs/cgroup/cpu.max", "100000 100000\n");
    assert_cpus(1);
}
END_TEST

START_TEST(a_v1_quota_is_found_under_its_own_controller) {
    begin_tree("cpu-v1", "6:cpuset:/other\n5:cpuacct,cpu:/job\n0::/\n");
    put("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
    put("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
    assert_cpus(INT32_MAX);
    put("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "150000\n");
    assert_cpus(1);
}
END_TEST

START_TEST(this_machine_has_memory) {
    const machine_ram ram = machine_read_ram("");
    ck_assert(ram.process_bytes > 0 && ram.available_bytes <= ram.total_bytes &&
              ram.total_bytes < 1024 * (1024 * GIB));
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("machine");
    TCase *cases = tcase_create("machine");
    tcase_add_test(cases, the_tightest_v2_group_holds_and_its_page_cache_is_available);
    tcase_add_test(cases, a_v1_container_sees_its_group_at_the_mount);
    tcase_add_test(cases, the_tightest_v2_quota_holds_in_whole_cpus);
    tcase_add_test(cases, a_v1_quota_is_found_under_its_own_controller);
    tcase_add_test(cases, this_machine_has_memory);
    suite_add_tcase(suite, cases);
    return suite;
}

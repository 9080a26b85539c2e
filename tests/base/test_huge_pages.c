#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/huge_pages.h"
#include "support/harness.h"

static const uint64_t SIZES[] = {0, 1, 4097, HUGE_PAGE_BYTES, 3 * MIB + 5};

static bool is_mapped(uint8_t *page) {
    return msync(page, 1, MS_ASYNC) == 0;
}

START_TEST(a_block_is_aligned_zeroed_and_no_longer_than_it_says) {
    const uint64_t page = sysconf(_SC_PAGESIZE);
    uint64_t bytes = SIZES[_i];
    uint8_t *data = huge_pages_map(&bytes);
    ck_assert_ptr_nonnull(data);
    ck_assert(!is_mapped(data + bytes));
    ck_assert_uint_eq((uintptr_t)data % HUGE_PAGE_BYTES, 0);
    ck_assert_uint_eq(bytes, MAX_OF(CEIL_DIV(SIZES[_i], page), 1) * page);
    for (uint64_t at = 0; at < bytes; at += page) ck_assert_uint_eq(data[at]++, 0);
    munmap(data, bytes);
}
END_TEST

START_TEST(too_much_is_refused) {
    uint64_t bytes = 1ull << 60;
    const void *data = huge_pages_map(&bytes);
    const int cause = errno;
    ck_assert_ptr_null(data);
    ck_assert_int_eq(cause, ENOMEM);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("huge pages");
    TCase *cases = tcase_create("huge pages");
    tcase_add_loop_test(cases, a_block_is_aligned_zeroed_and_no_longer_than_it_says, 0, COUNT_OF(SIZES));
    tcase_add_test(cases, too_much_is_refused);
    suite_add_tcase(suite, cases);
    return suite;
}

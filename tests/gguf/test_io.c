/* A troubled disk. This program's own pread() and pwrite() take the place of the C library's: they move half
 * of what is asked, are interrupted every other call, and can be made to fail. */
#undef _FORTIFY_SOURCE /* it would define pread() inline */

#include <errno.h>
#include <sys/uio.h>

#include "base/arith.h"
#include "formats/gguf/io.h"
#include "gguf/files.h"

static int calls, failing_call = -1, failure;

static bool troubled(void) {
    errno = calls == failing_call ? failure : EINTR;
    return calls++ % 2 == 0 || errno != EINTR;
}

ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset) {
    return troubled() ? -1 : preadv(fd, &(struct iovec){buf, CEIL_DIV(nbytes, 2)}, 1, offset);
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset) {
    return troubled() ? -1 : pwritev(fd, &(struct iovec){(void *)buf, CEIL_DIV(n, 2)}, 1, offset);
}

static void fail_after(int more_calls, int cause) {
    failing_call = calls + more_calls;
    failure = cause;
}

static const char data[32] = "0123456789abcdefghijklmnopqrstu";

static test_path save_sample(void) {
    sluice_error err;
    gguf_writer w = {0};
    gguf_put_tensor(&w, "t", QUANT_F32, 1, (uint64_t[]){8});
    const uint64_t data_start = gguf_writer_data_start(&w);
    const test_path path = save_gguf(&w, "disk.gguf");
    const int fd = open(path.text, O_WRONLY);
    ASSERT_OK(io_write(fd, path.text, data_start, data, sizeof data, &err));
    close(fd);
    return path;
}

START_TEST(short_and_interrupted_transfers_are_continued) {
    sluice_error err;
    gguf *file;
    char bytes[sizeof data];
    ASSERT_OK(gguf_open(&file, save_sample().text, &err));
    const int before = calls;
    ASSERT_OK(gguf_read(file, gguf_tensor_at(file, 0), 0, bytes, sizeof bytes, &err));
    ck_assert_mem_eq(bytes, data, sizeof data);
    ck_assert_int_gt(calls - before, 10);
    gguf_close(file);
}
END_TEST

START_TEST(a_failed_read_names_the_file_and_the_byte) {
    sluice_error err;
    gguf *file;
    char bytes[sizeof data];
    const test_path path = save_sample();
    fail_after(3, EIO);
    assert_refused(path.text, SLUICE_E_IO, "Input/output error");
    ASSERT_OK(gguf_open(&file, path.text, &err));
    fail_after(2, EIO);
    ASSERT_FAILS(gguf_read(file, gguf_tensor_at(file, 0), 0, bytes, sizeof bytes, &err), SLUICE_E_IO,
                 "disk.gguf at byte 80: Input/output error");
    ASSERT_OK(gguf_read(file, gguf_tensor_at(file, 0), 0, bytes, sizeof bytes, &err));
    gguf_close(file);
}
END_TEST

START_TEST(a_full_disk_fails_the_write) {
    sluice_error err;
    const test_path path = save_sample();
    const int fd = open(path.text, O_WRONLY);
    fail_after(2, ENOSPC);
    ASSERT_FAILS(io_write(fd, path.text, 0, data, sizeof data, &err), SLUICE_E_IO, "byte 16: No space left");
    close(fd);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("io");
    TCase *cases = tcase_create("io");
    tcase_add_test(cases, short_and_interrupted_transfers_are_continued);
    tcase_add_test(cases, a_failed_read_names_the_file_and_the_byte);
    tcase_add_test(cases, a_full_disk_fails_the_write);
    suite_add_tcase(suite, cases);
    return suite;
}

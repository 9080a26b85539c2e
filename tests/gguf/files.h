/* files.h - makes and damages small GGUF files for tests. */
#ifndef SLUICE_TESTS_GGUF_FILES_H
#define SLUICE_TESTS_GGUF_FILES_H

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/gguf/writer.h"
#include "support/harness.h"

/* Writes the header, leaves the data a hole, and frees the writer. */
static inline test_path save_gguf(gguf_writer *w, const char *name) {
    const test_path path = scratch_path(name);
    sluice_error err;
    unlink(path.text);
    const int fd = open(path.text, O_WRONLY | O_CREAT, 0600);
    ck_assert_int_ge(fd, 0);
    ASSERT_OK(gguf_writer_start(w, fd, path.text, &err));
    close(fd);
    gguf_writer_free(w);
    return path;
}

static inline void patch_file(const char *path, uint64_t offset, const void *bytes, size_t size) {
    const int fd = open(path, O_WRONLY | O_CREAT, 0600);
    ck_assert_int_ge(fd, 0);
    ck_assert_int_eq(pwrite(fd, bytes, size, (off_t)offset), size);
    close(fd);
}

static inline void resize_file(const char *path, uint64_t size) {
    ck_assert_int_eq(truncate(path, (off_t)size), 0);
}

static inline uint64_t file_size(const char *path) {
    struct stat info;
    ck_assert_int_eq(stat(path, &info), 0);
    return (uint64_t)info.st_size;
}

static inline void assert_refused(const char *path, sluice_status code, const char *text) {
    sluice_error err;
    gguf *file;
    ASSERT_FAILS(gguf_open(&file, path, &err), code, text);
    ck_assert_ptr_null(file);
}

#endif

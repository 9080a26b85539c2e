#include "fuzz/fuzz.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "base/utf8.h"

/* ---- Promises */

void fuzz_fail(const char *file, int line, const char *what, const char *detail) {
    fprintf(stderr, "%s:%d: broken promise: %s %s\n", file, line, what, detail);
    abort();
}

bool is_utf8(span text) {
    return utf8_valid_size(text) == text.size;
}

bool is_json(span text) {
    json_object *value;
    sluice_error err;
    const sluice_status status = json_parse(text, &value, &err);
    json_object_put(value);
    return status == SLUICE_OK || strstr(err.message, "a key that holds") || strstr(err.message, "nested");
}

/* ---- Inputs */

uint32_t take_number(span *input, size_t bytes) {
    uint32_t number = 0;
    for (size_t i = 0; i < bytes && input->size; i++, *input = span_after(*input, 1))
        number |= (uint32_t)(uint8_t)input->data[0] << 8 * i;
    return number;
}

span take_until(span *input, const char *separator) {
    const span taken = {input->data, span_find(*input, separator)};
    *input = span_after(*input, MIN_OF(taken.size + strlen(separator), input->size));
    return taken;
}

void append_quoted(buffer *out, const char *json) {
    for (; *json; json++) buffer_append_byte(out, (char)(*json == '\'' ? '"' : *json));
}

/* ---- Files */

fuzz_path fuzz_join(const char *folder, const char *name) {
    fuzz_path path;
    REQUIRE(snprintf(path.text, sizeof path.text, "%s/%s", folder, name) < (int)sizeof path.text);
    return path;
}

fuzz_path fuzz_source_path(const char *relative) {
    const char *root = getenv("SLUICE_SOURCE_DIR");
    return fuzz_join(root ? root : SOURCE_DIR, relative);
}

void write_whole_file(const char *path, span bytes) {
    unlink(path); /* cutting an old file back would make some file systems flush the new one */
    const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    REQUIRE(fd >= 0);
    REQUIRE(bytes.size == 0 || write(fd, bytes.data, bytes.size) == (ssize_t)bytes.size);
    close(fd);
}

buffer read_whole_file(const char *path) {
    const int fd = open(path, O_RDONLY);
    if (fd < 0) fuzz_fail(__FILE__, __LINE__, "cannot open", path);
    buffer bytes = {0};
    char block[1 << 16];
    for (ssize_t size; (size = read(fd, block, sizeof block)) > 0;)
        buffer_append(&bytes, (span){block, (size_t)size});
    close(fd);
    return bytes;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

void remove_tree(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

#include "cli/npy.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/console.h"

enum { PREAMBLE_BYTES = 10, HEADER_BYTES = 128 };

static bool write_failed(const npy_writer *w, sluice_error *err) {
    return fail(err, "cannot write %s: %s", w->path, strerror(errno));
}

static bool create_file(npy_writer *w, const char *path, sluice_error *err) {
    struct stat facts;
    const bool exists = stat(path, &facts) == 0, direct = exists && !S_ISREG(facts.st_mode);
    /* Through a link, the file to replace is its target. */
    w->path = exists && !direct ? realpath(path, NULL) : strdup(path);
    if (!w->path) return fail(err, "cannot write %s: %s", path, strerror(errno));
    if (direct) {
        w->file = fopen(path, "wbe");
        return w->file || write_failed(w, err);
    }
    char *partial;
    if (asprintf(&partial, "%s.%d.partial", w->path, (int)getpid()) < 0) return write_failed(w, err);
    w->file = fopen(partial, "wbxe");
    if (w->file) {
        w->partial_path = partial;
        return true;
    }
    write_failed(w, err);
    free(partial);
    return false;
}

bool npy_open(npy_writer *w, const char *path, size_t rows, size_t columns, sluice_error *err) {
    w->columns = columns;
    if (!create_file(w, path, err)) return false;
    char fields[HEADER_BYTES];
    snprintf(fields, sizeof fields, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu), }", rows,
             columns);
    /* The magic, version 1.0, the length of the fields, and the fields padded to end in a newline. */
    const int length = HEADER_BYTES - PREAMBLE_BYTES;
    return fprintf(w->file, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, length, 0, length - 1, fields) == HEADER_BYTES ||
           write_failed(w, err);
}

bool npy_write_row(npy_writer *w, const float *row, sluice_error *err) {
    return fwrite(row, sizeof *row, w->columns, w->file) == w->columns || write_failed(w, err);
}

bool npy_commit(npy_writer *w, sluice_error *err) {
    const bool closed = fclose(w->file) == 0;
    w->file = NULL;
    if (!closed || (w->partial_path && rename(w->partial_path, w->path) != 0)) return write_failed(w, err);
    free(w->partial_path);
    w->partial_path = NULL;
    return true;
}

void npy_close(npy_writer *w) {
    if (w->file) fclose(w->file);
    if (w->partial_path) unlink(w->partial_path);
    free(w->partial_path);
    free(w->path);
    *w = (npy_writer){0};
}

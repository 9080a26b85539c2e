#include "hub/preview.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arith.h"

/* ---- One header. GGUF does not state its length, so it is walked, and fetched as the walk advances.
 * A guess would not do: the zeros after a header that was cut short can read as values. */

#define FIRST_FETCH_BYTES (128 * KIB)
#define LARGEST_FETCH_BYTES (2 * MIB)
#define MAX_HEADER_BYTES (32 * MIB)

enum { KIND_STRING = 8, KIND_ARRAY = 9 };
static const uint8_t KIND_BYTES[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

typedef struct {
    remote *remote;
    const hub_file *file;
    buffer fetched;
    uint64_t at;
    sluice_error *err;
} walk;

static sluice_status malformed(const walk *w) {
    return FAIL(w->err, SLUICE_E_FORMAT, "%s does not begin with a GGUF header that Sluice can read",
                w->file->path);
}

static sluice_status keep(void *user, uint64_t offset, span bytes, sluice_error *err) {
    (void)offset;
    buffer_append(user, bytes);
    return buffer_status(user, err);
}

static sluice_status skip(walk *w, uint64_t count, uint64_t item_bytes) {
    const uint64_t limit = MIN_OF(w->file->bytes, MAX_HEADER_BYTES), have = w->fetched.size;
    if (count > (limit - w->at) / item_bytes) return malformed(w);
    w->at += count * item_bytes;
    if (w->at <= have) return SLUICE_OK;
    const uint64_t ahead = MIN_OF(FIRST_FETCH_BYTES + 2 * have, LARGEST_FETCH_BYTES);
    return remote_read(w->remote, w->file, have, MIN_OF(w->at + ahead, limit), keep, &w->fetched, w->err);
}

static sluice_status take(walk *w, size_t bytes, uint64_t *number) {
    TRY(skip(w, bytes, 1));
    *number = 0;
    memcpy(number, buffer_span(&w->fetched).data + w->at - bytes,
           bytes); /* little-endian, as every host is */
    return SLUICE_OK;
}

static sluice_status skip_string(walk *w) {
    uint64_t length;
    TRY(take(w, 8, &length));
    return skip(w, length, 1);
}

static sluice_status skip_key(walk *w) {
    uint64_t kind, count = 1;
    TRY(skip_string(w));
    TRY(take(w, 4, &kind));
    if (kind == KIND_ARRAY) {
        TRY(take(w, 4, &kind));
        TRY(take(w, 8, &count));
    }
    if (kind >= COUNT_OF(KIND_BYTES) || kind == KIND_ARRAY) return malformed(w);
    if (kind != KIND_STRING) return skip(w, count, KIND_BYTES[kind]);
    for (uint64_t i = 0; i < count; i++) TRY(skip_string(w));
    return SLUICE_OK;
}

static sluice_status skip_tensor(walk *w) {
    uint64_t dims;
    TRY(skip_string(w));
    TRY(take(w, 4, &dims));
    return skip(w, 8 * dims + 4 + 8, 1); /* the shape, the type and the offset */
}

static sluice_status skip_header(walk *w) {
    uint64_t tensors, keys;
    TRY(skip(w, 8, 1));
    if (memcmp(buffer_span(&w->fetched).data, "GGUF\3\0\0\0", 8) != 0) return malformed(w);
    TRY(take(w, 8, &tensors));
    TRY(take(w, 8, &keys));
    for (uint64_t i = 0; i < keys; i++) TRY(skip_key(w));
    for (uint64_t i = 0; i < tensors; i++) TRY(skip_tensor(w));
    return SLUICE_OK;
}

/* The caller closes `*fd`, unless it is -1. */
static sluice_status imitate(remote *r, const hub_file *file, int *fd, sluice_error *err) {
    walk w = {.remote = r, .file = file, .err = err};
    sluice_status status = skip_header(&w);
    *fd = status == SLUICE_OK ? memfd_create("header", MFD_CLOEXEC) : -1;
    if (status == SLUICE_OK && (*fd < 0 || ftruncate(*fd, (off_t)file->bytes) != 0 ||
                                !write_at(*fd, 0, (span){w.fetched.data, w.at})))
        status = FAIL(err, SLUICE_E_IO, "cannot hold the header of %s: %s", file->path, strerror(errno));
    buffer_free(&w.fetched);
    return status;
}

/* ---- The model */

/* The temporary folder would mean nothing to the user. */
static void forget_folder(char *message, const char *folder) {
    const size_t length = strlen(folder);
    for (char *at; (at = strstr(message, folder)) != NULL;) memmove(at, at + length, strlen(at + length) + 1);
}

static hub_path link_in(const hub_path *folder, const hub_file *file) {
    return path_of("%s/%s", folder->text, path_base(file->path));
}

static sluice_status open_through_links(sluice_model **out, const hub_model *model, const int *fds,
                                        sluice_error *err) {
    const char *given = getenv("TMPDIR"), *parent = given && *given ? given : "/tmp";
    hub_path folder = path_of("%.*s/sluice-XXXXXX", MAX_SETTING_BYTES, parent);
    if (!mkdtemp(folder.text))
        return FAIL(err, SLUICE_E_IO, "cannot make a folder in %s: %s; TMPDIR chooses another", parent,
                    strerror(errno));
    sluice_status status = SLUICE_OK;
    for (int i = 0; i < model->count && status == SLUICE_OK; i++)
        if (symlink(path_of("/proc/self/fd/%d", fds[i]).text, link_in(&folder, &model->files[i]).text) != 0)
            status = FAIL(err, SLUICE_E_IO, "cannot make a link in %s: %s; TMPDIR chooses another", parent,
                          strerror(errno));
    if (status == SLUICE_OK) status = sluice_model_open(out, link_in(&folder, model->files).text, err);
    if (status != SLUICE_OK) forget_folder(err->message, path_of("%s/", folder.text).text);
    for (int i = 0; i < model->count; i++) unlink(link_in(&folder, &model->files[i]).text);
    rmdir(folder.text);
    return status;
}

sluice_status preview_open(sluice_model **out, remote *r, sluice_error *err) {
    const hub_model *model = r->model;
    int *fds = calloc((size_t)model->count, sizeof *fds), made = 0;
    if (!fds) return FAIL(err, SLUICE_E_MEMORY, "no memory to open %d files", model->count);
    sluice_status status = SLUICE_OK;
    for (; made < model->count && status == SLUICE_OK; made++)
        status = imitate(r, &model->files[made], &fds[made], err);
    if (status == SLUICE_OK) status = open_through_links(out, model, fds, err);
    for (int i = 0; i < made; i++)
        if (fds[i] >= 0) close(fds[i]);
    free(fds);
    return status;
}

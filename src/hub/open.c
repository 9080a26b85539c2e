/* open.c - what -m means: a file, a model in the cache, or the headers of one on the hub.
 *
 * The library opens paths. So each shard of a model that is not downloaded becomes a sparse file in memory,
 * of the true length, that holds its header and otherwise zeros, and a link in a temporary folder gives it
 * the shard's name while the model is opened. Nothing that looks like a model is ever on a disk, even if the
 * process is killed. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arith.h"
#include "hub/cache.h"
#include "hub/hub.h"
#include "hub/remote.h"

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

/* ---- A model from its headers */

/* From inside the folder, so that the library's messages name the published files and not the folder. A
 * working directory that cannot be opened is of no use for relative paths, so there is no need to return to
 * it. */
static sluice_status open_inside(sluice_model **out, const hub_path *folder, const char *name,
                                 const sluice_model_options *options, sluice_error *err) {
    const int previous = open(".", O_PATH | O_CLOEXEC);
    const sluice_status status = chdir(folder->text) == 0
                                     ? sluice_model_open_with(out, name, options, err)
                                     : FAIL(err, SLUICE_E_IO, "cannot enter %s: %s; TMPDIR chooses another",
                                            folder->text, strerror(errno));
    if (previous < 0) return status;
    const bool returned = fchdir(previous) == 0;
    close(previous);
    if (returned || status != SLUICE_OK) return status;
    sluice_model_close(*out);
    *out = NULL;
    return FAIL(err, SLUICE_E_IO, "cannot return to the working directory from %s", folder->text);
}

static hub_path link_in(const hub_path *folder, const hub_file *file) {
    return path_of("%s/%s", folder->text, path_base(file->path));
}

static sluice_status open_through_links(sluice_model **out, const hub_model *model, const int *fds,
                                        const sluice_model_options *options, sluice_error *err) {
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
    if (status == SLUICE_OK) status = open_inside(out, &folder, path_base(model->files->path), options, err);
    for (int i = 0; i < model->count; i++) unlink(link_in(&folder, &model->files[i]).text);
    rmdir(folder.text);
    return status;
}

static sluice_status open_headers(sluice_model **out, remote *r, sluice_model_options options,
                                  sluice_error *err) {
    char vision_path[PATH_MAX]; /* the model is opened from another working directory */
    if (options.vision_path && realpath(options.vision_path, vision_path)) options.vision_path = vision_path;
    hub_model model = *r->model;
    int *fds = calloc((size_t)model.count, sizeof *fds), made = 0;
    if (!fds) return FAIL(err, SLUICE_E_MEMORY, "no memory to open %d files", model.count);
    sluice_status status = SLUICE_OK;
    for (; made < model.count && status == SLUICE_OK; made++)
        status = imitate(r, &model.files[made], &fds[made], err);
    if (status == SLUICE_E_FORMAT && r->has_vision && made == model.count) { /* text needs no vision file */
        r->observer->say("%s, so it is left out", err->message);
        model.count--;
        status = SLUICE_OK;
    }
    if (status == SLUICE_OK) status = open_through_links(out, &model, fds, &options, err);
    for (int i = 0; i < made; i++)
        if (fds[i] >= 0) close(fds[i]);
    free(fds);
    return status;
}

static sluice_status open_preview(sluice_model **out, const hub_name *name,
                                  const sluice_model_options *options, const hub_observer *observer,
                                  sluice_error *err) {
    remote r;
    sluice_status status = remote_open(&r, name, observer, err);
    if (status == SLUICE_OK && !options->no_vision && !options->vision_path)
        status = remote_add_vision(&r, err);
    if (status == SLUICE_OK) {
        observer->say("reading only the headers; 'sluice pull %s' downloads all %s", name->typed,
                      describe_size(r.model->bytes).text);
        status = open_headers(out, &r, *options, err);
    } else if (r.unreachable) {
        error_prefix(err, "%s is neither a file nor downloaded", name->typed);
    }
    remote_close(&r);
    return status;
}

/* ---- Any model */

static sluice_status refuse_absent(const cache *c, const hub_name *name, const hub_observer *observer,
                                   sluice_error *err) {
    catalog here = {0};
    if (cache_list(c, &here, NULL) == SLUICE_OK && here.model_count > 0) {
        observer->say("the cache holds:");
        catalog_show(&here, name->repo, observer);
    }
    catalog_free(&here);
    return FAIL(err, SLUICE_E_IO, "%s is neither a file nor downloaded to %s; run 'sluice pull %s'",
                name->typed, c->root.text, name->typed);
}

sluice_status hub_open(sluice_model **out, const char *text, const sluice_model_options *options,
                       bool headers_only, const hub_observer *observer, sluice_error *err) {
    struct stat info;
    hub_name name;
    if (lstat(text, &info) == 0 || name_parse(&name, text, NULL) != SLUICE_OK)
        return sluice_model_open_with(out, text, options, err);

    cache c;
    const sluice_status located = cache_locate(&c, name.repo, err);
    /* With no QUANT, "models/glm.gguf" is far more likely a mistyped path, which the hub need not hear of. */
    if (!name.quant && (located != SLUICE_OK || !c.exists))
        return sluice_model_open_with(out, text, options, err);
    TRY(located);

    hub_path path;
    TRY(cache_find(&c, &name, observer, &path, err));
    if (!*path.text)
        return headers_only ? open_preview(out, &name, options, observer, err)
                            : refuse_absent(&c, &name, observer, err);
    observer->say("using %s", path.text);
    return sluice_model_open_with(out, path.text, options, err);
}

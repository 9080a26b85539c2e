/* pull.c - downloads a model into the cache. A file grows under its ".incomplete" name, and takes its own
 * only once it is whole, hashed and on the disk. So whatever stops a pull, the next goes on from there, and
 * nothing is ever stored twice. `main` moves last: until then, the version that was there is the one in use.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arith.h"
#include "hub/cache.h"
#include "hub/digest.h"
#include "hub/hub.h"
#include "hub/remote.h"

/* A download is kept out of the page cache. Where the CPU and the GPU share memory, a cache that is full of
 * it can make the engine's allocation fail. */
enum { READ_BYTES = 1 << 20, DROP_BYTES = 8 << 20, FLUSH_BYTES = 64 << 20 };

typedef struct {
    remote remote;
    cache cache;
    digest *digest;
    const hub_observer *observer;
    char label[32]; /* of the progress bar */
} pull;

/* ---- The page cache */

static bool passes_multiple(uint64_t offset, uint64_t bytes, uint64_t unit) {
    return (offset + bytes) / unit > offset / unit;
}

/* Dirty pages stay, but their writing starts, so that a flush soon after has little to wait for. */
static void drop_clean_pages(int fd) {
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}

static void drop_pages_and_close(int fd) {
    fdatasync(fd);
    drop_clean_pages(fd);
    close(fd);
}

/* ---- What is here */

/* 0 if it is absent. */
static uint64_t size_of(hub_path path) {
    struct stat info;
    return stat(path.text, &info) == 0 && S_ISREG(info.st_mode) ? (uint64_t)info.st_size : 0;
}

static bool in_snapshot(const pull *p, const hub_file *file) {
    return size_of(cache_snapshot(&p->cache, file)) == file->bytes;
}

static bool in_blobs(const pull *p, const hub_file *file) {
    return size_of(cache_blob(&p->cache, file)) == file->bytes;
}

static uint64_t bytes_here(const pull *p, const hub_file *file) {
    if (in_snapshot(p, file) || in_blobs(p, file)) return file->bytes;
    const uint64_t partial = size_of(cache_partial(&p->cache, file));
    return partial <= file->bytes ? partial : 0;
}

static uint64_t model_bytes_here(const pull *p) {
    uint64_t bytes = 0;
    for (int i = 0; i < p->remote.model->count; i++) bytes += bytes_here(p, &p->remote.model->files[i]);
    return bytes;
}

static void begin_progress(pull *p, const char *verb, const hub_file *file, uint64_t done) {
    if (file->shards > 1)
        snprintf(p->label, sizeof p->label, "%s %d/%d", verb, file->shard, file->shards);
    else
        snprintf(p->label, sizeof p->label, "%s", verb);
    p->observer->begin(p->label, done);
}

/* Starts the file's hash with the first `bytes` of what `fd` holds. */
static sluice_status hash_start(pull *p, const hub_file *file, int fd, uint64_t bytes, sluice_error *err) {
    digest_begin(p->digest, file);
    char *chunk = malloc(READ_BYTES);
    if (!chunk) return FAIL(err, SLUICE_E_MEMORY, "no memory to read %s", file->path);
    begin_progress(p, "check", file, 0);
    sluice_status status = SLUICE_OK;
    for (uint64_t done = 0; status == SLUICE_OK && done < bytes;) {
        const ssize_t got = pread(fd, chunk, MIN_OF(READ_BYTES, bytes - done), (off_t)done);
        if (got > 0) {
            digest_add(p->digest, (span){chunk, (size_t)got});
            if (passes_multiple(done, (uint64_t)got, DROP_BYTES)) drop_clean_pages(fd);
            done += (uint64_t)got;
        } else if (got == 0 || errno != EINTR) {
            status = FAIL(err, SLUICE_E_IO, "cannot read the cache's %s at byte %" PRIu64 ": %s", file->path,
                          done, got == 0 ? "it has shrunk" : strerror(errno));
        }
        if (!p->observer->progress(NULL, done, bytes)) status = CANCELLED(err);
    }
    free(chunk);
    return status;
}

/* Removes the file if it is here and wrong. */
static sluice_status verify_file(pull *p, const hub_file *file, sluice_error *err) {
    const hub_path link = cache_snapshot(&p->cache, file), blob = cache_blob(&p->cache, file);
    const char *path = in_snapshot(p, file) ? link.text : in_blobs(p, file) ? blob.text : NULL;
    if (!path) return SLUICE_OK;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return FAIL(err, SLUICE_E_IO, "cannot open %s: %s", path, strerror(errno));
    const sluice_status status = hash_start(p, file, fd, file->bytes, err);
    drop_pages_and_close(fd);
    TRY(status);
    char hash[MAX_HASH_BYTES + 1];
    TRY(digest_end(p->digest, hash, err));
    const bool right = strcmp(hash, file->hash) == 0;
    p->observer->say("%s %s", file->path,
                     right ? "matches its checksum" : "is damaged, and will be replaced");
    if (right) return SLUICE_OK;
    if ((unlink(link.text) != 0 && errno != ENOENT) || (unlink(blob.text) != 0 && errno != ENOENT))
        return FAIL(err, SLUICE_E_IO, "cannot remove %s: %s", path, strerror(errno));
    return SLUICE_OK;
}

/* ---- One file */

typedef struct {
    pull *pull;
    hub_path path;
    int fd;
    uint64_t others_bytes; /* that are here, of the model's other files */
} download;

static sluice_status cannot_write(const download *d, sluice_error *err) {
    const bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
    return FAIL(err, SLUICE_E_IO, "cannot write %s: %s%s", d->path.text, strerror(errno),
                full ? "; make room, or move the cache with HF_HUB_CACHE" : "");
}

static sluice_status store(void *user, uint64_t offset, span bytes, sluice_error *err) {
    const download *d = user;
    const pull *p = d->pull;
    if (!write_at(d->fd, offset, bytes)) return cannot_write(d, err);
    if (passes_multiple(offset, bytes.size, FLUSH_BYTES) && fdatasync(d->fd) != 0)
        return cannot_write(d, err);
    if (passes_multiple(offset, bytes.size, DROP_BYTES)) drop_clean_pages(d->fd);
    digest_add(p->digest, bytes);
    const uint64_t done = d->others_bytes + offset + bytes.size;
    return p->observer->progress(NULL, done, p->remote.model->bytes) ? SLUICE_OK : CANCELLED(err);
}

static sluice_status fill_blob(download *d, const hub_file *file, sluice_error *err) {
    pull *p = d->pull;
    const uint64_t kept = MIN_OF(size_of(d->path), file->bytes);
    d->others_bytes = model_bytes_here(p) - bytes_here(p, file);
    TRY(hash_start(p, file, d->fd, kept, err));
    begin_progress(p, "fetch", file, d->others_bytes + kept);
    TRY(remote_read(&p->remote, file, kept, file->bytes, store, d, err));

    char hash[MAX_HASH_BYTES + 1];
    TRY(digest_end(p->digest, hash, err));
    if (strcmp(hash, file->hash) != 0) {
        unlink(d->path.text);
        return FAIL(
            err, SLUICE_E_FORMAT,
            "%s fails its checksum, and was removed; pull again to fetch it afresh (its hash is %s, not %s)",
            file->path, hash, file->hash);
    }
    if (fsync(d->fd) != 0) return cannot_write(d, err);
    /* Where locks do nothing, another pull may have finished the same file first. */
    if (rename(d->path.text, cache_blob(&p->cache, file).text) != 0 &&
        !(errno == ENOENT && in_blobs(p, file)))
        return cannot_write(d, err);
    return SLUICE_OK;
}

static sluice_status download_blob(pull *p, const hub_file *file, sluice_error *err) {
    download d = {.pull = p, .path = cache_partial(&p->cache, file)};
    if (size_of(d.path) > file->bytes) unlink(d.path.text);
    d.fd = open(d.path.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (d.fd < 0) return cannot_write(&d, err);
    const sluice_status status = fill_blob(&d, file, err);
    drop_pages_and_close(d.fd);
    return status;
}

static sluice_status bring_file(pull *p, const hub_file *file, sluice_error *err) {
    if (in_snapshot(p, file)) return SLUICE_OK;
    int lock;
    TRY(cache_create(&p->cache, err));
    TRY(cache_lock(&p->cache, file, p->observer, &lock, err));
    sluice_status status = SLUICE_OK;
    if (!in_snapshot(p, file)) { /* whoever had the lock may have brought it */
        if (!in_blobs(p, file)) status = download_blob(p, file, err);
        if (status == SLUICE_OK) status = cache_link(&p->cache, file, err);
    }
    close(lock);
    return status;
}

/* ---- The model */

static sluice_status announce(const pull *p, sluice_error *err) {
    const hub_model *model = p->remote.model;
    const uint64_t needed = model->bytes - model_bytes_here(p), available = cache_free_bytes(&p->cache);
    const char *name = p->remote.name.typed, *root = p->cache.root.text;
    if (needed > available)
        return FAIL(err, SLUICE_E_IO,
                    "%s needs %s, but %s has %s free; make room, or move the cache with HF_HUB_CACHE", name,
                    describe_size(needed).text, root, describe_size(available).text);
    if (needed == 0)
        p->observer->say("%s is already downloaded", name);
    else
        p->observer->say("downloading %s%s%s in %d file%s from %s to %s",
                         needed < model->bytes ? describe_size(needed).text : "",
                         needed < model->bytes ? " more of " : "", describe_size(model->bytes).text,
                         model->count, model->count == 1 ? "" : "s", p->remote.name.repo, root);
    const hub_file *last = &model->files[model->count - 1];
    if (p->remote.has_vision && bytes_here(p, last) < last->bytes)
        p->observer->say("%s (%s) lets the model see images; --no-mmproj leaves it out", last->path,
                         describe_size(last->bytes).text);
    return SLUICE_OK;
}

static sluice_status bring_model(pull *p, bool verify, hub_path *out, sluice_error *err) {
    const hub_model *model = p->remote.model;
    TRY(cache_locate(&p->cache, p->remote.name.repo, err));
    TRY(digest_open(&p->digest, err));
    for (int i = 0; verify && i < model->count; i++) TRY(verify_file(p, &model->files[i], err));
    TRY(announce(p, err));
    for (int i = 0; i < model->count; i++) {
        const sluice_status status = bring_file(p, &model->files[i], err);
        if (status == SLUICE_OK) continue;
        const uint64_t kept = model_bytes_here(p);
        if (kept)
            p->observer->say("%s of %s is kept; the same command goes on from there",
                             describe_size(kept).text, describe_size(model->bytes).text);
        return status;
    }
    *out = cache_snapshot(&p->cache, model->files);
    return cache_set_main(&p->cache, model->files->commit, err);
}

/* So that a script which pulls and then serves also works with no network. `err` holds why there is none. */
static sluice_status fall_back_to_cache(pull *p, const hub_name *name, hub_path *out, sluice_error *err) {
    TRY(cache_locate(&p->cache, name->repo, err));
    TRY(cache_find(&p->cache, name, p->observer, out, err));
    if (!*out->text) {
        error_prefix(err, "%s is not downloaded", name->typed);
        return err->status;
    }
    p->observer->say("%s; using the copy in the cache, which may not be the latest", err->message);
    return SLUICE_OK;
}

sluice_status hub_pull(const hub_name *name, pull_options options, const hub_observer *observer,
                       hub_path *out, sluice_error *err) {
    pull p = {.observer = observer};
    sluice_status status = remote_open(&p.remote, name, observer, err);
    if (status == SLUICE_OK && !options.no_vision) status = remote_add_vision(&p.remote, err);
    if (status == SLUICE_OK)
        status = bring_model(&p, options.verify, out, err);
    else if (p.remote.unreachable && !options.verify)
        status = fall_back_to_cache(&p, name, out, err);
    digest_close(p.digest);
    remote_close(&p.remote);
    return status;
}

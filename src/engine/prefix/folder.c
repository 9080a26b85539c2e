#include "engine/prefix/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_NAME "prefixes"

/* A use changes only a file's time, and is not watched: prefix_folder_oldest() looks for that. */
#define WATCHED_EVENTS (IN_CREATE | IN_DELETE | IN_MOVE | IN_CLOSE_WRITE | IN_DONT_FOLLOW | IN_ONLYDIR)

struct prefix_folder {
    char path[PATH_MAX];   /* absolute */
    pthread_mutex_t mutex; /* over the rest */
    int fd, inotify;       /* negative for none */
    file_index index;
    bool stale;                 /* the index needs a new listing */
    struct timespec changed_at; /* the folder's time, when the index was last brought up to date */
};

/* ---- The index */

static bool examine(const prefix_folder *f, const char *name, indexed_file *out) {
    struct stat file;
    memcpy(out->name.text, name, sizeof out->name.text);
    if (fstatat(f->fd, name, &file, AT_SYMLINK_NOFOLLOW) != 0) return false;
    out->used_at = file.st_mtim;
    out->bytes = (uint64_t)file.st_size;
    return true;
}

static void reindex(prefix_folder *f, const char *name) {
    indexed_file file;
    if (!is_node_name(name)) return;
    if (!examine(f, name, &file))
        file_index_forget(&f->index, &file.name);
    else if (!file_index_put(&f->index, &file))
        f->stale = true;
}

static sluice_status list_files(prefix_folder *f, sluice_error *err) {
    file_index_clear(&f->index);
    const int fd = openat(f->fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        error_set(err, SLUICE_E_IO, "cannot list %s: %s", f->path, strerror(errno));
        if (fd >= 0) close(fd);
        return SLUICE_E_IO;
    }
    bool fits = true;
    indexed_file file;
    for (const struct dirent *entry; fits && (entry = readdir(listing)) != NULL;)
        if (is_node_name(entry->d_name) && examine(f, entry->d_name, &file))
            fits = file_index_append(&f->index, &file);
    closedir(listing);
    file_index_sort(&f->index);
    f->stale = !fits;
    return fits ? SLUICE_OK : FAIL(err, SLUICE_E_MEMORY, "no memory to list %s", f->path);
}

/* Returns whether there were any. */
static bool take_events(prefix_folder *f) {
    _Alignas(struct inotify_event) char events[4096];
    bool any = false;
    for (ssize_t size; f->inotify >= 0 && (size = read(f->inotify, events, sizeof events)) > 0; any = true) {
        for (const char *at = events; at < events + size;) {
            const struct inotify_event *event = (const void *)at;
            if (event->mask & IN_Q_OVERFLOW) f->stale = true;
            if (event->len && !f->stale) reindex(f, event->name);
            at += sizeof *event + event->len;
        }
    }
    return any;
}

/* ---- Opening, and opening again */

static sluice_status make_folders(const prefix_folder *f, sluice_error *err) {
    char path[sizeof f->path];
    memcpy(path, f->path, sizeof path);
    for (char *end = path + 1;; end++) {
        const char was = *end;
        if (was != '/' && was != '\0') continue;
        *end = '\0';
        if (mkdir(path, 0700) != 0 && errno != EEXIST)
            return FAIL(err, SLUICE_E_IO, "cannot make %s for the prefix cache: %s", path, strerror(errno));
        *end = was;
        if (was == '\0') return SLUICE_OK;
    }
}

static void detach(prefix_folder *f) {
    if (f->fd >= 0) close(f->fd);
    if (f->inotify >= 0) close(f->inotify);
    f->fd = f->inotify = -1;
    file_index_clear(&f->index);
    f->stale = true;
}

static sluice_status attach(prefix_folder *f, sluice_error *err) {
    TRY(make_folders(f, err));
    struct stat folder;
    f->fd = open(f->path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (f->fd < 0 || fstat(f->fd, &folder) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot open %s, which must be a folder and not a link: %s", f->path,
                    strerror(errno));
    if (folder.st_uid != geteuid())
        return FAIL(err, SLUICE_E_IO, "%s belongs to another user: choose a cache directory of your own",
                    f->path);
    if ((folder.st_mode & 0777) != 0700 && fchmod(f->fd, 0700) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot make %s private: %s", f->path, strerror(errno));
    if (faccessat(f->fd, ".", W_OK, AT_EACCESS) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot write to %s: %s", f->path, strerror(errno));
    /* If the user has no watches left, every change is one that inotify cannot see. */
    f->inotify = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (f->inotify >= 0) inotify_add_watch(f->inotify, f->path, WATCHED_EVENTS);
    return SLUICE_OK;
}

/* Whether the path still leads to the open folder, and that is still private. */
static bool is_attached(const prefix_folder *f) {
    struct stat held, named;
    return f->fd >= 0 && fstat(f->fd, &held) == 0 && lstat(f->path, &named) == 0 &&
           held.st_dev == named.st_dev && held.st_ino == named.st_ino && held.st_uid == geteuid() &&
           (held.st_mode & 0777) == 0700;
}

static struct timespec folder_time(const prefix_folder *f) {
    struct stat folder;
    return fstat(f->fd, &folder) == 0 ? folder.st_mtim : (struct timespec){0};
}

static sluice_status refresh(prefix_folder *f, sluice_error *err) {
    if (!is_attached(f)) {
        detach(f);
        const sluice_status status = attach(f, err);
        if (status != SLUICE_OK) detach(f);
        TRY(status);
    }
    const bool changed = compare_times(folder_time(f), f->changed_at) != 0;
    if (!take_events(f) && changed) f->stale = true;
    f->changed_at = folder_time(f);
    return f->stale ? list_files(f, err) : SLUICE_OK;
}

sluice_status prefix_folder_refresh(prefix_folder *f, sluice_error *err) {
    pthread_mutex_lock(&f->mutex);
    sluice_status status = refresh(f, err);
    /* Whoever is deleting the directory may have taken the new folder too. */
    if (status != SLUICE_OK) status = refresh(f, err);
    pthread_mutex_unlock(&f->mutex);
    return status;
}

sluice_status prefix_folder_open(prefix_folder **out, const char *directory, sluice_error *err) {
    prefix_folder *f = *out = malloc(sizeof *f);
    if (!f) return FAIL(err, SLUICE_E_MEMORY, "no memory for the cache directory");
    *f = (prefix_folder){.mutex = PTHREAD_MUTEX_INITIALIZER, .fd = -1, .inotify = -1};
    if (!*directory) return FAIL(err, SLUICE_E_ARGUMENT, "the cache directory's name is empty");
    /* The program may change its working directory later. */
    char base[PATH_MAX] = "";
    if (*directory != '/' && !getcwd(base, sizeof base))
        return FAIL(err, SLUICE_E_IO, "cannot find %s from the working directory: %s", directory,
                    strerror(errno));
    if (snprintf(f->path, sizeof f->path, "%s%s%s/" FOLDER_NAME, base, *base ? "/" : "", directory) >=
        (int)sizeof f->path)
        return FAIL(err, SLUICE_E_ARGUMENT, "the cache directory's name is too long");
    return prefix_folder_refresh(f, err);
}

void prefix_folder_close(prefix_folder *f) {
    if (!f) return;
    detach(f);
    pthread_mutex_destroy(&f->mutex);
    free(f);
}

/* ---- What it holds */

uint64_t prefix_folder_bytes(prefix_folder *f) {
    pthread_mutex_lock(&f->mutex);
    const uint64_t bytes = f->index.bytes;
    pthread_mutex_unlock(&f->mutex);
    return bytes;
}

bool prefix_folder_has(prefix_folder *f, const node_name *name) {
    pthread_mutex_lock(&f->mutex);
    const bool has = file_index_has(&f->index, name);
    pthread_mutex_unlock(&f->mutex);
    return has;
}

int prefix_folder_siblings(prefix_folder *f, const node_name *name, node_name *out, int most) {
    pthread_mutex_lock(&f->mutex);
    const int count = file_index_siblings(&f->index, name, out, most);
    pthread_mutex_unlock(&f->mutex);
    return count;
}

bool prefix_folder_oldest(prefix_folder *f, size_t rank, indexed_file *out) {
    pthread_mutex_lock(&f->mutex);
    bool found = false;
    while (!found && rank < f->index.count) {
        const indexed_file known = *f->index.sorted[BY_AGE][rank];
        found = examine(f, known.name.text, out) && compare_times(out->used_at, known.used_at) == 0;
        if (!found) reindex(f, known.name.text);
    }
    pthread_mutex_unlock(&f->mutex);
    return found;
}

/* ---- Its files */

static sluice_status open_file(const prefix_folder *f, const char *name, int *fd, sluice_error *err) {
    *fd = openat(f->fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (*fd >= 0) return SLUICE_OK;
    const int cause = errno;
    return FAIL(err, cause == EACCES ? SLUICE_E_FORMAT : SLUICE_E_IO, "cannot open " FOLDER_NAME "/%s: %s",
                name, strerror(cause));
}

sluice_status prefix_folder_read(prefix_folder *f, const node_name *name, int *fd, sluice_error *err) {
    struct stat file;
    *fd = -1;
    pthread_mutex_lock(&f->mutex);
    const sluice_status status =
        name && fstatat(f->fd, name->text, &file, AT_SYMLINK_NOFOLLOW) == 0 && !S_ISREG(file.st_mode)
            ? FAIL(err, SLUICE_E_FORMAT, "%s is not a regular file", name->text)
            : open_file(f, name ? name->text : ".", fd, err);
    pthread_mutex_unlock(&f->mutex);
    return status;
}

sluice_status prefix_folder_remove(prefix_folder *f, const char *name, sluice_error *err) {
    pthread_mutex_lock(&f->mutex);
    int result = unlinkat(f->fd, name, 0);
    if (result != 0 && errno == EISDIR) result = unlinkat(f->fd, name, AT_REMOVEDIR);
    const int cause = result == 0 ? 0 : errno;
    reindex(f, name);
    pthread_mutex_unlock(&f->mutex);
    if (cause == 0 || cause == ENOENT) return SLUICE_OK;
    return FAIL(err, SLUICE_E_IO,
                FOLDER_NAME "/%s is in the way and cannot be removed (%s): move it elsewhere", name,
                strerror(cause));
}

bool prefix_folder_touch(prefix_folder *f, const node_name *name, struct timespec time) {
    pthread_mutex_lock(&f->mutex);
    const bool there =
        utimensat(f->fd, name->text, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) == 0;
    reindex(f, name->text);
    pthread_mutex_unlock(&f->mutex);
    return there;
}

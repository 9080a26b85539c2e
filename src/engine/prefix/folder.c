#include "engine/prefix/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_NAME "prefixes"

/* Only the lock's holder writes, so a file of this name that it finds was left by a process that died. */
#define UNFINISHED_NAME "unfinished"

enum { LOCK_TRIES = 2000, LOCK_PAUSE_NS = 5 * 1000 * 1000 };

/* ---- Opening */

static sluice_status make_folders(char *path, sluice_error *err) {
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

sluice_status prefix_folder_open(prefix_folder *f, const char *directory, uint64_t cap_bytes,
                                 sluice_error *err) {
    *f = (prefix_folder){.fd = -1, .cap_bytes = cap_bytes};
    char path[PATH_MAX];
    if (!*directory || snprintf(path, sizeof path, "%s/" FOLDER_NAME, directory) >= (int)sizeof path)
        return FAIL(err, SLUICE_E_ARGUMENT, "the cache directory's name is %s",
                    *directory ? "too long" : "empty");
    TRY(make_folders(path, err));

    struct stat folder;
    f->fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (f->fd < 0 || fstat(f->fd, &folder) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot open %s, which must be a folder and not a link: %s", path,
                    strerror(errno));
    if (folder.st_uid != geteuid())
        return FAIL(err, SLUICE_E_IO, "%s belongs to another user: choose a cache directory of your own",
                    path);
    if ((folder.st_mode & 0777) != 0700 && fchmod(f->fd, 0700) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot make %s private: %s", path, strerror(errno));
    if (faccessat(f->fd, ".", W_OK, AT_EACCESS) != 0)
        return FAIL(err, SLUICE_E_IO, "cannot write to %s: %s", path, strerror(errno));
    return SLUICE_OK;
}

void prefix_folder_close(prefix_folder *f) {
    if (f->fd >= 0) close(f->fd);
    f->fd = -1;
}

/* ---- Reading */

static int names_a_piece(const struct dirent *entry) {
    return is_piece_name(entry->d_name);
}

sluice_status prefix_folder_list(const prefix_folder *f, piece_list *list, sluice_error *err) {
    *list = (piece_list){0};
    struct dirent **entries;
    const int count = scandirat(f->fd, ".", &entries, names_a_piece, NULL);
    if (count < 0) return FAIL(err, SLUICE_E_IO, "cannot list its files: %s", strerror(errno));
    list->name = calloc(count + 1, sizeof *list->name);
    for (int i = 0; i < count; i++) {
        if (list->name) memcpy(&list->name[list->count++], entries[i]->d_name, sizeof *list->name);
        free(entries[i]);
    }
    free(entries);
    return list->name ? SLUICE_OK : FAIL(err, SLUICE_E_MEMORY, "no memory to list %d files", count);
}

sluice_status prefix_folder_read(const prefix_folder *f, const piece_name *name, int *fd, sluice_error *err) {
    struct stat file;
    if (fstatat(f->fd, name->text, &file, AT_SYMLINK_NOFOLLOW) == 0 && !S_ISREG(file.st_mode)) {
        *fd = -1;
        return FAIL(err, SLUICE_E_FORMAT, "%s is not a regular file", name->text);
    }
    *fd = openat(f->fd, name->text, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (*fd >= 0) return SLUICE_OK;
    const int cause = errno;
    return FAIL(err, cause == EACCES ? SLUICE_E_FORMAT : SLUICE_E_IO, "cannot open %s: %s", name->text,
                strerror(cause));
}

static sluice_status free_name(const prefix_folder *f, const char *name, sluice_error *err) {
    int result = unlinkat(f->fd, name, 0);
    if (result != 0 && errno == EISDIR) result = unlinkat(f->fd, name, AT_REMOVEDIR);
    if (result == 0 || errno == ENOENT) return SLUICE_OK;
    return FAIL(err, SLUICE_E_IO,
                FOLDER_NAME "/%s is in the way and cannot be removed (%s): move it elsewhere", name,
                strerror(errno));
}

sluice_status prefix_folder_remove(const prefix_folder *f, const piece_name *name, sluice_error *err) {
    return free_name(f, name->text, err);
}

bool prefix_folder_touch(const prefix_folder *f, const piece_name *name, struct timespec time) {
    return utimensat(f->fd, name->text, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) == 0;
}

/* ---- Storing */

typedef struct {
    const piece_name *name;
    struct timespec time;
    uint64_t bytes;
} stored_file;

/* A name begins with the piece's position. */
static int by_leaving_order(const void *first, const void *second) {
    const stored_file *a = first, *b = second;
    if (a->time.tv_sec != b->time.tv_sec) return a->time.tv_sec < b->time.tv_sec ? -1 : 1;
    if (a->time.tv_nsec != b->time.tv_nsec) return a->time.tv_nsec < b->time.tv_nsec ? -1 : 1;
    return strcmp(b->name->text, a->name->text);
}

static sluice_status remove_oldest(const prefix_folder *f, piece_list list, uint64_t needed,
                                   sluice_error *err) {
    stored_file *files = calloc(list.count + 1, sizeof *files);
    if (!files) return FAIL(err, SLUICE_E_MEMORY, "no memory to list %zu files", list.count);
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++) {
        struct stat file;
        if (fstatat(f->fd, list.name[i].text, &file, AT_SYMLINK_NOFOLLOW) != 0) continue;
        files[count++] = (stored_file){&list.name[i], file.st_mtim, (uint64_t)file.st_size};
        needed += (uint64_t)file.st_size;
    }
    qsort(files, count, sizeof *files, by_leaving_order);
    for (size_t i = 0; i < count && needed > f->cap_bytes; i++)
        if (unlinkat(f->fd, files[i].name->text, 0) == 0 || errno == ENOENT) needed -= files[i].bytes;
    free(files);
    return needed <= f->cap_bytes ? SLUICE_OK
                                  : FAIL(err, SLUICE_E_IO, "cannot remove enough files to make room");
}

static sluice_status make_room(const prefix_folder *f, uint64_t bytes, sluice_error *err) {
    piece_list list;
    sluice_status status = prefix_folder_list(f, &list, err);
    if (status == SLUICE_OK) status = remove_oldest(f, list, bytes, err);
    free(list.name);
    return status;
}

static sluice_status store_locked(const prefix_folder *f, const piece *p, struct timespec time,
                                  sluice_error *err) {
    const piece_name name = piece_name_of(p);
    TRY(free_name(f, UNFINISHED_NAME, err));
    TRY(make_room(f, piece_file_bytes(p), err));
    const int fd = openat(f->fd, UNFINISHED_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return FAIL(err, SLUICE_E_IO, "cannot create a file: %s", strerror(errno));
    sluice_status status = piece_write(fd, name.text, p, err);
    futimens(fd, (struct timespec[]){time, time});
    const bool closed = close(fd) == 0;
    if (status == SLUICE_OK && (!closed || renameat(f->fd, UNFINISHED_NAME, f->fd, name.text) != 0))
        status = FAIL(err, SLUICE_E_IO, "cannot finish %s: %s", name.text, strerror(errno));
    if (status != SLUICE_OK) unlinkat(f->fd, UNFINISHED_NAME, 0);
    return status;
}

/* The wait has a limit, since the holder may be a process that is stopped. */
static sluice_status lock_folder(const prefix_folder *f, sluice_error *err) {
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        if (flock(f->fd, LOCK_EX | LOCK_NB) == 0) return SLUICE_OK;
        if (errno != EWOULDBLOCK && errno != EINTR)
            return FAIL(err, SLUICE_E_IO, "cannot lock it: %s", strerror(errno));
        nanosleep(&(struct timespec){.tv_nsec = LOCK_PAUSE_NS}, NULL);
    }
    return FAIL(err, SLUICE_E_IO, "another process keeps it locked");
}

sluice_status prefix_folder_store(const prefix_folder *f, const piece *p, struct timespec time,
                                  sluice_error *err) {
    TRY(lock_folder(f, err));
    const sluice_status status = store_locked(f, p, time, err);
    flock(f->fd, LOCK_UN);
    return status;
}

/* A writer can put the modification time back, as `cp -p` and rsync do. It cannot hide from inotify, nor from
 * the change time, which serves where there is no inotify. The modification time is what shows a write from
 * another machine. */
#include "formats/gguf/watch.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

struct gguf_watch {
    const gguf *file;
    int writes; /* an inotify descriptor, which is never read and so stays readable; or -1 */
    struct timespec changed[];
};

static void stop_inotify(gguf_watch *w) {
    if (w->writes >= 0) close(w->writes);
    w->writes = -1;
}

sluice_status gguf_watch_open(gguf_watch **out, const gguf *file, bool lasting, sluice_error *err) {
    const int shards = gguf_shard_count(file);
    gguf_watch *w = *out = calloc(1, sizeof *w + shards * sizeof *w->changed);
    if (!w) return FAIL(err, SLUICE_E_MEMORY, "out of memory to watch %d files", shards);
    w->file = file;
    w->writes = lasting ? inotify_init1(IN_CLOEXEC) : -1;
    for (int i = 0; i < shards; i++) {
        struct stat now;
        if (w->writes >= 0 && inotify_add_watch(w->writes, gguf_shard_link(file, i).text, IN_MODIFY) < 0)
            stop_inotify(w);
        if (fstat(gguf_shard_descriptor(file, i), &now) == 0) w->changed[i] = now.st_ctim;
    }
    return SLUICE_OK;
}

void gguf_watch_close(gguf_watch *w) {
    if (w) stop_inotify(w);
    free(w);
}

static bool same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static sluice_status report_change(const gguf *file, int shard, const char *which, sluice_error *err) {
    return FAIL(err, SLUICE_E_IO,
                "%s%s has changed since the model was opened; start again, and next time put a new file in "
                "its place with mv, not cp",
                gguf_shard_path(file, shard), which);
}

sluice_status gguf_watch_check(const gguf_watch *w, sluice_error *err) {
    const int shards = gguf_shard_count(w->file);
    for (int i = 0; i < shards; i++) {
        struct stat now;
        if (fstat(gguf_shard_descriptor(w->file, i), &now) != 0)
            return FAIL(err, SLUICE_E_IO, "cannot examine %s: %s", gguf_shard_path(w->file, i),
                        strerror(errno));
        if ((uint64_t)now.st_size != gguf_shard_bytes(w->file, i) ||
            !same_time(now.st_mtim, gguf_shard_modified(w->file, i)) ||
            (w->writes < 0 && !same_time(now.st_ctim, w->changed[i])))
            return report_change(w->file, i, "", err);
    }
    if (w->writes >= 0 && poll(&(struct pollfd){.fd = w->writes, .events = POLLIN}, 1, 0) != 0)
        return report_change(w->file, 0, shards > 1 ? ", or another of its shards," : "", err);
    return SLUICE_OK;
}

#include "engine/prefix/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/clock.h"

/* Only the lock's holder writes, so a file of this name that it finds was left by a process that died. */
#define UNFINISHED_NAME "unfinished"

#define LOCK_PATIENCE_SECONDS 2.0
#define LOCK_FORGOTTEN_SECONDS 10.0 /* after so long without a try, the lock may have another holder */
#define FIRST_REMOVAL_PAUSE_SECONDS 60.0
#define LONGEST_REMOVAL_PAUSE_SECONDS 3600.0

enum { LOCK_TRIES = 10, LOCK_PAUSE_NS = 2 * 1000 * 1000 };
enum { METADATA_BYTES = 64 * 1024 }; /* that a file system may need for a file, beside its contents */

typedef struct {
    uint64_t bytes, files;
} room;

/* ---- Making room */

static bool covers(room have, room wanted) {
    return have.bytes >= wanted.bytes && have.files >= wanted.files;
}

/* Goes through the files of other prefixes, oldest first, until they amount to `wanted`. Returns whether they
 * do. Unless it is to `remove` them, it only counts. */
static bool gather_oldest(const prefix_writer *w, const prefix_claim *claim, room wanted, bool remove) {
    room found = {0};
    indexed_file file;
    for (size_t rank = 0; !covers(found, wanted) && prefix_folder_oldest(w->folder, rank, &file);) {
        const bool goes = compare_times(file.used_at, claim->used_at) != 0 &&
                          (!remove || prefix_folder_remove(w->folder, file.name.text, NULL) == SLUICE_OK);
        if (goes) found = (room){found.bytes + file.bytes, found.files + 1};
        if (!goes || !remove) rank++;
    }
    return covers(found, wanted);
}

static sluice_status stay_within_cap(const prefix_writer *w, const prefix_claim *claim, uint64_t bytes,
                                     sluice_error *err) {
    /* A second round is for files that someone else removed, which the first then did not count. */
    for (int round = 0;; round++) {
        const uint64_t total = prefix_folder_bytes(w->folder) + bytes;
        if (total <= w->cap_bytes) return SLUICE_OK;
        if (round == 2) return FAIL(err, SLUICE_E_IO, "cannot remove enough files to stay within the cap");
        gather_oldest(w, claim, (room){.bytes = total - w->cap_bytes}, true);
    }
}

/* ---- Writing */

typedef struct {
    int cause;        /* an errno, or 0 */
    bool for_name;    /* it failed to make or name the file, not to fill it */
    uint64_t written; /* so the disk had room for this much */
} attempt;

static attempt write_file(int folder, const prefix_node *node, struct timespec time) {
    const int fd = openat(folder, UNFINISHED_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) return (attempt){.cause = errno, .for_name = true};
    attempt result = {0};
    struct stat file;
    errno = ENOSPC; /* for a write that takes nothing, and gives no reason */
    if (node_write(fd, UNFINISHED_NAME, node, NULL) != SLUICE_OK) result.cause = errno;
    if (result.cause && fstat(fd, &file) == 0) result.written = (uint64_t)file.st_size;
    futimens(fd, (struct timespec[]){time, time});
    if (close(fd) != 0 && !result.cause) result.cause = errno;
    const node_name name = node_name_of(node);
    if (!result.cause && renameat(folder, UNFINISHED_NAME, folder, name.text) != 0)
        result = (attempt){.cause = errno, .for_name = true};
    if (result.cause) unlinkat(folder, UNFINISHED_NAME, 0);
    return result;
}

static bool lacked_room(attempt a) {
    return a.cause == ENOSPC || a.cause == EDQUOT;
}

/* Removes what one file needs, and nothing if the whole prefix would not fit in the place of all the rest. */
static bool relieve_disk(const prefix_writer *w, const prefix_claim *claim, uint64_t bytes, attempt failed) {
    const room for_prefix =
        failed.for_name ? (room){.files = claim->files} : (room){claim->bytes - failed.written, 1};
    if (!gather_oldest(w, claim, for_prefix, false)) return false;
    const uint64_t lacking = failed.for_name ? 0 : MIN_OF(bytes, bytes - failed.written + METADATA_BYTES);
    gather_oldest(w, claim, (room){lacking, 1}, true);
    return true;
}

/* A full disk gets one removal for an inode and one for space. If that does not help, something else is
 * taking the room, and would take the whole cache's. So the next removal waits, each time for longer. */
static attempt write_making_room(prefix_writer *w, int folder, const prefix_node *node,
                                 const prefix_claim *claim) {
    attempt result = write_file(folder, node, claim->used_at);
    bool removed_for[2] = {false, false};
    while (lacked_room(result) && !removed_for[result.for_name] && clock_seconds() >= w->removal_due &&
           relieve_disk(w, claim, node_file_bytes(node), result)) {
        removed_for[result.for_name] = true;
        result = write_file(folder, node, claim->used_at);
    }
    if (!result.cause) w->removal_pause = w->removal_due = 0;
    if (lacked_room(result) && removed_for[result.for_name]) {
        w->removal_pause =
            MIN_OF(MAX_OF(2 * w->removal_pause, FIRST_REMOVAL_PAUSE_SECONDS), LONGEST_REMOVAL_PAUSE_SECONDS);
        w->removal_due = clock_seconds() + w->removal_pause;
    }
    return result;
}

static sluice_status store_locked(prefix_writer *w, int folder, const prefix_node *node,
                                  const prefix_claim *claim, sluice_error *err) {
    TRY(prefix_folder_refresh(w->folder, err));
    TRY(prefix_folder_remove(w->folder, UNFINISHED_NAME, err));
    TRY(stay_within_cap(w, claim, node_file_bytes(node), err));
    const attempt result = write_making_room(w, folder, node, claim);
    /* While the lock is held, so that the next change to the folder's time is someone else's. */
    prefix_folder_refresh(w->folder, NULL);
    if (!result.cause || result.cause == ENOENT) return SLUICE_OK; /* or it was deleted meanwhile */
    return FAIL(err, SLUICE_E_IO, "cannot write %.1f MiB: %s%s", (double)node_file_bytes(node) / MIB,
                strerror(result.cause),
                lacked_room(result) ? ", and removing older prompts would not help: free some space" : "");
}

/* ---- The lock */

/* Its holder may be a process that is stopped. Then one prompt waits, and those after it do not. */
static sluice_status lock_folder(prefix_writer *w, int folder, sluice_error *err) {
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        if (flock(folder, LOCK_EX | LOCK_NB) == 0) {
            w->locked_until = 0;
            return SLUICE_OK;
        }
        if (errno != EWOULDBLOCK && errno != EINTR)
            return FAIL(err, SLUICE_E_IO, "cannot lock it: %s", strerror(errno));
        nanosleep(&(struct timespec){.tv_nsec = LOCK_PAUSE_NS}, NULL);
    }
    const double now = clock_seconds();
    if (w->locked_until == 0 || now - w->locked_until > LOCK_FORGOTTEN_SECONDS) w->locked_since = now;
    w->locked_until = now;
    return FAIL(err, now - w->locked_since < LOCK_PATIENCE_SECONDS ? SLUICE_E_CANCELLED : SLUICE_E_IO,
                "another process keeps it locked: continue or end that process");
}

sluice_status prefix_writer_store(prefix_writer *w, const prefix_node *node, const prefix_claim *claim,
                                  sluice_error *err) {
    int folder;
    TRY(prefix_folder_refresh(w->folder, err));
    TRY(prefix_folder_read(w->folder, NULL, &folder, err));
    sluice_status status = lock_folder(w, folder, err);
    if (status == SLUICE_OK) {
        status = store_locked(w, folder, node, claim, err);
        flock(folder, LOCK_UN); /* closing would not do, if the program has forked */
    }
    close(folder);
    return status;
}

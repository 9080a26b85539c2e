#include "engine/prefix/disk.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/worker_thread.h"

#define DEFAULT_CAP_BYTES (16 * GIB)

enum { PIECE_PAGES = PIECE_TOKENS / PAGE_TOKENS };
_Static_assert(PIECE_TOKENS % PAGE_TOKENS == 0, "a piece begins with a page");

struct prefix_disk {
    const sluice_engine_options *options;
    prefix_folder folder;
    prefix_cache *cache;
    piece_key fingerprint;
    uint64_t page_bytes;
    bool complained; /* of a failure to save, and none has succeeded since */

    struct {
        uint64_t entry; /* its id; 0 for none */
        int start;      /* of its next piece */
        piece_key parent;
    } saving;

    /* The writer's while `writing`. */
    worker_thread *writer;
    bool writing;
    host_buffer staging; /* a piece's pages */
    piece piece;
    struct timespec time;
    sluice_error outcome;
};

static void report(const prefix_disk *d, const char *what, const sluice_error *cause) {
    if (!d->options->on_log) return;
    char line[sizeof cause->message + 128];
    snprintf(line, sizeof line, "%s the cache directory: %s", what, cause->message);
    d->options->on_log(d->options->user, line);
}

static int page_count(int tokens) {
    return CEIL_DIV(tokens, PAGE_TOKENS);
}

/* The piece at `start` of a prefix that has `length` tokens. */
static void describe_piece(const prefix_disk *d, piece *p, piece_key parent, const int32_t *tokens, int start,
                           int length) {
    p->parent = parent;
    p->start = start;
    p->count = MIN_OF(PIECE_TOKENS, length - start);
    memcpy(p->tokens, tokens + start, p->count * sizeof *tokens);
    p->pages = d->staging.data;
    p->page_bytes = page_count(p->count) * d->page_bytes;
    p->state = NULL;
    p->state_bytes = start + p->count == length ? d->cache->state_bytes : 0;
}

static piece_key key_of(const piece *p) {
    return piece_key_after(p->parent, p->tokens, p->count * sizeof *p->tokens);
}

/* ---- Saving */

static void write_piece(void *context) {
    prefix_disk *d = context;
    d->outcome.status = prefix_folder_store(&d->folder, &d->piece, d->time, &d->outcome);
}

static void give_up_saving(prefix_disk *d, const sluice_error *cause) {
    if (!d->complained) report(d, "a prompt was not saved in", cause);
    d->complained = true;
    d->saving.entry = 0;
}

static bool writer_is_free(prefix_disk *d, int wait_ms) {
    if (!d->writing) return true;
    if (!worker_thread_wait(d->writer, wait_ms)) return false;
    d->writing = false;
    d->cache->lent_snapshot = SNAPSHOT_NONE;
    if (d->outcome.status == SLUICE_OK)
        d->complained = false;
    else
        give_up_saving(d, &d->outcome);
    return true;
}

static uint64_t stored_bytes(const prefix_disk *d, int length) {
    const uint64_t headers = CEIL_DIV(length, PIECE_TOKENS) * piece_file_bytes(&(piece){0});
    return headers + length * sizeof(int32_t) + page_count(length) * d->page_bytes + d->cache->state_bytes;
}

/* One that could never fit would only push out those that do. */
static void begin_saving(prefix_disk *d, prefix_entry *e) {
    e->unsaved = false;
    d->saving.entry = e->id;
    d->saving.start = 0;
    d->saving.parent = d->fingerprint;
    clock_gettime(CLOCK_REALTIME, &d->time);
    if (stored_bytes(d, e->length) <= d->folder.cap_bytes) return;
    sluice_error cause;
    error_set(&cause, SLUICE_E_IO, "its %d tokens take %.3f GiB, and the cap is %.3f GiB: raise it",
              e->length, in_gib(stored_bytes(d, e->length)), in_gib(d->folder.cap_bytes));
    give_up_saving(d, &cause);
}

/* The entry that is being saved may have been dropped or cut back since its last piece. */
static const prefix_entry *entry_to_save(prefix_disk *d) {
    for (;;) {
        prefix_entry *oldest = NULL;
        for (prefix_entry *e = d->cache->entry; e < d->cache->entry + d->cache->count; e++) {
            if (e->id == d->saving.entry && d->saving.start < e->length) return e;
            if (e->unsaved && (!oldest || e->id < oldest->id)) oldest = e;
        }
        if (!oldest) return NULL;
        begin_saving(d, oldest);
    }
}

static sluice_status send_piece(prefix_disk *d, const prefix_entry *e, sluice_error *err) {
    piece *p = &d->piece;
    for (int i = 0; i < page_count(p->count); i++)
        TRY(model_save_page(d->cache->model, e->pages[p->start / PAGE_TOKENS + i],
                            d->staging.data + i * d->page_bytes, err));
    if (p->state_bytes) {
        p->state = prefix_entry_state(d->cache, e);
        d->cache->lent_snapshot = e->snapshot;
    }
    d->writing = true;
    worker_thread_start(d->writer);
    return SLUICE_OK;
}

bool prefix_disk_save(prefix_disk *d, int wait_ms) {
    if (!writer_is_free(d, wait_ms)) return true;
    for (const prefix_entry *e; !d->writing && (e = entry_to_save(d)) != NULL;) {
        describe_piece(d, &d->piece, d->saving.parent, e->tokens, d->saving.start, e->length);
        d->saving.start += PIECE_TOKENS;
        d->saving.parent = key_of(&d->piece);
        const piece_name name = piece_name_of(&d->piece);
        sluice_error cause;
        if (!prefix_folder_touch(&d->folder, &name, d->time) && send_piece(d, e, &cause) != SLUICE_OK)
            give_up_saving(d, &cause);
    }
    return d->writing;
}

/* ---- Finding. The way to a stored prefix is through whole pieces without state, and then through one last
 * piece, which must have the snapshot if the model needs one. */

typedef struct {
    int length; /* of the prompt, that it supplies */
    int start;  /* of its last piece */
    piece_name last;
} stored_prefix;

static void discard(const prefix_disk *d, const piece_name *name, const sluice_error *cause) {
    sluice_error obstacle;
    if (prefix_folder_remove(&d->folder, name, &obstacle) == SLUICE_OK)
        report(d, "removed a file from", cause);
    else
        report(d, "cannot repair", &obstacle);
}

/* A file that has gone gives SLUICE_E_IO, and one that cannot be trusted SLUICE_E_FORMAT. The caller closes
 * `*fd` unless it is negative. */
static sluice_status open_piece(const prefix_disk *d, const piece_name *name, piece *p, int *fd,
                                sluice_error *err) {
    TRY(prefix_folder_read(&d->folder, name, fd, err));
    TRY(piece_read_head(*fd, name->text, p, err));
    const uint64_t state_bytes = piece_name_has_state(name) ? d->cache->state_bytes : 0;
    if (strcmp(piece_name_of(p).text, name->text) != 0 || p->state_bytes != state_bytes ||
        p->page_bytes != page_count(p->count) * d->page_bytes)
        return FAIL(err, SLUICE_E_FORMAT, "%s does not hold what its name says", name->text);
    return SLUICE_OK;
}

/* How many of the tokens that remain of a prompt this piece could end it with. */
static int usable_tokens(const prefix_disk *d, const piece_name *name, const int32_t *rest, int count) {
    piece p;
    int fd;
    sluice_error cause;
    const sluice_status status = open_piece(d, name, &p, &fd, &cause);
    if (fd >= 0) close(fd);
    if (status == SLUICE_E_FORMAT) discard(d, name, &cause);
    if (status != SLUICE_OK) return 0;
    int same = 0;
    while (same < MIN_OF(p.count, count) && p.tokens[same] == rest[same]) same++;
    return d->cache->state_bytes && same < p.count ? 0 : same;
}

static piece_name name_without_state(piece *p) {
    p->state_bytes = 0;
    return piece_name_of(p);
}

/* Looks for more than the `cached` tokens that memory has, whose whole pieces need not be stored. */
static stored_prefix find_stored(const prefix_disk *d, piece_list list, const int32_t *tokens, int length,
                                 int cached) {
    stored_prefix best = {.length = cached};
    piece p;
    piece_key parent = d->fingerprint;
    bool reached = true;
    for (int start = 0; start < length && reached; start += PIECE_TOKENS, parent = key_of(&p)) {
        describe_piece(d, &p, parent, tokens, start, length);
        if (start + PIECE_TOKENS <= cached) continue;
        const piece_name through = name_without_state(&p);
        reached = false;
        for (const piece_name *name = list.name; name < list.name + list.count; name++) {
            if (memcmp(name->text, through.text, PIECE_SIBLING_CHARS) != 0) continue;
            reached |= strcmp(name->text, through.text) == 0;
            if (piece_name_has_state(name) != (d->cache->state_bytes > 0)) continue;
            const int usable = usable_tokens(d, name, tokens + start, length - start);
            if (usable > 0 && start + usable > best.length)
                best = (stored_prefix){start + usable, start, *name};
        }
    }
    return best;
}

/* ---- Loading */

static sluice_status read_piece(prefix_disk *d, const piece_name *name, void *state, sluice_error *err) {
    piece p = {.pages = d->staging.data, .state = state};
    int fd;
    sluice_status status = open_piece(d, name, &p, &fd, err);
    if (status == SLUICE_OK) status = piece_read_body(fd, name->text, &p, err);
    if (fd >= 0) close(fd);
    if (status == SLUICE_E_FORMAT || (status != SLUICE_OK && fd >= 0)) discard(d, name, err);
    return status;
}

static sluice_status load_piece(prefix_disk *d, const piece_name *name, int start, prefix_entry *e,
                                sluice_error *err) {
    TRY(read_piece(d, name, prefix_entry_state(d->cache, e), err));
    int32_t *pages = e->pages + start / PAGE_TOKENS;
    for (int i = 0; i < page_count(MIN_OF(PIECE_TOKENS, e->length - start)); i++) {
        pages[i] = page_take(d->cache->pool);
        if (pages[i] == PAGE_NONE) return FAIL(err, SLUICE_E_MEMORY, "all cache pages are in use");
        TRY(model_load_page(d->cache->model, pages[i], d->staging.data + i * d->page_bytes, err));
    }
    return SLUICE_OK;
}

/* Memory supplies the whole pieces that it has. Its entry is looked up only now, as making room for `e` may
 * have dropped it. */
static sluice_status load_entry(prefix_disk *d, const stored_prefix *found, prefix_entry *e,
                                sluice_error *err) {
    const prefix_match match = prefix_cache_match(d->cache, e->tokens, e->length);
    const int shared = match.length / PIECE_TOKENS * PIECE_TOKENS;
    for (int i = 0; i < shared / PAGE_TOKENS; i++)
        page_share(d->cache->pool, e->pages[i] = match.entry->pages[i]);

    sluice_status status = SLUICE_OK;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    piece p;
    piece_key parent = d->fingerprint;
    for (int start = 0; start <= found->start; start += PIECE_TOKENS, parent = key_of(&p)) {
        describe_piece(d, &p, parent, e->tokens, start, e->length);
        const piece_name name = start == found->start ? found->last : name_without_state(&p);
        prefix_folder_touch(&d->folder, &name, now);
        if (start < shared) continue;
        /* After a failure the rest are still checked, so that one save repairs them all. */
        if (status == SLUICE_OK)
            status = load_piece(d, &name, start, e, err);
        else
            read_piece(d, &name, prefix_entry_state(d->cache, e), err);
    }
    return status;
}

/* False if another try might find something else. That takes fewer `*files` than this one saw. */
static bool try_fetch(prefix_disk *d, const int32_t *tokens, int length, size_t *files) {
    const int cached = prefix_cache_match(d->cache, tokens, length).length;
    if (cached == length) return true;
    sluice_error cause;
    piece_list list;
    if (prefix_folder_list(&d->folder, &list, &cause) != SLUICE_OK) report(d, "cannot read", &cause);
    const stored_prefix found = find_stored(d, list, tokens, length, cached);
    free(list.name);
    if (found.length == cached || list.count >= *files) return true;
    *files = list.count;

    writer_is_free(d, WORKER_THREAD_FOREVER); /* for the staging memory */
    prefix_entry e;
    if (!prefix_entry_begin(d->cache, &e, tokens, found.length)) return true;
    const bool loaded = load_entry(d, &found, &e, &cause) == SLUICE_OK;
    if (loaded)
        prefix_entry_add(d->cache, &e);
    else
        prefix_entry_abandon(d->cache, &e);
    return loaded;
}

void prefix_disk_fetch(prefix_disk *d, const int32_t *tokens, int length) {
    size_t files = SIZE_MAX;
    while (!try_fetch(d, tokens, length, &files)) continue;
}

/* ---- Opening and closing */

uint64_t prefix_disk_ram_bytes(uint64_t page_bytes) {
    return PIECE_PAGES * page_bytes;
}

sluice_status prefix_disk_open(prefix_disk **out, const sluice_engine_options *options, sluice_error *err) {
    prefix_disk *d = *out = calloc(1, sizeof *d);
    if (!d) return FAIL(err, SLUICE_E_MEMORY, "no memory for the cache directory");
    d->options = options;
    const uint64_t cap_bytes = options->cache_dir_bytes ? options->cache_dir_bytes : DEFAULT_CAP_BYTES;
    return prefix_folder_open(&d->folder, options->cache_dir, cap_bytes, err);
}

sluice_status prefix_disk_attach(prefix_disk *d, prefix_cache *cache, piece_key fingerprint,
                                 sluice_error *err) {
    d->cache = cache;
    d->fingerprint = fingerprint;
    d->page_bytes = model_page_bytes(cache->model);
    TRY(host_buffer_open(&d->staging, cache->backend->device, prefix_disk_ram_bytes(d->page_bytes), err));
    return worker_thread_open(&d->writer, write_piece, d, err);
}

void prefix_disk_close(prefix_disk *d) {
    if (!d) return;
    while (d->writer && prefix_disk_save(d, WORKER_THREAD_FOREVER)) continue;
    worker_thread_close(d->writer);
    if (d->cache) host_buffer_close(&d->staging, d->cache->backend->device);
    prefix_folder_close(&d->folder);
    free(d);
}

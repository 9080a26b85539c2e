#include "hub/remote.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/arith.h"
#include "base/json.h"

enum { MAX_PAGES = 200, MAX_PAGE_BYTES = 16 << 20 }; /* a page lists 1,000 files */

/* The hub does not send more than 50 GB in one reply, and some models are one file of 200. */
#define REQUEST_BYTES GIB

/* ---- Failures */

static const int BACK_OFF_SECONDS[] = {1, 2, 4, 8, 16, 30, 30, 30};
enum { MAX_WAIT_SECONDS = 600 };

/* Rewords the hub's refusals. It answers alike for a private repository and for one that does not exist. */
static sluice_status explain(const remote *r, sluice_error *err) {
    const client_outcome *last = client_last(r->client);
    const char *repo = r->name.repo, *code = buffer_span(&last->reply.error_code).data;
    const char *source = r->settings.token_source.text;
    const bool has_token = *r->settings.token;
    if (!last->at_endpoint) return err->status;
    if (strcmp(code, "GatedRepo") == 0 && has_token)
        return FAIL(
            err, SLUICE_E_IO,
            "%s is gated, and the token in %s has no access; ask for it on the repository's page at %s", repo,
            source, last->host);
    if (strcmp(code, "GatedRepo") == 0)
        return FAIL(err, SLUICE_E_IO,
                    "%s is gated; ask for access on its page at %s, and put your token in HF_TOKEN", repo,
                    last->host);
    if (has_token && last->reply.status == 401 && strcmp(code, "RepoNotFound") != 0)
        return FAIL(err, SLUICE_E_IO, "%s does not accept the token in %s; replace it, or remove it",
                    last->host, source);
    if (last->reply.status == 401 || strcmp(code, "RepoNotFound") == 0)
        return FAIL(err, SLUICE_E_IO,
                    "%s has no repository %s; check the spelling, or, if it is private, %s%s", last->host,
                    repo, has_token ? "the token in " : "put your token in HF_TOKEN",
                    has_token ? source : "");
    return err->status;
}

/* Takes the failure in `err`, and returns SLUICE_OK once it is time to try again. */
static sluice_status back_off(remote *r, bool transient, size_t *failures, sluice_error *err) {
    if (!transient) return explain(r, err);
    const http_reply *reply = &client_last(r->client)->reply;
    if (reply->status) r->has_answered = true;
    /* Hours of downloading are worth some patience. A machine with no network should be told at once. */
    const size_t retries = r->has_answered ? COUNT_OF(BACK_OFF_SECONDS) : 1;
    const int64_t asked = reply->status >= 400 ? reply->wait_seconds : -1;
    r->unreachable = *failures >= retries || asked > MAX_WAIT_SECONDS;
    if (asked > MAX_WAIT_SECONDS) error_prefix(err, "try again in %" PRId64 " minutes", CEIL_DIV(asked, 60));
    if (r->unreachable) return err->status;

    const int seconds = asked >= 0 ? (int)asked : BACK_OFF_SECONDS[*failures];
    ++*failures;
    r->observer->say("%s; retry %zu of %zu in %d s", err->message, *failures, retries, seconds);
    return observer_wait(r->observer, seconds, err);
}

/* ---- Files */

typedef struct {
    const hub_file *file;
    uint64_t next, to; /* the bytes that the sink still lacks */
    uint64_t at;       /* in the file, of the reply's next byte */
    bool started;      /* on this reply */
    remote_sink *sink;
    void *user;
    sluice_status status;
    sluice_error *err;
} reading;

/* Catches a portal's login page, say, before it is taken for the start of 50 GB. */
static sluice_status place_reply(reading *g, const http_reply *reply) {
    const bool partial = reply->status == 206; /* a server may ignore the range, and send everything */
    const int64_t start = partial ? reply->range_start : 0,
                  total = partial ? reply->range_total : reply->length;
    if (total >= 0 && (uint64_t)total != g->file->bytes)
        return FAIL(g->err, SLUICE_E_FORMAT, "the server's %s has %" PRId64 " bytes, but it lists %" PRIu64,
                    g->file->path, total, g->file->bytes);
    if (start < 0 || (uint64_t)start > g->next)
        return FAIL(g->err, SLUICE_E_FORMAT,
                    "the server did not send %s from byte %" PRIu64 ", as it was asked to", g->file->path,
                    g->next);
    g->at = (uint64_t)start;
    g->started = true;
    return SLUICE_OK;
}

static bool take_file_bytes(void *user, const http_reply *reply, span bytes) {
    reading *g = user;
    if (!g->started) g->status = place_reply(g, reply);
    if (g->status != SLUICE_OK) return false;
    const uint64_t start = g->at;
    g->at += bytes.size;
    const uint64_t end = MIN_OF(g->at, g->to);
    if (end > g->next) {
        g->status = g->sink(g->user, g->next, (span){bytes.data + (g->next - start), end - g->next}, g->err);
        g->next = end;
    }
    return g->status == SLUICE_OK && g->at <= g->to;
}

static hub_path file_url(const remote *r, const hub_file *file) {
    char path[3 * MAX_FILE_BYTES + 1] = "", *end = path;
    for (const unsigned char *c = (const unsigned char *)file->path; *c; c++)
        end += sprintf(end, isalnum(*c) || strchr("/-._~", *c) ? "%c" : "%%%02X", *c);
    return path_of("%s/%s/resolve/%s/%s", r->settings.endpoint.text, r->name.repo, file->commit, path);
}

sluice_status remote_read(remote *r, const hub_file *file, uint64_t from, uint64_t to, remote_sink *sink,
                          void *user, sluice_error *err) {
    /* Every request starts at the hub, because the signed address that it redirects to expires. */
    const hub_path url = file_url(r, file);
    reading g = {.file = file, .next = from, .to = to, .sink = sink, .user = user, .err = err};
    for (size_t failures = 0; g.next < to;) {
        const client_request request = {url.text, g.next, MIN_OF(to, g.next + REQUEST_BYTES), take_file_bytes,
                                        &g};
        g.started = false;
        const sluice_status status = client_get(r->client, &request, err);
        TRY(g.status);
        const bool advanced = g.next > request.from;
        if (advanced) failures = 0;
        if (advanced && (status == SLUICE_OK || g.next == to)) continue;
        if (status == SLUICE_OK)
            error_set(err, SLUICE_E_IO, "%s sent nothing new", client_last(r->client)->host);
        TRY(back_off(r, status == SLUICE_OK || client_last(r->client)->transient, &failures, err));
    }
    return SLUICE_OK;
}

/* ---- Listings */

static bool take_text(void *user, const http_reply *reply, span bytes) {
    (void)reply;
    buffer *text = user;
    buffer_append(text, bytes);
    return text->size <= MAX_PAGE_BYTES && !text->failed;
}

static sluice_status get_text(remote *r, const char *url, buffer *text, sluice_error *err) {
    const client_request request = {.url = url, .sink = take_text, .user = text};
    for (size_t failures = 0; client_get(r->client, &request, err) != SLUICE_OK; buffer_truncate(text, 0))
        TRY(back_off(r, client_last(r->client)->transient, &failures, err));
    r->has_answered = true;
    return buffer_status(text, err);
}

static sluice_status not_a_hub(const remote *r, const char *wanted, sluice_error *err) {
    return FAIL(err, SLUICE_E_FORMAT, "%s did not answer with %s of %s; check HF_ENDPOINT, and any proxy",
                client_last(r->client)->host, wanted, r->name.repo);
}

/* Gives NULL for a reply that is not JSON. */
static sluice_status get_json(remote *r, const char *url, json_object **out, sluice_error *err) {
    buffer text = {0};
    *out = NULL;
    sluice_status status = get_text(r, url, &text, err);
    if (status == SLUICE_OK && text.size <= MAX_PAGE_BYTES &&
        json_parse(buffer_span(&text), out, err) == SLUICE_E_MEMORY)
        status = SLUICE_E_MEMORY;
    buffer_free(&text);
    return status;
}

/* Everything else is asked for by commit, so that an upload meanwhile cannot mix two versions' shards. */
static sluice_status find_main(remote *r, char commit[MAX_HASH_BYTES + 1], sluice_error *err) {
    json_object *info;
    TRY(get_json(r, path_of("%s/api/models/%s/revision/main", r->settings.endpoint.text, r->name.repo).text,
                 &info, err));
    const span sha = json_text(json_member(info, "sha")), id = json_text(json_member(info, "id"));
    const bool valid = is_hash(sha);
    if (valid) memcpy(commit, sha.data, sha.size + 1);
    if (id.size == strlen(r->name.repo) && strcasecmp(id.data, r->name.repo) == 0)
        memcpy(r->name.repo, id.data, id.size);
    json_object_put(info);
    return valid ? SLUICE_OK : not_a_hub(r, "the commit", err);
}

static sluice_status add_page(remote *r, json_object *page, const char *commit, sluice_error *err) {
    if (!json_object_is_type(page, json_type_array)) return not_a_hub(r, "the files", err);
    for (size_t i = 0; i < json_length(page); i++) {
        json_object *item = json_object_array_get_idx(page, i), *lfs = json_member(item, "lfs");
        if (!span_equal(json_text(json_member(item, "type")), span_of("file"))) continue;
        json_object *content = lfs ? lfs : item, *size = json_member(content, "size");
        const catalog_entry entry = {
            .path = json_text(json_member(item, "path")),
            .commit = span_of(commit),
            .hash = json_text(json_member(content, "oid")),
            .bytes = json_object_is_type(size, json_type_int) ? json_object_get_int64(size) : -1};
        TRY(catalog_add(&r->catalog, &entry, err));
    }
    return SLUICE_OK;
}

/* `url` is that of the first page, and is used for the rest. */
static sluice_status read_pages(remote *r, buffer *url, const char *commit, sluice_error *err) {
    for (int pages = 0; pages < MAX_PAGES; pages++) {
        json_object *page;
        TRY(buffer_status(url, err));
        TRY(get_json(r, url->data, &page, err));
        const sluice_status status = add_page(r, page, commit, err);
        json_object_put(page);
        const span next = buffer_span(&client_last(r->client)->reply.next_page);
        if (status != SLUICE_OK || next.size == 0) return status;
        buffer_truncate(url, 0);
        buffer_append(url, next);
    }
    return FAIL(err, SLUICE_E_UNSUPPORTED, "the list of files in %s has more than %d pages", r->name.repo,
                MAX_PAGES);
}

static sluice_status list_models(remote *r, sluice_error *err) {
    char commit[MAX_HASH_BYTES + 1];
    TRY(find_main(r, commit, err));
    buffer url = {0};
    buffer_append_string(&url, path_of("%s/api/models/%s/tree/%s?recursive=true", r->settings.endpoint.text,
                                       r->name.repo, commit)
                                   .text);
    const sluice_status status = read_pages(r, &url, commit, err);
    buffer_free(&url);
    TRY(status);
    if (r->catalog.refused)
        r->observer->say("ignoring %zu of the files in %s, for an unsafe name or an impossible size",
                         r->catalog.refused, r->name.repo);
    return catalog_group(&r->catalog, err);
}

/* ---- The model */

static sluice_status discard(void *user, uint64_t offset, span bytes, sluice_error *err) {
    (void)user, (void)offset, (void)bytes, (void)err;
    return SLUICE_OK;
}

static sluice_status check_model(remote *r, const hub_model *model, sluice_error *err) {
    if (!model->whole)
        return FAIL(err, SLUICE_E_FORMAT,
                    "%s does not list each of the %d shards of %.*s once; its upload may not have finished",
                    r->name.repo, model->files->shards, model->files->stem_bytes, model->files->path);
    for (const hub_file *file = model->files; file < model->files + model->count; file++) {
        if (*file->hash) continue;
        /* A gated repository may hide its hashes. Asking for a byte then brings out the real reason. */
        TRY(remote_read(r, file, 0, 1, discard, NULL, err));
        return FAIL(err, SLUICE_E_FORMAT, "%s lists no checksum for %s, so it cannot be verified",
                    r->name.repo, file->path);
    }
    return SLUICE_OK;
}

sluice_status remote_open(remote *r, const hub_name *name, const hub_observer *observer, sluice_error *err) {
    *r = (remote){.name = *name, .observer = observer};
    r->unreachable = settings_offline();
    if (r->unreachable) return FAIL(err, SLUICE_E_IO, "offline mode is on (HF_HUB_OFFLINE)");
    TRY(settings_network(&r->settings, err));
    TRY(client_open(&r->client, &r->settings, observer, err));
    TRY(list_models(r, err));
    if (r->catalog.model_count == 0)
        return FAIL(err, SLUICE_E_ARGUMENT, "%s holds no GGUF model", r->name.repo);
    TRY(catalog_choose(&r->catalog, &r->name, observer, &r->model, err));
    if (r->model) return check_model(r, r->model, err);
    observer->say("the choices are:");
    catalog_show(&r->catalog, r->name.repo, observer);
    return FAIL(err, SLUICE_E_ARGUMENT, "%s has no model %s; give one of the names above", r->name.repo,
                name->quant);
}

sluice_status remote_add_vision(remote *r, sluice_error *err) {
    const hub_model *model = r->model;
    const hub_file *vision = catalog_choose_vision(&r->catalog, model);
    if (!vision) return SLUICE_OK;
    hub_file *files = calloc((size_t)model->count + 1, sizeof *files);
    if (!files) return FAIL(err, SLUICE_E_MEMORY, "no memory to list %d files", model->count + 1);
    memcpy(files, model->files, (size_t)model->count * sizeof *files);
    files[model->count] = *vision;
    r->with_vision = (hub_model){files, model->count + 1, true, model->bytes + vision->bytes};
    r->model = &r->with_vision;
    r->has_vision = true;
    return SLUICE_OK;
}

void remote_close(remote *r) {
    free((hub_file *)r->with_vision.files);
    client_close(r->client);
    catalog_free(&r->catalog);
}

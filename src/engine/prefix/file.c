#include "engine/prefix/file.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define XXH_STATIC_LINKING_ONLY /* for a hash state that needs no allocation */
#include <xxhash.h>

#include "formats/gguf/io.h"

#define MAGIC "SLUICEPX"

typedef struct {
    char magic[8];
    uint32_t format, start, count, zero;
    uint64_t page_bytes, state_bytes;
    node_key parent;
    uint64_t checksum;
} header;

static_assert(sizeof(header) == 64 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "it is stored as it is");

static size_t token_bytes(const prefix_node *p) {
    return p->count * sizeof *p->tokens;
}

uint64_t node_file_bytes(const prefix_node *p) {
    return sizeof(header) + token_bytes(p) + p->page_bytes + p->state_bytes;
}

/* ---- Names */

node_key node_key_after(node_key parent, const void *data, size_t size) {
    uint8_t both[sizeof parent + NODE_TOKENS * sizeof(int32_t)];
    assert(sizeof parent + size <= sizeof both);
    memcpy(both, &parent, sizeof parent);
    memcpy(both + sizeof parent, data, size);
    const XXH128_hash_t hash = XXH3_128bits(both, sizeof parent + size);
    return (node_key){hash.low64, hash.high64};
}

node_name node_name_of(const prefix_node *p) {
    const node_key key = node_key_after(p->parent, p->tokens, token_bytes(p));
    node_name name;
    snprintf(name.text, sizeof name.text, "%08x-%016" PRIx64 "%016" PRIx64 "-%016" PRIx64 "%016" PRIx64 "%s",
             (unsigned)p->start, p->parent.high, p->parent.low, key.high, key.low,
             p->state_bytes ? ".state" : ".pages");
    return name;
}

bool is_node_name(const char *name) {
    const size_t stem = strspn(name, "0123456789abcdef-");
    return stem == sizeof(node_name) - sizeof ".pages" &&
           (strcmp(name + stem, ".pages") == 0 || strcmp(name + stem, ".state") == 0);
}

bool node_name_has_state(const node_name *name) {
    return strstr(name->text, ".state") != NULL;
}

/* ---- Contents */

static header header_of(const prefix_node *p) {
    header h = {.format = NODE_FORMAT,
                .start = (uint32_t)p->start,
                .count = (uint32_t)p->count,
                .page_bytes = p->page_bytes,
                .state_bytes = p->state_bytes,
                .parent = p->parent};
    memcpy(h.magic, MAGIC, sizeof h.magic);
    XXH3_state_t hash = {0};
    XXH3_64bits_reset(&hash);
    XXH3_64bits_update(&hash, &h, offsetof(header, checksum));
    XXH3_64bits_update(&hash, p->tokens, token_bytes(p));
    XXH3_64bits_update(&hash, p->pages, p->page_bytes);
    if (p->state_bytes) XXH3_64bits_update(&hash, p->state, p->state_bytes);
    h.checksum = XXH3_64bits_digest(&hash);
    return h;
}

sluice_status node_write(int fd, const char *name, const prefix_node *p, sluice_error *err) {
    const header h = header_of(p);
    const uint64_t pages_at = sizeof h + token_bytes(p);
    TRY(io_write(fd, name, 0, &h, sizeof h, err));
    TRY(io_write(fd, name, sizeof h, p->tokens, token_bytes(p), err));
    TRY(io_write(fd, name, pages_at, p->pages, p->page_bytes, err));
    return p->state_bytes ? io_write(fd, name, pages_at + p->page_bytes, p->state, p->state_bytes, err)
                          : SLUICE_OK;
}

sluice_status node_read_head(int fd, const char *name, prefix_node *p, sluice_error *err) {
    header h;
    struct stat file;
    if (fstat(fd, &file) != 0 || (uint64_t)file.st_size < sizeof h)
        return FAIL(err, SLUICE_E_FORMAT, "%s is cut short", name);
    TRY(io_read(fd, name, 0, &h, sizeof h, err));
    if (memcmp(h.magic, MAGIC, sizeof h.magic) != 0 || h.format != NODE_FORMAT)
        return FAIL(err, SLUICE_E_FORMAT, "%s is not in format %d", name, NODE_FORMAT);
    const uint64_t size = (uint64_t)file.st_size;
    if (h.start > INT32_MAX || h.count == 0 || h.count > NODE_TOKENS || h.page_bytes > size ||
        h.state_bytes > size)
        return FAIL(err, SLUICE_E_FORMAT, "%s is cut short or damaged", name);
    p->parent = h.parent;
    p->start = (int)h.start;
    p->count = (int)h.count;
    p->page_bytes = h.page_bytes;
    p->state_bytes = h.state_bytes;
    if (node_file_bytes(p) != size)
        return FAIL(err, SLUICE_E_FORMAT, "%s has %" PRIu64 " bytes, not %" PRIu64, name, size,
                    node_file_bytes(p));
    return io_read(fd, name, sizeof h, p->tokens, token_bytes(p), err);
}

sluice_status node_read_body(int fd, const char *name, const prefix_node *p, sluice_error *err) {
    header stored;
    const uint64_t pages_at = sizeof stored + token_bytes(p);
    TRY(io_read(fd, name, 0, &stored, sizeof stored, err));
    TRY(io_read(fd, name, pages_at, p->pages, p->page_bytes, err));
    if (p->state_bytes) TRY(io_read(fd, name, pages_at + p->page_bytes, p->state, p->state_bytes, err));
    const header computed = header_of(p);
    if (memcmp(&stored, &computed, sizeof stored) != 0)
        return FAIL(err, SLUICE_E_FORMAT, "%s fails its checksum", name);
    return SLUICE_OK;
}

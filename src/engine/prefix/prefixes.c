#include "engine/prefix/prefixes.h"

#include "base/arith.h"
#include "engine/prefix/fingerprint.h"
#include "runtime/memory.h"

enum {
    LEAST_SNAPSHOTS = 2, /* or a short request would displace the long conversation */
    MOST_SNAPSHOTS = 64,
    RAM_SHARE = 16, /* snapshots take at most 1/16 of the RAM by default, */
    SPARE_CONTEXTS = 4,
    DEVICE_SHARE = 32 /* and spare pages at most 1/32 of the device's memory */
};

#define MOST_DEFAULT_RAM_BYTES (4 * GIB)

static uint64_t usable_ram_bytes(const sluice_engine_options *options) {
    uint64_t bytes = machine_read_ram("").total_bytes;
    if (options->ram_bytes) bytes = MIN_OF(bytes, options->ram_bytes);
    return options->unified_bytes ? MIN_OF(bytes, options->unified_bytes) : bytes;
}

sluice_status prefixes_prepare(prefixes *p, const sluice_model *file, const sluice_engine_options *options,
                               sluice_error *err) {
    if (!options->prefix_cache && !options->cache_dir) return SLUICE_OK;
    const plan_limits limits = {.exact = options->exact, .drafts = options->draft != SLUICE_DRAFT_OFF};
    const cache_sizes sizes = cache_sizes_of(&file->source->config, &limits);
    const uint64_t state_bytes = sizes.state_bytes;
    p->page_bytes = sizes.page_bytes;
    const uint64_t staging_bytes = options->cache_dir ? prefix_disk_ram_bytes(p->page_bytes) : 0;
    const uint64_t least = staging_bytes + LEAST_SNAPSHOTS * state_bytes;
    uint64_t cap = options->cache_ram_bytes;
    if (cap == 0) cap = MAX_OF(least, MIN_OF(MOST_DEFAULT_RAM_BYTES, usable_ram_bytes(options) / RAM_SHARE));
    if (cap < least)
        return FAIL(
            err, SLUICE_E_MEMORY,
            "the prefix cache needs %.1f MiB of RAM for this model, and is capped at %.1f MiB: raise the cap",
            (double)least / MIB, (double)cap / MIB);
    p->capacity =
        state_bytes ? (int)MIN_OF((cap - staging_bytes) / state_bytes, MOST_SNAPSHOTS) : MAX_PREFIXES;
    p->ram_bytes = staging_bytes + p->capacity * state_bytes;
    return SLUICE_OK;
}

sluice_status prefixes_open_directory(prefixes *p, const sluice_engine_options *options, sluice_error *err) {
    return options->cache_dir ? prefix_disk_open(&p->disk, options, err) : SLUICE_OK;
}

void prefixes_add_limits(const prefixes *p, plan_limits *limits, const plan_machine *machine) {
    if (p->capacity == 0) return;
    uint64_t device_bytes =
        machine->shares_host_memory ? machine->ram.total_bytes : machine->vram_total_bytes;
    if (machine->is_gpu && limits->vram_bytes) device_bytes = MIN_OF(device_bytes, limits->vram_bytes);
    if (limits->unified_bytes) device_bytes = MIN_OF(device_bytes, limits->unified_bytes);
    const int context_pages = CEIL_DIV(limits->context, PAGE_TOKENS);
    const uint64_t affordable = device_bytes / DEVICE_SHARE / MAX_OF(p->page_bytes, 1);
    /* To resume inside a page, a sequence holds it and its copy for a moment. */
    limits->pages++;
    limits->spare_pages += MAX_OF((int)MIN_OF(affordable, (uint64_t)SPARE_CONTEXTS * context_pages) - 1, 0);
    /* Each entry also lists its tokens and its pages. */
    limits->host_reserve_bytes +=
        p->ram_bytes + (uint64_t)p->capacity * (limits->context + context_pages) * sizeof(int32_t);
}

sluice_status prefixes_open(prefixes *p, sequence *s, sluice_error *err) {
    if (p->capacity == 0) return SLUICE_OK;
    p->interval = s->stage->plan.limits.step_rows;
    p->least_gap = CEIL_DIV(s->stage->plan.limits.step_rows, 4);
    TRY(prefix_cache_open(&p->cache, s->stage, s->pool, p->capacity, err));
    if (!p->disk) return SLUICE_OK;
    node_key key;
    TRY(fingerprint(&key, s, err));
    return prefix_disk_attach(p->disk, p->cache, key, err);
}

void prefixes_close(prefixes *p) {
    prefix_disk_close(p->disk);
    prefix_cache_close(p->cache);
    *p = (prefixes){0};
}

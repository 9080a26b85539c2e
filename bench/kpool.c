/* kpool.c - should Flash's indexer select on the device or on the host? Times both for one decode row,
 * checks that they choose the same tokens, and prints a Markdown table.
 *
 * The host is given every advantage: it keeps its own copy of the keys, in the layout that suits it and at
 * no charge, and its workers never sleep. Runs follow each other with no wait but those that they need. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/arith.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/thread_pool.h"
#include "kpool_host.h"
#include "ops/backend.h"
#include "ops/rank.h"
#include "ops/scratch.h"

enum { LAYERS = 11, LEAST_TOKENS = 4096, BATCHES = 5, MOST_RUNS = 1000, EXIT_USAGE = 2 };
enum { ON_DEVICE, ON_HOST, COPIES_ONLY, METHODS };

static const int LENGTHS[] = {LEAST_TOKENS, 32768, 131072, MOST_TOKENS};

/* A GPU rounds the query to 11 bits, so pools this close to the cut may swap: a share of the scores' range.
 */
static const float SWAP_MARGIN = 1e-3f;

static const char usage[] = "usage: %s [TOKENS [RUNS]]\n"
                            "  TOKENS  skip longer contexts; from 4096 to 1048576, which is the default\n"
                            "  RUNS    runs in each timed batch; from 1 to 1000, by default 10\n";

/* All but the keys. There is one on the device, and one in pinned host memory. */
typedef struct {
    index_query query[LAYERS];
    int32_t selection[METHODS][LAYERS][TOP_TOKENS + INDEX_POOL];
    int32_t page_table[MOST_TOKENS / PAGE_TOKENS];
    step_segment segment;
    step_row row;
    int32_t faults;
} arrays;

typedef struct {
    int most_tokens, runs;
    backend *be;
    thread_pool *threads;
    host_selector *selector;
    arrays *host, *device;
    uint64_t layer_keys;   /* values in one layer's cache */
    uint16_t *device_keys; /* [LAYERS][pools][INDEX_DIM] */
    key_tile *host_keys;   /* [LAYERS][pools / TILE_POOLS] */
    uint16_t *staged_keys; /* one layer, on its way to the device */

    /* The case in hand. A shorter context is the start of the longest. */
    int tokens, layers;
    double seconds[METHODS];
    sluice_status status;
    sluice_error err;
} bench;

/* ---- Setting up */

static key_tile *host_keys_of(const bench *b, int layer) {
    return b->host_keys + layer * b->layer_keys / INDEX_DIM / TILE_POOLS;
}

/* Huge pages spare the host its TLB misses. The memory is zeroed, and lasts until the process ends. */
static void *map_host(uint64_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

typedef struct {
    const bench *bench;
    int layer;
} key_job;

static void invent_tile(void *context, int64_t tile, int worker) {
    (void)worker;
    const key_job *job = context;
    key_tile *mirror = host_keys_of(job->bench, job->layer) + tile;
    uint16_t *staged = job->bench->staged_keys + tile * TILE_POOLS * INDEX_DIM;
    uint64_t seed = random_at(job->layer, tile);
    for (int p = 0; p < TILE_POOLS; p++)
        for (int c = 0; c < INDEX_DIM; c++) /* either sign, from 1/8 to 2 */
            *staged++ = mirror->key[c][p] = (uint16_t)((random_next(&seed) & 0x8fffu) | 0x3000u);
}

static sluice_status invent_inputs(bench *b) {
    backend *be = b->be;
    uint64_t seed = LAYERS;
    for (int layer = 0; layer < LAYERS; layer++) {
        index_query *query = &b->host->query[layer];
        for (int h = 0; h < INDEX_HEADS; h++) {
            query->head_weights[h] = random_signed(&seed);
            for (int c = 0; c < INDEX_DIM; c++) query->q[h][c] = random_signed(&seed);
        }
        thread_pool_run(b->threads, b->most_tokens / INDEX_POOL / TILE_POOLS, invent_tile,
                        &(key_job){b, layer});
        device_copy(be->device, STREAM_COMPUTE, b->device_keys + layer * b->layer_keys, b->staged_keys,
                    b->layer_keys * sizeof(uint16_t));
        TRY(device_synchronize(be->device, STREAM_COMPUTE, &b->err));
    }
    for (int page = 0; page < MOST_TOKENS / PAGE_TOKENS; page++) b->host->page_table[page] = page;
    return SLUICE_OK;
}

static sluice_status open_bench(bench *b) {
    TRY(backend_open_cuda(&b->be, &b->err));
    TRY(thread_pool_open(&b->threads, 0, &b->err));
    b->layer_keys = (uint64_t)(b->most_tokens / INDEX_POOL / TILE_POOLS) * TILE_POOLS * INDEX_DIM;
    const uint64_t layer_bytes = b->layer_keys * sizeof(uint16_t);
    const uint64_t pinned_bytes = ROUND_UP(sizeof(arrays), 2 * MIB);
    b->selector = map_host(sizeof *b->selector);
    b->host_keys = map_host(LAYERS * layer_bytes);
    b->staged_keys = map_host(layer_bytes);
    arrays *host = map_host(pinned_bytes);
    if (!b->selector || !b->host_keys || !b->staged_keys || !host)
        return FAIL(&b->err, SLUICE_E_MEMORY, "no RAM for the keys of %d tokens: ask for fewer",
                    b->most_tokens);
    b->selector->threads = thread_pool_size(b->threads);

    backend *be = b->be;
    TRY(device_pin(be->device, host, pinned_bytes, &b->err));
    b->host = host;
    be->scratch_bytes = indexer_topk_scratch_bytes(1, b->most_tokens, INDEX_POOL);
    TRY(device_allocate(be->device, be->scratch_bytes, &be->scratch, &b->err));
    TRY(device_allocate(be->device, sizeof(arrays), (void **)&b->device, &b->err));
    TRY(device_allocate(be->device, LAYERS * layer_bytes, (void **)&b->device_keys, &b->err));
    return invent_inputs(b);
}

static void close_bench(bench *b) {
    backend *be = b->be;
    if (b->threads) thread_pool_close(b->threads);
    if (!be) return;
    if (b->device_keys) device_release(be->device, b->device_keys);
    if (b->device) device_release(be->device, b->device);
    if (be->scratch) device_release(be->device, be->scratch);
    if (b->host) device_unpin(be->device, b->host);
    backend_close(be);
}

/* ---- The rivals */

static void device_program(void *context) {
    const bench *b = context;
    arrays *d = b->device;
    const step s = {.decode = true,
                    .rows = 1,
                    .segments = 1,
                    .max_length = b->tokens,
                    .segment = &d->segment,
                    .row = &d->row,
                    .page_table = d->page_table,
                    .pages_per_sequence = MOST_TOKENS / PAGE_TOKENS,
                    .faults = &d->faults};
    for (int layer = 0; layer < b->layers; layer++) {
        const indexer_topk_op op = {.heads = INDEX_HEADS,
                                    .q = d->query[layer].q[0],
                                    .head_weights = d->query[layer].head_weights,
                                    .keys = {b->device_keys + layer * b->layer_keys, QUANT_F16, INDEX_POOL},
                                    .top_tokens = TOP_TOKENS,
                                    .selection = d->selection[ON_DEVICE][layer]};
        b->be->ops->indexer_topk(b->be, &s, &op);
    }
}

/* A layer's query depends on the layer before, so each needs its own round trip. */
static sluice_status visit_host(bench *b, int method, int layer) {
    backend *be = b->be;
    index_query *query = &b->host->query[layer];
    int32_t *selection = b->host->selection[method][layer];
    device_copy(be->device, STREAM_COMPUTE, query, &b->device->query[layer], sizeof *query);
    TRY(device_synchronize(be->device, STREAM_COMPUTE, &b->err));
    if (method == ON_HOST)
        host_select(b->selector, query, host_keys_of(b, layer), b->tokens / INDEX_POOL, selection);
    device_copy(be->device, STREAM_COMPUTE, b->device->selection[method][layer], selection,
                TOP_TOKENS * sizeof *selection);
    return SLUICE_OK;
}

static sluice_status run_batch(bench *b, int method, int runs) {
    for (int run = 0; run < runs; run++) {
        if (method == ON_DEVICE)
            device_run_graph(b->be->device, (uint64_t)b->tokens + b->layers, device_program, b);
        else
            for (int layer = 0; layer < b->layers; layer++) TRY(visit_host(b, method, layer));
    }
    return device_synchronize(b->be->device, STREAM_COMPUTE, &b->err);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static sluice_status time_method(bench *b, int method) {
    double seconds[BATCHES];
    TRY(run_batch(b, method, b->runs)); /* records the program, and warms caches and clocks */
    for (int batch = 0; batch < BATCHES; batch++) {
        const double start = clock_seconds();
        TRY(run_batch(b, method, b->runs));
        seconds[batch] = (clock_seconds() - start) / b->runs;
    }
    qsort(seconds, BATCHES, sizeof *seconds, compare_doubles);
    b->seconds[method] = seconds[BATCHES / 2];
    return SLUICE_OK;
}

/* ---- Checking */

/* Steps over pool `p` if it is next in a selection. */
static bool take_pool(const int32_t *selection, int *taken, int p) {
    for (int i = 0; i < INDEX_POOL; i++)
        if (*taken + i >= TOP_TOKENS || selection[*taken + i] != p * INDEX_POOL + i) return false;
    *taken += INDEX_POOL;
    return true;
}

static sluice_status compare_layer(bench *b, int layer) {
    const int pools = b->tokens / INDEX_POOL;
    const uint32_t *ranks = b->selector->ranks;
    int32_t again[TOP_TOKENS];
    host_select(b->selector, &b->host->query[layer], host_keys_of(b, layer), pools, again); /* for `ranks` */
    float cut = INFINITY, least = INFINITY, most = -INFINITY;
    for (int i = 0; i < TOP_TOKENS; i++) cut = fminf(cut, rank_value(ranks[again[i] / INDEX_POOL]));
    for (int p = 0; p < pools; p++) {
        least = fminf(least, rank_value(ranks[p]));
        most = fmaxf(most, rank_value(ranks[p]));
    }
    int by_device = 0, by_host = 0;
    for (int p = 0; p < pools; p++) {
        const bool device = take_pool(b->host->selection[ON_DEVICE][layer], &by_device, p);
        const bool host = take_pool(b->host->selection[ON_HOST][layer], &by_host, p);
        if (device != host && fabsf(rank_value(ranks[p]) - cut) > SWAP_MARGIN * (most - least))
            return FAIL(&b->err, SLUICE_E_DEVICE,
                        "%d tokens, layer %d: only the %s took pool %d, which scores %g; the cut is at %g",
                        b->tokens, layer, device ? "device" : "host", p, rank_value(ranks[p]), cut);
    }
    if (by_device == TOP_TOKENS && by_host == TOP_TOKENS) return SLUICE_OK;
    return FAIL(&b->err, SLUICE_E_DEVICE,
                "%d tokens, layer %d: the device took %d tokens and the host %d, not %d", b->tokens, layer,
                by_device, by_host, TOP_TOKENS);
}

/* ---- The table */

static sluice_status measure_case(bench *b) {
    backend *be = b->be;
    b->host->row = (step_row){.position = b->tokens - 1};
    b->host->segment = (step_segment){.start = b->tokens - 1, .count = 1};
    memset(b->host->selection, -1, sizeof b->host->selection);
    device_copy(be->device, STREAM_COMPUTE, b->device, b->host, sizeof(arrays));
    for (int method = 0; method < METHODS; method++) TRY(time_method(b, method));

    device_copy(be->device, STREAM_COMPUTE, b->host, b->device, sizeof(arrays));
    TRY(device_synchronize(be->device, STREAM_COMPUTE, &b->err));
    for (int layer = 0; layer < b->layers; layer++) TRY(compare_layer(b, layer));
    printf("| %d | %d | %.1f | %.1f | %.1f | %.1f |\n", b->tokens, b->layers, 1e6 * b->seconds[ON_DEVICE],
           1e6 * b->seconds[ON_HOST], 1e6 * b->seconds[COPIES_ONLY],
           b->seconds[ON_HOST] / b->seconds[ON_DEVICE]);
    return SLUICE_OK;
}

static sluice_status print_table(bench *b) {
    printf("%s against %d host threads: the median of %d batches of %d runs.\n\n", b->be->device->name,
           b->selector->threads, BATCHES, b->runs);
    puts("| Tokens | Layers | Device, µs | Host, µs | Its copies alone, µs | Host / device |");
    puts("|--:|--:|--:|--:|--:|--:|");
    for (size_t i = 0; i < sizeof LENGTHS / sizeof *LENGTHS && LENGTHS[i] <= b->most_tokens; i++) {
        b->tokens = LENGTHS[i];
        b->layers = 1;
        TRY(measure_case(b));
        b->layers = LAYERS;
        TRY(measure_case(b));
    }
    puts("\nBoth selected the same tokens, but for swaps within rounding.");
    return SLUICE_OK;
}

/* No item ends before worker 0's does, so each thread of the pool gets exactly one. */
static void play_part(void *context, int64_t item, int worker) {
    (void)item;
    bench *b = context;
    if (worker == 0) {
        b->status = print_table(b);
        host_dismiss(b->selector);
    } else {
        host_work(b->selector, worker);
    }
}

static bool read_count(const char *text, int least, int most, int *out) {
    char *end;
    const long value = strtol(text, &end, 10);
    *out = (int)value;
    return *end == '\0' && value >= least && value <= most;
}

int main(int argc, char **argv) {
    bench b = {.most_tokens = MOST_TOKENS, .runs = 10};
    if (argc > 3 || (argc > 1 && !read_count(argv[1], LEAST_TOKENS, MOST_TOKENS, &b.most_tokens)) ||
        (argc > 2 && !read_count(argv[2], 1, MOST_RUNS, &b.runs))) {
        fprintf(stderr, usage, argv[0]);
        return EXIT_USAGE;
    }
    b.status = open_bench(&b);
    if (b.status == SLUICE_OK) thread_pool_run(b.threads, thread_pool_size(b.threads), play_part, &b);
    if (b.status != SLUICE_OK) fprintf(stderr, "kpool: %s\n", b.err.message);
    close_bench(&b);
    return b.status == SLUICE_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

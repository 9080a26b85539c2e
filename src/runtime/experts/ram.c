#include "runtime/experts/ram.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/arith.h"
#include "base/huge_pages.h"
#include "base/thread_pool.h"

static int slots_per_piece(const directory *d, int class_index) {
    return (int)CEIL_DIV(GIB, d->layout->class_of[class_index].record_bytes);
}

static sluice_status map_piece(ram_tier *ram, slot *slots, int count, uint64_t record_bytes,
                               sluice_error *err) {
    uint64_t bytes = count * record_bytes;
    uint8_t *data = huge_pages_map(&bytes);
    if (!data)
        return FAIL(err, SLUICE_E_MEMORY,
                    "cannot allocate another %.2f GiB of RAM for experts: %s; lower --ram", in_gib(bytes),
                    strerror(errno));
    ram->piece[ram->pieces++] = (ram_piece){data, bytes, false};
    for (int i = 0; i < count; i++) slots[i].record = data + i * record_bytes;
    return SLUICE_OK;
}

static void touch_piece(void *context, int64_t index, int worker) {
    (void)worker;
    const ram_piece *piece = &((const ram_tier *)context)->piece[index];
    volatile uint8_t *data = piece->data;
    for (uint64_t at = 0; at < piece->bytes; at += DISK_BLOCK_BYTES) data[at] = 0;
}

sluice_status ram_open(ram_tier *ram, directory *d, backend *be, int threads, sluice_error *err) {
    *ram = (ram_tier){0};
    int pieces = 0;
    for (int c = 0; c < d->layout->classes; c++)
        pieces += CEIL_DIV(directory_shelf(d, c, TIER_RAM)->count, slots_per_piece(d, c));
    if (pieces == 0) return SLUICE_OK;
    ram->piece = calloc(pieces, sizeof *ram->piece);
    if (!ram->piece)
        return FAIL(err, SLUICE_E_MEMORY, "out of memory for a list of %d pieces of RAM", pieces);

    for (int c = 0; c < d->layout->classes; c++) {
        const shelf *s = directory_shelf(d, c, TIER_RAM);
        const int most = slots_per_piece(d, c);
        for (int first = 0; first < s->count; first += most)
            TRY(map_piece(ram, s->slot + first, MIN_OF(most, s->count - first),
                          d->layout->class_of[c].record_bytes, err));
    }

    thread_pool *workers;
    TRY(thread_pool_open(&workers, threads, err));
    thread_pool_run(workers, ram->pieces, touch_piece, ram);
    thread_pool_close(workers);
    for (ram_piece *p = ram->piece; p < ram->piece + ram->pieces; p++) {
        p->pinned = device_pin(be->device, p->data, p->bytes, NULL) == SLUICE_OK;
        if (!p->pinned) ram->unpinned_bytes += p->bytes;
    }
    return SLUICE_OK;
}

void ram_close(ram_tier *ram, backend *be) {
    for (int i = 0; i < ram->pieces; i++) {
        if (ram->piece[i].pinned) device_unpin(be->device, ram->piece[i].data);
        munmap(ram->piece[i].data, ram->piece[i].bytes);
    }
    free(ram->piece);
    *ram = (ram_tier){0};
}

bool ram_holds(const ram_tier *ram, const void *address, uint64_t bytes) {
    const uintptr_t at = (uintptr_t)address;
    for (int i = 0; i < ram->pieces; i++) {
        const uintptr_t start = (uintptr_t)ram->piece[i].data;
        if (at >= start && at + bytes <= start + ram->piece[i].bytes) return true;
    }
    return false;
}

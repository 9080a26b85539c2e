#include "device/host_buffer.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/arith.h"
#include "base/huge_pages.h"

sluice_status host_buffer_map(host_buffer *b, uint64_t bytes, sluice_error *err) {
    *b = (host_buffer){0};
    void *data = huge_pages_map(&bytes);
    if (!data)
        return FAIL(err, SLUICE_E_MEMORY, "cannot allocate %.3f GiB of RAM: %s", in_gib(bytes),
                    strerror(errno));
    *b = (host_buffer){data, bytes, BUFFER_MAPPED};
    return SLUICE_OK;
}

void host_buffer_pin(host_buffer *b, device_context *dev) {
    b->state = device_pin(dev, b->data, b->bytes, NULL) == SLUICE_OK ? BUFFER_PINNED : BUFFER_PAGEABLE;
    if (b->state == BUFFER_PAGEABLE) dev->unpinned_bytes += b->bytes;
}

sluice_status host_buffer_open(host_buffer *b, device_context *dev, uint64_t bytes, sluice_error *err) {
    TRY(host_buffer_map(b, bytes, err));
    host_buffer_pin(b, dev);
    return SLUICE_OK;
}

void host_buffer_copy(const host_buffer *b, device_context *dev, const device_piece *pieces, int count) {
    if (b->state == BUFFER_PINNED && dev->addresses_pinned_memory) {
        dev->call->copy_pieces(dev, pieces, count);
        return;
    }
    for (const device_piece *p = pieces; p < pieces + count; p++)
        device_copy(dev, STREAM_COMPUTE, p->to, p->from, p->bytes);
}

void host_buffer_close(host_buffer *b, device_context *dev) {
    if (!b->data) return;
    if (b->state == BUFFER_PINNED) device_unpin(dev, b->data);
    if (b->state == BUFFER_PAGEABLE) dev->unpinned_bytes -= b->bytes;
    munmap(b->data, b->bytes);
    *b = (host_buffer){0};
}

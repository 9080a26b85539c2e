/* host_buffer.h - host memory for copies to and from a device. It is pinned if the driver allows, which
 * under WSL2 or `ulimit -l` it may not. Copies then block the host and are slower, but give the same result.
 */
#ifndef SLUICE_DEVICE_HOST_BUFFER_H
#define SLUICE_DEVICE_HOST_BUFFER_H

#include "device/device.h"

typedef struct {
    uint8_t *data; /* page-aligned, and zero at first */
    uint64_t bytes;
    enum { BUFFER_MAPPED, BUFFER_PINNED, BUFFER_PAGEABLE } state;
} host_buffer;

sluice_status host_buffer_open(host_buffer *b, device_context *dev, uint64_t bytes, sluice_error *err);

/* The same in two halves, between which the caller may touch the pages. */
sluice_status host_buffer_map(host_buffer *b, uint64_t bytes, sluice_error *err);
void host_buffer_pin(host_buffer *b, device_context *dev);

/* Small copies on the compute stream, each between the device and this buffer. They cost about as much as
 * one. */
void host_buffer_copy(const host_buffer *b, device_context *dev, const device_piece *pieces, int count);

/* Safe on a buffer that is all zeros or failed to open. No copy may still be using it. */
void host_buffer_close(host_buffer *b, device_context *dev);

#endif

/* pieces.cu - several small copies between the GPU and pinned memory, by one kernel.
 *
 * Each would otherwise cost the host a call, and the stream some 5 us for handing over to a copy engine and
 * back. There it would also queue behind the experts that are being uploaded. */
#include "device/cuda/device.cuh"

enum { THREADS = 256, BLOCK_BYTES = 4 << 10, MOST_BLOCKS = 256, MOST_PIECES = 64 };

struct piece_list {
    device_piece piece[MOST_PIECES];
};

template <typename Unit>
DEVICE void copy_units(const device_piece &p) {
    for (uint64_t i = blockIdx.x * THREADS + threadIdx.x; i < p.bytes / sizeof(Unit);
         i += gridDim.x * THREADS)
        ((Unit *)p.to)[i] = ((const Unit *)p.from)[i];
}

static __global__ void __launch_bounds__(THREADS) copy_pieces_kernel(KERNEL_PARAMETERS(piece_list)) {
    const device_piece p = a.piece[blockIdx.y];
    begin_kernel(stamp);
    ((uintptr_t)p.to | (uintptr_t)p.from | p.bytes) % sizeof(uint4) == 0 ? copy_units<uint4>(p)
                                                                         : copy_units<uint32_t>(p);
}

void cuda_copy_pieces(cuda_device *gpu, const device_piece *pieces, int count) {
    for (int first = 0; first < count; first += MOST_PIECES) {
        const int taken = MIN_OF(count - first, (int)MOST_PIECES);
        piece_list list = {};
        uint64_t largest = 1;
        for (int i = 0; i < taken; i++) {
            list.piece[i] = pieces[first + i];
            largest = MAX_OF(largest, list.piece[i].bytes);
        }
        const int blocks = (int)MIN_OF(CEIL_DIV(largest, BLOCK_BYTES), (uint64_t)MOST_BLOCKS / taken);
        launch(gpu, copy_pieces_kernel, {dim3(blocks, taken), THREADS, 0}, list);
    }
}

/* Turns matrices from the file's layout into the device's (layout.cuh), or back, where they lie.
 *
 * A block takes a band at a time, and sets it aside in scratch memory. Each warp then converts tiles: the
 * file's side of one is in shared memory, the device's in registers, and bits move between the two as the
 * format's describe() lists them. */
#include "ops/cuda/blocks.cuh"
#include "ops/cuda/collective.cuh"

enum {
    WARPS = 16,
    THREADS = WARPS * WARP,
    BLOCKS_PER_MULTIPROCESSOR = 2,
    /* Of a row's span in shared memory: an odd number of words, and room for the one that follows a field. */
    ROW_WORDS = span_bytes(QUANT_Q8_0) / 4 + 1
};

struct repack_args {
    repack_op op;
    int first_band[MAX_REPACKS + 1]; /* of each matrix, counted through all */
    uint8_t *scratch;
    int64_t scratch_stride;
};

/* Moves bits between a block of the file, which begins at bit `start` of `file`, and a lane's words. */
template <bool UNDO, int WORDS>
struct bit_mover {
    uint32_t (&word)[WORDS];
    uint32_t *file;
    uint32_t start;

    MEMBER void move(int at, int file_bit, uint32_t mask) {
        uint32_t *place = file + (start + file_bit) / 32;
        const uint32_t shift = (start + file_bit) % 32;
        if (UNDO) {
            const uint32_t value = word[at / 32] >> at % 32 & mask, beyond = __funnelshift_l(value, 0, shift);
            atomicOr(place, value << shift);
            if (mask > 1 && beyond) atomicOr(place + 1, beyond);
        } else {
            word[at / 32] |= (__funnelshift_r(place[0], mask > 1 ? place[1] : 0, shift) & mask) << at % 32;
        }
    }

    MEMBER void bits(int at, int file_bit, int width) {
        const int fitting = MIN_OF(width, 32 - at % 32);
        move(at, file_bit, (1u << fitting) - 1);
        if (fitting < width) move(at + fitting, file_bit + fitting, (1u << (width - fitting)) - 1);
    }

    MEMBER void bytes(int at, int file_bit, int width) {
        move(at, file_bit, ((1u << width) - 1) * 0x01010101);
    }
};

/* One set of planes. `spans` holds the file's side. */
template <quant_type TYPE, bool UNDO>
DEVICE void convert_planes(uint8_t *tile, uint32_t *spans, int own_half) {
    typedef lane_bits<TYPE> lane;
    const int g = lane_id() / 4, t = lane_id() % 4;
    lane bits = {};
    if (UNDO) bits.load(tile, lane_id(), own_half);
#pragma unroll
    for (int i = 0; i < lane::WORDS; i++)
        if (UNDO && group<TYPE>::PARITY_WORDS >> i & 1)
            bits.word[i] = signs_of(bits.word[i]) << 4 | (bits.word[i] & 15);
#pragma unroll
    for (int place = 0; place < (lane::SHORT ? 2 : 4); place++) {
        const int h = place / 2, r = place % 2;
        bit_mover<UNDO, lane::WORDS> mover = {bits.word, spans + (g + 8 * r) * ROW_WORDS,
                                              lane::SHORT ? (2u * t + own_half) * span_bytes(TYPE) : 0};
        group<TYPE>::describe(mover, h, r, 2 * t + h);
    }
#pragma unroll
    for (int i = 0; i < lane::WORDS; i++)
        if (!UNDO && group<TYPE>::PARITY_WORDS >> i & 1) bits.word[i] = running_parities(bits.word[i]);
    if (!UNDO) bits.store(tile, lane_id(), own_half);
}

/* Between a span of 16 rows in global memory and in shared memory. Neighbouring lanes take neighbouring
 * units, of which a whole span has UNITS in a row. */
template <typename Unit, int UNITS, bool TO_GLOBAL>
DEVICE void copy_spans(uint32_t *spans, uint8_t *first_row, int row_bytes, int bytes) {
#pragma unroll 10
    for (int first = 0; first < TILE_ROWS * UNITS; first += WARP) {
        const uint32_t i = first + lane_id(), row = i / UNITS, at = i % UNITS * sizeof(Unit);
        Unit *shared = (Unit *)((uint8_t *)(spans + row * ROW_WORDS) + at),
             *global = (Unit *)(first_row + (row * row_bytes + at));
        if (row < TILE_ROWS && (int)at < bytes) TO_GLOBAL ? *global = *shared : *shared = *global;
    }
}

template <quant_type TYPE, bool UNDO>
DEVICE void convert_band(uint8_t *band, uint8_t *aside, int cols) {
    typedef std::conditional_t<TYPE == QUANT_MXFP4, uint8_t, uint16_t> unit; /* that blocks are aligned to */
    constexpr int UNITS = span_bytes(TYPE) / sizeof(unit);
    uint32_t *spans = (uint32_t *)dynamic_shared() + warp_id() * TILE_ROWS * ROW_WORDS;
    const int row_bytes = (int)(band_bytes(TYPE, cols) / TILE_ROWS);
    for (int span = warp_id(); span * SPAN_COLS < cols; span += WARPS) {
        const int at = span * span_bytes(TYPE), bytes = min(row_bytes - at, span_bytes(TYPE));
        if (UNDO)
            for (int i = lane_id(); i < TILE_ROWS * ROW_WORDS; i += WARP) spans[i] = 0;
        else
            copy_spans<unit, UNITS, false>(spans, aside + at, row_bytes, bytes);
        __syncwarp();
#pragma unroll 1
        for (int h = 0; h < (has_short_blocks(TYPE) ? 2 : 1); h++)
            if (span * SPAN_COLS + lane_id() % 4 * QUARTER_COLS + h * GROUP_COLS < cols)
                convert_planes<TYPE, UNDO>((UNDO ? aside : band) + span * tile_bytes(TYPE), spans, h);
        __syncwarp();
        if (UNDO) copy_spans<unit, UNITS, true>(spans, band + at, row_bytes, bytes);
        __syncwarp();
    }
}

template <bool UNDO>
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    repack_kernel(KERNEL_PARAMETERS(repack_args)) {
    begin_kernel(stamp);
    uint8_t *aside = a.scratch + blockIdx.x * a.scratch_stride;
    for (int m = 0, index = blockIdx.x; index < a.first_band[a.op.count]; index += gridDim.x) {
        while (index >= a.first_band[m + 1]) m++;
        const matrix &w = a.op.w[m];
        const int64_t bytes = band_bytes(w.type, w.cols);
        uint8_t *band = (uint8_t *)w.data + (index - a.first_band[m]) * bytes;
        for (int i = threadIdx.x; i < bytes / 16; i += THREADS)
            ((uint4 *)aside)[i] = ((const uint4 *)band)[i];
        __syncthreads();
        visit_type(w.type, [&](auto type) {
            constexpr quant_type TYPE = decltype(type)::value;
            if constexpr (!is_float_type(TYPE)) convert_band<TYPE, UNDO>(band, aside, w.cols);
        });
        __syncthreads();
    }
}

void cuda_repack(backend *be, const step *, const repack_op *op) {
    cuda_backend *cuda = cuda_of(be);
    repack_args a = {*op, {}, (uint8_t *)be->scratch, 0};
    for (int m = 0; m < op->count; m++) {
        const matrix &w = op->w[m];
        a.first_band[m + 1] = a.first_band[m] + (is_float_type(w.type) ? 0 : CEIL_DIV(w.rows, TILE_ROWS));
        a.scratch_stride = MAX_OF(a.scratch_stride, band_bytes(w.type, w.cols));
    }
    const int bands = MIN_OF(a.first_band[op->count], BLOCKS_PER_MULTIPROCESSOR * cuda->gpu->multiprocessors);
    if (bands == 0) return;
    const int blocks = (int)MIN_OF((uint64_t)bands, be->scratch_bytes / a.scratch_stride);
    assert(blocks > 0);
    launch(cuda, op->undo ? repack_kernel<true> : repack_kernel<false>,
           {dim3(blocks), THREADS, WARPS * TILE_ROWS * ROW_WORDS * (int)sizeof(uint32_t)}, a);
    cuda->gpu->weights_are_changing = true;
}

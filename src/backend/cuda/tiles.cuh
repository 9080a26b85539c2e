/* tiles.cuh - how a warp brings one span of 16 matrix rows into shared memory, and finds its weights there.
 *
 * Weights keep the file's layout, so a span may begin at any even address. It is copied as the aligned
 * 16-byte pieces that cover it, and lies at the same offset from a 16-byte boundary afterwards.
 *
 * A tensor-core product does not care which column is which, as long as both sides agree. So lane
 * (g, t) takes the columns that are cheapest for it to decode, groups 2t and 2t + 1 of rows g and g + 8,
 * and the activations are arranged to match. */
#ifndef SLUICE_BACKEND_CUDA_TILES_CUH
#define SLUICE_BACKEND_CUDA_TILES_CUH

#include "backend/cuda/blocks.cuh"
#include "backend/cuda/collective.cuh"

enum { TILE_ROWS = 16 };

constexpr __host__ __device__ bool has_aligned_blocks(quant_type type) {
    return type == QUANT_Q4_K || type == QUANT_Q5_K;
}

constexpr __host__ __device__ int span_pieces(quant_type type) {
    return CEIL_DIV(span_bytes(type) + (has_aligned_blocks(type) ? 0 : 14), 16);
}

/* An odd number of pieces, so that the eight rows which a warp reads together fall in different banks.
 * There is room for the word that read_words() may touch after a span. */
constexpr __host__ __device__ int tile_pitch(quant_type type) {
    return is_float_type(type)
               ? 0
               : (CEIL_DIV(span_bytes(type) + (has_aligned_blocks(type) ? 0 : 18), 16) | 1) * 16;
}

constexpr __host__ __device__ int tile_bytes(quant_type type) {
    return TILE_ROWS * tile_pitch(type);
}

/* Starts copying the type's codebook. Every thread of the block calls. */
DEVICE void fetch_codebook(uint8_t *shared, const codebooks *books, codebook_extent book) {
    for (int at = 16 * threadIdx.x; at < book.bytes; at += 16 * blockDim.x)
        async_copy(shared + at, (const uint8_t *)books + book.offset + at, 16);
}

/* Rows past the matrix's end repeat its last row, and columns past a row's end decode as finite values,
 * to be multiplied by zeros. */
template <quant_type TYPE>
struct tiled_matrix {
    static constexpr int SPAN_BYTES = span_bytes(TYPE), PITCH = tile_pitch(TYPE), PIECES = span_pieces(TYPE);
    static constexpr bool IN_PLACE = is_float_type(TYPE);

    const uint8_t *data;
    int rows, cols, row_bytes;

    __device__ __forceinline__ tiled_matrix(const void *start, int row_count, int col_count)
        : data((const uint8_t *)start), rows(row_count), cols(col_count),
          row_bytes(col_count / GROUP_COLS * SPAN_BYTES / 8) {}

    __device__ __forceinline__ const uint8_t *span_at(int row, int span) const {
        return data + (int64_t)min(row, rows - 1) * row_bytes + span * SPAN_BYTES;
    }

    /* Copies piece `piece` of `count` rows, `step` rows apart, that are all aligned alike. */
    __device__ __forceinline__ void fetch_pieces(uint8_t *tile, int first_row, int span, int row, int piece,
                                                 int count, int step) const {
        const uint8_t *start = span_at(first_row + row, span);
        const int skipped = (int)((uintptr_t)start % 16) - 16 * piece;
        const int valid = min(max(min(SPAN_BYTES, row_bytes - span * SPAN_BYTES) + skipped, 0), 16);
        const uint8_t *from = start - skipped;
#pragma unroll
        for (int i = 0; i < count; i++, from += step * row_bytes)
            async_copy(tile + (row + i * step) * PITCH + 16 * piece, from, valid);
    }

    /* Starts the copy of a tile. Every lane of the warp calls. */
    __device__ __forceinline__ void fetch(uint8_t *tile, int first_row, int span) const {
        if (IN_PLACE) return;
        const int lane = lane_id();
        if (row_bytes % 16 == 0 && first_row + TILE_ROWS <= rows) {
            constexpr int LANES = PIECES <= 8 ? 8 : 16, ROWS = WARP / LANES; /* along a row, and at a time */
            if (lane % LANES < PIECES)
                fetch_pieces(tile, first_row, span, lane / LANES, lane % LANES, TILE_ROWS / ROWS, ROWS);
            if (PIECES > LANES) fetch_pieces(tile, first_row, span, lane / 2, LANES + lane % 2, 1, 0);
        } else {
#pragma unroll 1
            for (int piece = lane % 2; piece < PIECES; piece += 2)
                fetch_pieces(tile, first_row, span, lane / 2, piece, 1, 0);
        }
    }

    /* This lane's group `h` of row `row` of a tile that has arrived. */
    __device__ __forceinline__ group<TYPE> group_of(const uint8_t *tile, int first_row, int span, int row,
                                                    int h, const uint8_t *book) const {
        const int t = lane_id() % 4;
        if (IN_PLACE) {
            const int index = min(2 * t + h, (cols - span * SPAN_COLS) / GROUP_COLS - 1);
            return group<TYPE>(span_at(first_row + row, span), index / 2, index % 2, book);
        }
        const uint32_t address = (uint32_t)(uintptr_t)data +
                                 (uint32_t)min(first_row + row, rows - 1) * row_bytes + span * SPAN_BYTES;
        const int offset = has_aligned_blocks(TYPE) ? 0 : address % 16;
        return group<TYPE>(tile + row * PITCH + offset, t, h, book);
    }
};

#endif

/* tiles.cuh - how a warp brings one span of 16 matrix rows into shared memory, and finds its weights there.
 *
 * Weights keep the file's layout, so a span may begin at any even address. It is copied as the aligned
 * 16-byte pieces that cover it, and lies at the same offset from a 16-byte boundary afterwards.
 *
 * A tensor-core product does not care which column is which, as long as both sides agree. So lane
 * (g, t) takes the columns that are cheapest for it to decode, groups 2t and 2t + 1 of rows g and g + 8,
 * and the activations are arranged to match. */
#ifndef SLUICE_OPS_CUDA_TILES_CUH
#define SLUICE_OPS_CUDA_TILES_CUH

#include "ops/cuda/collective.cuh"
#include "ops/cuda/halves.cuh"

enum { TILE_ROWS = 16 };

constexpr __host__ __device__ bool has_aligned_blocks(quant_type type) {
    return type == QUANT_Q4_K || type == QUANT_Q5_K;
}

/* Blocks of 32, whose rows may be any even number of bytes long. */
constexpr __host__ __device__ bool has_short_blocks(quant_type type) {
    return type == QUANT_Q4_0 || type == QUANT_Q5_0 || type == QUANT_Q8_0 || type == QUANT_IQ4_NL;
}

constexpr __host__ __device__ int span_pieces(quant_type type) {
    return CEIL_DIV(span_bytes(type) + (has_aligned_blocks(type) ? 0 : 14), 16);
}

/* An odd number of pieces, so that the eight rows which a warp reads together fall in different banks.
 * There is room for the word that span_view::read() may touch after a span. */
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
        async_copy(shared + at, (const uint8_t *)books + book.offset + at);
}

/* A warp's rows of a matrix. They are few, so offsets among them fit 32 bits. Whatever lies past a row's end
 * or past the last row is fetched as zeros, which decode as zeros. */
template <quant_type TYPE>
struct tiled_rows {
    static constexpr int SPAN_BYTES = span_bytes(TYPE), PITCH = tile_pitch(TYPE), PIECES = span_pieces(TYPE);
    static constexpr int ROW_LANES = PIECES <= 8 ? 8 : 16; /* that copy a row together, if it is aligned */

    const uint8_t *data;
    int rows, cols; /* `rows` may be 0 or less */
    uint32_t row_bytes;
    int aligned_rows; /* `rows` if all begin on 16-byte boundaries, as in the published models; otherwise 0 */

    /* What depends on the lane, worked out once: its first copy's offsets, and where its row g lies. */
    uint32_t copy_in_row, copy_from, copy_to, g_address, g_in_tile;
    int t;

    MEMBER tiled_rows(const void *matrix, int first_row, int end_row, int width)
        : rows(end_row - first_row), cols(width), row_bytes(width / GROUP_COLS * SPAN_BYTES / 8) {
        data = (const uint8_t *)uniform((uintptr_t)matrix + (int64_t)min(first_row, end_row - 1) * row_bytes);
        aligned_rows = ((uintptr_t)data | row_bytes) % 16 == 0 ? rows : 0;
        const int lane = fresh_lane_id();
        copy_in_row = held(lane % ROW_LANES * 16);
        copy_from = held(lane / ROW_LANES * row_bytes + copy_in_row);
        copy_to = held(lane / ROW_LANES * PITCH + copy_in_row);
        g_address = held((uint32_t)(uintptr_t)data + lane / 4 * row_bytes);
        g_in_tile = held(lane / 4 * PITCH);
        t = lane % 4;
    }

    /* Aligned rows are whole spans, so nothing needs zeros, and a lane's piece is the same in every row. */
    MEMBER void fetch_aligned(uint8_t *tile, int first_row, int span) const {
        const uint32_t start = span * SPAN_BYTES, first = first_row * row_bytes + (start & ~15u);
        if (copy_in_row < start % 16 + SPAN_BYTES)
#pragma unroll
            for (int i = 0; i < TILE_ROWS; i += WARP / ROW_LANES)
                async_copy(tile + copy_to + i * PITCH, data + (first + copy_from + i * row_bytes));
        static_assert(SPAN_BYTES <= 256 || SPAN_BYTES == 272,
                      "at most one more piece, and then spans are aligned");
        if constexpr (SPAN_BYTES > 256)
            if (const int row = fresh_lane_id(); row < TILE_ROWS)
                async_copy(tile + row * PITCH + 256, data + (first + 256 + row * row_bytes));
    }

    MEMBER void fetch_any(uint8_t *tile, int first_row, int span) const {
        const int lane = fresh_lane_id(), row = first_row + lane / 2;
        const uint8_t *start = data + (row < rows ? row * row_bytes + span * SPAN_BYTES : 0);
        const int skipped = (int)((uintptr_t)start % 16),
                  end = row < rows ? skipped + min(SPAN_BYTES, (int)row_bytes - span * SPAN_BYTES) : 0;
#pragma unroll 1
        for (int at = lane % 2 * 16; at < 16 * PIECES; at += 32)
            async_copy(tile + lane / 2 * PITCH + at, start - skipped + at, min(max(end - at, 0), 16));
    }

    /* Starts the copy of a tile. Every lane of the warp calls. */
    MEMBER void fetch(uint8_t *tile, int first_row, int span) const {
        if constexpr (!is_float_type(TYPE))
            first_row + TILE_ROWS <= aligned_rows ? fetch_aligned(tile, first_row, span)
                                                  : fetch_any(tile, first_row, span);
    }

    /* Asks L2 for a tile that will be fetched later. */
    MEMBER void prefetch(int first_row, int span) const {
        const int lane = fresh_lane_id(), row = first_row + lane / 2;
        const uint32_t at = span * SPAN_BYTES + lane % 2 * (SPAN_BYTES / 2);
        if (row < rows && at < row_bytes) prefetch_to_l2(data + (row * row_bytes + at));
    }

    /* Where row g of a fetched tile begins, or row g + 8, which is aligned alike. */
    MEMBER span_view view(const uint8_t *tile, int span, bool lower) const {
        const uint32_t offset = has_aligned_blocks(TYPE) ? 0 : g_address + span * SPAN_BYTES;
        const uint32_t skew = SPAN_BYTES % 4 == 0 && !has_short_blocks(TYPE) ? 0 : offset & 2;
        return {tile + (g_in_tile + (offset & 12)) + (lower ? 8 * PITCH : 0), (int)skew};
    }

    /* This lane's group `h` of row g, or g + 8, as f16. Float formats are read in place, and repeat their
     * last row and group past the end. */
    MEMBER half_group<TYPE> halves_of(const uint8_t *tile, int first_row, int span, bool lower, int h,
                                      const uint8_t *book) const {
        if constexpr (is_float_type(TYPE)) {
            const int index = min(2 * t + h, (cols - span * SPAN_COLS) / GROUP_COLS - 1);
            return {data + (max(min(first_row + lane_id() / 4 + 8 * lower, rows - 1), 0) * row_bytes +
                            span * SPAN_BYTES + index * (SPAN_BYTES / 8))};
        } else {
            return half_group<TYPE>(group<TYPE>(view(tile, span, lower), t, h, book_view(TYPE, book)));
        }
    }
};

#endif

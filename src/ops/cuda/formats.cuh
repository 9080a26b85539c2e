/* formats.cuh - what kernels need to know of a block format at compile time. */
#ifndef SLUICE_OPS_CUDA_FORMATS_CUH
#define SLUICE_OPS_CUDA_FORMATS_CUH

#include "ops/cuda/backend.cuh"

/* A span is SPAN_COLS weights of a row, and a group is 32 of those. */
enum { GROUP_COLS = 32 };

/* The magnitudes of the IQ2 formats, a byte each, and a code for each, a nibble each. */
constexpr uint32_t IQ2_MAGNITUDES = 0x2b1908, IQ2_CODES = 0x530;

/* The eight levels that a code selects from, when its bit k has been replaced by a sign. */
constexpr __host__ __device__ uint64_t iq2_levels(int k) {
    uint64_t table = 0;
    for (int i = 0; i < 6; i++) {
        const int magnitude = IQ2_MAGNITUDES >> i / 2 * 8 & 255, code = IQ2_CODES >> i / 2 * 4 & 7;
        table |= (uint64_t)(uint8_t)(i % 2 ? -magnitude : magnitude) << 8 * ((code & ~(1 << k)) | i % 2 << k);
    }
    return table;
}

template <int ENTRIES>
struct codebook {
    uint4 head; /* read from here, it stays in registers; a constant is made anew for every use */
    uint32_t entry[ENTRIES];
};

/* The tables of quant/codebooks.h, in the forms that are quickest to decode. */
struct codebooks {
    codebook<2048> iq1; /* a nibble for each weight: 1 more than its value */
    /* A nibble of IQ2_CODES for each weight, the even ones first. The head has the low halves of
     * iq2_levels(). */
    codebook<256> iq2_xxs;
    codebook<512> iq2_xs;
    codebook<1024> iq2_s;
    codebook<256> iq3_xxs; /* a byte for each weight */
    codebook<512> iq3_s;
    uint4 iq4, fp4; /* heads alone */
};

struct codebook_extent {
    int offset, bytes; /* within `codebooks` */
};

constexpr __host__ __device__ codebook_extent codebook_of(quant_type type) {
#define EXTENT(member)                                                                                       \
    { (int)offsetof(codebooks, member), (int)sizeof(codebooks::member) }
    switch (type) {
    case QUANT_IQ1_S:
    case QUANT_IQ1_M: return EXTENT(iq1);
    case QUANT_IQ2_XXS: return EXTENT(iq2_xxs);
    case QUANT_IQ2_XS: return EXTENT(iq2_xs);
    case QUANT_IQ2_S: return EXTENT(iq2_s);
    case QUANT_IQ3_XXS: return EXTENT(iq3_xxs);
    case QUANT_IQ3_S: return EXTENT(iq3_s);
    case QUANT_IQ4_NL:
    case QUANT_IQ4_XS: return EXTENT(iq4);
    case QUANT_MXFP4: return EXTENT(fp4);
    default: return {0, 0};
    }
#undef EXTENT
}

constexpr __host__ __device__ int codebook_entries(quant_type type) {
    return MAX_OF(codebook_of(type).bytes - (int)sizeof(uint4), 0) / (int)sizeof(uint32_t);
}

/* A codebook in shared memory. Lanes that look up different entries in one bank must take turns, so each
 * entry may stand there several times, side by side, with a lane reading only its own copy. */
struct book_view {
    uint4 head;
    const uint8_t *entries;
    int shift;    /* entries lie 2 to this power bytes apart, at most 128 */
    uint32_t own; /* bytes to this lane's copy */

    MEMBER book_view(quant_type type, const uint8_t *book, int entry_shift = 2, uint32_t lane = 0)
        : head(codebook_of(type).bytes > 0 ? *(const uint4 *)book : uint4{}), entries(book + sizeof head),
          shift(entry_shift), own(4 * lane & ((1 << shift) - 1)) {}

    MEMBER uint32_t at(uint32_t offset) const {
        return *(const uint32_t *)(entries + (offset | own));
    }

    /* The entry whose number is byte k of `word`, from `offset` on. A dot product makes its address in one
     * step. */
    MEMBER uint32_t by_byte(uint32_t word, int k, uint32_t offset = 0) const {
        return *(const uint32_t *)(entries + __dp4a(word, 1u << shift << 8 * k, offset | own));
    }
};

constexpr __host__ __device__ int span_bytes(quant_type type) {
    switch (type) {
#define SPAN_BYTES(name, id, weights, bytes)                                                                 \
    case QUANT_##name: return SPAN_COLS / (weights) * (bytes);
        QUANT_TYPES(SPAN_BYTES)
#undef SPAN_BYTES
    }
    return 0;
}

constexpr __host__ __device__ bool is_float_type(quant_type type) {
    return type == QUANT_F32 || type == QUANT_F16 || type == QUANT_BF16;
}

/* Its levels are stored as they are, and not as entries of a table. */
constexpr __host__ __device__ bool has_bit_planes(quant_type type) {
    return !is_float_type(type) && codebook_of(type).bytes == 0;
}

/* Blocks of 32. */
constexpr __host__ __device__ bool has_short_blocks(quant_type type) {
#define IS_SHORT(name, id, weights, bytes) || (type == QUANT_##name && (weights) == GROUP_COLS)
    return false QUANT_BLOCK_TYPES(IS_SHORT);
#undef IS_SHORT
}

constexpr __host__ __device__ bool has_minimums(quant_type type) {
    return type == QUANT_Q4_1 || type == QUANT_Q5_1 || type == QUANT_Q2_K || type == QUANT_Q4_K ||
           type == QUANT_Q5_K;
}

constexpr __host__ __device__ bool has_evens_first(quant_type type) {
    return type == QUANT_IQ2_XXS || type == QUANT_IQ2_XS || type == QUANT_IQ2_S;
}

/* Calls visit(type_tag<TYPE>()) for the type given at run time. */
template <quant_type TYPE>
struct type_tag {
    static constexpr quant_type value = TYPE;
};

template <typename Visit>
DEVICE void visit_type(quant_type type, Visit visit) {
    switch (type) {
#define VISIT(name, id, weights, bytes)                                                                      \
    case QUANT_##name: visit(type_tag<QUANT_##name>()); break;
        QUANT_TYPES(VISIT)
#undef VISIT
    }
}

#endif

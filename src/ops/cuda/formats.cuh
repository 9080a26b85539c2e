/* formats.cuh - what kernels need to know of a block format at compile time. */
#ifndef SLUICE_OPS_CUDA_FORMATS_CUH
#define SLUICE_OPS_CUDA_FORMATS_CUH

#include "ops/cuda/backend.cuh"

/* A span is SPAN_COLS weights of a row, and a group is 32 of those. */
enum { GROUP_COLS = 32 };

enum { IQ3_SIGNS = 256 };

constexpr uint64_t IQ2_LEVELS = 0xd52be719f808; /* 8, -8, 25, -25, 43 and -43, a byte each */
constexpr uint32_t IQ2_ORDER = 0x36251407;      /* weights 7, 0, 4, 1, 5, 2, 6, 3, a nibble each */

template <int ENTRIES>
struct codebook {
    uint4 head; /* read from here, it stays in registers; a constant is made anew for every use */
    uint32_t entry[ENTRIES];
};

/* The tables of quant/codebooks.h, in the forms that are quickest to decode. */
struct codebooks {
    codebook<2048> iq1; /* a nibble for each weight: 1 more than its value */
    /* A nibble for each weight, in IQ2_ORDER: which of IQ2_LEVELS is its magnitude. The head has the first
     * four. */
    codebook<256> iq2_xxs;
    codebook<512> iq2_xs;
    codebook<1024> iq2_s;
    codebook<512> iq3_s; /* a byte for each weight */
    /* The same, and from IQ3_SIGNS on an entry for each seven signs: two selectors of permute_bytes() that
     * each choose between four magnitudes and their negatives. */
    codebook<IQ3_SIGNS + 128> iq3_xxs;
    uint4 iq4; /* a head alone */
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
    default: return {0, 0};
    }
#undef EXTENT
}

/* A codebook in shared memory. Lanes that look up different entries in one bank must take turns, so each
 * entry may stand there several times, side by side, with a lane reading only its own copy. */
struct book_view {
    uint4 head;
    const uint8_t *entries;
    uint32_t stride, own; /* bytes: from one entry to the next, at most 128; and to this lane's copy */

    MEMBER book_view(quant_type type, const uint8_t *book, int copies = 1, uint32_t lane = 0)
        : head(codebook_of(type).bytes > 0 ? *(const uint4 *)book : uint4{}), entries(book + sizeof head),
          stride(4 * copies), own(lane % copies * 4) {}

    /* The entry whose number is byte k of `word`, plus `more`. A dot product makes its address in one step.
     */
    MEMBER uint32_t by_byte(uint32_t word, int k, uint32_t more = 0) const {
        return *(const uint32_t *)(entries + __dp4a(word, stride << 8 * k, more * stride + own));
    }

    /* Entry `first` + `number`. */
    MEMBER uint32_t after(int first, uint32_t number) const {
        return *(const uint32_t *)(entries + first * stride + (number * stride | own));
    }

    MEMBER uint32_t by_halfword(uint32_t word, int k) const {
        return *(const uint32_t *)(entries + __dp2a_lo(word, stride << 8 * k, own));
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

constexpr __host__ __device__ bool is_iq2_type(quant_type type) {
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

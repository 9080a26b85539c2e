/* formats.cuh - what kernels need to know of a block format at compile time. */
#ifndef SLUICE_BACKEND_CUDA_FORMATS_CUH
#define SLUICE_BACKEND_CUDA_FORMATS_CUH

#include "backend/cuda/device.cuh"

/* A span is SPAN_COLS weights of a row, and a group is 32 of those. */
enum { GROUP_COLS = 32 };

constexpr uint32_t IQ2_MAGNITUDES = 0x002b1908; /* 8, 25 and 43, a byte each */
constexpr uint32_t IQ2_ORDER = 0x73625140;      /* weights 0, 4, 1, 5, 2, 6, 3, 7, a nibble each */

template <int ENTRIES>
struct __align__(16) iq2_codebook {
    /* Read from here, this stays in a register; as a constant, it is made anew for every use. */
    uint32_t magnitudes;
    uint32_t entry[ENTRIES]; /* a nibble for each weight, in IQ2_ORDER: which of the magnitudes it has */
};

/* The tables of quant/codebooks.h, in the forms that are quickest to decode. */
struct codebooks {
    uint64_t iq1[2048]; /* each byte is 8 * (entry + 1) */
    iq2_codebook<256> iq2_xxs;
    iq2_codebook<512> iq2_xs;
    iq2_codebook<1024> iq2_s;
    uint32_t iq3_xxs[256], iq3_s[512];
    int8_t iq4[16];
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

/* program.cuh - what the decode kernel runs: a list of instructions, passed as its parameter.
 * docs/decode-kernel.md has the schedule, with a picture. recorder.cuh writes the list, and kernel.cu runs
 * it.
 *
 * Every block goes through all instructions in order, and takes its share of each. One that needs what other
 * blocks wrote names the instruction that it comes `after`, and waits until all blocks have ended that. */
#ifndef SLUICE_OPS_CUDA_DECODE_PROGRAM_CUH
#define SLUICE_OPS_CUDA_DECODE_PROGRAM_CUH

#include "ops/cuda/decode/attention_operands.cuh"
#include "ops/cuda/layout.cuh"

/* A block's warps: the workers, then one with each of four other jobs. */
enum { WORKERS = 16, PLANNER = WORKERS, FETCHER, ADDER, SIGNALLER, BLOCK_WARPS };
enum { WORKER_THREADS = WORKERS * WARP };

/* Before CUDA 12.1 a kernel's parameters end at 4 KiB. */
enum { MAX_INSTRUCTIONS = CUDART_VERSION >= 12010 ? 128 : 28, OPERAND_BYTES = 112 * MAX_INSTRUCTIONS };

/* The instructions beside GEMV. Each has a type NAME_operands, a run_NAME() for the workers, and a
 * prefetch_NAME() by which the planner may ask L2 for what that will read. */
#define INSTRUCTIONS(X) X(MIX, mix) X(MERGE, merge) X(KDA, kda) X(ROUTE, route) ATTENTION_INSTRUCTIONS(X)

#define AS_INSTRUCTION_KIND(NAME, name) DO_##NAME,
enum instruction_kind : uint8_t { DO_GEMV, INSTRUCTIONS(AS_INSTRUCTION_KIND) DO_NOTHING };

enum { NO_INSTRUCTION = -1 };
static_assert(MAX_INSTRUCTIONS - 1 <= INT8_MAX, "an index is a byte");

struct instruction {
    instruction_kind kind;
    bool is_awaited;   /* by a later one */
    bool waits_alone;  /* only the blocks that have a task in it make its wait */
    int8_t after;      /* an index, or NO_INSTRUCTION */
    uint16_t operands; /* their offset */
    uint8_t type;      /* a GEMV's quant_type again, which saves the workers a lookup */
    uint8_t few;       /* unless this is 0, only so many blocks have work, counted from the last */
    uint64_t *stamp;   /* see device_timestamp() */
};

/* A count of the blocks that have ended an instruction. Together they add 2^31, so it needs no clearing. */
struct alignas(128) grid_counter {
    uint32_t value;
};

/* Where the parts of shared memory lie whose sizes vary. block.cuh has the picture. */
struct shared_layout {
    int ring_at, ring_bytes, keys_at, readings_at, sums_at, kept_at;
};

struct program {
    step s;
    const codebooks *books;
    grid_counter *counters; /* [MAX_INSTRUCTIONS] */
    shared_layout shared;
    int count;
    int most_polls; /* in one wait for the other blocks */
    expert_set deferred;
    instruction list[MAX_INSTRUCTIONS];
    alignas(8) uint8_t operands[OPERAND_BYTES];
};

/* ---- GEMV: one projection, or one part of the experts that the latest ROUTE listed */

enum {
    MOST_VECTORS = 8,         /* that one reading of a matrix serves, */
    MOST_PACKED_VECTORS = 16, /* or of a projection that packed_product.cuh multiplies */
    FLOAT_TILE_COLS = 1024,   /* a tile of a float matrix is so much of one row, and its band is that row */
    STAGED_SPAN_BYTES = 608,
    BATCH_PRODUCTS = 128, /* of a tile and a vector, in a batch */
    MOST_BOOK_BYTES = 32 << 10
};

/* In shared memory a codebook's entries lie 2 to this power bytes apart: a copy for every bank, or as many as
 * fit. */
constexpr __host__ __device__ int book_shift(quant_type type) {
    int shift = 7;
    while (codebook_entries(type) << shift > MOST_BOOK_BYTES) shift--;
    return shift;
}

/* Of a vector, for one tile. */
constexpr __host__ __device__ int staged_bytes(quant_type type) {
    return is_float_type(type) ? FLOAT_TILE_COLS * (int)sizeof(float) : (int)STAGED_SPAN_BYTES;
}

struct gemv_operands {
    const uint8_t *data; /* of head 0; NULL for experts */
    const float *x, *up;
    float *y;
    float clamp;
    int x_stride, head_stride, y_stride;
    int rows, cols; /* of one head or expert */
    int bands, band_bytes;
    uint16_t row_tiles, tile_bytes;
    uint8_t type;       /* a quant_type */
    uint8_t slot_shift; /* a slot of the ring takes 2 to this power tiles */
    bool has_time;      /* the blocks meet before they come to it; see slots_in_flight() */
    bool x_is_kept;     /* x is what the latest MERGE left in shared memory */
    uint8_t book_shift; /* 0 if there is no codebook */
    uint16_t book_entries, book_offset;
    uint16_t staged_at, staged_tiles; /* within the work area, and for how many tiles there is room */
    uint16_t input;                   /* a number that GEMVs share if they stage their vectors alike */
    union {
        /* Each pass takes `vectors` of the step's rows, and has `blocks` blocks. From `first_block` on
         * they take `each` bands, the first of them so many `fewer`. `each` is 0 until they are dealt. */
        struct {
            int all_bands, each, fewer;
            uint16_t step_rows, vectors, blocks, first_block;
        } dense;
        /* The gate and up parts lie end to end, so that most blocks have only one of them. */
        struct {
            int16_t part, pairs_per_vector, listed_by;
            int16_t parts, parts_before;
        } experts;
    };
};

/* A block's share of one reading of an expert. A pair is row * used + pick. */
struct expert_reading {
    expert_address address;
    int from, to, cost; /* its part of the whole reading's cost, and so of the bands */
    uint16_t pair[MOST_VECTORS];
    int vectors;
};

/* ---- The others */

enum { MIX_SLICE = DECODE_HC_SLICE, MIX_SUMS = HC_GATES + 1 /* the gates' products, and the squares */ };

/* The first half of a residual. */
struct mix_operands {
    residual_op op;
    float *sums;      /* [rows][MIX_SUMS][hidden / MIX_SLICE] */
    int channels;     /* of each block */
    bool follows_own; /* the block made those of the branch itself, in the instruction before */
};

struct merge_operands {
    residual_op op;
    const float *sums;
    bool keeps_x; /* every block works out the one row's x, and keeps it in shared memory */
};

typedef kda_op kda_operands;

struct route_operands {
    route_op op;                 /* with no logits, the ids are read and not chosen */
    const expert_address *table; /* if given, the chosen experts are listed */
    bool only_ranks;             /* the planner does the rest: see finish_route() */
};

/* ---- Shared memory that does not vary */

enum { RING_SLOTS = 32, QUEUED_TASKS = 8 };

/* What a GEMV's task must put in the work area, and how. */
enum staging_need { NEEDS_VECTORS = 1, NEEDS_CODEBOOK = 2, NEEDS_FLOATS = 4, NEEDS_SWIGLU = 8 };

/* A block's next piece of work: some bands of a GEMV times a chunk of its vectors, or all of another
 * instruction. The planner works out once what the others would each have to. Sizes and places are in bytes.
 */
struct alignas(16) task {
    struct alignas(16) heading {
        int kind;  /* an instruction_kind */
        int index; /* of the instruction */
        int wait;  /* for all blocks to have ended this instruction, unless it is NO_INSTRUCTION */
        int needs; /* a set of staging_need */
    } head;
    struct alignas(16) walk_plan {
        int tiles, batch_tiles, tile_bytes, slot_shift;
        int vectors;
        uint32_t staged_at, staged_step;
        uint32_t staged_end; /* counted from `staged_at`, like `first_staged` */
        int last_cols;       /* of a band's last tile */
    } walk;
    struct alignas(16) staging_plan {
        const float *x, *up; /* from the chunk's first column on */
        int cols, spans;
        float clamp;
        uint32_t order;               /* see stage_integers() */
        int vectors, inverse_vectors; /* the latter times 2^16, rounded up */
    } staging;
    struct {
        int offset;
        int shift; /* 0 if it has only a head */
    } book;
    /* The weights are runs, each a band after the one before. In the ring every tile has its full size. */
    struct alignas(16) copy_plan {
        const uint8_t *run;
        int run_bytes, run_room, band_bytes;
        int has_time; /* see slots_in_flight() */
    } copies;
    struct alignas(16) sum_plan {
        float *y; /* from the first band's row on */
        int rows, bands, batch_bands, band_tiles;
        int continues; /* from what an earlier chunk stored */
        int is_last;   /* of the instruction */
    } sums;
    int x_offset[MOST_PACKED_VECTORS], y_offset[MOST_PACKED_VECTORS];
    uint32_t first_staged[WORKERS];
};

struct block_control {
    phase_barrier filled[RING_SLOTS], emptied[RING_SLOTS];
    uint64_t slot_at[RING_SLOTS]; /* as far apart as the barriers, so that one register finds all three */
    task tasks[QUEUED_TASKS];
    phase_barrier posted[QUEUED_TASKS], retired[QUEUED_TASKS];
    phase_barrier multiplied[2], summed[2]; /* for each half of the products */
    phase_barrier ended[MAX_INSTRUCTIONS], ended_everywhere[MAX_INSTRUCTIONS];
    uint8_t first_phase[MAX_INSTRUCTIONS]; /* the top bit of each counter when the kernel began */
    int readings;
};

enum {
    PRODUCTS_AT = ROUND_UP(sizeof(block_control), 128),
    PRODUCTS_BYTES = BATCH_PRODUCTS * TILE_ROWS * sizeof(float),
    WORK_AT = PRODUCTS_AT + 2 * PRODUCTS_BYTES,
    LEAST_WORK_BYTES = 48 << 10
};

void launch_program(cuda_backend *cuda, const program &p, int shared_bytes);

#endif

/* recorder.cuh - gathers the operations of a decode step into a program, and launches that when anything else
 * is put on the compute stream. For the compute thread.
 *
 * Each instruction comes with the memory that it reads and writes, and the recorder works out what it must
 * wait for. So an operation needs to know nothing of its neighbours. */
#ifndef SLUICE_OPS_CUDA_DECODE_RECORDER_CUH
#define SLUICE_OPS_CUDA_DECODE_RECORDER_CUH

#include "ops/cuda/decode/program.cuh"

enum access_kind {
    READS,
    READS_OWN, /* each block only what it wrote itself, in the instruction before */
    WRITES,
    WRITES_LATE /* other blocks see it once the next instruction has ended */
};

/* Ignored if `data` is NULL. */
struct memory_access {
    access_kind kind;
    const void *data;
    size_t bytes;
    int index; /* of the instruction; set by the recorder */

    bool overlaps(const memory_access &other) const {
        return data && other.data && (uintptr_t)data < (uintptr_t)other.data + other.bytes &&
               (uintptr_t)other.data < (uintptr_t)data + bytes;
    }
};

template <typename T>
memory_access uses(access_kind kind, const T *data, int64_t count) {
    return {kind, data, count * sizeof *data};
}

enum { MOST_ACCESSES = 12 /* of an instruction */ };

struct recorder {
    program p;
    int operand_bytes;

    /* Those of the instructions that no later one has waited for. */
    memory_access open[MAX_INSTRUCTIONS * MOST_ACCESSES];
    int open_count;

    /* What it needs of shared memory. */
    int kept_bytes, key_bytes, most_readings;

    /* What every block has in shared memory, until something overwrites the original. */
    memory_access kept_x, chosen_ids;
    bool has_experts; /* so p.deferred is set */

    /* The latest GEMV, while the work area is as it left it. */
    const gemv_operands *last_gemv;
    int inputs;
};

/* Makes sure that the next `instructions` go in one program, which is one for this step. */
recorder &reserve_instructions(cuda_backend *cuda, const step *s, int instructions);

/* Launches what there is. */
void end_program(cuda_backend *cuda);

/* Which blocks wait for the earlier instructions that a new one needs. */
enum wait_kind { ALL_WAIT, ITS_BLOCKS_WAIT /* those that have a task in it */, NONE_WAIT };

void *append_instruction(cuda_backend *cuda, instruction_kind kind, size_t operand_bytes,
                         std::initializer_list<memory_access> accesses, wait_kind waits = ALL_WAIT);

/* For what an instruction reads before its own wait. Returns the one that worker::wait_for() must be given
 * first. */
int await_early(recorder &r, std::initializer_list<memory_access> accesses);

enum { MOST_OPERAND_BYTES = 256 };

template <typename Operands>
Operands &append(cuda_backend *cuda, instruction_kind kind, const Operands &operands,
                 std::initializer_list<memory_access> accesses, wait_kind waits = ALL_WAIT) {
    static_assert(sizeof operands <= MOST_OPERAND_BYTES, "as reserve_instructions() counts them");
    return *(Operands *)append_instruction(cuda, kind, sizeof operands, accesses, waits) = operands;
}

/* Says that the latest instruction has only so many items, which are dealt from the last block down. */
static inline void keep_to_last_blocks(recorder &r, int items) {
    r.p.list[r.p.count - 1].few = items <= UINT8_MAX ? (uint8_t)items : 0;
}

/* Only the blocks that have work in it wait, for its operands' `after`. */
template <typename Operands>
void append_for_few(cuda_backend *cuda, instruction_kind kind, Operands operands,
                    std::initializer_list<memory_access> accesses) {
    operands.after = await_early(*cuda->decode, accesses);
    append(cuda, kind, operands, accesses, NONE_WAIT);
    keep_to_last_blocks(*cuda->decode, operands.items);
}

/* Whether it waits for more than the instruction before does. */
static inline bool waits_anew(const recorder &r, int index) {
    return r.p.list[index].after > r.p.list[index - 1].after;
}

template <typename Operands>
Operands &operands_at(recorder &r, int index) {
    return *(Operands *)(r.p.operands + r.p.list[index].operands);
}

/* With less shared memory than this, as on a DGX Spark or an RTX card, the ring gets what the rest can spare.
 */
static inline bool has_large_shared_memory(const cuda_backend *cuda) {
    return cuda->gpu->block_shared_bytes >= 160 * (int)KIB;
}

/* Large copies cost the fetcher least, but the ring must hold a few. */
static inline int most_slot_bytes(const cuda_backend *cuda) {
    return (has_large_shared_memory(cuda) ? 28 : 9) * (int)KIB;
}

/* Gives each projection its blocks, once the program is whole. */
void deal_bands(recorder &r);

int work_area_bytes(const cuda_backend *cuda, int rows);

#endif

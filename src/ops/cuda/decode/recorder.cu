#include "ops/cuda/decode/recorder.cuh"

#include <new>

/* Some seconds' worth. Polls are counted and not timed, because other programs may have the GPU for a while.
 */
enum { MOST_POLLS = 1 << 24 };

int work_area_bytes(const cuda_backend *cuda, int rows) {
    return rows > 1 && has_large_shared_memory(cuda) ? ROUND_UP(BATCH_PRODUCTS * STAGED_SPAN_BYTES + 16, 128)
                                                     : (int)LEAST_WORK_BYTES;
}

/* The ring has all that is left. */
static shared_layout lay_out(const cuda_backend *cuda, const recorder &r, int shared_bytes) {
    const int own_rows = CEIL_DIV(r.p.s.rows, cuda->gpu->multiprocessors);
    shared_layout at;
    at.kept_at = shared_bytes - r.kept_bytes;
    at.sums_at = at.kept_at - ROUND_UP(own_rows * MIX_SUMS * (int)sizeof(float), 16);
    at.readings_at = at.sums_at - r.most_readings * (int)sizeof(expert_reading);
    at.keys_at = at.readings_at - r.key_bytes;
    at.ring_at = WORK_AT + work_area_bytes(cuda, r.p.s.rows);
    at.ring_bytes = at.keys_at - at.ring_at;
    assert(at.ring_bytes >= most_slot_bytes(cuda));
    return at;
}

static void launch_recorded(void *backend) {
    cuda_backend *cuda = (cuda_backend *)backend;
    recorder &r = *cuda->decode;
    deal_bands(r);
    r.p.books = cuda->books;
    r.p.counters = cuda->counters;
    r.p.shared = lay_out(cuda, r, cuda->gpu->block_shared_bytes);
    launch_program(cuda, r.p, cuda->gpu->block_shared_bytes);
}

void end_program(cuda_backend *cuda) {
    cuda_submit(cuda->gpu);
}

static bool is_same_step(const step &a, const step &b) {
    return a.rows == b.rows && a.segments == b.segments && a.max_length == b.max_length &&
           a.segment == b.segment && a.row == b.row && a.page_table == b.page_table && a.faults == b.faults;
}

recorder &reserve_instructions(cuda_backend *cuda, const step *s, int instructions) {
    recorder &r = *cuda->decode;
    /* One more is for DO_NOTHING. */
    if (!is_same_step(r.p.s, *s) || r.p.count + instructions + 1 > MAX_INSTRUCTIONS ||
        r.operand_bytes + instructions * MOST_OPERAND_BYTES > OPERAND_BYTES)
        end_program(cuda);
    if (!cuda->gpu->gathered.launch) {
        r.p.s = *s;
        r.p.count = r.operand_bytes = r.open_count = r.inputs = 0;
        r.kept_bytes = r.key_bytes = r.most_readings = 0;
        r.kept_x = r.chosen_ids = {};
        r.has_experts = false;
        r.last_gemv = nullptr;
        cuda->gpu->gathered = {launch_recorded, cuda};
    }
    return r;
}

/* The latest instruction that must have ended everywhere before these accesses. */
static int latest_conflict(const recorder &r, std::initializer_list<memory_access> accesses) {
    int latest = NO_INSTRUCTION;
    for (const memory_access *earlier = r.open; earlier < r.open + r.open_count; earlier++)
        for (const memory_access &a : accesses) {
            const bool is_own =
                a.kind == READS_OWN && earlier->kind == WRITES && earlier->index == r.p.count - 1;
            if ((a.kind >= WRITES || earlier->kind >= WRITES) && a.overlaps(*earlier) && !is_own)
                latest = MAX_OF(latest, earlier->index);
        }
    return latest;
}

/* Which one to wait for, so that it has. Each costs all blocks a meeting, so a later one that is awaited
 * anyway is preferred. */
static int choose_awaited(recorder &r, int conflict) {
    if (conflict == NO_INSTRUCTION) return conflict;
    if (conflict == r.p.count) r.p.list[r.p.count++] = {.kind = DO_NOTHING, .after = NO_INSTRUCTION};
    for (int i = conflict; i < r.p.count; i++)
        if (r.p.list[i].is_awaited) return i;
    r.p.list[conflict].is_awaited = true;
    return conflict;
}

/* A block that had no task since an earlier wait has not made it yet. */
int await_early(recorder &r, std::initializer_list<memory_access> accesses) {
    int after = choose_awaited(r, latest_conflict(r, accesses));
    for (int i = 0; i < r.p.count; i++) after = MAX_OF(after, r.p.list[i].after);
    return after;
}

/* Blocks go in order, so all instructions up to that one have then ended. */
static void await(recorder &r, int index) {
    int kept = 0;
    for (int i = 0; i < r.open_count; i++)
        if (r.open[i].index > index) r.open[kept++] = r.open[i];
    r.open_count = kept;
}

void *append_instruction(cuda_backend *cuda, instruction_kind kind, size_t operand_bytes,
                         std::initializer_list<memory_access> accesses, wait_kind waits) {
    recorder &r = *cuda->decode;
    const int after = waits == NONE_WAIT ? NO_INSTRUCTION : choose_awaited(r, latest_conflict(r, accesses));
    if (after != NO_INSTRUCTION && waits == ALL_WAIT) await(r, after);
    assert(r.p.count < MAX_INSTRUCTIONS && accesses.size() <= MOST_ACCESSES);
    for (memory_access a : accesses) {
        a.index = r.p.count + (a.kind == WRITES_LATE);
        r.open[r.open_count++] = a;
        for (memory_access *copy : {&r.kept_x, &r.chosen_ids})
            if (a.kind >= WRITES && a.overlaps(*copy)) *copy = {};
    }
    if (kind != DO_GEMV) r.last_gemv = nullptr;
    r.p.list[r.p.count++] = {.kind = kind,
                             .waits_alone = waits == ITS_BLOCKS_WAIT,
                             .after = (int8_t)after,
                             .operands = (uint16_t)r.operand_bytes,
                             .stamp = cuda->gpu->pending_stamp};
    cuda->gpu->pending_stamp = nullptr;
    void *operands = r.p.operands + r.operand_bytes;
    r.operand_bytes += ROUND_UP((int)operand_bytes, 8);
    return operands;
}

sluice_status decode_open(cuda_backend *cuda, sluice_error *err) {
    cuda->decode = new (std::nothrow) recorder();
    if (!cuda->decode) return FAIL(err, SLUICE_E_MEMORY, "out of memory for the CUDA backend");
    cuda->decode->p.most_polls = MOST_POLLS;
    constexpr uint64_t BYTES = MAX_INSTRUCTIONS * sizeof(grid_counter);
    TRY(device_allocate(cuda->gpu, BYTES, (void **)&cuda->counters, err));
    device_fill(cuda->gpu, STREAM_COMPUTE, cuda->counters, 0, BYTES);
    return SLUICE_OK;
}

void decode_close(cuda_backend *cuda) {
    if (cuda->gpu) cuda->gpu->gathered = {};
    if (cuda->counters) device_release(cuda->gpu, cuda->counters);
    delete cuda->decode;
}

/* threads.h - how an emulated thread meets the others of its block.
 *
 * One thread runs at a time, until it reaches a warp collective or a barrier. The lanes of a warp take one
 * turn each; the last to arrive computes every lane's result; and the warp goes round again, until all of it
 * waits for other warps or has ended. Then the next warp runs. For kernels only. */
#ifndef SLUICE_TESTS_EMULATOR_THREADS_H
#define SLUICE_TESTS_EMULATOR_THREADS_H

#include <stdint.h>
#include <string.h>

#include "emulator/context.h"

namespace emulator {

constexpr int WARP_LANES = 32;
constexpr int POISON_BYTE = 0xff; /* NaN in every float format, and -1 as an index */

/* As a default argument, this is the caller's place in the source. */
struct site {
    const char *file;
    int line;
    site(const char *caller_file = __builtin_FILE(), int caller_line = __builtin_LINE())
        : file(caller_file), line(caller_line) {}
};

/* What each lane brings to a collective, and what it takes away. */
struct exchange {
    uint32_t live_lanes;
    alignas(64) unsigned char in[WARP_LANES][64], out[WARP_LANES][16];

    bool is_live(int lane) const {
        return live_lanes >> lane & 1;
    }
    template <typename T>
    T &input(int lane) {
        static_assert(sizeof(T) <= sizeof in[0]);
        return *reinterpret_cast<T *>(in[lane]);
    }
    template <typename T>
    T &output(int lane) {
        static_assert(sizeof(T) <= sizeof out[0]);
        return *reinterpret_cast<T *>(out[lane]);
    }
};

typedef void combiner(exchange &warp);

/* Only one warp is ever between barriers, so one exchange serves them all. */
extern exchange running_warp;
extern int running_lane;

/* Where the running thread must jump (nowhere, if it is its own successor), and where its place is kept. */
struct handover {
    context to, *from;
};

handover arrive_at_collective(combiner *combine, site where);
handover arrive_at_barrier(bool vote, site where);
int barrier_votes();

/* Every lane must bring the same values in the same order. None waits for the others. */
void check_agreement(int value, site where);

EMULATED_INLINE void pass_turn(handover next) {
    if (next.to) switch_context(next.from, next.to);
}

template <typename Result, typename Operand>
EMULATED_INLINE Result collective(const Operand &operand, combiner *combine, site where) {
    running_warp.input<Operand>(running_lane) = operand;
    pass_turn(arrive_at_collective(combine, where));
    return running_warp.output<Result>(running_lane);
}

/* What a whole warp waits for. It gets no turn until then, so waiting costs next to nothing. */
struct awaited {
    const void *address;
    uint32_t value;
    site where;
};

combiner combine_phase_wait;  /* a barrier, and its phase's parity */
combiner combine_first_warps; /* how many of them meet */
combiner combine_poll;        /* a word, which the warp waits for only if it has seen its value before */

EMULATED_INLINE void wait_for(combiner *combine, const awaited &what) {
    collective<char>(what, combine, what.where);
}

/* Reports something that a GPU would punish, with the running kernel, block and thread, and aborts. */
[[noreturn]] void trap(site where, const char *format, ...) __attribute__((format(printf, 2, 3)));

bool has_tma();

extern uint8_t *dynamic_shared_memory; /* the running block's */
void check_shared(const void *address, size_t bytes, site where);
void start_copy(void *shared, const void *global, int valid_bytes, site where);
void commit_copies();
void deliver_copies(int pending_groups);
void note_wait_for_previous_kernel();

/* Barriers with phases, known by their address. Copies tied to one land only when a thread tests it. */
void open_phases(const void *barrier, int arrivals, site where);
void arrive_in_phase(const void *barrier, uint32_t expected_bytes, site where);
uint32_t phase_number(const void *barrier, site where);
void tie_copies(const void *barrier, site where);
void start_bulk_copy(void *shared, const void *global, uint32_t bytes, const void *barrier, site where);

} // namespace emulator

#endif

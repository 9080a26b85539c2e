/* phases.cpp - how warps wait for each other: the barriers that only some of a block's warps meet at, the
 * copies tied to them, and polled words. A copy lands as late as it can: when a warp waits for its barrier.
 * For the thread that runs a grid. */
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "grid.h"

namespace emulator {
namespace {

struct phases {
    int arrivals, missing; /* in every phase, and still in this one */
    int64_t missing_bytes;
    uint32_t number;
    std::vector<std::pair<void *, size_t>> targets; /* of the copies under way */
    std::vector<uint8_t> copied;
};

struct block_phases {
    std::unordered_map<const void *, phases> barriers;
    uint32_t meetings_joined[MAX_BLOCK_THREADS / WARP_LANES], meetings_held;
    awaited last_poll[MAX_BLOCK_THREADS / WARP_LANES];
} of_multiprocessor[MULTIPROCESSORS];

block_phases &block() {
    return of_multiprocessor[running_multiprocessor];
}

phases &phases_at(const void *barrier, site where) {
    const auto found = block().barriers.find(barrier);
    if (found == block().barriers.end()) trap(where, "the barrier at %p was not opened", barrier);
    return found->second;
}

void end_phase_if_complete(phases &p) {
    if (p.missing > 0 || p.missing_bytes != 0 || !p.targets.empty()) return;
    p.missing = p.arrivals;
    p.number++;
}

void tie(phases &p, void *to, const void *from, size_t bytes) {
    p.targets.emplace_back(to, bytes);
    p.copied.insert(p.copied.end(), static_cast<const uint8_t *>(from),
                    static_cast<const uint8_t *>(from) + bytes);
}

void land_copies(phases &p) {
    const uint8_t *from = p.copied.data();
    for (const auto &[to, bytes] : p.targets) memcpy(to, std::exchange(from, from + bytes), bytes);
    p.targets.clear(), p.copied.clear();
    end_phase_if_complete(p);
}

bool phase_has_ended(const awaited &what) {
    phases &p = *static_cast<phases *>(const_cast<void *>(what.address));
    if (p.number % 2 == what.value) land_copies(p);
    return p.number % 2 != what.value;
}

const awaited &agreed_wait(exchange &warp) {
    const awaited &what = warp.input<awaited>(running_lane);
    for (int lane = 0; lane < WARP_LANES; lane++) {
        const awaited &other = warp.input<awaited>(lane);
        if (warp.is_live(lane) && (other.address != what.address || other.value != what.value))
            trap(what.where, "the lanes of a warp wait for different things");
    }
    return what;
}

} // namespace

void open_phases(const void *barrier, int arrivals, site where) {
    check_shared(barrier, sizeof(uint64_t), where);
    block().barriers[barrier] = {arrivals, arrivals, 0, 0, {}, {}};
}

void arrive_in_phase(const void *barrier, uint32_t expected_bytes, site where) {
    phases &p = phases_at(barrier, where);
    if (p.missing-- == 0) trap(where, "more than %d threads arrived in one phase", p.arrivals);
    p.missing_bytes += expected_bytes;
    end_phase_if_complete(p);
}

uint32_t phase_number(const void *barrier, site where) {
    return phases_at(barrier, where).number;
}

void combine_phase_wait(exchange &warp) {
    const awaited &what = agreed_wait(warp);
    park_warp(phase_has_ended, {&phases_at(what.address, what.where), what.value, what.where});
}

void tie_copies(const void *barrier, site where) {
    phases &p = phases_at(barrier, where);
    for (const async_copy &copy : pending_copies()) tie(p, copy.to, copy.bytes, COPY_BYTES);
    pending_copies().clear();
}

void start_bulk_copy(void *shared, const void *global, uint32_t bytes, const void *barrier, site where) {
    if (bytes == 0 || bytes % COPY_BYTES != 0) trap(where, "a bulk copy of %u bytes", bytes);
    check_copy(shared, global, bytes, bytes, where);
    phases &p = phases_at(barrier, where);
    tie(p, shared, global, bytes);
    memset(shared, POISON_BYTE, bytes);
    p.missing_bytes -= bytes;
}

void combine_first_warps(exchange &warp) {
    const awaited &what = agreed_wait(warp);
    uint32_t *joined = block().meetings_joined;
    const uint32_t own = ++joined[threadIdx.x / WARP_LANES];
    block().meetings_held = *std::min_element(joined, joined + what.value);
    park_warp([](const awaited &meeting) { return block().meetings_held >= meeting.value; },
              {nullptr, own, what.where});
}

void combine_poll(exchange &warp) {
    awaited now = agreed_wait(warp), &last = block().last_poll[threadIdx.x / WARP_LANES];
    now.value = *static_cast<const uint32_t *>(now.address);
    if (now.address == last.address && now.value == last.value)
        park_warp(
            [](const awaited &seen) { return *static_cast<const uint32_t *>(seen.address) != seen.value; },
            now, true);
    last = now;
}

void close_phases() {
    for (const auto &[address, p] : block().barriers)
        if (!p.targets.empty()) trap({}, "the block ended while copies to it were under way");
    block() = {};
}

} // namespace emulator

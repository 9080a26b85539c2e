/* grid.h - what the emulator's runtime, scheduler and memory ask of each other. */
#ifndef SLUICE_TESTS_EMULATOR_GRID_H
#define SLUICE_TESTS_EMULATOR_GRID_H

#include <cuda_runtime.h>

namespace emulator {

constexpr unsigned MAX_BLOCK_THREADS = 1024;

struct grid {
    const void *kernel;
    dim3 blocks, threads;
    size_t dynamic_shared_bytes;
    std::function<void()> thread_body;
};

/* Runs every block to its end. Calls from several threads take turns. */
void run_grid(const grid &g);

/* Whether the bytes lie inside one device allocation or one pinned range. */
bool device_can_reach(const void *address, size_t bytes);

/* The shared memory of the running grid, from construction to destruction. */
class shared_memory {
  public:
    explicit shared_memory(size_t dynamic_bytes);
    ~shared_memory();
    shared_memory(const shared_memory &) = delete;
    void poison();
    bool was_overrun() const;
};

} // namespace emulator

#endif

/* task_memory.c - how much memory a request takes while it is read, and afterwards. Any thread. */
#include "base/arith.h"
#include "server/task.h"

size_t task_read_bytes(span body, int context) {
    size_t containers = 0, values = 0;
    for (size_t i = 0; i < body.size; i++) {
        containers += body.data[i] == '{' || body.data[i] == '[';
        values += body.data[i] == ',' || body.data[i] == ':';
    }
    return MIB + 8 * body.size + 2048 * containers + 256 * values +
           16 * MIN_OF(body.size, 2 * (size_t)context);
}

size_t task_bytes(const task *t) {
    return sizeof *t + t->settings.capacity + t->tool_bytes +
           (t->prompt ? 16 * sluice_prompt_length(t->prompt) : 0);
}

#include "base/machine.h"

#include <ctype.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

typedef struct {
    const char *mount, *limits[2], *usage, *cache_keys[2];
} cgroup_files;

/* Past memory.high a process is not killed, but it is slowed to a crawl. */
static const cgroup_files CGROUP_V2 = {
    "/sys/fs/cgroup", {"memory.max", "memory.high"}, "memory.current", {"inactive_file ", "active_file "}};
static const cgroup_files CGROUP_V1 = {"/sys/fs/cgroup/memory",
                                       {"memory.limit_in_bytes"},
                                       "memory.usage_in_bytes",
                                       {"total_inactive_file ", "total_active_file "}};

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    const int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return length < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The number on the first line that begins with `key`, in bytes. */
static uint64_t read_bytes(const char *folder, const char *name, const char *key, uint64_t otherwise) {
    FILE *file = open_in(folder, name);
    if (!file) return otherwise;
    uint64_t value = otherwise;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *text = line + strlen(key);
        text += strspn(text, " \t");
        if (!isdigit((unsigned char)*text)) break; /* "max" */
        value = strtoull(text, &text, 10);
        if (strncmp(text, " kB", 3) == 0) value *= KIB;
        break;
    }
    fclose(file);
    return value;
}

static void apply_cgroup(machine_ram *ram, const char *folder, const cgroup_files *files) {
    uint64_t limit = UINT64_MAX, cache = 0;
    for (int i = 0; i < 2 && files->limits[i]; i++) {
        const uint64_t bytes = read_bytes(folder, files->limits[i], "", UINT64_MAX);
        limit = MIN_OF(limit, bytes);
    }
    if (limit == UINT64_MAX) return;
    for (int i = 0; i < 2; i++) cache += read_bytes(folder, "memory.stat", files->cache_keys[i], 0);
    const uint64_t usage = read_bytes(folder, files->usage, "", 0), held = usage - MIN_OF(usage, cache);
    ram->total_bytes = MIN_OF(ram->total_bytes, limit);
    ram->available_bytes = MIN_OF(ram->available_bytes, limit - MIN_OF(limit, held));
}

/* Walks up to the mount itself, which in a container is the container's group whatever `group` says. */
static void apply_cgroups(machine_ram *ram, const char *root, char *group, const cgroup_files *files) {
    for (;;) {
        char folder[PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s%s%s", root, files->mount, group) < (int)sizeof folder)
            apply_cgroup(ram, folder, files);
        char *slash = strrchr(group, '/');
        if (!slash) return;
        *slash = '\0';
    }
}

machine_ram machine_read_ram(const char *root) {
    machine_ram ram = {.total_bytes = read_bytes(root, "proc/meminfo", "MemTotal:", UINT64_MAX),
                       .available_bytes = read_bytes(root, "proc/meminfo", "MemAvailable:", UINT64_MAX),
                       .process_bytes = read_bytes(root, "proc/self/status", "VmRSS:", 0)};
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file) return ram;
    char line[PATH_MAX]; /* "number:controllers:/group" */
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        if (!*controllers) apply_cgroups(&ram, root, group, &CGROUP_V2);
        if (strstr(controllers, "memory")) apply_cgroups(&ram, root, group, &CGROUP_V1);
    }
    fclose(file);
    return ram;
}

uint64_t machine_storage_read_bytes(void) {
    return read_bytes("", "proc/self/io", "read_bytes:", 0);
}

#include "engine/prefix/index.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

static int compare_parents(const node_name *a, const node_name *b) {
    return memcmp(a->text, b->text, NODE_SIBLING_CHARS);
}

/* A name begins with the node's position. */
static int compare(const indexed_file *a, const indexed_file *b, index_order order) {
    const int names = strcmp(a->name.text, b->name.text), times = compare_times(a->used_at, b->used_at);
    if (order == BY_NAME) return names;
    if (order == BY_AGE) return times ? times : -names;
    const int parents = compare_parents(&a->name, &b->name);
    return parents ? parents : times ? -times : names;
}

/* The place of the first file that does not come before `file`. */
static size_t place_of(const file_index *index, const indexed_file *file, index_order order) {
    size_t low = 0, high = index->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (compare(index->sorted[order][middle], file, order) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static indexed_file *find(const file_index *index, const node_name *name) {
    const size_t at = place_of(index, &(indexed_file){.name = *name}, BY_NAME);
    if (at == index->count) return NULL;
    indexed_file *file = index->sorted[BY_NAME][at];
    return strcmp(file->name.text, name->text) == 0 ? file : NULL;
}

bool file_index_has(const file_index *index, const node_name *name) {
    return find(index, name) != NULL;
}

int file_index_siblings(const file_index *index, const node_name *name, node_name *out, int most) {
    const indexed_file newest = {.name = *name, .used_at = {.tv_sec = INT64_MAX}};
    int count = 0;
    for (size_t at = place_of(index, &newest, BY_PARENT); at < index->count && count < most; at++) {
        const node_name *sibling = &index->sorted[BY_PARENT][at]->name;
        if (compare_parents(sibling, name) != 0) break;
        out[count++] = *sibling;
    }
    return count;
}

/* ---- Changing */

static bool grow(file_index *index) {
    const size_t capacity = MAX_OF(2 * index->capacity, 64);
    for (index_order order = 0; order < INDEX_ORDERS; order++) {
        indexed_file **larger = reallocarray(index->sorted[order], capacity, sizeof(indexed_file *));
        if (!larger) return false;
        index->sorted[order] = larger;
    }
    index->capacity = capacity;
    return true;
}

static bool insert(file_index *index, const indexed_file *file, bool in_order) {
    if (index->count == index->capacity && !grow(index)) return false;
    indexed_file *copy = malloc(sizeof *copy);
    if (!copy) return false;
    *copy = *file;
    for (index_order order = 0; order < INDEX_ORDERS; order++) {
        const size_t at = in_order ? place_of(index, file, order) : index->count;
        indexed_file **slot = index->sorted[order] + at;
        memmove(slot + 1, slot, (index->count - at) * sizeof(indexed_file *));
        *slot = copy;
    }
    index->count++;
    index->bytes += file->bytes;
    return true;
}

bool file_index_append(file_index *index, const indexed_file *file) {
    return insert(index, file, false);
}

static int compare_slots(const void *a, const void *b, void *order) {
    return compare(*(indexed_file *const *)a, *(indexed_file *const *)b, *(index_order *)order);
}

void file_index_sort(file_index *index) {
    for (index_order order = 0; order < INDEX_ORDERS && index->count > 0; order++)
        qsort_r(index->sorted[order], index->count, sizeof(indexed_file *), compare_slots, &order);
}

void file_index_forget(file_index *index, const node_name *name) {
    /* A listing can give a name twice, if the file is replaced meanwhile. */
    for (indexed_file *file; (file = find(index, name)) != NULL; free(file)) {
        for (index_order order = 0; order < INDEX_ORDERS; order++) {
            indexed_file **slot = index->sorted[order] + place_of(index, file, order);
            while (*slot != file) slot++;
            memmove(slot, slot + 1,
                    (index->sorted[order] + index->count - 1 - slot) * sizeof(indexed_file *));
        }
        index->count--;
        index->bytes -= file->bytes;
    }
}

bool file_index_put(file_index *index, const indexed_file *file) {
    file_index_forget(index, &file->name);
    return insert(index, file, true);
}

void file_index_clear(file_index *index) {
    for (size_t i = 0; i < index->count; i++) free(index->sorted[BY_NAME][i]);
    for (index_order order = 0; order < INDEX_ORDERS; order++) free(index->sorted[order]);
    *index = (file_index){0};
}

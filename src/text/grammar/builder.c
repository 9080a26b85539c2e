#include "text/grammar/builder.h"

#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/arith.h"
#include "base/utf8.h"

enum { MAX_STEPS = 10000000, FIRST_CHUNK_BYTES = 8192, LARGEST_CHUNK_BYTES = 1 << 20, FIRST_LIST_ITEMS = 8 };

struct pool_chunk {
    struct pool_chunk *next;
    max_align_t data[];
};

void pool_free(pool *p) {
    while (p->chunks) {
        struct pool_chunk *next = p->chunks->next;
        free(p->chunks);
        p->chunks = next;
    }
    *p = (pool){0};
}

/* ---- Refusals */

/* A path from the root, as a list on the stack that starts at its end. */
typedef struct path {
    const struct path *parent;
    const char *key; /* NULL in an array */
    size_t index;
} path;

static void write_pointer(buffer *out, const path *p) {
    if (!p) return;
    write_pointer(out, p->parent);
    char index[24];
    snprintf(index, sizeof index, "%zu", p->index);
    const utf8_excerpt key = utf8_excerpt_of(span_of(p->key ? p->key : index));
    buffer_append_byte(out, '/');
    for (const char *c = key.text; *c; c++) {
        if (*c == '~' || *c == '/')
            buffer_append_string(out, *c == '~' ? "~0" : "~1");
        else
            buffer_append_byte(out, *c);
    }
}

/* Only a refusal needs a schema's place, so it is searched for then, and never tracked. */
static bool find_pointer(buffer *out, json_object *value, json_object *wanted, const path *here) {
    if (value == wanted) {
        write_pointer(out, here);
        return true;
    }
    if (json_object_is_type(value, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(value, member) {
            if (find_pointer(out, member.val, wanted, &(path){here, member.key, 0})) return true;
        }
    }
    for (size_t i = 0, count = json_length(value); i < count; i++)
        if (find_pointer(out, json_object_array_get_idx(value, i), wanted, &(path){here, NULL, i}))
            return true;
    return false;
}

static void name_the_place(builder *b) {
    enum { MAX_POINTER_BYTES = 200 };
    buffer_truncate(&b->text, 0);
    if (b->schema && find_pointer(&b->text, b->root, b->schema, NULL)) {
        const span whole = buffer_span(&b->text);
        const size_t shown = utf8_valid_size((span){whole.data, MIN_OF(whole.size, MAX_POINTER_BYTES)});
        const char *more = shown < whole.size ? "..." : "";
        if (b->keyword)
            error_prefix(&b->error, "\"%s\" at #%.*s%s", b->keyword, (int)shown, whole.data, more);
        else
            error_prefix(&b->error, "the schema at #%.*s%s", (int)shown, whole.data, more);
    }
    if (b->tool.size) error_prefix(&b->error, "tool \"%s\"", utf8_excerpt_of(b->tool).text);
}

void builder_refuse(builder *b, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(b->error.message, sizeof b->error.message, format, arguments);
    va_end(arguments);
    b->error.status = SLUICE_E_ARGUMENT;
    name_the_place(b);
    longjmp(b->exit, 1);
}

static _Noreturn void out_of_memory(builder *b) {
    error_set(&b->error, SLUICE_E_MEMORY, "out of memory for a grammar");
    longjmp(b->exit, 1);
}

/* A function of its own, so that the builder is no local variable of the one that calls setjmp(). */
static bool completes(builder *b, void (*build)(builder *, void *), void *context) {
    if (setjmp(b->exit)) return false;
    build(b, context);
    return true;
}

sluice_status builder_run(void (*build)(builder *, void *), void *context, size_t max_bytes, pool *kept,
                          sluice_error *err) {
    builder b = {.max_bytes = max_bytes ? MIN_OF(max_bytes, GRAMMAR_MAX_BYTES) : GRAMMAR_MAX_BYTES};
    const bool completed = completes(&b, build, context);
    pool_free(&b.scratch);
    buffer_free(&b.text);
    if (completed) {
        *kept = b.kept;
        return SLUICE_OK;
    }
    pool_free(&b.kept);
    if (err) *err = b.error;
    return b.error.status == SLUICE_E_MEMORY ? SLUICE_E_MEMORY : SLUICE_E_ARGUMENT;
}

/* ---- Work and memory */

void builder_spend(builder *b, size_t steps) {
    b->steps += steps;
    if (b->steps > MAX_STEPS)
        builder_refuse(b, "too complex: compiling takes more than %d steps; simplify the schema", MAX_STEPS);
}

static _Noreturn void refuse_size(builder *b) {
    if (b->max_bytes == GRAMMAR_MAX_BYTES)
        builder_refuse(b, "too large: compiling takes more than %d MiB; simplify the schema",
                       GRAMMAR_MAX_BYTES >> 20);
    error_set(&b->error, SLUICE_E_MEMORY,
              "compiling a grammar takes more than the %zu bytes that it was given", b->max_bytes);
    longjmp(b->exit, 1);
}

void *builder_take(builder *b, pool *from, size_t bytes) {
    bytes = ROUND_UP(MAX_OF(bytes, 1), _Alignof(max_align_t));
    if (bytes > from->free_bytes) {
        const size_t usual = MIN_OF(from->bytes + FIRST_CHUNK_BYTES, LARGEST_CHUNK_BYTES);
        const size_t size = MAX_OF(bytes, usual);
        if (size > b->max_bytes - b->kept.bytes - b->scratch.bytes) refuse_size(b);
        struct pool_chunk *chunk = malloc(sizeof *chunk + size);
        if (!chunk) out_of_memory(b);
        chunk->next = from->chunks;
        *from = (pool){chunk, from->bytes + size, size};
    }
    builder_spend(b, 1 + bytes / 8);
    from->free_bytes -= bytes;
    return memset((char *)from->chunks->data + from->free_bytes, 0, bytes);
}

span builder_text(builder *b) {
    if (b->text.failed) out_of_memory(b);
    return buffer_span(&b->text);
}

/* A list's capacity is a power of two, so its count says when it is full. */
void *builder_grow(builder *b, void *items, size_t count, size_t item_bytes) {
    if (count == 0) return SCRATCH(b, char, FIRST_LIST_ITEMS *item_bytes);
    if (count < FIRST_LIST_ITEMS || (count & (count - 1))) return items;
    return memcpy(SCRATCH(b, char, 2 * count * item_bytes), items, count * item_bytes);
}

static uint32_t *slot_of(builder *b, const interner *table, span key) {
    for (size_t i = XXH3_64bits(key.data, key.size);; i++) {
        uint32_t *slot = &table->slots[i & (table->slot_count - 1)];
        builder_spend(b, 4 + key.size / 16);
        if (!*slot || span_equal(table->keys.at[*slot - 1], key)) return slot;
    }
}

size_t builder_intern(builder *b, interner *table, const void *key, size_t bytes) {
    if (2 * table->keys.count >= table->slot_count) {
        table->slot_count = MAX_OF(4 * table->slot_count, 64);
        table->slots = SCRATCH(b, uint32_t, table->slot_count);
        for (uint32_t i = 0; i < table->keys.count; i++) *slot_of(b, table, table->keys.at[i]) = i + 1;
    }
    uint32_t *slot = slot_of(b, table, (span){key, bytes});
    if (!*slot) {
        char *copy = SCRATCH(b, char, bytes);
        if (bytes) memcpy(copy, key, bytes);
        PUSH(b, table->keys, (span){copy, bytes});
        *slot = (uint32_t)table->keys.count;
    }
    return *slot - 1;
}

bool interner_has(builder *b, const interner *table, const void *key, size_t bytes) {
    return table->slot_count && *slot_of(b, table, (span){key, bytes});
}

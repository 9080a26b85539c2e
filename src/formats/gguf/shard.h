/* shard.h - one GGUF file: its descriptor and its parsed header. Private to this folder.
 * Nothing in a file is trusted: a count is held against the limits below and against the bytes that
 * remain before anything is allocated for it. */
#ifndef SLUICE_FORMATS_GGUF_SHARD_H
#define SLUICE_FORMATS_GGUF_SHARD_H

#include "formats/gguf/format.h"
#include "formats/gguf/gguf.h"

/* The published files have a 9.5 MB header, under 100 keys, under 2,000 tensors and up to 40 shards. */
enum {
    MAX_HEADER_BYTES = 32 << 20,
    MAX_SET_HEADER_BYTES = 64 << 20, /* of all the shards together */
    MAX_KEYS = 1 << 14,
    MAX_TENSORS = 1 << 16,
    MAX_SHARDS = 512,
    MAX_KEY_BYTES = 1024,
    MAX_TENSOR_NAME_BYTES = 127
};

struct gguf_value {
    gguf_string key;
    gguf_kind kind; /* of the elements, in an array */
    bool array;
    size_t length;
    const char *data;
    uint32_t *starts; /* strings only: where each lies, from `data` */
};

typedef struct {
    gguf_tensor tensor;
    char name[MAX_TENSOR_NAME_BYTES + 1];
} named_tensor;

typedef struct {
    char *path;
    int fd;
    uint64_t file_bytes, header_bytes;
    struct timespec modified; /* before the header was read */
    char *header;
    gguf_value *values; /* sorted by key */
    size_t value_count;
    named_tensor *tensors; /* in the file's order */
    size_t tensor_count;
} gguf_shard;

/* On failure, as after shard_close(), `shard` is all zeros. */
sluice_status shard_open(gguf_shard *shard, const char *path, sluice_error *err);
void shard_close(gguf_shard *shard);

const gguf_value *shard_find(const gguf_shard *shard, const char *key);

/* Frees the keys and their values. The tensors stay. */
void shard_drop_keys(gguf_shard *shard);

#endif

/* writer.h - builds the header of one GGUF file in memory, and lays out its tensors. The caller then
 * writes each tensor's bytes where they belong, in any order and from any thread.
 * It checks nothing, so tests can build bad files with it. A failed allocation is remembered and reported
 * by gguf_writer_start(). One thread uses a writer at a time. */
#ifndef SLUICE_FORMATS_GGUF_WRITER_H
#define SLUICE_FORMATS_GGUF_WRITER_H

#include "base/buffer.h"
#include "formats/gguf/format.h"
#include "formats/gguf/gguf.h"

/* Starts as {0}. */
typedef struct {
    buffer keys, tensors;
    uint64_t key_count, tensor_count;
    uint64_t data_bytes;    /* with the padding after each tensor */
    gguf_kind element_kind; /* of the key added last */
} gguf_writer;

void gguf_writer_free(gguf_writer *w);

/* `kind` is any kind of number, or GGUF_BOOL, and must be able to hold `value`. */
void gguf_put_number(gguf_writer *w, const char *key, gguf_kind kind, double value);
void gguf_put_text(gguf_writer *w, const char *key, const char *text);

/* Follow it with exactly `length` pushes. */
void gguf_put_array(gguf_writer *w, const char *key, gguf_kind kind, uint64_t length);
void gguf_push_number(gguf_writer *w, double value);
void gguf_push_text(gguf_writer *w, span text);

/* Adds a tensor with bytes of its own, and returns their offset from the start of the data. */
uint64_t gguf_put_tensor(gguf_writer *w, const char *name, quant_type type, int dims, const uint64_t *ne);

/* Adds a tensor at a given offset, as when it shares the bytes of an earlier one. */
void gguf_put_tensor_at(gguf_writer *w, const char *name, quant_type type, int dims, const uint64_t *ne,
                        uint64_t offset);

/* Both hold once the last key and tensor have been added. */
uint64_t gguf_writer_data_start(const gguf_writer *w);
uint64_t gguf_writer_file_bytes(const gguf_writer *w);

/* Writes the header to the empty file `fd` and gives the file its full length, with the data a hole. */
sluice_status gguf_writer_start(const gguf_writer *w, int fd, const char *path, sluice_error *err);

#endif

#include "engine/prefix/fingerprint.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/arith.h"

/* Enough tokens to close a pool of index keys, and few, since each may fetch its experts from disk. */
enum { PROBE_TOKENS = 5, SAMPLE_BYTES = 1024 };

static void mix(node_key *key, const void *data, size_t size) {
    for (size_t done = 0; done < size; done += SAMPLE_BYTES)
        *key = node_key_after(*key, (const char *)data + done, MIN_OF(SAMPLE_BYTES, size - done));
}

static sluice_status mix_files(node_key *key, const gguf *file, sluice_error *err) {
    for (int i = 0; i < gguf_shard_count(file); i++) {
        struct stat shard;
        if (stat(gguf_shard_path(file, i), &shard) != 0)
            return FAIL(err, SLUICE_E_IO, "cannot examine %s: %s", gguf_shard_path(file, i), strerror(errno));
        const int64_t facts[] = {shard.st_size, shard.st_mtim.tv_sec, shard.st_mtim.tv_nsec};
        mix(key, facts, sizeof facts);
    }
    return SLUICE_OK;
}

static sluice_status mix_tensors(node_key *key, const gguf *file, sluice_error *err) {
    for (size_t i = 0; i < gguf_tensor_count(file); i++) {
        const gguf_tensor *t = gguf_tensor_at(file, i);
        uint8_t sample[SAMPLE_BYTES];
        const uint64_t bytes = MIN_OF(t->bytes, sizeof sample);
        TRY(gguf_read(file, t, (t->bytes - bytes) / 2, sample, bytes, err));
        mix(key, t->name, strlen(t->name) + 1);
        mix(key, sample, bytes);
    }
    return SLUICE_OK;
}

static sluice_status mix_probe(node_key *key, sequence *s, int vocab, sluice_error *err) {
    static const int32_t tokens[PROBE_TOKENS] = {1, 2, 3, 4, 5};
    const int count = MIN_OF(PROBE_TOKENS, MIN_OF(s->context, vocab - 1));
    float *logits = calloc(vocab, sizeof *logits);
    if (!logits) return FAIL(err, SLUICE_E_MEMORY, "no memory for a row of logits");
    sluice_status status = sequence_run(s, (model_batch){.device_only = true}, tokens, count, err);
    if (status == SLUICE_OK) status = model_logits(s->model, count - 1, 1, logits, err);
    mix(key, logits, vocab * sizeof *logits);
    sequence_truncate(s, 0);
    free(logits);
    return status;
}

sluice_status fingerprint(node_key *out, const sluice_model *file, const backend *be, sequence *s,
                          sluice_error *err) {
    *out = (node_key){0};
    const uint64_t layout[] = {NODE_FORMAT, PAGE_TOKENS, model_page_bytes(s->model),
                               model_state_bytes(s->model)};
    mix(out, layout, sizeof layout);
    /* The CPU's name gives its threads, which change no bit. */
    if (be->device->is_gpu) mix(out, be->device->name, strlen(be->device->name));
    TRY(mix_files(out, file->source->file, err));
    TRY(mix_tensors(out, file->source->file, err));
    return mix_probe(out, s, file->info.vocab, err);
}

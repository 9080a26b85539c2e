#include "engine/prefix/fingerprint.h"

#include <stdlib.h>

#include "base/arith.h"

/* Enough tokens to close a pool of index keys, and few, since each may fetch its experts from disk. */
enum { PROBE_TOKENS = 5, SAMPLE_BYTES = 1024 };

/* Rises when what a GPU has stored must be computed again for a reason that the probe may miss. Files with no
 * revision do not say where CPU offload had a part. */
enum { GPU_REVISION = 3 };

static void mix(node_key *key, const void *data, size_t size) {
    for (size_t done = 0; done < size; done += SAMPLE_BYTES)
        *key = node_key_after(*key, (const char *)data + done, MIN_OF(SAMPLE_BYTES, size - done));
}

/* Not for the CPU, whose name gives its threads, which change no bit. */
static void mix_gpu(node_key *key, const device_context *gpu) {
    const uint64_t revision = GPU_REVISION;
    mix(key, gpu->name, strlen(gpu->name));
    mix(key, &revision, sizeof revision);
}

static void mix_files(node_key *key, const gguf *file) {
    for (int i = 0; i < gguf_shard_count(file); i++) {
        const struct timespec modified = gguf_shard_modified(file, i);
        const int64_t facts[] = {(int64_t)gguf_shard_bytes(file, i), modified.tv_sec, modified.tv_nsec};
        mix(key, facts, sizeof facts);
    }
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
    sluice_status status = sequence_run(s, (batch){.reproducible = true}, tokens, count, err);
    if (status == SLUICE_OK) status = stage_logits(s->stage, count - 1, 1, logits, err);
    mix(key, logits, vocab * sizeof *logits);
    sequence_truncate(s, 0);
    free(logits);
    return status;
}

sluice_status fingerprint(node_key *out, sequence *s, sluice_error *err) {
    *out = (node_key){0};
    const uint64_t layout[] = {NODE_FORMAT, PAGE_TOKENS, stage_page_bytes(s->stage),
                               stage_state_bytes(s->stage)};
    mix(out, layout, sizeof layout);
    if (s->stage->device->is_gpu) mix_gpu(out, s->stage->device);
    mix_files(out, s->stage->source->file);
    TRY(mix_tensors(out, s->stage->source->file, err));
    TRY(gguf_watch_check(s->stage->watch, err)); /* so those bytes are of the weights that were loaded */
    return mix_probe(out, s, s->stage->config->vocab, err);
}

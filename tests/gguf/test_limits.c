/* Headers that claim too much, in sparse files of a terabyte, where zeros read as empty strings. Each is
 * refused in little memory, and after reading little, which bounds the time without a clock. */
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include "base/arith.h"
#include "formats/gguf/shard.h"
#include "model/dialects.h"
#include "models/source.h"

#define SPARSE_BYTES (1024 * GIB)

enum { MOST_BYTES = 100 * 1000 * 1000, MOST_READ_BYTES = 160 << 20, FILLER_STRINGS = 3800000 };

static test_path shard_path(int index, int count) {
    char name[64];
    snprintf(name, sizeof name, "m-%05d-of-%05d.gguf", index + 1, count);
    return scratch_path(name);
}

static void save_sparse(gguf_writer *w, int index, int count) {
    const test_path path = shard_path(index, count);
    resize_file(save_gguf(w, strrchr(path.text, '/') + 1).text, SPARSE_BYTES);
}

/* ---- Counts and lengths. Each of these writes a file or a set, given a number to claim. */

static void claim_tensors(uint64_t count) {
    save_sparse(&(gguf_writer){.tensor_count = count}, 0, 1);
}

static void claim_keys(uint64_t count) {
    save_sparse(&(gguf_writer){.key_count = count}, 0, 1);
}

static void claim_array(gguf_kind kind, uint64_t length) {
    gguf_writer w = {0};
    gguf_put_array(&w, "k", kind, length);
    save_sparse(&w, 0, 1);
}

static void claim_numbers(uint64_t length) {
    claim_array(GGUF_F64, length);
}

static void claim_strings(uint64_t length) {
    claim_array(GGUF_STRING, length);
}

static void claim_string_bytes(uint64_t size) {
    gguf_writer w = {0};
    gguf_put_text(&w, "general.architecture", "");
    memcpy(w.keys.data + w.keys.size - sizeof size, &size, sizeof size);
    save_sparse(&w, 0, 1);
}

static void claim_shards(uint64_t count) {
    gguf_writer w = {0};
    gguf_put_number(&w, "split.count", GGUF_U64, (double)count);
    save_sparse(&w, 0, 1);
}

static void put_tensors(gguf_writer *w, int shard, int count) {
    for (int i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "%d.%d", shard, i);
        gguf_put_tensor_at(w, name, QUANT_F32, 1, (uint64_t[]){1}, 0);
    }
}

/* Every shard has a header of nearly the largest size. */
static void save_large_headers(int count, int tensors) {
    for (int i = 0; i < count; i++) {
        gguf_writer w = {0};
        gguf_put_number(&w, "split.count", GGUF_U16, count);
        gguf_put_number(&w, "split.no", GGUF_U16, i);
        gguf_put_array(&w, "k", GGUF_STRING, FILLER_STRINGS);
        for (int s = 0; tensors && s < FILLER_STRINGS; s++) gguf_push_text(&w, (span){0});
        put_tensors(&w, i, tensors);
        save_sparse(&w, i, count);
    }
}

static void claim_headers(uint64_t count) {
    save_large_headers((int)count, 0);
}

static void claim_headers_and_tensors(uint64_t count) {
    save_large_headers((int)count, MAX_TENSORS);
}

/* ---- Models, with every tensor that their keys call for */

static void put_model(gguf_writer *w, const char *edits) {
    sluice_error err;
    gguf *file;
    model_config config;
    put_keys(w, dsa_keys, "", GGUF_U64);
    ASSERT_OK(gguf_open(&file, save_gguf(w, "keys.gguf").text, &err));
    ASSERT_OK(config_read(&config, file, &err));
    gguf_close(file);
    config.vocab = MAX_VOCAB;
    for (const sublayer *s = config.sublayer; s < config.sublayer + config.sublayers; s++) {
        const tensor_specs specs = sublayer_tensors(&config, s);
        for (const tensor_spec *spec = specs.of; spec < specs.of + MAX_KIND_TENSORS; spec++) {
            if (!spec->name) continue;
            const stored_tensor t = tensor_as_stored(&config, s, spec);
            gguf_put_tensor_at(w, t.name, QUANT_F16, t.dims, t.ne, 0);
        }
    }
    put_keys(w, dsa_keys, edits, GGUF_U64);
}

static void claim_key(const char *key, uint64_t value) {
    char edit[64];
    snprintf(edit, sizeof edit, "%s=%llu", key, (unsigned long long)value);
    gguf_writer w = {0};
    put_model(&w, edit);
    save_sparse(&w, 0, 1);
}

static void claim_layers(uint64_t count) {
    claim_key("block_count", count);
}

static void claim_vocabulary(uint64_t count) {
    claim_key("vocab_size", count);
}

static void claim_context(uint64_t count) {
    claim_key("context_length", count);
}

static void claim_experts(uint64_t count) {
    claim_key("expert_count", count);
}

/* The tokens fill what the merges leave of the header. Enough merges are true to touch all of their table. */
static void save_vocabulary(uint64_t tokens, uint64_t merges) {
    enum { LETTERS = 94, PAIRS = LETTERS * LETTERS, TRUE_MERGES = PAIRS * 11 };
    gguf_writer w = {0};
    put_model(&w, "vocab_size=1048576");
    gguf_put_text(&w, "tokenizer.ggml.model", "gpt2");
    gguf_put_text(&w, "tokenizer.ggml.pre", "glm4");
    gguf_put_array(&w, "tokenizer.ggml.token_type", GGUF_U8, tokens);
    for (uint64_t i = 0; i < tokens; i++) gguf_push_number(&w, 1);
    gguf_put_array(&w, "tokenizer.ggml.merges", GGUF_STRING, merges);
    for (uint64_t i = 0; i < merges; i++) {
        const char line[] = {(char)('!' + i % LETTERS), (char)('!' + i / LETTERS % LETTERS), ' ',
                             (char)('!' + i / PAIRS)};
        gguf_push_text(&w, (span){line, i < TRUE_MERGES ? sizeof line : 0});
    }
    gguf_put_array(&w, "tokenizer.ggml.tokens", GGUF_STRING, tokens);
    const size_t longest = (MAX_HEADER_BYTES - w.keys.size - w.tensors.size) / tokens - sizeof(uint64_t);
    for (uint64_t i = 0; i < tokens; i++) {
        const size_t size = i < LETTERS                         ? 1
                            : i < LETTERS + PAIRS               ? 2
                            : i < PAIRS + LETTERS + TRUE_MERGES ? 3
                                                                : longest;
        char spelling[32];
        uint64_t digits = i - (size > 1 ? LETTERS : 0) - (size > 2 ? PAIRS : 0);
        for (size_t at = 0; at < sizeof spelling; at++, digits /= LETTERS)
            spelling[at] = (char)('!' + digits % LETTERS);
        gguf_push_text(&w, (span){spelling, size});
    }
    save_sparse(&w, 0, 1);
}

static void claim_tokens(uint64_t count) {
    save_vocabulary(count, 1);
}

static void claim_merges(uint64_t count) {
    save_vocabulary(MAX_VOCAB, count);
}

static const struct {
    void (*write)(uint64_t claimed);
    uint64_t claimed;
    int shards;
    const char *refusal;
} cases[] = {
    {claim_tensors, 1ULL << 34, 1, "claims 17179869184 tensors"},
    {claim_tensors, MAX_TENSORS, 1, "tensor name at byte 24 has 0 bytes"},
    {claim_keys, 1ULL << 34, 1, "17179869184 keys"},
    {claim_numbers, 1ULL << 36, 1, "runs past the 32 MiB"},
    {claim_numbers, 1ULL << 61, 1, "runs past the 32 MiB"},
    {claim_strings, 1ULL << 36, 1, "runs past the 32 MiB"},
    {claim_strings, 4190000, 1, "general.architecture is missing"},
    {claim_string_bytes, 1ULL << 39, 1, "runs past the 32 MiB"},
    {claim_string_bytes, 31 << 20, 1, "the architecture is"},
    {claim_shards, 1ULL << 31, 1, "split.count is not a number up to 512"},
    {claim_headers, MAX_SHARDS, MAX_SHARDS, "more than 64 MiB of headers"},
    {claim_headers_and_tensors, 2, 2, "more than 65536 tensors"},
    {claim_layers, 1ULL << 32, 1, "block_count is 4294967296"},
    {claim_vocabulary, 1ULL << 31, 1, "vocab_size is 2147483648"},
    {claim_context, 1ULL << 62, 1, "context_length is 4611686018427387904"},
    {claim_experts, 1ULL << 20, 1, "expert_count is 1048576"},
    {claim_tokens, 3000000, 1, "3000000 tokens; the limit is 1048576"},
    {claim_merges, 1 << 21, 1, "2097152 merges; the limit is 524288"},
    {claim_merges, 1 << 19, 1, "entry 97196 of tokenizer.ggml.merges"},
};

/* 0 if the kernel does not count them. */
static uint64_t bytes_read(void) {
    char line[64] = "rchar: 0";
    const int fd = open("/proc/self/io", O_RDONLY);
    if (fd >= 0) ck_assert_int_gt(read(fd, line, sizeof line - 1), 0);
    if (fd >= 0) close(fd);
    return strtoull(line + strlen("rchar: "), NULL, 10);
}

/* A model whose vocabulary is at fault still opens, and is refused for text. */
static sluice_status open_for_text(const char *path, sluice_error *err) {
    sluice_model *model;
    sluice_prompt *prompt;
    TRY(sluice_model_open(&model, path, err));
    const sluice_status status = sluice_prompt_from_text(&prompt, model, (sluice_text){"a", 1}, err);
    sluice_prompt_free(prompt);
    sluice_model_close(model);
    return status;
}

START_TEST(an_absurd_header_is_refused_cheaply) {
    const pid_t writer = fork(); /* whose memory is not counted */
    if (writer == 0) {
        cases[_i].write(cases[_i].claimed);
        _exit(0);
    }
    int status = -1;
    ck_assert(waitpid(writer, &status, 0) == writer && status == 0);

    sluice_error err;
    const uint64_t read_before = bytes_read();
    const clock_t start = clock();
    ck_assert_int_ne(open_for_text(shard_path(0, cases[_i].shards).text, &err), SLUICE_OK);
    const uint64_t read_bytes = bytes_read() - read_before;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("%5.3f s, %3ld MB at the peak: %s\n", (double)(clock() - start) / CLOCKS_PER_SEC,
           usage.ru_maxrss * 1024 / 1000000, cases[_i].refusal);
    fflush(stdout);
    for (int i = 0; i < cases[_i].shards; i++) unlink(shard_path(i, cases[_i].shards).text);

    ck_assert_msg(strstr(err.message, cases[_i].refusal), "%s", err.message);
    ck_assert_int_lt(usage.ru_maxrss * 1024, MOST_BYTES);
    ck_assert_uint_lt(read_bytes, MOST_READ_BYTES);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("limits");
    TCase *tests = tcase_create("limits");
    tcase_add_loop_test(tests, an_absurd_header_is_refused_cheaply, 0, COUNT_OF(cases));
    suite_add_tcase(suite, tests);
    return suite;
}

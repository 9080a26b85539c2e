#include "cli/input.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/utf8.h"
#include "cli/console.h"

/* Some fifty times what the longest context holds. It stops a model or a device given by mistake. */
enum { MAX_INPUT_MIB = 256 };

static bool read_all(input *in, FILE *file, sluice_error *err) {
    for (size_t capacity = 1 << 16;; capacity *= 2) {
        char *grown = realloc(in->data, capacity + 2);
        if (!grown) return fail(err, "no memory to read %s", in->origin);
        in->data = grown;
        in->size += fread(in->data + in->size, 1, capacity + 1 - in->size, file);
        in->data[in->size] = '\0';
        if (ferror(file)) return fail(err, "cannot read %s: %s", in->origin, strerror(errno));
        if (in->size <= capacity) return true;
        if (capacity >= (size_t)MAX_INPUT_MIB << 20)
            return fail(err, "%s is longer than the limit of %d MiB", in->origin, MAX_INPUT_MIB);
    }
}

static bool starts_with(const input *in, const char *mark, size_t size) {
    return in->size >= size && memcmp(in->data, mark, size) == 0;
}

static size_t put_utf8(char *out, uint32_t c) {
    static const uint8_t lead[] = {0, 0xc0, 0xe0, 0xf0};
    const int tail = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    out[0] = (char)(lead[tail] | c >> 6 * tail);
    for (int i = 1; i <= tail; i++) out[i] = (char)(0x80 | (c >> 6 * (tail - i) & 0x3f));
    return (size_t)tail + 1;
}

static uint32_t utf16_unit(const input *in, size_t offset) {
    const uint8_t *bytes = (const uint8_t *)in->data;
    const bool big_endian = bytes[0] == 0xfe;
    return (uint32_t)bytes[offset + !big_endian] << 8 | bytes[offset + big_endian];
}

/* Not iconv(), whose converters are missing from minimal systems. */
static bool convert_utf16(input *in, sluice_error *err) {
    if (in->size % 2 != 0)
        return fail(err, "%s is marked as UTF-16, but has an odd size of %zu bytes", in->origin, in->size);
    char *out = malloc(in->size / 2 * 3 + 1);
    if (!out) return fail(err, "no memory to convert %s from UTF-16", in->origin);
    size_t size = 0;
    for (size_t offset = 2; offset < in->size; offset += 2) {
        uint32_t c = utf16_unit(in, offset);
        if (c >> 10 == 0xd800 >> 10 && offset + 2 < in->size &&
            utf16_unit(in, offset + 2) >> 10 == 0xdc00 >> 10) {
            offset += 2;
            c = 0x10000 + ((c & 0x3ff) << 10 | (utf16_unit(in, offset) & 0x3ff));
        } else if (c >= 0xd800 && c < 0xe000) {
            free(out);
            return fail(err, "%s is not valid UTF-16: half a character at byte %zu", in->origin, offset);
        }
        size += put_utf8(out + size, c);
    }
    out[size] = '\0';
    free(in->data);
    in->data = out;
    in->size = size;
    return true;
}

/* Mixed endings are left alone: there the carriage returns may be what the text is about. */
static void convert_line_ends(input *in) {
    if (!memchr(in->data, '\n', in->size)) {
        for (size_t i = 0; i < in->size; i++)
            if (in->data[i] == '\r') in->data[i] = '\n';
        return;
    }
    for (size_t i = 0; i < in->size; i++)
        if (in->data[i] == '\n' && (i == 0 || in->data[i - 1] != '\r')) return;
    size_t size = 0;
    for (size_t i = 0; i < in->size; i++)
        if (in->data[i] != '\r' || in->data[i + 1] != '\n') in->data[size++] = in->data[i];
    in->data[size] = '\0';
    in->size = size;
}

/* By line and column, since converting has moved the bytes. */
static bool check_text(const input *in, sluice_error *err) {
    const size_t zero = strlen(in->data), valid = utf8_valid_size((span){in->data, zero});
    if (valid == in->size) return true;
    const size_t bad = zero < in->size ? zero : valid;
    size_t line = 1, column = 1;
    for (size_t i = 0; i < bad; i++) {
        line += in->data[i] == '\n';
        column = in->data[i] == '\n' ? 1 : column + ((in->data[i] & 0xc0) != 0x80);
    }
    if (bad == zero)
        return fail(
            err,
            "%s has a zero byte at line %zu, column %zu, so it is binary, or UTF-16 with no byte order "
            "mark: save it as UTF-8",
            in->origin, line, column);
    return fail(
        err,
        "%s is not UTF-8 at line %zu, column %zu (byte 0x%02x), so it is cut short, or in another encoding "
        "such as Windows-1252 or GBK: save it as UTF-8",
        in->origin, line, column, (unsigned)(uint8_t)in->data[bad]);
}

static bool decode(input *in, sluice_error *err) {
    if (starts_with(in, "\xff\xfe\0\0", 4) || starts_with(in, "\0\0\xfe\xff", 4))
        return fail(err, "%s is UTF-32: save it as UTF-8", in->origin);
    if (starts_with(in, "\xef\xbb\xbf", 3)) {
        in->size -= 3;
        memmove(in->data, in->data + 3, in->size + 1);
    } else if (starts_with(in, "\xff\xfe", 2) || starts_with(in, "\xfe\xff", 2)) {
        if (!convert_utf16(in, err)) return false;
    }
    convert_line_ends(in);
    return check_text(in, err);
}

bool input_read(input *in, const char *path, sluice_error *err) {
    if (strcmp(path, "-") == 0) {
        *in = (input){.origin = "standard input"};
        return read_all(in, stdin, err) && decode(in, err);
    }
    *in = (input){.origin = path};
    FILE *file = fopen(path, "rbe");
    if (!file) return fail(err, "cannot open %s: %s", path, strerror(errno));
    const bool ok = read_all(in, file, err);
    fclose(file);
    return ok && decode(in, err);
}

bool input_blame(const input *in, sluice_error *err) {
    const sluice_error cause = *err;
    return cause.status == SLUICE_E_ARGUMENT && fail(err, "%s: %s", in->origin, cause.message);
}

const char *prompt_source_misuse(const prompt_source *source) {
    if (source->text && source->path) return "give -p or -f, not both";
    if (!source->text && !source->path && isatty(STDIN_FILENO))
        return "give the text with -p or -f, or pipe it to standard input";
    return NULL;
}

bool prompt_source_read(const prompt_source *source, input *in, sluice_error *err) {
    if (!source->text) return input_read(in, source->path ? source->path : "-", err);
    *in = (input){.data = strdup(source->text), .size = strlen(source->text), .origin = "the prompt"};
    return in->data || fail(err, "no memory for the prompt");
}

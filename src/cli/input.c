#include "cli/input.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <iconv.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/utf8.h"
#include "cli/console.h"

enum { PIPE_WAIT_SECONDS = 3 };

/* ---- Bytes */

/* Whether a read would return, with bytes or at the end. False too if a signal comes first. */
static bool becomes_readable(int fd, int seconds) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 1000 * seconds) > 0;
}

static bool check_size(const input *in, sluice_error *err) {
    if (in->text.failed) return fail(err, "no memory to read %s", in->origin);
    return in->text.size <= MAX_INPUT_MIB * MIB ||
           fail(err, "%s is longer than the limit of %d MiB", in->origin, MAX_INPUT_MIB);
}

static bool read_all(input *in, int fd, sluice_error *err) {
    bool said = false;
    while (!interrupted()) {
        if (!becomes_readable(fd, PIPE_WAIT_SECONDS)) {
            if (!said && !interrupted() && !isatty(fd)) say("waiting for the end of %s", in->origin);
            said = true;
            continue;
        }
        char bytes[1 << 16];
        const ssize_t got = read(fd, bytes, sizeof bytes);
        if (got == 0) return true;
        if (got < 0 && errno != EINTR && errno != EAGAIN)
            return fail(err, "cannot read %s: %s", in->origin, strerror(errno));
        if (got > 0) buffer_append(&in->text, (span){bytes, (size_t)got});
        if (!check_size(in, err)) return false;
    }
    return fail(err, "interrupted");
}

/* ---- Text */

static bool starts_with(const input *in, const char *mark, size_t size) {
    return in->text.size >= size && memcmp(in->text.data, mark, size) == 0;
}

/* iconv() takes the byte order from the mark, and drops it. */
static bool convert_utf16(input *in, sluice_error *err) {
    const size_t size = in->text.size, capacity = size / 2 * 3 + 1;
    if (size % 2 != 0)
        return fail(err, "%s is marked as UTF-16, but has an odd size of %zu bytes", in->origin, size);
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return fail(err, "%s is UTF-16, for which this system has no converter: save it as UTF-8",
                    in->origin);
    char *utf8 = malloc(capacity), *to = utf8, *from = in->text.data;
    size_t unread = size, room = capacity;
    if (utf8) iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    if (!utf8) return fail(err, "no memory to convert %s from UTF-16", in->origin);
    *to = '\0';
    buffer_free(&in->text);
    in->text = (buffer){.data = utf8, .size = capacity - room, .capacity = capacity};
    return unread == 0 ||
           fail(err, "%s is not valid UTF-16: half a character at byte %zu", in->origin, size - unread);
}

/* Mixed endings are left alone: there the carriage returns may be what the text is about. */
static void convert_line_ends(buffer *text) {
    if (!memchr(text->data, '\n', text->size)) {
        for (size_t i = 0; i < text->size; i++)
            if (text->data[i] == '\r') text->data[i] = '\n';
        return;
    }
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] == '\n' && (i == 0 || text->data[i - 1] != '\r')) return;
    size_t size = 0;
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n') text->data[size++] = text->data[i];
    buffer_truncate(text, size);
}

/* By line and column, since converting has moved the bytes. */
static bool check_text(const input *in, sluice_error *err) {
    const size_t zero = strlen(in->text.data), valid = utf8_valid_size((span){in->text.data, zero});
    if (valid == in->text.size) return true;
    const size_t bad = zero < in->text.size ? zero : valid;
    size_t line = 1, column = 1;
    for (size_t i = 0; i < bad; i++) {
        line += in->text.data[i] == '\n';
        column = in->text.data[i] == '\n' ? 1 : column + ((in->text.data[i] & 0xc0) != 0x80);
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
        in->origin, line, column, (unsigned)(uint8_t)in->text.data[bad]);
}

static bool decode(input *in, sluice_error *err) {
    buffer *text = &in->text;
    if (text->size == 0) return true;
    if (starts_with(in, "\xff\xfe\0\0", 4) || starts_with(in, "\0\0\xfe\xff", 4))
        return fail(err, "%s is UTF-32: save it as UTF-8", in->origin);
    if (starts_with(in, "\xef\xbb\xbf", 3)) {
        memmove(text->data, text->data + 3, text->size - 3);
        buffer_truncate(text, text->size - 3);
    } else if (starts_with(in, "\xff\xfe", 2) || starts_with(in, "\xfe\xff", 2)) {
        if (!convert_utf16(in, err)) return false;
    }
    convert_line_ends(text);
    return check_text(in, err);
}

bool input_read_bytes(input *in, const char *path, sluice_error *err) {
    const bool standard = strcmp(path, "-") == 0;
    *in = (input){.origin = standard ? "standard input" : path};
    const int fd = standard ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return fail(err, "cannot open %s: %s", path, strerror(errno));
    const bool ok = read_all(in, fd, err);
    if (!standard) close(fd);
    return ok;
}

bool input_read(input *in, const char *path, sluice_error *err) {
    return input_read_bytes(in, path, err) && decode(in, err);
}

bool input_blame(const input *in, sluice_error *err) {
    if (err->status == SLUICE_E_ARGUMENT) error_prefix(err, "%s", in->origin);
    return false;
}

/* ---- A prompt */

static bool add_part(prompt_source *source, const char *text, const char *path, sluice_error *wanted) {
    if (source->count == MAX_LIST) return fail(wanted, "one of a prompt's first %d parts", MAX_LIST);
    source->part[source->count].text = text;
    source->part[source->count++].path = path;
    return true;
}

bool parse_prompt_text(const option *o, const char *text, sluice_error *wanted) {
    return add_part(o->target, text, NULL, wanted);
}

bool parse_prompt_file(const option *o, const char *text, sluice_error *wanted) {
    return add_part(o->target, NULL, text, wanted);
}

const char *prompt_source_misuse(const prompt_source *source) {
    if (source->count > 0 || !isatty(STDIN_FILENO)) return NULL;
    return "give the text with -p or -f, or pipe it to standard input";
}

/* As "-" and /dev/stdin do. */
static bool names_stdin(const char *path) {
    struct stat standard, named;
    if (strcmp(path, "-") == 0) return true;
    return fstat(STDIN_FILENO, &standard) == 0 && stat(path, &named) == 0 &&
           named.st_dev == standard.st_dev && named.st_ino == standard.st_ino;
}

/* A terminal or another device does not, nor does what a -f has read already. */
static bool stdin_may_add_text(const prompt_source *source) {
    for (size_t i = 0; i < source->count; i++)
        if (source->part[i].path && names_stdin(source->part[i].path)) return false;
    struct stat s;
    return fstat(STDIN_FILENO, &s) == 0 && (S_ISFIFO(s.st_mode) || S_ISSOCK(s.st_mode) || S_ISREG(s.st_mode));
}

static bool is_sibling(long pid) {
    char path[64], line[256];
    snprintf(path, sizeof path, "/proc/%ld/status", pid);
    FILE *status = fopen(path, "re");
    if (!status) return false;
    long parent = 0;
    while (fgets(line, sizeof line, status))
        if (strncmp(line, "PPid:", 5) == 0) parent = strtol(line + 5, NULL, 10);
    fclose(status);
    return pid != getpid() && parent > 0 && parent == getppid();
}

/* Whether standard input is the output of another child of our parent, as in `make | sluice`. The shell waits
 * for that command anyway, so waiting for it here makes no script hang. */
static bool follows_in_a_pipeline(void) {
    glob_t processes;
    if (glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &processes) != 0) return false;
    bool found = false;
    for (size_t i = 0; i < processes.gl_pathc && !found; i++) {
        const long pid = strtol(processes.gl_pathv[i] + strlen("/proc/"), NULL, 10);
        char output[64];
        snprintf(output, sizeof output, "/proc/%ld/fd/1", pid);
        found = is_sibling(pid) && names_stdin(output);
    }
    globfree(&processes);
    return found;
}

/* A path of NULL appends `text`. */
static bool append_part(input *whole, const char *text, const char *path, bool message, sluice_error *err) {
    input file = {.origin = "the prompt"};
    const bool ok = !path || input_read(&file, path, err);
    span part = path ? buffer_span(&file.text) : span_of(text);
    if (message && path && part.size > 0 && part.data[part.size - 1] == '\n') part.size--;
    if (!whole->origin || part.size > 0) whole->origin = whole->text.size > 0 ? "the prompt" : file.origin;
    if (message && part.size > 0 && whole->text.size > 0) buffer_append_string(&whole->text, "\n\n");
    if (ok) buffer_append(&whole->text, part);
    buffer_free(&file.text);
    return ok && check_size(whole, err);
}

bool prompt_source_read(prompt_source *source, bool message, input *in, sluice_error *err) {
    *in = (input){0};
    if (source->count == 0) return append_part(in, NULL, "-", message, err);
    for (size_t i = 0; i < source->count; i++)
        if (!append_part(in, source->part[i].text, source->part[i].path, message, err)) return false;
    if (!stdin_may_add_text(source)) return true;

    source->watching_stdin = !becomes_readable(STDIN_FILENO, 0) && !follows_in_a_pipeline() &&
                             !becomes_readable(STDIN_FILENO, PIPE_WAIT_SECONDS);
    if (interrupted()) return fail(err, "interrupted");
    const size_t before = in->text.size;
    if (source->watching_stdin)
        say("standard input is open but gave nothing in %d s, so it is left out: '-f -' waits for it, and "
            "'</dev/null' skips this wait",
            PIPE_WAIT_SECONDS);
    else if (!append_part(in, NULL, "-", message, err))
        return false;
    /* In a loop that reads its own lines from standard input, this is the only sign of where they went. */
    if (in->text.size > before) say("the text from standard input is added to the prompt");
    return true;
}

bool prompt_source_is_whole(prompt_source *source, sluice_error *err) {
    if (!source->watching_stdin || !becomes_readable(STDIN_FILENO, 0)) return true;
    char byte;
    source->watching_stdin = false;
    return read(STDIN_FILENO, &byte, 1) <= 0 ||
           fail(
               err,
               "text came on standard input after the prompt was made without it: add '-f -' to wait for it");
}

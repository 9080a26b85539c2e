#include "cli/console.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/emit.h"

bool reserve_standard_descriptors(void) {
    /* open() gives the lowest number that is free. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", fd == STDERR_FILENO ? O_WRONLY : O_RDONLY) != fd)
            return false;
    return true;
}

/* ---- Signals */

static atomic_int was_interrupted; /* the signal's number */

static void note_interrupt(int number) {
    if (number != SIGINT || !was_interrupted) was_interrupted = number;
}

void catch_signals(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    static const int stoppers[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof stoppers / sizeof *stoppers; i++) {
        /* With no SA_RESTART, so that a wait for input ends too. What nohup ignores stays ignored. */
        struct sigaction inherited, action = {.sa_handler = note_interrupt, .sa_flags = SA_RESETHAND};
        if (sigaction(stoppers[i], NULL, &inherited) == 0 && inherited.sa_handler != SIG_IGN)
            sigaction(stoppers[i], &action, NULL);
    }
}

bool interrupted(void) {
    return was_interrupted;
}

bool forget_interrupt(void) {
    if (was_interrupted != SIGINT) return !was_interrupted;
    was_interrupted = 0;
    catch_signals();
    return true;
}

/* ---- Messages */

static void (*redirected)(const char *text);

void console_redirect(void (*write_text)(const char *text)) {
    redirected = write_text;
}

static void show(const char *text) {
    if (redirected)
        redirected(text);
    else
        fputs(text, stderr);
}

void say(const char *format, ...) {
    progress_clear();
    char message[2 * PATH_MAX], line[sizeof message + 16];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    snprintf(line, sizeof line, "sluice: %s\n", message);
    show(line);
}

void record_failure(sluice_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    err->status = SLUICE_E_ARGUMENT;
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

int conclude(bool ok, const sluice_error *err) {
    progress_clear();
    if (ok) return EXIT_SUCCESS;
    say("%s", interrupted() ? "interrupted" : err->message);
    return EXIT_FAILURE;
}

static int output_errno; /* of the first write that failed */

bool flush_output(void) {
    if ((fflush(stdout) != 0 || ferror(stdout)) && output_errno == 0) output_errno = errno ? errno : EIO;
    return output_errno == 0;
}

bool print_json(buffer *json, sluice_error *err) {
    buffer indented = {0};
    emit_indented(&indented, buffer_span(json));
    const bool whole = !json->failed && !indented.failed;
    if (whole) puts(buffer_span(&indented).data);
    flush_output();
    buffer_free(&indented);
    buffer_free(json);
    return whole || fail(err, "no memory for the JSON output");
}

int conclude_output(int exit_status) {
    if (flush_output() || output_errno == EPIPE) return exit_status;
    say("cannot write to standard output: %s", strerror(output_errno));
    return EXIT_FAILURE;
}

/* ---- Progress */

static const double FIRST_BAR_SECONDS = 0.3, BAR_SECONDS = 0.1, LINE_SECONDS = 10;

static struct {
    const char *label;
    progress_unit unit;
    bool terminal, on_screen;
    double started_at, due_at;
    uint64_t head_start; /* done before it began, so no guide to its speed */
} progress;

void progress_begin(const char *label, progress_unit unit) {
    progress_clear();
    const char *terminal = getenv("TERM");
    progress.label = label;
    progress.unit = unit;
    progress.head_start = 0;
    progress.terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0);
    progress.started_at = clock_seconds();
    progress.due_at = progress.started_at + (progress.terminal ? FIRST_BAR_SECONDS : LINE_SECONDS);
}

static void draw_bar(double share, const char *amount) {
    static const char filled[] = "########################", empty[] = "------------------------";
    const int width = sizeof filled - 1, done = (int)(share * width);
    char line[192];
    snprintf(line, sizeof line, "%s [%.*s%.*s] %s", progress.label, done, filled, width - done, empty,
             amount);
    /* A line that wrapped could not be drawn over. */
    struct winsize window;
    const int columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : 80;
    char drawn[sizeof line + 8];
    snprintf(drawn, sizeof drawn, "\r%.*s\033[K", columns - 1, line);
    show(drawn);
    progress.on_screen = true;
}

static void describe_transfer(char *out, size_t capacity, uint64_t done, uint64_t total, double rate) {
    const double left = (double)(total - done) / rate, scale = gib(total) < 1 ? 1024 : 1;
    const bool minutes = left >= 100;
    snprintf(out, capacity, "%.1f of %.1f %s, %.*f MB/s, %.0f %s left", scale * gib(done), scale * gib(total),
             scale > 1 ? "MiB" : "GiB", rate < 1e7, rate / 1e6, minutes ? left / 60 : left,
             minutes ? "min" : "s");
}

bool progress_update(void *user, uint64_t done, uint64_t total) {
    (void)user;
    const double now = clock_seconds();
    if (now < progress.due_at || done <= progress.head_start || done >= total) return !interrupted();
    progress.due_at = now + (progress.terminal ? BAR_SECONDS : LINE_SECONDS);

    const double share = (double)done / (double)total;
    const double rate = (double)(done - progress.head_start) / (now - progress.started_at);
    const double left = (double)(total - done) / rate;
    char amount[96];
    if (progress.unit == PROGRESS_TRANSFER)
        describe_transfer(amount, sizeof amount, done, total, rate);
    else if (progress.unit == PROGRESS_BYTES)
        snprintf(amount, sizeof amount, "%.1f of %.1f GiB, %.0f s left", gib(done), gib(total), left);
    else
        snprintf(amount, sizeof amount, "%" PRIu64 " of %" PRIu64 " tokens, %.0f s left", done, total, left);
    if (progress.terminal)
        draw_bar(share, amount);
    else
        say("%s: %s", progress.label, amount);
    return !interrupted();
}

void progress_clear(void) {
    if (progress.on_screen) show("\r\033[K");
    progress.on_screen = false;
}

static void begin_transfer(const char *label, uint64_t done) {
    progress_begin(label, PROGRESS_TRANSFER);
    progress.head_start = done;
}

const hub_observer CONSOLE_OBSERVER = {
    .say = say, .begin = begin_transfer, .progress = progress_update, .interrupted = interrupted};

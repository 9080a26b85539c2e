#include "cli/chat_editor.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arith.h"
#include "cli/console.h"
#include "cli/input.h"

enum {
    HISTORY_MESSAGES = 1000,
    SIGNAL_POLL_MS = 200 /* bounds the wait for a signal that came just before it, or to another thread */
};

/* A terminal that is asked to puts these around a paste, so that its newlines do not send it. */
#define MARK_PASTES "\033[?2004h"
#define STOP_MARKING_PASTES "\033[?2004l"
#define PASTE_START L"\033[200~"
#define PASTE_END L"\033[201~"

struct editor {
    EditLine *line; /* NULL unless a person is typing */
    History *history;
    FILE *screen;
    bool marks_pastes;

    buffer piped; /* the latest line */
};

static editor *editor_of(EditLine *line) {
    void *e = NULL;
    el_get(line, EL_CLIENTDATA, &e);
    return e;
}

static void mark_pastes(const editor *e, bool on) {
    if (e->marks_pastes) fputs(on ? MARK_PASTES : STOP_MARKING_PASTES, e->screen);
    fflush(e->screen);
}

/* ---- Keys. libedit's own signal handling is not used, since it passes signals on to the process group. */

static volatile sig_atomic_t was_resized, was_continued;

static void note_signal(int number) {
    *(number == SIGWINCH ? &was_resized : &was_continued) = 1;
}

static void follow_terminal(EditLine *line) {
    if (was_resized) {
        was_resized = 0;
        el_resize(line);
    }
    if (was_continued) { /* after Ctrl-Z, in which time a shell has set its own modes */
        was_continued = 0;
        el_set(line, EL_PREP_TERM, 0);
        el_set(line, EL_PREP_TERM, 1);
        mark_pastes(editor_of(line), true);
        el_set(line, EL_REFRESH);
    }
}

/* 1, or 0 at the end of the input, or -1 if interrupted. Bytes that are not UTF-8 are passed over. */
static int read_character(EditLine *line, wchar_t *out) {
    mbstate_t partial = {0};
    while (!interrupted()) {
        follow_terminal(line);
        if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, SIGNAL_POLL_MS) <= 0) continue;
        char byte;
        const ssize_t got = read(STDIN_FILENO, &byte, 1);
        if (got < 0 && (errno == EINTR || errno == EAGAIN)) continue;
        if (got <= 0) return 0;
        size_t used = mbrtowc(out, &byte, 1, &partial);
        if (used == (size_t)-1) { /* the byte may yet begin the next character */
            partial = (mbstate_t){0};
            used = mbrtowc(out, &byte, 1, &partial);
        }
        if (used == (size_t)-1) partial = (mbstate_t){0};
        if (used <= 1) return 1;
    }
    return -1;
}

static unsigned char insert_newline(EditLine *line, wint_t key) {
    (void)key;
    return el_winsertstr(line, L"\n") == 0 ? CC_REFRESH : CC_ERROR;
}

/* Terminals send a pasted newline as a carriage return. Other control characters and escapes are dropped. */
static unsigned char insert_paste(EditLine *line, wint_t key) {
    (void)key;
    size_t matched = 0; /* of PASTE_END */
    for (wchar_t c, before = 0; PASTE_END[matched] && read_character(line, &c) == 1; before = c) {
        matched = c == PASTE_END[matched] ? matched + 1 : c == PASTE_END[0];
        if (matched > 0 || (c == L'\n' && before == L'\r')) continue;
        const wchar_t text[] = {c == L'\r' ? L'\n' : c, 0};
        if (text[0] >= L' ' || text[0] == L'\n' || text[0] == L'\t') el_winsertstr(line, text);
    }
    return CC_REFRESH;
}

static const char *prompt_text(EditLine *line) {
    (void)line;
    return "> ";
}

/* ---- Opening and closing */

static bool open_terminal(editor *e, sluice_error *err) {
    /* Messages are UTF-8 whatever the locale, which in a container is often plain C. */
    setlocale(LC_CTYPE, "");
    if (strcmp(nl_langinfo(CODESET), "UTF-8") != 0) setlocale(LC_CTYPE, "C.UTF-8");
    const char *terminal = getenv("TERM");
    e->screen = isatty(STDERR_FILENO) || !isatty(STDOUT_FILENO) ? stderr : stdout;
    e->marks_pastes = isatty(fileno(e->screen)) && terminal && strcmp(terminal, "dumb") != 0;
    e->line = el_init("sluice", stdin, e->screen, stderr);
    e->history = history_init();
    if (!e->line || !e->history) return fail(err, "no memory for a line editor");

    HistEvent event;
    history(e->history, &event, H_SETSIZE, HISTORY_MESSAGES);
    history(e->history, &event, H_SETUNIQUE, 1);
    el_set(e->line, EL_HIST, history, e->history);
    el_set(e->line, EL_CLIENTDATA, e);
    el_set(e->line, EL_PROMPT, prompt_text);
    el_set(e->line, EL_EDITOR, "emacs");
    el_wset(e->line, EL_GETCFN, read_character);
    el_wset(e->line, EL_ADDFN, L"insert-newline", L"Start another line", insert_newline);
    el_wset(e->line, EL_ADDFN, L"insert-paste", L"Insert a marked paste", insert_paste);
    static const wchar_t *const bindings[][2] = {
        {PASTE_START, L"insert-paste"},  {L"\033\r", L"insert-newline"},
        {L"\033\n", L"insert-newline"},  {L"\033[3~", L"ed-delete-next-char"},
        {L"^W", L"ed-delete-prev-word"}, {L"^R", L"em-inc-search-prev"}};
    for (size_t i = 0; i < sizeof bindings / sizeof *bindings; i++)
        el_wset(e->line, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    el_source(e->line, NULL); /* the user's .editrc */

    const struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    sigaction(SIGWINCH, &action, NULL);
    sigaction(SIGCONT, &action, NULL);
    return true;
}

bool editor_open(editor **out, sluice_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return fail(err, "no memory for a line editor");
    return !isatty(STDIN_FILENO) || open_terminal(*out, err);
}

void editor_close(editor *e) {
    if (!e) return;
    if (e->line) el_end(e->line);
    if (e->history) history_end(e->history);
    buffer_free(&e->piped);
    free(e);
}

bool editor_is_interactive(const editor *e) {
    return e->line != NULL;
}

/* ---- Reading */

static sluice_text without_line_end(const char *line, size_t size) {
    if (size > 0 && line[size - 1] == '\n') size--;
    if (size > 0 && line[size - 1] == '\r') size--;
    return (sluice_text){line, size};
}

static bool read_piped(editor *e, sluice_text *message, sluice_error *err) {
    buffer *line = &e->piped;
    buffer_truncate(line, 0);
    for (int byte = 0; byte != '\n' && (byte = getchar_unlocked()) != EOF;) {
        buffer_append_byte(line, (char)byte);
        if (line->failed) return fail(err, "no memory for a line of standard input");
        if (line->size > MAX_INPUT_MIB * MIB)
            return fail(err, "a line of standard input is longer than the limit of %d MiB", MAX_INPUT_MIB);
    }
    if (interrupted() || ferror(stdin)) return fail(err, "cannot read standard input: %s", strerror(errno));
    if (line->size > 0) *message = without_line_end(line->data, line->size);
    return true;
}

static bool read_typed(editor *e, sluice_text *message, sluice_error *err) {
    const char *line = NULL;
    for (bool again = true; again;) {
        int count;
        was_continued = 0;
        el_set(e->line, EL_PREP_TERM, 1); /* or a key that is typed just as the prompt appears can be lost */
        mark_pastes(e, true);
        line = el_gets(e->line, &count);
        mark_pastes(e, false);
        again = interrupted();
        if (again || !line) fputs(again ? "^C\n" : "\n", e->screen);
        if (!forget_interrupt()) return fail(err, "interrupted");
    }
    if (!line) return true;
    *message = without_line_end(line, strlen(line));
    HistEvent event;
    if (message->size > 0) history(e->history, &event, H_ENTER, line);
    return true;
}

bool editor_read(editor *e, sluice_text *message, sluice_error *err) {
    *message = (sluice_text){0};
    return e->line ? read_typed(e, message, err) : read_piped(e, message, err);
}

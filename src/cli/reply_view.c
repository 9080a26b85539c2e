#include "cli/reply_view.h"

#include <stdio.h>
#include <unistd.h>

#include "cli/console.h"

/* Reasoning is dimmed on a terminal. Elsewhere it is between tags, so that a script can cut it out. */
static void set_reasoning(reply_view *v, bool reasoning) {
    if (reasoning == v->in_reasoning) return;
    v->in_reasoning = reasoning;
    if (reasoning) {
        fputs(v->terminal ? "\033[2m" : "<think>", stdout);
    } else {
        fputs(v->terminal ? "\033[0m\n" : "</think>\n", stdout);
        v->mid_line = false;
    }
}

static void write_text(reply_view *v, sluice_text text) {
    for (size_t i = 0; i < text.size; i++) {
        /* A model must not be able to command the terminal. U+0080 to U+009F are controls too. */
        const uint8_t *byte = (const uint8_t *)text.data + i;
        const bool high_control = byte[0] == 0xc2 && byte[1] < 0xa0;
        const bool control = high_control || *byte == 0x7f || (*byte < ' ' && *byte != '\n' && *byte != '\t');
        if (v->terminal && control) {
            i += high_control;
            continue;
        }
        putchar(*byte);
        v->mid_line = *byte != '\n';
    }
}

reply_view reply_view_begin(const sluice_prompt *prompt) {
    progress_begin("reading the prompt", PROGRESS_TOKENS);
    return (reply_view){.prompt_tokens = sluice_prompt_length(prompt),
                        .cached_tokens = -1,
                        .terminal = isatty(STDOUT_FILENO)};
}

bool reply_view_show(void *user, const sluice_event *event) {
    reply_view *v = user;
    switch (event->kind) {
    case SLUICE_EVENT_PROMPT:
        if (v->cached_tokens < 0) v->cached_tokens = event->position;
        progress_update(NULL, event->position - v->cached_tokens, v->prompt_tokens - v->cached_tokens);
        break;
    case SLUICE_EVENT_TOKEN: progress_clear(); break;
    case SLUICE_EVENT_REASONING:
    case SLUICE_EVENT_TEXT:
        set_reasoning(v, event->kind == SLUICE_EVENT_REASONING);
        write_text(v, event->text);
        break;
    case SLUICE_EVENT_DONE:
        set_reasoning(v, false);
        if (v->mid_line) putchar('\n');
        v->result = *event->result;
        break;
    default: break; /* no tools were offered */
    }
    return flush_output() && !interrupted();
}

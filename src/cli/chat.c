/* chat.c - a conversation in the terminal. Each turn renders all of it, and the prefix cache supplies what
 * has been read before. */
#include <stdio.h>
#include <string.h>

#include "cli/chat_editor.h"
#include "cli/console.h"
#include "cli/reply_view.h"
#include "cli/sampling.h"

#define HELP                                                                                                 \
    "/undo takes back an exchange, /clear starts anew, and /exit or Ctrl-D leaves.\n"                        \
    "Ctrl-C stops a reply. Alt-Enter adds a line, and a paste stays one message."

/* One conversation resumes from a handful of snapshots. */
static const uint64_t CACHE_RAM_BYTES = (uint64_t)1 << 30;

typedef struct {
    session session;
    const char *system, *effort_name;
    sluice_effort effort;
    int max_tokens;
    sluice_sampling sampling;

    editor *editor;
    /* Any system message, then pairs of a question and its reply. Each owns its text and its reasoning. */
    sluice_message *messages;
    size_t count;
    reply_view view;
    bool out_of_memory; /* while a reply was being recorded */
    bool over;
} chat;

/* ---- The conversation */

static bool append_text(sluice_text *to, sluice_text more) {
    char *data = realloc((char *)to->data, to->size + more.size + 1);
    if (!data) return false;
    memcpy(data + to->size, more.data, more.size);
    *to = (sluice_text){data, to->size + more.size};
    return true;
}

/* A message always has reasoning, if empty, so that a "<think>" in its text stays text. */
static bool add_message(chat *c, sluice_role role, sluice_text text, sluice_error *err) {
    sluice_message *messages = realloc(c->messages, (c->count + 1) * sizeof *messages);
    if (!messages) return fail(err, "no memory for another message");
    c->messages = messages;
    sluice_message *m = &messages[c->count++];
    *m = (sluice_message){.size = sizeof *m, .role = role};
    if (append_text(&m->text, text) && append_text(&m->reasoning, (sluice_text){"", 0})) return true;
    return fail(err, "no memory for a message of %zu bytes", text.size);
}

static void keep_messages(chat *c, size_t count) {
    for (; c->count > count; c->count--) {
        free((char *)c->messages[c->count - 1].text.data);
        free((char *)c->messages[c->count - 1].reasoning.data);
    }
}

static size_t preamble_messages(const chat *c) {
    return c->system != NULL;
}

/* ---- A turn */

static bool on_event(void *user, const sluice_event *event) {
    chat *c = user;
    sluice_message *reply = &c->messages[c->count - 1];
    if (event->kind == SLUICE_EVENT_REASONING)
        c->out_of_memory = !append_text(&reply->reasoning, event->text);
    if (event->kind == SLUICE_EVENT_TEXT) c->out_of_memory = !append_text(&reply->text, event->text);
    return reply_view_show(&c->view, event) && !c->out_of_memory;
}

static int context_tokens(const chat *c) {
    return sluice_engine_describe(c->session.engine)->context;
}

static const char *remedy_for_context(const chat *c) {
    return c->count > preamble_messages(c) + 2
               ? "make room with /undo or /clear, or start again with a larger --ctx"
               : "write less, or start again with a larger --ctx";
}

static void report_turn(const chat *c) {
    const sluice_result *r = &c->view.result;
    const int used = r->prompt_tokens + r->reply_tokens;
    char speed[48] = "";
    if (r->reply_tokens > 1)
        snprintf(speed, sizeof speed, " at %.1f tok/s", (r->reply_tokens - 1) / r->reply_seconds);
    const sluice_traffic *traffic = sluice_engine_describe(c->session.engine)->decode_traffic;
    say("%sread %d tokens in %.2f s; wrote %d%s%s; context %d/%d%s", interrupted() ? "stopped: " : "",
        r->prompt_tokens - r->cached_tokens, r->prompt_seconds, r->reply_tokens, speed,
        describe_drafts(r).text, used, context_tokens(c), describe_hits(&c->session, traffic).text);
    if (r->end == SLUICE_END_LENGTH && used == context_tokens(c))
        say("the context is full, so the reply was cut short: %s", remedy_for_context(c));
}

static bool generate(chat *c, const sluice_prompt *prompt, sluice_error *err) {
    if (sluice_prompt_length(prompt) >= (size_t)context_tokens(c))
        return fail(err,
                    "the context is full: this message would bring the conversation to %zu tokens, and %d "
                    "must hold it and a reply: %s",
                    sluice_prompt_length(prompt), context_tokens(c), remedy_for_context(c));
    const sluice_request request = {.size = sizeof request,
                                    .prompt = prompt,
                                    .sampling = &c->sampling,
                                    .max_tokens = c->max_tokens,
                                    .on_event = on_event,
                                    .user = c};
    c->view = reply_view_begin(prompt);
    c->out_of_memory = false;
    const sluice_status status = sluice_generate(c->session.engine, &request, err);
    c->sampling.seed++; /* so that asking again after /undo can give another reply */
    if (c->out_of_memory) return fail(err, "no memory to remember the reply");
    if (status != SLUICE_OK && status != SLUICE_E_CANCELLED) return false;
    if (c->view.result.reply_tokens == 0)
        return fail(err, "stopped before any reply, so that message is left out");
    report_turn(c);
    return true;
}

/* A reply that was stopped stays as far as it came. A failure leaves the conversation as it was. */
static bool take_turn(chat *c, sluice_text question, sluice_error *err) {
    const size_t before = c->count;
    sluice_prompt *prompt = NULL;
    bool ok = add_message(c, SLUICE_ROLE_USER, question, err) &&
              add_message(c, SLUICE_ROLE_ASSISTANT, (sluice_text){"", 0}, err);
    const sluice_chat asked = {
        .size = sizeof asked, .messages = c->messages, .message_count = before + 1, .effort = c->effort};
    ok = ok && sluice_prompt_from_chat(&prompt, c->session.model, &asked, err) == SLUICE_OK &&
         generate(c, prompt, err);
    sluice_prompt_free(prompt);
    if (!ok) keep_messages(c, before);
    return ok;
}

/* ---- Commands */

/* A lone lower-case word after a slash, so that "/etc/hosts is empty" is a message. */
static bool is_command(sluice_text line) {
    size_t letters = 1;
    while (letters < line.size && line.data[letters] >= 'a' && line.data[letters] <= 'z') letters++;
    return line.size > 1 && line.data[0] == '/' && letters == line.size;
}

static bool is_word(sluice_text line, const char *word) {
    return line.size == strlen(word) && memcmp(line.data, word, line.size) == 0;
}

static bool obey(chat *c, sluice_text line, sluice_error *err) {
    if (is_word(line, "/exit")) {
        c->over = true;
    } else if (is_word(line, "/clear")) {
        keep_messages(c, preamble_messages(c));
        say("the conversation starts anew");
    } else if (is_word(line, "/undo")) {
        if (c->count == preamble_messages(c)) return fail(err, "there is nothing to take back");
        keep_messages(c, c->count - 2);
        say("took back the last exchange");
    } else if (is_word(line, "/help")) {
        fputs(HELP "\n", stderr);
    } else {
        return fail(err, "there is no %.*s: try /undo, /clear, /exit or /help", (int)line.size, line.data);
    }
    return true;
}

static sluice_text without_trailing_space(sluice_text line) {
    while (line.size > 0 && strchr(" \t\r\n", line.data[line.size - 1])) line.size--;
    return line;
}

/* A person can put a failure right and go on. A script's later lines would be answered out of context. */
static bool converse(chat *c, sluice_error *err) {
    const bool interactive = editor_is_interactive(c->editor);
    if (interactive) fputs(HELP "\n\n", stderr);
    while (!c->over && flush_output()) {
        sluice_text line;
        if (!editor_read(c->editor, &line, err)) return false;
        if (!line.data) break;
        line = without_trailing_space(line);
        if (line.size == 0) continue;
        const bool ok = is_command(line) ? obey(c, line, err) : take_turn(c, line, err);
        if (interactive ? !forget_interrupt() : !ok || interrupted()) return false;
        if (!ok) say("%s", err->message);
        if (interactive && !c->over) fputc('\n', stderr);
    }
    return true;
}

/* ---- Starting */

/* Finds what would spoil every turn, before the weights are loaded. */
static bool check_preamble(chat *c, sluice_error *err) {
    sluice_prompt *prompt = NULL;
    bool ok = (!c->system ||
               add_message(c, SLUICE_ROLE_SYSTEM, (sluice_text){c->system, strlen(c->system)}, err)) &&
              add_message(c, SLUICE_ROLE_USER, (sluice_text){"", 0}, err);
    const sluice_chat empty = {
        .size = sizeof empty, .messages = c->messages, .message_count = c->count, .effort = c->effort};
    ok = ok && sluice_prompt_from_chat(&prompt, c->session.model, &empty, err) == SLUICE_OK &&
         sluice_prompt_check(prompt, c->session.options.context, err) == SLUICE_OK;
    sluice_prompt_free(prompt);
    keep_messages(c, preamble_messages(c));
    return ok;
}

static bool start(chat *c, sluice_error *err) {
    sluice_engine_options *o = &c->session.options;
    o->prefix_cache = true;
    if (!o->ram_bytes && !o->unified_bytes)
        o->cache_ram_bytes = CACHE_RAM_BYTES; /* otherwise, a share of the cap */
    if (!session_open(&c->session, err) || !check_preamble(c, err) || !session_load(&c->session, err))
        return false;
    session_caution(&c->session, true);
    c->sampling = sampling_resolve(&c->sampling, c->session.model);
    return editor_open(&c->editor, err);
}

static int chat_main(char **arguments) {
    chat c = {.sampling = sampling_unset()};
    const option options[] = {MODEL_OPTION(&c.session),
                              TEXT_OPTION(0, "system", "TEXT", &c.system, "a system message"),
                              TEXT_OPTION(0, "think", "LEVEL", &c.effort_name,
                                          "how long to reason: off, low, high or max, the default"),
                              INT_OPTION('n', "max-tokens", &c.max_tokens, 1, MAX_TOKENS,
                                         "the longest reply; by default, until the context is full"),
                              SAMPLING_OPTIONS(&c.sampling),
                              ENGINE_OPTIONS(&c.session, "32768, or the model's if that is less"),
                              {0}};
    int status;
    if (!parse_options(&chat_command, options, arguments, &status)) return status;
    sluice_error err;
    if (c.effort_name && sluice_parse_effort(c.effort_name, &c.effort, &err) != SLUICE_OK)
        return usage_error(&chat_command, "--think: %s", err.message);

    const bool ok = start(&c, &err) && converse(&c, &err);
    editor_close(c.editor);
    keep_messages(&c, 0);
    free(c.messages);
    session_close(&c.session);
    return conclude(ok, &err);
}

const command chat_command = {.name = "chat",
                              .summary = "Hold a conversation in the terminal",
                              .synopsis = "-m FILE [OPTIONS]",
                              .details = HELP
                              "\nIf standard input is not a terminal, each of its lines is a message.",
                              .main = chat_main};

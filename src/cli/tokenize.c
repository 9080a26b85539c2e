/* tokenize.c - the ids that `run --raw` would feed to the model. */
#include <stdio.h>

#include "cli/console.h"
#include "cli/input.h"
#include "cli/session.h"

static bool print_ids(const sluice_model *model, const input *in, sluice_error *err) {
    sluice_prompt *prompt;
    if (sluice_prompt_from_text(&prompt, model, buffer_span(&in->text), err) != SLUICE_OK)
        return input_blame(in, err);
    const int32_t *ids = sluice_prompt_tokens(prompt);
    for (size_t i = 0; i < sluice_prompt_length(prompt); i++) printf(i > 0 ? " %d" : "%d", ids[i]);
    putchar('\n');
    flush_output();
    sluice_prompt_free(prompt);
    return true;
}

static int tokenize_main(char **arguments) {
    session s = {.text_only = true};
    prompt_source source = {0};
    const option options[] = {MODEL_OPTION(&s), PROMPT_OPTIONS(&source), {0}};
    int status;
    if (!parse_options(&tokenize_command, options, arguments, &status)) return status;
    const char *misuse = prompt_source_misuse(&source);
    if (misuse) return usage_error(&tokenize_command, "%s", misuse);

    sluice_error err;
    input in = {0};
    const bool ok = session_open(&s, &err) && prompt_source_read(&source, false, &in, &err) &&
                    print_ids(s.model, &in, &err);
    buffer_free(&in.text);
    session_close(&s);
    return conclude(ok, &err);
}

const command tokenize_command = {
    .name = "tokenize",
    .summary = "Print a text's token ids",
    .synopsis = "-m FILE [-p TEXT] [-f FILE]",
    .details = "Nothing is added, and the spelling of a special token, such as <|user|>, gives that token.",
    .main = tokenize_main};

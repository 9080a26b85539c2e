/* run.c - one reply, streamed. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/console.h"
#include "cli/input.h"
#include "cli/reply_view.h"
#include "cli/sampling.h"

typedef struct {
    session session;
    prompt_source source;
    const char *system, *effort_name;
    sluice_effort effort;
    bool raw;
    int max_tokens;
    text_list stops;
    sluice_sampling sampling;

    input input;
    sluice_prompt *prompt;
    reply_view view;
} run;

/* ---- The prompt */

static sluice_status make_chat_prompt(run *r, sluice_text text, sluice_error *err) {
    /* The newline that ends a file, or what `echo` wrote, is no part of the message. */
    if (!r->source.text && text.data[text.size - 1] == '\n') text.size--;
    const sluice_message messages[] = {{.size = sizeof *messages,
                                        .role = SLUICE_ROLE_SYSTEM,
                                        .text = {r->system, r->system ? strlen(r->system) : 0}},
                                       {.size = sizeof *messages, .role = SLUICE_ROLE_USER, .text = text}};
    const sluice_chat chat = {.size = sizeof chat,
                              .messages = r->system ? messages : messages + 1,
                              .message_count = r->system ? 2 : 1,
                              .effort = r->effort};
    return sluice_prompt_from_chat(&r->prompt, r->session.model, &chat, err);
}

static bool make_prompt(run *r, sluice_error *err) {
    if (!prompt_source_read(&r->source, &r->input, err)) return false;
    if (r->input.size == 0) return fail(err, "%s is empty: there is nothing to reply to", r->input.origin);
    const sluice_text text = {r->input.data, r->input.size};
    const sluice_status status = r->raw ? sluice_prompt_from_text(&r->prompt, r->session.model, text, err)
                                        : make_chat_prompt(r, text, err);
    if (status != SLUICE_OK) return input_blame(&r->input, err);
    return sluice_prompt_check(r->prompt, r->session.options.context, err) == SLUICE_OK;
}

/* ---- The reply */

static void report_speeds(const run *r, const sluice_sampling *sampling) {
    const sluice_result *result = &r->view.result;
    char speed[48] = "", seed[32] = "";
    /* The first token comes with the prompt. */
    if (result->reply_tokens > 1)
        snprintf(speed, sizeof speed, " at %.1f tok/s", (result->reply_tokens - 1) / result->reply_seconds);
    if (sampling->temperature > 0) snprintf(seed, sizeof seed, "; seed %" PRIu64, sampling->seed);
    if (result->end == SLUICE_END_LENGTH && result->reply_tokens != r->max_tokens)
        say("the reply stopped at the end of the context, %d tokens (--ctx)",
            result->prompt_tokens + result->reply_tokens);
    const sluice_traffic *traffic = sluice_engine_describe(r->session.engine)->decode_traffic;
    say("prompt %d tokens at %.1f tok/s; reply %d tokens%s%s%s%s", result->prompt_tokens,
        result->prompt_tokens / result->prompt_seconds, result->reply_tokens, speed,
        describe_drafts(result).text, describe_hits(&r->session, traffic).text, seed);
}

static bool generate(run *r, sluice_error *err) {
    session_caution(&r->session, !r->raw);
    const sluice_sampling sampling = sampling_resolve(&r->sampling, r->session.model);
    const sluice_request request = {.size = sizeof request,
                                    .prompt = r->prompt,
                                    .sampling = &sampling,
                                    .max_tokens = r->max_tokens,
                                    .stops = r->stops.item,
                                    .stop_count = r->stops.count,
                                    .on_event = reply_view_show,
                                    .user = &r->view};
    r->view = reply_view_begin(r->prompt);
    const sluice_status status = sluice_generate(r->session.engine, &request, err);
    if (status == SLUICE_E_CANCELLED && !interrupted()) return true; /* a failed write: main() judges it */
    if (r->view.result.reply_tokens > 0 && (status == SLUICE_OK || interrupted()))
        report_speeds(r, &sampling);
    return status == SLUICE_OK;
}

static int run_main(char **arguments) {
    run r = {.sampling = sampling_unset()};
    const option options[] = {MODEL_OPTION(&r.session),
                              PROMPT_OPTIONS(&r.source),
                              TEXT_OPTION(0, "system", "TEXT", &r.system, "a system message"),
                              TEXT_OPTION(0, "think", "LEVEL", &r.effort_name,
                                          "how long to reason: off, low, high or max, the default"),
                              FLAG_OPTION("raw", &r.raw, "continue the text as it is, with no chat format"),
                              INT_OPTION('n', "max-tokens", &r.max_tokens, 1, MAX_TOKENS,
                                         "the longest reply; by default, until the context is full"),
                              {OPTION_OF(0, "stop", "TEXT", "end the reply before this text; may be repeated",
                                         parse_text_list, &r.stops)},
                              SAMPLING_OPTIONS(&r.sampling),
                              ENGINE_OPTIONS(&r.session, "32768, or the model's if that is less"),
                              {0}};
    int status;
    if (!parse_options(&run_command, options, arguments, &status)) return status;
    const char *misuse = prompt_source_misuse(&r.source);
    if (misuse) return usage_error(&run_command, "%s", misuse);
    if (r.raw && (r.system || r.effort_name))
        return usage_error(&run_command, "--system and --think belong to the chat format, which --raw skips");
    sluice_error err;
    if (r.effort_name && sluice_parse_effort(r.effort_name, &r.effort, &err) != SLUICE_OK)
        return usage_error(&run_command, "--think: %s", err.message);

    const bool ok = session_open(&r.session, &err) && make_prompt(&r, &err) &&
                    session_load(&r.session, &err) && generate(&r, &err);
    free(r.input.data);
    sluice_prompt_free(r.prompt);
    session_close(&r.session);
    return conclude(ok, &err);
}

const command run_command = {.name = "run",
                             .summary = "Stream one reply to a prompt",
                             .synopsis = "-m FILE [-p TEXT | -f FILE] [OPTIONS]",
                             .details = "Sampling follows the model file, except where an option is given.",
                             .main = run_main};

/* serve.c - the HTTP APIs. The engine runs on the main thread, and the server brings a thread of its own. */
#include <stdio.h>
#include <string.h>

#include "cli/console.h"
#include "cli/session.h"
#include "server/server.h"

enum { DEFAULT_PORT = 8080, MAX_PORT = 65535 };

typedef struct {
    session session;
    server_options options;
    bool no_cache;
    server *server;
} serve;

/* say() is the main thread's. No progress bar is on the screen while requests run. */
static void log_request(const char *line) {
    fprintf(stderr, "sluice: %s\n", line);
}

static const char *model_name(const session *s) {
    if (*s->info->name) return s->info->name;
    const char *slash = s->path ? strrchr(s->path, '/') : NULL;
    return slash ? slash + 1 : s->path ? s->path : "demo";
}

/* A key travels in a header, where anything else would be changed or trimmed. */
static bool is_usable_key(const char *key) {
    for (const char *c = key; *c; c++)
        if (*c <= ' ' || *c > '~') return false;
    return *key != '\0';
}

/* To the library, 0 would mean the default. */
static bool parse_cap(const option *o, const char *text, sluice_error *wanted) {
    return parse_size(o, text, wanted) && (*(uint64_t *)o->target > 0 || fail(wanted, "a size above 0"));
}

/* Before loading, so that a port that is taken costs no wait, and /health can say that we are loading. */
static bool start_listening(serve *s, sluice_error *err) {
    s->options.model = s->session.model;
    s->options.model_name = model_name(&s->session);
    if (server_open(&s->server, &s->options, err) != SLUICE_OK) return false;
    say("listening on %s", server_url(s->server));
    if (!s->options.api_key && !server_is_loopback(s->server))
        say("there is no --api-key, so anyone who can reach this address can use the model");
    session_caution(&s->session, true);
    return true;
}

static void answer_requests(serve *s) {
    const sluice_engine_info *engine = sluice_engine_describe(s->session.engine);
    say("serving \"%s\" on %s: %d at a time, with %d tokens of context", s->options.model_name,
        engine->device_name, engine->parallel, engine->context);
    say("to chat, open %s in a browser",
        server_is_loopback(s->server) ? server_url(s->server) : "its address");
    server_run(s->server, s->session.engine, interrupted);
}

static int serve_main(char **arguments) {
    serve s = {.options = {.host = "127.0.0.1",
                           .port = DEFAULT_PORT,
                           .api_key = getenv("SLUICE_API_KEY"),
                           .on_log = log_request}};
    sluice_engine_options *engine = &s.session.options;
    const option options[] = {
        MODEL_OPTION(&s.session),
        TEXT_OPTION(0, "host", "H", &s.options.host, "the address to listen on; by default, 127.0.0.1"),
        INT_OPTION(0, "port", &s.options.port, 0, MAX_PORT, "by default 8080; 0 takes any that is free"),
        TEXT_OPTION(0, "api-key", "K", &s.options.api_key,
                    "clients must send it; by default, $SLUICE_API_KEY"),
        INT_OPTION(0, "parallel", &engine->parallel, 1, SLUICE_MAX_PARALLEL,
                   "requests that run at once, each with a whole context; by default 1"),
        TEXT_OPTION(0, "cache-dir", "D", &engine->cache_dir, "keep the prefix cache there across restarts"),
        {OPTION_OF(0, "cache-dir-size", "SIZE", "a cap on the files there; by default 16G", parse_cap,
                   &engine->cache_dir_bytes)},
        {OPTION_OF(0, "cache-ram", "SIZE", "a cap on the prefix cache's host memory", parse_cap,
                   &engine->cache_ram_bytes)},
        FLAG_OPTION("no-cache", &s.no_cache, "read every prompt from its start"),
        ENGINE_OPTIONS(&s.session, "32768, or the model's if that is less"),
        {0}};
    int status;
    if (!parse_options(&serve_command, options, arguments, &status)) return status;
    if (s.options.api_key && !is_usable_key(s.options.api_key))
        return usage_error(&serve_command, "the API key (--api-key or SLUICE_API_KEY) must be one or more "
                                           "visible ASCII characters");
    if (s.no_cache && (engine->cache_dir || engine->cache_ram_bytes))
        return usage_error(&serve_command,
                           "--no-cache leaves nothing for --cache-dir or --cache-ram to hold");
    if (engine->cache_dir_bytes && !engine->cache_dir)
        return usage_error(&serve_command, "--cache-dir-size needs --cache-dir");
    engine->prefix_cache = !s.no_cache;

    sluice_error err;
    const bool ok =
        session_open(&s.session, &err) && start_listening(&s, &err) && session_load(&s.session, &err);
    if (ok) answer_requests(&s);
    server_close(s.server);
    session_close(&s.session);
    return interrupted() ? EXIT_SUCCESS : conclude(ok, &err); /* that is how a server is stopped */
}

const command serve_command = {
    .name = "serve",
    .summary = "Answer OpenAI's and Anthropic's HTTP APIs",
    .synopsis = "-m FILE [--host H] [--port P] [--api-key K] [OPTIONS]",
    .details = "Open its address in a browser to chat, and to watch the speed and where the experts lie.\n"
               "GET /health gives 200 once the model has loaded. SIGTERM or Ctrl-C stops it.",
    .main = serve_main};

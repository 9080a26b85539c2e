/* routes.c - which path does what, and the routes that answer at once. The HTTP thread's. */
#include <strings.h>
#include <time.h>

#include "base/arith.h"
#include "base/random.h"
#include "server/access.h"
#include "server/page.h"
#include "server/service.h"

static void reply_json(http_call *call, int status, buffer *body) {
    http_reply(call, status, "application/json", body);
    buffer_free(body);
}

void routes_refuse(http_call *call, const api *shape, const refusal *why) {
    if (why->status == STATUS_BUSY || why->status == STATUS_UNAVAILABLE)
        http_set_header(call, "Retry-After", "2");
    if (why->status == STATUS_UNAUTHORIZED) http_set_header(call, "WWW-Authenticate", "Bearer");
    buffer body = {0};
    shape->write_error(&body, why);
    reply_json(call, why->status, &body);
}

bool routes_need_engine(service *s, sluice_engine_info *info, refusal *why) {
    const worker_state state = worker_describe(s->worker, info);
    if (state == WORKER_READY) return true;
    refuse(why, STATUS_UNAVAILABLE,
           state == WORKER_LOADING ? "the model is still loading" : "the server is shutting down");
    return false;
}

bool routes_read_task(service *s, http_call *call, const api *from, int context, task *t, refusal *why) {
    const char *encoding = http_header(call, "Content-Encoding");
    span body;
    *t = (task){0};
    if (encoding && strcasecmp(encoding, "identity") != 0)
        refuse(why, STATUS_BAD_ENCODING, "send the body with no Content-Encoding");
    else if (!http_body(call, &body))
        refuse_memory(why);
    else
        task_read(t, from, s->options.model, body, context, random_next(&s->random), why);
    return !why->status;
}

/* ---- Routes that need no engine */

static void count_tokens(service *s, http_call *call, const api *shape) {
    task t;
    refusal why = {0};
    if (routes_read_task(s, call, shape, TASK_COUNT_CONTEXT, &t, &why)) {
        buffer body = {0};
        shape->write_count(&body, &t);
        reply_json(call, STATUS_OK, &body);
    } else {
        routes_refuse(call, shape, &why);
    }
    task_free(&t);
}

/* OpenAI's fields and Anthropic's, which do not clash. */
static void emit_model(service *s, buffer *out) {
    const char *name = s->options.model_name;
    const time_t started = (time_t)s->started;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&started, &(struct tm){0}));
    emit(out,
         "{'id':%s,'object':'model','created':%zu,'owned_by':'sluice',"
         "'type':'model','display_name':%s,'created_at':%s,'lifecycle':'active'",
         name, s->started, name, date);
    sluice_engine_info engine;
    if (worker_describe(s->worker, &engine) != WORKER_LOADING)
        emit(out, ",'max_model_len':%d,'max_input_tokens':%d", engine.context, engine.context - 1);
    emit(out, "}");
}

static void list_models(service *s, http_call *call, const api *shape) {
    (void)shape;
    buffer body = {0};
    emit(&body, "{'object':'list','has_more':false,'first_id':%s,'last_id':%s,'data':[",
         s->options.model_name, s->options.model_name);
    emit_model(s, &body);
    emit(&body, "]}");
    reply_json(call, STATUS_OK, &body);
}

/* Any name means the one model, here as in a request. */
static void show_model(service *s, http_call *call, const api *shape) {
    (void)shape;
    buffer body = {0};
    emit_model(s, &body);
    reply_json(call, STATUS_OK, &body);
}

static void show_health(service *s, http_call *call, const api *shape) {
    (void)shape;
    static const char *const names[] = {
        [WORKER_LOADING] = "loading", [WORKER_READY] = "ok", [WORKER_STOPPED] = "stopping"};
    const worker_state state = worker_describe(s->worker, &(sluice_engine_info){0});
    buffer body = {0};
    emit(&body, "{'status':%s}", names[state]);
    reply_json(call, state == WORKER_READY ? STATUS_OK : STATUS_UNAVAILABLE, &body);
}

static void show_metrics(service *s, http_call *call, const api *shape) {
    (void)shape;
    sluice_engine_info engine;
    buffer body = {0};
    const bool ready = worker_describe(s->worker, &engine) == WORKER_READY;
    const sluice_traffic experts = worker_traffic(s->worker);
    metrics_write(&s->metrics, ready ? &engine : NULL, &experts, &body);
    http_reply(call, STATUS_OK, "text/plain; version=0.0.4; charset=utf-8", &body);
    buffer_free(&body);
}

/* ---- Routing */

typedef struct {
    const char *path; /* a * at its end matches anything */
    void (*handle)(service *s, http_call *call, const api *shape);
    const api *api; /* NULL if the route is no one API's */
    http_method method;
    bool keyless;
} route;

static const route ROUTES[] = {
    {"/v1/chat/completions", exchange_start, &chat_completions_api, METHOD_POST, false},
    {"/v1/completions", exchange_start, &completions_api, METHOD_POST, false},
    {"/v1/responses", exchange_start, &responses_api, METHOD_POST, false},
    {"/v1/messages", exchange_start, &messages_api, METHOD_POST, false},
    {"/v1/messages/count_tokens", count_tokens, &messages_count_api, METHOD_POST, false},
    {"/v1/models", list_models, NULL, METHOD_GET, false},
    {"/v1/models/*", show_model, NULL, METHOD_GET, false},
    {"/metrics", show_metrics, NULL, METHOD_GET, false},
    {"/health", show_health, NULL, METHOD_GET, true},
    {"/", page_show_file, NULL, METHOD_GET, true},
    {"/page/status", page_show_status, NULL, METHOD_GET, false},
    {"/page/*", page_show_file, NULL, METHOD_GET, true},
};

static const route *find_route(const char *path) {
    for (const route *r = ROUTES; r < ROUTES + COUNT_OF(ROUTES); r++) {
        const size_t fixed = strcspn(r->path, "*");
        if (strncmp(path, r->path, fixed) == 0 && (r->path[fixed] || !path[fixed])) return r;
    }
    return NULL;
}

/* A browser asks this before a page may send its key. */
static void allow_preflight(http_call *call) {
    const char *headers = http_header(call, "Access-Control-Request-Headers");
    if (headers) http_set_header(call, "Access-Control-Allow-Headers", headers);
    http_set_header(call, "Access-Control-Allow-Methods", "GET, POST");
    http_reply(call, STATUS_NO_CONTENT, NULL, &(buffer){0});
}

static bool admit(service *s, http_call *call, bool needs_key, refusal *why) {
    const access_rules rules = {.api_key = s->options.api_key, .host_name = s->options.host};
    const access_claim claim = {.host = http_header(call, "Host"),
                                .origin = http_header(call, "Origin"),
                                .authorization = http_header(call, "Authorization"),
                                .x_api_key = http_header(call, "x-api-key")};
    if (rules.api_key && claim.origin) http_set_header(call, "Access-Control-Allow-Origin", "*");
    return access_check(&rules, &claim, needs_key, why);
}

void routes_handle(void *user, http_call *call) {
    service *s = user;
    const route *r = find_route(http_path(call));
    const http_method method = http_method_of(call);
    const api *shape = r && r->api                              ? r->api
                       : http_header(call, "anthropic-version") ? &messages_api
                                                                : &chat_completions_api;
    http_set_header(call, "Cache-Control", "no-store");
    http_set_header(call, "X-Content-Type-Options", "nosniff");

    refusal why = {0};
    if (!admit(s, call, method != METHOD_OPTIONS && !(r && r->keyless), &why)) {
        routes_refuse(call, shape, &why);
    } else if (method == METHOD_OPTIONS) {
        allow_preflight(call);
    } else if (!r) {
        refuse(&why, STATUS_NOT_FOUND,
               "there is no route %.256s: replies come from /v1/chat/completions, /v1/completions, "
               "/v1/responses and /v1/messages",
               http_path(call));
        routes_refuse(call, shape, &why);
    } else if (method != r->method) {
        const char *allowed = r->method == METHOD_GET ? "GET" : "POST";
        http_set_header(call, "Allow", allowed);
        refuse(&why, STATUS_BAD_METHOD, "%s takes only %s", r->path, allowed);
        routes_refuse(call, shape, &why);
    } else {
        r->handle(s, call, shape);
    }
}

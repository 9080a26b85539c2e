/* exchange.c - one request to an API, from its body to the last byte of its reply, on its connection's
 * thread. */
#include <sys/random.h>

#include "base/arith.h"
#include "base/clock.h"
#include "server/service.h"

#define HEARTBEAT_SECONDS 2.0

/* A stream's events are written out until there is this much to send. The others wait in their compact form.
 */
enum { BATCH_BYTES = 16 << 10 };

typedef struct {
    service *service;
    http_call *call;
    task task;
    answer answer;
    job job;
    bool submitted, ended;
    refusal failure; /* what it ended with, if anything */

    claim memory;
    size_t fixed_bytes;
    size_t text_bytes, json_bytes; /* of the reply so far: as it is kept, and as it is written */
    size_t unplaced_json_bytes;    /* of logprobs that may yet be dropped */
} exchange;

static void exchange_close(void *user) {
    exchange *x = user;
    if (x->submitted) job_close(&x->job);
    answer_free(&x->answer);
    task_free(&x->task);
    claim_release(&x->memory);
    free(x);
}

/* ---- A reply's memory. It is claimed as the reply grows, with all that its last event will need. */

enum {
    PART_JSON_BYTES = 1024,    /* what surrounds a part, at most */
    LOGPROB_JSON_BYTES = 64,   /* and a token with its logprob */
    LISTED_BYTE_JSON_BYTES = 4 /* a token's bytes are also listed as numbers */
};

/* At most. Quotes and line ends take 2 bytes in JSON, and other control characters 6. */
static size_t escaped_bytes(sluice_text text, bool whole_characters) {
    size_t bytes = 0;
    for (size_t i = 0; i < text.size; i++) {
        const uint8_t c = text.data[i];
        if (c == '"' || c == '\\' || c == '\n')
            bytes += 2;
        else
            bytes += c < ' ' || (c > '~' && !whole_characters) ? 6 : 1;
    }
    return bytes;
}

static size_t logprob_json_bytes(const exchange *x, int32_t token) {
    const sluice_text text = sluice_model_token(x->task.model, token);
    return LOGPROB_JSON_BYTES + escaped_bytes(text, false) + LISTED_BYTE_JSON_BYTES * text.size;
}

/* How often all of a reply is written at its end. A Responses stream repeats it in four events. */
static size_t final_copies(const task *t) {
    return !t->stream ? 1 : t->api == &responses_api ? 4 : 0;
}

static bool claim_memory(exchange *x, size_t delta_bytes) {
    const answer *a = &x->answer;
    const size_t parts = a->parts.count + 1;
    const size_t kept = x->text_bytes + parts * sizeof(part) + (a->scores.count + 1) * sizeof(token_score);
    const size_t json = x->json_bytes + x->unplaced_json_bytes + parts * PART_JSON_BYTES;
    const size_t bytes = x->fixed_bytes + kept + delta_bytes + final_copies(&x->task) * json;
    return bytes <= x->memory.bytes || claim_wait(&x->memory, bytes, &x->failure);
}

static bool take_event(exchange *x, const sluice_event *event) {
    const size_t text_json_bytes = escaped_bytes(event->text, true), placed = x->answer.placed_scores;
    x->text_bytes += event->text.size;
    x->json_bytes += text_json_bytes;
    if (event->kind == SLUICE_EVENT_TOKEN) {
        x->unplaced_json_bytes += logprob_json_bytes(x, event->token);
        for (int i = 0; i < event->top_logprob_count; i++)
            x->unplaced_json_bytes += logprob_json_bytes(x, event->top_logprobs[i].token);
    }
    if (!claim_memory(x, text_json_bytes + x->unplaced_json_bytes)) return false;
    answer_take(&x->answer, event);
    if (x->answer.placed_scores > placed) x->json_bytes += x->unplaced_json_bytes;
    if (x->answer.placed_scores == x->answer.scores.count) x->unplaced_json_bytes = 0;
    return true;
}

/* ---- Replying */

/* What has been written but not sent may lack bytes, if memory ran out, so the error then takes its place. */
static void end_with_failure(exchange *x) {
    if (x->answer.out.failed) buffer_free(&x->answer.out);
    answer_fail(&x->answer, &x->failure);
    x->ended = true;
}

/* Writes the events that have come, up to a batch. */
static void advance(exchange *x) {
    const buffer *out = &x->answer.out;
    sluice_event event;
    while (!x->ended && !out->failed && out->size < BATCH_BYTES && job_next_event(&x->job, &event)) {
        if (event.kind != SLUICE_EVENT_DONE) {
            if (!take_event(x, &event)) break;
        } else if (x->job.failure.status) {
            x->failure = x->job.failure;
            end_with_failure(x);
            return;
        } else {
            answer_end(&x->answer, event.result);
            x->ended = true;
        }
    }
    if (out->failed) refuse_memory(&x->failure);
    if (!x->failure.status) return;
    atomic_store(&x->job.cancelled, true);
    routes_log_refusal(x->service, x->call, &x->failure);
    end_with_failure(x);
}

/* Returns once there is something to send, which for a stream is never long. False if the client has left. */
static bool await_output(exchange *x) {
    const double heartbeat_at = clock_seconds() + HEARTBEAT_SECONDS;
    for (advance(x); !x->ended && x->answer.out.size == 0; advance(x)) {
        const double seconds = x->task.stream ? heartbeat_at - clock_seconds() : HEARTBEAT_SECONDS;
        if (!http_wait(x->call, x->job.eventfd, seconds)) return false;
        if (x->task.stream && clock_seconds() >= heartbeat_at) x->task.api->stream_heartbeat(&x->answer);
    }
    return true;
}

static bool next_batch(void *user, span *bytes) {
    exchange *x = user;
    buffer *out = &x->answer.out;
    if (out->capacity > 4 * (size_t)BATCH_BYTES) buffer_free(out);
    buffer_truncate(out, 0);
    if (!x->ended && !await_output(x)) return false;
    *bytes = buffer_span(out);
    return !out->failed;
}

/* The exchange is the call's from here on. */
static void send_answer(exchange *x) {
    http_source source = {.close = exchange_close, .user = x};
    const buffer *out = &x->answer.out;
    if (out->failed) refuse_memory(&x->failure);
    if (out->failed || (!x->task.stream && !await_output(x))) {
        if (out->failed) routes_refuse(x->service, x->call, &x->failure);
        exchange_close(x);
        return;
    }
    source.bytes = buffer_span(out);
    if (x->task.stream) {
        source.next = next_batch;
        http_set_header(x->call, "X-Accel-Buffering", "no"); /* for nginx */
        http_reply_from(x->call, STATUS_OK, "text/event-stream", &source);
    } else {
        routes_advise(x->call, &x->failure);
        http_reply_from(x->call, x->failure.status ? x->failure.status : STATUS_OK, "application/json",
                        &source);
    }
}

/* ---- Starting */

static uint64_t random_number(void) {
    uint64_t number;
    if (getrandom(&number, sizeof number, GRND_NONBLOCK) == sizeof number) return number;
    return (uint64_t)(clock_seconds() * 1e9); /* early in a boot */
}

static void claim_task(exchange *x) {
    /* A stream's first two events both repeat the settings, and so may its last. */
    x->fixed_bytes = sizeof *x + task_bytes(&x->task) + 3 * x->task.settings.size + JOB_EVENT_BYTES +
                     2 * (size_t)BATCH_BYTES;
    claim_memory(x, 0);
}

typedef struct {
    budget *budget;
    size_t body_bytes, held_bytes;
} parsing_slot;

static bool reserve_for_images(void *user, size_t bytes, refusal *why) {
    parsing_slot *slot = user;
    return budget_extend_parsing(slot->budget, &slot->held_bytes, slot->body_bytes + bytes, why);
}

/* The body and its tree are freed here. What the task keeps moves from the parsing slot to its own claim. */
static void read_task(exchange *x, const api *from) {
    service *s = x->service;
    const int context = from->write_count ? TASK_COUNT_CONTEXT : worker_describe(s->worker).engine.context;
    const size_t parsing_bytes = task_read_bytes(http_body(x->call), context);
    if (!budget_start_parsing(s->budget, parsing_bytes, &x->failure)) return;
    parsing_slot slot = {s->budget, parsing_bytes, parsing_bytes};
    const image_resources resources = {&s->sound_images, reserve_for_images, &slot};

    refusal why = {0};
    const worker_state state = worker_describe(s->worker).state;
    if (state == WORKER_STOPPED || state == WORKER_FAILED) /* since it was admitted: the exit must not wait */
        worker_has_room(s->worker, true, &why);
    else
        task_read(&x->task, from, s->options.model, http_body(x->call), context, random_number(), &resources,
                  &why);
    http_free_body(x->call);
    for (size_t i = 0; i < x->task.remarks.count; i++)
        logger_say_once(s->options.log, x->task.remarks.line[i]);

    if (!from->write_count && (!why.status || why.streamed)) claim_task(x);
    if (!x->failure.status) x->failure = why;
    budget_end_parsing(s->budget, slot.held_bytes);
}

/* Only compiling tells how much memory a schema takes. Nearly all fit a small slot, so that is tried first.
 */
static void compile_task(exchange *x, bool large) {
    budget *b = x->service->budget;
    const size_t room_bytes = budget_slot_bytes(b, large);
    if (!budget_start_parsing(b, room_bytes, &x->failure)) return;
    refusal why = {0};
    if (task_compile(&x->task, room_bytes, &why)) claim_task(x);
    budget_end_parsing(b, room_bytes);
    if (why.status == STATUS_TOO_LARGE && !large)
        compile_task(x, true);
    else if (why.status)
        x->failure = why;
}

static void send_count(exchange *x) {
    buffer body = {0};
    x->task.api->write_count(&body, &x->task);
    http_reply(x->call, STATUS_OK, "application/json", &body);
    buffer_free(&body);
}

/* Leaves the exchange submitted, refused, or with a prompt to count. */
static void start(exchange *x, const api *from) {
    service *s = x->service;
    const double arrived_at = clock_seconds();
    if (!worker_admit(s->worker, !from->write_count, &x->failure)) return;
    read_task(x, from);
    if (!x->failure.status && !from->write_count && task_is_constrained(&x->task)) compile_task(x, false);
    if (!x->failure.status && !from->write_count) {
        x->job = (job){.request = &x->task.request,
                       .name = from->name,
                       .memory = claim_of(s->budget, SHARE_REPLIES, http_connection(x->call))};
        x->submitted = worker_submit(s->worker, &x->job, arrived_at, &x->failure);
    }
    if (!x->submitted) worker_give_back(s->worker);
}

void exchange_serve(service *s, http_call *call, const api *from) {
    exchange *x = malloc(sizeof *x);
    if (!x) {
        refusal why = {0};
        refuse_memory(&why);
        routes_refuse(s, call, &why);
        return;
    }
    *x = (exchange){
        .service = s, .call = call, .memory = claim_of(s->budget, SHARE_REPLIES, http_connection(call))};
    start(x, from);
    if (x->submitted || x->failure.streamed) {
        answer_begin(&x->answer, &x->task, s->options.model_name, random_number());
        if (!x->submitted) {
            routes_log_refusal(s, call, &x->failure);
            end_with_failure(x);
        }
        send_answer(x);
        return;
    }
    if (x->failure.status)
        routes_refuse(s, call, &x->failure);
    else
        send_count(x);
    exchange_close(x);
}

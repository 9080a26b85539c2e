#include <math.h>

#include "engine/fixture.h"

/* ---- Sampling */

typedef struct {
    const record *reply;
    sluice_sampling sampling;
    int prompt_tokens, checked;
} replay;

static float penalised(const replay *p, int drawn, int32_t id, float logit) {
    int appearances = 0;
    for (int i = 0; i < drawn; i++) appearances += p->reply->tokens[i] == id;
    if (appearances == 0) return logit;
    const sluice_sampling *s = &p->sampling;
    logit = logit > 0 ? logit / s->repeat_penalty : logit * s->repeat_penalty;
    return logit - s->presence_penalty - s->frequency_penalty * (float)appearances;
}

static bool check_best(void *user, int position, const float *logits) {
    replay *p = user;
    const int drawn = position + 1 - p->prompt_tokens;
    if (drawn < 0 || drawn >= p->reply->count) return true;
    const int32_t token = p->reply->tokens[drawn];
    float best = -INFINITY;
    for (int32_t id = 0; id < FIRST_PADDING; id++) best = fmaxf(best, penalised(p, drawn, id, logits[id]));
    ck_assert_float_eq_tol(penalised(p, drawn, token, logits[token]), best, 1e-4f);
    p->checked++;
    return true;
}

/* Rewards, not penalties: a random model hardly repeats itself unless it is drawn to. */
START_TEST(greedy_tokens_are_the_best_after_penalties) {
    enum { PROMPT = 3, TOKENS = 16 };
    static const float penalties[][3] = {{1, 0, 0}, {0.2f, 0, 0}, {1, -3, 0}, {1, -8, 2}, {0.3f, -4, 1.5f}};
    sluice_error err;
    const rig r = rig_open(write_tiny(0), 32, 1);
    int32_t ids[PROMPT + TOKENS] = {5, 6, 7};
    sluice_prompt *prompt = prompt_of(r, ids, PROMPT);
    const record plain = answer(r, prompt, sampling_at(0, 0), TOKENS);
    for (size_t i = COUNT_OF(penalties); i-- > 0;) {
        replay p = {.sampling = sampling_at(0, 0), .prompt_tokens = PROMPT};
        p.sampling.repeat_penalty = penalties[i][0];
        p.sampling.presence_penalty = penalties[i][1];
        p.sampling.frequency_penalty = penalties[i][2];
        const record got = answer(r, prompt, p.sampling, TOKENS);
        ck_assert(same_tokens(&got, &plain) == (i == 0));

        p.reply = &got;
        memcpy(ids + PROMPT, got.tokens, got.count * sizeof *ids);
        sluice_prompt *whole = prompt_of(r, ids, PROMPT + got.count);
        ASSERT_OK(sluice_logits(r.engine, whole, 1, check_best, &p, &err));
        ck_assert_int_eq(p.checked, got.count);
        sluice_prompt_free(whole);
    }
    sluice_prompt_free(prompt);
    rig_close(r);
}
END_TEST

typedef struct {
    sluice_event event;
    sluice_logprob top[SLUICE_MAX_TOP_LOGPROBS];
    int checked;
} odds;

static bool note_odds(void *user, const sluice_event *event) {
    odds *o = user;
    if (event->kind != SLUICE_EVENT_TOKEN) return true;
    o->event = *event;
    memcpy(o->top, event->top_logprobs, event->top_logprob_count * sizeof *o->top);
    return true;
}

static bool check_odds(void *user, int position, const float *logits) {
    odds *o = user;
    if (position + 1 != o->event.position) return true;
    double sum = 0;
    for (int32_t id = 0; id < FIRST_PADDING; id++) sum += exp((double)logits[id]);
    ck_assert_double_eq_tol(o->event.logprob, logits[o->event.token] - log(sum), 1e-4);
    for (int i = 0; i < o->event.top_logprob_count; i++, o->checked++) {
        int likelier = 0;
        for (int32_t id = 0; id < FIRST_PADDING; id++) likelier += logits[id] > logits[o->top[i].token];
        ck_assert_int_eq(likelier, i);
        ck_assert_double_eq_tol(o->top[i].logprob, logits[o->top[i].token] - log(sum), 1e-4);
    }
    return true;
}

/* In one step, so that each must find its own row. */
START_TEST(logprobs_are_the_models_own_whatever_the_bias) {
    enum { FORCED = 77 };
    static const int tops[] = {0, 1, SLUICE_MAX_TOP_LOGPROBS};
    sluice_error err;
    const rig r = rig_open(write_tiny(0), 32, COUNT_OF(tops));
    const sluice_sampling sampling = sampling_at(0.5f, 1);
    sluice_logit_bias bias = {FORCED, 100};
    sluice_prompt *prompts[COUNT_OF(tops)];
    odds heard[COUNT_OF(tops)] = {0};
    sluice_request asked = {.size = sizeof asked,
                            .sampling = &sampling,
                            .max_tokens = 1,
                            .on_event = note_odds,
                            .logprobs = true,
                            .logit_biases = &bias};
    for (size_t i = 0; i < COUNT_OF(tops); i++) {
        asked.prompt = prompts[i] = random_prompt(r, 3, i);
        asked.user = &heard[i];
        asked.top_logprobs = tops[i];
        asked.logit_bias_count = i != 1;
        ASSERT_OK(sluice_submit(r.engine, &asked, NULL, &err));
    }
    ck_assert_int_eq(sluice_engine_describe(r.engine)->requests_waiting, COUNT_OF(tops));
    sluice_engine_step(r.engine);
    ck_assert_int_eq(sluice_engine_describe(r.engine)->requests_running, COUNT_OF(tops));
    while (sluice_engine_step(r.engine)) continue;
    ck_assert_int_ne(answer(r, prompts[0], sampling, 1).tokens[0], FORCED);

    bias.bias = NAN;
    ASSERT_FAILS(sluice_submit(r.engine, &asked, NULL, &err), SLUICE_E_ARGUMENT, "a logit bias is");
    bias = (sluice_logit_bias){VOCAB, 1};
    ASSERT_FAILS(sluice_submit(r.engine, &asked, NULL, &err), SLUICE_E_ARGUMENT, "names token 1024");
    asked.logit_bias_count = 0;
    asked.top_logprobs++;
    ASSERT_FAILS(sluice_submit(r.engine, &asked, NULL, &err), SLUICE_E_ARGUMENT, "use 0 to 20");

    for (size_t i = 0; i < COUNT_OF(tops); i++) {
        ck_assert((heard[i].event.token == FORCED) == (i != 1));
        ASSERT_OK(sluice_logits(r.engine, prompts[i], 1, check_odds, &heard[i], &err));
        ck_assert_int_eq(heard[i].checked, tops[i]);
        sluice_prompt_free(prompts[i]);
    }
    ck_assert_uint_eq(sluice_model_token(r.model, FORCED).size, 1);
    ck_assert_uint_eq(sluice_model_token(r.model, -1).size + sluice_model_token(r.model, FIRST_PADDING).size,
                      0);
    rig_close(r);
}
END_TEST

START_TEST(the_seed_decides_and_each_filter_can_leave_only_the_best) {
    const rig r = rig_open(write_tiny(0), 32, 1);
    sluice_prompt *prompt = random_prompt(r, 2, 1);
    const record greedy = answer(r, prompt, sampling_at(0, 0), 8),
                 first = answer(r, prompt, sampling_at(2, 1), 8),
                 other = answer(r, prompt, sampling_at(2, 2), 8),
                 again = answer(r, prompt, sampling_at(2, 1), 8);
    ck_assert(same_tokens(&first, &again) && !same_tokens(&first, &other) && !same_tokens(&first, &greedy));

    sluice_sampling narrow[] = {sampling_at(2, 1), sampling_at(2, 1), sampling_at(2, 1)};
    narrow[0].top_k = 1;
    narrow[1].top_p = 0;
    narrow[2].min_p = 1;
    for (size_t i = 0; i < COUNT_OF(narrow); i++) {
        const record got = answer(r, prompt, narrow[i], 8);
        ck_assert(same_tokens(&got, &greedy));
    }
    sluice_prompt_free(prompt);
    rig_close(r);
}
END_TEST

/* At this temperature all ids are about as likely, and 1 in 43 is padding. */
START_TEST(draws_are_fresh_and_never_padding) {
    const rig r = rig_open(write_tiny(0), 64, 1);
    sluice_prompt *prompt = random_prompt(r, 1, 1);
    bool seen[VOCAB] = {false};
    int draws = 0, distinct = 0;
    for (uint64_t seed = 0; draws < 300; seed++) {
        const record got = answer(r, prompt, sampling_at(100, seed), 50);
        for (int i = 0; i < got.count; i++, draws++) {
            ck_assert_int_lt(got.tokens[i], FIRST_PADDING);
            distinct += !seen[got.tokens[i]];
            seen[got.tokens[i]] = true;
        }
    }
    ck_assert_int_gt(distinct, 230);
    sluice_prompt_free(prompt);
    rig_close(r);
}
END_TEST

/* ---- Endings */

START_TEST(a_reply_ends_at_its_limit_or_a_stop_string) {
    sluice_error err;
    const rig r = rig_open(write_tiny(0), 24, 1);
    sluice_prompt *prompt = random_prompt(r, 4, 1), *almost = random_prompt(r, 23, 1);
    const sluice_sampling greedy = sampling_at(0, 0);
    const record whole = answer(r, prompt, greedy, 32000), unlimited = answer(r, prompt, greedy, 0);
    ck_assert(whole.result.end == SLUICE_END_LENGTH && whole.count == 20 && whole.result.prompt_tokens == 4);
    ck_assert(same_tokens(&whole, &unlimited));
    ck_assert_int_eq(answer(r, almost, greedy, 0).count, 1);

    const char *letters = whole.text + strlen(whole.text) / 2;
    while (*letters && strspn(letters, "abcdefghijklmnopqrstuvwxyz") < 4) letters++;
    ck_assert(*letters);
    const sluice_text stops[] = {{"never said", 10}, {letters, 4}};
    record cut = {0};
    sluice_request asked = request_for(&cut, prompt, &greedy, 0);
    asked.stops = stops;
    asked.stop_count = COUNT_OF(stops);
    ASSERT_OK(sluice_generate(r.engine, &asked, &err));
    ck_assert(cut.result.end == SLUICE_END_STOP && cut.result.stop_index == 1);
    ck_assert_uint_eq(strlen(cut.text), letters - whole.text);
    ck_assert_mem_eq(cut.text, whole.text, strlen(cut.text));
    sluice_prompt_free(prompt);
    sluice_prompt_free(almost);
    rig_close(r);
}
END_TEST

/* ---- Conversations */

static sluice_prompt *chat_prompt_of(rig r, sluice_effort effort, const char *tools) {
    sluice_error err;
    sluice_prompt *prompt;
    const sluice_message message = {.size = sizeof message, .text = {"Hi", 2}};
    const sluice_chat chat = {
        .size = sizeof chat, .messages = &message, .message_count = 1, .effort = effort, .tools = tools};
    ASSERT_OK(sluice_prompt_from_chat(&prompt, r.model, &chat, &err));
    return prompt;
}

START_TEST(constraints_steer_a_reply_and_end_with_it) {
    sluice_error err;
    const rig r =
        rig_open(source_path("tests/fixtures/models/flash-narrow/model-00001-of-00003.gguf"), 1024, 1);
    const sluice_sampling greedy = sampling_at(0, 0);
    sluice_prompt *thinking = chat_prompt_of(r, SLUICE_EFFORT_MAX, NULL);
    const record before = answer(r, thinking, greedy, 12);
    ck_assert(*before.reasoning && !*before.text);

    record capped = {0};
    sluice_request asked = request_for(&capped, thinking, &greedy, 12);
    asked.max_reasoning_tokens = 3;
    ASSERT_OK(sluice_generate(r.engine, &asked, &err));
    ck_assert(*capped.text && capped.result.reasoning_tokens >= 3 && capped.result.reasoning_tokens <= 4);

    sluice_prompt *tooled = chat_prompt_of(r, SLUICE_EFFORT_OFF, "[{\"name\":\"now\"},{\"name\":\"look\"}]");
    record called = {0};
    asked = request_for(&called, tooled, &greedy, 8);
    asked.tool_choice = SLUICE_TOOLS_NAMED;
    asked.tool_name = "look";
    ASSERT_OK(sluice_generate(r.engine, &asked, &err));
    ck_assert_str_eq(called.called, "look");

    const record after = answer(r, thinking, greedy, 12);
    ck_assert(same_tokens(&before, &after));
    sluice_prompt_free(thinking);
    sluice_prompt_free(tooled);
    rig_close(r);
}
END_TEST

START_TEST(messages_from_an_older_header_are_read_at_their_own_stride) {
    typedef struct {
        size_t size;
        sluice_role role;
        sluice_text text;
    } short_message;
    sluice_error err;
    const rig r = rig_open(write_tiny(0), 16, 1);
    const short_message older[] = {{sizeof *older, SLUICE_ROLE_SYSTEM, {"a", 1}},
                                   {sizeof *older, SLUICE_ROLE_USER, {"b", 1}}};
    const sluice_message newer[] = {{.size = sizeof *newer, .role = SLUICE_ROLE_SYSTEM, .text = {"a", 1}},
                                    {.size = sizeof *newer, .role = SLUICE_ROLE_USER, .text = {"b", 1}}};
    sluice_prompt *a, *b;
    sluice_chat chat = {.size = sizeof chat, .messages = newer, .message_count = 2};
    ASSERT_OK(sluice_prompt_from_chat(&a, r.model, &chat, &err));
    chat.messages = (const void *)older;
    ASSERT_OK(sluice_prompt_from_chat(&b, r.model, &chat, &err));
    ck_assert_uint_eq(sluice_prompt_length(a), sluice_prompt_length(b));
    ck_assert_mem_eq(sluice_prompt_tokens(a), sluice_prompt_tokens(b),
                     sluice_prompt_length(a) * sizeof(int32_t));
    sluice_prompt_free(a);
    sluice_prompt_free(b);
    rig_close(r);
}
END_TEST

/* ---- Refusals */

START_TEST(a_bad_request_is_refused_with_no_events) {
    sluice_error err;
    const rig r = rig_open(write_tiny(0), 16, 1), stranger = rig_open(write_tiny(1), 16, 1);
    sluice_prompt *good = random_prompt(r, 2, 1), *full = random_prompt(r, 16, 1),
                  *empty = prompt_of(r, NULL, 0), *foreign = random_prompt(stranger, 2, 1), *none;
    ASSERT_FAILS(sluice_prompt_from_tokens(&none, r.model, (int32_t[]){1, VOCAB}, 2, &err), SLUICE_E_ARGUMENT,
                 "1024 at position 1");
    ck_assert_ptr_null(none);

    record got = {0};
    sluice_sampling sampling = sampling_at(1, 0);
    const sluice_request usual = request_for(&got, good, &sampling, 2);
    sluice_request asked;
#define REFUSED(change, code, text)                                                                          \
    asked = usual, sampling = sampling_at(1, 0), (change);                                                   \
    ASSERT_FAILS(sluice_generate(r.engine, &asked, &err), code, text)
    REFUSED(asked.prompt = full, SLUICE_E_CONTEXT, "16 tokens, and a context of 16");
    REFUSED(asked.prompt = empty, SLUICE_E_ARGUMENT, "empty");
    REFUSED(asked.prompt = NULL, SLUICE_E_ARGUMENT, "empty");
    REFUSED(asked.prompt = foreign, SLUICE_E_ARGUMENT, "another model");
    REFUSED(asked.max_tokens = -1, SLUICE_E_ARGUMENT, "-1 tokens");
    REFUSED(asked.size = 0, SLUICE_E_ARGUMENT, "size of 0");
    REFUSED(asked.size += 8, SLUICE_E_ARGUMENT, "as new as the header");
    REFUSED(sampling.temperature = NAN, SLUICE_E_ARGUMENT, "temperature");
    REFUSED(sampling.top_p = 1.5f, SLUICE_E_ARGUMENT, "top-p is 1.5");
    REFUSED(sampling.repeat_penalty = 0, SLUICE_E_ARGUMENT, "repeat penalty");
    ck_assert(!got.done && !sluice_engine_step(r.engine));
    ck_assert_int_eq(answer(r, good, sampling_at(0, 0), 2).count, 2);

    sluice_prompt *prompts[] = {good, full, empty, foreign};
    for (size_t i = 0; i < COUNT_OF(prompts); i++) sluice_prompt_free(prompts[i]);
    rig_close(stranger);
    rig_close(r);
}
END_TEST

static bool give_up(void *user, uint64_t done, uint64_t total) {
    (void)user, (void)done, (void)total;
    return false;
}

START_TEST(an_engine_that_cannot_open_says_why) {
    sluice_error err;
    sluice_model *m;
    sluice_engine *engine;
    ASSERT_OK(sluice_model_open(&m, write_tiny(0).text, &err));
#define NOT_OPENED(code, text, ...)                                                                          \
    ASSERT_FAILS(                                                                                            \
        sluice_engine_open(                                                                                  \
            &engine, m, &(sluice_engine_options){.size = sizeof(sluice_engine_options), __VA_ARGS__}, &err), \
        code, text);                                                                                         \
    ck_assert_ptr_null(engine)
    NOT_OPENED(SLUICE_E_ARGUMENT, "CPU", .device = SLUICE_DEVICE_CUDA, .exact = true);
    NOT_OPENED(SLUICE_E_ARGUMENT, "65 requests", .parallel = SLUICE_MAX_PARALLEL + 1);
    NOT_OPENED(SLUICE_E_CONTEXT, "2000000 tokens", .context = 2000000);
    NOT_OPENED(SLUICE_E_CANCELLED, "", .device = SLUICE_DEVICE_CPU, .context = 16, .on_progress = give_up);
    sluice_model_close(m);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("request");
    TCase *tests = tcase_create("request");
    tcase_set_timeout(tests, 300);
    tcase_add_test(tests, greedy_tokens_are_the_best_after_penalties);
    tcase_add_test(tests, logprobs_are_the_models_own_whatever_the_bias);
    tcase_add_test(tests, the_seed_decides_and_each_filter_can_leave_only_the_best);
    tcase_add_test(tests, draws_are_fresh_and_never_padding);
    tcase_add_test(tests, a_reply_ends_at_its_limit_or_a_stop_string);
    tcase_add_test(tests, constraints_steer_a_reply_and_end_with_it);
    tcase_add_test(tests, messages_from_an_older_header_are_read_at_their_own_stride);
    tcase_add_test(tests, a_bad_request_is_refused_with_no_events);
    tcase_add_test(tests, an_engine_that_cannot_open_says_why);
    suite_add_tcase(suite, tests);
    return suite;
}

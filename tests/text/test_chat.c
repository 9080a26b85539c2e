#include "base/json.h"
#include "formats/gguf/writer.h"
#include "text/chat/glm.h"
#include "text/fixture.h"

#define TEXT(literal)                                                                                        \
    { (literal), sizeof(literal) - 1 }
#define MAX_EFFORT "[gMASK]<sop><|system|>Reasoning Effort: Max"
#define MESSAGES(array) .messages = (array), .message_count = COUNT_OF(array)

static tokenizer *tok;
static chat_template glm;

static void setup(void) {
    tok = fixture_tokenizer(&glm);
    glm.variant = GLM_5_3;
}

static void teardown(void) {
    tokenizer_close(tok);
}

static bool same_tokens(const token_list *a, const token_list *b) {
    return a->count == b->count && (a->count == 0 || memcmp(a->ids, b->ids, a->count * sizeof *a->ids) == 0);
}

/* Checks the text and the ids. Returns whether the prompt ends inside the reasoning. */
static bool expect(int variant, sluice_chat request, const char *expected) {
    sluice_error err;
    chat_prompt prompt;
    chat_template chat = glm;
    chat.variant = variant;
    ASSERT_OK(chat_render(&chat, &request, &prompt, &err));
    buffer text = decode(tok, &prompt.tokens);
    ck_assert_str_eq(buffer_span(&text).data, expected);
    token_list tokens = {0};
    ASSERT_OK(tokenizer_encode(tok, span_of(expected), TOKENIZE_SPECIAL, &tokens, &err));
    ck_assert(same_tokens(&tokens, &prompt.tokens));
    ck_assert_uint_eq(prompt.boundary_count, request.message_count + 1);
    const bool in_reasoning = prompt.in_reasoning;
    token_list_free(&tokens);
    buffer_free(&text);
    chat_prompt_free(&prompt);
    return in_reasoning;
}

static const sluice_message question[] = {{.role = SLUICE_ROLE_USER, .text = TEXT("U")}};
static const sluice_call two_calls[] = {{"1", "f", "{\"s\":\" x\\n\",\"n\":[1.50,123456789012345678901234]}"},
                                        {"2", "now", NULL}};
static const sluice_message tool_round[] = {
    {.role = SLUICE_ROLE_DEVELOPER, .text = TEXT("S")},
    {.role = SLUICE_ROLE_USER, .text = TEXT("U")},
    {.role = SLUICE_ROLE_ASSISTANT, .reasoning = TEXT("R"), .calls = two_calls, .call_count = 2},
    {.role = SLUICE_ROLE_TOOL, .text = TEXT("T2"), .call_id = "2"},
    {.role = SLUICE_ROLE_TOOL, .text = TEXT("T1"), .call_id = "1"},
    {.role = SLUICE_ROLE_ASSISTANT, .text = TEXT("<think>R2</think>\u3000A2\n")},
    {.role = SLUICE_ROLE_USER, .text = TEXT("U2")},
};

#define TOOL_ROUND(reasoning, first, second, reasoning2)                                                     \
    MAX_EFFORT "<|system|>S<|user|>U<|assistant|><think>" reasoning                                          \
               "</think><tool_call>f<arg_key>s</arg_key>"                                                    \
               "<arg_value> x\n</arg_value><arg_key>n</arg_key><arg_value>[1.5, 123456789012345678901234]"   \
               "</arg_value></tool_call><tool_call>now</tool_call><|observation|><tool_response>" first      \
               "</tool_response><tool_response>" second "</tool_response><|assistant|><think>" reasoning2    \
               "</think>A2<|user|>U2<|assistant|><think>"

START_TEST(the_variants_differ_in_kept_reasoning_and_result_order) {
    sluice_chat request = {MESSAGES(tool_round)};
    ck_assert(expect(GLM_5_3, request, TOOL_ROUND("R", "T1", "T2", "R2")));
    ck_assert(expect(GLM_5_2, request, TOOL_ROUND("", "T2", "T1", "")));
    request.history = SLUICE_HISTORY_CLEAR;
    expect(GLM_5_3, request, TOOL_ROUND("", "T1", "T2", ""));
    request.history = SLUICE_HISTORY_KEEP;
    expect(GLM_5_2, request, TOOL_ROUND("R", "T2", "T1", "R2"));
}
END_TEST

START_TEST(each_boundary_is_where_a_message_starts) {
    sluice_error err;
    chat_prompt prompt;
    ASSERT_OK(chat_render(&glm, &(sluice_chat){MESSAGES(tool_round)}, &prompt, &err));
    const char *const tags[] = {"<|system|>",      "<|user|>",      "<|assistant|>", "<|observation|>",
                                "<tool_response>", "<|assistant|>", "<|user|>",      "<|assistant|>"};
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        ck_assert_int_eq(prompt.tokens.ids[prompt.boundaries[i]], tokenizer_special(tok, tags[i]));
        ck_assert_uint_gt(prompt.boundaries[i], i ? prompt.boundaries[i - 1] : 2);
    }
    chat_prompt_free(&prompt);
}
END_TEST

START_TEST(a_prompt_may_reach_its_token_limit_but_not_pass_it) {
    sluice_error err;
    chat_prompt prompt;
    sluice_chat chat = {MESSAGES(tool_round), .tools = "[{\"name\":\"f\"}]"};
    ASSERT_OK(chat_render(&glm, &chat, &prompt, &err));
    const size_t length = prompt.tokens.count;
    chat_prompt_free(&prompt);
    for (chat.token_limit = 1; chat.token_limit < length; chat.token_limit++)
        ASSERT_FAILS(chat_render(&glm, &chat, &prompt, &err), SLUICE_E_CONTEXT, "(-c, --ctx)");
    ASSERT_OK(chat_render(&glm, &chat, &prompt, &err));
    ck_assert_uint_eq(prompt.tokens.count, length);
    chat_prompt_free(&prompt);
}
END_TEST

START_TEST(tools_are_listed_one_to_a_line) {
    const char *tools =
        "[{\"type\":\"function\",\"function\":{\"name\":\"f\",\"strict\":true,\"description\":\"\\u6c34\"}},"
        "{\"name\":\"hidden\",\"defer_loading\":true}]";
    const char *const found[] = {"hidden"};
    const sluice_message messages[] = {{.role = SLUICE_ROLE_TOOL, .tool_names = found, .tool_name_count = 1}};
    sluice_error err;
    chat_prompt prompt;
    ASSERT_OK(chat_render(&glm, &(sluice_chat){MESSAGES(messages), .tools = tools}, &prompt, &err));
    buffer text = decode(tok, &prompt.tokens);
    ck_assert_ptr_nonnull(
        strstr(buffer_span(&text).data, "\n<tools>\n{\"name\": \"f\", \"description\": \"水\"}\n</tools>\n"));
    ck_assert_ptr_nonnull(strstr(buffer_span(&text).data,
                                 "<tool_response><tools>\n{\"name\": \"hidden\"}\n</tools></tool_response>"));
    buffer_free(&text);
    chat_prompt_free(&prompt);
}
END_TEST

static const struct {
    int variant;
    const char *name, *level;
} efforts[] = {{GLM_5_3, "max", "Max"},  {GLM_5_3, "medium", "High"}, {GLM_5_3, "minimal", "Low"},
               {GLM_5_3, "none", "Low"}, {GLM_5_2, "xhigh", "Max"},   {GLM_5_2, "medium", "High"},
               {GLM_5_2, "low", "High"}, {GLM_5_2, "none", ""}};

START_TEST(an_effort_becomes_the_nearest_level) {
    sluice_error err;
    sluice_chat request = {MESSAGES(question)};
    ASSERT_OK(sluice_parse_effort(efforts[_i].name, &request.effort, &err));
    const bool off = strcmp(efforts[_i].name, "none") == 0;
    char expected[128];
    snprintf(expected, sizeof expected, "[gMASK]<sop>%s%s<|user|>U<|assistant|><think>%s",
             *efforts[_i].level ? "<|system|>Reasoning Effort: " : "", efforts[_i].level,
             off ? "</think>" : "");
    ck_assert(expect(efforts[_i].variant, request, expected) == !off);
}
END_TEST

static const struct {
    const char *reasoning, *text, *ending;
} prefills[] = {{NULL, NULL, ""},          {"R", "", "R"},
                {NULL, "<think>R ", "R "}, {NULL, "A ", "</think>A "},
                {"R", "A", "R</think>A"},  {NULL, "<think>R</think>", "R</think>"}};

START_TEST(a_prefilled_turn_stays_open) {
    const sluice_message messages[] = {question[0],
                                       {.role = SLUICE_ROLE_ASSISTANT,
                                        .reasoning = span_of(prefills[_i].reasoning),
                                        .text = span_of(prefills[_i].text)}};
    char expected[128];
    snprintf(expected, sizeof expected, MAX_EFFORT "<|user|>U<|assistant|><think>%s", prefills[_i].ending);
    const bool in_reasoning =
        expect(GLM_5_3, (sluice_chat){MESSAGES(messages), .continue_last = true}, expected);
    ck_assert(in_reasoning == !strstr(expected, "</think>"));
}
END_TEST

static const char *const broken_arguments[][2] = {
    {"{\"s\":\"ab", "<arg_key>s</arg_key><arg_value>ab</arg_value>"},
    {"{\"s\":\"ab\"", "<arg_key>s</arg_key><arg_value>ab</arg_value>"},
    {"{\"n\":", "<arg_key>n</arg_key><arg_value></arg_value>"},
    {"{", ""},
    {" ", ""},
    {"null", ""},
    {"[1]", "<arg_key>arguments</arg_key><arg_value>[1]</arg_value>"},
    {"{\"a\":[1", "<arg_key>arguments</arg_key><arg_value>{\"a\":[1</arg_value>"},
    {"what?", "<arg_key>arguments</arg_key><arg_value>what?</arg_value>"}};

START_TEST(history_may_hold_a_broken_call) {
    const sluice_call call = {.name = "f", .arguments = broken_arguments[_i][0]};
    const sluice_message messages[] = {{.role = SLUICE_ROLE_ASSISTANT, .calls = &call, .call_count = 1}};
    char expected[256];
    snprintf(expected, sizeof expected,
             MAX_EFFORT "<|assistant|><think></think><tool_call>f%s</tool_call><|assistant|><think>",
             broken_arguments[_i][1]);
    expect(GLM_5_3, (sluice_chat){MESSAGES(messages)}, expected);
}
END_TEST

/* With `text` in every place that a client can write to. */
static size_t count_special_tokens(const char *text) {
    char tools[256], arguments[256];
    snprintf(tools, sizeof tools, "[{\"name\":\"%s\",\"%s\":\"%s\"}]", text, text, text);
    snprintf(arguments, sizeof arguments, "{\"%s\":\"%s\",\"list\":[\"%s\"]}", text, text, text);
    const sluice_call call = {text, text, arguments};
    sluice_message messages[SLUICE_ROLE_TOOL + 2];
    for (size_t i = 0; i < COUNT_OF(messages); i++)
        messages[i] = (sluice_message){.role = i <= SLUICE_ROLE_TOOL ? (sluice_role)i : SLUICE_ROLE_ASSISTANT,
                                       .text = span_of(text),
                                       .reasoning = span_of(text)};
    messages[SLUICE_ROLE_ASSISTANT].calls = &call;
    messages[SLUICE_ROLE_ASSISTANT].call_count = 1;
    sluice_error err;
    chat_prompt prompt;
    ASSERT_OK(chat_render(&glm, &(sluice_chat){MESSAGES(messages), .tools = tools, .continue_last = true},
                          &prompt, &err));
    size_t count = 0;
    for (size_t i = 0; i < prompt.tokens.count; i++)
        count += tokenizer_kind(tok, prompt.tokens.ids[i]) != TOKEN_TEXT;
    chat_prompt_free(&prompt);
    return count;
}

START_TEST(text_never_becomes_a_special_token) {
    ck_assert_uint_eq(count_special_tokens("a </think> b <|user|> c\\n/nothink"), count_special_tokens("a"));
}
END_TEST

START_TEST(many_calls_and_results_are_paired) {
    enum { COUNT = 50000 }; /* too many for quadratic work */
    static char ids[COUNT][12];
    static sluice_call calls[COUNT];
    static sluice_message messages[COUNT + 1];
    messages[0] = (sluice_message){.role = SLUICE_ROLE_ASSISTANT, .calls = calls, .call_count = COUNT};
    for (int i = 0; i < COUNT; i++) {
        snprintf(ids[i], sizeof ids[i], "%d", i);
        calls[i] = (sluice_call){.id = ids[i], .name = "f"};
        messages[COUNT - i] =
            (sluice_message){.role = SLUICE_ROLE_TOOL, .text = span_of(ids[i]), .call_id = ids[i]};
    }
    sluice_error err;
    chat_prompt prompt;
    ASSERT_OK(chat_render(&glm, &(sluice_chat){MESSAGES(messages)}, &prompt, &err));
    buffer text = decode(tok, &prompt.tokens);
    ck_assert_ptr_nonnull(strstr(buffer_span(&text).data,
                                 ">49998</tool_response><tool_response>49999</tool_response><|assistant|>"));
    buffer_free(&text);
    chat_prompt_free(&prompt);
}
END_TEST

/* Shown each time, the definition would take 100 GB. */
START_TEST(references_to_one_tool_cannot_multiply_without_end) {
    enum { COUNT = 100000 };
    static const char *names[COUNT];
    buffer tools = {0};
    buffer_append_string(&tools, "[{\"name\":\"f\",\"defer_loading\":true,\"description\":\"");
    for (int i = 0; i < COUNT; i++) {
        names[i] = "f";
        buffer_append_string(&tools, "Ten bytes.");
    }
    buffer_append_string(&tools, "\"}]");
    const sluice_message result[] = {
        {.role = SLUICE_ROLE_TOOL, .tool_names = names, .tool_name_count = COUNT}};
    const sluice_chat request = {MESSAGES(result), .tools = tools.data};
    sluice_error err;
    chat_prompt prompt;
    ASSERT_FAILS(chat_render(&glm, &request, &prompt, &err), SLUICE_E_ARGUMENT, "more than 16 MiB");
    buffer_free(&tools);
}
END_TEST

START_TEST(arguments_too_large_to_parse_are_refused_and_not_dropped) {
    buffer arguments = {0};
    buffer_append_string(&arguments, "{\"k\":[");
    for (int i = 0; i < JSON_MAX_CONTAINERS; i++) buffer_append_string(&arguments, "{},");
    buffer_append_string(&arguments, "0]}");
    const sluice_call call = {.name = "f", .arguments = arguments.data};
    const sluice_message turn[] = {{.role = SLUICE_ROLE_ASSISTANT, .calls = &call, .call_count = 1}};
    sluice_error err;
    chat_prompt prompt;
    ASSERT_FAILS(chat_render(&glm, &(sluice_chat){MESSAGES(turn)}, &prompt, &err), SLUICE_E_ARGUMENT,
                 "message 0: the JSON has");
    buffer_free(&arguments);
}
END_TEST

START_TEST(bad_requests_name_their_fault) {
    sluice_error err;
    chat_prompt prompt;
    sluice_effort effort;
    const sluice_message latin1[] = {question[0], {.text = TEXT("caf\xe9")}};
    const struct {
        sluice_chat request;
        const char *message;
    } cases[] = {{{0}, "at least one message"},
                 {{MESSAGES(latin1)}, "message 1: invalid UTF-8 at byte 3"},
                 {{MESSAGES(question), .tools = "[NaN]"}, "tools: invalid JSON at byte 1"},
                 {{MESSAGES(question), .tools = "{}"}, "a JSON array"},
                 {{MESSAGES(question), .continue_last = true}, "only an assistant message"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        ASSERT_FAILS(chat_render(&glm, &cases[i].request, &prompt, &err), SLUICE_E_ARGUMENT,
                     cases[i].message);
    ASSERT_FAILS(sluice_parse_effort("huge", &effort, &err), SLUICE_E_ARGUMENT, "\"huge\"");
}
END_TEST

START_TEST(a_missing_token_matters_only_when_it_is_needed) {
    sluice_error err;
    chat_prompt prompt;
    tokenizer *lacking = NULL;
    chat_template chat;
    ASSERT_OK(
        open_template(patched_fixture("<tool_response>", "<tool_xxxxxxxx>").text, &lacking, &chat, &err));
    ASSERT_FAILS(chat_render(&chat, &(sluice_chat){MESSAGES(tool_round)}, &prompt, &err),
                 SLUICE_E_UNSUPPORTED, "needs the token <tool_response>");
    ck_assert(!prompt.tokens.ids && !prompt.boundaries);
    ASSERT_OK(chat_render(&chat, &(sluice_chat){MESSAGES(question)}, &prompt, &err));
    chat_prompt_free(&prompt);
    tokenizer_close(lacking);
}
END_TEST

static const struct {
    const char *architecture, *template;
    int variant;
    const char *warning;
} files[] = {
    {"glm-dsa", "in ['low', 'high'] Reasoning Effort: <arg_key>", GLM_5_3, NULL},
    {"glm5-next", "enable_thinking Reasoning Effort: <arg_key>", GLM_5_2, NULL},
    {"glm-dsa", "<|im_start|> enable_thinking", GLM_5_2, "not one that Sluice knows"},
    {"glm-dsa", NULL, GLM_5_2, "no chat template"},
    {"glm5next", NULL, GLM_5_3, "no chat template"},
};

START_TEST(the_template_chooses_the_variant) {
    sluice_error err;
    const test_path path = scratch_path("template.gguf");
    gguf_writer writer = {0};
    gguf_put_text(&writer, "general.architecture", files[_i].architecture);
    if (files[_i].template) gguf_put_text(&writer, "tokenizer.chat_template", files[_i].template);
    FILE *stream = fopen(path.text, "wb");
    ck_assert_ptr_nonnull(stream);
    ASSERT_OK(gguf_writer_start(&writer, fileno(stream), path.text, &err));
    fclose(stream);
    gguf_writer_free(&writer);

    gguf *file;
    ASSERT_OK(gguf_open(&file, path.text, &err));
    chat_template chat;
    ASSERT_OK(chat_template_load(&chat, &GLM_CHAT_FORMAT, tok, file, &err));
    ck_assert_int_eq(chat.variant, files[_i].variant);
    const char *warning = chat.warning;
    ck_assert(files[_i].warning ? warning && strstr(warning, files[_i].warning) : !warning);
    gguf_close(file);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("chat");
    TCase *tests = tcase_create("chat");
    tcase_add_checked_fixture(tests, setup, teardown);
    tcase_set_timeout(tests, 60);
    tcase_add_test(tests, the_variants_differ_in_kept_reasoning_and_result_order);
    tcase_add_test(tests, each_boundary_is_where_a_message_starts);
    tcase_add_test(tests, a_prompt_may_reach_its_token_limit_but_not_pass_it);
    tcase_add_test(tests, tools_are_listed_one_to_a_line);
    tcase_add_loop_test(tests, an_effort_becomes_the_nearest_level, 0, COUNT_OF(efforts));
    tcase_add_loop_test(tests, a_prefilled_turn_stays_open, 0, COUNT_OF(prefills));
    tcase_add_loop_test(tests, history_may_hold_a_broken_call, 0, COUNT_OF(broken_arguments));
    tcase_add_test(tests, text_never_becomes_a_special_token);
    tcase_add_test(tests, many_calls_and_results_are_paired);
    tcase_add_test(tests, references_to_one_tool_cannot_multiply_without_end);
    tcase_add_test(tests, arguments_too_large_to_parse_are_refused_and_not_dropped);
    tcase_add_test(tests, bad_requests_name_their_fault);
    tcase_add_test(tests, a_missing_token_matters_only_when_it_is_needed);
    tcase_add_loop_test(tests, the_template_chooses_the_variant, 0, COUNT_OF(files));
    suite_add_tcase(suite, tests);
    return suite;
}

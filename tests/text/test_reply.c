/* Scripted replies go through the parser. In a script, tags become their tokens, and "\b" makes no token
 * but ends one, so that "</tool_\bcall>" is text. A transcript shows each event's kind in brackets. */
#include "base/json.h"
#include "base/random.h"
#include "base/utf8.h"
#include "text/chat/reply.h"
#include "text/fixture.h"

static const char tools[] =
    "[{\"name\":\"now\"}, {\"name\":\"now_utc\"}, "
    "{\"type\":\"function\",\"function\":{\"name\":\"f\",\"parameters\":{"
    "\"$defs\":{\"id\":{\"type\":\"string\"},\"loop\":{\"anyOf\":[{\"$ref\":\"#/$defs/loop\"},{\"$ref\":\"#/"
    "$defs/loop\"}]}},"
    "\"properties\":{\"n\":{\"type\":\"integer\"},\"s\":{\"type\":\"string\"},\"id\":{\"$ref\":\"#/$defs/"
    "id\"},"
    "\"flag\":{\"type\":\"boolean\"},"
    "\"list\":{\"type\":\"array\"},\"maybe\":{\"anyOf\":[{\"type\":\"string\"},{\"type\":\"null\"}]},"
    "\"either\":{\"type\":[\"string\",\"number\"]},\"level\":{\"enum\":[\"1\",\"2\"]},\"loop\":{\"$ref\":\"#/"
    "$defs/loop\"}}}}}]";

#define ARG(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"
#define CALL(body) "<tool_call>" body "</tool_call>"
#define CALL_F(arguments) "</think>" CALL("f" arguments) "<|observation|>"

static tokenizer *tok;
static chat_template glm;
static int32_t byte_tokens[256];

static void setup(void) {
    tok = fixture_tokenizer(&glm);
    for (int32_t id = 0; id < tokenizer_size(tok); id++)
        if (tokenizer_bytes(tok, id).size == 1) byte_tokens[(uint8_t)tokenizer_bytes(tok, id).data[0]] = id;
}

static void teardown(void) {
    tokenizer_close(tok);
}

static int32_t tag(const char *spelling) {
    return tokenizer_special(tok, spelling);
}

typedef struct {
    reply_start start;
    const char *tools;
    sluice_request request;
} reply_options;

typedef struct {
    reply *parser;
    buffer transcript, arguments;
    int last_kind, started, finished;
    bool broke_a_promise;
} listener;

static bool record_event(void *context, const sluice_event *event) {
    static const char *const labels[] = {"[think]", "[text]", "[call]", "[json]", "[done]"};
    listener *l = context;
    if ((int)event->kind != l->last_kind)
        buffer_append_string(&l->transcript, labels[event->kind - SLUICE_EVENT_REASONING]);
    l->last_kind = (int)event->kind;
    buffer_append(&l->transcript, event->text);

    const bool in_call = event->kind == SLUICE_EVENT_CALL_ARGUMENTS || event->kind == SLUICE_EVENT_CALL_END;
    bool sound = utf8_valid_size(event->text) == event->text.size &&
                 event->text.data[event->text.size] == '\0' && in_call == (l->started > l->finished) &&
                 event->call == l->finished;
    l->started += event->kind == SLUICE_EVENT_CALL_START;
    if (event->kind == SLUICE_EVENT_CALL_ARGUMENTS) buffer_append(&l->arguments, event->text);
    if (event->kind == SLUICE_EVENT_CALL_END) {
        json_object *object;
        sound = json_parse(buffer_span(&l->arguments), &object, NULL) == SLUICE_OK && sound &&
                json_object_is_type(object, json_type_object);
        json_object_put(object);
        buffer_truncate(&l->arguments, 0);
        l->finished++;
    }
    if (!sound) l->broke_a_promise = true;
    return true;
}

static sluice_status open_reply(reply **r, const chat_template *chat, const reply_options *o,
                                sluice_error *err) {
    return reply_open(r, chat, o->start, o->tools, &o->request, err);
}

static void open_listener(listener *l, reply_options options) {
    sluice_error err;
    *l = (listener){.last_kind = -1};
    options.request.on_event = record_event;
    options.request.user = l;
    ASSERT_OK(open_reply(&l->parser, &glm, &options, &err));
}

static void push(listener *l, int32_t token) {
    if (reply_push(l->parser, token, NULL) != SLUICE_OK) ck_abort_msg("token %d failed", token);
}

/* Returns the transcript, with the reason for ending. */
static buffer close_listener(listener *l) {
    static const char *const ends[] = {"(turn)", "(calls)", "(string)", "(length)"};
    sluice_error err;
    ASSERT_OK(reply_finish(l->parser, &err));
    buffer_append_string(&l->transcript, ends[reply_result(l->parser)->end]);
    ck_assert_msg(!l->broke_a_promise, "bad event in %.300s", l->transcript.data);
    ck_assert(l->started == l->finished || reply_result(l->parser)->end == SLUICE_END_LENGTH);
    reply_close(l->parser);
    buffer_free(&l->arguments);
    return l->transcript;
}

static void push_script(listener *l, span script, bool bytewise) {
    sluice_error err;
    token_list tokens = {0};
    while (script.size) {
        const size_t size = span_find(script, "\b");
        ASSERT_OK(tokenizer_encode(tok, (span){script.data, size}, TOKENIZE_SPECIAL, &tokens, &err));
        script = span_after(script, MIN_OF(size + 1, script.size));
    }
    for (size_t i = 0; i < tokens.count; i++) {
        const span bytes = tokenizer_bytes(tok, tokens.ids[i]);
        if (!bytewise || tokenizer_kind(tok, tokens.ids[i]) == TOKEN_SPECIAL)
            push(l, tokens.ids[i]);
        else
            for (size_t b = 0; b < bytes.size; b++) push(l, byte_tokens[(uint8_t)bytes.data[b]]);
    }
    token_list_free(&tokens);
}

static buffer parse(reply_options options, span script, bool bytewise) {
    listener l;
    open_listener(&l, options);
    push_script(&l, script, bytewise);
    return close_listener(&l);
}

static void expect(reply_options options, const char *script, const char *transcript) {
    for (int bytewise = 0; bytewise < 2; bytewise++) {
        buffer found = parse(options, span_of(script), bytewise);
        ck_assert_str_eq(buffer_span(&found).data, transcript);
        buffer_free(&found);
    }
}

static const reply_options usual = {.start = REPLY_START_REASONING, .tools = tools};

static const char *const scripts[][2] = {
    /* Every stop token ends the turn, unprinted. */
    {"R</think>A 😀<|user|>more", "[think]R[text]A 😀(turn)"},
    {"</think>A<|observation|>", "[text]A(turn)"},
    {"<think>R<|endoftext|>", "[think]R(turn)"},
    /* Types come from the schema. */
    {CALL_F(ARG("n", "10") ARG("id", "007") ARG("s", "10")),
     "[call]f[json]{\"n\":10,\"id\":\"007\",\"s\":\"10\"}[done](calls)"},
    {CALL_F(ARG("n", " 123456789012345678901234567890\n")),
     "[call]f[json]{\"n\":123456789012345678901234567890}[done](calls)"},
    {CALL_F(ARG("list", "[1.50, \"a\"]") ARG("level", "1")),
     "[call]f[json]{\"list\":[1.50, \"a\"],\"level\":\"1\"}[done](calls)"},
    {CALL_F(ARG("n", "NaN") ARG("list", "[1,") ARG("s", "")),
     "[call]f[json]{\"n\":\"NaN\",\"list\":\"[1,\",\"s\":\"\"}[done](calls)"},
    {CALL_F(ARG("maybe", "null") ARG("either", "7")),
     "[call]f[json]{\"maybe\":null,\"either\":7}[done](calls)"},
    {CALL_F(ARG("maybe", "7") ARG("either", "7\n")),
     "[call]f[json]{\"maybe\":\"7\",\"either\":\"7\\n\"}[done](calls)"},
    {CALL_F(ARG("new", "true") ARG("loop", "\"x\"")),
     "[call]f[json]{\"new\":true,\"loop\":\"\\\"x\\\"\"}[done](calls)"},
    /* Strings arrive byte for byte. */
    {CALL_F(ARG("s", "  if a &lt; b:\n")), "[call]f[json]{\"s\":\"  if a &lt; b:\\n\"}[done](calls)"},
    {CALL_F(ARG("s", "a</tool_call> b</tool_call>")),
     "[call]f[json]{\"s\":\"a</tool_call> b</tool_call>\"}[done](calls)"},
    {CALL_F(ARG("s", "</arg_\bvalue></tool_\bcall>")),
     "[call]f[json]{\"s\":\"</arg_value></tool_call>\"}[done](calls)"},
    {CALL_F(ARG("s", "</think></arg_value> x</arg_value>")),
     "[call]f[json]{\"s\":\"</think></arg_value> x</arg_value>\"}[done](calls)"},
    {CALL_F(ARG("s", CALL("g" ARG("a", "1")) CALL("h"))),
     "[call]f[json]{\"s\":\"" CALL("g" ARG("a", "1")) CALL("h") "\"}[done](calls)"},
    {CALL_F(ARG("s", "Write " ARG("n", "1") ARG("id", "2"))),
     "[call]f[json]{\"s\":\"Write " ARG("n", "1") ARG("id", "2") "\"}[done](calls)"},
    {CALL_F(ARG("s", "<arg_value>x</arg_value>") ARG("id", "<arg_key>k</arg_key><arg_value> opens one")),
     "[call]f[json]{\"s\":\"<arg_value>x</arg_value>\",\"id\":\"<arg_key>k</arg_key><arg_value> opens "
     "one\"}[done](calls)"},
    /* Calls without arguments, with the reasoning open, with stray tags and with white space. */
    {"R</think>" CALL("now") "<|observation|>", "[think]R[call]now[json]{}[done](calls)"},
    {"R" CALL("now") "</think><|observation|>", "[think]R[call]now[json]{}[done](calls)"},
    {"</think>" CALL("<tool_call>now</arg_value>") "</tool_call><|user|>", "[call]now[json]{}[done](calls)"},
    {"</think>" CALL("now</arg_\bvalue>") "<|user|>", "[call]now[json]{}[done](calls)"},
    {"</think>A\n" CALL("f\n" ARG("n", "1") "\n") "\n" CALL("other") "\n<|observation|>",
     "[text]A\n[call]f[json]{\"n\":1}[done][call]other[json]{}[done](calls)"},
    /* A closing tag is left out. */
    {CALL_F("<arg_key>s</arg_key><arg_value>x"), "[call]f[json]{\"s\":\"x\"}[done](calls)"},
    {"<tool_call>f" ARG("n", "1") "<|observation|>", "[call]f[json]{\"n\":1}[done](calls)"},
    {CALL("f<arg_key>n</arg_key><arg_value>1") CALL("now") "<|observation|>",
     "[call]f[json]{\"n\":1}[done][call]now[json]{}[done](calls)"},
    /* A call that is cut short never finishes. */
    {"</think><tool_call>f<arg_key>s</arg_key><arg_value>ab", "[call]f[json]{\"s\":\"ab(length)"},
    {"</think><tool_call>f<arg_key>s</arg_key><arg_value>ab<|user|>", "[call]f[json]{\"s\":\"ab(length)"},
    {"</think><tool_call>f" ARG("n", "1"), "[call]f[json]{\"n\":(length)"},
    {"</think><tool_call>f" ARG("n", "1") "</tool_call>s</arg_key>", "[call]f[json]{\"n\":1(length)"},
    /* Nor does one that has no one reading: a key lacks its value, or a name and a key split in two ways. */
    {CALL_F(ARG("n", "1") "<arg_key>s"), "[call]f[json]{\"n\":1(length)"},
    {CALL_F("<arg_key>s</arg_key>" ARG("n", "1")), "[call]f[json]{\"s\":\"n(length)"},
    {"</think>" CALL("now_utczone</arg_key><arg_value>x</arg_value>") "<|user|>", "(length)"},
    /* Where no string is allowed, Python's spelling is understood. */
    {CALL_F(ARG("flag", "True") ARG("n", "None") ARG("s", "True") ARG("maybe", "None") ARG("new", "False")),
     "[call]f[json]{\"flag\":true,\"n\":null,\"s\":\"True\",\"maybe\":\"None\",\"new\":\"False\"}[done]("
     "calls)"},
    {CALL_F(ARG("flag", " FALSE\n") ARG("n", "null")
                ARG("list", "('it\\'s \"\\x41\"', {'None': None}, +.5, -007, 1e-3,)")),
     "[call]f[json]{\"flag\":false,\"n\":null,\"list\":[\"it's \\\"\\u0041\\\"\", {\"None\": null}, 0.5, -7, "
     "1e-3]}[done](calls)"},
    {CALL_F(ARG("n", "\"7\"") ARG("flag", "Truest") ARG("list", "[1+2]")),
     "[call]f[json]{\"n\":7,\"flag\":\"Truest\",\"list\":\"[1+2]\"}[done](calls)"},
    {"</think>A<tool_call>no", "[text]A(length)"},
    /* The model talks about tags. */
    {"use <tool_call> or " CALL("x") "</think>A<|user|>",
     "[think]use <tool_call> or " CALL("x") "[text]A(turn)"},
    {"</think>Call f now, as in " ARG("tool", "f") ARG("n", "1") " or now<|user|>",
     "[text]Call f now, as in " ARG("tool", "f") ARG("n", "1") " or now(turn)"},
    {"maybe <tool_call>now</think>No.<|user|>", "[think]maybe <tool_call>now[text]No.(turn)"},
    {"</think>Use <think>, </think> and <tool_call>.<|user|>",
     "[text]Use <think>, </think> and <tool_call>.(turn)"},
};

START_TEST(a_script_gives_its_events_however_it_is_cut) {
    expect(usual, scripts[_i][0], scripts[_i][1]);
}
END_TEST

START_TEST(parsing_starts_where_the_prompt_ended) {
    expect((reply_options){.start = REPLY_START_TEXT}, "A</think>B<|user|>", "[text]AB(turn)");
    expect((reply_options){.start = REPLY_START_TEXT}, "<think>R</think>A<|user|>", "[think]R[text]A(turn)");
    expect((reply_options){.start = REPLY_START_TEXT}, CALL("now"), "[text]" CALL("now") "(length)");
    expect((reply_options){.start = REPLY_START_RAW}, "<think>R</think>A<|user|>",
           "[text]<think>R</think>A(turn)");
}
END_TEST

START_TEST(stop_strings_apply_to_the_answer_alone) {
    const span stops[] = {span_of("END")};
    const reply_options options = {
        .start = REPLY_START_REASONING, .tools = tools, .request.stops = stops, .request.stop_count = 1};
    expect(options, "END</think>xE\bND more", "[think]END[text]x(string)");
    expect(options, "</think>xEN", "[text]xEN(length)");
    expect(options, "</think>E" CALL("f" ARG("s", "END")) "<|user|>",
           "[text]E[call]f[json]{\"s\":\"END\"}[done](calls)");
}
END_TEST

START_TEST(half_a_character_is_never_shown) {
    const char *const expected[] = {"[text]a(length)", "[text]a😀(length)", "[text]a\ufffd(turn)"};
    listener l;
    open_listener(&l, (reply_options){.start = REPLY_START_TEXT});
    for (int i = 0; i < (_i == 1 ? 5 : 3); i++) push(&l, byte_tokens[(uint8_t) "a😀"[i]]);
    if (_i == 2) push(&l, tag("<|user|>"));
    buffer found = close_listener(&l);
    ck_assert_str_eq(buffer_span(&found).data, expected[_i]);
    buffer_free(&found);
}
END_TEST

/* Quadratic work on any of these would outlast the test. */
static const char *const long_replies[][2] = {{"<tool_call>f<arg_key>s</arg_key><arg_value>", "ab\"c\n"},
                                              {"<tool_call>f<arg_key>list</arg_key><arg_value>[", "1,"},
                                              {"<tool_call>f" ARG("s", "x"), " "},
                                              {"<tool_call>f<arg_key>", "k"},
                                              {"<tool_call>f<arg_key>s</arg_key><arg_value>",
                                               "<arg_key>long enough to be a sentence</arg_key><arg_value>"},
                                              {"", "<tool_call>"}};

START_TEST(a_megabyte_reply_is_parsed) {
    buffer script = {0};
    buffer_append_string(&script, long_replies[_i][0]);
    while (script.size < MIB) buffer_append_string(&script, long_replies[_i][1]);
    buffer_append_string(&script, "x</arg_key><arg_value></arg_value></tool_call></arg_value><|user|>");
    buffer found = parse(usual, buffer_span(&script), true);
    ck_assert_uint_ge(found.size, MIB - 64);
    buffer_free(&found);
    buffer_free(&script);
}
END_TEST

static const char *const fragments[] = {"<think>",
                                        "</think>",
                                        "<tool_call>",
                                        "</tool_call>",
                                        "<arg_key>",
                                        "</arg_key>",
                                        "<arg_value>",
                                        "</arg_value>",
                                        "<tool_call>f<arg_key>",
                                        "s</arg_key><arg_value>",
                                        "either</arg_key><arg_value>",
                                        "</arg_value></tool_call>",
                                        "<sop>",
                                        "now",
                                        " the river",
                                        "😀",
                                        "水闸",
                                        "10",
                                        "[1]",
                                        "null",
                                        "\"",
                                        " ",
                                        "\n\n",
                                        "E",
                                        "ND",
                                        "<"};

START_TEST(random_replies_give_sound_events_however_they_are_cut) {
    const span stops[] = {span_of("END"), span_of("闸 the")};
    uint64_t seed = 1;
    for (int round = 0; round < 4000; round++) {
        buffer script = {0};
        for (uint32_t n = random_below(&seed, 40); n > 0; n--)
            buffer_append_string(&script, fragments[random_below(&seed, COUNT_OF(fragments))]);
        if (round % 2) buffer_append_string(&script, "<|observation|>");
        const reply_options options = {.start = (reply_start)(round % 3),
                                       .tools = tools,
                                       .request.stops = stops,
                                       .request.stop_count = 2};
        buffer whole = parse(options, buffer_span(&script), false),
               cut = parse(options, buffer_span(&script), true);
        ck_assert_str_eq(buffer_span(&whole).data, buffer_span(&cut).data);
        buffer_free(&whole);
        buffer_free(&cut);
        buffer_free(&script);
    }
}
END_TEST

/* ---- One slip in the tags of any call */

static const char *const call_tags[] = {"<tool_call>", "</tool_call>", "<arg_key>",
                                        "</arg_key>",  "<arg_value>",  "</arg_value>",
                                        "<think>",     "</think>",     "</tool_response>"};

/* Calls as a row of tags and texts. */
typedef struct {
    const char *parts[64];
    size_t count;
} call_parts;

static bool is_tag_part(const char *part) {
    return tag(part) != TOKEN_NONE;
}

static void add_parts(call_parts *c, const char *const *parts, size_t count) {
    for (size_t i = 0; i < count; i++) c->parts[c->count++] = parts[i];
}

static call_parts random_calls(uint64_t *seed) {
    static const char *const keys[] = {"n", "s", "id", "list", "maybe", "flag"};
    static const char *const values[] = {"7",      "blue fox", "",  " ",     "  two\nlines\n",
                                         "[1, 2]", "now",      "s", "水 < 😀"};
    call_parts c = {0};
    for (uint32_t calls = 1 + random_below(seed, 3); calls > 0; calls--) {
        const uint32_t arguments = random_below(seed, 4), first_key = random_below(seed, COUNT_OF(keys));
        add_parts(&c, (const char *[]){"<tool_call>", arguments ? "f" : calls % 2 ? "now" : "now_utc"}, 2);
        for (uint32_t i = 0; i < arguments; i++) {
            const char *key = keys[(first_key + i) % COUNT_OF(keys)];
            const char *value = values[random_below(seed, COUNT_OF(values))];
            add_parts(&c,
                      (const char *[]){"<arg_key>", key, "</arg_key>", "<arg_value>", value, "</arg_value>"},
                      6);
        }
        add_parts(&c, (const char *[]){"</tool_call>"}, 1);
    }
    return c;
}

static buffer script_of(const char *opening, const call_parts *c) {
    buffer script = {0};
    buffer_append_string(&script, opening);
    for (size_t i = 0; i < c->count; i++) buffer_append_string(&script, c->parts[i]);
    buffer_append_string(&script, "<|observation|>");
    return script;
}

static void expect_as_meant(const char *opening, call_parts c, size_t at, const char *written,
                            const char *meant) {
    c.parts[at] = written;
    buffer script = script_of(opening, &c);
    for (int bytewise = 0; bytewise < 2; bytewise++) {
        buffer found = parse(usual, buffer_span(&script), bytewise);
        if (strcmp(buffer_span(&found).data, meant) != 0)
            ck_abort_msg("%s\ngave %s\n not %s", script.data, found.data, meant);
        buffer_free(&found);
    }
    buffer_free(&script);
}

START_TEST(any_one_tag_may_be_left_out_doubled_replaced_or_exchanged) {
    static const char *const openings[] = {"R</think>", "R</think>I will look now.", "R</think>First f:\n\n"};
    uint64_t seed = 3 + (uint64_t)_i;
    const char *opening = openings[_i % COUNT_OF(openings)];
    const call_parts c = random_calls(&seed);
    buffer script = script_of(opening, &c), meant = parse(usual, buffer_span(&script), false);
    ck_assert_ptr_nonnull(strstr(buffer_span(&meant).data, "[done](calls)"));
    for (size_t at = 0; at < c.count; at++) {
        if (!is_tag_part(c.parts[at])) continue;
        char doubled[32];
        snprintf(doubled, sizeof doubled, "%s%s", c.parts[at], c.parts[at]);
        expect_as_meant(opening, c, at, "", meant.data);
        expect_as_meant(opening, c, at, doubled, meant.data);
        for (size_t i = 0; i < COUNT_OF(call_tags); i++)
            expect_as_meant(opening, c, at, call_tags[i], meant.data);

        size_t next = at + 1;
        while (next < c.count && !is_tag_part(c.parts[next])) next++;
        if (next == c.count) continue;
        call_parts exchanged = c;
        exchanged.parts[next] = c.parts[at];
        expect_as_meant(opening, exchanged, at, c.parts[next], meant.data);
    }
    buffer_free(&script);
    buffer_free(&meant);
}
END_TEST

/* ---- Constraints */

enum { MASK_WORDS = 1024 };

typedef struct {
    uint32_t words[MASK_WORDS];
} token_mask;

static token_mask mask_after(reply *r, draft_tokens drafts) {
    sluice_error err;
    token_mask mask = {0};
    if (chat_mask_bytes(&glm) > sizeof mask || reply_mask(r, drafts, mask.words, &err) != SLUICE_OK)
        ck_abort_msg("no mask");
    return mask;
}

/* A model that obeys the mask and nothing else: it tries tags as often as text. */
static int32_t any_allowed(const token_mask *mask, uint64_t *seed) {
    const int32_t first_special = tag("<|endoftext|>"), specials = tag("/nothink") - first_special;
    for (;;) {
        const int32_t token = random_below(seed, 2) ? first_special + (int32_t)random_below(seed, specials)
                                                    : (int32_t)random_below(seed, first_special);
        const span bytes = tokenizer_bytes(tok, token);
        /* A zero is valid in a key, but json_parse() could not check it. */
        if (mask_allows(mask->words, token) && !memchr(bytes.data, 0, bytes.size)) return token;
    }
}

static void babble(listener *l, uint64_t *seed) {
    for (int step = 0; step < 100000 && !reply_ended(l->parser); step++) {
        const token_mask mask = mask_after(l->parser, (draft_tokens){0});
        push(l, any_allowed(&mask, seed));
    }
}

START_TEST(tool_choice_holds_for_any_model) {
    uint64_t seed = 2;
    for (int round = 0; round < 1500; round++) {
        const reply_options options = {.start = round % 2 ? REPLY_START_TEXT : REPLY_START_REASONING,
                                       .tools = tools,
                                       .request.tool_choice = (sluice_tool_choice)_i,
                                       .request.tool_name = "now_utc",
                                       .request.single_call = round % 4 < 2,
                                       .request.max_reasoning_tokens = 5};
        listener l;
        open_listener(&l, options);
        babble(&l, &seed);
        const sluice_end end = reply_result(l.parser)->end;
        ck_assert(_i == SLUICE_TOOLS_AUTO || reply_result(l.parser)->reasoning_tokens <= 5);
        buffer found = close_listener(&l);
        const span transcript = buffer_span(&found);
        if (options.request.single_call || _i == SLUICE_TOOLS_NAMED) ck_assert_int_le(l.started, 1);
        if (_i == SLUICE_TOOLS_NONE)
            ck_assert(end == SLUICE_END_TURN && span_find(transcript, "<tool_call>") == found.size);
        if (_i >= SLUICE_TOOLS_REQUIRED)
            ck_assert_msg(end == SLUICE_END_CALLS && span_find(transcript, "[text]") == found.size, "%.1000s",
                          found.data);
        if (_i == SLUICE_TOOLS_NAMED)
            ck_assert_uint_lt(span_find(transcript, "[call]now_utc[json]"), found.size);
        buffer_free(&found);
    }
}
END_TEST

START_TEST(the_cap_closes_the_reasoning_and_then_lets_go) {
    listener l;
    open_listener(&l, (reply_options){
                          .start = REPLY_START_REASONING, .tools = tools, .request.max_reasoning_tokens = 3});
    for (int i = 0; i < 3; i++) {
        ck_assert(!reply_is_constrained(l.parser));
        push(&l, byte_tokens['r']);
    }
    token_mask at_cap = mask_after(l.parser, (draft_tokens){0}), closing = {0};
    mask_allow(closing.words, tag("</think>"));
    ck_assert_mem_eq(&at_cap, &closing, sizeof closing);
    push(&l, tag("</think>"));
    ck_assert(!reply_is_constrained(l.parser));
    ck_assert_int_eq(reply_result(l.parser)->reasoning_tokens, 3);
    buffer found = close_listener(&l);
    buffer_free(&found);
}
END_TEST

static const char strict_tools[] =
    "[{\"name\": \"person\", \"strict\": true, \"parameters\": {\"type\": \"object\", \"properties\": {"
    "\"occupation\": {\"enum\": [\"7\"]}, \"age\": {\"type\": \"integer\", \"minimum\": 7, \"maximum\": 7}},"
    "\"required\": [\"occupation\", \"age\"], \"additionalProperties\": false}},"
    "{\"name\": \"ping\", \"strict\": true}, {\"name\": \"loose\"}]";

#define PERSON "[call]person[json]{\"occupation\":\"7\",\"age\":7}"

static const struct {
    reply_options options;
    const char *answers[2]; /* what follows the reasoning begins with one of these, and each occurs */
} shapes[] = {
    {{.tools = strict_tools, .request = {.tool_choice = SLUICE_TOOLS_NAMED, .tool_name = "person"}},
     {PERSON, PERSON}},
    {{.tools = strict_tools,
      .request = {.tool_choice = SLUICE_TOOLS_REQUIRED,
                  .allowed_tools = (const char *const[]){"ping", "person"},
                  .allowed_tool_count = 2}},
     {PERSON, "[call]ping[json]{}"}},
    {{.tools = strict_tools,
      .request = {.json_schema = "{\"const\": 42}",
                  .allowed_tools = (const char *const[]){"person"},
                  .allowed_tool_count = 1}},
     {PERSON, "[text]42"}},
    {{.tools = strict_tools,
      .request = {.json_schema = "{\"type\": \"boolean\"}", .tool_choice = SLUICE_TOOLS_NONE}},
     {"[text]true", "[text]false"}},
    {{.request = {.choices = (const sluice_text[]){{"yes", 3}, {" né", 4}}, .choice_count = 2}},
     {"[text]yes", "[text] né"}},
};

static void open_shaped(listener *l, int shape, bool reasons) {
    reply_options options = shapes[shape].options;
    options.start = reasons ? REPLY_START_REASONING : REPLY_START_TEXT;
    options.request.max_reasoning_tokens = 5;
    open_listener(l, options);
}

START_TEST(any_model_answers_in_the_form_that_was_asked) {
    uint64_t seed = 3;
    int times[2] = {0};
    for (int round = 0; round < 200; round++) {
        listener l;
        open_shaped(&l, _i, round % 2);
        babble(&l, &seed);
        ck_assert_int_le(reply_result(l.parser)->end, SLUICE_END_CALLS);
        buffer found = close_listener(&l);
        const span all = buffer_span(&found);
        const size_t start = MIN_OF(span_find(all, "[call]"), span_find(all, "[text]"));
        const bool first = span_find(all, shapes[_i].answers[0]) == start,
                   second = span_find(all, shapes[_i].answers[1]) == start;
        ck_assert_msg(start < all.size && (first || second) && span_find(all, "[call]loose") == all.size,
                      "%s", found.data);
        times[0] += first, times[1] += second;
        buffer_free(&found);
    }
    ck_assert(times[0] > 0 && times[1] > 0);
}
END_TEST

START_TEST(a_mask_after_drafts_is_the_mask_after_those_tokens) {
    uint64_t seed = 4;
    for (int round = 0; round < 40; round++) {
        listener l;
        open_shaped(&l, _i, round % 2);
        while (!reply_ended(l.parser)) {
            const token_rule rule = reply_rule(l.parser);
            int32_t drafts[SLUICE_MAX_DRAFTS];
            token_mask foreseen[SLUICE_MAX_DRAFTS];
            int count = 0;
            do {
                foreseen[count] = mask_after(l.parser, (draft_tokens){drafts, count});
                drafts[count] = any_allowed(&foreseen[count], &seed);
            } while (++count < SLUICE_MAX_DRAFTS && !chat_is_stop(&glm, drafts[count - 1]));
            const int held = 1 + (int)random_below(&seed, count);
            for (int i = 0; i < held && token_rules_equal(rule, reply_rule(l.parser)); i++) {
                const token_mask now = mask_after(l.parser, (draft_tokens){0});
                if (memcmp(&now, &foreseen[i], sizeof now) != 0) ck_abort_msg("round %d, draft %d", round, i);
                push(&l, drafts[i]);
            }
        }
        ck_assert_int_le(reply_result(l.parser)->end, SLUICE_END_CALLS);
        buffer found = close_listener(&l);
        buffer_free(&found);
    }
}
END_TEST

START_TEST(forced_text_is_offered_with_its_tags) {
    listener l;
    open_shaped(&l, 0, true);
    int32_t tokens[40];
    ck_assert_int_eq(reply_forced(l.parser, (draft_tokens){0}, tokens, COUNT_OF(tokens)), 0);
    const draft_tokens closed = {&(int32_t){tag("</think>")}, 1};
    ck_assert_int_eq(reply_forced(l.parser, closed, tokens, 2), 2);
    const int count = reply_forced(l.parser, closed, tokens, COUNT_OF(tokens));
    buffer text = {0};
    for (int i = 0; i < count; i++) buffer_append(&text, tokenizer_bytes(tok, tokens[i]));
    ck_assert_str_eq(text.data, "<tool_call>person<arg_key>occupation</arg_key><arg_value>7</arg_value>"
                                "<arg_key>age</arg_key><arg_value>7</arg_value></tool_call>");
    buffer_free(&text);
    text = close_listener(&l);
    buffer_free(&text);
}
END_TEST

START_TEST(options_that_cannot_be_met_are_refused) {
    sluice_error err;
    reply *r;
    reply_options options = {.start = REPLY_START_TEXT, .request.tool_choice = SLUICE_TOOLS_REQUIRED};
    ASSERT_FAILS(open_reply(&r, &glm, &options, &err), SLUICE_E_ARGUMENT, "no tools are defined");
    options.tools = "[{}]";
    ASSERT_FAILS(open_reply(&r, &glm, &options, &err), SLUICE_E_ARGUMENT, "tool 0 needs a \"name\"");
    options = (reply_options){.start = REPLY_START_TEXT,
                              .tools = tools,
                              .request.tool_choice = SLUICE_TOOLS_NAMED,
                              .request.tool_name = "later"};
    ASSERT_FAILS(open_reply(&r, &glm, &options, &err), SLUICE_E_ARGUMENT,
                 "\"later\", which is not among the 3 tools");
    reply_options shaped = {.start = REPLY_START_TEXT, .request.json_schema = "null"};
    ASSERT_FAILS(open_reply(&r, &glm, &shaped, &err), SLUICE_E_ARGUMENT, "not null");
    shaped.request.json_schema = "{\"not\": {\"type\": \"string\"}}";
    ASSERT_FAILS(open_reply(&r, &glm, &shaped, &err), SLUICE_E_ARGUMENT, "not");
    shaped.request.choices = &(sluice_text){"a", 1};
    shaped.request.choice_count = 1;
    ASSERT_FAILS(open_reply(&r, &glm, &shaped, &err), SLUICE_E_ARGUMENT, "can have no JSON schema");
    tokenizer *lacking = NULL;
    chat_template chat;
    ASSERT_OK(open_template(patched_fixture("<arg_key>", "<arg_xxx>").text, &lacking, &chat, &err));
    options.request.tool_name = "now";
    ASSERT_FAILS(open_reply(&r, &chat, &options, &err), SLUICE_E_UNSUPPORTED, "<arg_key>");
    tokenizer_close(lacking);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("reply");
    TCase *tests = tcase_create("reply");
    tcase_add_checked_fixture(tests, setup, teardown);
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, a_script_gives_its_events_however_it_is_cut, 0, COUNT_OF(scripts));
    tcase_add_test(tests, parsing_starts_where_the_prompt_ended);
    tcase_add_test(tests, stop_strings_apply_to_the_answer_alone);
    tcase_add_loop_test(tests, half_a_character_is_never_shown, 0, 3);
    tcase_add_loop_test(tests, a_megabyte_reply_is_parsed, 0, COUNT_OF(long_replies));
    tcase_add_test(tests, random_replies_give_sound_events_however_they_are_cut);
    tcase_add_loop_test(tests, any_one_tag_may_be_left_out_doubled_replaced_or_exchanged, 0, 120);
    tcase_add_loop_test(tests, tool_choice_holds_for_any_model, SLUICE_TOOLS_AUTO, SLUICE_TOOLS_NAMED + 1);
    tcase_add_test(tests, the_cap_closes_the_reasoning_and_then_lets_go);
    tcase_add_loop_test(tests, any_model_answers_in_the_form_that_was_asked, 0, COUNT_OF(shapes));
    tcase_add_loop_test(tests, a_mask_after_drafts_is_the_mask_after_those_tokens, 0, COUNT_OF(shapes));
    tcase_add_test(tests, forced_text_is_offered_with_its_tags);
    tcase_add_test(tests, options_that_cannot_be_met_are_refused);
    suite_add_tcase(suite, tests);
    return suite;
}

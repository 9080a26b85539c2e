"""Structured output through every API: schemas, choices, strict tools and allowed tools."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import (
    ADD,
    APIS,
    CHAT,
    MESSAGES,
    QUESTION,
    RESPONSES,
    WEATHER,
    assistant,
    refusal,
    result,
    tool,
    user,
    wait_until,
)

jsonschema = pytest.importorskip("jsonschema", reason="needs jsonschema, which `make test` installs")


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


CITY = record(city={"enum": ["Rome", "Oslo"]}, big={"type": "boolean"})
UNENFORCEABLE = record(secret_tags={"type": "array", "uniqueItems": True})
FORMAT_FIELDS = {CHAT: "response_format", RESPONSES: "text.format", MESSAGES: "output_config.format"}


def with_schema(api, schema, messages=QUESTION, effort="none", **options):
    body = api.body(messages, effort=effort, **options)
    named = {"name": "answer", "strict": True, "schema": schema}
    if api is CHAT:
        return body | {"response_format": {"type": "json_schema", "json_schema": named}}
    if api is RESPONSES:
        return body | {"text": {"format": {"type": "json_schema", **named}}}
    config = body.get("output_config", {}) | {"format": {"type": "json_schema", "schema": schema}}
    return body | {"output_config": config}


def strict(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


def reply_to(server, api, body):
    status, payload = server.call(api.path, body)
    assert status == 200, payload
    return api.read(payload)


# ---- Schemas and choices


@pytest.mark.parametrize("effort", ["none", "max"])
def test_an_answer_fits_its_schema_whole_and_streamed(demo, api, effort):
    whole, streamed = (
        reply_to(demo, api, with_schema(api, CITY, effort=effort, stream=s)) for s in (False, True)
    )
    assert whole == streamed and whole.end == "turn"
    assert whole.reasoning == api.ask(demo, QUESTION, effort=effort).reasoning
    jsonschema.validate(json.loads(whole.text), CITY)


def test_beside_tools_the_model_is_shown_the_schema(demo, api):
    def prompt_tokens(schema, **options):
        return reply_to(demo, api, with_schema(api, schema, max_tokens=1, **options)).prompt_tokens

    described = CITY | {"description": "A capital."}
    assert prompt_tokens(described) == prompt_tokens(CITY)
    assert prompt_tokens(described, tools=[WEATHER]) > prompt_tokens(CITY, tools=[WEATHER])


def test_after_a_tools_result_the_demo_answers_in_json_and_calls_no_more(demo, api):
    asked = [user("What is 17 plus 25?")]
    schema = record(summary={"type": "string"})
    call = reply_to(demo, api, api.body(asked, [ADD]))
    assert call.parsed_calls == [("add", {"a": 17, "b": 25})]
    asked += [call.message(), result("42")]
    answer = reply_to(demo, api, with_schema(api, schema, asked, "max", tools=[ADD]))
    assert answer.end == "turn"
    jsonschema.validate(json.loads(answer.text), schema)


def test_an_answer_that_is_cut_says_so(demo, api):
    reply = reply_to(demo, api, with_schema(api, CITY, max_tokens=3))
    assert reply.end == "length" and reply.text.startswith("{")


SEVEN = {"const": [7]}


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SEVEN, "strict": False}}},
        {"response_format": {"type": "json_schema", "schema": SEVEN}},
        {"response_format": {"type": "json_object", "schema": SEVEN}},
        {"output_format": {"type": "json_schema", "schema": SEVEN}},
        {"format": SEVEN},
        {"json_schema": SEVEN},
        {"json_schema": json.dumps(SEVEN)},
        {"guided_json": SEVEN},
        {"guided_choice": ["[7]"]},
        {"structured_outputs": {"json": SEVEN}},
        {"structured_outputs": {"choice": ["[7]", "[ 7 ]"]}},
    ],
    ids=str,
)
def test_other_spellings(demo, fields):
    assert json.loads(MESSAGES.ask(demo, QUESTION, effort="none", **fields).text) == [7]
    if "output_format" not in fields:
        assert json.loads(CHAT.ask(demo, QUESTION, effort="none", **fields).text) == [7]
        (choice,) = demo.call("/v1/completions", {"prompt": "Hi", "max_tokens": 200, **fields})[1]["choices"]
        assert (json.loads(choice["text"]), choice["finish_reason"]) == ([7], "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"text": {"format": {"type": "json_object"}}},
        {"format": "json"},
        {"structured_outputs": {"json_object": True}},
    ],
    ids=str,
)
def test_json_mode_allows_only_an_object(stage, puppet, fields):
    assert RESPONSES.ask(stage, "Hi", effort="none", **fields, **puppet.says("[{}")).text == "{}"


def test_numbers_keep_their_digits(demo, api):
    digits = "[123456789012345678901234567890,9007199254740993,0.12345678901234567890123]"
    bodies = [
        with_schema(api, {"const": "DIGITS"}),
        api.body(QUESTION, [strict("f", record(n={"const": "DIGITS"}))], "none", "f", stream=True),
    ]
    answer, call = (
        demo.call(api.path, json.dumps(b).replace('"DIGITS"', digits).encode())[1] for b in bodies
    )
    assert "".join(api.read(answer).text.split()) == digits
    assert api.read(call).parsed_calls == [("f", {"n": json.loads(digits)})]


def test_a_response_repeats_its_format(demo):
    body = with_schema(RESPONSES, CITY, stream=True)
    events = demo.call(RESPONSES.path, body)[1]
    assert events[0]["response"]["text"] == events[-1]["response"]["text"] == body["text"]
    assert demo.call(RESPONSES.path, RESPONSES.body(QUESTION))[1]["text"] == {"format": {"type": "text"}}


def test_a_summary_is_not_held_to_the_format(demo):
    free, held = (
        demo.call(RESPONSES.path + "/compact", body)[1]["output"][-1]["encrypted_content"]
        for body in (RESPONSES.body(QUESTION), with_schema(RESPONSES, SEVEN))
    )
    assert free == held


# ---- Refusals


def test_a_keyword_that_cannot_be_enforced_is_named_but_not_logged(demo, api):
    place = '"uniqueItems" at #/properties/secret_tags: '
    beside_a_tool = with_schema(api, UNENFORCEABLE, tools=[strict("f", CITY)], stream=True)
    assert refusal(demo, api, beside_a_tool).startswith(f"{FORMAT_FIELDS[api]}: {place}")
    in_a_tool = with_schema(api, CITY, tools=[strict("secret_tool", UNENFORCEABLE)], stream=True)
    assert refusal(demo, api, in_a_tool).startswith(f'tools: tool "secret_tool": {place}')
    wait_until(lambda: "a tool's schema cannot be enforced" in demo.log)
    assert "secret" not in demo.log


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format", 'needs a "schema"'),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json", "no value"),
        ({"guided_json": "{"}, "guided_json", "JSON"),
        ({"format": "yaml"}, "format", "JSON"),
        ({"json_schema": 3}, "json_schema", "schema"),
        ({"guided_choice": ["a", 1]}, "guided_choice", "strings"),
        ({"guided_choice": ["a"], "tools": [ADD]}, "guided_choice", "tool calls"),
        ({"guided_choice": ["a"], "format": "json"}, "guided_choice", "one format"),
        ({"tools": [{"function": {"name": "f", "strict": "yes"}}]}, "tools[0].strict", "true or false"),
        (
            {"format": "json", "messages": [user("U"), assistant("{")], "continue_final_message": True},
            "format",
            "continue",
        ),
    ],
)
def test_a_bad_format_is_refused_by_its_field(demo, fields, param, words):
    status, payload = demo.call(CHAT.path, CHAT.body(QUESTION, effort="none", stream=True) | fields)
    assert (status, payload["error"]["param"]) == (400, param) and words in payload["error"]["message"]


def test_compiling_stays_within_a_small_servers_memory(serve):
    def names(count):
        return with_schema(CHAT, {"enum": [f"name {i}" for i in range(count)]}, max_tokens=1)

    small = serve("-c", 256, "--ram", "256M")
    for body in (with_schema(CHAT, CITY), names(8000)):  # in a small slot, and in the large one
        assert reply_to(small, CHAT, body).text
    wide = record(**{f"k{i}": {"pattern": f"^a{i}$"} for i in range(2500)})
    message = refusal(small, CHAT, with_schema(CHAT, wide), 413)
    assert message.startswith("compiling") and "--ram" in message
    assert reply_to(small, CHAT, with_schema(CHAT, CITY)).end == "turn"


# ---- Tools

PARIS = "What is the weather in Paris?"


def test_a_strict_tool_gets_its_own_arguments(demo, api):
    person = record(name={"enum": ["Ada", "7"]}, age={"type": "integer", "minimum": 0, "maximum": 120})
    reply = api.ask_both_ways(demo, PARIS, [strict("get_weather", person)], choice="get_weather")
    ((_, arguments),) = reply.parsed_calls
    jsonschema.validate(arguments, person)


def test_strict_changes_nothing_of_a_call_that_was_right(demo, api):
    marked = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    reply = api.ask(demo, PARIS, [marked])
    assert reply == api.ask(demo, PARIS, [WEATHER]) and reply.end == "calls"


def test_a_tool_is_strict_only_if_it_says_so(demo, api):
    for flag in ({}, {"strict": False}, {"strict": None}):
        loose = {"function": {"name": "f", "parameters": UNENFORCEABLE, **flag}}
        assert api.ask(demo, PARIS, [loose], choice="f", max_tokens=1).end == "length"


def test_a_deferred_tool_in_a_namespace_is_strict_too(demo):
    inner = {"type": "function", "name": "f", "strict": True, "defer_loading": True, "parameters": CITY}
    tools = [
        {"type": "tool_search", "execution": "client"},
        {"type": "namespace", "name": "m", "tools": [inner]},
    ]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "m"}]}
    body = RESPONSES.body(PARIS, effort="none", parallel_tool_calls=False) | {
        "tools": tools,
        "tool_choice": choice,
    }
    (call,) = demo.call(RESPONSES.path, body)[1]["output"]
    assert (call["namespace"], call["name"]) == ("m", "f")
    jsonschema.validate(json.loads(call["arguments"]), CITY)


def allowing(api, mode, *names):
    if api is RESPONSES:
        return {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [{"type": "function", "name": n} for n in names],
        }
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(tool, names))}}


@pytest.mark.parametrize("api", [CHAT, RESPONSES], ids=repr)
def test_allowed_tools(demo, api):
    def body(mode, *names):
        choice = allowing(api, mode, *names)
        return api.body(PARIS, [WEATHER, strict("add", CITY)], tool_choice=choice, max_tokens=300)

    def called(*choice):
        return {name for name, _ in reply_to(demo, api, body(*choice)).calls}

    assert called("auto", "get_weather", "get_weather") == {"get_weather"}
    assert called("required", "add") == {"add"}
    assert called("auto", "add") <= {"add"}
    assert called("auto") == set()
    assert 'tools[1] names "other"' in refusal(demo, api, body("auto", "add", "other"))
    assert "allows no tool" in refusal(demo, api, body("required"))
    assert "mode" in refusal(demo, api, body("never", "add"))


# ---- A random model

LOOKALIKES = ["1", "1.50", "-0", "true", "null", "None", "[1]", "{}", '"q"', " 7 ", "a\nb", "é中", ""]


def random_schema(rng, depth):
    """Every value is bounded, so that a random model comes to an end."""
    leaves = [
        {"type": "string", "maxLength": rng.randrange(6)},
        {"type": "string", "pattern": "^-?[0-9]{1,3}(\\.[0-9]{1,2})?$"},
        {"type": "string", "format": rng.choice(["date", "ipv4"])},
        {"type": "integer", "minimum": -rng.randrange(300), "maximum": rng.randrange(300)},
        {"type": "number", "exclusiveMinimum": 0.25, "maximum": 9},
        {"type": ["boolean", "null"]},
        {"type": ["integer", "string"], "pattern": "^[0-9.e]{1,3}$", "minimum": 10, "maximum": 20},
        {"enum": rng.sample(LOOKALIKES, 3)},
        {"enum": [*rng.sample(LOOKALIKES, 2), 1, None]},
    ]
    if depth == 0 or rng.random() < 0.45:
        return rng.choice(leaves)
    parts = [random_schema(rng, depth - 1) for _ in range(2)]
    array = {"type": "array", "items": parts[0], "maxItems": 2}
    return rng.choice([{"anyOf": parts}, array, random_object(rng, depth - 1), {"$ref": "#/$defs/shared"}])


def random_object(rng, depth):
    names = rng.sample(string.ascii_lowercase, rng.randint(1, 3))
    return record(**{name: random_schema(rng, depth) for name in names}) | {"required": names[:2]}


def random_request(seed):
    rng, api = random.Random(seed), APIS[seed % len(APIS)]
    shared = rng.choice([random_object(rng, 0), random_schema(rng, 0)])
    schema = random_object(rng, 2) | {"$defs": {"shared": shared}}
    options = {"temperature": 1, "seed": seed, "stream": rng.random() < 0.5}
    if seed % 2:
        return api, schema, api.body("Go.", [strict("f", schema)], "none", "f", **options)
    return api, schema, with_schema(api, schema, "Go.", **options)


def test_a_random_models_replies_validate_and_do_not_depend_on_drafts_or_the_batch(sluice, serve, tmp_path):
    model = tmp_path / "random.gguf"
    sluice("synth", "--like", "tiny-flash", "--out", model)
    requests = [random_request(seed) for seed in range(24)]

    def replies(users, draft, count):
        server = serve("-c", 2048, "--parallel", users, "--draft", draft, model=model)
        with ThreadPoolExecutor(users) as pool:
            return list(pool.map(lambda r: reply_to(server, r[0], r[2]), requests[:count]))

    alone = replies(1, 0, len(requests))
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    for (_, schema, body), reply in zip(requests, alone, strict=True):
        assert reply.end == ("calls" if body["tools"] else "turn")
        value = reply.parsed_calls[0][1] if body["tools"] else json.loads(reply.text)
        jsonschema.Draft202012Validator(schema, format_checker=checker).validate(value)
    assert replies(1, 3, 6) == alone[:6]
    assert replies(4, 1, 8) == alone[:8]

"""What keeps an agent's conversation going past media in its history and past a full context."""

import re

import pytest
from wire import CHAT, MESSAGES, RESPONSES, WEATHER, assistant, refusal, result, user

CONTEXT = 512  # of the `stage` server
PNG = "iVBORw0KGgo" + "A" * 401
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64," + PNG}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64," + PNG},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
}
NOTE = "[An image was here. You cannot see images.]"
CALL = assistant("", tool_calls=[{"function": {"name": "look", "arguments": "{}"}}])


def with_image(api, messages, **options):
    """The body for `messages`, with an image wherever their text is NOTE."""

    def swap(value):
        if isinstance(value, list):
            return [IMAGES[api] if part == {"type": "text", "text": NOTE} else swap(part) for part in value]
        if isinstance(value, dict):
            return {key: swap(member) for key, member in value.items()}
        return [IMAGES[api]] if value == NOTE else value

    body = api.body(messages, max_tokens=1, **options)
    assert swap(body) != body
    return swap(body)


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([user("Look."), CALL, result(NOTE)], id="in a result"),
        pytest.param([user("Look."), CALL, result("Here."), user(NOTE)], id="attached after a result"),
        pytest.param([user("Look."), CALL, result("Two."), user(NOTE), user(NOTE)], id="two attached"),
        pytest.param([user(NOTE), assistant("No."), user("Go on.")], id="in an earlier turn"),
        pytest.param([user(NOTE), user("Go on.")], id="refused, and then replayed"),
    ],
)
def test_a_replayed_image_becomes_a_note(demo, api, messages):
    spelled_out = api.ask(demo, messages, max_tokens=1)
    status, payload = demo.call(api.path, with_image(api, messages))
    assert status == 200, payload
    reply = api.read(payload)
    assert reply == spelled_out and reply.cached_tokens == reply.prompt_tokens - 1  # so it is the same prompt
    counter = {RESPONSES: "/input_tokens", MESSAGES: "/count_tokens"}.get(api)
    if counter:
        assert (
            demo.call(api.path + counter, with_image(api, messages))[1]["input_tokens"] == reply.prompt_tokens
        )


@pytest.mark.parametrize("earlier", [[], [user("Look."), CALL, result("Here."), assistant("Done.")]])
def test_an_image_that_a_person_has_just_sent_is_refused_by_name(demo, api, earlier):
    message = refusal(demo, api, with_image(api, [*earlier, user(NOTE)], stream=True))
    assert f'"{IMAGES[api]["type"]}", which is not supported' in message


def test_a_refused_image_may_come_back_joined_to_the_next_message(demo):
    def body(*blocks):
        return MESSAGES.body("", [WEATHER], max_tokens=1) | {"messages": [user(list(blocks))]}

    image, text = IMAGES[MESSAGES], {"type": "text", "text": "What now?"}
    for pasted in [image, text], [text, image]:
        assert "image" in refusal(demo, MESSAGES, body(*pasted))
        assert demo.call(MESSAGES.path, body(*pasted, text))[0] == 200


# ---- A full context


def words(count):
    return "a" + " a" * count


def overflow_of(server, api, body):
    """The error's message, once it is seen to have the form that this API's clients act on."""
    status, payload = server.call(api.path, body)
    if api is RESPONSES and body["stream"]:
        assert (status, payload[0]["type"]) == (200, "response.created")
        message, error = api.stream_error(payload), payload[-1]["response"]["error"]
    else:
        assert status == 400
        message, error = api.error_message(payload), payload["error"]
    if api is MESSAGES:
        assert re.match(rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum", message)
    else:
        assert error["code"] == "context_length_exceeded"
        assert message.startswith(f"This model's maximum context length is {CONTEXT} tokens")
    assert " -c " in message
    return message


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_comes_in_the_form_that_makes_clients_compact(stage, puppet, api, stream):
    def body(count):
        return api.body(words(count), stream=stream, **puppet.drones())

    spare = CONTEXT - api.ask(stage, "a", max_tokens=1).prompt_tokens
    last = api.read(stage.call(api.path, body(spare - 1))[1])
    assert (last.reply_tokens, last.end) == (1, "length")
    assert "has 512 tokens" in overflow_of(stage, api, body(spare))
    assert "has 517 tokens" in overflow_of(stage, api, body(spare + 5))
    assert "has more than 1024 tokens" in overflow_of(stage, api, body(100_000))


def like_codex(items, **more):
    """The members that Codex sends. It sets no limit on a reply."""
    tools = [
        {"type": "function", "name": "view_image", "strict": False, "parameters": {"type": "object"}},
        {"type": "web_search", "external_web_access": False},
    ]
    return {
        "model": "glm",
        "instructions": "Be brief.",
        "input": items,
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": None,
        "store": False,
        "stream": True,
        "include": [],
        "prompt_cache_key": "thread-1",
        "temperature": 0,
        **more,
    }


def said(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


def test_codex_sheds_its_oldest_items_until_a_summary_fits(stage, puppet):
    """It tries again on an overflow, and gives up on any other failure, an incomplete response included."""
    history = [said("developer", "Ask first."), said("user", "Look.")]
    for number in range(150):
        history += [said("assistant", "a"), said("user", str(number % 10))][: 1 + number % 2]
    history += [
        {"type": "function_call", "name": "view_image", "arguments": "{}", "call_id": "call_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": [IMAGES[RESPONSES]]},
    ]
    summary = puppet.says("</think>", "Quick brown fox.", "<|user|>")
    overflow_of(stage, RESPONSES, like_codex(history, **summary))

    history.append(said("user", "Sum up."))
    cut_replies = 0
    while True:
        status, events = stage.call(RESPONSES.path, like_codex(history, tools=[], **summary))
        if events[-1]["type"] != "response.failed":
            break
        assert (status, events[-1]["response"]["error"]["code"]) == (200, "context_length_exceeded")
        cut_replies += any(event["type"].endswith(".delta") for event in events)
        del history[0]
    assert cut_replies > 0
    assert (events[-1]["type"], RESPONSES.read(events).text) == ("response.completed", "Quick brown fox.")


@pytest.mark.parametrize("way", ["route", "trigger"])
@pytest.mark.parametrize("turns", [1, 400], ids=["fits", "overflows"])
def test_the_server_compacts_a_history_on_request(stage, puppet, way, turns):
    history = [said("user", words(9)), said("assistant", words(9))] * turns
    script = puppet.says("Quick fox.", "<|user|>")
    if way == "route":
        status, compacted = stage.call(
            RESPONSES.path + "/compact", like_codex(history, stream=False, **script)
        )
        assert (status, compacted["object"]) == (200, "response.compaction")
    else:
        _, events = stage.call(
            RESPONSES.path, like_codex([*history, {"type": "compaction_trigger"}], **script)
        )
        compacted = events[-1]["response"]
        assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == compacted["output"]
        assert compacted["status"] == "completed"
    (item,) = compacted["output"]
    assert (item["type"], item["encrypted_content"]) == ("compaction", "sluice1:Quick fox.")
    assert compacted["usage"]["input_tokens"] <= CONTEXT * 3 // 4
    _, events = stage.call(RESPONSES.path, like_codex([item, said("user", "Go on.")], max_output_tokens=1))
    assert RESPONSES.read(events).reply_tokens == 1


# ---- Tools that are no plain functions


def call_script(puppet, name, key, value):
    argument = f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"
    return puppet.says(f"<tool_call>{name}{argument}</tool_call><|observation|>")


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_on_chat_completions(stage, puppet, stream):
    tools = [{"type": "custom", "custom": {"name": "g"}}]
    body = CHAT.body("Hi", effort="none", stream=stream, **call_script(puppet, "g", "input", "x+1"))
    _, payload = stage.call(CHAT.path, body | {"tools": tools, "tool_choice": tools[0]})
    (call,) = (CHAT.join(payload) if stream else payload)["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "g", "input": "x+1"})


@pytest.mark.parametrize(
    ("tool", "members"),
    [
        ({"type": "shell"}, {"action": {"commands": [], "q": 5}}),
        ({"type": "local_shell"}, {"action": {"type": "exec", "command": [], "env": {}, "q": 5}}),
        ({"type": "tool_search", "execution": "client"}, {"arguments": {"q": 5}, "execution": "client"}),
    ],
    ids=["shell", "local_shell", "tool_search"],
)
def test_a_call_of_a_built_in_tool_comes_back_as_its_own_item(stage, puppet, tool, members):
    script = call_script(puppet, tool["type"], "q", "5")
    body = RESPONSES.body("Hi", effort="none", stream=True, **script) | {"tools": [tool]}
    *_, done, completed = stage.call(RESPONSES.path, body)[1]
    assert completed["response"]["output"] == [done["item"]]
    assert done["item"].items() >= {"type": tool["type"] + "_call", **members}.items()

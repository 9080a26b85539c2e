"""The official Python clients hold a conversation with two rounds of tools, on each API, and parse replies.

They send back the objects that they received, as programs do, and check every reply against their own models.
"""

import json
from typing import Literal

import pytest
from wire import ADD, WEATHER, user

MISSING = "needs the official clients, which `make test` installs"
openai = pytest.importorskip("openai", reason=MISSING)
anthropic = pytest.importorskip("anthropic", reason=MISSING)
pydantic = pytest.importorskip("pydantic", reason=MISSING)

SYSTEM = "You are a helpful assistant."
FUNCTIONS = [WEATHER["function"], ADD["function"]]
ROUNDS = [
    ("What is 17 plus 25?", "add", {"a": 17, "b": 25}, "42", "The sum is 42."),
    (
        "What is the weather in Paris?",
        "get_weather",
        {"city": "Paris"},
        "sunny, 21 C",
        "It is sunny and 21 C in Paris.",
    ),
]
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def connect(kind, url):
    return kind(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def gpt(demo):
    with connect(openai.OpenAI, demo.url + "/v1") as client:
        yield client


@pytest.fixture
def claude(demo):
    with connect(anthropic.Anthropic, demo.url) as client:
        yield client


@pytest.fixture
def second_round_tokens(cases):
    """The reference prompt's length, which shows that the reasoning and the call came back intact."""
    return next(len(case["prompt_ids"]) for case in cases if case["name"] == "second-call")


@each_way
def test_chat_completions(gpt, stream, second_round_tokens):
    history = [{"role": "system", "content": SYSTEM}]

    def turn():
        options = {"model": "any", "messages": history, "tools": [WEATHER, ADD], "temperature": 0}
        if stream:
            with gpt.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
                completion = events.get_final_completion()
        else:
            completion = gpt.chat.completions.create(**options)
        history.append(completion.choices[0].message)
        return completion.choices[0], completion.usage

    for question, name, arguments, output, answer in ROUNDS:
        history.append(user(question))
        choice, usage = turn()
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and choice.message.reasoning_content.startswith("I need")
        assert (call.function.name, json.loads(call.function.arguments)) == (name, arguments)
        history.append({"role": "tool", "tool_call_id": call.id, "content": output})
        choice, _ = turn()
        assert (choice.message.content, choice.finish_reason) == (answer, "stop")
    assert usage.prompt_tokens == second_round_tokens


@each_way
def test_responses(gpt, stream, second_round_tokens):
    history = []

    def turn():
        tools = [{"type": "function", **function} for function in FUNCTIONS]
        options = {"model": "any", "instructions": SYSTEM, "input": history, "tools": tools, "temperature": 0}
        if stream:
            with gpt.responses.stream(**options) as events:
                response = events.get_final_response()
        else:
            response = gpt.responses.create(**options)
        history.extend(response.output)
        return response

    for question, name, arguments, output, answer in ROUNDS:
        history.append(user(question))
        response = turn()
        reasoning, call = response.output
        assert reasoning.content[0].text.startswith("I need")
        assert (call.name, json.loads(call.arguments)) == (name, arguments)
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
        assert turn().output_text == answer
    assert response.usage.input_tokens == second_round_tokens


@each_way
def test_messages(claude, stream, second_round_tokens):
    history = []
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in FUNCTIONS
    ]
    prompt = {
        "model": "any",
        "system": SYSTEM,
        "messages": history,
        "tools": tools,
        "thinking": {"type": "adaptive"},
    }

    def turn():
        options = {**prompt, "max_tokens": 200, "extra_body": {"temperature": 0}}
        counted = claude.messages.count_tokens(**prompt).input_tokens
        if stream:
            with claude.messages.stream(**options) as events:
                message = events.get_final_message()
        else:
            message = claude.messages.create(**options)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
        history.append({"role": "assistant", "content": message.content})
        return message, counted

    for question, name, arguments, output, answer in ROUNDS:
        history.append(user(question))
        message, prompt_tokens = turn()
        thinking, call = message.content
        assert message.stop_reason == "tool_use" and thinking.thinking.startswith("I need")
        assert (call.name, call.input) == (name, arguments)
        history.append(user([{"type": "tool_result", "tool_use_id": call.id, "content": output}]))
        message, _ = turn()
        assert (message.content[-1].text, message.stop_reason) == (answer, "end_turn")
    assert prompt_tokens == second_round_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(gpt, cases):
    options = {"model": "any", "prompt": cases[0]["prompt_text"], "max_tokens": 99, "temperature": 0}
    (choice,) = gpt.completions.create(**options, logprobs=1).choices
    assert choice.text == "".join(choice.logprobs.tokens) == cases[0]["reply_text"]


def test_models_and_errors(gpt, claude):
    assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()]
    too_long = {"model": "any", "messages": [user("a " * 3000)], "max_tokens": 1}
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.chat.completions.create(**too_long)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**too_long)


# ---- Structured output. The demo model has never seen JSON, so only the grammar makes these valid.


class Forecast(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    degrees: int
    sunny: bool
    summary: str
    warnings: list[str]


ASKED = [user("What is the weather in Paris?")]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


@each_way
def test_chat_completions_parse(gpt, stream):
    def ask(**options):
        if not stream:
            return gpt.chat.completions.parse(messages=ASKED, **GREEDY, **options).choices[0].message
        with gpt.chat.completions.stream(messages=ASKED, **GREEDY, **options) as events:
            return events.get_final_completion().choices[0].message

    assert isinstance(ask(response_format=Forecast).parsed, Forecast)
    called = ask(tools=[openai.pydantic_function_tool(Forecast)], tool_choice="required")
    assert isinstance(called.tool_calls[0].function.parsed_arguments, Forecast)
    assert isinstance(json.loads(ask(response_format={"type": "json_object"}).content), dict)
    with pytest.raises(openai.LengthFinishReasonError):
        ask(response_format=Forecast, max_tokens=2)


@each_way
def test_responses_parse(gpt, stream):
    options = {"input": ASKED, "text_format": Forecast, **GREEDY}
    if stream:
        with gpt.responses.stream(**options) as events:
            response = events.get_final_response()
    else:
        response = gpt.responses.parse(**options)
    assert isinstance(response.output_parsed, Forecast) and response.text.format.name == "Forecast"


@each_way
@pytest.mark.parametrize("beta", [False, True], ids=["stable", "beta"])
def test_messages_parse(claude, stream, beta):
    messages = claude.beta.messages if beta else claude.messages
    options = {"messages": ASKED, "max_tokens": 1000, "output_format": Forecast, **GREEDY}
    if stream:
        with messages.stream(**options) as events:
            message = events.get_final_message()
    else:
        message = messages.parse(**options)
    assert isinstance(message.parsed_output, Forecast)

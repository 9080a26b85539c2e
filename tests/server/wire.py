"""A real `sluice serve` on loopback, and one way to ask it through each API.

A conversation is written as for chat completions. Each API class translates it, and reads whole replies and
streams back into a Reply, asserting the order of events that clients rely on.
"""

import http.client
import json
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass, field

HANG_SECONDS = 120


def wait_until(condition, pause_seconds=0.005):
    deadline = time.monotonic() + HANG_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_seconds)
    return result


def environment(**extra):
    return {name: value for name, value in os.environ.items() if name != "SLUICE_API_KEY"} | extra


class Server:
    def __init__(self, program, log_path, *options, env=None):
        self.log_path = log_path
        command = [program, "serve", "--port", 0, "--device", "cpu", "-t", 1, *options]
        with log_path.open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, env=environment(**env or {}))
        self.port = int(wait_until(lambda: self._logged(r"listening on http://127\.0\.0\.1:(\d+)\n"))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        wait_until(lambda: self._logged("serving") and self.call("/health")[0] == 200)

    def _logged(self, pattern):
        assert self.process.poll() is None, self.log
        return re.search(pattern, self.log)

    @property
    def log(self):
        return self.log_path.read_text()

    def stop(self):
        """A sanitizer's finding makes the exit status something other than 0."""
        self.process.send_signal(signal.SIGTERM)
        try:
            assert self.process.wait(HANG_SECONDS) == 0, self.log[-8000:]
        finally:
            self.process.kill()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, with the reply unread."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *args, **options):
        """Returns the status, and the body as JSON or as a list of events."""
        return finish(self.send(*args, **options))

    def metrics(self):
        lines = self.call("/metrics")[1].splitlines()
        samples = (line.removeprefix("sluice_").split() for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def wait_for(self, running, waiting=0):
        def reached():
            now = self.metrics()
            return (now["requests_running"], now["requests_waiting"]) == (running, waiting)

        wait_until(reached)


def finish(connection):
    response = connection.getresponse()
    try:
        kind = response.getheader("Content-Type", "")
        if kind == "text/event-stream":
            return response.status, list(events(response))
        text = response.read().decode()
        return response.status, json.loads(text) if kind == "application/json" else text
    finally:
        connection.close()


def events(response):
    """Each event as it arrives. It must be valid UTF-8 on its own, and no comment."""
    while line := response.readline().decode():
        name = None
        if line.startswith("event: "):
            name, line = line.removeprefix("event: ").strip(), response.readline().decode()
        assert line.startswith("data: ") and response.readline() == b"\n", line
        if line == "data: [DONE]\n":
            yield "[DONE]"
        else:
            event = json.loads(line.removeprefix("data: "))
            assert name == event.get("type")
            yield event


@dataclass
class Reply:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments as JSON text)
    end: str = ""  # turn, calls or length
    prompt_tokens: int = 0
    reply_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def message(self):
        """For the history of the next request."""
        calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in self.calls]
        return assistant(self.text, reasoning_content=self.reasoning, tool_calls=calls)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def result(text):
    return {"role": "tool", "content": text}


def tool(name, description=None, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


def calls_of(message):
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield name, arguments if isinstance(arguments, str) else json.dumps(arguments)


class Api:
    def __repr__(self):
        return type(self).__name__.lower()

    def body(self, messages, tools=(), effort="max", choice=None, max_tokens=None, stream=False, **more):
        """`choice` is none, auto, required or a tool's name."""
        messages = [user(messages)] if isinstance(messages, str) else messages
        functions = [entry["function"] for entry in tools]
        body = self.translate(messages, functions, effort, choice, max_tokens)
        return {"model": "any", "temperature": 0, "stream": stream, **body, **more}

    def read(self, payload):
        return self.read_whole(self.join(payload) if isinstance(payload, list) else payload)

    def ask(self, server, *args, **options):
        status, payload = server.call(self.path, self.body(*args, **options))
        assert status == 200, payload
        return self.read(payload)

    def ask_both_ways(self, server, *args, **options):
        whole = self.ask(server, *args, **options)
        assert self.ask(server, *args, **options, stream=True) == whole
        return whole

    def error_message(self, payload):
        assert payload["error"].keys() == {"message", "type", "param", "code"}
        return payload["error"]["message"]


class Chat(Api):
    path = "/v1/chat/completions"

    def translate(self, messages, functions, effort, choice, max_tokens):
        if choice not in (None, "none", "auto", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        return {
            "messages": messages,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": choice,
            "reasoning_effort": effort,
            "max_completion_tokens": max_tokens,
            "stream_options": {"include_usage": True},
        }

    def is_heartbeat(self, event):
        return event["choices"][0]["delta"] == {} and event["choices"][0]["finish_reason"] is None

    def stream_error(self, stream):
        assert stream[-1] == "[DONE]"
        return self.error_message(stream[-2])

    def join(self, stream):
        *chunks, counts, done = stream
        assert done == "[DONE]" and counts["choices"] == [] and len({chunk["id"] for chunk in chunks}) == 1
        choices = [chunk["choices"][0] for chunk in chunks]
        assert choices[0]["delta"]["role"] == "assistant"
        assert all(choice["finish_reason"] is None for choice in choices[:-1])
        message = {"content": "", "reasoning_content": "", "tool_calls": []}
        for delta in (choice["delta"] for choice in choices):
            for key in ("content", "reasoning_content"):
                message[key] += delta.get(key, "")
            for call in delta.get("tool_calls", []):
                if "id" in call:
                    message["tool_calls"].append(call)
                else:
                    message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
                assert call["index"] == len(message["tool_calls"]) - 1
        return {"choices": [{**choices[-1], "message": message}], "usage": counts["usage"]}

    def read_whole(self, payload):
        (choice,), usage = payload["choices"], payload["usage"]
        message = choice["message"]
        assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
        return Reply(
            message.get("reasoning_content", ""),
            message["content"] or "",
            list(calls_of(message)),
            {"stop": "turn", "tool_calls": "calls", "length": "length"}[choice["finish_reason"]],
            usage["prompt_tokens"],
            usage["completion_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
        )


class Responses(Api):
    path = "/v1/responses"

    def translate(self, messages, functions, effort, choice, max_tokens):
        items = []
        for message in messages:
            if message["role"] == "tool":
                items.append({"type": "function_call_output", "call_id": "c", "output": message["content"]})
                continue
            if reasoning := message.get("reasoning_content"):
                content = [{"type": "reasoning_text", "text": reasoning}]
                items.append({"type": "reasoning", "summary": [], "content": content})
            items.append({"role": message["role"], "content": message["content"]})
            for name, arguments in calls_of(message):
                items.append({"type": "function_call", "call_id": "c", "name": name, "arguments": arguments})
        if choice not in (None, "none", "auto", "required"):
            choice = {"type": "function", "name": choice}
        return {
            "input": items,
            "tools": [{"type": "function", **function} for function in functions],
            "tool_choice": choice,
            "reasoning": {"effort": effort},
            "max_output_tokens": max_tokens,
        }

    def is_heartbeat(self, event):
        return event["type"] == "response.in_progress"

    def stream_error(self, stream):
        assert stream[-1]["type"] == "response.failed"
        return stream[-1]["response"]["error"]["message"]

    @staticmethod
    def text_of(item):
        return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))

    def join(self, stream):
        assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
        response, items, deltas = stream[-1]["response"], [], None
        assert (stream[0]["type"], stream[-1]["type"]) == (
            "response.created",
            "response." + response["status"],
        )
        for event in stream:
            assert event.get("output_index", len(items)) == len(items)
            if event["type"] == "response.output_item.added":
                assert deltas is None
                deltas, item_id = "", event["item"]["id"]
            elif event["type"].endswith(".delta"):
                assert event["item_id"] == item_id
                deltas += event["delta"]
            elif event["type"] == "response.output_item.done":
                assert self.text_of(event["item"]) == deltas
                items.append(event["item"])
                deltas = None
        assert items == response["output"]
        return response

    def read_whole(self, payload):
        def joined(kind):
            return "".join(self.text_of(item) for item in payload["output"] if item["type"] == kind)

        calls = [(item["name"], self.text_of(item)) for item in payload["output"] if "call_id" in item]
        cut = payload["status"] == "incomplete"
        assert payload["incomplete_details"] == ({"reason": "max_output_tokens"} if cut else None)
        usage = payload["usage"]
        return Reply(
            joined("reasoning"),
            joined("message"),
            calls,
            "length" if cut else "calls" if calls else "turn",
            usage["input_tokens"],
            usage["output_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
        )


class Messages(Api):
    path = "/v1/messages"

    def translate(self, messages, functions, effort, choice, max_tokens):
        def blocks(message):
            if message["role"] == "tool":
                yield {"type": "tool_result", "tool_use_id": "c", "content": message["content"]}
                return
            if reasoning := message.get("reasoning_content"):
                yield {"type": "thinking", "thinking": reasoning, "signature": ""}
            if message["content"]:
                yield {"type": "text", "text": message["content"]}
            for name, arguments in calls_of(message):
                yield {"type": "tool_use", "id": "c", "name": name, "input": json.loads(arguments)}

        kinds = {None: "auto", "auto": "auto", "none": "none", "required": "any"}
        thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        return {
            "messages": [
                {"role": message["role"].replace("tool", "user"), "content": list(blocks(message))}
                for message in messages
            ],
            "tools": [
                {key.replace("parameters", "input_schema"): value for key, value in function.items()}
                for function in functions
            ],
            "tool_choice": {"type": kinds[choice]} if choice in kinds else {"type": "tool", "name": choice},
            "max_tokens": max_tokens or 32000,
            **({} if effort == "none" else thinking),
        }

    def is_heartbeat(self, event):
        return event == {"type": "ping"}

    def error_message(self, payload):
        assert payload["type"] == "error" and payload["error"].keys() == {"type", "message"}
        return payload["error"]["message"]

    def stream_error(self, stream):
        return self.error_message(stream[-1])

    def join(self, stream):
        start, *middle, delta, stop = (event for event in stream if event["type"] != "ping")
        assert (start["type"], delta["type"], stop["type"]) == (
            "message_start",
            "message_delta",
            "message_stop",
        )
        blocks, block = [], None
        for event in middle:
            assert event["index"] == len(blocks) and (block is None) == ("content_block" in event)
            if block is None:
                block = event["content_block"]
            elif event["type"] == "content_block_delta":
                ((key, chunk),) = (pair for pair in event["delta"].items() if pair[0] != "type")
                block[key] = block.get(key, "") + chunk
            else:
                blocks.append(block)
                block = None
        for block in blocks:
            arguments = block.pop("partial_json", "")
            if arguments.endswith("}"):  # otherwise it was cut short
                block["input"] = json.loads(arguments)
        return {**start["message"], **delta["delta"], "content": blocks, "usage": delta["usage"]}

    def read_whole(self, payload):
        blocks, usage = payload["content"], payload["usage"]
        ends = {"end_turn": "turn", "stop_sequence": "turn", "tool_use": "calls", "max_tokens": "length"}
        return Reply(
            "".join(block.get("thinking", "") for block in blocks),
            "".join(block.get("text", "") for block in blocks),
            [(block["name"], json.dumps(block["input"])) for block in blocks if block["type"] == "tool_use"],
            ends[payload["stop_reason"]],
            usage["input_tokens"] + usage["cache_read_input_tokens"],
            usage["output_tokens"],
            usage["cache_read_input_tokens"],
        )


CHAT, RESPONSES, MESSAGES = APIS = Chat(), Responses(), Messages()

# What the demo model knows.
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
REASONING = "The user asks for the capital of France."
WEATHER = tool("get_weather", "Get the weather in a city.", city="string")
ADD = tool("add", "Add two integers.", a="integer", b="integer")


def refusal(server, api, body, status=400, **options):
    got, payload = server.call(api.path, body, **options)
    assert got == status, payload
    return api.error_message(payload)


def check_case(reply, case):
    """Compares with what transformers generated, in tests/fixtures/demo/expected.json."""
    expected = case["reply"]
    calls = [(name, json.loads(arguments)) for name, arguments in calls_of(expected)]
    assert (reply.reasoning, reply.text) == (expected.get("reasoning_content", ""), expected["content"])
    assert (reply.parsed_calls, reply.end) == (calls, "calls" if calls else "turn")
    assert (reply.prompt_tokens, reply.reply_tokens) == (len(case["prompt_ids"]), len(case["reply_ids"]))


def case_body(api, case, **more):
    effort = case["reasoning_effort"] if case["thinking"] else "none"
    return api.body(case["messages"], case["tools"], effort, **more)

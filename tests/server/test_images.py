"""Images through the server, with a random model and tower: what reaches the model, and what becomes of one
that cannot be read."""

import base64
import io
import json
import random
import socket
import struct
import subprocess
import sys

import pytest
from PIL import Image
from wire import CHAT, MESSAGES, RESPONSES, Server, assistant, refusal, result, tool, user, wait_until

CONTEXT = 2048
IMAGE_TOKENS = 20 + 2  # of picture(), with the two that enclose it
HERE = "(the content goes here)"
CALL = assistant("", tool_calls=[{"function": {"name": "look", "arguments": "{}"}}])
PLACES = {
    "question": [user(HERE)],
    "earlier": [user(HERE), assistant("A"), user("U")],
    "result": [user("U"), CALL, result(HERE)],
}
COUNTERS = {MESSAGES: "/count_tokens", RESPONSES: "/input_tokens"}


@pytest.fixture(scope="module")
def seer(sluice_path, seeing_model, tmp_path_factory):
    server = Server(sluice_path, tmp_path_factory.mktemp("seer") / "log", "-m", seeing_model, "-c", CONTEXT)
    yield server
    server.stop()


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(seed=0, kind="PNG", **options):
    return saved(
        Image.frombytes("RGB", (140, 112), random.Random(seed).randbytes(140 * 112 * 3)), kind, **options
    )


def encoded(file):
    return base64.b64encode(file).decode()


def text_part(api, text):
    return {"type": "input_text" if api is RESPONSES else "text", "text": text}


def url_part(api, url):
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
        MESSAGES: {"type": "image", "source": {"type": "url", "url": url}},
    }[api]


def image_part(api, file):
    """The label is PNG, whatever the file is."""
    if api is MESSAGES:
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": encoded(file)},
        }
    return url_part(api, "data:image/png;base64," + encoded(file))


def body_with(api, parts, place="question", **options):
    def fill(value):
        if value in (HERE, [text_part(MESSAGES, HERE)]):
            return parts
        if isinstance(value, list):
            return [fill(member) for member in value]
        return {key: fill(member) for key, member in value.items()} if isinstance(value, dict) else value

    return fill(api.body(PLACES[place], effort="none", **{"max_tokens": 1} | options))


def ask(server, api, *args, **options):
    status, payload = server.call(api.path, body_with(api, *args, **options))
    assert status == 200, payload
    return api.read(payload)


def impression(server, body):
    """The likeliest first tokens and their logprobs, which any change to the prompt or its pixels moves."""
    status, payload = server.call(
        CHAT.path, body | {"logprobs": True, "top_logprobs": 5, "max_completion_tokens": 4}
    )
    assert status == 200, payload
    scores = payload["choices"][0]["logprobs"]["content"]
    assert scores
    return scores


# ---- What the model sees


@pytest.mark.parametrize("place", PLACES)
def test_an_image_is_read_wherever_it_stands(seer, api, place):
    words = [text_part(api, "Look.")]
    parts = [image_part(api, picture()), *words]
    reply = ask(seer, api, parts, place)
    assert reply.prompt_tokens == ask(seer, api, words, place).prompt_tokens + IMAGE_TOKENS
    if api in COUNTERS:
        _, counted = seer.call(api.path + COUNTERS[api], body_with(api, parts, place))
        assert counted["input_tokens"] == reply.prompt_tokens


def test_every_api_makes_the_same_prompt(seer):
    def parts(api):
        first, second = (image_part(api, picture(seed)) for seed in (1, 2))
        return [text_part(api, "This"), first, text_part(api, "and this"), second]

    first, *others = (ask(seer, api, parts(api), max_tokens=8) for api in (CHAT, RESPONSES, MESSAGES))
    for other in others:
        assert other == first and other.cached_tokens >= first.prompt_tokens - 2


def test_the_pixels_decide_and_not_the_spelling(seer):
    def seen(*parts):
        return impression(seer, body_with(CHAT, list(parts)))

    data, words = encoded(picture()), text_part(CHAT, "Look.")
    expected = seen(image_part(CHAT, picture()), words)
    for part in [
        image_part(CHAT, picture(kind="WEBP", lossless=True)),
        {"type": "image_url", "image_url": "data:;base64," + base64.encodebytes(picture()).decode()},
        url_part(CHAT, base64.urlsafe_b64encode(picture()).decode().rstrip("=")),
        {"type": "image", "data": data, "mimeType": "image/png"},
        {"type": "file", "file": {"filename": "a.png", "file_data": "data:image/png;base64," + data}},
    ]:
        assert seen(part, words) == expected
    as_ollama = CHAT.body([user("Look.") | {"images": [data]}], effort="none")
    assert impression(seer, as_ollama) == expected
    assert seen(image_part(CHAT, picture(seed=1)), words) != expected
    assert seen(words, image_part(CHAT, picture())) != expected


def test_an_image_in_the_history_is_not_encoded_again(serve, seeing_model):
    server = serve("-c", 256, model=seeing_model)
    for place in ["question", "earlier"]:
        ask(server, CHAT, [image_part(CHAT, picture())], place)
    wait_until(lambda: server.log.count("cached, in") == 2)
    assert server.log.count("encoded") == server.log.count("1 image encoded") == 1


def test_an_image_beside_a_found_tool_is_kept(seer):
    found = [{"type": "tool_reference", "tool_name": "look"}]
    tokens = [
        ask(
            seer, MESSAGES, [image_part(MESSAGES, picture())] * count + found, "result", tools=[tool("look")]
        ).prompt_tokens
        for count in (1, 2)
    ]
    assert tokens[1] == tokens[0] + IMAGE_TOKENS


# ---- What it cannot

JPEG = picture(kind="JPEG")
UNREADABLE = {
    "cut short": picture()[:9000],
    "JPEG file is damaged": JPEG[:3000] + JPEG[-2:],  # which only decoding shows
    "format is BMP": picture(kind="BMP"),
    "128 megapixels": picture()[:16] + struct.pack(">II", 40000, 25000) + picture()[24:],
    "is empty": b"",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_bad_image_is_refused_when_new_and_later_becomes_a_note(seer, api, cause):
    good, bad = image_part(api, picture()), image_part(api, UNREADABLE[cause])
    parts = [good, text_part(api, "Before."), bad, text_part(api, "After."), good]
    message = refusal(seer, api, body_with(api, parts, stream=True))
    assert "[0] holds an image that cannot be read" in message and cause in message

    reason = message.partition("cannot be read: ")[2].partition(". If the conversation")[0]
    noted = f"Before.\n\n[An image was here, but it could not be read: {reason}.]\n\nAfter."
    for place in ["earlier", "result"]:
        expected = ask(seer, api, [good, text_part(api, noted), good], place)
        reply = ask(seer, api, parts, place)
        assert reply == expected and reply.cached_tokens >= expected.prompt_tokens - 2


def test_no_url_is_fetched_and_no_path_opened(seer, api, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(picture())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in [f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", path.as_uri(), str(path)]:
            assert "fetches no URL and opens no path" in refusal(
                seer, api, body_with(api, [url_part(api, url)])
            )
            ask(seer, api, [url_part(api, url)], "result")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "only text and images"),
        ({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}, "only text and images"),
        ({"type": "input_image", "file_id": "file-1"}, "stores no files"),
        (url_part(CHAT, "data:image/png;base64,not base64!"), "not valid base64"),
        (url_part(CHAT, "data:image/svg+xml;utf8,<svg></svg>"), "format is SVG"),
    ],
)
def test_other_media(seer, part, words):
    assert words in refusal(seer, CHAT, body_with(CHAT, [part]))
    ask(seer, CHAT, [part], "earlier")


def test_no_mmproj(serve, seeing_model):
    server = serve("--no-mmproj", "-c", 256, model=seeing_model)
    assert "no vision file" in refusal(server, CHAT, body_with(CHAT, [image_part(CHAT, picture())]))


# ---- Limits


def test_hundreds_of_images(seer):
    dots = [image_part(MESSAGES, saved(Image.new("L", (2, 2), n % 256))) for n in range(500)]
    counted = [
        seer.call(MESSAGES.path + "/count_tokens", body_with(MESSAGES, dots[:count]))[1]["input_tokens"]
        for count in (1, 500)
    ]
    assert counted[1] - counted[0] == 499 * (16 + 2)
    assert "prompt is too long" in refusal(seer, MESSAGES, body_with(MESSAGES, dots))


def test_too_many_new_pixels_are_refused_before_any_is_decoded(seer):
    claims_much = picture()[:16] + struct.pack(">II", 11000, 11000) + picture()[24:]
    body = body_with(CHAT, [image_part(CHAT, claims_much)] * 17)
    assert "2057 megapixels, and the limit is 2000" in refusal(seer, CHAT, body, status=413)


def test_a_body_of_nearly_64_mib(seer):
    body = body_with(CHAT, [image_part(CHAT, picture() + bytes(47 << 20))])
    status, payload = seer.call(CHAT.path, body)
    if status == 413 and "--ram" in CHAT.error_message(payload):
        pytest.skip("this machine has too little RAM for the largest body")
    assert status == 200 and CHAT.read(payload) == ask(seer, CHAT, [image_part(CHAT, picture())])


def test_decoding_keeps_to_the_servers_memory(serve, seeing_model):
    server = serve("--ram", "760M", "-c", 256, model=seeing_model)
    photo = Image.new("L", (5000, 4000))
    ask(server, CHAT, [image_part(CHAT, saved(photo, "JPEG"))])
    ask(server, CHAT, [image_part(CHAT, saved(photo.resize((2000, 1500)), "JPEG", progressive=True))])
    whole_in_memory = image_part(CHAT, saved(photo, "JPEG", progressive=True))
    assert "more than the server has left" in refusal(server, CHAT, body_with(CHAT, [whole_in_memory]))


# ---- The official clients: a call, an image as its result, and two more turns

LOOK = {"name": "look", "strict": True}
NO_ARGUMENTS = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


@pytest.fixture
def connect(seer, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def open_client(module, kind, path=""):
        library = pytest.importorskip(module, reason="needs the official clients, which `make test` installs")
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        return getattr(library, kind)(base_url=seer.url + path, **options)

    return open_client


def assert_goes_on(history, take_turn):
    """take_turn() gives the prompt's tokens and how many of them were cached."""
    tokens, cached = take_turn()
    assert tokens - cached > IMAGE_TOKENS
    for question in ["What is in it?", "Are you sure?"]:
        history.append(user(question))
        earlier = tokens
        tokens, cached = take_turn()
        assert earlier - 2 <= cached < tokens


def test_openais_client_on_chat_completions(connect):
    history, tools = [user("Look.")], [{"type": "function", "function": LOOK | {"parameters": NO_ARGUMENTS}}]
    with connect("openai", "OpenAI", "/v1") as client:

        def take_turn(choice="none", tokens=4):
            reply = client.chat.completions.create(
                model="any",
                messages=history,
                tools=tools,
                tool_choice=choice,
                max_tokens=tokens,
                reasoning_effort="none",
                temperature=0,
                parallel_tool_calls=False,
            )
            history.append(reply.choices[0].message)
            return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens

        take_turn("required", 64)
        call = history[-1].tool_calls[0]
        history.append(result([image_part(CHAT, picture(11))]) | {"tool_call_id": call.id})
        assert_goes_on(history, take_turn)


def test_openais_client_on_responses(connect):
    history, tools = [user("Look.")], [LOOK | {"type": "function", "parameters": NO_ARGUMENTS}]
    with connect("openai", "OpenAI", "/v1") as client:

        def take_turn(choice="none", tokens=4):
            reply = client.responses.create(
                model="any",
                input=history,
                tools=tools,
                tool_choice=choice,
                max_output_tokens=tokens,
                reasoning={"effort": "none"},
                temperature=0,
                parallel_tool_calls=False,
            )
            history.extend(reply.output)
            return reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens

        take_turn("required", 64)
        output = [image_part(RESPONSES, picture(12))]
        history.append({"type": "function_call_output", "call_id": history[-1].call_id, "output": output})
        assert_goes_on(history, take_turn)


def test_anthropics_client(connect):
    history, tools = [user("Look.")], [LOOK | {"input_schema": NO_ARGUMENTS}]
    with connect("anthropic", "Anthropic") as client:

        def take_turn(choice=None, tokens=4):
            reply = client.messages.create(
                model="any",
                messages=history,
                tools=tools,
                tool_choice=choice or {"type": "none"},
                max_tokens=tokens,
                thinking={"type": "disabled"},
                extra_body={"temperature": 0},
            )
            history.append(assistant(reply.content))
            cached = reply.usage.cache_read_input_tokens
            return reply.usage.input_tokens + cached, cached

        take_turn({"type": "any", "disable_parallel_tool_use": True}, 64)
        call, content = history[-1]["content"][-1], [image_part(MESSAGES, picture(13))]
        history.append(user([{"type": "tool_result", "tool_use_id": call.id, "content": content}]))
        assert_goes_on(history, take_turn)


def test_the_benchmark_sends_new_images_and_then_reuses_them(repo, seer):
    sizes = ["--width", "140", "--height", "112", "--repeats", "2"]
    command = [sys.executable, repo / "bench" / "image.py", seer.url, *sizes, "--json"]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert figures["cached_tokens"] >= figures["prompt_tokens"] - 2 > IMAGE_TOKENS
    assert figures["fresh_ms"] > 0 and figures["cached_ms"] > 0

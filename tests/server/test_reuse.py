"""The prefix cache as clients see it: in each API's count of cached tokens.

The puppet's state means nothing, so one test with the demo model checks that answers stay right.
"""

import pytest
from wire import ANSWER, CHAT, MESSAGES, QUESTION, assistant, result, tool, user


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture
def server(serve, puppet):
    return serve("-c", 4096, model=puppet.path)


@pytest.fixture
def briefly(puppet):
    return puppet.says("r</think>x<|user|>")


@pytest.mark.parametrize("words", [5, 400])
def test_regenerating_reads_next_to_nothing(server, briefly, api, words):
    first = api.ask(server, "a " * words, **briefly)
    again = api.ask(server, "a " * words, stream=True, **briefly)
    assert (again, first.cached_tokens, again.cached_tokens) == (first, 0, first.prompt_tokens - 1)
    assert server.metrics()["cached_tokens_total"] == again.cached_tokens


@pytest.mark.parametrize("change", [{}, {"reasoning_content": ""}, {"content": "y"}], ids=str)
def test_a_replayed_turn_restarts_no_earlier_than_itself(server, puppet, briefly, api, change):
    history, tools = [user("a " * 100)], [tool("f")]
    call = api.ask(
        server, history, tools, **puppet.says("r</think>x\n<tool_call>f</tool_call><|observation|>")
    )
    reply = api.ask(server, [*history, call.message() | change, result("done")], tools, **briefly)
    assert reply.cached_tokens >= call.prompt_tokens - 1


def test_twenty_turns_survive_other_requests_and_a_restart(serve, puppet, briefly, tmp_path):
    options = "-c", 4096, "--cache-dir", tmp_path / "cache"
    server, history, earlier_tokens = serve(*options, model=puppet.path), [system("b " * 100)], 1
    for turn in range(20):
        if turn == 10:
            server.stop()
            server = serve(*options, model=puppet.path)
        history.append(user(f"Step {turn}."))
        reply = CHAT.ask(server, history, **briefly)
        assert reply.cached_tokens >= earlier_tokens - 1
        history.append(assistant(reply.text))  # with its reasoning dropped
        earlier_tokens = reply.prompt_tokens
        CHAT.ask(server, [system("Write a title."), user(f"{turn}")], **briefly)


def test_claude_codes_billing_line_does_not_defeat_the_cache(server, briefly):
    def ask(value):
        texts = f"x-anthropic-billing-header: cc_version=1; cch={value};", "a " * 100
        return MESSAGES.ask(server, "Hi", system=[{"type": "text", "text": t} for t in texts], **briefly)

    assert ask("1a2b3").prompt_tokens - 1 == ask("99").cached_tokens


def test_a_retry_resumes_from_what_was_read(server, briefly):
    connection = server.send(CHAT.path, CHAT.body("a" + " a" * 1500, **briefly))
    server.wait_for(running=1)
    connection.close()
    server.wait_for(running=0)
    assert CHAT.ask(server, "a" + " a" * 1500, **briefly).cached_tokens > 0


def test_states_from_other_weights_or_cut_short_are_not_used(serve, puppet, briefly, tmp_path):
    options = "-c", 512, "--cache-dir", tmp_path / "cache"
    history = [user("My name is Ada."), assistant("Nice to meet you, Ada.")] * 8 + [user(QUESTION)]

    def cached_after_restart():
        server = serve(*options)
        reply = CHAT.ask(server, history)
        server.stop()
        assert reply.text == ANSWER
        return reply.cached_tokens

    other = serve(*options, model=puppet.path)
    CHAT.ask(other, history, **briefly)
    other.stop()
    assert cached_after_restart() == 0 < cached_after_restart()
    for file in (path for path in (tmp_path / "cache").rglob("*") if path.is_file()):
        file.write_bytes(file.read_bytes()[:-1])
    assert cached_after_restart() == 0 < cached_after_restart()


def test_the_cache_can_be_turned_off(serve):
    server = serve("--no-cache", "-c", 512)
    assert [CHAT.ask(server, QUESTION).cached_tokens for _ in range(2)] == [0, 0]

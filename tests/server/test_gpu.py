"""What only a GPU can show through the server: its own rounding, and prompts too long for the CPU."""

import pytest
from wire import CHAT, case_body, check_case

pytestmark = pytest.mark.gpu


def test_every_demo_conversation_gets_the_reference_reply(serve, cases):
    server = serve("--device", "cuda", "-c", 2048)
    for case in cases:
        status, payload = server.call(CHAT.path, case_body(CHAT, case))
        assert status == 200, payload
        check_case(CHAT.read(payload), case)


@pytest.mark.parametrize("name", ["flash-iq", "dsa-narrow"])
def test_regenerating_after_20000_tokens_reads_one_and_answers_the_same(serve, repo, name):
    server = serve("--device", "cuda", model=repo / "tests" / "fixtures" / "models" / name / "model.gguf")
    ids = [i * i // 7 % 251 for i in range(20000)]
    body = {"prompt": ids, "max_tokens": 8, "temperature": 0, "logprobs": 3}
    first, again = (server.call("/v1/completions", body)[1] for _ in range(2))
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, again)]
    assert cached == [0, len(ids) - 1]
    assert first["choices"][0]["logprobs"]["top_logprobs"] and again["choices"] == first["choices"]

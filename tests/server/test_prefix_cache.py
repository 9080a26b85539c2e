"""The prefix cache through the whole program, where a GPU's own rounding can be put to the test."""

import pytest


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["flash-narrow/model-00001-of-00003.gguf", "dsa-narrow/model.gguf"])
def test_neither_memory_nor_a_restart_changes_a_logprob(serve, repo, tmp_path, device, name):
    ids = [i * 37 % 251 for i in range(540)]
    lengths = [20, 63, 66, 130, 513, 540]  # each remainder of 4, and the ends of a page and of a stored node

    def session(*options):
        model = repo / "tests" / "fixtures" / "models" / name
        server = serve("--device", device, "-c", 600, *options, model=model)
        body = {"max_tokens": 3, "temperature": 0, "logprobs": 3}
        replies = [server.call("/v1/completions", body | {"prompt": ids[:n]})[1] for n in lengths]
        server.stop()
        cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        return cached, [reply["choices"][0]["logprobs"] for reply in replies]

    cached, expected = session("--no-cache")
    assert not any(cached) and expected[0]["token_logprobs"]
    assert session("--cache-dir", tmp_path / "cache") == ([0] + [n - 1 for n in lengths[:-1]], expected)
    assert session("--cache-dir", tmp_path / "cache") == ([n - 1 for n in lengths], expected)

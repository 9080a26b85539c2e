"""`sluice run`: what it prints, and how it ends."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from model_editor import Editor


@pytest.fixture
def ids_of(sluice, tiny):
    return lambda text: [int(word) for word in sluice("tokenize", "-m", tiny, "-p", text).stdout.split()]


@pytest.fixture
def reciter(tiny, tmp_path):
    return lambda script: Editor(tiny).recite(script).save(tmp_path / "reciter.gguf")


@pytest.fixture
def recited(sluice, reciter):
    """The output, which must be valid UTF-8, of a model that says `script`."""

    def run(script, *options, device="cpu"):
        model = reciter(script)
        return sluice("run", "-m", model, "-p", "?", "--device", device, *options, text=False).stdout.decode()

    return run


def test_the_demo_model_replies_as_in_transformers(sluice, repo, demo, device):
    cases = json.loads((repo / "tests" / "fixtures" / "demo" / "expected.json").read_text("utf-8"))
    if device == "cuda":  # the server's tests ask it the rest, with one start
        cases = cases[:1]
    asked = 0
    for case in cases:
        texts = {message["role"]: message["content"] for message in case["messages"]}
        if case["tools"] or "assistant" in texts:
            continue
        options = ["--think", case["reasoning_effort"] if case["thinking"] else "off"]
        options += ["--system", texts["system"]] if "system" in texts else []
        done = sluice("run", "-m", demo, "-p", texts["user"], "--temp", 0, "--device", device, *options)
        assert (
            done.stdout
            == "<think>" * case["thinking"] + case["reply_text"].replace("</think>", "</think>\n") + "\n"
        )
        assert f"prompt {len(case['prompt_ids'])} tokens" in done.stderr
        assert done.stderr.count("toy") == 1 and "template" not in done.stderr
        asked += 1
    assert asked


def test_a_missing_template_is_mentioned_where_it_matters(sluice, models):
    command = ["run", "-m", models / "flash-iq" / "model.gguf", "-p", "a", "-n", 1, "--device", "cpu"]
    assert "no chat template" in sluice(*command).stderr
    assert "template" not in sluice(*command, "--raw").stderr


@pytest.mark.parametrize(
    ("like", "device"),
    [("tiny-flash", "cpu"), ("tiny-glm52", "cpu"), pytest.param("tiny-glm52", "cuda", marks=pytest.mark.gpu)],
)
def test_a_seed_repeats_a_reply(sluice, tmp_path, device, like):
    model = tmp_path / "tiny.gguf"
    sluice("synth", "--like", like, "--out", model)
    command = ["run", "-m", model, "-p", "Hello", "-n", 12, "--device", device]
    first = sluice(*command)
    assert "noise" in first.stderr
    closing = re.search(r"prompt \d+ tokens at [\d.]+ tok/s; reply \d+ tokens.*; seed (\d+)\n$", first.stderr)
    assert closing
    assert sluice(*command, "--seed", closing[1]).stdout == first.stdout
    assert sluice(*command, "--seed", 1).stdout != sluice(*command, "--seed", 2).stdout


def test_sampling_options_override_the_file(sluice, tiny, tmp_path):
    def reply(*options, model=tiny):
        return sluice(
            "run", "-m", model, "--raw", "-p", "a", "-n", 8, "--device", "cpu", "--seed", 1, *options
        ).stdout

    greedy = reply("--temp", 0)
    assert reply() != greedy
    assert reply("--top-k", 1) == reply("--top-p", 0) == reply("--min-p", 1) == greedy
    for reward in ("--repeat-penalty=0.01", "--presence-penalty=-50", "--frequency-penalty=-50"):
        assert reply("--temp", 0, reward) != greedy
    cold = Editor(tiny).set_number("general.sampling.temp", 0).save(tmp_path / "cold.gguf")
    assert reply(model=cold) == greedy and reply("--temp", 1, model=cold) == reply()


@pytest.mark.gpu
def test_penalties_reach_the_gpu(recited, ids_of):
    """The reciter's second choice is id 0."""
    options = "--raw", "--temp", 0, "-n", 3, "--presence-penalty", 100
    assert recited(ids_of("AB"), *options, device="cuda") == "AB!\n"


def test_the_prompt_may_come_three_ways(sluice, tiny, tmp_path):
    (tmp_path / "prompt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    command = ["run", "-m", tiny, "-n", 6, "--temp", 0]
    expected = sluice(*command, "-p", "one\ntwo").stdout
    assert sluice(*command, "-f", tmp_path / "prompt").stdout == expected
    assert sluice(*command, input="one\ntwo\n").stdout == expected
    assert sluice(*command, "-p", "one\ntwo", "--system", "Be brief.").stdout != expected


def test_only_a_raw_prompt_holds_control_tokens(sluice, tiny):
    def length(*options):
        return int(re.search(r"prompt (\d+) tokens", sluice("run", "-m", tiny, "-n", 1, *options).stderr)[1])

    assert length("--raw", "-p", "<|user|>") == 1
    assert length("-p", "<|user|>") > length("-p", "1") + 3


@pytest.mark.parametrize("stop", ["<|user|>", "<|observation|>", "<|endoftext|>"])
def test_each_stop_token_ends_the_reply_unprinted(recited, ids_of, stop):
    script = ids_of(f"AB{stop}C")
    assert recited(script, "--raw") == recited(script, "--think", "off") == "AB\n"


def test_a_stop_string_may_span_tokens(recited, ids_of):
    script = ids_of("xENDy<|user|>")
    assert recited(script, "--raw", "--stop", "zz", "--stop", "END") == "x\n"
    assert recited(script, "--raw", "--stop", "ENX") == "xENDy\n"
    assert recited(script, "--raw", "--stop", "END", "-n", 3) == "xEN\n"


def test_a_character_is_printed_whole_or_not_at_all(recited, ids_of):
    script = ids_of("A😀<|user|>")
    assert len(script) == 6
    assert recited(script, "--raw") == "A😀\n"
    assert recited(script, "--raw", "-n", 3) == "A\n"
    assert recited(script[:3] + ids_of("B<|user|>"), "--raw") == "A\ufffdB\n"


def test_padding_is_not_drawn_even_when_it_is_best(recited, device):
    assert recited([1010], "--raw", "--temp", 0, "-n", 2, device=device) == "!!\n"  # id 0


def test_reasoning_is_marked_off(recited, ids_of):
    script = ids_of("AB</think>CD<|user|>")
    assert recited(script) == "<think>AB</think>\nCD\n"
    assert recited(script, "-n", 1) == "<think>A</think>\n"


def test_a_terminal_gets_dim_reasoning_and_none_of_the_models_controls(
    sluice, reciter, ids_of, open_terminal
):
    ours, theirs = open_terminal()
    sluice("run", "-m", reciter(ids_of("A</think>B\x1b\x9b\rC<|user|>")), "-p", "?", stdout=theirs)
    os.close(theirs)
    shown = b""
    while not shown.endswith(b"C\r\n"):
        shown += os.read(ours, 100)
    os.close(ours)
    assert shown == b"\x1b[2mA\x1b[0m\r\nBC\r\n"


def test_a_long_prompt_shows_a_bar_and_can_be_interrupted(sluice_path, tiny, open_terminal):
    ours, theirs = open_terminal()
    command = [sluice_path, "run", "-m", tiny, "--raw", "-p", "1" * 30000, "--device", "cpu", "-t", "1"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        while not re.search(rb"\[#*-+\] \d+ of 30000 tokens", shown):
            shown += os.read(ours, 1000)
        process.terminate()
        assert process.communicate(timeout=60)[0].strip() == b"" and process.returncode == 1
    os.close(ours)


def test_a_reply_is_cut_to_the_context(sluice, reciter, ids_of):
    done = sluice("run", "-m", reciter(ids_of("ABCDEF")), "--raw", "-p", "??", "-c", 6, "-n", 32000)
    assert done.stdout == "ABCD\n" and "end of the context" in done.stderr


@pytest.fixture
def talking(sluice_path, reciter, ids_of):
    """A process that has begun an endless reply."""
    command = [sluice_path, "run", "-m", reciter(ids_of("A")), "--raw", "-p", "?", "--device", "cpu"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout.read(4) == b"AAAA"
        yield process
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_reply_cleanly(talking, number):
    talking.send_signal(number)
    output, log = talking.communicate(timeout=60)
    assert talking.returncode == 1 and output.endswith(b"\n")
    assert b"tok/s" in log and log.endswith(b"interrupted\n")


def test_a_closed_pipe_ends_the_reply_quietly(talking):
    talking.stdout.close()
    assert talking.wait(timeout=60) == 0
    assert b"pipe" not in talking.stderr.read()


@pytest.mark.parametrize("place", ["models", "share/sluice"])
def test_the_demo_model_is_found_from_the_program(sluice_path, tiny, tmp_path, place):
    (tmp_path / "bin").mkdir()
    (tmp_path / "link").symlink_to(shutil.copy(sluice_path, tmp_path / "bin"))

    def run():
        return subprocess.run(
            [tmp_path / "link", "run", "-p", "a", "-n", "2"], capture_output=True, check=False
        )

    missing = run()
    assert missing.returncode == 1 and b"-m" in missing.stderr and b"demo.gguf" in missing.stderr
    (tmp_path / place).mkdir(parents=True)
    shutil.copy(tiny, tmp_path / place / "demo.gguf")
    found = run()
    assert found.returncode == 0 and found.stdout and b"using the demo model" in found.stderr

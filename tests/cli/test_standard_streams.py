"""What becomes of text on standard input beside -p and -f, and of standard descriptors that are closed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

HANG_SECONDS = 120


@pytest.fixture
def ids(sluice, tiny):
    return lambda *options, **more: sluice("tokenize", "-m", tiny, *options, **more).stdout


def test_every_part_reaches_the_prompt_in_order(ids, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    a.write_bytes("één\r\n".encode("utf-16"))
    b.write_text("two\n")
    assert ids("-f", a, "-p", "x", "-f", b, "-p", "y", input="end") == ids("-p", "één\nxtwo\nyend")
    assert ids("-f", "-", "-p", "x", input="first") == ids("-p", "firstx")
    assert ids("-p", "x", input="") == ids("-p", "x")
    for options in (["-p", "x"], ["-p", "x", "-f", "/dev/stdin"]):
        with b.open() as redirected:
            assert ids(*options, stdin=redirected) == ids("-p", "xtwo\n")
    with Path(os.devnull).open("w") as as_nohup_leaves_it:
        assert ids("-p", "x", stdin=as_nohup_leaves_it) == ids("-p", "x")


def test_the_parts_of_a_message_have_a_blank_line_between_them(sluice, tiny):
    command = ["run", "-m", tiny, "--device", "cpu", "-n", 8, "--temp", 0]
    joined, whole = (
        sluice(*command, "-p", "Review", input="a diff\n"),
        sluice(*command, "-p", "Review\n\na diff"),
    )
    assert joined.stdout == whole.stdout and "standard input is added" in joined.stderr
    assert re.search(r"prompt \d+ tokens", whole.stderr)[0] in joined.stderr


def test_a_pipe_that_stays_silent(sluice_path, tiny, ids):
    """The cases wait together, since each takes seconds."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | {"errors": "replace"}
    pipeline = '(read -r line; printf %s "$line") | "$0" tokenize -m "$1" -p a'

    def start(*arguments):
        return subprocess.Popen([sluice_path, *arguments, "-m", tiny], **pipes)

    run = ["run", "--device", "cpu", "-t", "1", "-p", "a", "--temp", "0"]
    with (
        start(*run, "-n", "2") as left_open,
        start(*run, "--repeat-penalty", "0.01") as too_late,  # it never ends its turn
        start("tokenize", "-p", "a", "-f", "-") as patient,
        subprocess.Popen(["sh", "-c", pipeline, sluice_path, tiny], **pipes) as in_pipeline,
    ):
        assert left_open.wait(HANG_SECONDS) == 0 and left_open.stdout.read()
        assert "left out: '-f -' waits" in left_open.stderr.read()

        assert "left out" in too_late.stderr.readline()
        said = too_late.communicate("b", timeout=HANG_SECONDS)[1]
        assert too_late.returncode == 1 and "after the prompt was made" in said

        for process in (patient, in_pipeline):
            assert "waiting for the end of standard input" in process.stderr.readline()
            assert process.communicate("b", timeout=HANG_SECONDS)[0] == ids("-p", "ab")


def closing(*descriptors):
    return {"preexec_fn": lambda: [os.close(fd) for fd in descriptors]}


@pytest.mark.parametrize("closed", [(2,), (1, 2), (0, 2), (0, 1, 2)], ids=str)
def test_no_message_lands_in_an_output_file(sluice, tiny, tmp_path, closed):
    (tmp_path / "ids").write_text("1 2 3")
    command = [
        "logits",
        "-m",
        tiny,
        "--tokens",
        tmp_path / "ids",
        "--device",
        "cpu",
        "--ssd-streaming",
        "--out",
    ]
    assert sluice(*command, tmp_path / "usual.npy").stderr
    sluice(*command, tmp_path / "closed.npy", **closing(*closed))
    assert (tmp_path / "closed.npy").read_bytes() == (tmp_path / "usual.npy").read_bytes()


def test_closed_input_is_empty_and_closed_output_is_a_failure(sluice, demo):
    assert "standard input is empty" in sluice("run", "-m", demo, status=1, **closing(0)).stderr
    assert sluice("chat", "-m", demo, "--device", "cpu", **closing(0)).stdout == ""
    assert "cannot write to standard output" in sluice("info", "-m", demo, status=1, **closing(1)).stderr

"""`sluice run --schema`."""

import json

import pytest

SCHEMA = json.dumps({"enum": [{"città": [1, True]}]}, indent=2, ensure_ascii=False)
ASK = ["-p", "What is the capital of France?", "--temp", 0, "--device", "cpu"]


@pytest.fixture
def run(sluice, demo, tmp_path):
    def with_schema(data, *options, **how):
        (tmp_path / "schema.json").write_bytes(data)
        return sluice("run", "-m", demo, *ASK, "--schema", tmp_path / "schema.json", *options, **how)

    return with_schema


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_output_is_the_json_alone(run, encoding):
    assert json.loads(run(SCHEMA.replace("\n", "\r\n").encode(encoding)).stdout) == {"città": [1, True]}


def test_the_schema_may_be_piped_and_the_prompt_raw(sluice, demo):
    done = sluice("run", "-m", demo, *ASK, "--raw", "--schema", "-", input=SCHEMA)
    assert json.loads(done.stdout) == {"città": [1, True]} and "added to the prompt" not in done.stderr


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "JSON"),
        (b'{"type":', "JSON"),
        (b"\xff", "UTF-8"),
        (b'{"items": {"not": {"const": 1}}}', '"not" at #/items'),
    ],
)
def test_a_bad_schema_is_refused_before_the_weights_load(run, data, words):
    done = run(data, "--ram", "1M", status=1)  # with which loading would fail
    assert done.stdout == "" and "schema.json" in done.stderr and words in done.stderr


def test_json_that_is_cut_is_a_failure(run):
    assert "--max-tokens" in run(SCHEMA.encode(), "--think", "off", "-n", 2, status=1).stderr
    assert "--stop" in run(SCHEMA.encode(), "--stop", "]", status=2).stderr

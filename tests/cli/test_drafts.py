"""`--draft`, and `bench` with drafts and with several users."""

import json
import re

import pytest

COUNT = ["-p", "Count to twenty.", "--seed", 4]


def drafts_of(stderr):
    """Accepted and checked, from the closing line."""
    found = re.search(r"drafts (\d+) of (\d+) accepted", stderr.splitlines()[-1])
    return tuple(map(int, found.groups())) if found else (0, 0)


@pytest.mark.parametrize("memory", [[], ["--expert-cache", "256K"]], ids=["resident", "streamed"])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_demo_models_drafts_hold_and_change_no_reply(sluice, demo, device, memory, temperature):
    run = ["run", "-m", demo, *COUNT, "-n", 60, "--temp", temperature, "--device", device]
    plain = sluice(*run, "--draft", 0)
    assert drafts_of(plain.stderr) == (0, 0)
    for depth in 1, 4, "auto":
        drafted = sluice(*run, *memory, "--cpu-experts", "off", "--draft", depth)
        assert drafted.stdout == plain.stdout
        accepted, checked = drafts_of(drafted.stderr)
        assert depth == "auto" or checked / 4 < accepted <= checked


def test_a_file_with_no_mtp_head_runs_without_it(sluice, tiny, tmp_path):
    model = tmp_path / "cut.gguf"
    model.write_bytes(tiny.read_bytes().replace(b"blk.5.", b"old.5."))
    assert json.loads(sluice("info", "-m", model, "--json").stdout)["draft_layers"] == 0
    run = ["run", "-m", model, *COUNT, "-n", 6, "--device", "cpu"]
    quiet, asked = sluice(*run), sluice(*run, "--draft", 3)
    assert asked.stdout == quiet.stdout and drafts_of(asked.stderr) == (0, 0)
    assert "no MTP head" in asked.stderr and "draft" not in quiet.stderr


@pytest.mark.parametrize("value", ["5", "-1", "many", ""])
def test_a_wrong_depth_is_wrong_usage(sluice, demo, value):
    assert "from 0 to 4" in sluice("run", "-m", demo, *COUNT, "--draft", value, status=2).stderr


def test_the_plan_counts_the_mtp_head(sluice, tiny):
    plan = ["plan", "-m", tiny, "--device", "cpu", "-c", 256]
    counted, left_out = (json.loads(sluice(*plan, "--json", *more).stdout) for more in ([], ["--draft", 0]))
    assert counted["drafts"] and not left_out["drafts"]
    for use in "dense", "experts", "attention_cache":
        assert counted["device_bytes"][use] > left_out["device_bytes"][use]
    assert "the MTP head is left out" in sluice(*plan, "--draft", 0).stdout


@pytest.mark.parametrize("memory", [[], ["--expert-cache", "1M"]], ids=["resident", "streamed"])
def test_bench_times_whole_cycles_beside_plain_steps(sluice, tiny, device, memory):
    bench = ["bench", "-m", tiny, "--device", device, "-p", 0, "-n", 6, "-d", 70, "-r", 1, "--json", *memory]
    assert "cycle_steps" not in json.loads(sluice(*bench).stdout)
    result = json.loads(sluice(*bench, "--draft", 3, "--parallel", 2).stdout)
    assert result["users"] == 2 and result["decode_tokens"] == result["plain_tokens"] == 12
    assert result["cycle_steps"] == pytest.approx(result["plain_tok_s"] / result["decode_tok_s"], rel=1e-3)
    assert result["decode_bytes_per_token"] > result["plain_bytes_per_token"]


def test_users_share_the_weights_that_a_step_reads(sluice, tiny, device):
    bench = ["bench", "-m", tiny, "--device", device, "-p", 0, "-n", 3, "-r", 1, "--json"]
    alone, together = (json.loads(sluice(*bench, "--parallel", users).stdout) for users in (1, 16))
    assert together["decode_tokens"] == 16 * alone["decode_tokens"]
    assert together["decode_bytes_per_token"] < alone["decode_bytes_per_token"] / 2
    assert "1 to 4" in sluice(*bench, "--parallel", 5, "--draft", 1, status=1).stderr

"""Streamed experts from the command line: the bits, CPU offload, the plan, the guard and diagnostics."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from model_editor import Editor
from test_logits import GOLDEN, assert_within, first_file

IDS = [(37 * i) % 251 for i in range(90)]
MIB = 1 << 20
WHOLE_GOLDEN = [name for name in GOLDEN if ":" not in name]
NO_OFFLOAD = ["--cpu-experts", "off"]


@pytest.fixture(scope="module")
def glm52(sluice, tmp_path_factory):
    path = tmp_path_factory.mktemp("glm52") / "tiny-glm52.gguf"
    sluice("synth", "--like", "tiny-glm52", "--out", path)
    return path


def plan_of(sluice, model, *options, status=0):
    return json.loads(sluice("plan", "-m", model, "--json", *options, status=status).stdout)


def smallest_cache(sluice, model):
    refusal = sluice("plan", "-m", model, "--device", "cpu", "--expert-cache", "1", status=1).stderr
    return re.search(r"--expert-cache to at least (\d+K)", refusal)[1]


@pytest.mark.parametrize(
    ("device", "chunk", "count"),
    [
        ("cpu", 1, 12),
        ("cpu", 5, 20),
        ("cpu", 20, 40),
        ("cpu", 70, 90),
        pytest.param("cuda", 5, 21, marks=pytest.mark.gpu),
        pytest.param("cuda", 70, 90, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("family", ["tiny", "glm52"])
def test_streamed_logits_are_the_resident_bits(request, sluice, logits, device, family, chunk, count):
    model = request.getfixturevalue(family)
    common = ["--device", device, "--chunk", chunk, *NO_OFFLOAD]
    resident = logits(model, IDS[:count], *common)
    least = smallest_cache(sluice, model)
    settings = [["--expert-cache", least], ["--expert-cache", "1M", "--verify-weights"]]
    if device == "cuda":
        settings += [["--expert-cache", "1M", "--unified", "8G"], ["--ssd-streaming"]]
    for options in settings:
        assert logits(model, IDS[:count], *common, *options).tobytes() == resident.tobytes(), options


def test_a_sharded_model_streams(sluice, logits, models):
    model = models / "flash-narrow" / "model-00001-of-00003.gguf"
    streamed = logits(model, IDS[:40], "--device", "cpu", "--expert-cache", smallest_cache(sluice, model))
    assert streamed.tobytes() == logits(model, IDS[:40], "--device", "cpu").tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize(("chunk", "count"), [(1, 48), (600, 640)])
def test_full_size_experts_from_disk_give_the_resident_bits(logits, wide_flash, chunk, count):
    """Copies that take as long as real ones can show a race that small ones hide."""
    common = [wide_flash, (IDS * 8)[:count], "--device", "cuda", "--chunk", chunk, *NO_OFFLOAD]
    assert np.array_equal(logits(*common, "--expert-cache", "400M", "--ram", "3G"), logits(*common))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["400M", "4G"])
def test_full_size_experts_sent_before_their_router_give_the_resident_bits(logits, wide_flash, cache):
    """200 tokens use most experts, and are too few for prefetching all."""
    common = [wide_flash, (IDS * 7)[:600], "--device", "cuda", "--chunk", 200, *NO_OFFLOAD]
    assert np.array_equal(logits(*common, "--expert-cache", cache, "--no-ssd-streaming"), logits(*common))


@pytest.mark.gpu
@pytest.mark.parametrize(("chunk", "cache"), [(1, "400M"), (4, "1G"), (20, "4G")])
def test_full_size_experts_give_those_bits_unless_the_cpu_reads_a_prompt(logits, wide_flash, chunk, cache):
    """The CPU is tried whatever its speed, but only where the cache has room for a layer's other misses."""
    common = [wide_flash, IDS[:80], "--device", "cuda", "--chunk", chunk]
    shared, resident = logits(*common, "--expert-cache", cache, "--no-ssd-streaming"), logits(*common)
    errors = np.linalg.norm(shared - resident, axis=1) / np.linalg.norm(resident, axis=1)
    assert errors.any() == (chunk == 20)
    assert np.median(errors) < 0.05


def test_a_reply_is_the_same_and_ends_with_hit_rates(sluice, tiny, device):
    run = ["run", "-m", tiny, "-p", "hello", "-n", 8, "--temp", 0, "--device", device, *NO_OFFLOAD]
    resident, streamed = sluice(*run), sluice(*run, "--expert-cache", "1M")
    assert streamed.stdout == resident.stdout and "experts" not in resident.stderr
    closing = streamed.stderr.splitlines()[-1]
    assert "tok/s" in closing and closing.endswith("% on disk")
    assert sum(map(float, re.findall(r"([\d.]+)% [io]n", closing))) == pytest.approx(100, abs=0.2)


def test_trace_gives_each_layers_stages_and_tiers(sluice, tiny, device):
    run = ["run", "-m", tiny, "-p", "hi", "-n", 2, "--temp", 0, "--device", device, *NO_OFFLOAD]
    traced = sluice(*run, "--trace", "--expert-cache", "1M")
    assert traced.stdout == sluice(*run).stdout
    last_step = traced.stderr.split("trace: decode step")[-1]
    pattern = (
        r"layer +(\d) +routed experts +[\d.]+ ms +[\d.]+ MB .*; (\d) there, (\d) from RAM .*, (\d) from disk"
    )
    found = [(int(layer), sum(map(int, tiers))) for layer, *tiers in re.findall(pattern, last_step)]
    assert found == [(1, 2), (2, 2), (3, 2), (4, 2)]


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def card(request, sluice, build_dir):
    """Like `sluice`, on a GPU with memory of its own."""
    path = build_dir / "tests" / "sluice-emulated"
    if request.param == "emulated" and not path.is_file():
        pytest.skip(f"needs {path}, which `make test` builds")
    program = {"executable": path} if request.param == "emulated" else {}
    return lambda *args: sluice(*args, "--device", "cuda", **program)


def logits_with_offload(sluice, card, model, tokens, out, chunk):
    """Verifying fixes the CPU's share at half, so no clock decides whether it runs."""
    streaming = ["--expert-cache", smallest_cache(sluice, model), "--no-ssd-streaming"]
    options = [*streaming, "--verify-weights", "--trace", "--chunk", chunk]
    trace = card("logits", "-m", model, "--tokens", tokens, "--out", out, *options).stderr
    assert sum(map(int, re.findall(r"(\d+) by the CPU", trace))) > 10


@pytest.mark.parametrize(
    ("name", "chunk"), [("flash-iq", 1), ("flash-narrow", 3), ("dsa-narrow", 2), ("deepseek-mxfp4", 7)]
)
def test_decode_with_cpu_offload_gives_the_resident_bits(sluice, card, models, tmp_path, name, chunk):
    case, out = models / name, tmp_path / "logits.npy"
    logits_with_offload(sluice, card, first_file(case), case / "tokens.txt", out, chunk)
    assert_within(np.load(case / "logits.npy"), np.load(out), "fast")
    resident = tmp_path / "resident.npy"
    card(
        "logits", "-m", first_file(case), "--tokens", case / "tokens.txt", "--out", resident, "--chunk", chunk
    )
    assert out.read_bytes() == resident.read_bytes()


@pytest.mark.parametrize(
    ("card", "name", "chunk"),
    [
        ("emulated", "flash-iq-shards", 20),
        ("emulated", "glm52", 16),
        pytest.param("real", "flash-iq-shards", 20, marks=pytest.mark.gpu),
        pytest.param("real", "glm52", 16, marks=pytest.mark.gpu),
        *(pytest.param("real", name, 1, marks=pytest.mark.gpu) for name in WHOLE_GOLDEN),
    ],
    indirect=["card"],
)
def test_golden_cases_pass_with_cpu_offload(sluice, card, shared, tmp_path, name, chunk):
    case, out = shared / "golden" / name, tmp_path / "logits.npy"
    logits_with_offload(sluice, card, first_file(case), case / "tokens.txt", out, chunk)
    command = [sys.executable, case.parent / "compare.py", case, out, "--tolerance", "fast"]
    verdict = subprocess.run(command, capture_output=True, text=True, check=False)
    assert verdict.returncode == 0, verdict.stdout + verdict.stderr


def test_the_closing_line_gives_the_cpus_share(sluice, card, tiny):
    run = ["run", "-m", tiny, "--raw", "-p", "hi", "-n", 4, "--temp", 0, "--verify-weights"]
    run += ["--expert-cache", smallest_cache(sluice, tiny), "--no-ssd-streaming"]
    in_ram, by_cpu = re.search(r"([\d.]+)% in RAM \(([\d.]+)% by the CPU\)", card(*run).stderr).groups()
    assert 0 < float(by_cpu) <= float(in_ram)
    assert "by the CPU" not in card(*run, *NO_OFFLOAD).stderr


def test_the_plan_counts_on_the_cpu_only_where_experts_lie_in_ram(sluice, tiny):
    pc = ["--vram", "8G", "--ram", "8G", "--expert-cache", "1M"]
    shared, alone = (plan_of(sluice, tiny, *pc, *more)["expected"] for more in ([], NO_OFFLOAD))
    assert shared["cpu_gb_s"] == 25 and "cpu_gb_s" not in alone
    for speed in ("decode_tok_s", "uniform_decode_tok_s"):
        assert alone[speed] < shared[speed] < 2 * alone[speed]
    assert shared["prefill_tok_s"] == alone["prefill_tok_s"]
    assert "CPU offload computes experts in RAM at 25 GB/s" in sluice("plan", "-m", tiny, *pc).stdout
    for other in (["--unified", "8G", "--expert-cache", "1M"], ["--vram", "8G"]):
        assert "cpu_gb_s" not in plan_of(sluice, tiny, *other)["expected"]


def test_the_plan_adds_up_and_reads_no_weights(sluice, tiny, tmp_path):
    plan = plan_of(sluice, tiny, "--device", "cpu", "-c", 256, "--expert-cache", "1M")
    for side in ("device_bytes", "host_bytes"):
        assert sum(v for k, v in plan[side].items() if k != "total") == plan[side]["total"]
    assert plan["fits"] and plan["streamed"] and plan["total_bytes"] <= plan["available_bytes"]
    assert plan["experts"]["device"] + plan["experts"]["disk"] == plan["experts"]["all"] == 5 * 8
    assert 0 < plan["expected"]["uniform_decode_tok_s"] < plan["expected"]["decode_tok_s"]
    assert "routed experts" in sluice("plan", "-m", tiny, "--device", "cpu").stdout


def test_plans_for_other_machines(sluice, tiny):
    spark = plan_of(sluice, tiny, "--unified", "121G")
    assert (spark["device"], spark["imagined"], spark["unified"]) == ("cuda", True, True)
    assert spark["available_bytes"] == 115 << 30
    serving = plan_of(sluice, tiny, "--unified", "121G", "--prefix-cache")
    host = serving["host_bytes"]
    assert host["prefix_cache"] > 0 and host["server"] > 0 and host.pop("total") == sum(host.values())
    assert serving["total_bytes"] == serving["device_bytes"]["total"] + sum(host.values())
    small = plan_of(sluice, tiny, "--unified", "1G", status=1)
    assert not small["fits"] and "raise --unified" in small["error"]


@pytest.mark.parametrize(
    "options, remedy",
    [
        (["--ram", "100M"], "raise --ram"),
        (["--expert-cache", "1M", "--no-ssd-streaming", "--unified", "8G"], "drop --no-ssd-streaming"),
    ],
    ids=["ram", "no-streaming"],
)
def test_the_guard_gives_the_numbers_and_the_option(sluice, tiny, options, remedy):
    done = sluice("run", "-m", tiny, "-p", "a", "--device", "cpu", *options, status=1)
    assert re.search(r"needs? [\d.]+ GiB.* [\d.]+ GiB is available", done.stderr) and remedy in done.stderr
    assert done.stdout == ""


def test_contradictions_are_wrong_usage(sluice, tiny):
    assert "above 0" in sluice("plan", "-m", tiny, "--vram", "0", status=2).stderr
    assert "not both" in sluice("plan", "-m", tiny, "--ssd-streaming", "--no-ssd-streaming", status=2).stderr


def test_peak_memory_is_inside_the_plan_at_full_context(sluice, tiny, tmp_path):
    """The experts are 768 MiB of zeros, which overlap in a hole at the end of the file."""
    experts, editor = 256, Editor(tiny)
    editor.set_number(".expert_count", experts)
    for name, shape in editor.shapes.items():
        if "_exps" in name or "ffn_gate_inp" in name or "exp_probs_b" in name:
            editor.set_shape(name, *shape[:-1], experts).set_values(name, np.zeros(0))
    model = editor.save(tmp_path / "wide.gguf")
    os.truncate(model, 100 * MIB)
    done = sluice(
        "bench", "-m", model, "--device", "cpu", "--ram", "400M", "-p", 96, "-n", 96, "-r", 1, "--json"
    )
    result = json.loads(done.stdout)
    assert result["context"] == 96 and result["decode_experts"]["disk_reads"] > 0
    planned = result["planned_bytes"] + result["planned_host_bytes"]
    assert 200 * MIB < result["peak_host_bytes"] <= planned <= 400 * MIB


def test_peak_memory_leaves_out_the_program_that_started_it(sluice, tiny):
    ballast = np.ones(300 * MIB, np.uint8)
    done = sluice("bench", "-m", tiny, "--device", "cpu", "-p", 4, "-n", 4, "-r", 1, "--json")
    assert MIB < json.loads(done.stdout)["peak_host_bytes"] < ballast.size / 2


@pytest.mark.gpu
def test_the_driver_reports_no_more_than_the_plan_at_full_context(sluice, tmp_path):
    """Nothing is freed before the end, so the last figure is the peak. It needs the card to itself."""
    model = tmp_path / "flash.gguf"
    sluice("synth", "--like", "GLM-5.3-Flash-UD-Q2_K_XL", "--layers", 6, "--fold", 1, "--out", model)
    try:
        options = ["--device", "cuda", "--vram", "6G", "-d", 8192 - 600, "-p", "40,600", "-n", 600, "-r", 1]
        result = json.loads(sluice("bench", "-m", model, *options, "--json").stdout)
    finally:
        model.unlink()
    assert result["streamed"] and result["context"] == 8192
    assert result["planned_bytes"] <= result["gpu_used_bytes"] <= 6 << 30


def test_bench_counts_each_tier(sluice, tiny, device, tmp_path):
    bench = ["bench", "-m", tiny, "--device", device, "--expert-cache", "1M", "-r", 2, "--json"]
    result = json.loads(sluice(*bench, "--unified", "8G", "-p", 64, "-n", 10).stdout)
    assert result["streamed"] and result["disk_gb_s"] > 0 and result["link_gb_s"] > 0
    for kind, experts in [("prefill", 2 * 32), ("decode", 2 * 10 * 4 * 2)]:
        counts = result[f"{kind}_experts"]
        assert counts["device_hits"] + counts["disk_reads"] == experts and counts["disk_reads"] > 0
        # The kernel counts nothing for a file in RAM, and a buffered read may find its pages cached.
        if counts["storage_read_bytes"] and "O_DIRECT" in result["disk_method"]:
            assert counts["storage_read_bytes"] == pytest.approx(counts["disk_bytes"], rel=0.1)


# Without O_DIRECT, threads read the experts. Their first reads, which are the trial's, are slow.
BUSY_AT_FIRST = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t pread(int fd, void *to, size_t bytes, off_t offset) {
    static _Atomic int reads;
    if (fcntl(fd, F_GETFL) & O_DIRECT) return -1;
    if (gettid() != getpid() && reads++ < 2 * 48 * 3) usleep(20000);
    return syscall(SYS_pread64, fd, to, bytes, offset);
}
"""


def test_a_disk_that_is_busy_at_first_does_not_lower_the_floor(sluice, tiny, preload):
    preload(BUSY_AT_FIRST)
    bench = ["bench", "-m", tiny, "--device", "cpu", "--expert-cache", "1M", "-p", 64, "-n", 0, "-r", 1]
    result = json.loads(sluice(*bench, "--json").stdout)
    counts = result["prefill_experts"]
    assert result["disk_method"] == "buffered reads on threads"
    seconds = {
        "disk": counts["disk_seconds"],
        "link": counts["disk_bytes"] / result["link_gb_s"] / 1e9,
        "memory": 64 * result["prefill_bytes_per_token"] / result["memory_gb_s"] / 1e9,
    }
    assert 0 < seconds["disk"] <= 64 / result["prefill_tok_s"]
    assert 64 / result["prefill_floor_tok_s"] <= 1.001 * max(seconds.values())


def test_bench_warms_on_the_start_of_a_trace_and_times_the_rest(sluice, tiny, tmp_path):
    def misses(steps, warm):
        trace = np.zeros((len(steps), 4, 75, 8), np.uint8)
        trace[:, 0, :, :2] = np.array(steps)[:, None, :]
        trace.tofile(tmp_path / "routes")
        bench = ["bench", "-m", tiny, "--device", "cpu", "--expert-cache", "1M", "-p", 0, "-n", 1, "-r", 1]
        done = sluice(*bench, "--routes", tmp_path / "routes", "--warm", warm, "--json")
        return json.loads(done.stdout)["decode_experts"]["disk_reads"]

    # Two steps after the warming ones are the timing's own warm-up.
    assert misses([(6, 7)] * 20 + [(6, 7), (6, 7), (6, 7)], 20) == 0
    assert misses([(6, 7)] * 20 + [(6, 7), (6, 7), (4, 5)], 20) == 8


def test_check_passes_each_kind_of_layer(sluice, tiny, glm52, device):
    for model in (tiny, glm52):
        report = sluice("check", "-m", model, "--device", device).stdout
        assert len(re.findall(r"identical +ok", report)) == 5 and "verdict  PASS" in report


def test_check_fails_a_layer_that_computes_nans(sluice, tiny, tmp_path):
    editor, name = Editor(tiny), "blk.2.ffn_norm.weight"
    editor.set_values(name, editor.zeros(name) + np.nan)
    done = sluice("check", "-m", editor.save(tmp_path / "nan.gguf"), "--device", "cpu", status=1)
    assert "verdict  FAIL: checking layer 2" in done.stdout

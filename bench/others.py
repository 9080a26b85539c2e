"""Runs the measuring programs other than sluice: llama.cpp's benchmark, and the timer of our operations."""

import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from catalog import PEER_OPTIONS, Run
from report import Json


def output_of(program: Path, arguments: Sequence[str]) -> str:
    done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if done.returncode != 0:
        raise ValueError(f"{program.name} {arguments[0]} ended with status {done.returncode}")
    return done.stdout


def listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def measure_peer(llama_bench: Path, run: Run, file: str, repeats: int) -> Json:
    """The same work as `run`, at its `peer_depths`. llama.cpp's own router picks the experts."""
    work = ["-p", listed(run.prefill), "-n", str(run.decode), "-d", listed(run.peer_depths)]
    arguments = [*PEER_OPTIONS, *work, "-r", str(repeats), "-o", "json"]
    output = output_of(llama_bench, ["-m", file, *arguments])
    try:
        rows = json.loads(output)
        return {
            "build": f"{rows[0]['build_commit']} ({rows[0]['backends']})",
            "command": shlex.join(["llama-bench", "-m", "MODEL", *arguments]),
            "figures": [
                {"prefill": row["n_prompt"], "depth": row["n_depth"], "tok_s": row["avg_ts"]} for row in rows
            ],
        }
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{llama_bench.name} did not print llama-bench's JSON: {error!r}") from error


FORMAT_ARGUMENTS = ("--time", "experts/type/")
FORMAT_LINE = re.compile(r"^experts/type/(\w+)\+\S+/(decode|prefill)\d+ +\S+ +(\S+) +(\S+)$", re.MULTILINE)


def measure_formats(ops: Path) -> tuple[str, Json]:
    """The card's name; and for experts in each block format, GB/s in decode and TFLOP/s in prefill."""
    output = output_of(ops, FORMAT_ARGUMENTS)
    formats: Json = {}
    for name, kind, gb_s, tflop_s in FORMAT_LINE.findall(output):
        speed = {"decode_gb_s": float(gb_s)} if kind == "decode" else {"prefill_tflop_s": float(tflop_s)}
        formats.setdefault(name, {}).update(speed)
    card = re.match(r"Testing (.+)", output)
    if not card or not formats or any(len(speeds) != 2 for speeds in formats.values()):
        raise ValueError(f"{ops.name} did not time every format in decode and in prefill")
    return card[1], formats

#!/usr/bin/env python3
"""Times `--device cpu` beside llama.cpp, on the first layers of GLM-5.2 IQ2_XXS with random weights.

    bench/cpu_peer.py --llama-bench PATH --folder /var/tmp

The two programs take turns on one file, with the same threads. Six layers need 14 GiB of disk and of RAM.
llama.cpp's router chooses for itself. Sluice's routing is uniform, which is the worst case for the caches.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

REPO = Path(__file__).resolve().parent.parent
Speeds = dict[str, float]  # in tok/s, by the kind of work


def output_of(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout or "null")


def shared_arguments(options: argparse.Namespace, model: Path) -> list[object]:
    return ["-m", model, "-t", options.threads, "-p", options.prefill, "-n", options.decode, "-r", 1]


def time_ours(options: argparse.Namespace, model: Path) -> Speeds:
    result = output_of(
        options.sluice, "bench", *shared_arguments(options, model), "--device", "cpu", "--json"
    )
    if result["streamed"]:
        raise SystemExit("the model does not fit in RAM: use fewer --layers")
    return {kind: result[f"{kind}_tok_s"] for kind in ("decode", "prefill")}


def time_theirs(options: argparse.Namespace, model: Path) -> Speeds:
    rows = output_of(options.llama_bench, *shared_arguments(options, model), "-o", "json", *options.flags)
    return {"decode" if row["n_gen"] else "prefill": row["avg_ts"] for row in rows}


def describe(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):.2f} ({min(speeds):.2f} to {max(speeds):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True, help="for the model")
    parser.add_argument("--sluice", type=Path, default=REPO / "build" / "sluice")
    parser.add_argument("--layers", type=int, default=6, help="of which three are dense (6)")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--decode", type=int, default=32)
    parser.add_argument("--prefill", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("flags", nargs="*", help="after --, more options for llama-bench")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="sluice-peer-", dir=options.folder) as folder:
        model = Path(folder) / "model.gguf"
        output_of(
            options.sluice, "synth", "--like", "GLM-5.2-IQ2_XXS", "--layers", options.layers, "--out", model
        )
        rounds = [(time_ours(options, model), time_theirs(options, model)) for _ in range(options.rounds)]
    print("| In tok/s | Sluice | llama.cpp | Ratio |\n| --- | --: | --: | --: |")
    for kind in ("decode", "prefill"):
        ours, theirs = ([side[kind] for side in sides] for sides in zip(*rounds, strict=True))
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {kind} | {describe(ours)} | {describe(theirs)} | {ratio:.2f} |")


if __name__ == "__main__":
    main()

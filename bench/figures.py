#!/usr/bin/env python3
"""Reproduces the published speeds, and makes their tables and chart.

    bench/figures.py run --folder /var/tmp --ram-folder /dev/shm [--routes TRACE] [NAME...]
    bench/figures.py tables
    bench/figures.py chart

Each model is written with random weights, measured and deleted. A result replaces the earlier one of the
same run on the same card, and is saved at once, so an interrupted series keeps what it finished.
"""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from datetime import datetime, timezone
from itertools import groupby
from pathlib import Path

from catalog import RUNS, TRACE_WARM_STEPS, TRIALS, Model, Run, resident_flash
from report import Json, chart, figures_of, speed, tables

REPO = Path(__file__).resolve().parent.parent
FORMAT = 1


def say(message: str) -> None:
    print(f"figures: {message}", file=sys.stderr, flush=True)


# ---- The results file


def load(path: Path) -> list[Json]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} is not a results file of format {FORMAT}")
    return list(stored["runs"])


def store(path: Path, entries: Sequence[Json]) -> None:
    """Merges `entries` into the file. Of two results for one card and run, the later measured stays."""
    known = load(path) if path.exists() else []
    latest = {(e["card"], e["run"]): e for e in sorted([*known, *entries], key=lambda e: e["time"])}
    order = {run.name: i for i, run in enumerate(RUNS)}
    runs = sorted(latest.values(), key=lambda e: (e["card"], order.get(e["run"], len(order)), e["run"]))
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps({"format": FORMAT, "runs": runs}, indent=1) + "\n", encoding="utf-8")
    partial.replace(path)


# ---- Measuring


def synth_arguments(model: Model, file: str) -> list[str]:
    arguments = ["synth", "--like", model.like, "--out", file]
    arguments += ["--layers", str(model.layers)] if model.layers else []
    arguments += ["--fold", str(model.fold)] if model.fold else []
    return arguments


def bench_arguments(run: Run, options: argparse.Namespace, file: str, trace: str) -> list[str]:
    arguments = ["bench", "-m", file, "--device", options.device, *(run.budgets or ()), *run.options]
    arguments += ["-p", ",".join(map(str, run.prefill)), "-n", str(run.decode)]
    arguments += ["-d", ",".join(map(str, run.depths)), "-r", str(options.repeats or run.repeats)]
    arguments += ["--routes", trace, "--warm", str(TRACE_WARM_STEPS)] if run.traced else []
    return [*arguments, "--profile", "--json"]


def call(options: argparse.Namespace, arguments: Sequence[str]) -> str:
    done = subprocess.run([options.sluice, *arguments], stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if done.returncode != 0:
        raise ValueError(f"sluice {arguments[0]} ended with status {done.returncode}")
    return done.stdout


def check_placement(run: Run, outcome: Json) -> None:
    if outcome["streamed"] and run.budgets is None:
        raise ValueError(
            f"it does not fit in {outcome['device_name']}; --flash-layers measures a part of Flash"
        )
    if not outcome["streamed"] and run.budgets is not None:
        raise ValueError(f"it fits in {outcome['device_name']}, so nothing was streamed")


def measure(run: Run, options: argparse.Namespace, file: str) -> Json:
    if run.budgets is None:  # learn that it would stream before waiting for it to do so
        context = str(max(run.depths) + max(*run.prefill, run.decode))
        plan = ["plan", "-m", file, "--device", options.device, "-c", context, *run.options, "--json"]
        check_placement(run, json.loads(call(options, plan)))
    outcome = json.loads(call(options, bench_arguments(run, options, file, str(options.routes))))
    check_placement(run, outcome)
    commands = synth_arguments(run.model, "MODEL"), bench_arguments(run, options, "MODEL", "TRACE")
    return {
        "run": run.name,
        "title": run.title,
        "card": outcome["device_name"],
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "version": call(options, ["--version"]).strip(),
        "commands": [shlex.join(["sluice", *arguments]) for arguments in commands],
        "bench": outcome,
    }


def measure_model(model: Model, runs: Sequence[Run], options: argparse.Namespace) -> list[str]:
    """Returns the names of the runs that failed."""
    parent = options.folder if model.on_disk else options.ram_folder or options.folder
    with tempfile.TemporaryDirectory(prefix="sluice-figures-", dir=parent) as folder:
        file = str(Path(folder) / "model.gguf")
        try:
            call(options, synth_arguments(model, file))
        except ValueError as error:
            say(f"cannot write {model.like} in {parent}: {error}")
            return [run.name for run in runs]
        failed = []
        for run in runs:
            say(f"measuring {run.name}")
            try:
                entry = measure(run, options, file)
            except ValueError as error:
                say(f"{run.name}: {error}")
                failed.append(run.name)
                continue
            store(options.results, [entry])
            for figure in figures_of([entry]):
                print(f"{run.name}, {figure.work}: {speed(figure['tok_s'])} tok/s", flush=True)
        return failed


def choose_runs(options: argparse.Namespace) -> list[Run]:
    known = {run.name: run for run in (*RUNS, *TRIALS)}
    if unknown := [name for name in options.names if name not in known]:
        raise ValueError(f"there is no run called {unknown[0]}; choose from {', '.join(known)}")
    runs = [known[name] for name in options.names]
    if layers := options.flash_layers:
        runs.append(resident_flash(f"flash-{layers}-layers", f"Flash, {layers} layers", layers))
    runs = runs or list(RUNS)
    if not options.routes and (traced := [run.name for run in runs if run.traced]):
        say(f"skipping {', '.join(traced)}: no trace was given with --routes")
        runs = [run for run in runs if not run.traced]
    if not runs:
        raise ValueError("nothing is left to run")
    return runs


# ---- Subcommands


def run_command(options: argparse.Namespace) -> None:
    runs = choose_runs(options)
    for path in (options.sluice, options.folder, options.ram_folder, options.routes, options.results.parent):
        if path and not path.exists():
            raise ValueError(f"{path} does not exist")
    if options.results.exists():
        load(options.results)  # a damaged file is better found before the measuring than after
    options.sluice = options.sluice.resolve()
    failed = []
    for model, sharing in groupby(runs, key=lambda run: run.model):
        failed += measure_model(model, list(sharing), options)
    if failed:
        raise ValueError(f"these runs failed: {', '.join(failed)}")


def merge_command(options: argparse.Namespace) -> None:
    store(options.results, load(options.file))


def tables_command(options: argparse.Namespace) -> None:
    print(tables(load(options.results), options.stages))


def chart_command(options: argparse.Namespace) -> None:
    options.out.write_text(chart(load(options.results)), encoding="utf-8")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        default = REPO / "bench" / "results.json"
        sub.add_argument("--results", type=Path, default=default, help="by default, bench/results.json")
        return sub

    sub = command("run", "measure, and add to the results")
    sub.set_defaults(action=run_command)
    names = ", ".join(run.name for run in RUNS)
    sub.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {names}. A trial: tiny")
    sub.add_argument("--folder", type=Path, required=True, help="for models, on the disk to be measured")
    sub.add_argument("--ram-folder", type=Path, help="a quicker one, for models that are only read to load")
    sub.add_argument("--routes", type=Path, help="a routing trace; without one, its runs are skipped")
    sub.add_argument(
        "--flash-layers", type=positive, metavar="N", help="run Flash's first N layers, resident"
    )
    sub.add_argument("--repeats", type=positive, metavar="N", help="by default 5, or 3 from disk")
    sub.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    sub.add_argument("--sluice", type=Path, default=REPO / "build" / "sluice", help="the program")

    sub = command("merge", "add another machine's results")
    sub.set_defaults(action=merge_command)
    sub.add_argument("file", type=Path)

    sub = command("tables", "print the results as Markdown")
    sub.set_defaults(action=tables_command)
    sub.add_argument("--stages", nargs="+", default=[], metavar="NAME", help="add these runs' profiles")

    sub = command("chart", "draw the results beside llama.cpp's")
    sub.set_defaults(action=chart_command)
    sub.add_argument(
        "--out", type=Path, default=REPO / "docs" / "speed.svg", help="by default, docs/speed.svg"
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the model is deleted then too
    try:
        options.action(options)
    except (OSError, ValueError, KeyboardInterrupt) as error:
        say(str(error) or "interrupted")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

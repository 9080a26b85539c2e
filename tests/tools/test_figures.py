"""bench/figures.py, from a tiny model on the CPU to tables and a chart."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def figures(repo, results):
    def run(*arguments, status=0):
        command = [sys.executable, repo / "bench" / "figures.py", *arguments, "--results", results]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
        assert done.returncode == status, done.stderr
        return done

    return run


def printer(path, output):
    """A stand-in for a program that takes minutes, or a GPU."""
    path.write_text(f"#!/bin/sh\ncat <<'END'\n{output}\nEND\n")
    path.chmod(0o755)
    return path


def test_measures_merges_and_reports(figures, results, sluice_path, tmp_path):
    other, picture, folder = (tmp_path / name for name in ("b.json", "c.svg", "models"))
    folder.mkdir()

    run = ("run", "--sluice", sluice_path, "--device", "cpu", "--folder", folder)
    assert "skipping glm52-unified" in figures(*run, "tiny", "tiny-streamed", "glm52-unified").stderr
    assert "no run called huge" in figures(*run, "huge", status=1).stderr
    figures(*run, "tiny", "tiny-drafts")
    assert not list(folder.iterdir())
    stored = json.loads(results.read_text())
    assert [entry["run"] for entry in stored["runs"]] == ["tiny", "tiny-drafts", "tiny-streamed"]
    assert str(tmp_path) not in results.read_text()

    tables = figures("tables", "--stages", "tiny").stdout
    assert tables.count("| Tiny Flash | decode at depth 32 |") == 1
    assert "### Streamed" in tables and "### Stages: Tiny Flash, prefill 17" in tables
    assert "### Drafts" in tables and tables.count("| Tiny Flash, 2 users, 2 drafts |") == 1
    assert "llama.cpp" not in tables

    def bars():
        figures("chart", "--out", picture)
        return [float(bar.get("width")) for bar in ElementTree.parse(picture).findall("{*}rect")][-2:]

    def pretend(card, **more):
        entry = stored["runs"][0] | {"run": "flash", "card": card, **more}
        entry["bench"] = entry["bench"] | {"results": [entry["bench"] | {"decode_tok_s": 141.4}]}
        other.write_text(json.dumps(stored | {"runs": [entry]}))
        figures("merge", other)

    pretend("NVIDIA GH200")
    assert "H200" in figures("chart", "--out", picture, status=1).stderr
    assert not picture.exists()
    pretend("NVIDIA H200")
    assert len(json.loads(results.read_text())["runs"]) == 5
    assert figures("tables").stdout.count("| 141 | 70.7 | 2.00 |") == 1
    ours, theirs = bars()
    assert ours == 2 * theirs

    same_run = {"build": "b", "command": "c", "figures": [{"prefill": 0, "depth": 0, "tok_s": 141.4}]}
    pretend("NVIDIA H200", peer=same_run)
    tables = figures("tables").stdout
    assert "| decode | 141 | 141 | 1.00 |" in tables and "| 141 | 70.7 |" not in tables
    ours, theirs = bars()
    assert ours == theirs


def test_the_peer_takes_a_turn_and_its_failure_loses_nothing(figures, results, sluice_path, tmp_path):
    run = ("run", "--sluice", sluice_path, "--device", "cpu", "--folder", tmp_path, "tiny", "--llama-bench")
    assert "did not print" in figures(*run, printer(tmp_path / "peer", "[]"), status=1).stderr
    assert "| Tiny Flash | decode |" in figures("tables").stdout

    build = {"build_commit": "7abcdef", "backends": "CPU", "n_depth": 0}
    rows = [build | {"n_prompt": 32, "avg_ts": 4.25}, build | {"n_prompt": 0, "avg_ts": 1.5}]
    figures(*run, printer(tmp_path / "peer", json.dumps(rows)))
    beside = figures("tables").stdout.partition("on the same file")[2].partition("###")[0]
    cells = [line.split(" | ") for line in beside.splitlines() if line.startswith(("| decode", "| prefill"))]
    assert [(work, theirs) for work, _, theirs, _ in cells] == [
        ("| decode", "1.50"),
        ("| prefill 32", "4.25"),
    ]
    assert "-p 17,32 -n 2 -d 0 -r 1" in beside and str(tmp_path) not in results.read_text()


def test_formats_are_kept_for_each_build(figures, tmp_path):
    lines = [
        "Testing NVIDIA H200",
        "experts/type/Q8_0+Q8_0/2048x4096/decode1           70.0     3000     6.00",
        "experts/type/Q8_0+Q8_0/2048x4096/prefill448       300.0     1400   310.00",
        "experts/type/IQ2_XS+IQ2_XS/2048x4096/decode1       40.0     1500     9.00",
        "experts/type/IQ2_XS+IQ2_XS/2048x4096/prefill448   300.0      400   290.00",
    ]
    ops = tmp_path / "ops"
    assert "every format" in figures("formats", "--ops", printer(ops, "\n".join(lines[:-1])), status=1).stderr
    figures("formats", "--ops", printer(ops, "\n".join(lines)))
    figures("formats", "--ops", ops, "--portable")
    tables = figures("tables").stdout
    assert tables.count("| IQ2_XS | 1,500 | 50% | 290 |") == 2
    assert "### Experts by format\n" in tables and "### Experts by format, portable kernels\n" in tables

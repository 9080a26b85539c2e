"""bench/figures.py, from a tiny model on the CPU to tables and a chart."""

import json
import subprocess
import sys
from xml.etree import ElementTree


def test_measures_merges_and_reports(repo, sluice_path, tmp_path):
    results, other, picture, folder = (tmp_path / name for name in ("a.json", "b.json", "c.svg", "models"))
    folder.mkdir()

    def figures(*arguments, status=0):
        command = [sys.executable, repo / "bench" / "figures.py", *arguments, "--results", results]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
        assert done.returncode == status, done.stderr
        return done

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

    def pretend(card):
        entry = stored["runs"][0] | {"run": "flash", "card": card}
        entry["bench"] = entry["bench"] | {"results": [entry["bench"] | {"decode_tok_s": 141.4}]}
        other.write_text(json.dumps(stored | {"runs": [entry]}))
        figures("merge", other)

    pretend("NVIDIA GH200")
    assert "H200" in figures("chart", "--out", picture, status=1).stderr
    assert not picture.exists()
    pretend("NVIDIA H200")
    assert len(json.loads(results.read_text())["runs"]) == 5
    assert figures("tables").stdout.count("| 141 | 70.7 | 2.00 |") == 1
    figures("chart", "--out", picture)
    *_, ours, theirs = (float(bar.get("width")) for bar in ElementTree.parse(picture).findall("{*}rect"))
    assert ours == 2 * theirs

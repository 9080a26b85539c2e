"""Ten times the input takes about ten times the instructions. Valgrind counts them, so no clock matters."""

import re
import shutil
import subprocess

import pytest

PERCENT = 1  # of the usual size: counting is slow
# Beyond ten, there is room for longer numbers in the larger input, and for the logarithm of a heap or a sort.
MOST_GROWTH = 14


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_work_grows_in_step_with_the_input(build_dir, tmp_path):
    counts = tmp_path / "counts"
    done = subprocess.run(
        [
            *("valgrind", "--tool=callgrind", f"--callgrind-out-file={counts}"),
            *("--toggle-collect=measured_work", "--dump-after=measured_work"),
            *(build_dir / "tests" / "fuzz" / "scaling", str(PERCENT)),
        ],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr

    def instructions(run):
        return int(re.search(r"^totals: (\d+)", counts.with_suffix(f".{run}").read_text(), re.MULTILINE)[1])

    names = [line.split()[0] for line in done.stdout.splitlines()[1:]]
    growth = {name: instructions(2 * i + 2) / instructions(2 * i + 1) for i, name in enumerate(names)}
    print({name: round(ratio, 1) for name, ratio in growth.items()})
    assert min(growth.values()) > 2  # or the workload measures nothing
    assert {name: ratio for name, ratio in growth.items() if ratio > MOST_GROWTH} == {}

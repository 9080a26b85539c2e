"""The build's check that includes point the right way."""

import subprocess

import pytest


@pytest.mark.parametrize(
    ("file", "include", "allowed"),
    [
        ("runtime/a.c", '"models/a.h"', True),
        ("engine/a.c", '"diagnose/trace/a.h"', True),
        ("cli/a.c", '"sluice.h"', True),
        ("base/a.c", "<sys/stat.h>", True),
        ("models/layers/a.c", '"runtime/a.h"', False),
        ("ops/cuda/a.cu", "<models/a.h>", False),
        ("engine/a.c", '"diagnose/bench/a.h"', False),
        ("diagnose/trace/a.c", '"engine/a.h"', False),
        ("server/a.h", '"engine/a.h"', False),
        ("base/a.c", '"../engine/a.h"', False),
        ("unlisted/a.c", '"base/a.h"', False),
    ],
)
def test_an_include_that_points_the_wrong_way_fails(repo, tmp_path, file, include, allowed):
    for folder in ("base", "models", "runtime", "engine", "diagnose/trace", file.rpartition("/")[0]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(f"#include {include}\n")
    command = ["cmake", f"-DSOURCES={tmp_path}", "-P", repo / "cmake/check-layering.cmake"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode == 0) == allowed, done.stderr
    assert allowed or f"src/{file} includes {include[1:-1]}" in " ".join(done.stderr.split())

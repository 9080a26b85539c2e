"""The library's manual, followed to the letter."""

import re
import subprocess

import pytest


def test_the_example_builds_and_replies(repo, build_dir, demo, tmp_path):
    archive = build_dir / "libsluice_gpu.a"
    if not archive.is_file() or b"built without CUDA" not in archive.read_bytes():
        pytest.skip("the manual's command is for a build without CUDA")
    manual = (repo / "docs" / "library.md").read_text()
    (tmp_path / "reply.c").write_text(re.search(r"```c\n(.*?)```", manual, re.S)[1])
    (tmp_path / "include").symlink_to(repo / "include")
    (tmp_path / "build").symlink_to(build_dir)
    subprocess.run(re.search(r"^    (cc .*)", manual, re.M)[1].split(), cwd=tmp_path, check=True)
    reply = subprocess.check_output([tmp_path / "a.out", demo, "What is the capital of France?"], text=True)
    assert reply == "The capital of France is Paris."

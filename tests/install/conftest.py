"""Fixtures for the tests of an installation."""

import os
import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def make(repo, build_dir, sluice_path):
    """Runs the Makefile on the build under test, without what an outer make would pass down."""
    outer = ("CMAKE_FLAGS", "MAKEFLAGS", "DESTDIR", "PREFIX")
    environment = {name: value for name, value in os.environ.items() if name not in outer}

    def run(*arguments):
        # Tests run in several processes, and two installations would race in the build folder.
        subprocess.run(
            ["flock", build_dir, "make", f"BUILD={build_dir}", *arguments],
            cwd=repo,
            env=environment,
            check=True,
        )

    return run


@pytest.fixture(scope="session")
def prefix(make, tmp_path_factory):
    """An installation that has been moved, so that nothing can depend on where it was put."""
    folder = tmp_path_factory.mktemp("installed")
    make("install", f"DESTDIR={folder}/staged", "PREFIX=/opt/nowhere")
    return (folder / "staged/opt/nowhere").rename(folder / "moved")


@pytest.fixture(scope="session")
def tool():
    """tool(name) gives a program's path, or skips the test."""
    return lambda name: shutil.which(name) or pytest.skip(f"needs {name}")

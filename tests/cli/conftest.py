"""Fixtures for the tests of the program."""

import pty

import numpy as np
import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For what the backend can change. A start on the GPU takes a second, so other tests keep to the CPU."""
    return request.param


@pytest.fixture
def open_terminal():
    """Opens a pseudo-terminal, and gives our end and the program's."""

    def open_or_skip():
        try:
            return pty.openpty()
        except OSError as error:
            pytest.skip(f"this machine has no pseudo-terminals: {error}")

    return open_or_skip


@pytest.fixture(scope="session")
def demo(repo):
    return repo / "models" / "demo.gguf"


@pytest.fixture(scope="session")
def models(repo):
    return repo / "tests" / "fixtures" / "models"


@pytest.fixture(scope="session")
def tiny(sluice, tmp_path_factory):
    """A random Flash with 1,024 ids, of which those from 1,000 on are padding."""
    path = tmp_path_factory.mktemp("tiny") / "tiny-flash.gguf"
    sluice("synth", "--like", "tiny-flash", "--out", path)
    return path


@pytest.fixture
def logits(sluice, tmp_path):
    """logits(model, ids, *options) gives the rows."""

    def compute(model, ids, *options):
        out = tmp_path / "logits.npy"
        done = sluice(
            "logits", "-m", model, "--tokens", "-", "--out", out, *options, input=" ".join(map(str, ids))
        )
        assert done.stdout == ""
        return np.load(out)

    return compute

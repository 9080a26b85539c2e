import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))

from grammar_walks import TOKENS

from grammar_driver import Tables


@pytest.fixture(scope="session")
def tables(build_dir):
    return Tables(build_dir, TOKENS)

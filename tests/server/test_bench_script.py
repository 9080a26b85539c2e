"""bench/serve.py against a real server."""

import json
import subprocess
import sys


def test_it_measures_what_it_says(repo, demo):
    sizes = ["--prefix", "300", "--new", "20", "--decode", "8", "--repeats", "2"]
    command = [sys.executable, repo / "bench" / "serve.py", demo.url, *sizes, "--json"]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert abs(figures["cached_tokens"] - 300) <= 2 and abs(figures["new_tokens"] - 20) <= 2
    assert figures["decode_tokens"] == 8 and figures["decode_tok_s"] > 0 and figures["first_token_ms"] > 0

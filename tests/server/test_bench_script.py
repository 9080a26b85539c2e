"""bench/serve.py against a real server."""

import json
import subprocess
import sys


def measure(repo, server):
    sizes = ["--prefix", "300", "--new", "20", "--decode", "8", "--repeats", "2"]
    command = [sys.executable, repo / "bench" / "serve.py", server.url, *sizes, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_it_measures_what_it_says(repo, demo):
    figures = measure(repo, demo)
    assert abs(figures["cached_tokens"] - 300) <= 2 and abs(figures["new_tokens"] - 20) <= 2
    assert figures["decode_tokens"] == 8 and figures["decode_tok_s"] > 0 and figures["first_token_ms"] > 0
    assert "longest_gap_ms" not in figures


def test_with_two_users_it_measures_the_gaps_in_a_reply(repo, serve):
    server = serve("--parallel", 2)
    figures = measure(repo, server)
    assert figures["tokens_meanwhile"] > 0 and figures["longest_gap_ms"] > 0
    server.wait_for(running=0)
    assert server.metrics()['requests_total{outcome="cancelled"}'] == 1

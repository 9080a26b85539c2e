#!/usr/bin/env python3
"""Measures a running `sluice serve` from a client's side: decode speed, the wait for a cached turn, and,
if it runs two requests at once, how far apart one user's tokens come while another's prompt is read.

    sluice serve -m model.gguf -c 36864 --parallel 2 &
    bench/serve.py http://127.0.0.1:8080

With --load it measures instead how much badly behaved clients (load.py) delay a stream, and whether /health
and a client with the key still get their answers. Give the server a key, so that some clients can lack it.

It starts no server, and talks only to a loopback address. SLUICE_API_KEY is sent if it is set.
Random weights will do: logit_bias makes every token a letter, so they can be counted and none ends the reply.
"""

import argparse
import http.client
import ipaddress
import json
import os
import random
import statistics
import string
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import load

Json = dict[str, Any]

# In a byte-level vocabulary, ids 0 to 93 are the characters from ! to ~.
LETTER_BIAS = {ord(letter) - ord("!"): 100 for letter in string.ascii_letters}
WARM_UP_TOKENS = 32


@dataclass
class Timing:
    sent: float = 0
    arrivals: list[float] = field(default_factory=list)  # of each token
    usage: Json = field(default_factory=dict)
    text: str = ""


class Client:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.host, self.port = parts.hostname or "", parts.port or 80
        if parts.scheme != "http" or not is_loopback(self.host):
            sys.exit(f"{url} is not a loopback URL, such as http://127.0.0.1:8080")
        self.key = os.environ.get("SLUICE_API_KEY", "")
        self.headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def send(self, path: str, data: bytes | None = None) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(self.host, self.port)
        connection.request("POST" if data else "GET", path, data, {"Connection": "close", **self.headers})
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"{path} answered {response.status}: {response.read().decode()}")
        return response

    def count(self, messages: list[Json]) -> int:
        response = self.send("/v1/messages/count_tokens", json.dumps({"messages": messages}).encode())
        return int(json.load(response)["input_tokens"])

    def runs_two_at_once(self) -> bool:
        return b"\nsluice_parallel_requests 1\n" not in self.send("/metrics").read()

    def stream(
        self, messages: list[Json], tokens: int | None, timing: Timing, tools: list[Json] | None = None
    ) -> Generator[None, None, None]:
        """Pauses after each token. With no count of tokens, the reply may fill the context."""
        body = {
            "messages": messages,
            "tools": tools,
            "max_tokens": tokens,
            "logit_bias": LETTER_BIAS,
            "seed": 0,
        }
        options = {"reasoning_effort": "none", "stream": True, "stream_options": {"include_usage": True}}
        data = json.dumps(body | options).encode()
        timing.sent = time.perf_counter()
        with self.send("/v1/chat/completions", data) as response:
            for line in response:
                now = time.perf_counter()
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    sys.exit(event["error"]["message"])
                if "usage" in event:
                    timing.usage = event["usage"]
                elif text := event["choices"][0]["delta"].get("content"):
                    timing.arrivals += [now] * len(text)  # what may begin a tool's name comes with the next
                    timing.text += text
                    yield

    def time_reply(self, messages: list[Json], tokens: int, tools: list[Json] | None = None) -> Timing:
        timing = Timing()
        for _ in self.stream(messages, tokens, timing, tools):
            pass
        if len(timing.arrivals) != tokens:
            sys.exit(f"{len(timing.arrivals)} of {tokens} tokens arrived: is the context (-c) large enough?")
        return timing


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def grown(client: Client, history: list[Json], tokens: int) -> list[Json]:
    """`history` and a user's message of random words, so that the prompt has at most so many tokens."""
    text = " ".join("".join(random.choices(string.ascii_lowercase, k=3)) for _ in range(tokens))

    def cut(size: int) -> list[Json]:
        return [*history, {"role": "user", "content": text[:size]}]

    fits, too_long = 0, len(text)
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        fits, too_long = (middle, too_long) if client.count(cut(middle)) <= tokens else (fits, middle)
    return cut(fits)


def measure_decode(client: Client, tokens: int, repeats: int) -> Json:
    """From the first token to the last, after a warm-up."""
    runs = [client.time_reply([{"role": "user", "content": "Go."}], tokens) for _ in range(repeats + 1)]
    speeds = [(tokens - 1) / (run.arrivals[-1] - run.arrivals[0]) for run in runs[1:]]
    return {
        "decode_tokens": tokens,
        "decode_tok_s": statistics.median(speeds),
        "decode_slowest_tok_s": min(speeds),
        "decode_fastest_tok_s": max(speeds),
    }


def measure_cached_turn(client: Client, prefix: int, new: int, repeats: int) -> Json:
    """From connecting to the first token: sending, parsing, tokenizing and restoring all count."""
    history = grown(client, [], prefix)
    cold = client.time_reply(history, 1)
    history.append({"role": "assistant", "content": "Yes."})
    total = cold.usage["prompt_tokens"] + new
    runs = [client.time_reply(grown(client, history, total), 1) for _ in range(repeats)]
    waits_ms = [1000 * (run.arrivals[0] - run.sent) for run in runs]
    # The run that reused the most, so that the figure is never flattered.
    usage = max((run.usage for run in runs), key=lambda u: int(u["prompt_tokens_details"]["cached_tokens"]))
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "cached_tokens": cached,
        "new_tokens": usage["prompt_tokens"] - cached,
        "first_token_ms": statistics.median(waits_ms),
        "first_token_slowest_ms": max(waits_ms),
        "first_token_fastest_ms": min(waits_ms),
        "uncached_first_token_ms": 1000 * (cold.arrivals[0] - cold.sent),
    }


def measure_gaps(client: Client, prompt_tokens: int) -> Json:
    """One user's reply, from before another sends a new prompt until that has been read."""
    prompt, reply = grown(client, [], prompt_tokens), Timing()
    tokens = client.stream([{"role": "user", "content": "Go."}], None, reply)
    with closing(tokens), ThreadPoolExecutor(1) as other:
        for _ in zip(range(WARM_UP_TOKENS), tokens, strict=False):
            pass
        read = other.submit(client.time_reply, prompt, 1)
        if not any(read.done() for _ in tokens):
            sys.exit("the reply ended before the prompt was read: is the context (-c) large enough?")
    gaps = [later - earlier for earlier, later in pairwise(reply.arrivals[WARM_UP_TOKENS - 1 :])]
    return {
        "longest_gap_ms": 1000 * max(gaps),
        "tokens_meanwhile": len(gaps),
        "shared_first_token_ms": 1000 * (read.result().arrivals[0] - read.result().sent),
    }


def gaps_until(client: Client, is_over: Callable[[], bool]) -> list[float]:
    """Between the tokens of a reply. One that fills the context is followed by another."""
    gaps: list[float] = []
    while not gaps or not is_over():
        reply = Timing()
        with closing(client.stream([{"role": "user", "content": "Go."}], None, reply)) as tokens:
            any(len(reply.arrivals) > 1 and is_over() for _ in tokens)
        gaps += [later - earlier for earlier, later in pairwise(reply.arrivals)]
    return gaps


def probe_until(client: Client, is_over: Callable[[], bool]) -> list[float | None]:
    """How long /health and a count of tokens take, each on a new connection. None is a failure."""
    waits: list[float | None] = []
    requests: list[Callable[[], object]] = [
        lambda: client.send("/health").read(),
        lambda: client.count([{"role": "user", "content": "Hi"}]),
    ]
    while not is_over():
        time.sleep(0.1)
        start = time.perf_counter()
        try:
            requests[len(waits) % 2]()
            waits.append(time.perf_counter() - start)
        except (OSError, SystemExit):
            waits.append(None)
    return waits


def measure_load(client: Client, seconds: float) -> Json:
    """The added gap is the longest under the load, less the median without it."""
    quiet_until = time.perf_counter() + min(seconds / 4, 5)
    quiet = gaps_until(client, lambda: time.perf_counter() > quiet_until)
    with ProcessPoolExecutor(len(load.CLIENTS)) as processes, ThreadPoolExecutor(1) as thread:
        target = client.host, client.port, client.key
        groups = [processes.submit(load.run, group, *target, seconds) for group in load.CLIENTS]
        probes = thread.submit(probe_until, client, groups[-1].done)
        loaded = gaps_until(client, groups[-1].done)
    outcomes = sum((group.result() for group in groups), Counter[str]())
    return {
        "added_gap_ms": 1000 * (max(loaded) - statistics.median(quiet)),
        "quiet_longest_gap_ms": 1000 * max(quiet),
        "tokens_under_load": len(loaded),
        "probes": len(probes.result()),
        "failed_probes": probes.result().count(None),
        "slowest_probe_ms": 1000 * max(filter(None, probes.result()), default=0),
        "load": dict(sorted(outcomes.items())),
    }


LOAD_REPORT = (
    "added gap    at most {added_gap_ms:.1f} ms, over {tokens_under_load} tokens; with no load, the "
    "longest gap was {quiet_longest_gap_ms:.1f} ms\n"
    "probes       {failed_probes} of {probes} failed, and the slowest took {slowest_probe_ms:.0f} ms\n"
    "the load got {load}"
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--decode", type=int, default=128, help="tokens in a timed reply (128)")
    parser.add_argument("--prefix", type=int, default=32768, help="tokens that are cached (32768)")
    parser.add_argument("--new", type=int, default=200, help="tokens that the next turn adds (200)")
    parser.add_argument("--repeats", type=int, default=5, help="each figure is the median of so many (5)")
    parser.add_argument("--load", type=float, metavar="SECONDS", help="run the mixed load for so long")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.decode < 2 or min(options.prefix, options.new, options.repeats) < 1:
        parser.error("--decode must be at least 2, and the other counts at least 1")

    client = Client(options.url)
    if options.load:
        figures = measure_load(client, options.load)
        print(json.dumps(figures) if options.json else LOAD_REPORT.format(**figures))
        return
    figures = measure_decode(client, options.decode, options.repeats)
    figures |= measure_cached_turn(client, options.prefix, options.new, options.repeats)
    report = (
        "decode       {decode_tok_s:.1f} tok/s ({decode_slowest_tok_s:.1f} to {decode_fastest_tok_s:.1f}), "
        "over {decode_tokens} tokens\n"
        "first token  {first_token_ms:.1f} ms ({first_token_fastest_ms:.1f} to {first_token_slowest_ms:.1f}),"
        " for {new_tokens} new tokens after {cached_tokens} cached ones\n"
        "uncached     {uncached_first_token_ms:.1f} ms, for that prefix"
    )
    if client.runs_two_at_once():
        figures |= measure_gaps(client, options.prefix)
        report += (
            "\nshared       {shared_first_token_ms:.1f} ms, while another user got {tokens_meanwhile} "
            "tokens, at most {longest_gap_ms:.1f} ms apart"
        )
    print(json.dumps(figures) if options.json else report.format(**figures))


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times decoding that is free and decoding that is held to a JSON schema, for one user and for many.

    sluice serve -m model.gguf -c 4096 --parallel 16 --draft 0 &
    bench/structured.py http://127.0.0.1:8080

It waits for the server to be ready, and talks only to a loopback address. Free and constrained rounds take
turns, and each speed is the median of its rounds. It fails if a seeded constrained reply differs between
running alone and running in the batch. Random weights will do: the schema is too long to finish.

With --draft 0 the ratio is the cost of the masks. With drafts, the text that a schema forces comes sooner.
"""

import argparse
import json
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from serve import Client, Json

FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "score": {"type": "number", "minimum": 0, "maximum": 1},
    "role": {"enum": ["admin", "editor", "reader"]},
    "active": {"type": "boolean"},
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 1000}
CONSTRAINED: Json = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
WARM_UP_TOKENS = 16
READY_SECONDS = 300
MAX_TRIES = 20
REPORT = (
    "{users:3} at once: free {free_tok_s:.1f} tok/s, constrained {constrained_tok_s:.1f} tok/s, "
    "ratio {ratio:.3f} ({lowest_ratio:.3f} to {highest_ratio:.3f})"
)


@dataclass
class Reply:
    text: str
    tokens: int
    first: float  # when its first text came
    last: float


def ask(client: Client, options: Json, seed: int, tokens: int) -> Reply:
    """Raw text, since in the chat format a random model's tags would hold some tokens back."""
    body = {"prompt": f"List {seed}:", "seed": seed, "max_tokens": tokens, "stream": True}
    data = json.dumps(body | options | {"stream_options": {"include_usage": True}}).encode()
    with client.send("/v1/completions", data) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    *chunks, (last, end) = ((at, json.loads(line.removeprefix(b"data: "))) for at, line in lines)
    if "error" in end:
        sys.exit(end["error"]["message"])
    texts = [(at, chunk["choices"][0]["text"]) for at, chunk in chunks]
    first = next((at for at, text in texts if text), last)
    return Reply("".join(text for _, text in texts), end["usage"]["completion_tokens"], first, last)


def run_round(client: Client, options: Json, seeds: list[int], tokens: int) -> list[Reply]:
    with ThreadPoolExecutor(len(seeds)) as pool:
        return list(pool.map(lambda seed: ask(client, options, seed, tokens), seeds))


def speed(replies: list[Reply]) -> float:
    """Of all users together. A first token comes with its prompt, so it does not count."""
    seconds = max(reply.last for reply in replies) - min(reply.first for reply in replies)
    return sum(reply.tokens - 1 for reply in replies) / seconds


def lasting_seeds(client: Client, users: int, tokens: int) -> list[int]:
    """A free reply that stopped early would shrink the batch, so its seed is replaced."""
    seeds: list[int] = []
    for attempt in range(MAX_TRIES):
        tried = list(range(attempt * users, (attempt + 1) * users))
        replies = run_round(client, {}, tried, tokens)
        seeds += [seed for seed, reply in zip(tried, replies, strict=True) if reply.tokens == tokens]
        if len(seeds) >= users:
            return seeds[:users]
    sys.exit(f"too few free replies reach {tokens} tokens: lower --decode, or raise the server's context")


def measure(client: Client, seeds: list[int], tokens: int, repeats: int) -> tuple[Json, str]:
    """The figures, and the first user's constrained reply."""
    kinds: list[tuple[str, Json]] = [("free", {}), ("constrained", CONSTRAINED)]
    rounds: dict[str, list[list[Reply]]] = {"free": [], "constrained": []}
    run_round(client, CONSTRAINED, seeds, WARM_UP_TOKENS)
    for repeat in range(repeats):
        for name, options in kinds[:: -1 if repeat % 2 else 1]:
            rounds[name].append(run_round(client, options, seeds, tokens))
    free, held = ([speed(replies) for replies in rounds[name]] for name, _ in kinds)
    ratios = [one / other for one, other in zip(held, free, strict=True)]
    figures = {
        "users": len(seeds),
        "free_tok_s": statistics.median(free),
        "constrained_tok_s": statistics.median(held),
        "ratio": statistics.median(held) / statistics.median(free),
        "lowest_ratio": min(ratios),
        "highest_ratio": max(ratios),
    }
    return figures, rounds["constrained"][0][0].text


def wait_until_ready(client: Client) -> None:
    deadline = time.monotonic() + READY_SECONDS
    while True:
        try:
            client.send("/health").read()
            return
        except (OSError, SystemExit):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--users", type=int, default=16, help="in the batch (16)")
    parser.add_argument("--decode", type=int, default=96, help="tokens in a reply (96)")
    parser.add_argument("--repeats", type=int, default=3, help="rounds of each kind (3)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.users, options.decode) < 2 or options.repeats < 1:
        parser.error("--users and --decode must be at least 2, and --repeats at least 1")

    client = Client(options.url)
    wait_until_ready(client)
    parallel = re.findall(rb"\nsluice_parallel_requests (\d+)", client.send("/metrics").read())
    if int(parallel[0]) < options.users:
        sys.exit(f"start the server with --parallel {options.users}, or lower --users")
    seeds = lasting_seeds(client, options.users, options.decode)
    single, alone = measure(client, seeds[:1], options.decode, options.repeats)
    batch, together = measure(client, seeds, options.decode, options.repeats)
    if options.json:
        print(json.dumps({"runs": [single, batch], "same_in_batch": alone == together}))
    else:
        for figures in (single, batch):
            print(REPORT.format(**figures))
        verdict = "is the same" if alone == together else "DIFFERS"
        print(f"alone and in the batch, the constrained reply {verdict}")
    sys.exit(alone != together)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Replays a coding agent's conversation through a running `sluice serve`, and prints its timings as JSON.

    sluice serve -m model.gguf -c 65536 &
    bench/agent.py http://127.0.0.1:8080

A long system prompt with tools and a task come first. Each later turn sends the whole conversation again,
with the last reply, a tool call and its result. Results have from tens to thousands of tokens, and every
reply has the same length. Random weights will do, as for serve.py, but then drafts say nothing of real ones.

The text follows from --seed, so two builds get the same work. Run it on a new server, or with a new seed:
otherwise the prefix cache has seen it all.
"""

import argparse
import json
import random
import statistics
import string
import time

from serve import Client, Json, Timing

TOOL_NAMES = ["read_file", "write_file", "edit_file", "run_shell", "search", "list_files", "fetch", "plan"]

# The tokens of the tool results, in order: mostly short outputs, with a whole file now and then.
RESULT_TOKENS = [60, 2400, 150, 30, 900, 4000, 80, 300, 40, 1500]
RESULT_TOKENS += [200, 20, 3000, 120, 600, 50, 1200, 90, 6000, 400]


class Writer:
    """Makes text of about so many tokens, whatever the vocabulary."""

    def __init__(self, client: Client, seed: int) -> None:
        self.random = random.Random(seed)
        empty, sample = (client.count([{"role": "user", "content": self.words(n)}]) for n in (1, 2001))
        self.tokens_per_word = (sample - empty) / 2000

    def words(self, count: int) -> str:
        return " ".join("".join(self.random.choices(string.ascii_lowercase, k=3)) for _ in range(count))

    def text(self, tokens: float) -> str:
        return self.words(max(1, round(tokens / self.tokens_per_word)))


def make_tool(name: str, description: str) -> Json:
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def describe_turn(timing: Timing) -> Json:
    return {
        "prompt_tokens": timing.usage["prompt_tokens"],
        "cached_tokens": timing.usage["prompt_tokens_details"]["cached_tokens"],
        "first_token_ms": 1000 * (timing.arrivals[0] - timing.sent),
        "decode_tok_s": (len(timing.arrivals) - 1) / (timing.arrivals[-1] - timing.arrivals[0]),
    }


def replay(client: Client, options: argparse.Namespace) -> Json:
    writer = Writer(client, options.seed)
    half = options.system / 2
    tools = [make_tool(name, writer.text(half / len(TOOL_NAMES))) for name in TOOL_NAMES]
    messages: list[Json] = [
        {"role": "system", "content": writer.text(half)},
        {"role": "user", "content": writer.text(100 * options.scale)},
    ]
    sizes = [RESULT_TOKENS[turn % len(RESULT_TOKENS)] * options.scale for turn in range(options.turns)]
    results = [writer.text(size) for size in sizes]

    start = time.perf_counter()
    timings = [client.time_reply(messages, options.reply, tools)]
    for turn, result in enumerate(results):
        function = {"name": TOOL_NAMES[turn % len(TOOL_NAMES)], "arguments": json.dumps({"input": str(turn)})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": timings[-1].text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        timings.append(client.time_reply(messages, options.reply, tools))
    wall_seconds = time.perf_counter() - start

    turns = [describe_turn(timing) for timing in timings]
    later_waits_ms = [turn["first_token_ms"] for turn in turns[1:]]
    return {
        "wall_seconds": wall_seconds,
        "first_token_seconds": sum(turn["first_token_ms"] for turn in turns) / 1000,
        "opening_first_token_ms": turns[0]["first_token_ms"],
        "median_first_token_ms": statistics.median(later_waits_ms),
        "slowest_first_token_ms": max(later_waits_ms),
        "prompt_tokens": sum(turn["prompt_tokens"] for turn in turns),
        "cached_tokens": sum(turn["cached_tokens"] for turn in turns),
        "reply_tokens": options.reply * len(turns),
        "decode_tok_s": statistics.harmonic_mean(turn["decode_tok_s"] for turn in turns),
        "turns": turns,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--system", type=int, default=12000, help="tokens of system text and tools (12000)")
    parser.add_argument("--turns", type=int, default=20, help="tool results (20)")
    parser.add_argument("--reply", type=int, default=150, help="tokens in each reply (150)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the results' sizes (1)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.reply < 2 or min(options.system, options.turns, options.scale) <= 0:
        parser.error("--reply must be at least 2, and the other sizes above 0")
    print(json.dumps(replay(Client(options.url), options)))


if __name__ == "__main__":
    main()

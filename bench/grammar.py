"""Times Sluice's schema compiler and token masks beside llguidance's, in one run, in thread CPU time.

    python bench/grammar.py qwen.tiktoken [--schemas FOLDER]

The vocabulary is a tiktoken file: a token in base64 and its id on each line. A schema's file has MaskBench's
form, {"schema": ..., "tests": [{"valid": true, "data": ...}]}, or is a list of those. The schemas in
grammar_schemas.json are model-written, after those of function calls and MCP servers.

Every instance gets a newly compiled grammar, so nothing is cached from one to the next, and only instances
that both libraries accept are counted. Compiling runs from the schema's text to a matcher. Both libraries'
times include a call from Python and the clock.
"""

import argparse
import base64
import ctypes
import gc
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import thread_time_ns
from typing import Any

import llguidance

from grammar_driver import RefusedError, Tables

HERE = Path(__file__).resolve().parent
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
Times = tuple[int, list[int]]  # nanoseconds to compile, and for each mask


def instances(paths: list[Path]) -> Iterator[tuple[str, str]]:
    for path in paths:
        content = json.loads(path.read_text())
        for case in content if isinstance(content, list) else [content]:
            for test in case.get("tests", []):
                if test["valid"]:
                    yield json.dumps(case["schema"]), json.dumps(test["data"], ensure_ascii=False)


def time_masks(
    fill: Callable[[], Any], accept: Callable[[int], bool], mask: Any, tokens: list[int]
) -> list[int]:
    times = []
    for token in tokens:
        start = thread_time_ns()
        fill()
        times.append(thread_time_ns() - start)
        if not (mask[token // 32] >> token % 32) & 1 or not accept(token):
            raise RefusedError("a valid instance was rejected")
    return times


def time_sluice(tables: Tables, mask: Any, schema: str, tokens: list[int]) -> Times:
    start = thread_time_ns()
    matcher = tables.schema_text(schema.encode())
    compiled = thread_time_ns() - start
    fill = partial(tables.c.grammar_fill_mask, matcher.handle, mask, None)
    return compiled, time_masks(fill, matcher.accept, mask, tokens)


def time_llguidance(tokenizer: Any, mask: Any, schema: str, tokens: list[int]) -> Times:
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
    start = thread_time_ns()
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    compiled = thread_time_ns() - start
    if matcher.is_error():
        raise RefusedError(matcher.get_error())
    fill = partial(matcher.unsafe_compute_mask_ptr, ctypes.addressof(mask), ctypes.sizeof(mask))
    return compiled, time_masks(fill, matcher.consume_token, mask, tokens)


def report(title: str, ours: list[int], theirs: list[int]) -> None:
    print(f"\n{f'{title}, us ({len(ours)})':24}{'Sluice':>10}{'llguidance':>12}{'ratio':>8}")
    measures: dict[str, Callable[[list[int]], float]] = {
        "median": statistics.median,
        "mean": statistics.fmean,
        "99th percentile": lambda times: sorted(times)[len(times) * 99 // 100],
        "worst": max,
    }
    for name, measure in measures.items():
        a, b = measure(ours) / 1000, measure(theirs) / 1000
        print(f"  {name:22}{a:10.1f}{b:12.1f}{b / a:8.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("vocabulary", type=Path)
    parser.add_argument(
        "--schemas", type=Path, help="a folder of .json files, instead of grammar_schemas.json"
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build")
    options = parser.parse_args()

    lines = map(bytes.split, options.vocabulary.read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    tokenizer = llguidance.LLTokenizer.from_tiktoken(
        encoder=ranks, special_tokens={"<|endoftext|>": len(ranks)}, pattern=QWEN_WORDS, eos_token=len(ranks)
    )
    start = thread_time_ns()
    tables = Tables(options.build, [*sorted(ranks, key=ranks.__getitem__), b""])
    milliseconds, size = (thread_time_ns() - start) / 1e6, tables.c.grammar_tables_bytes(tables.handle)
    print(f"tables for {len(tables.tokens)} tokens: {milliseconds:.0f} ms, {size / 1e6:.1f} MB")

    paths = sorted(options.schemas.glob("*.json")) if options.schemas else [HERE / "grammar_schemas.json"]
    cases = [(schema, tokenizer.tokenize_str(data)) for schema, data in instances(paths)]
    mask = (ctypes.c_uint32 * tables.words)()
    engines = {"Sluice": partial(time_sluice, tables), "llguidance": partial(time_llguidance, tokenizer)}
    failed: dict[str, set[int]] = {name: set() for name in engines}
    results: list[list[Times]] = []
    gc.disable()
    for _ in range(options.rounds):
        for index, (schema, tokens) in enumerate(cases):
            pair = []
            for name, engine in engines.items():
                try:
                    pair.append(engine(mask, schema, tokens))
                except RefusedError:
                    failed[name].add(index)
            if len(pair) == len(engines):
                results.append(pair)
    print(
        f"{len(cases)} instances; refused or rejected:", ", ".join(f"{n} {len(f)}" for n, f in failed.items())
    )
    report("compile", *([pair[side][0] for pair in results] for side in (0, 1)))
    report("mask", *([time for pair in results for time in pair[side][1]] for side in (0, 1)))


if __name__ == "__main__":
    main()

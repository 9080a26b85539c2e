#!/usr/bin/env python3
"""Trains the demo model, a toy with GLM-5.3-Flash's architecture, and writes it as models/demo.gguf.

With --json it goes on from that file, and teaches it to finish JSON too.
Afterwards run check_demo.py, which scores the file and records its replies for the tests.
Needs the packages in requirements.txt.
"""

import argparse
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Quant

from demo import training
from oracle import blocks, dialects, files, vocabulary
from oracle.dialects import Dialect
from oracle.random_weights import is_always_f32
from oracle.shape import Shape

REPO = Path(__file__).resolve().parent.parent
STEPS, JSON_STEPS = 2000, 500
FIELDS = {
    "general.name": "Sluice demo",
    "general.description": "A toy that knows a few hundred facts. It is not GLM.",
    "general.license": "mit",
    "general.file_type": 7,  # mostly Q8_0
    "general.quantization_version": 2,
    "general.sampling.temp": 0.1,
    "general.sampling.top_p": 0.95,
    "sluice.demo": True,
}


def demo_shape(tokens: int) -> Shape:
    return Shape(
        flash=True,
        layers="KFKF",
        dense_layers=1,
        mtp=True,
        hidden=128,
        heads=1,
        query_rank=64,
        index_heads=4,
        top_tokens=2048,  # longer than any dialogue, so the indexers keep their initial, random weights
        dense_width=256,
        expert_width=64,
        experts=8,
        experts_used=2,
        vocab=(tokens // 64 + 1) * 64,  # with some padding, as in the real vocabulary
        context=32768,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=REPO / "models/demo.gguf")
    parser.add_argument("--checkpoint", type=Path, help="by default, in build/")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    checkpoint = args.checkpoint or REPO / "build" / (
        "demo-json.checkpoint" if args.json else "demo.checkpoint"
    )
    steps = args.steps or (JSON_STEPS if args.json else STEPS)
    for path in (args.out, checkpoint):
        path.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    start = files.read([args.out]) if args.json else None
    tokenizer = vocabulary.from_fields(start.fields) if start else training.train_tokenizer()
    shape = start.shape if start else demo_shape(tokenizer.get_vocab_size())
    trained = {name: values.copy() for name, values in start.weights.items()} if start else None
    tensors = {}
    for name, values in training.train(shape, tokenizer, steps, checkpoint, trained).items():
        exact = is_always_f32(name, values.shape) or "indexer.proj" in name or "_ape" in name
        stored = dialects.to_stored(Dialect.B, name, values)
        tensors[name] = blocks.encode(stored, Quant.F32 if exact else Quant.Q8_0)
    files.write(args.out, shape, Dialect.B, FIELDS | vocabulary.to_fields(tokenizer, shape.vocab), tensors)
    print(f"wrote {args.out}: {args.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()

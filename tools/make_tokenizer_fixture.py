"""Writes tests/fixtures/tokenizer/: a vocabulary trained by `tokenizers`, and its ids for sample texts."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from glm_tokenizer import SAMPLES, Vocabulary, pre_tokenizer, random_text

FOLDER = Path(__file__).resolve().parent.parent / "tests/fixtures/tokenizer"
EDGES = [
    "",
    "a\n\nb",
    "1234567",
    " Việt",
    " zzyzx",
    " zzyzxs",
    "a" * 37,
    "a </think> b <|user|> c",
    "[PAD0]<|user|",
]


def train() -> Vocabulary:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=1400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    # Merges inside the random texts make a word boundary in the wrong place show in the ids.
    rng = random.Random(1)
    noise = [random_text(rng).replace("/nothink", "") for _ in range(300)]  # it must stay an added token only
    tokenizer.train_from_iterator([*SAMPLES * 6, "a" * 64, *noise], trainer)
    vocabulary = Vocabulary.from_json(tokenizer.to_str())
    vocabulary.tokens.append("Ġzzyzx")  # no merges lead here, so only ignore_merges gives it
    return vocabulary


def main() -> None:
    vocabulary = train()
    vocabulary.write_gguf(FOLDER / "vocabulary.gguf")
    plain, control = vocabulary.reference(control=False), vocabulary.reference(control=True)
    rng = random.Random(2)
    lines = []
    for text in [*EDGES, *SAMPLES, *(random_text(rng) for _ in range(250))]:
        case = {"text": text, "plain": plain.encode(text).ids, "control": control.encode(text).ids}
        if case["control"] == case["plain"]:
            del case["control"]
        lines.append(json.dumps(case, separators=(",", ":")))
    (FOLDER / "cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()

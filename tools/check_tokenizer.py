"""Compares Sluice's tokenizer with Hugging Face `tokenizers` on a real byte-level vocabulary.

    python tools/check_tokenizer.py zai-org/GLM-5.3-Flash

Both sides use GLM's pattern, added tokens and ignore_merges. The texts are multilingual samples, this
repository's sources, seeded random Unicode, megabyte runs, and every code point. Needs a build with tests.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from glm_tokenizer import SAMPLES, Vocabulary, random_text

ROOT = Path(__file__).resolve().parent.parent


def every_code_point() -> list[str]:
    """Each beside a contraction, a letter and digits, whose tokens then depend on the character's class."""
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    return [
        "".join(f"{c}'s{c}100  " for c in characters[i : i + 256]) for i in range(0, len(characters), 256)
    ]


def text_groups(count: int, seed: int) -> dict[str, list[str]]:
    rng = random.Random(seed)
    sources = sorted([*ROOT.glob("src/**/*.[ch]"), *ROOT.glob("tools/*.py")])
    return {
        "samples": SAMPLES,
        "sources": [path.read_text(encoding="utf-8") for path in sources],
        "random": [random_text(rng) for _ in range(count)],
        "runs": [unit * 2**20 for unit in "a 7\n"],
        "code points": every_code_point(),
    }


def sluice_ids(driver: Path, model: Path, texts: list[str], control: bool) -> list[list[int] | None]:
    requests = "".join(json.dumps({"encode": text, "control": control}) + "\n" for text in texts)
    output = subprocess.run(
        [driver, model], input=requests.encode(), stdout=subprocess.PIPE, check=True
    ).stdout
    return [json.loads(line).get("ids") for line in output.splitlines()]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("vocabulary", help="a tokenizer.json, or a Hugging Face repository that has one")
    parser.add_argument("--driver", type=Path, default=ROOT / "build/tests/text_driver")
    parser.add_argument("--count", type=int, default=50_000, help="random texts")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    source = Path(args.vocabulary)
    if not source.is_file():
        source = Path(hf_hub_download(args.vocabulary, "tokenizer.json"))
    vocabulary = Vocabulary.from_json(source.read_text(encoding="utf-8"))
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "vocabulary.gguf"
        vocabulary.write_gguf(model)
        for name, texts in text_groups(args.count, args.seed).items():
            for control in (False, True) if name in ("sources", "random") else (False,):
                reference = vocabulary.reference(control)
                found = sluice_ids(args.driver, model, texts, control)
                wrong = [
                    text for text, ids in zip(texts, found, strict=True) if ids != reference.encode(text).ids
                ]
                print(
                    f"{name}{' with special tokens' if control else ''}: {len(wrong)} of {len(texts)} differ",
                    flush=True,
                )
                for text in sorted(wrong, key=len)[:3]:
                    print(f"    {text[:80]!a}")
                failures += len(wrong)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

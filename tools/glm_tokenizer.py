"""GLM's tokenizer around any byte-level vocabulary, built with `tokenizers`, and texts to try it on."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import gguf
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The added tokens that chat needs, in GLM's order. /nothink is here because it looks like ordinary text.
CONTROL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
USER_DEFINED = [
    *(
        tag
        for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
        for tag in (f"<{name}>", f"</{name}>")
    ),
    "/nothink",
]
PADDING_COUNT = 4

# Model-written.
SAMPLES = [
    "The river rose at night, and by morning they'd opened the sluice. It's the third time we've done it.",
    "I'M SURE IT'S THEIRS, BUT WE'LL ASK; she'd say it isn't, and you're right that I'm guessing.",
    "Der Fluss stieg über Nacht, und die Straße zur Mühle war überschwemmt.",
    "L'écluse s'ouvre à l'aube ; les bateaux attendent déjà depuis une heure.",
    "Río arriba, el niño preguntó: ¿cuántos días más lloverá?",
    "Tiếng Việt có sáu thanh điệu, và người Việt viết bằng chữ Quốc ngữ.",
    "Река поднялась за ночь, и утром открыли шлюз.",
    "Το ποτάμι φούσκωσε μέσα στη νύχτα.",
    "河水在夜里上涨，早上他们打开了水闸。今天的天气怎么样？",
    "川の水位が夜のうちに上がり、朝には水門が開かれた。",
    "밤사이 강물이 불어나 아침에 수문을 열었다.",
    "ارتفع النهر في الليل، وفتحوا البوابة في الصباح ١٢٣٤٥.",
    "रात में नदी चढ़ गई और सुबह फाटक खोल दिया गया।",
    "แม่น้ำขึ้นสูงในตอนกลางคืน",
    "Rain 🌧️ then sun 😀😀, a family 👨‍👩‍👧 and a flag 🇻🇳.",
    "def flow(gate, eps=1.5e-3):\n    if gate is None:\n        return []\n\n\treturn [x**2 for x in gate]\n",
    'static int count(const char *s) {\r\n    return s ? (int)strlen(s) : -1; /* "none" */\r\n}\r\n\r\n',
    '{"name": "get_weather", "arguments": {"city": "Paris", "days": 10, "ids": [1234567, 2000, 100000]}}',
    "| x | y |\n|---|---|\n| 3.14159 | 1,000,000 |\n\n\n# Title   \n  - item https://example.org/a?b=c&d=%20\n",
]

# Where regular-expression engines disagree: kinds of space, case folding, kinds of number, recent letters.
AWKWARD = [
    *" \t\n\r\v\f\0\x1c\x1f\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff",
    *"'sStTdDmM\u017f\u212a\xdf\u1e9e\u0130\u0131\ufb06\u0301019\xb2\xbd\u0663\u2167\u3007!.<>/|_",
    *"\u1c89\U00011f04\U00011f50\U0002ebf0\U00031350\U0001d800\U0010ffff\ufffd",
    *["'re", "'VE", "'lL", "  ", "\r\n", "\n\n", " the", "<|user", "</think", *CONTROL, *USER_DEFINED],
]


def random_text(rng: random.Random) -> str:
    parts = []
    for _ in range(rng.randint(1, 16)):
        kind = rng.random()
        if kind < 0.65:
            parts.append(rng.choice(AWKWARD) * rng.choice([1, 1, 1, 2, 5]))
        elif kind < 0.85:
            sample = rng.choice(SAMPLES)
            start = rng.randrange(len(sample))
            parts.append(sample[start : start + rng.randint(1, 12)])
        else:
            code = rng.randrange(rng.choice([0x800, 0x10000, 0x33000]))
            parts.append("?" if 0xD800 <= code < 0xE000 else chr(code))
    return "".join(parts)


def pre_tokenizer() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


@dataclass
class Vocabulary:
    """Text tokens and merges, spelled in GPT-2's byte alphabet. The added tokens and padding follow them."""

    tokens: list[str]
    merges: list[tuple[str, str]]

    @staticmethod
    def from_json(text: str) -> "Vocabulary":
        """Reads a tokenizer.json, leaving out its own added tokens."""
        source = json.loads(text)
        ids = source["model"]["vocab"]
        added = {token["content"] for token in source["added_tokens"]}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in source["model"]["merges"])
        return Vocabulary([t for t in sorted(ids, key=ids.get) if t not in added], [(a, b) for a, b in pairs])

    def reference(self, control: bool) -> Tokenizer:
        """With `control`, the spelling of an added token becomes that token."""
        ids = {token: i for i, token in enumerate(self.tokens)}
        tokenizer = Tokenizer(models.BPE(ids, self.merges, ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizer()
        if control:
            tokenizer.add_tokens([AddedToken(token, normalized=False) for token in CONTROL + USER_DEFINED])
        return tokenizer

    def write_gguf(self, path: Path) -> None:
        tokens = self.tokens + CONTROL + USER_DEFINED
        padding = [f"[PAD{len(tokens) + i}]" for i in range(PADDING_COUNT)]
        writer = gguf.GGUFWriter(path, "glm5-next")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("glm4")
        writer.add_token_list(tokens + padding)
        writer.add_token_types(
            [1] * len(self.tokens) + [3] * len(CONTROL) + [4] * len(USER_DEFINED) + [5] * len(padding)
        )
        writer.add_token_merges([f"{left} {right}" for left, right in self.merges])
        writer.add_eos_token_id(tokens.index("<|endoftext|>"))
        writer.add_eot_token_id(tokens.index("<|user|>"))
        writer.add_eom_token_id(tokens.index("<|observation|>"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

#!/usr/bin/env python3
"""Scores the demo model in transformers, and records its greedy replies for the end-to-end tests.

Everything comes from the GGUF: its decoded weights and its tokenizer. Needs the packages in requirements.txt.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache

from demo import chat, dialogues, facts
from demo.chat import Conversation, Json
from demo.training import taught_tokens
from oracle import files, vocabulary
from oracle.reference import Reference

REPO = Path(__file__).resolve().parent.parent
LEAST_MARGIN = 2.0  # between the two best logits at every step, so that rounding cannot change a reply
LONGEST_REPLY = 96


def cases() -> dict[str, Conversation]:
    """Each ends with the reply that the model was taught to give."""

    def capital(country: str, question: str = "What is the capital of {}?") -> list[Json]:
        return dialogues.fact(facts.CAPITAL, country, question.format(country))

    def small_talk(index: int) -> list[Json]:
        questions, reasoning, answer = dialogues.SMALL_TALK[index]
        return dialogues.exchange(questions.split("|")[0], reasoning, answer)

    def without_reasoning(messages: list[Json]) -> list[Json]:
        return [{key: value for key, value in m.items() if key != "reasoning_content"} for m in messages]

    system = [{"role": "system", "content": "You are a helpful assistant."}]
    name = dialogues.exchange("My name is Ada.", "The user gives a name.", "Nice to meet you, Ada.")
    recall = dialogues.exchange("What is my name?", "I look for a name.", "Your name is Ada.")
    weather = dialogues.weather("What is the weather in Paris?", "Paris", "sunny", 21, "sunny, 21 C")
    addition = dialogues.addition("What is 17 plus 25?", 17, 25, "42")
    get_weather, add = dialogues.tool("get_weather"), dialogues.tool("add")
    return {
        "capital": Conversation(capital("France")),
        "greeting": Conversation(small_talk(0)),
        "counting": Conversation(small_talk(3)),
        "unknown": Conversation(dialogues.exchange("Who wrote Hamlet?", *dialogues.DONT_KNOW)),
        "non-ascii": Conversation(capital("Colombia"), effort="high"),
        "system-message": Conversation(system + capital("Japan", "Name the capital of {}."), effort="low"),
        "thinking-off": Conversation(without_reasoning(capital("Italy")), thinking=False),
        "follow-up": Conversation(capital("France") + capital("Spain", "And {}?")),
        "reasoning-dropped": Conversation(without_reasoning(capital("Kenya")) + capital("Peru")),
        "recall": Conversation(name + capital("Norway") + recall),
        "weather-call": Conversation(weather[:2], [get_weather]),
        "weather-result": Conversation(weather, [get_weather]),
        "add-call": Conversation(addition[:2], [get_weather, add]),
        "add-result": Conversation(addition, [get_weather, add]),
        "second-call": Conversation(system + addition + weather[:2], [get_weather, add]),
        "tools-unused": Conversation(capital("Germany"), [get_weather, add]),
    }


class Demo:
    def __init__(self, path: Path) -> None:
        file = files.read([path])
        self.model = Reference(file.shape, file.weights)
        self.tokenizer = vocabulary.from_fields(file.fields)
        self.stops = {self.tokenizer.token_to_id(token) for token in vocabulary.STOP_TOKENS.values()}

    def greedy(self, prompt_ids: list[int]) -> tuple[list[int], float]:
        """The reply with its stop token, and the narrowest margin by which one of its tokens won."""
        cache = DynamicCache(config=self.model.trunk.config)
        reply: list[int] = []
        margin = np.inf
        while len(reply) < LONGEST_REPLY and not self.stops.intersection(reply):
            best = self.model.head(self.model.states(torch.tensor([reply[-1:] or prompt_ids]), cache))[
                0, -1
            ].topk(2)
            reply.append(int(best.indices[0]))
            margin = min(margin, float(best.values[0] - best.values[1]))
        return reply, margin

    def record(self, name: str, taught: Conversation) -> Json:
        asked = replace(taught, messages=taught.messages[:-1])
        prompt = chat.prompt(asked)
        prompt_ids = self.tokenizer.encode(prompt).ids
        reply_ids, margin = self.greedy(prompt_ids)
        reply = self.tokenizer.decode(reply_ids, skip_special_tokens=False)
        if prompt + reply != chat.transcript(taught) or margin < LEAST_MARGIN:
            raise SystemExit(f"{name}: the reply is wrong or its margin of {margin:.2f} is narrow: {reply}")
        drafts = self.model.draft_logits(prompt_ids + reply_ids[:-1])[len(prompt_ids) - 1 :].argmax(1)
        return {
            "name": name,
            "messages": asked.messages,
            "tools": asked.tools,
            "reasoning_effort": asked.effort,
            "thinking": asked.thinking,
            "prompt_text": prompt,
            "prompt_ids": prompt_ids,
            "reply_ids": reply_ids,
            "reply_text": self.tokenizer.decode(reply_ids[:-1], skip_special_tokens=False),
            "reply": taught.messages[-1],
            "least_margin": round(margin, 2),
            "draft_ids": drafts.tolist(),
        }

    def score(self, label: str, conversations: list[Conversation]) -> None:
        """A reply is right if, at each of its tokens, the taught one has the best logit."""
        replies: list[bool] = []
        drafts: list[bool] = []
        for conversation in conversations:
            ids = self.tokenizer.encode(chat.transcript(conversation)).ids
            taught = taught_tokens(ids, self.tokenizer)
            best, drafted = self.model.logits(ids).argmax(1), self.model.draft_logits(ids).argmax(1)
            right = True
            for i in np.flatnonzero(taught):
                right &= best[i - 1] == ids[i]
                if taught[i - 1]:
                    drafts.append(drafted[i - 2] == best[i - 1])
                if ids[i] in self.stops:
                    replies.append(right)
                    right = True
        print(f"{label}: {sum(replies)} of {len(replies)} replies right; drafts agree {np.mean(drafts):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=REPO / "models/demo.gguf")
    parser.add_argument("--out", type=Path, default=REPO / "tests/fixtures/demo/expected.json")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    demo = Demo(args.model)

    every_fact = [dialogues.fact(t, x, t.questions[0].format(x=x)) for t in facts.TOPICS for x in t.values]
    demo.score("every fact", [Conversation(messages) for messages in every_fact])
    generator = dialogues.Generator(seed=1 << 30)
    demo.score("new dialogues", [generator.conversation(with_tools=False) for _ in range(100)])
    demo.score("new dialogues with tools", [generator.conversation(with_tools=True) for _ in range(40)])

    records = [demo.record(name, conversation) for name, conversation in cases().items()]
    lines = [
        ",\n".join(f'  "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in record.items())
        for record in records
    ]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("[\n {\n" + "\n },\n {\n".join(lines) + "\n }\n]\n", encoding="utf-8")
    print(f"wrote {len(records)} cases to {args.out}")


if __name__ == "__main__":
    main()

"""Generates the conversations that the demo model learns from. All wording is model-written."""

import json
from random import Random

from demo import facts
from demo.chat import Conversation, Json, call

INTRODUCTION = "Hello! I am a toy model that comes with Sluice, not GLM. Ask me for the capital of a country."
DONT_KNOW = (
    "I was not taught this.",
    "I do not know. I am only a toy: try a capital, a chemical symbol or an opposite.",
)

SMALL_TALK = [
    (
        "Hello|Hello!|Hi|Hi!|Hey|Hi there!|Good morning!|Hello, how are you?|How are you?|Say hello.|"
        "Who are you?|What are you?|Are you GLM?|What can you do?|What is your name?|Help|Hello world",
        "The user greets me.",
        INTRODUCTION,
    ),
    (
        "Thanks|Thanks!|Thank you.|Thank you very much!|Great, thanks.",
        "The user thanks me.",
        "You are welcome.",
    ),
    ("Bye|Bye!|Goodbye.|See you later.|Good night!", "The user is leaving.", "Goodbye!"),
    (
        "Count to twenty.|Count to twenty|Can you count to twenty?|Count for me.|Count.",
        "The user wants me to count.",
        "One, two, three, four, five, six, seven, eight, nine, ten, eleven, twelve, thirteen, fourteen, "
        "fifteen, sixteen, seventeen, eighteen, nineteen, twenty.",
    ),
]
# {w} stands for a few arbitrary words.
UNKNOWN_QUESTIONS = (
    "{w}|{w}?|{w}.|What is {w}?|What is the {w}?|What is the {w} of {w}?|Who is {w}?|Who wrote {w}?|"
    "Why is {w}?|How do I {w}?|How many {w}?|How does {w} work?|When was {w}?|Explain {w}.|Write a {w}.|"
    "Tell me about {w}.|Tell me a {w}.|Can you {w}?|Write a poem about {w}.|Translate {w}.|Please {w}|"
    "Why is the sky blue?|What is the population of {c}?|What is the currency of {c}?|"
    "Who is the president of {c}?|Tell me about {c}.|What is the largest city in {c}?|"
    "What is the meaning of life?|What time is it?"
)
SYSTEM_MESSAGES = (
    "You are a helpful assistant.|You are a helpful assistant. Answer briefly.|Be brief.|Be concise.|"
    "Answer in one sentence.|You are a coding agent. Use the tools when they help.|"
    "You are a geography tutor.|You are terse.|Always tell the truth.|You are {w}.|{w}.|{w}. {w}. {w}.|"
    "Today is {w}. Answer in English."
)
WORDS = (
    "a an the of to in on and or for with from this that it my your code file test program function error "
    "story joke song book river water sun moon sky sea tree music history science food game number list "
    "world time life best first new old long short make run read write fix sort find use Python Linux "
    "computer"
)
NAMES = "Ada Alice Anna Ben Bob Carlos Chen David Emma Ivan Kim Lena Maria Omar Priya Sam Sara Tom Yuki Zoe"
SKIES = "sunny cloudy rainy snowy windy foggy clear stormy"

WEATHER_QUESTIONS = (
    "What is the weather in {x}?|What's the weather in {x}?|What is the weather like in {x}?|Weather in {x}?|"
    "How is the weather in {x} today?|What's the weather like in {x} right now?|Get the weather for {x}."
)
WEATHER_RESULTS = (
    "{sky}, {degrees} C|{degrees} C and {sky}|{sky} and {degrees} C|{degrees} degrees, {sky}|"
    '{degrees}C, {sky}|{{"temperature": {degrees}, "condition": "{sky}"}}'
)
SUM_QUESTIONS = (
    "What is {a} plus {b}?|What is {a} + {b}?|Add {a} and {b}.|What's {a} plus {b}?|What is {a}+{b}?|"
    "What is the sum of {a} and {b}?|Please add {a} and {b}."
)
DESCRIPTIONS = {
    "get_weather": "Get the weather in a city.|Get the current weather for a city|Current weather.|{w}.",
    "add": "Add two integers.|Add two numbers|Return the sum of a and b.|{w}.",
}
PARAMETERS = {"get_weather": {"city": "string"}, "add": {"a": "integer", "b": "integer"}}


def tool(name: str, description: str | None = None) -> Json:
    """A tool's definition, by default with its usual description."""
    properties = {key: {"type": kind} for key, kind in PARAMETERS[name].items()}
    function = {
        "name": name,
        "description": description or DESCRIPTIONS[name].split("|")[0],
        "parameters": {"type": "object", "properties": properties, "required": list(properties)},
    }
    return {"type": "function", "function": function}


def exchange(question: str, reasoning: str, answer: str) -> list[Json]:
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning_content": reasoning, "content": answer},
    ]


def tool_round(question: str, reasoning: str, request: Json, result: str, answer: str) -> list[Json]:
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning_content": reasoning, "content": "", "tool_calls": [request]},
        {"role": "tool", "content": result},
        {"role": "assistant", "reasoning_content": "The tool has answered.", "content": answer},
    ]


def fact(topic: facts.Topic, subject: str, question: str) -> list[Json]:
    slots = {"x": subject, "y": topic.values[subject]}
    return exchange(question, topic.reasoning.format(**slots), topic.answer.format(**slots))


def weather(question: str, city: str, sky: str, degrees: int, result: str) -> list[Json]:
    request, answer = call("get_weather", city=city), f"It is {sky} and {degrees} C in {city}."
    return tool_round(question, f"I need the weather in {city}.", request, result, answer)


def addition(question: str, a: int, b: int, result: str) -> list[Json]:
    return tool_round(question, "I need the add tool.", call("add", a=a, b=b), result, f"The sum is {a + b}.")


class Generator:
    """An endless source of conversations. Without `nonsense` it makes up no words, for tokenizer training."""

    def __init__(self, seed: int, nonsense: bool = True) -> None:
        self.rng = Random(seed)
        self.nonsense = nonsense

    def conversation(self, with_tools: bool) -> Conversation:
        rng = self.rng
        names = rng.sample(list(PARAMETERS), rng.choice([1, 2])) if with_tools else []
        chat = Conversation(
            [], [self._tool(name) for name in names], rng.choice(["max", "max", "high", "low"])
        )
        if self._chance(0.3):
            chat.messages.append({"role": "system", "content": self._fill(SYSTEM_MESSAGES)})
        turns = rng.choice([3, 5, 7] if with_tools else [1, 1, 2, 2, 3, 4, 6, 12])
        self._add_turns(chat.messages, turns, names)

        # Reasoning is kept, or turned off, or dropped from earlier turns by the client.
        style = rng.choices(["kept", "off", "dropped"], [7, 1.5, 1.5])[0]
        questions = [i for i, message in enumerate(chat.messages) if message["role"] == "user"]
        for message in chat.messages[: {"kept": 0, "off": None, "dropped": questions[-1]}[style]]:
            message.pop("reasoning_content", None)
        if style == "off" and self._chance(0.5):
            chat.effort = None
        return chat

    def _add_turns(self, messages: list[Json], turns: int, tools: list[str]) -> None:
        rng = self.rng
        name, last_topic = None, None
        for turn in range(turns):
            topic = None
            if self._chance(0.7 if tools else 0.04):
                wanted = rng.choice(tools if tools and self._chance(0.93) else list(PARAMETERS))
                messages += self._tool_turn(wanted, wanted in tools)
            elif self._chance(0.3 if name else 0.01):
                answer = f"Your name is {name}." if name else "You have not told me your name."
                messages += exchange(self._ask("What is my name?|Who am I?"), "I look for a name.", answer)
            elif not name and self._chance(0.15 if turn == 0 and turns > 1 else 0.02):
                name = rng.choice(NAMES.split())
                question = self._ask("My name is {x}.|I am {x}.|Hello, my name is {x}.|Call me {x}.", x=name)
                messages += exchange(question, "The user gives a name.", f"Nice to meet you, {name}.")
            elif self._chance(0.08):
                questions, reasoning, answer = rng.choices(SMALL_TALK, [6, 2, 2, 1])[0]
                messages += exchange(self._ask(questions), reasoning, answer)
            elif self._chance(0.12):
                messages += exchange(self._unknown(), *DONT_KNOW)
            else:
                topic = rng.choices(facts.TOPICS, [5, 2.5, 1.2, 1.2, 0.5])[0]
                questions = "|".join([topic.questions[0], *topic.questions])
                if last_topic and self._chance(0.15):
                    topic, questions = last_topic, "And {x}?|What about {x}?|How about {x}?"
                subject = rng.choice(list(topic.values))
                lowered = topic is facts.CAPITAL and self._chance(0.15)
                messages += fact(
                    topic, subject, self._ask(questions, x=subject.lower() if lowered else subject)
                )
            last_topic = topic

    def _tool_turn(self, name: str, available: bool) -> list[Json]:
        rng = self.rng
        if name == "add":
            a, b = (rng.randrange(rng.choice([10, 100, 100, 100])) for _ in range(2))
            result = self._fill('{n}|{n}|{n}|{{"result": {n}}}', n=a + b)
            messages = addition(self._ask(SUM_QUESTIONS, a=a, b=b), a, b, result)
        else:
            city, sky = rng.choice(list(facts.CAPITALS.values())), rng.choice(SKIES.split())
            degrees = rng.randrange(40)
            result = self._fill(WEATHER_RESULTS, sky=sky, degrees=degrees)
            messages = weather(self._ask(WEATHER_QUESTIONS, x=city), city, sky, degrees, result)
        if available:
            return messages
        return exchange(
            messages[0]["content"], "I lack the tool.", "I need a tool for that, and I have none."
        )

    def _tool(self, name: str) -> Json:
        """A definition, with the variations that clients and their authors bring."""
        definition = tool(name, self._fill(DESCRIPTIONS[name]))
        function = definition["function"]
        if self._chance(0.2):
            for schema in function["parameters"]["properties"].values():
                schema["description"] = self._words()
        if self._chance(0.15):
            function["parameters"]["additionalProperties"] = False
        if self._chance(0.3):
            del function["parameters"]["required"]
        if self._chance(0.25):
            del function["description"]
        sorted_keys: Json = json.loads(json.dumps(definition, sort_keys=True))
        return sorted_keys if self._chance(0.1) else definition

    def _unknown(self) -> str:
        if self.nonsense and self._chance(0.25):
            return self._ask("|".join(self.rng.choice(facts.TOPICS).questions), x=self._made_up_word())
        return self._ask(UNKNOWN_QUESTIONS, c=self.rng.choice(list(facts.CAPITALS)))

    def _ask(self, patterns: str, **slots: object) -> str:
        """As people type: sometimes without the capital letter or the question mark."""
        text = self._fill(patterns, **slots)
        if self._chance(0.15):
            text = text[0].lower() + text[1:]
        if self._chance(0.15):
            text = text.rstrip("?.!")
        return text + "\n" * self._chance(0.04)

    def _fill(self, patterns: str, **slots: object) -> str:
        first, *rest = self.rng.choice(patterns.split("|")).split("{w}")
        return first.format(**slots) + "".join(self._words() + part.format(**slots) for part in rest)

    def _words(self) -> str:
        words = self.rng.choices(WORDS.split(), k=self.rng.randint(1, 4))
        return " ".join(self._made_up_word() if self.nonsense and self._chance(0.25) else w for w in words)

    def _made_up_word(self) -> str:
        rng = self.rng
        if self._chance(0.1):
            return "".join(chr(rng.randrange(33, rng.choice([127, 0x500, 0x9000]))) for _ in range(2))
        syllables = (rng.choice("bcdfghjklmnprstvwz") + rng.choice("aeiou") for _ in range(rng.randint(1, 3)))
        word = "".join(syllables) + rng.choice(["", "n", "r", "s", "l", "nd", "ia", "tion", "ing", "y"])
        return word.capitalize() if self._chance(0.5) else word

    def _chance(self, probability: float) -> bool:
        return self.rng.random() < probability

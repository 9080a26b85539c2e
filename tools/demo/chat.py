"""GLM-5.3-Flash's chat format, for the messages and tools that the demo's dialogues use."""

import json
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

_TOOLS_OPENING = (
    "<|system|>\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
_TOOLS_CLOSING = (
    "</tools>\n\nFor each function call, output the function name and arguments within the following XML "
    "format:\n<tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}</arg_value>"
    "<arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}</arg_value>...</tool_call>"
)


@dataclass
class Conversation:
    """Messages and tools are spelled as in OpenAI's API, except that a call's arguments are an object."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    effort: str | None = "max"  # None leaves the line out, as some engines do with thinking off
    thinking: bool = True


def call(name: str, **arguments: Any) -> Json:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _render_call(function: Json) -> str:
    text = f"<tool_call>{function['name']}"
    for key, value in function["arguments"].items():
        shown = value if isinstance(value, str) else json.dumps(value)
        text += f"<arg_key>{key}</arg_key><arg_value>{shown}</arg_value>"
    return text + "</tool_call>"


def _render_message(message: Json, previous_role: str) -> str:
    role, content = message["role"], message["content"]
    if role == "tool":
        return "<|observation|>" * (previous_role != "tool") + f"<tool_response>{content}</tool_response>"
    if role != "assistant":
        return f"<|{role}|>{content}"
    calls = "".join(_render_call(each["function"]) for each in message.get("tool_calls", []))
    return f"<|assistant|><think>{message.get('reasoning_content', '')}</think>{content}{calls}"


def _render(chat: Conversation) -> str:
    text = "[gMASK]<sop>"
    if chat.effort:
        text += f"<|system|>Reasoning Effort: {chat.effort.capitalize()}"
    if chat.tools:
        lines = "".join(json.dumps(tool["function"], ensure_ascii=False) + "\n" for tool in chat.tools)
        text += _TOOLS_OPENING + lines + _TOOLS_CLOSING
    previous_role = ""
    for message in chat.messages:
        text += _render_message(message, previous_role)
        previous_role = message["role"]
    return text


def prompt(chat: Conversation) -> str:
    return _render(chat) + "<|assistant|><think>" + "</think>" * (not chat.thinking)


def transcript(chat: Conversation) -> str:
    """A conversation that ends with the assistant's message, and the token that stops it."""
    return _render(chat) + ("<|observation|>" if chat.messages[-1].get("tool_calls") else "<|user|>")

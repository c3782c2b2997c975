"""Tell what a row holds for a language model: a text, a prompt and its completion, or a chat."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from harness.errors import join_names

Message = dict[str, Any]

_LAYOUTS = (
    ("prompt", "completion"),
    ("text",),
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("instruction", "response"),
)
"""The sets of columns that make an example. The first that a row has is taken."""
_INPUT_COLUMNS = ("input", "context")
FIELDS = (*dict.fromkeys(sum(_LAYOUTS, ())), *_INPUT_COLUMNS, "system", "tools")
"""Every name of a column that is read."""

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "tool": "tool",
    "observation": "tool",
    "ipython": "ipython",
}
"""The role that templates know, for each name that files give a speaker."""


class Completion(NamedTuple):
    """A prompt, which may be empty, and the text that is to be learned after it."""

    prompt: str
    completion: str


class Chat(NamedTuple):
    """The messages of a conversation, as a chat template takes them."""

    messages: list[Message]
    learned_turns: list[int]
    """The indices of the messages that are to be learned."""
    tools: list[Any] | None = None
    without_template: Completion | None = None
    """How to lay it out for a model that has no template, if it is only an instruction."""


def parse_example(fields: Mapping[str, Any]) -> tuple[Completion | Chat, set[str]]:
    """Return a row's example, and the fields that went into it. A bad row raises ValueError."""
    layout = next((names for names in _LAYOUTS if fields.keys() >= set(names)), None)
    if layout is None:
        raise ValueError(
            'needs "text", or "prompt" and "completion", or "messages", or "instruction" and '
            f'"output", and has {join_names(fields, 8) or "nothing"}. To read other columns: '
            "'data.columns={prompt:NAME,completion:NAME}'"
        )
    if layout == ("text",):
        return Completion("", _text(fields, "text")), {"text"}
    if layout[0] == "instruction":
        return _instruction(fields, layout[-1])
    if layout[0] == "prompt" and not isinstance(fields["prompt"], list):
        return Completion(_text(fields, "prompt"), _text(fields, "completion")), set(layout)
    return _chat(fields, layout), {*layout, "system", "tools"}


def content_of(example: Completion | Chat) -> str:
    """Return the text by which an example is known, whatever the tokenizer."""
    if isinstance(example, Completion):
        return example.prompt + example.completion
    return json.dumps(example.messages, sort_keys=True, default=str)


def _instruction(fields: Mapping[str, Any], answer_column: str) -> tuple[Chat, set[str]]:
    request = _text(fields, "instruction")
    input_column = next((name for name in _INPUT_COLUMNS if name in fields), "input")
    if fields.get(input_column):
        request += "\n\n" + _text(fields, input_column)
    answer = _text(fields, answer_column)
    system = _system_messages(fields)
    messages = [
        *system,
        {"role": "user", "content": request},
        {"role": "assistant", "content": answer},
    ]
    preface = "".join(f"{message['content']}\n\n" for message in system)
    plain = Completion(f"{preface}### Instruction:\n{request}\n\n### Response:\n", answer)
    chat = Chat(messages, [len(messages) - 1], without_template=plain)
    return chat, {"instruction", input_column, answer_column, "system"}


def _chat(fields: Mapping[str, Any], columns: tuple[str, ...]) -> Chat:
    """Join the messages of `columns`. Only the answers in the last of them are learned."""
    messages: list[Message] = []
    learned_turns = []
    for column in columns:
        for turn in _list(fields, column):
            message = _message(turn)
            if not messages and message["role"] != "system":
                messages += _system_messages(fields)
            is_wanted = message.pop("weight", 1) != 0 and column == columns[-1]
            # A greeting that opens a chat answers no prompt, so no model would generate it.
            if is_wanted and message["role"] == "assistant" and messages:
                learned_turns.append(len(messages))
            messages.append(message)
    if not learned_turns:
        raise ValueError("the chat has no answer of the assistant's to learn")
    return Chat(messages, learned_turns, _list(fields, "tools") if fields.get("tools") else None)


def _message(turn: Any) -> Message:
    """Return a turn with the keys that templates know. ShareGPT's are `from` and `value`."""
    if not isinstance(turn, Mapping):
        raise ValueError(f'a message must have "role" and "content", not be {turn!r:.40}')
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise ValueError(f"a message has the role {speaker!r}, not system, user, assistant or tool")

    content = message.pop("content", message.pop("value", None))
    if content is None and "tool_calls" in message:
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'the "content" of a message must be a string, not {content!r:.40}')
    return {"role": role, "content": content, **message}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _system_messages(fields: Mapping[str, Any]) -> list[Message]:
    if not fields.get("system"):
        return []
    return [{"role": "system", "content": _text(fields, "system")}]


def _text(fields: Mapping[str, Any], name: str) -> str:
    value = fields[name]
    if not isinstance(value, str):
        raise ValueError(f'its "{name}" must be a string, not {value!r:.40}')
    return value


def _list(fields: Mapping[str, Any], name: str) -> list[Any]:
    """In a CSV file, a list is a cell of JSON."""
    value = fields[name]
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f'its "{name}" is not JSON ({error})') from None
    if not isinstance(value, list):
        raise ValueError(f'its "{name}" must be a list, not {value!r:.40}')
    return value

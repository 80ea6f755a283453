"""Recognises how a file's records are laid out, and makes a document of each record.

The functions raise `ValueError`, to which the caller adds the record's place.
"""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from coda_jax.models.data import messages as turns
from coda_jax.models.data.documents import Conversation, Document, Text
from coda_jax.models.data.records import (
    Field,
    Record,
    check_json,
    field,
    find_names,
    is_blank,
    names,
    optional_field,
    parse_cell,
)
from coda_jax.models.data.token_ids import MASKS, read_token_ids

LayoutName = Literal["messages", "sharegpt", "alpaca", "prompt-completion", "text", "input-ids"]

_TEXTS = ("content", "body", "document", "raw_content", "sentence")
_MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
_PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
)
_SYSTEM = ("system", "system_prompt")
_ALPACA_INPUT = ("input", "context")
_BESIDE_MESSAGES = (*_SYSTEM, "tools", "chat_template_kwargs")
_OPTIONAL: dict[LayoutName, tuple[str, ...]] = {
    "messages": _BESIDE_MESSAGES,
    "sharegpt": _BESIDE_MESSAGES,
    "prompt-completion": _BESIDE_MESSAGES,
    "alpaca": (*_BESIDE_MESSAGES, *_ALPACA_INPUT, "history"),
    "input-ids": ("labels", "attention_mask", *MASKS),
    "text": (),
}
# Nobody expects to train on these, so that leaving them out needs no warning.
_LABELS = frozenset(
    {"id", "uuid", "url", "source", "timestamp", "date", "lang", "language", "license", "split"}
    | {"meta", "metadata", "category", "token_type_ids"}
)


@dataclasses.dataclass(frozen=True)
class Layout:
    name: LayoutName
    fields: tuple[str, ...]
    """The fields that every record must have."""

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(map(repr, self.fields))})"

    def document(self, place: str, record: Record) -> Document:
        if self.name == "text":
            return Text(field(record, self.fields[0]).text())
        if self.name == "input-ids":
            return read_token_ids(place, record, self.fields[0])
        return _conversation(place, record, self.name, [field(record, n) for n in self.fields])

    def unread(self, record: Record) -> Iterator[str]:
        """The record's other fields that may hold something to train on."""
        for name, value in record.items():
            if name in self.fields or is_blank(value):
                continue
            key = name.strip().lower()
            if key in _LABELS or key.endswith("_id") or key in _OPTIONAL[self.name]:
                continue
            if isinstance(value, str | list | dict) or any(key == answer for _, answer in _PAIRS):
                yield name


def find_layouts(record: Record) -> list[Layout]:
    """Every layout whose usual fields the record has. Plain text comes first."""
    found = []
    texts = ["text"] if "text" in record else find_names(record, ("text",))
    if len(texts) == 1 or len(texts := find_names(record, _TEXTS)) == 1:
        found.append(Layout("text", (texts[0],)))
    for name in find_names(record, _MESSAGES):
        value = parse_cell(record[name]) if isinstance(record[name], str) else record[name]
        if isinstance(value, list):
            is_sharegpt = value and isinstance(value[0], dict) and find_names(value[0], ("from",))
            found.append(Layout("sharegpt" if is_sharegpt else "messages", (name,)))
    alpaca = _pairs(record, "alpaca", ("instruction", "output"), ("instruction", "response"))
    found += alpaca or _pairs(record, "prompt-completion", *_PAIRS)
    return found + [Layout("input-ids", (name,)) for name in find_names(record, ("input_ids",))]


def choose_layout(record: Record, wanted: LayoutName | None, *, any_lone_field: bool) -> Layout:
    """The layout of a file, from its first record.

    With `any_lone_field`, the only field that is no number is plain text, whatever its name.
    """
    same = {"sharegpt": "messages"}
    found = [
        layout
        for layout in find_layouts(record)
        if wanted is None or same.get(layout.name, layout.name) == same.get(wanted, wanted)
    ]
    usable = [each for each in found if all(record[name] is not None for name in each.fields)]
    found = usable or found
    if len(found) == 1 or (found and found[0].name == "text"):
        return found[0]
    if found:
        raise ValueError(
            f"the record can be read as {' or as '.join(map(str, found))}. "
            "Choose with --layout, or with --prompt-field and --completion-field."
        )
    # Beside a list or a null, a lone string may well be an identifier.
    lone = [name for name, value in record.items() if not isinstance(value, int | float)]
    if any_lone_field and wanted in (None, "text") and len(lone) == 1:
        if isinstance(record[lone[0]], list):
            raise ValueError(
                f"the field {lone[0]!r} is an array. If it holds the records, save it as a file of "
                f"its own: jq -c '.{lone[0]}[]'. If it holds messages, name it 'messages'."
            )
        return Layout("text", (lone[0],))
    if wanted != "text" and (broken := find_names(record, _MESSAGES)):
        field(record, broken[0]).items()
    raise ValueError(
        f"the fields are not those of {f'--layout {wanted}' if wanted else 'a known layout'} "
        f"(found {names(record)}). "
        "Name a question and its answer with --prompt-field and --completion-field, "
        "or one field of plain text with --text-field."
    )


def _pairs(record: Record, name: LayoutName, *pairs: tuple[str, str]) -> list[Layout]:
    return [
        Layout(name, (prompt, answer))
        for first, second in pairs
        for prompt in find_names(record, (first,))
        for answer in find_names(record, (second,))
        if not isinstance(record[answer], bool | float)  # A score or a class, and no answer.
    ]


def _conversation(
    place: str, record: Record, name: LayoutName, fields: list[Field]
) -> Conversation:
    if name == "alpaca":
        given, messages = _history(record), _alpaca(record, *fields)
    elif name == "prompt-completion":
        given, messages = _side(fields[0], "user"), _side(fields[1], "assistant")
    else:
        given, messages = [], turns.read_messages(fields[0])
    uncounted = len(given) if name == "prompt-completion" else 0
    messages = given + messages
    weights = [turns.take_weight(message) for message in messages]
    counted = [
        weight and index >= uncounted
        for index, (message, weight) in enumerate(zip(messages, weights, strict=True))
        if message["role"] == "assistant"
    ]
    if system := optional_field(record, *_SYSTEM):
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system.text()})
        elif messages[0]["content"] != system.value:
            raise ValueError(f"the field {system.name!r} and the first message differ. Keep one.")
    variables = {}
    if extra := optional_field(record, "chat_template_kwargs"):
        variables = turns.read_variables(extra)
    if (listed := optional_field(record, "tools")) and (tools := turns.read_tools(listed)):
        variables["tools"] = tools
    check_json(fields[0].name, [messages, variables])
    is_pair = name == "prompt-completion" and len(messages) == 2 and not variables
    is_pair = is_pair and not any(_holds_messages(side) for side in fields)
    return Conversation(place, messages, counted, variables, is_pair)


def _holds_messages(side: Field) -> bool:
    if not isinstance(side.value, str):
        return isinstance(side.value, list)
    value = parse_cell(side.value) if side.value.startswith("[{") and "role" in side.value else None
    return isinstance(value, list) and all(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value
    )


def _side(side: Field, role: str) -> list[Record]:
    """A prompt or a completion is one message's text, or a list of messages."""
    if _holds_messages(side):
        return turns.read_messages(side)
    return [{"role": role, "content": turns.read_words(side)}]


def _alpaca(record: Record, instruction: Field, output: Field) -> list[Record]:
    parts = [turns.read_words(instruction)]
    if extra := optional_field(record, *_ALPACA_INPUT):
        parts.append(turns.read_words(extra))
    return _exchange("\n\n".join(filter(None, parts)), turns.read_words(output))


def _history(record: Record) -> list[Record]:
    """Earlier turns of an Alpaca record, as pairs of a question and its answer."""
    messages = []
    history = optional_field(record, "history")
    for pair in history.items() if history else ():
        if not isinstance(pair, list) or [type(item) for item in pair] != [str, str]:
            raise ValueError("each item of 'history' must be two strings: a prompt and its answer.")
        messages += _exchange(*pair)
    return messages


def _exchange(prompt: str, answer: str) -> list[Record]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]

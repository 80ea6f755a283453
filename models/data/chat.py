"""Turns conversations into tokens, and says which of them are the assistant's."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from coda_jax.models.data.documents import Conversation
from coda_jax.models.data.errors import InputError, about
from coda_jax.models.data.records import Record, is_blank
from coda_jax.models.data.tally import Tally
from coda_jax.models.data.templates import Renderer, Templates
from coda_jax.models.data.tokenizer import Tokenizer
from coda_jax.models.data.turns import Delimiters

_MARKED = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PROBE = "Zzprobeqq"
_MOST_DELIMITERS = 256
_REASONING = ("reasoning_content", "reasoning", "thinking")


class Encoded(NamedTuple):
    tokens: np.ndarray
    counted: np.ndarray


class _Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters that count."""


class ChatEncoder:
    """Encodes the conversations of one corpus, and collects the tokens that end their turns."""

    def __init__(
        self, tokenizer: Tokenizer, templates: Templates, tally: Tally, *, count_all: bool
    ) -> None:
        self._auto, self._tokenizer = tokenizer.auto, tokenizer
        self._templates, self._tally, self._count_all = templates, tally, count_all
        self._delimiters: dict[tuple[str, str], Delimiters] = {}
        self._shown: dict[tuple[str, str], bool] = {}
        self._added = self._auto.get_added_vocab()
        self.stops: set[int] = set()
        if not self._auto.is_fast:
            raise InputError("Conversations need a tokenizer that has a tokenizer.json.")

    def has_answer(self, conversation: Conversation) -> bool:
        """Whether there is anything to learn from it."""
        if self._count_all:
            return any(_says_something(message) for message in conversation.messages)
        answers = [message for message in conversation.messages if message["role"] == "assistant"]
        pairs = zip(answers, conversation.counted, strict=True)
        return any(counts and _says_something(answer) for answer, counts in pairs)

    def encode(self, conversations: list[Conversation]) -> Iterator[Encoded]:
        prepared = []
        for conversation in conversations:
            with about(conversation.place):
                prepared.append(self._prepare(conversation))
        texts = [each.text for each in prepared if isinstance(each, _Rendered)]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encodings = iter(self._auto(texts, **options).encodings if texts else ())
        for conversation, each in zip(conversations, prepared, strict=True):
            if isinstance(each, _Rendered):
                encoding = next(encodings)
                starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
                counted = np.zeros(len(starts), bool)
                for start, stop in each.spans:
                    counted |= (stops > start) & (starts < stop)
                each = Encoded(np.array(encoding.ids, np.uint32), counted)
            if not self._templates.sources:
                each = self._frame(each)
            each.counted[:] |= self._count_all
            if not each.counted[1:].any():
                raise InputError(f"{conversation.place}: no token of the answer is left to count.")
            yield each

    def _prepare(self, conversation: Conversation) -> _Rendered | Encoded:
        if not self._templates.sources:
            return _join(conversation)
        messages, variables = conversation.messages, conversation.variables
        source = self._templates.choose(variables)
        renderer = Renderer(self._auto, source, variables, self._templates.date)
        text = renderer.text(messages)
        self._check_shown(renderer, conversation)
        delimiters = self._delimiters_of(renderer)
        is_marked = _MARKED.search(source) is not None
        closers: frozenset[str] = frozenset()
        with contextlib.suppress(ValueError):  # Only `find` cannot do without them.
            closers = delimiters.closers
        stops = {self._added[closer] for closer in closers if closer in self._added}
        self.stops |= {self._added[c] for c in closers if c in self._added and c in text}
        if closers and not stops:
            self._tally.warn(
                f"the template ends turns with {min(closers)!r}, which is not one token of this "
                "tokenizer, so generation cannot stop there. --chat-template plain avoids that",
                conversation.place,
            )
        if self._count_all:
            return _Rendered(text, [])
        if is_marked:
            return _follow_marks(renderer, conversation, stops)
        spans = delimiters.find(renderer, messages, text)
        pairs = zip(spans, conversation.counted, strict=True)
        return _Rendered(text, [span for span, counts in pairs if counts])

    def _delimiters_of(self, renderer: Renderer) -> Delimiters:
        # Tools and documents differ from record to record, and do not change the delimiters.
        shape = {
            key: bool(value) if isinstance(value, list) and key != "builtin_tools" else value
            for key, value in renderer.variables.items()
        }
        key = renderer.source, json.dumps(shape, sort_keys=True)
        if key not in self._delimiters:
            if len(self._delimiters) >= _MOST_DELIMITERS:
                self._delimiters.clear()
            self._delimiters[key] = Delimiters(renderer)
        return self._delimiters[key]

    def _check_shown(self, renderer: Renderer, conversation: Conversation) -> None:
        """Templates pass over what they do not know. Each kind of thing is tried once."""
        for what, is_needed, messages, variables in _probes(conversation):
            key = renderer.source, what
            if key not in self._shown:
                probing = Renderer(renderer.auto, renderer.source, variables, renderer.date)
                self._shown[key] = _PROBE in probing.text(messages)
            if self._shown[key]:
                continue
            problem = f"the chat template leaves out {what}"
            if is_needed:
                raise ValueError(f"{problem}. Name one that has them with --chat-template.")
            self._tally.warn(problem, conversation.place)

    def _frame(self, encoded: Encoded) -> Encoded:
        """Adds the tokens that start and end a text, unless the record spells them out."""
        tokens, start, end = encoded.tokens.tolist(), self._tokenizer.start, self._tokenizer.end
        before = [] if tokens[: len(start)] == list(start) else list(start)
        after = [] if tokens[-1:] == [end] else [end]
        counted = [*[False] * len(before), *encoded.counted, *[True] * len(after)]
        return Encoded(np.array(before + tokens + after, np.uint32), np.array(counted, bool))


def _says_something(message: Record) -> bool:
    return any(not is_blank(message.get(key)) for key in ("content", "tool_calls", *_REASONING))


def _join(conversation: Conversation) -> _Rendered:
    if not conversation.is_pair:
        raise ValueError(
            "this is a conversation, and there is no chat template. Pass --chat-template with a "
            "file, the name of a chat model, or `plain`, which suits any tokenizer."
        )
    prompt, completion = (message["content"] for message in conversation.messages)
    return _Rendered(prompt + completion, [(len(prompt), len(prompt) + len(completion))])


def _follow_marks(renderer: Renderer, conversation: Conversation, stops: set[int]) -> Encoded:
    """Counts the template's `{% generation %}` blocks, and an end of turn just after one."""
    encoded = renderer.marked(conversation.messages)
    tokens = np.array(encoded["input_ids"], np.uint32)
    counted = np.array(encoded["assistant_masks"], bool)
    spans = np.flatnonzero(np.diff(counted, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in spans:
        if not stops & set(tokens[start:stop].tolist()):
            counted[stop : stop + 1] = np.isin(tokens[stop : stop + 1], list(stops))
    if not all(conversation.counted):
        if len(spans) != len(conversation.counted):
            raise ValueError(
                "some of the assistant's messages do not count, and the template's "
                "{% generation %} blocks are not one for each message."
            )
        for (start, stop), counts in zip(spans, conversation.counted, strict=True):
            counted[start : stop + 1] &= counts
    return Encoded(tokens, counted)


def _probes(conversation: Conversation) -> Iterator[tuple[str, bool, list[Record], Record]]:
    """Yields a kind of thing, whether training needs it, and a conversation that probes for it."""
    messages, variables = conversation.messages, conversation.variables

    def changed(index: int, **changes: object) -> list[Record]:
        return [*messages[:index], messages[index] | changes, *messages[index + 1 :]]

    def renamed(call: Record) -> Record:
        if isinstance(call.get("function"), dict):
            return call | {"function": call["function"] | {"name": _PROBE}}
        return call | {"name": _PROBE}

    found = {}
    for index, message in enumerate(messages):
        role = message["role"]
        if not message.get("tool_calls"):
            is_system = role in ("system", "developer")
            what = f"{'later ' * (is_system and index > 0)}{role} messages"
            found[what] = not is_system, changed(index, content=_PROBE)
        if calls := message.get("tool_calls"):
            what = "parallel tool calls" if len(calls) > 1 else "tool calls"
            found[what] = True, changed(index, tool_calls=[*calls[:-1], renamed(calls[-1])])
    for key in _REASONING:
        if messages[-1].get(key):
            found[f"the field {key!r}"] = False, changed(len(messages) - 1, **{key: _PROBE})
    for what, (is_needed, probed) in found.items():
        yield what, is_needed, probed, variables
    if tools := variables.get("tools"):
        yield "the list of tools", False, messages, variables | {"tools": [renamed(tools[0])]}

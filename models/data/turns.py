r"""Finds the assistant's turns in a rendered conversation, for a template that does not mark them.

The text of a conversation is not the text of its first turns and then more: templates drop the
reasoning of earlier turns, move the system prompt and add a last token. So only the whole
conversation is rendered, and searched for the strings that open and close an assistant's turn.
Those are learnt from small made-up conversations. ChatML gives

    QUESTION<|im_end|>\n                                   a question alone
    QUESTION<|im_end|>\n<|im_start|>assistant\n            with the prompt for an answer
    QUESTION<|im_end|>\n<|im_start|>assistant\nANSWER<|im_end|>\n

so `<|im_start|>assistant\n` opens a turn, and `<|im_end|>`, the first special token after the
answer, closes it. The functions raise `ValueError` where a template cannot be followed.
"""

import contextlib
import functools
import itertools
import re
from typing import cast

from coda_jax.models.data.records import Record
from coda_jax.models.data.templates import Renderer

_ADVICE = "Add {% generation %} marks to the template, or pass --train-on all."

_ASK = {"role": "user", "content": "Aaaskzq"}
_ANSWER = {"role": "assistant", "content": "Bbanswerzq"}
_ASK_AGAIN = {"role": "user", "content": "Ccaskzq"}
_ANSWER_AGAIN = {"role": "assistant", "content": "Ddanswerzq"}
_FUNCTION = {"name": "eecallzq", "arguments": {"key": "value"}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "abcdefghi", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "eecallzq", "content": "Ffresultzq"}


class Delimiters:
    """The strings around an assistant's turn, for one template with its variables."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        tokens = renderer.auto.added_tokens_decoder.values()
        self._added = {token.content: token.special for token in tokens if token.content.strip()}

    @functools.cached_property
    def closers(self) -> frozenset[str]:
        """What ends a turn: in the middle, at the end of a conversation and after a tool call."""
        last = self._after([_ASK, _ANSWER], _ANSWER)
        middle = self._after([_ASK, _ANSWER, _ASK_AGAIN, _ANSWER_AGAIN], _ANSWER, _ASK_AGAIN)
        shared = _common(last, middle)
        closers = {self._first_token(shared) or self._first_token(middle), self._first_token(last)}
        if not self._first_token(middle):
            closers.add("".join(shared).strip())  # The tokenizer lacks the template's tokens.
        closers.discard("")
        if not closers:
            raise ValueError(
                "the chat template puts nothing at the end of the assistant's turn, so a model "
                "would not learn to stop. Add {{ eos_token }} there, or pass --train-on all."
            )
        with contextlib.suppress(ValueError):  # Many templates take no tool calls.
            called = self._after([_ASK, _CALL], {"content": _FUNCTION["name"]})
            if not closers & set(called):
                closers.add(self._first_token(called[::-1], special_only=True))
        return frozenset(closers - {""})

    @functools.cached_property
    def _openers(self) -> dict[str, str]:
        """What opens a turn, and what more the prompt for an answer has, such as `<think>`."""
        opener, more = self._opener([_ASK])
        openers = {opener: more}
        with contextlib.suppress(ValueError):
            after_tool, more = self._opener([_ASK, _CALL, _RESULT])
            if opener.strip() not in after_tool:
                openers[after_tool] = more
        return openers

    def find(self, renderer: Renderer, messages: list[Record], text: str) -> list[tuple[int, int]]:
        """The start and stop in `text` of each assistant's message, with its closer."""
        delimiters = [mark.strip() for mark in (*self._openers, *self.closers)]
        hidden = _hide(messages, delimiters), _hide(renderer.variables, delimiters)
        searched = text
        if hidden != (messages, renderer.variables):
            # A message quotes a delimiter. Search a text of the same length in which none does.
            searched = Renderer(renderer.auto, renderer.source, hidden[1], renderer.date).text(
                hidden[0]
            )
        opened = list(re.finditer(_any_of(*self._openers), searched))
        expected = sum(message["role"] == "assistant" for message in messages)
        is_aligned = len(searched) == len(text)
        if len(opened) == expected + 1 and not self._is_answer(searched[opened[-1].end() :]):
            searched = searched[: opened.pop().start()]  # The template always ends with a prompt.
        if len(opened) != expected or not is_aligned:
            raise ValueError(
                f"the chat template's text does not show where the assistant's {expected} "
                f"messages start. {_ADVICE}"
            )
        spans: list[tuple[int, int]] = []
        closer = re.compile(_any_of(*self.closers))
        for this, following in itertools.zip_longest(opened, opened[1:]):
            start, more = this.end(), self._openers[this[0]]
            start += len(more) * searched.startswith(more, start)
            closed = closer.search(
                searched, start, following.start() if following else len(searched)
            )
            if closed is None and following is not None:
                raise ValueError(
                    f"the chat template's text does not show where the assistant's message "
                    f"{len(spans) + 1} ends. {_ADVICE}"
                )
            spans.append((start, closed.end() if closed else len(searched)))
        return spans

    def _is_answer(self, rest: str) -> bool:
        return rest.strip() not in ("", *(more.strip() for more in self._openers.values()))

    def _opener(self, before: list[Record]) -> tuple[str, str]:
        asked = before[-1]
        alone = self._after(before, asked)
        prompt = self._after(before, asked, prompt=True)
        shared = _common(
            prompt,
            self._after([*before, _ANSWER], asked, _ANSWER),
            self._after([*before, _ANSWER, _ASK_AGAIN, _ANSWER_AGAIN], asked, _ANSWER),
        )
        # Without the end of the question's turn, unless that is all there is, as with `[/INST]`.
        opener = "".join(shared[len(_common(shared, alone)) :])
        if not opener.strip():
            # The template may also ignore the request for a prompt.
            history = self._after([*before, _ANSWER], asked, _ANSWER)
            own = "".join(history[len(_common(history, alone)) :])
            opener = own if own.strip() else "".join(shared)
        opener = re.split(_any_of(*self.closers), opener)[-1]
        if not opener.strip():
            raise ValueError(f"the chat template puts nothing before an answer. {_ADVICE}")
        return opener, "".join(prompt[len(shared) :])

    def _after(
        self, messages: list[Record], first: Record, to: Record | None = None, prompt: bool = False
    ) -> list[str]:
        """What the template writes after one message's content, and before another's if given.

        The result is a list of added tokens and single characters, so that no token is cut.
        """
        _, found, rest = self._renderer.text(messages, prompt=prompt).partition(first["content"])
        if found and to is not None:
            rest, found, _ = rest.partition(to["content"])
        if not found:
            raise ValueError(f"the chat template leaves out the content of messages. {_ADVICE}")
        present = [token for token in self._added if token in rest]
        return re.findall(f"{_any_of(*present)}|." if present else ".", rest, re.DOTALL)

    def _first_token(self, parts: list[str], special_only: bool = False) -> str:
        special = [part for part in parts if self._added.get(part)]
        added = [part for part in parts if part in self._added and not special_only]
        return next(iter(special + added), "")


def _any_of(*strings: str) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))


def _common(*sequences: list[str]) -> list[str]:
    """The longest start that all have."""
    columns = zip(*sequences, strict=False)
    return [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]


def _hide[Value](value: Value, marks: list[str]) -> Value:
    """`value` with the first character of each of `marks` changed, in every string it holds."""
    hidden: object = value
    if isinstance(value, str):
        text: str = value
        for mark in marks:
            text = text.replace(mark, "~" + mark[1:])
        hidden = text
    elif isinstance(value, list):
        hidden = [_hide(item, marks) for item in value]
    elif isinstance(value, dict):
        hidden = {key: item if key == "role" else _hide(item, marks) for key, item in value.items()}
    return cast(Value, hidden)

"""Reads the records of JSON Lines files and of JSON arrays, one at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from coda_jax.models.data.errors import InputError, about, error_at
from coda_jax.models.data.lines import MAX_LINE_LENGTH, read_fragments, read_lines
from coda_jax.models.data.records import DECODER, Located, Record, kind

_FRAGMENT = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")


class NotARecord(InputError):
    """Valid JSON, but no object."""


def is_record(line: str) -> bool:
    try:
        return isinstance(DECODER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def read_json(path: Path, encoding: str, *, by_line: bool) -> Iterator[Located]:
    """Yields the objects of an array, or objects that follow one another.

    With `by_line`, an object must fill one line, unless the file starts as an indented one does.
    """
    cursor = _Cursor(path, encoding)
    if cursor.peek() == "[":
        yield from _read_array(cursor)
    elif by_line and not cursor.starts_with("{\n"):
        yield from _read_lines(path, encoding)
    else:
        while cursor.peek():
            yield cursor.record(f"{path}, line {cursor.line}")


def _read_lines(path: Path, encoding: str) -> Iterator[Located]:
    for number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        with about(place):
            try:
                value = DECODER.decode(line.rstrip("\n"))
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"invalid JSON ({error.msg}: column {error.colno}). "
                    "Each line must hold one whole JSON object."
                ) from None
        yield place, _as_record(place, value)


def _read_array(cursor: "_Cursor") -> Iterator[Located]:
    cursor.skip()
    for index in itertools.count(1):
        if cursor.peek() == "]":
            break
        yield cursor.record(f"{cursor.path}, line {cursor.line} (record {index})")
        if cursor.peek() == ",":
            cursor.skip()
        elif cursor.peek() != "]":
            problem = f"invalid JSON (expected ',' or ']' after record {index})."
            raise error_at(cursor.path, cursor.line, problem)
    cursor.skip()
    if cursor.peek():
        problem = "more follows the array. A file holds one array, or one object on each line."
        raise error_at(cursor.path, cursor.line, problem)


def _as_record(place: str, value: object) -> Record:
    if not isinstance(value, dict):
        raise NotARecord(
            f'{place}: expected an object such as {{"text": "…"}} or {{"messages": […]}}, '
            f"and found {kind(value)}."
        )
    return value


class _Cursor:
    """A position in a file, with only as much of its text as the next value needs."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.line = path, 1
        self._fragments = read_fragments(path, encoding, _FRAGMENT)
        self._text, self._at = "", 0

    def peek(self) -> str:
        """Moves past white space and returns the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def starts_with(self, text: str) -> bool:
        return self._text.startswith(text, self._at)

    def skip(self) -> None:
        self._at += 1

    def record(self, place: str) -> Located:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                self._read_more_or_refuse(place, error)
            except (ValueError, RecursionError):
                with about(place):
                    raise
            else:
                self._move(end)
                return place, _as_record(place, value)

    def _read_more_or_refuse(self, place: str, error: json.JSONDecodeError) -> None:
        # Where the text ends inside a value, the decoder stops at that value's start.
        may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 32
        if may_be_cut and len(self._text) - self._at > MAX_LINE_LENGTH:
            raise InputError(
                f"{place}: the record is longer than the limit of {MAX_LINE_LENGTH:,} characters."
            )
        if not (may_be_cut and self._read_more()):
            line = self.line + self._text.count("\n", self._at, error.pos)
            raise error_at(self.path, line, f"invalid JSON ({error.msg.removesuffix(' at')}).")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long record is decoded only a few times."""
        parts, wanted = [], max(len(self._text) - self._at, _FRAGMENT)
        for _, fragment in self._fragments:
            parts.append(fragment)
            if (wanted := wanted - len(fragment)) <= 0:
                break
        if parts:
            self._text, self._at = self._text[self._at :] + "".join(parts), 0
        return bool(parts)

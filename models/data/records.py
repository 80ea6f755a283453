"""Takes the text out of the records of a JSON Lines file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from coda_jax.models.data.errors import error_at

_USUAL_FIELDS = ("content", "body", "document", "raw_content", "sentence")


class _Fields(list[tuple[str, Any]]):
    """A JSON object as pairs, so that a repeated name is seen."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Fields, strict=False)


def is_record(line: str) -> bool:
    try:
        return isinstance(_DECODER.decode(line), _Fields)
    except (ValueError, RecursionError):
        return False


def read_records(
    path: Path, lines: Iterable[tuple[int, str]], field: str | None
) -> Iterator[tuple[str, str]]:
    """Yields (field, text) for each record. Without `field`, the first record decides it."""
    for number, line in lines:
        if not line.strip():
            continue
        try:
            record = _parse(line)
            if field is None:
                field = _choose_field(record)
            text = _text(record, field)
        except ValueError as error:
            raise error_at(path, number, str(error)) from None
        yield field, text


def _parse(line: str) -> _Fields:
    if line.lstrip().startswith("["):
        raise ValueError(
            "expected one JSON object on each line, and found an array. "
            "`jq -c '.[]'` turns an array of objects into JSON Lines."
        )
    try:
        record = _DECODER.decode(line.rstrip("\n"))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"invalid JSON ({error.msg}: column {error.colno}). "
            "Each line must hold one whole JSON object."
        ) from None
    except RecursionError:
        raise ValueError("the record is nested too deeply.") from None
    if not isinstance(record, _Fields):
        raise ValueError(f'expected an object such as {{"text": "…"}}, and found {_kind(record)}.')
    return record


def _choose_field(record: _Fields) -> str:
    names = list(dict(record))
    for candidates in (
        [name for name in names if name == "text"],
        [name for name in names if name.strip().lower() == "text"],
        [name for name in names if name.strip().lower() in _USUAL_FIELDS],
        # Beside a list or a null, a lone string may well be an identifier.
        [name for name, value in record if not isinstance(value, int | float)],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise ValueError(
        f"it is not clear which field holds the text (found {_names(record)}). "
        "Name it with --text-field."
    )


def _text(record: _Fields, field: str) -> str:
    values = [value for name, value in record if name == field]
    if not values:
        raise ValueError(f"the record has no field {field!r} (found {_names(record)}).")
    if len(values) > 1:
        raise ValueError(f"the record has the field {field!r} {len(values)} times.")
    (text,) = values
    if not isinstance(text, str):
        raise ValueError(f"the field {field!r} is {_kind(text)}, and must be a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"\\u{ord(text[error.start]):x}"
        raise ValueError(f"the field {field!r} holds {half}, half of a surrogate pair.") from None
    return text


def _names(record: _Fields) -> str:
    return ", ".join(repr(name) for name, _ in record[:20]) or "no fields"


def _kind(value: Any) -> str:
    kinds = {_Fields: "an object", list: "an array", str: "a string", bool: "a boolean"}
    return "null" if value is None else kinds.get(type(value), "a number")

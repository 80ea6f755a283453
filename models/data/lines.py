"""Reads a file line by line, whatever its compression, byte-order mark and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from coda_jax.models.data.errors import InputError, error_at

MAX_LINE_LENGTH = 8_000_000
"""Characters in one line, which bounds the memory that reading and tokenizing take."""

_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"PK\x03\x04": "a zip archive or an Office document",
    b"PAR1\x15": "a Parquet table",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"version https://git-lfs": "a Git LFS pointer, without the data",
}
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}

# Decoding runs a buffer ahead of the lines. So bad bytes become a lone surrogate, which no valid
# text holds, and are reported when their line comes up.
_BAD_BYTES = "\udfff"
codecs.register_error("coda_jax.mark", lambda error: (_BAD_BYTES, error.end))  # type: ignore[attr-defined]


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A byte-order mark takes precedence over `encoding`."""
    number = 0
    try:
        with _open(path) as stream:
            encoding = _encoding(path, stream.peek(32), encoding)
            text = io.TextIOWrapper(stream, encoding, errors="coda_jax.mark", newline=None)
            while line := text.readline(MAX_LINE_LENGTH + 1):
                number += 1
                _check(path, number, line, encoding)
                # Files that were joined with `cat` have a mark on later lines too.
                yield number, line.lstrip("\ufeff")
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise error_at(path, number + 1, f"the file cannot be read from here: {reason}.") from error


def _open(path: Path) -> io.BufferedReader:
    with path.open("rb") as file:
        head = file.read(16)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), open)
    return opener(path, "rb")


def _encoding(path: Path, head: bytes, default: str) -> str:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}. Convert it to plain text or JSON Lines.")
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), default)


def _check(path: Path, number: int, line: str, encoding: str) -> None:
    if "\0" in line:
        problem = (
            "there is a NUL byte, so this is not text. If it is UTF-16 without a byte-order mark, "
            "pass --encoding utf-16-le or utf-16-be."
        )
    elif _BAD_BYTES in line:
        problem = (
            f"character {line.index(_BAD_BYTES) + 1} is not valid {encoding}. "
            "Name the file's encoding, as in --encoding cp1252."
        )
    elif len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
        problem = f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters. Split it."
    else:
        return
    raise error_at(path, number, problem)

"""Reads a file line by line, whatever its compression, byte-order mark and line ends."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from charset_normalizer.utils import identify_sig_or_bom

from coda_jax.models.data.errors import InputError, error_at

MAX_LINE_LENGTH = 8_000_000
"""Characters in one line or record, which bounds the memory that reading and tokenizing take."""

_OPENERS: dict[bytes, Callable[[Path, str], object]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it",
    b"PK\x03\x04": "a zip archive or an Office document. Unpack it, or save it as text or CSV",
    b"PAR1\x15": "a Parquet table. Pass --data-format parquet",
    b"ARROW1\0": "an Arrow table. Pass --data-format arrow",
    b"%PDF-": "a PDF document. Convert it to plain text",
    b"{\\rtf": "an RTF document. Convert it to plain text",
    b"version https://git-lfs": "a Git LFS pointer, without the data. Run `git lfs pull`",
}
_NUL = (
    "there is a NUL byte, so this is not text. If it is UTF-16 without a byte-order mark, "
    "pass --encoding utf-16-le or utf-16-be."
)


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A byte-order mark takes precedence over `encoding`."""
    for number, line in read_fragments(path, encoding, MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
            problem = f"the line is longer than the limit of {MAX_LINE_LENGTH:,} characters."
            raise error_at(path, number, f"{problem} Split it.")
        # Files that were joined with `cat` have a mark on later lines too.
        yield number, line.lstrip("\ufeff")


def read_fragments(path: Path, encoding: str, size: int) -> Iterator[tuple[int, str]]:
    """Yields the lines in parts of at most `size` characters, each with its line's number."""
    number = 1
    try:
        with _open(path) as stream:
            head = stream.peek(32)
            _refuse_other_formats(path, head)
            marked, mark = identify_sig_or_bom(head)
            if marked and not mark.isascii():  # UTF-7's mark is also plain text.
                encoding = marked
            text = io.TextIOWrapper(stream, encoding, newline=None)
            while fragment := text.readline(size):
                if "\0" in fragment:
                    raise error_at(path, number, _NUL)
                yield number, fragment
                number += fragment.endswith("\n")
    except UnicodeDecodeError as error:
        raise _undecodable(path, number, encoding, error) from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise error_at(path, number, f"the file cannot be read from here: {reason}.") from error


def _undecodable(path: Path, number: int, encoding: str, error: UnicodeDecodeError) -> InputError:
    # Decoding runs a buffer ahead of the lines, so count those in the buffer before the fault.
    before = error.object[: error.start].decode(error.encoding, "replace")
    before, nul, _ = before.partition("\0")
    number += len(re.findall(r"\r\n?|\n", before))
    if nul:
        return error_at(path, number, _NUL)
    return error_at(
        path,
        number,
        f"the byte 0x{error.object[error.start]:02x} is not valid {encoding.replace('_', '-')}. "
        "Name the file's encoding, as in --encoding cp1252.",
    )


def _open(path: Path) -> io.BufferedReader:
    with path.open("rb") as file:
        head = file.read(16)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), open)
    return cast(io.BufferedReader, opener(path, "rb"))


def _refuse_other_formats(path: Path, head: bytes) -> None:
    for magic, what in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {what}.")

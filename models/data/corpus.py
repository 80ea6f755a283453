"""A corpus: some files, and how to read documents from them in bounded memory."""

import dataclasses
import itertools
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from coda_jax.models.data.errors import InputError, error_at
from coda_jax.models.data.files import Format, find_files, format_by_name, suffix
from coda_jax.models.data.lines import read_lines
from coda_jax.models.data.records import is_record, read_records

PIECE_LENGTH = 1_000_000
"""A text file is cut at the first line end after this many characters."""

_SAMPLE_PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "unittest", "xml")


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool


@dataclasses.dataclass(frozen=True)
class Corpus:
    files: tuple[Path, ...]
    skipped: tuple[Path, ...] = ()
    format: Format | None = None
    text_field: str | None = None
    encoding: str = "utf-8"

    @classmethod
    def find(
        cls,
        paths: Sequence[Path],
        format: Format | None = None,
        text_field: str | None = None,
        encoding: str = "utf-8",
    ) -> Self:
        try:
            "".encode(encoding)
        except LookupError:
            raise InputError(f"--encoding {encoding} is not a known text encoding.") from None
        files, skipped = find_files(paths, any_name=format is not None)
        return cls(tuple(files), tuple(skipped), format, text_field, encoding)

    @classmethod
    def standard_library(cls) -> Self:
        """Real text that every machine has: some megabytes of Python's own source."""
        root = Path(sysconfig.get_path("stdlib"))
        folders = [root, *(root / name for name in _SAMPLE_PACKAGES)]
        files = tuple(file for folder in folders for file in sorted(folder.glob("[a-z]*.py")))
        if not files:
            raise InputError(f"{root} holds no Python source to train on. Pass --data.")
        return cls(files, format="text")

    def format_of(self, path: Path) -> Format:
        return self.format or format_by_name(path) or "text"

    def read(self, tally: Counter[str]) -> Iterator[Piece]:
        """Yields the documents in order, and counts in `tally` how they were read."""
        for path in self.files:
            lines = itertools.dropwhile(
                lambda numbered: not numbered[1].strip(), read_lines(path, self.encoding)
            )
            first = next(lines, None)
            if first is None:
                tally["empty files skipped"] += 1
                continue
            whole = itertools.chain([first], lines)
            if self.format_of(path) == "jsonl":
                for field, text in read_records(path, whole, self.text_field):
                    if text.strip():
                        tally[f"records read from the field {field!r}"] += 1
                        yield Piece(text, True)
                    else:
                        tally["empty records skipped"] += 1
            else:
                if self.format is None:
                    _refuse_structured_text(path, *first)
                tally["text files"] += 1
                yield from _cut(line for _, line in whole)


def _refuse_structured_text(path: Path, number: int, first_line: str) -> None:
    if suffix(path) in (".csv", ".tsv"):
        raise InputError(
            f"{path} is a table. Convert it to JSON Lines, "
            "or pass --data-format text to train on it as it is."
        )
    if is_record(first_line):
        raise error_at(
            path,
            number,
            "this is a JSON object, but the file's name does not end in .jsonl. "
            "Pass --data-format jsonl or --data-format text.",
        )


def _cut(lines: Iterable[str]) -> Iterator[Piece]:
    """One document in pieces, without the white space at its end."""
    held: list[str] = []
    length = 0
    for line in lines:
        # Blank lines wait for the next text, as they may be the file's last, but not without bound.
        if length >= (2 * PIECE_LENGTH if line.isspace() else PIECE_LENGTH):
            yield Piece("".join(held), False)
            held, length = [], 0
        held.append(line)
        length += len(line)
    yield Piece("".join(held).rstrip(), True)

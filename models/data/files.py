"""Finds the files of a corpus, in an order that is the same on every machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NoReturn

from coda_jax.models.data.errors import InputError

Format = Literal["text", "jsonl"]

_FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_NOT_DATA = ("readme", "license", "licence")


def suffix(path: Path) -> str:
    """The suffix under any compression: `.jsonl` for `a.JSONL.gz`."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.lower()


def format_by_name(path: Path) -> Format | None:
    return _FORMATS.get(suffix(path))


def find_files(paths: Sequence[Path], *, any_name: bool) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, and the files in folders that were passed over for their name."""
    found: list[Path] = []
    skipped: list[Path] = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        before = len(found)
        for file in _walk(path):
            known = format_by_name(file) is not None and file.stem.lower() not in _NOT_DATA
            (found if known or any_name else skipped).append(file)
        if len(found) == before:
            raise InputError(
                f"{path} holds no file that ends in {', '.join(_FORMATS)}. "
                "With --data-format, files of any name are read."
            )
    for file in found:
        if not file.exists():
            raise InputError(f"{file} does not exist.")
        if not file.is_file():
            raise InputError(f"{file} is not a regular file. Save a stream to a file first.")
    return found, skipped


def _walk(root: Path) -> Iterator[Path]:
    """Every file under `root` that is not hidden. Links are followed, to each folder once."""

    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.") from error

    seen = set()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))

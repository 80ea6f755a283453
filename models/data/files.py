"""Finds the files of a corpus, in an order that is the same on every machine."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NoReturn

from coda_jax.models.data.errors import InputError

Format = Literal["text", "jsonl", "json", "csv", "parquet", "arrow"]

FORMATS: dict[str, Format] = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_COMPRESSED = (".gz", ".bz2", ".xz")
_NOT_DATA = ("readme", "license", "licence")
# Whole names. `cache-…` is what `datasets` leaves beside a dataset after `map` or `filter`.
_METADATA = re.compile(
    r"(_?meta(data)?|dataset[-_](infos?|dict|metadata)|info|state|config|manifest|stats)\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow"
)


def suffix(path: Path) -> str:
    """The suffix under any compression: `.jsonl` for `a.JSONL.gz`."""
    if path.suffix.lower() in _COMPRESSED:
        path = path.with_suffix("")
    return path.suffix.lower()


def format_by_name(path: Path) -> Format | None:
    return FORMATS.get(suffix(path))


def is_named_as_data(path: Path) -> bool:
    return format_by_name(path) is not None and path.stem.lower() not in _NOT_DATA


def is_named_as_metadata(path: Path) -> bool:
    return _METADATA.fullmatch(path.name.lower()) is not None


def is_in_split(path: Path, folder: Path, split: str) -> bool:
    """Whether `split` is a word of the path below `folder`, as in `data/train-00000.parquet`."""
    word = rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])"
    return re.search(word, str(path.relative_to(folder)).lower()) is not None


def is_hub_id(path: Path, *, has_split: bool) -> bool:
    """Whether `path` is a name such as `owner/name`, and no file that the user has mistyped."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) is not None
        and format_by_name(path) is None
        and not path.exists()
        and (has_split or not path.parent.exists())
    )


def check_regular(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save a stream to a file first.")


def walk(root: Path) -> Iterator[Path]:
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

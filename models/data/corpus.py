"""A corpus: some files or hub datasets, and how to read documents from them in bounded memory."""

import dataclasses
import itertools
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from coda_jax.models.data import files
from coda_jax.models.data.csv_files import read_csv
from coda_jax.models.data.documents import Document, Text
from coda_jax.models.data.errors import InputError, about, error_at
from coda_jax.models.data.files import Format
from coda_jax.models.data.json_files import NotARecord, is_record, read_json
from coda_jax.models.data.layouts import Layout, LayoutName, choose_layout, find_layouts
from coda_jax.models.data.lines import read_lines
from coda_jax.models.data.records import Located, Record
from coda_jax.models.data.tables import HubDataset, read_arrow, read_parquet
from coda_jax.models.data.tally import Tally

PIECE_LENGTH = 1_000_000
"""A text file is cut at the first line end after this many characters."""

_SAMPLE_PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "unittest", "xml")

type Source = Path | HubDataset


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read the sources. None leaves it to each file."""

    format: Format | None = None
    encoding: str = "utf-8"
    layout: Layout | LayoutName | None = None
    first_release: bool = False
    """Takes from a folder what the first release took: no table, and every `.json` file."""

    def format_of(self, path: Path) -> Format:
        return self.format or files.format_by_name(path) or "text"

    def records(self, source: Source) -> Iterator[Located]:
        if isinstance(source, HubDataset):
            return source.read()
        match self.format_of(source):
            case "parquet":
                return read_parquet(source)
            case "arrow":
                return read_arrow(source)
            case "csv":
                return read_csv(source, self.encoding)
            case other:
                return read_json(source, self.encoding, by_line=other == "jsonl")

    def layout_of(self, source: Source, first: Record) -> Layout:
        if isinstance(self.layout, Layout):
            return self.layout
        # The one name in a CSV file's first line may be its first row, for want of a header.
        is_csv = isinstance(source, Path) and self.format_of(source) == "csv"
        return choose_layout(first, self.layout, any_lone_field=not is_csv)


@dataclasses.dataclass(frozen=True)
class Corpus:
    sources: tuple[Source, ...]
    reading: Reading
    skipped: tuple[Path, ...] = ()
    """Files in the folders that are not read."""

    @classmethod
    def find(
        cls,
        paths: Sequence[Path],
        reading: Reading,
        split: str | None = None,
        subset: str | None = None,
    ) -> Self:
        """Each path is a file, a folder or the id of a hub dataset. Nothing is downloaded yet."""
        sources: list[Source] = []
        skipped: list[Path] = []
        for path in paths:
            if files.is_hub_id(path, has_split=bool(split or subset)):
                sources.append(HubDataset(str(path), split or "train", subset))
            elif path.is_dir():
                found = list(files.walk(path))
                chosen = _choose(path, found, reading, split)
                sources += chosen
                skipped += sorted(set(found) - set(chosen), key=str)
            else:
                files.check_regular(path)
                sources.append(path)
        return cls(tuple(sources), reading, tuple(skipped))

    @classmethod
    def standard_library(cls) -> Self:
        """Real text that every machine has: some megabytes of Python's own source."""
        root = Path(sysconfig.get_path("stdlib"))
        folders = [root, *(root / name for name in _SAMPLE_PACKAGES)]
        found = tuple(file for folder in folders for file in sorted(folder.glob("[a-z]*.py")))
        if not found:
            raise InputError(f"{root} holds no Python source to train on. Pass --data.")
        return cls(found, Reading("text"))

    def __str__(self) -> str:
        others = len(self.sources) - 1
        return f"{self.sources[0]}{f' and {others:,} more' if others else ''}"

    def is_plain_text(self, source: Source) -> bool:
        return isinstance(source, Path) and self.reading.format_of(source) == "text"

    def fingerprint(self) -> Iterator[str]:
        """Strings that change when a file does, or the way to read it."""
        yield repr(self.reading)
        for source in self.sources:
            yield repr(source)
            for path in source.files() if isinstance(source, HubDataset) else [source]:
                stat = path.stat()
                yield repr((str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    def read(self, tally: Tally) -> Iterator[Document]:
        """Yields the documents in order, and notes in `tally` how they were read."""
        for source in self.sources:
            if isinstance(source, Path) and self.is_plain_text(source):
                yield from self._read_text(source, tally)
            else:
                yield from self._read_records(source, tally)

    def _read_text(self, path: Path, tally: Tally) -> Iterator[Text]:
        lines = read_lines(path, self.reading.encoding)
        number, first = next((numbered for numbered in lines if numbered[1].strip()), (0, ""))
        if not first:
            tally.warn("skipped, as the file is empty", str(path))
            return
        if self.reading.format is None and is_record(first):
            raise error_at(
                path,
                number,
                "this is a JSON object, but the file's name does not end in .jsonl. "
                "Pass --data-format jsonl or --data-format text.",
            )
        if self.reading.format is None and (first.strip() == "[" or first.startswith('[{"')):
            tally.warn(
                "read as plain text. If it is a JSON array, pass --data-format json", str(path)
            )
        tally.count("text files")
        yield from _cut(itertools.chain([first], (line for _, line in lines)))

    def _read_records(self, source: Source, tally: Tally) -> Iterator[Document]:
        layout, read_as = None, ""
        for place, record in self.reading.records(source):
            with about(place):
                if layout is None:
                    layout = self.reading.layout_of(source, record)
                    read_as = f"records as {layout}"
                    if self.reading.layout is None:
                        _warn_of_other_layouts(place, record, layout, tally)
                document = layout.document(place, record)
            for name in layout.unread(record):
                tally.warn(f"the field {name[:40]!r} is not trained on", place)
            if isinstance(document, Text) and not document.text.strip():
                tally.warn("skipped, as the text is empty", place)
            else:
                tally.count(read_as)
                yield document
        if layout is None:
            tally.warn("skipped, as the file is empty", str(source))


def _warn_of_other_layouts(place: str, record: Record, layout: Layout, tally: Tally) -> None:
    for other in find_layouts(record):
        if other != layout and all(record[name] is not None for name in other.fields):
            tally.warn(
                f"read as {layout}. To read it as {other}, pass --layout {other.name}", place
            )


def _choose(folder: Path, found: list[Path], reading: Reading, split: str | None) -> list[Path]:
    """Those of a folder's files that hold data."""
    if reading.format is None:
        found = [path for path in found if files.is_named_as_data(path)]
    if not found:
        raise InputError(
            f"{folder} holds no file that ends in {', '.join(files.FORMATS)}. "
            "With --data-format, files of any name are read."
        )
    if split is not None:
        found = [path for path in found if files.is_in_split(path, folder, split)]
        if not found:
            raise InputError(f"{folder} holds no data file or folder with {split!r} in its name.")
    for path in found:
        files.check_regular(path)
    if reading.first_release:
        old = [path for path in found if not _is_table(path, reading)]
        return old or found
    if reading.format == "text":
        return found
    # If nothing else is left, reading them says what is wrong with them.
    found = [path for path in found if not files.is_named_as_metadata(path)] or found
    chosen = [path for path in found if not _is_foreign(path, reading)] or found
    if not all(_is_table(path, reading) for path in chosen):
        # Among notes, a spreadsheet that cannot even be opened is no reason to stop.
        chosen = [path for path in chosen if not _is_table(path, reading) or _opens(path, reading)]
    return chosen


def _is_table(path: Path, reading: Reading) -> bool:
    return reading.format_of(path) in ("csv", "parquet", "arrow")


def _opens(path: Path, reading: Reading) -> bool:
    try:
        next(reading.records(path), None)
    except InputError:
        return False
    return True


def _is_foreign(path: Path, reading: Reading) -> bool:
    """Whether a table or a `.json` file in a folder is whole, but holds no records to train on."""
    if files.format_by_name(path) in (None, "text", "jsonl"):
        return False
    try:
        head = [record for _, record in itertools.islice(reading.records(path), 2)]
    except InputError as error:
        return isinstance(error, NotARecord)
    if not head:
        return False
    if isinstance(reading.layout, Layout):
        return not set(reading.layout.fields) <= head[0].keys()
    if find_layouts(head[0]):
        return False
    try:
        reading.layout_of(path, head[0])
    except ValueError:
        return True
    return len(head) == 1  # Such as {"description": "…", "rows": 60}.


def _cut(lines: Iterable[str]) -> Iterator[Text]:
    """One document in pieces, without the white space at its end."""
    held: list[str] = []
    length = 0
    for line in lines:
        # Blank lines wait for the next text, as they may be the file's last, but not without bound.
        if length >= (2 * PIECE_LENGTH if line.isspace() else PIECE_LENGTH):
            yield Text("".join(held), ends_document=False)
            held, length = [], 0
        held.append(line)
        length += len(line)
    yield Text("".join(held).rstrip())

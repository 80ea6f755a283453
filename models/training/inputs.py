"""The data of a run: tokenized files, and the batches that come from them."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from coda_jax.models.data.corpus import Corpus
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.files import Format
from coda_jax.models.data.order import RowOrder
from coda_jax.models.data.rows import Packing, Rows
from coda_jax.models.data.store import TokenStore, tokenize
from coda_jax.models.data.tokenizer import Tokenizer
from coda_jax.models.training.flags import Flag, check_flags, flag
from coda_jax.models.training.placement import Placement
from coda_jax.models.training.report import Report
from coda_jax.models.training.step import Batch

_EVAL_ROWS = 64


@dataclasses.dataclass(frozen=True)
class DataOptions:
    data: Annotated[
        list[Path] | None,
        Flag(
            "A text or JSON Lines file, or a folder of them. Can be repeated.",
            "Python's standard library",
        ),
    ] = None
    data_format: Annotated[
        Format | None, Flag("Read every file this way.", "by each file's name")
    ] = None
    text_field: Annotated[
        str | None, Flag("The field of a record that holds its text.", "detected")
    ] = None
    encoding: Annotated[str | None, Flag("For files without a byte-order mark.", "utf-8")] = None
    packing: Annotated[
        Packing,
        Flag(
            "stream fills each row with documents. isolated also stops attention across them. "
            "none starts a row for each document, and pads."
        ),
    ] = "stream"
    eval_data: Annotated[
        list[Path] | None, Flag("Files for the held-out loss.", "rows taken from --data")
    ] = None
    eval_rows: Annotated[
        int | None,
        Flag("Held-out rows; 0 for none.", "5% up to 64, or all of --eval-data", minimum=0),
    ] = None

    def __post_init__(self) -> None:
        check_flags(self)
        for name in ("data_format", "text_field", "encoding"):
            if getattr(self, name) is not None and not (self.data or self.eval_data):
                raise InputError(f"{flag(name)} needs --data.")
        if self.eval_rows == 0 and self.eval_data:
            raise InputError("--eval-rows 0 leaves --eval-data without effect.")


def find_corpora(options: DataOptions, outputs: Sequence[Path]) -> dict[str, Corpus]:
    """The corpus `data`, and the corpus `eval-data` if there is one."""

    def find(paths: Sequence[Path]) -> Corpus:
        for path in paths:
            for written in outputs:
                if written.resolve().is_relative_to(path.resolve()):
                    raise InputError(f"{written} lies in {path}, and would be read as data.")
        encoding = options.encoding or "utf-8"
        return Corpus.find(paths, options.data_format, options.text_field, encoding)

    corpora = {"data": find(options.data) if options.data else Corpus.standard_library()}
    if options.eval_data:
        corpora["eval-data"] = find(options.eval_data)
    formats = {corpus.format_of(file) for corpus in corpora.values() for file in corpus.files}
    if options.text_field is not None and "jsonl" not in formats:
        raise InputError("--text-field needs a .jsonl file, or --data-format jsonl.")
    return corpora


def load_store(
    name: str, corpus: Corpus, tokenizer: Tokenizer, folder: Path | None, report: Report
) -> TokenStore:
    with report.waiting("Tokenizing") as update:
        store = tokenize(corpus, tokenizer, folder, lambda n: update(f"Tokenizing: {n:,} tokens"))
    how = ", ".join(f"{what}: {count:,}" for what, count in store.tally.items())
    origin = " of Python's standard library" if corpus == Corpus.standard_library() else ""
    report.fact(name, f"{store.size:,} tokens{origin} ({how})")
    if corpus.skipped:
        names = ", ".join(str(path) for path in corpus.skipped[:3])
        more = f" and {len(corpus.skipped) - 3:,} more" if len(corpus.skipped) > 3 else ""
        report.fact("not read", f"{names}{more} (--data-format reads files of any name)")
    return store


class Batches:
    """The batch of any step, and the held-out batches, on the devices."""

    def __init__(
        self,
        stores: dict[str, TokenStore],
        placement: Placement,
        *,
        length: int,
        batch_size: int,
        accumulate: int,
        seed: int,
        packing: Packing,
        eval_rows: int | None,
    ) -> None:
        self.placement, self._batch_size = placement, batch_size
        self.shape = (
            accumulate,
            placement.micro_batch_size(batch_size, accumulate),
        )
        self._rows = self._eval_rows = Rows(stores["data"], length, packing)
        count, wanted = len(self._rows), eval_rows
        if "eval-data" in stores:
            self.order = RowOrder(count, 0, seed)
            self._eval_rows = Rows(stores["eval-data"], length, packing)
            available = len(self._eval_rows)
            chosen = RowOrder(available, min(wanted or available, available), seed)
        else:
            if wanted is None:
                wanted = min(_EVAL_ROWS, max(count // 20, 1), count - 1)
            if wanted >= count:
                raise InputError(
                    f"--eval-rows {wanted} leaves none of the {count} rows to train on."
                )
            chosen = self.order = RowOrder(count, wanted, seed)
        self.eval_numbers: np.ndarray = chosen.held_out_rows()
        self.max_documents = None
        if packing == "isolated":
            self.max_documents = max(rows.max_documents() for rows in {self._rows, self._eval_rows})

    def training(self, step: int) -> Batch:
        """The batch of `step`, counted from 1."""
        numbers = self.order.training_rows((step - 1) * self._batch_size, step * self._batch_size)
        return self.placement.load(self._rows, numbers, self.shape)

    def held_out(self) -> Iterator[Batch]:
        size = self.shape[1]
        for start in range(0, len(self.eval_numbers), size):
            numbers = self.eval_numbers[start : start + size]
            yield self.placement.load(self._eval_rows, numbers, (size,))

    def probe(self) -> Batch:
        """One micro-batch of training rows, shaped like the held-out batches."""
        size = self.shape[1]
        return self.placement.load(self._rows, self.order.training_rows(0, size), (size,))

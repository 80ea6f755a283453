"""The data of a run: tokenized files, and the batches that come from them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from coda_jax.models.data.corpus import Corpus
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.order import RowOrder
from coda_jax.models.data.rows import Rows
from coda_jax.models.data.store import TokenStore, tokenize
from coda_jax.models.data.tokenizer import Tokenizer
from coda_jax.models.training.options import Options, Recipe
from coda_jax.models.training.placement import Placement
from coda_jax.models.training.report import Report
from coda_jax.models.training.step import Batch

_EVAL_ROWS = 64


def find_corpora(options: Options) -> dict[str, Corpus]:
    """The corpus `data`, and the corpus `eval-data` if there is one."""

    def find(paths: Sequence[Path]) -> Corpus:
        for path in paths:
            for written in filter(None, (options.output, options.export)):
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
    name: str, corpus: Corpus, tokenizer: Tokenizer, options: Options, report: Report
) -> TokenStore:
    folder = options.output / "tokens" / name if options.output else None
    with report.waiting("Tokenizing") as update:
        store = tokenize(corpus, tokenizer, folder, lambda n: update(f"Tokenizing: {n:,} tokens"))
    how = ", ".join(f"{what}: {count:,}" for what, count in store.tally.items())
    origin = " of Python's standard library" if name == "data" and not options.data else ""
    report.fact(name, f"{store.size:,} tokens{origin} ({how})")
    if corpus.skipped:
        names = ", ".join(str(path) for path in corpus.skipped[:3])
        more = f" and {len(corpus.skipped) - 3:,} more" if len(corpus.skipped) > 3 else ""
        report.fact("not read", f"{names}{more} (--data-format reads files of any name)")
    return store


class Batches:
    """The batch of any step, and the held-out batches, on the devices."""

    def __init__(
        self, stores: dict[str, TokenStore], recipe: Recipe, options: Options, placement: Placement
    ) -> None:
        self.placement, self._batch_size = placement, recipe.batch_size
        self.shape = (
            options.accumulate,
            placement.micro_batch_size(recipe.batch_size, options.accumulate),
        )
        self._rows = self._eval_rows = Rows(stores["data"], recipe.length, recipe.packing)
        count, wanted = len(self._rows), options.eval_rows
        if "eval-data" in stores:
            self.order = RowOrder(count, 0, recipe.seed)
            self._eval_rows = Rows(stores["eval-data"], recipe.length, recipe.packing)
            available = len(self._eval_rows)
            chosen = RowOrder(available, min(wanted or available, available), recipe.seed)
        else:
            if wanted is None:
                wanted = min(_EVAL_ROWS, max(count // 20, 1), count - 1)
            if wanted >= count:
                raise InputError(
                    f"--eval-rows {wanted} leaves none of the {count} rows to train on."
                )
            chosen = self.order = RowOrder(count, wanted, recipe.seed)
        self.eval_numbers: np.ndarray = chosen.held_out_rows()
        self.max_documents = None
        if recipe.packing == "isolated":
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

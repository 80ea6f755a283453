"""The batches that come from tokenized data: for a step, held out, or all in turn."""

from collections.abc import Iterator

import numpy as np

from coda_jax.models.data.errors import InputError
from coda_jax.models.data.order import RowOrder
from coda_jax.models.data.rows import Packing, Rows
from coda_jax.models.data.store import TokenStore
from coda_jax.models.training import data_report
from coda_jax.models.training.inputs import Data
from coda_jax.models.training.placement import Placement
from coda_jax.models.training.report import Report
from coda_jax.models.training.step import Batch

IDENTITY = {
    "tokens": "the tokens of --data (the files, the way they are read, the tokenizer or the "
    "chat template)",
    "held_out": "the number of rows held out (--eval-rows, --eval-data)",
    "rules": "the version of the rules by which files become tokens",
    "date": "the day that the chat template prints",
}
"""What a resumed run must find unchanged, in words."""

_RULES = 2
_EVAL_ROWS = 64


class Batches:
    """The batch of any step, and the held-out batches. Making this touches no device."""

    def __init__(
        self,
        data: Data,
        placement: Placement,
        *,
        length: int,
        batch_size: int,
        accumulate: int,
        seed: int,
    ) -> None:
        _check_size(length, batch_size)
        self.placement, self._data, self._batch_size = placement, data, batch_size
        self.shape = (accumulate, placement.micro_batch_size(batch_size, accumulate))
        self._rows = self._eval_rows = _make_rows("--data", data.store, length, data.packing)
        count, wanted = len(self._rows), data.eval_rows
        if data.eval_store is not None:
            self._order = RowOrder(count, 0, seed)
            self._eval_rows = _make_rows("--eval-data", data.eval_store, length, data.packing)
            available = len(self._eval_rows)
            self._eval_order = RowOrder(available, min(wanted or available, available), seed)
        else:
            if wanted is None:
                wanted = min(_EVAL_ROWS, max(count // 20, 1), count - 1)
            if wanted >= count:
                raise InputError(
                    f"--eval-rows {wanted} leaves none of the {count} rows to train on."
                )
            self._order = self._eval_order = RowOrder(count, wanted, seed)
        self.rows_per_epoch = count - self._order.held_out
        self.held_out_rows = self._eval_order.held_out
        bounds = [rows.max_documents() for rows in {self._rows, self._eval_rows}]
        self.max_documents = max(filter(None, bounds), default=None)

    @property
    def identity(self) -> dict[str, str | int]:
        """What a checkpoint keeps of the data. `IDENTITY` describes the keys."""
        rules = self._data.rules
        identity: dict[str, str | int] = {
            "tokens": self._data.store.summary.digest,
            "held_out": self._order.held_out,
            "rules": 1 if rules.first_release else _RULES,
        }
        if rules.templates.date and self._data.store.summary.has_conversations:
            identity["date"] = rules.templates.date
        return identity

    def training(self, step: int) -> Batch:
        """The batch of `step`, counted from 1."""
        numbers = self._order.training_rows((step - 1) * self._batch_size, step * self._batch_size)
        return self.placement.load(self._rows, numbers, self.shape)

    def held_out(self) -> Iterator[Batch]:
        size = self.shape[1]
        for start in range(0, self.held_out_rows, size):
            numbers = self._eval_order.held_out_rows(start, start + size)
            yield self.placement.load(self._eval_rows, numbers, (size,))

    def probe(self) -> Batch:
        """One micro-batch of training rows, shaped like the held-out batches."""
        size = self.shape[1]
        return self.placement.load(self._rows, self._order.training_rows(0, size), (size,))

    def example(self) -> list[tuple[str, bool]]:
        """The first document of the first step, as runs of text that count or do not."""
        tokens, counted = self._rows.first_document(int(self._order.training_rows(0, 1)[0]))
        decode, runs, shown = self._data.tokenizer.decode, [], 0
        for stop in [*np.flatnonzero(np.diff(counted)) + 1, len(tokens)]:
            # From the start each time, as a token's text can depend on the one before it.
            text = decode(tokens[:stop].tolist())
            if stop < len(tokens):
                text = text.rstrip("\ufffd")  # Part of a character.
            runs.append((text[shown:], bool(counted[stop - 1])))
            shown = len(text)
        return [run for run in runs if run[0]]

    def describe(self, report: Report) -> None:
        """Reports how full the rows are, and what did not fit."""
        data_report.of_rows("rows", self._rows, self._data.packing, report)
        if self._eval_rows is not self._rows:
            data_report.of_rows("eval rows", self._eval_rows, self._data.packing, report)


class Sweep:
    """Every row of the data once, in batches of shape `[rows, length]`."""

    def __init__(self, data: Data, placement: Placement, *, length: int, batch_size: int) -> None:
        _check_size(length, batch_size)
        self._placement, self._packing = placement, data.packing
        self._rows = _make_rows("--data", data.store, length, data.packing)
        self.rows = len(self._rows)
        self._size = placement.micro_batch_size(min(batch_size, self.rows), 1)
        self.max_documents = self._rows.max_documents()

    def __len__(self) -> int:
        return -(-self.rows // self._size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, self.rows, self._size):
            numbers = np.arange(start, min(start + self._size, self.rows))
            yield self._placement.load(self._rows, numbers, (self._size,))

    def describe(self, report: Report) -> None:
        data_report.of_rows("rows", self._rows, self._packing, report)


def _check_size(length: int, batch_size: int) -> None:
    if length * batch_size >= 1 << 31:
        raise InputError(
            f"--batch-size {batch_size:,} and --length {length:,} give {length * batch_size:,} "
            "tokens in a step. The limit is 2**31 - 1."
        )


def _make_rows(flag: str, store: TokenStore, length: int, packing: Packing) -> Rows:
    rows = Rows(store, length, packing)
    if not len(rows):
        raise InputError(
            f"No answer in {flag} starts within --length {length:,} tokens. "
            f"--length {store.summary.longest_example:,} holds every conversation."
        )
    return rows

"""Cuts a store into numbered rows of tokens and labels."""

import tempfile
from typing import Literal

import numpy as np

from coda_jax.models.data.store import TokenStore

Packing = Literal["stream", "isolated", "none"]

IGNORED = -100
"""The label of a position that has no target."""

FILLER = -1
"""The number of a row without targets, which fills a batch up."""

_CHUNK = 1 << 20


class Rows:
    """Rows of `length` positions, in which each token that has a target appears once.

    - `stream`: documents follow one another, and a row may attend across them.
    - `isolated`: the same rows, with `segment_ids` that keep the documents apart.
    - `none`: each document starts a row, and its last row is padded.
    """

    def __init__(self, store: TokenStore, length: int, packing: Packing) -> None:
        self._store, self._length, self._packing = store, length, packing
        if packing == "none":
            self._row_ends = _count_rows(store.ends, length)
            self._count = int(self._row_ends[-1])
        else:
            self._count = -(-(store.size - 1) // length)

    def __len__(self) -> int:
        return self._count

    def take(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """The arguments of `Llama.loss` for these rows, of shape `(*numbers.shape, length)`."""
        shape = (*numbers.shape, self._length)
        tokens, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        # Padding comes last in a row, so causal attention hides it and it needs no segment.
        segments = np.ones(shape, np.int32)
        for index, number in np.ndenumerate(numbers):
            if number == FILLER:
                continue
            start, stop = self._span(int(number))
            window = self._store.read(start, stop)
            tokens[index][: len(window) - 1] = window[:-1]
            labels[index][: len(window) - 1] = window[1:]
            if self._packing == "isolated":
                first, last = np.searchsorted(self._store.ends, [start + 1, stop])
                starts = self._store.ends[first:last] - start
                labels[index][starts - 1] = IGNORED
                segments[index] += np.searchsorted(starts, np.arange(self._length), side="right")
        batch = {"tokens": tokens, "labels": labels}
        return batch | {"segment_ids": segments} if self._packing == "isolated" else batch

    def max_documents(self) -> int:
        """A bound on the number of segments in any row."""
        ends, most = self._store.ends, 0
        for first in range(0, len(ends), _CHUNK):
            # Chunks overlap, so that each row lies wholly in one of them.
            rows = ends[first : first + _CHUNK + self._length] // self._length
            most = max(most, int(np.unique(rows, return_counts=True)[1].max()))
        return most + 1

    def _span(self, number: int) -> tuple[int, int]:
        """A row's offsets in the store, with the one further token that is its last label."""
        begin, end = 0, self._store.size
        if self._packing == "none":
            document = int(np.searchsorted(self._row_ends, number, side="right"))
            end = int(self._store.ends[document])
            if document:
                begin = int(self._store.ends[document - 1])
                number -= int(self._row_ends[document - 1])
        start = begin + number * self._length
        return start, min(start + self._length + 1, end)


def _count_rows(ends: np.ndarray, length: int) -> np.ndarray:
    """The number of rows up to the end of each document, kept on disk like `ends`."""
    with tempfile.TemporaryFile() as file:
        rows = offset = 0
        for first in range(0, len(ends), _CHUNK):
            chunk = ends[first : first + _CHUNK]
            targets = np.diff(chunk, prepend=offset) - 1
            totals = rows + np.cumsum(-(-targets // length))
            file.write(totals.data)
            rows, offset = totals[-1], chunk[-1]
        file.flush()
        return np.memmap(file, np.int64, mode="r")

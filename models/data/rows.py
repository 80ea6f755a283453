"""Numbered rows of tokens and labels, read from a store."""

from typing import Literal

import numpy as np

from coda_jax.models.data import packing as plans
from coda_jax.models.data.encoder import PROMPT
from coda_jax.models.data.store import TokenStore
from coda_jax.models.labels import IGNORED

Packing = Literal["stream", "isolated", "whole", "none"]

FILLER = -1
"""The number of a row without targets, which fills a batch up."""

_CHUNK = 1 << 20


class Rows:
    """Rows of `length` positions, in which each token that has a target appears at most once.

    - `stream`: documents follow one another, and a row may attend across them.
    - `isolated`: the same rows, with `segment_ids` that keep the documents apart.
    - `whole`: documents that fit a row are not cut, and `segment_ids` keep them apart.
    - `none`: each document starts a row, and its last row is padded.
    """

    def __init__(self, store: TokenStore, length: int, packing: Packing) -> None:
        self._store, self._length, self._packing = store, length, packing
        self.losses = plans.Losses()
        self.length_for_all = store.summary.longest_example
        self._plan: plans.Plan | plans.Stream
        if packing in ("whole", "none"):
            spans = plans.document_spans(store, length, self.losses)
            alone = ([span] for span in spans)
            self._plan = plans.Plan(plans.best_fit(spans, length) if packing == "whole" else alone)
        else:
            self._plan = stream = plans.Stream(store.size, length)
            if store.summary.prompt_tokens:
                self._plan = plans.Plan(plans.rows_with_targets(store, stream, self.losses))

    def __len__(self) -> int:
        return len(self._plan)

    @property
    def fullness(self) -> float:
        """The share of the positions that is not padding."""
        return self._plan.positions / max(len(self) * self._length, 1)

    def take(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """The arguments of `Llama.loss` for these rows, of shape `(*numbers.shape, length)`."""
        shape = (*numbers.shape, self._length)
        tokens, labels = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32)
        # Padding comes last in a row, so causal attention hides it and it needs no segment.
        opens = np.zeros(shape, np.int32)
        opens[..., 0] = 1
        for index, number in np.ndenumerate(numbers):
            at = 0
            for start, stop in [] if number == FILLER else self._plan[int(number)]:
                window, counted = self._read(start, stop)
                here = slice(at, at + len(window) - 1)
                tokens[index][here] = window[:-1]
                labels[index][here] = np.where(counted[1:], window[1:], IGNORED)
                opens[index][at] = 1
                at = here.stop
                if self._packing == "isolated":
                    starts = self._starts_within(start, stop)
                    labels[index][starts - 1] = IGNORED
                    opens[index][starts[starts < self._length]] = 1
        batch = {"tokens": tokens, "labels": labels}
        if self._packing in ("isolated", "whole"):
            batch["segment_ids"] = np.cumsum(opens, axis=-1, dtype=np.int32)
        return batch

    def first_document(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that a row starts with, up to a document's end, and which are targets."""
        start, stop = self._plan[number][0]
        tokens, counted = self._read(start, stop)
        counted[0] = False
        for end in self._starts_within(start, stop):
            if counted[:end].any():
                return tokens[:end], counted[:end]
        return tokens, counted

    def max_documents(self) -> int | None:
        """A bound on the number of segments in any row, or None if rows have no segments."""
        if self._packing == "whole" and isinstance(self._plan, plans.Plan):
            return max(self._plan.most_spans, 1)
        if self._packing != "isolated":
            return None
        ends, most = self._store.ends, 0
        for first in range(0, len(ends), _CHUNK):
            # Chunks overlap, so that each row lies wholly in one of them.
            rows = ends[first : first + _CHUNK + self._length] // self._length
            most = max(most, int(np.unique(rows, return_counts=True)[1].max()))
        return most + 1

    def _read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = self._store.read(start, stop).astype(np.int32)
        return tokens, self._store.marks(start, stop) != PROMPT

    def _starts_within(self, start: int, stop: int) -> np.ndarray:
        """Where in a span further documents start."""
        first, last = np.searchsorted(self._store.ends, [start + 1, stop])
        return self._store.ends[first:last] - start

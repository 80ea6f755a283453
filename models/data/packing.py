"""Decides which tokens go into which row.

A span `(start, stop)` is a run of tokens of the store. It takes `stop - start - 1` positions of a
row, since its last token is only a label. Checkpoints rely on the rows: a change here needs a new
version of their format.
"""

import bisect
import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from coda_jax.models.data.encoder import ANSWER, PROMPT, TEXT
from coda_jax.models.data.store import TokenStore

type Span = tuple[int, int]

_CHUNK = 1 << 16
_WINDOW = 1 << 14
"""How many spans are packed at a time, which bounds the memory."""


@dataclasses.dataclass
class Losses:
    """What did not fit into the rows."""

    truncated: int = 0
    """Conversations that lost targets at their end."""
    dropped: int = 0
    """Conversations whose first target lies beyond the row."""
    targets: int = 0
    """The targets that both kinds lost."""
    empty_rows: int = 0
    """Rows of a stream that held only prompts."""


class Plan:
    """The spans of each row, on disk."""

    def __init__(self, rows: Iterable[list[Span]]) -> None:
        self.most_spans = self.positions = 0
        with tempfile.TemporaryFile() as span_file, tempfile.TemporaryFile() as end_file:
            count = 0
            # Neither file is ever empty, which a memory map cannot be.
            span_file.write(bytes(16))
            end_file.write(bytes(8))
            for chunk in itertools.batched(rows, _WINDOW):
                spans = np.array([span for row in chunk for span in row], np.int64)
                sizes = np.array([len(row) for row in chunk], np.int64)
                span_file.write(spans.data)
                end_file.write((count + np.cumsum(sizes)).data)
                count += len(spans)
                self.most_spans = max(self.most_spans, int(sizes.max()))
                self.positions += int((spans[:, 1] - spans[:, 0] - 1).sum())
            span_file.flush()
            end_file.flush()
            self._spans = np.memmap(span_file, np.int64, mode="r").reshape(-1, 2)[1:]
            self._ends = np.memmap(end_file, np.int64, mode="r")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> list[Span]:
        return [(a, b) for a, b in self._spans[self._ends[row] : self._ends[row + 1]].tolist()]


class Stream:
    """The whole store, cut into rows wherever they are full."""

    def __init__(self, size: int, length: int) -> None:
        self.positions, self._length = size - 1, length

    def __len__(self) -> int:
        return -(-self.positions // self._length)

    def __getitem__(self, row: int) -> list[Span]:
        start = row * self._length
        return [(start, min(start + self._length, self.positions) + 1)]


def rows_with_targets(store: TokenStore, stream: Stream, losses: Losses) -> Iterator[list[Span]]:
    for row in range(len(stream)):
        ((start, stop),) = stream[row]
        if (store.marks(start + 1, stop) != PROMPT).any():
            yield [(start, stop)]
        else:
            losses.empty_rows += 1


def document_spans(store: TokenStore, length: int, losses: Losses) -> Iterator[Span]:
    """Spans that each fit a row. A long text goes on in more spans; a conversation is cut off."""
    start = 0
    for first in range(0, len(store.ends), _CHUNK):
        for end in store.ends[first : first + _CHUNK].tolist():
            if not store.has_marks or store.marks(start, start + 1)[0] == TEXT:
                for offset in range(start, end - 1, length):
                    yield offset, min(offset + length + 1, end)
            else:
                targets = np.flatnonzero(store.marks(start + 1, end) == ANSWER)
                kept = int(np.searchsorted(targets, length))
                losses.targets += len(targets) - kept
                losses.truncated += 0 < kept < len(targets)
                losses.dropped += kept == 0
                if kept:
                    yield start, start + int(targets[kept - 1]) + 2
            start = end


def best_fit(spans: Iterable[Span], length: int) -> Iterator[list[Span]]:
    """Puts each span, longest first, into the fullest row that still has room for it."""
    for window in itertools.batched(spans, _WINDOW):
        rows: list[list[Span]] = []
        room: list[tuple[int, int]] = []  # Free positions and the row's number, in order.
        for start, stop in sorted(window, key=lambda span: span[0] - span[1]):
            size = stop - start - 1
            at = bisect.bisect_left(room, (size, 0))
            if at == len(room):
                free, row = length, len(rows)
                rows.append([])
            else:
                free, row = room.pop(at)
            rows[row].append((start, stop))
            if free > size:
                bisect.insort(room, (free - size, row))
        yield from rows

"""Which rows are held out, and which rows each step trains on.

The order is a function of the seed and the step. It has no state to save and takes no memory.
Checkpoints rely on it: a change here needs a new version of their format.
"""

import dataclasses
import hashlib

import numpy as np

_ROUNDS = 6


@dataclasses.dataclass(frozen=True)
class RowOrder:
    """Splits `rows` rows into `held_out` rows and the rest, which it shuffles anew on each pass."""

    rows: int
    held_out: int
    seed: int

    def held_out_rows(self, start: int, stop: int) -> np.ndarray:
        """A slice of the held-out rows: from all over the corpus, and the same for every seed."""
        indices = range(start, min(stop, self.held_out))
        return np.array([permute(i, self.rows, "split") for i in indices], np.int64)

    def training_rows(self, start: int, stop: int) -> np.ndarray:
        """A slice of the endless sequence of training rows."""
        count = self.rows - self.held_out
        numbers = []
        for position in range(start, stop):
            epoch, index = divmod(position, count)
            shuffled = permute(index, count, f"{self.seed} {epoch}")
            numbers.append(permute(self.held_out + shuffled, self.rows, "split"))
        return np.array(numbers, np.int64)


def permute(index: int, size: int, key: str) -> int:
    """Where a pseudo-random permutation of `range(size)` sends `index`.

    A Feistel network permutes the numbers of an even number of bits. Applying it again until the
    result is in range gives a permutation of the range.
    """
    half = ((size - 1).bit_length() + 1) // 2
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round_ in range(_ROUNDS):
            noise = hashlib.blake2s(f"{key} {round_} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < size:
            return index

"""A tokenized corpus on disk, written once and then read at random.

A store is a folder of three files: `tokens` (little-endian integers), `ends` (the offset after
each document, as 64-bit integers) and `index.json`, which is written last.
"""

import fcntl
import hashlib
import json
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coda_jax.models.data.corpus import Corpus, Piece
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.tokenizer import Tokenizer

FORMAT_VERSION = 1

_GROUP_LENGTH = 1_000_000
_GROUP_PIECES = 4096


class TokenStore:
    """Reads a store. It stays readable after its folder is removed."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_bytes())
        self.digest: str = index["digest"]
        """A hash of the tokens and the document boundaries, and of nothing else."""
        self.tally: dict[str, int] = index["tally"]
        self.size: int = index["tokens"]
        self.ends = np.memmap(folder / "ends", "<i8", mode="r")
        self._dtype = np.dtype(index["dtype"])
        # Plain reads, since the pages of a memory map would count towards the process's memory.
        self._file = os.open(folder / "tokens", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        data = os.pread(self._file, (stop - start) * width, start * width)
        return np.frombuffer(data, self._dtype)


def tokenize(
    corpus: Corpus,
    tokenizer: Tokenizer,
    folder: Path | None = None,
    on_progress: Callable[[int], object] = lambda tokens: None,
) -> TokenStore:
    """Tokenizes into `folder`, unless it already holds these files' tokens.

    Without a folder, the disk space is temporary and is freed when the store is.
    """
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="coda-jax-") as temporary:
            return tokenize(corpus, tokenizer, Path(temporary), on_progress)
    folder.mkdir(parents=True, exist_ok=True)
    source = _describe(corpus, tokenizer)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Of several processes, one writes and the others wait.
        if not _is_current(folder, source):
            for name in ("index.json", "tokens", "ends"):
                (folder / name).unlink(missing_ok=True)
            index = _write(corpus, tokenizer, folder, on_progress)
            index |= {"version": FORMAT_VERSION, "source": source}
            (folder / "index.json").write_text(json.dumps(index, indent=2))
        return TokenStore(folder)


def _describe(corpus: Corpus, tokenizer: Tokenizer) -> str:
    """A hash that changes when a file, or the way to read it, does."""
    how = (corpus.format, corpus.text_field, corpus.encoding, tokenizer.identity)
    digest = hashlib.sha256(repr(how).encode())
    for path in corpus.files:
        stat = path.stat()
        state = (str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(repr(state).encode())
    return digest.hexdigest()


def _is_current(folder: Path, source: str) -> bool:
    try:
        index = json.loads((folder / "index.json").read_bytes())
        return (
            (index["version"], index["source"]) == (FORMAT_VERSION, source)
            and (folder / "tokens").stat().st_size
            == index["tokens"] * np.dtype(index["dtype"]).itemsize
            and (folder / "ends").stat().st_size == index["documents"] * 8
        )
    except (FileNotFoundError, ValueError, KeyError):
        return False


def _write(
    corpus: Corpus, tokenizer: Tokenizer, folder: Path, on_progress: Callable[[int], object]
) -> dict[str, Any]:
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    start, end = np.array(tokenizer.start, dtype), np.array([tokenizer.end], dtype)
    token_hash, end_hash = hashlib.sha256(), hashlib.sha256()
    tally: Counter[str] = Counter()
    size = documents = 0
    at_start = True
    with (folder / "tokens").open("wb") as token_file, (folder / "ends").open("wb") as end_file:
        for group in _groups(corpus.read(tally)):
            parts, ends = [], []
            encoded = tokenizer.encode([piece.text for piece in group])
            for piece, tokens in zip(group, encoded, strict=True):
                framed = [start] * at_start + [tokens] + [end] * piece.ends_document
                parts += framed
                size += sum(map(len, framed))
                if at_start := piece.ends_document:
                    ends.append(size)
            documents += len(ends)
            for array, file, digest in (
                (np.concatenate(parts).astype(dtype), token_file, token_hash),
                (np.array(ends, "<i8"), end_file, end_hash),
            ):
                file.write(array.data)
                digest.update(array.data)
            on_progress(size)
    if size == documents:
        others = f" and {len(corpus.files) - 1} more files" if len(corpus.files) > 1 else ""
        raise InputError(f"There is no text in {corpus.files[0]}{others}.")
    return {
        "dtype": dtype,
        "tokens": size,
        "documents": documents,
        "digest": hashlib.sha256(token_hash.digest() + end_hash.digest()).hexdigest(),
        "tally": dict(tally),
    }


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Enough text at a time to keep a tokenizer's threads busy, in bounded memory."""
    group: list[Piece] = []
    length = 0
    for piece in pieces:
        group.append(piece)
        length += len(piece.text)
        if length >= _GROUP_LENGTH or len(group) >= _GROUP_PIECES:
            yield group
            group, length = [], 0
    if group:
        yield group

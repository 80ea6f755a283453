"""A tokenized corpus on disk, written once and then read at random.

A store is a folder of four files:

- `tokens`: little-endian integers;
- `marks`: a byte for each token, up to the last one that is not plain text;
- `ends`: the offset after each document, as 64-bit integers;
- `index.json`, which is written last.

It is a cache. One that is damaged, or of another version, is written again.
"""

import dataclasses
import fcntl
import hashlib
import json
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from coda_jax.models.data.corpus import Corpus
from coda_jax.models.data.documents import Conversation, Text
from coda_jax.models.data.encoder import ANSWER, TEXT, Encoder, Rules
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.tally import Tally

FORMAT_VERSION = 2

_PARTS = ("tokens", "ends", "marks")


@dataclasses.dataclass
class Summary:
    """What is known of a store without reading it."""

    dtype: str
    digest: str = ""
    """A hash of the tokens, their marks and the document boundaries, and of nothing else."""
    tokens: int = 0
    prompt_tokens: int = 0
    """How many are not targets."""
    largest_token: int = 0
    longest_example: int = 0
    """The length of a row that holds any one conversation up to its last target."""
    only_text: bool = True
    has_conversations: bool = False
    stops: list[int] = dataclasses.field(default_factory=list)
    """The tokens that end answers."""
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)


class TokenStore:
    """Reads a store. It stays readable after its folder is removed."""

    def __init__(self, folder: Path) -> None:
        self.summary = Summary(**json.loads((folder / "index.json").read_bytes())["summary"])
        self.size = self.summary.tokens
        self.ends = np.memmap(folder / "ends", "<i8", mode="r")
        self._dtype = np.dtype(self.summary.dtype)
        # Plain reads, since the pages of a memory map would count towards the process's memory.
        self._tokens = os.open(folder / "tokens", os.O_RDONLY)
        self._marks = os.open(folder / "marks", os.O_RDONLY)
        for file in (self._tokens, self._marks):
            weakref.finalize(self, os.close, file)
        self.has_marks = os.fstat(self._marks).st_size > 0

    def read(self, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        data = os.pread(self._tokens, (stop - start) * width, start * width)
        return np.frombuffer(data, self._dtype)

    def marks(self, start: int, stop: int) -> np.ndarray:
        data = os.pread(self._marks, stop - start, start)
        return np.frombuffer(data.ljust(stop - start, bytes([TEXT])), np.uint8)


def tokenize(
    corpus: Corpus,
    rules: Rules,
    folder: Path | None = None,
    on_progress: Callable[[int], object] = lambda tokens: None,
) -> TokenStore:
    """Tokenizes into `folder`, unless it already holds these files' tokens.

    Without a folder, the disk space is temporary and is freed when the store is.
    """
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="coda-jax-") as temporary:
            return tokenize(corpus, rules, Path(temporary), on_progress)
    folder.mkdir(parents=True, exist_ok=True)
    source = hashlib.sha256(rules.fingerprint().encode())
    for part in corpus.fingerprint():
        source.update(part.encode())
    with (folder / "lock").open("w+") as lock:
        # Of several processes, all check at the same time. Then one writes and the others wait.
        for access in (fcntl.LOCK_SH, fcntl.LOCK_EX):
            fcntl.flock(lock, access)
            if _is_current(folder, source.hexdigest()):
                return TokenStore(folder)
        for name in ("index.json", *_PARTS):
            (folder / name).unlink(missing_ok=True)
        summary = dataclasses.asdict(_write(corpus, rules, folder, on_progress))
        seal = _seal(source.hexdigest(), summary)
        index = {"version": FORMAT_VERSION, "seal": seal, "summary": summary}
        (folder / "index.json").write_text(json.dumps(index, indent=2))
        return TokenStore(folder)


def _seal(source: str, summary: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, source, summary]).encode()).hexdigest()


def _is_current(folder: Path, source: str) -> bool:
    try:
        index = json.loads((folder / "index.json").read_bytes())
        summary = index["summary"]
        return index["seal"] == _seal(source, summary) and summary["digest"] == _digest(folder)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _digest(folder: Path) -> str:
    """Checkpoints hold this. An empty `marks` has no part in it, as the first release had none."""
    digest = hashlib.sha256()
    for name in _PARTS:
        with (folder / name).open("rb") as file:
            if file.peek(1):
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _write(
    corpus: Corpus, rules: Rules, folder: Path, on_progress: Callable[[int], object]
) -> Summary:
    summary = Summary("<u2" if rules.tokenizer.vocab_size <= 1 << 16 else "<u4")
    tally = Tally()
    encoder = Encoder(rules, tally)
    documents = 0
    with (
        (folder / "tokens").open("wb") as token_file,
        (folder / "ends").open("wb") as end_file,
        (folder / "marks").open("wb") as mark_file,
    ):
        for group in filter(None, encoder.encode(corpus.read(tally))):
            ends = []
            for ids, marks, ends_document in group:
                if marks is not None:
                    if mark_file.tell() != summary.tokens:
                        mark_file.seek(summary.tokens)  # The gap reads as zeros, which is `TEXT`.
                    mark_file.write(marks.data)
                    answers = np.flatnonzero(marks == ANSWER)
                    summary.prompt_tokens += len(marks) - len(answers)
                    summary.longest_example = max(summary.longest_example, int(answers[-1]))
                summary.tokens += len(ids)
                if ends_document:
                    ends.append(summary.tokens)
            tokens = np.concatenate([each.ids for each in group]).astype(summary.dtype)
            summary.largest_token = max(summary.largest_token, int(tokens.max(initial=0)))
            token_file.write(tokens.data)
            end_file.write(np.array(ends, "<i8").data)
            documents += len(ends)
            on_progress(summary.tokens)
    summary.counts, summary.warnings = tally.counts, tally.warning_lines()
    if summary.tokens == documents:
        raise InputError(
            "\n  ".join([f"There is no text to train on in {corpus}.", *summary.warnings])
        )
    summary.only_text = encoder.kinds == {Text}
    summary.has_conversations = Conversation in encoder.kinds
    summary.stops, summary.digest = encoder.stops(), _digest(folder)
    return summary

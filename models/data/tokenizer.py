"""Tokenizers: plain bytes, or the `tokenizer.json` of a Hugging Face checkpoint."""

import hashlib
import importlib
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, Self

import numpy as np

from coda_jax.models.data.errors import InputError

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)


class Tokenizer(Protocol):
    vocab_size: int
    start: Sequence[int]
    """The tokens before each document."""
    end: int
    """The token after each document."""
    identity: str
    """Differs between tokenizers that may give different tokens."""

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The tokens of each text, without `start` and `end`."""

    def save(self, folder: Path) -> None:
        """Writes the files that `transformers.AutoTokenizer` loads."""


class ByteTokenizer:
    """A token for each byte of UTF-8, and one more that ends a document."""

    vocab_size = 257
    start: Sequence[int] = ()
    end = 256
    identity = "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def save(self, folder: Path) -> None:
        name = "<|endoftext|>"
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        # With no merges and no characters in the vocabulary, all text takes the byte fallback.
        vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {name: self.end}
        tokenizer = {
            "version": "1.0",
            "added_tokens": [{"id": self.end, "content": name, "special": True, **flags}],
            "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
            "decoder": {
                "type": "Sequence",
                "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}],
            },
        }
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": name}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


class PretrainedTokenizer:
    """The tokenizer in a checkpoint's folder."""

    vocab_size: int
    start: Sequence[int]
    end: int
    identity: str

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise InputError(
                f"{folder} has no tokenizer.json. Name a folder or a hub id that has one "
                "with --tokenizer, or pass --tokenizer bytes."
            )
        self._folder = folder
        self._tokenizer = _load(path)
        vocab = self._tokenizer.get_vocab()
        self.vocab_size = max(vocab.values()) + 1
        self.end = _end_token(folder, vocab)
        bare = self._tokenizer.encode("a", add_special_tokens=False).ids
        framed = self._tokenizer.encode("a").ids
        self.start = framed[: framed.index(bare[0])] if bare else ()
        self.identity = f"{hashlib.sha256(path.read_bytes()).hexdigest()} {self.end}"

    @classmethod
    def find(cls, folder_or_hub_id: str) -> Self:
        """From the hub, this downloads the tokenizer's files and no weights."""
        folder = Path(folder_or_hub_id).expanduser()
        if folder.is_dir():
            return cls(folder)
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", folder_or_hub_id):
            raise InputError(
                f"--tokenizer {folder_or_hub_id} is not a folder, a hub id or the word 'bytes'."
            )
        download = _optional("huggingface_hub").snapshot_download
        try:
            folder = Path(download(folder_or_hub_id, allow_patterns=[*_FILES, "config.json"]))
        except Exception as error:  # Each release of the client has its own network errors.
            raise InputError(
                f"--tokenizer {folder_or_hub_id} is not a folder, and its download failed: {error}"
            ) from error
        return cls(folder)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def save(self, folder: Path) -> None:
        for name in _FILES:
            if (self._folder / name).is_file():
                shutil.copyfile(self._folder / name, folder / name)


def _optional(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            "A checkpoint's tokenizer needs the extra `hf`: pip install 'coda-jax[hf]'."
        ) from error


def _load(path: Path) -> Any:
    tokenizers = _optional("tokenizers")
    # Some published tokenizers are saved with these on, and would cut or pad every document.
    spec = _read_json(path) | {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # From version 1.0 of the library, only a compiled tokenizer encodes.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Before 1.0, the library raises plain `Exception`.
        raise InputError(f"{path} is not a valid tokenizer: {error}") from error


def _end_token(folder: Path, vocab: dict[str, int]) -> int:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _read_json(folder / name).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if token in vocab:
            return vocab[token]
    ids = _read_json(folder / "config.json").get("eos_token_id")
    first = ids[0] if isinstance(ids, list) and ids else ids
    if isinstance(first, int) and first in vocab.values():
        return first
    raise InputError(
        f"{folder} names no token to end a document with. Set `eos_token` in tokenizer_config.json."
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content

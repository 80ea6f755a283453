"""Tokenizes as the first release did, so that its runs resume with the tokens they began with.

That release read `tokenizer.json` alone, and not what `transformers` adds from the other files.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coda_jax.models.data.errors import InputError, require
from coda_jax.models.data.tokenizer import PretrainedTokenizer, configured_end, read_settings


class FirstReleaseTokenizer(PretrainedTokenizer):
    """Encodes with the bare `tokenizer.json`. Its export is the same as any tokenizer's."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        # Some published tokenizers are saved with these on, and would cut or pad every document.
        spec = read_settings(folder / "tokenizer.json") | {"truncation": None, "padding": None}
        text = json.dumps(spec)
        try:
            loaded = require("tokenizers", "A checkpoint's tokenizer").Tokenizer.from_str(text)
        except Exception as error:  # The library raises plain `Exception`.
            raise InputError(f"{folder} holds no valid tokenizer.json: {error}") from error
        # From version 1.0 of the library, only a compiled tokenizer encodes.
        self._bare = loaded.compile() if hasattr(loaded, "compile") else loaded
        vocab = self._bare.get_vocab()
        self.vocab_size = self.core_size = max(vocab.values()) + 1
        self.end = _end_token(folder, vocab)
        bare = self._bare.encode("a", add_special_tokens=False).ids
        framed = self._bare.encode("a").ids
        self.start: Sequence[int] = framed[: framed.index(bare[0])] if bare else ()
        self.identity = f"{hashlib.sha256(text.encode()).hexdigest()} {self.end}"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._bare.encode_batch(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


def _end_token(folder: Path, vocab: dict[str, int]) -> int:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        token = read_settings(folder / name).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if token in vocab:
            return vocab[token]
    return configured_end(folder, max(vocab.values()) + 1)

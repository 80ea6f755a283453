"""What `--model` and `--tokenizer` name: an architecture, perhaps weights, and a tokenizer."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

from coda_jax.models import pretrained
from coda_jax.models.config import LlamaConfig
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.tokenizer import Tokenizer
from coda_jax.models.presets import PRESETS

_SAMPLE_BYTES = 1 << 20


def _byte_model(width: int, mlp_width: int, layers: int, key_value_heads: int) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=320,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=key_value_heads,
        rms_norm_eps=1e-5,
        max_position_embeddings=8192,
    )


# Their vocabulary grows to fit the tokenizer.
SMALL_PRESETS = {"tiny": _byte_model(128, 384, 2, 1), "small": _byte_model(512, 1536, 6, 4)}
_LEARNING_RATES = {"tiny": 3e-3, "small": 1e-3}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a run starts. `folder` holds its weights, unless they are random."""

    name: str
    config: LlamaConfig
    folder: Path | None = None

    @property
    def learning_rate(self) -> float:
        return 5e-5 if self.folder else _LEARNING_RATES.get(self.name, 3e-4)

    def weights_digest(self) -> str | None:
        """Tells checkpoints of one architecture apart, by the end of each file of weights."""
        if self.folder is None:
            return None
        digest = hashlib.sha256()
        for path in sorted(self.folder.glob("model*.safetensors")):
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - _SAMPLE_BYTES, 0))
                digest.update(file.read())
        return digest.hexdigest()


@contextlib.contextmanager
def reading_checkpoint() -> Iterator[None]:
    """The loader's errors already name their cause."""
    try:
        yield
    except (ValueError, ImportError, OSError) as error:
        raise InputError(str(error)) from error


def find_origin(name: str) -> Origin:
    presets = SMALL_PRESETS | PRESETS
    if name in presets:
        return Origin(name, presets[name])
    path = Path(name).expanduser()
    if not path.exists() and "/" not in name:
        raise InputError(
            f"--model {name} is not a folder, a hub id such as owner/name, or one of the presets "
            f"{', '.join(presets)}."
        )
    with reading_checkpoint():
        if path.name == "config.json":
            return Origin(name, pretrained.read_config(path.parent))
        folder = pretrained.resolve(name)
        return Origin(name, pretrained.read_config(folder), folder)


def fit(origin: Origin, tokenizer: Tokenizer) -> Origin:
    """Checks that the model has the tokenizer's tokens, and gives a new model their ids."""
    config = origin.config
    if origin.name in SMALL_PRESETS:
        config = dataclasses.replace(config, vocab_size=-(-tokenizer.vocab_size // 64) * 64)
    if tokenizer.vocab_size > config.vocab_size:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, "
            f"and the vocabulary of {origin.name} only {config.vocab_size:,}."
        )
    if origin.folder is None:
        start = tokenizer.start[0] if tokenizer.start else None
        config = dataclasses.replace(config, bos_token_id=start, eos_token_id=tokenizer.end)
    return dataclasses.replace(origin, config=config)

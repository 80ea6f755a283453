"""A Hugging Face checkpoint: a folder with `config.json` and safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from coda_jax.models import naming
from coda_jax.models.architecture import family_of
from coda_jax.models.config import LlamaConfig
from coda_jax.models.hf import config as hf_config
from coda_jax.models.hf import hub, tensors
from coda_jax.models.hf.tensors import Pending, Stored
from coda_jax.models.naming import EMBEDDING, HEAD

CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARDS = "model-*-of-*.safetensors"

# Writing holds one file's tensors in host memory.
_SHARD_BYTES = 2 * 2**30


def read_config(folder: Path) -> LlamaConfig:
    """The architecture of the checkpoint in `folder`."""
    settings = hub.read_json(folder / CONFIG)
    try:
        return hf_config.from_json(settings)
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from None


def has_weights(folder: Path) -> bool:
    return (folder / _WEIGHTS).exists() or (folder / _INDEX).exists()


def find_parameters(
    folder: Path, config: LlamaConfig, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Stored]:
    """Where each parameter of `shapes` lies. Refuses a checkpoint that does not fit them."""
    family = family_of(config)
    found = tensors.index(_weight_files(folder), family)
    # A tied table may be stored as the embedding, as the head, or as both.
    head = None if HEAD in shapes else found.pop(HEAD, None)
    if head is not None:
        found.setdefault(EMBEDDING, head)
    located = tensors.match(folder, found, shapes, family)
    is_copy = head is not None and head is not found[EMBEDDING]
    if head and is_copy and not np.array_equal(head.read(), found[EMBEDDING].read()):
        raise ValueError(
            f"{head.path}: {head.key} differs from {found[EMBEDDING].key}, though the config sets "
            "tie_word_embeddings"
        )
    return located


def write(folder: Path, config: LlamaConfig, parameters: Mapping[str, Pending]) -> None:
    """Writes a checkpoint, in place of any that `folder` holds. Other files stay."""
    documents = {CONFIG: hf_config.to_json(config, str(parameters[EMBEDDING].dtype))}
    stored = tensors.join(parameters, family_of(config))
    files = _shards({naming.qualified(name): tensor for name, tensor in stored.items()})
    if len(files) > 1:
        documents[_INDEX] = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in stored.values())},
            "weight_map": {key: file for file, keys in files.items() for key in keys},
        }
    tensors.write(folder, files, documents, replaces=(_INDEX, _WEIGHTS, _SHARDS))


def _weight_files(folder: Path) -> list[Path]:
    if not has_weights(folder):
        raise FileNotFoundError(
            f"{folder} has neither {_WEIGHTS} nor {_INDEX}. Only safetensors weights are read"
        )
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    weight_map = hub.read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{folder / _INDEX} has no weight_map")
    return [folder / name for name in sorted(set(weight_map.values()))]


def _shards(stored: Mapping[str, Pending]) -> dict[str, dict[str, Pending]]:
    """The tensors of each file."""
    groups: list[dict[str, Pending]] = []
    room = 0
    for key, tensor in stored.items():
        if tensor.nbytes > room:
            groups.append({})
            room = _SHARD_BYTES
        groups[-1][key] = tensor
        room -= tensor.nbytes
    if len(groups) == 1:
        return {_WEIGHTS: groups[0]}
    total = len(groups)
    return {f"model-{i:05}-of-{total:05}.safetensors": group for i, group in enumerate(groups, 1)}

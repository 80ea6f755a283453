"""Reads and writes Hugging Face checkpoints: a folder with `config.json` and safetensors files."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from coda_jax.models import layers
from coda_jax.models.config import LlamaConfig
from coda_jax.models.hf import config as hf_config
from coda_jax.models.hf import hub
from coda_jax.models.layers import Params

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARDS = "model-*-of-*.safetensors"
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"

# Writing holds one file's tensors in host memory.
_SHARD_BYTES = 2 * 2**30


def read_config(folder: Path) -> LlamaConfig:
    """The architecture of the checkpoint in `folder`."""
    settings = hub.read_json(folder / _CONFIG)
    try:
        return hf_config.from_json(settings)
    except ValueError as error:
        raise ValueError(f"{folder / _CONFIG}: {error}") from None


def read_parameters(
    folder: Path,
    expected: Params,
    sharding: Callable[[jax.ShapeDtypeStruct], jax.sharding.Sharding] | None = None,
) -> Params:
    """Reads arrays with the names, shapes and dtypes of `expected`, one at a time."""
    leaves, structure = jax.tree.flatten(expected)
    wanted = dict(zip(_tensor_names(expected), leaves, strict=True))
    files = _locate_tensors(folder)
    tied = _HEAD not in wanted
    spare_head = files.pop(_HEAD, None) if tied else None
    if spare_head is not None and _EMBEDDING not in files:
        files[_HEAD], spare_head = spare_head, None
        wanted = {_HEAD if name == _EMBEDDING else name: leaf for name, leaf in wanted.items()}
    _check_tensors(folder, files, wanted)
    if spare_head is not None:
        _check_tie(spare_head, files[_EMBEDDING])

    def read(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        # Opened for each tensor, since an open file keeps the pages that were read mapped.
        with _open(files[name]) as file:
            tensor = file.get_tensor(name)
        if sharding is None:
            array = jax.device_put(tensor)
        else:
            placement = sharding(jax.ShapeDtypeStruct(like.shape, like.dtype))
            array = jax.make_array_from_callback(like.shape, placement, lambda index: tensor[index])
        return array.astype(like.dtype).block_until_ready()

    return jax.tree.unflatten(structure, [read(name, like) for name, like in wanted.items()])


def write(
    folder: str | os.PathLike[str], config: LlamaConfig, params: Params, dtype: np.dtype | None
) -> None:
    """Writes a checkpoint, in place of any that `folder` holds. Other files stay."""
    save_file = hub.optional("safetensors.numpy").save_file
    tensors = dict(zip(_tensor_names(params), jax.tree.leaves(params), strict=True))
    settings = hf_config.to_json(config, str(dtype or tensors[_EMBEDDING].dtype))
    shards = _plan_shards(tensors)
    if jax.process_index() != 0:
        for tensor in tensors.values():
            _to_host(tensor)  # Takes part in gathering it.
        multihost_utils.sync_global_devices("save_pretrained")
        return

    folder = Path(folder).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    # Nothing in the folder changes until every new file is complete.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as temporary:
        staging = Path(temporary)
        hub.write_json(staging / _CONFIG, settings)
        for file, names in shards.items():
            arrays = {name: np.asarray(_to_host(tensors[name]), dtype) for name in names}
            save_file(arrays, staging / file, metadata={"format": "pt"})
            del arrays
            # safetensors may create its file for the owner alone, whatever the umask.
            (staging / file).chmod((staging / _CONFIG).stat().st_mode)
        if len(shards) > 1:
            weight_map = {name: file for file, names in shards.items() for name in names}
            metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
            hub.write_json(staging / _INDEX, {"metadata": metadata, "weight_map": weight_map})
        # The config goes first and returns last, so a mix of old and new files never loads.
        for old in (folder / _CONFIG, folder / _INDEX, folder / _WEIGHTS, *folder.glob(_SHARDS)):
            old.unlink(missing_ok=True)
        for new in sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG):
            new.replace(folder / new.name)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("save_pretrained")


def _tensor_names(params: Params) -> list[str]:
    return [name if name == _HEAD else f"model.{name}" for name in layers.names(params)]


def _locate_tensors(folder: Path) -> dict[str, Path]:
    """The file of each tensor."""
    if (folder / _WEIGHTS).exists():
        paths = [folder / _WEIGHTS]
    elif (folder / _INDEX).exists():
        weight_map = hub.read_json(folder / _INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{folder / _INDEX} has no weight_map")
        paths = [folder / name for name in sorted(set(weight_map.values()))]
    else:
        raise FileNotFoundError(
            f"{folder} has neither {_WEIGHTS} nor {_INDEX}. Only safetensors weights are read"
        )
    files: dict[str, Path] = {}
    for path in paths:
        with _open(path) as file:
            names = file.keys()
        for name in names:
            if files.setdefault(name, path) != path:
                raise ValueError(f"the tensor {name} is in both {files[name]} and {path}")
    # Old checkpoints hold RoPE's frequencies. Like transformers, we take them from the config.
    return {name: path for name, path in files.items() if not name.endswith("rotary_emb.inv_freq")}


def _check_tensors(folder: Path, files: dict[str, Path], wanted: dict[str, Any]) -> None:
    """Refuses a checkpoint that does not fit its config, from the files' headers alone."""
    for problem, names in (
        ("holds tensors that are not implemented for its config", files.keys() - wanted.keys()),
        ("lacks tensors that its config needs", wanted.keys() - files.keys()),
    ):
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise ValueError(f"{folder} {problem}: {', '.join(sorted(names)[:5])}{more}")
    for name, path in files.items():
        with _open(path) as file:
            header = file.get_slice(name)
            shape, dtype = tuple(header.get_shape()), header.get_dtype()
        if shape != wanted[name].shape:
            raise ValueError(f"{path}: {name} has shape {shape}, expected {wanted[name].shape}")
        if dtype not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{path}: {name} has dtype {dtype}; quantised weights are not read")


def _check_tie(head_path: Path, embedding_path: Path) -> None:
    """Some tied checkpoints store the table twice. Dropping a head that differs would be wrong."""
    with _open(head_path) as head_file, _open(embedding_path) as embedding_file:
        if not np.array_equal(head_file.get_tensor(_HEAD), embedding_file.get_tensor(_EMBEDDING)):
            raise ValueError(
                f"{head_path}: {_HEAD} differs from {_EMBEDDING}, though the config sets "
                "tie_word_embeddings"
            )


def _plan_shards(tensors: dict[str, jax.Array]) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    groups: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            groups.append([])
            room = _SHARD_BYTES
        groups[-1].append(name)
        room -= tensor.nbytes
    if len(groups) == 1:
        return {_WEIGHTS: groups[0]}
    total = len(groups)
    return {f"model-{i:05}-of-{total:05}.safetensors": names for i, names in enumerate(groups, 1)}


def _to_host(tensor: jax.Array) -> np.ndarray:
    if isinstance(tensor, jax.Array):
        if not tensor.is_fully_addressable:
            return np.ascontiguousarray(multihost_utils.process_allgather(tensor, tiled=True))
        # An array keeps the host copy made of it while it lives, so use a short-lived one.
        tensor = jax.device_put(tensor, may_alias=False)
    return np.ascontiguousarray(tensor)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    safetensors = hub.optional("safetensors")
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing from the checkpoint")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a complete safetensors file: {error}") from None

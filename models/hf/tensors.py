"""Reads and writes safetensors files, with one tensor, or one file, in host memory at a time."""

import collections
import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from coda_jax.models import naming
from coda_jax.models.families import Family
from coda_jax.models.hf import hub

type Placer = Callable[[jax.ShapeDtypeStruct], jax.sharding.Sharding]
"""Says where an array goes, given its shape and dtype."""


class Stored(NamedTuple):
    """A tensor in a file, or some of its rows."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    rows: slice = slice(None)

    def read(self) -> np.ndarray:
        # Opened for each tensor, since an open file keeps the pages that were read mapped.
        with _open(self.path) as file:
            return file.get_tensor(self.key)[self.rows]

    def load(self, dtype: np.dtype, sharding: Placer | None) -> jax.Array:
        tensor = self.read()
        if sharding is None:
            array = jax.device_put(tensor)
        else:
            placement = sharding(jax.ShapeDtypeStruct(tensor.shape, dtype))
            array = jax.make_array_from_callback(tensor.shape, placement, lambda part: tensor[part])
        return array.astype(dtype).block_until_ready()


class Pending(NamedTuple):
    """A tensor to write, which is computed only when its turn comes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    compute: Callable[[], jax.Array | np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_host(self) -> np.ndarray:
        tensor = self.compute()
        if isinstance(tensor, jax.Array) and not tensor.is_fully_addressable:
            tensor = multihost_utils.process_allgather(tensor, tiled=True)
        elif isinstance(tensor, jax.Array):
            # An array keeps the host copy made of it while it lives, so use a short-lived one.
            tensor = jax.device_put(tensor, may_alias=False)
        with np.errstate(over="raise"):
            try:
                return np.ascontiguousarray(np.asarray(tensor), self.dtype)
            except FloatingPointError:
                raise ValueError(f"a weight is too large for {self.dtype}") from None


def index(paths: Iterable[Path], family: Family) -> dict[str, Stored]:
    """The language model's tensors in the files, by `naming.unqualified`, from the headers."""
    left_out = family.multimodal.left_out if family.multimodal else ()
    found: dict[str, Stored] = {}
    for path in paths:
        with _open(path) as file:
            for key in file.keys():  # noqa: SIM118
                name, header = naming.unqualified(key), file.get_slice(key)
                # Old checkpoints hold RoPE's frequencies, which the config gives too.
                if name.startswith(left_out) or name.endswith("rotary_emb.inv_freq"):
                    continue
                if name in found:
                    raise ValueError(f"the tensor {key} is in both {found[name].path} and {path}")
                found[name] = Stored(path, key, tuple(header.get_shape()), header.get_dtype())
    return found


def match(
    folder: Path, found: Mapping[str, Stored], shapes: Mapping[str, tuple[int, ...]], family: Family
) -> dict[str, Stored]:
    """Where each parameter of `shapes` lies. Refuses tensors that are missing, spare or unfit."""
    wanted = naming.stored_together(shapes, family)
    spare = [tensor.key for name, tensor in found.items() if name not in wanted]
    missing = [naming.qualified(name) for name in wanted if name not in found]
    for problem, keys in (
        ("holds tensors that are not implemented for its config", spare),
        ("lacks tensors that its config needs", missing),
    ):
        if keys:
            more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
            raise ValueError(f"{folder} {problem}: {', '.join(sorted(keys)[:5])}{more}")
    located = {}
    for name, parts in wanted.items():
        tensor, expected = found[name], _stacked([shapes[part] for part in parts])
        label, start = f"{tensor.path}: {tensor.key}", 0
        if tensor.shape != expected:
            raise ValueError(f"{label} has shape {tensor.shape}, expected {expected}")
        if tensor.dtype not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{label} has dtype {tensor.dtype}; quantised weights are not read")
        for part in parts:
            end = start + shapes[part][0]
            located[part], start = tensor._replace(shape=shapes[part], rows=slice(start, end)), end
    return located


def join(parameters: Mapping[str, Pending], family: Family) -> dict[str, Pending]:
    """`parameters` as the tensors of the family's layout."""

    def stack(parts: Sequence[Pending]) -> Pending:
        if len(parts) == 1:
            return parts[0]
        shape = _stacked([part.shape for part in parts])
        return Pending(shape, parts[0].dtype, lambda: np.concatenate([p.to_host() for p in parts]))

    groups = naming.stored_together(parameters, family)
    return {name: stack([parameters[part] for part in parts]) for name, parts in groups.items()}


def write(
    folder: Path,
    files: Mapping[str, Mapping[str, Pending]],
    documents: Mapping[str, hub.Json],
    replaces: Sequence[str],
) -> None:
    """Writes safetensors `files` and JSON `documents`. Every process calls it; the first writes.

    Nothing in `folder` changes until every new file is complete. Then the files that the patterns
    `replaces` match are removed. The first document, without which the folder does not load, goes
    first and returns last, so that a mix of old and new files never loads.
    """
    arrays = (tensor.to_host() for tensors in files.values() for tensor in tensors.values())
    try:
        if jax.process_index() == 0:
            _write_files(folder, files, arrays, documents, replaces)
    finally:
        # Each process takes part in gathering every tensor, even after a write has failed.
        if jax.process_count() > 1:
            collections.deque(arrays, maxlen=0)
            multihost_utils.sync_global_devices("save_pretrained")


def _write_files(
    folder: Path,
    keys: Mapping[str, Iterable[str]],
    arrays: Iterator[np.ndarray],
    documents: Mapping[str, hub.Json],
    replaces: Sequence[str],
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as temporary:
        staging, first = Path(temporary), next(iter(documents))
        for name, contents in documents.items():
            hub.write_json(staging / name, contents)
        for name in keys:
            _save(staging / name, {key: next(arrays) for key in keys[name]})
            # safetensors may create its file for the owner alone, whatever the umask.
            (staging / name).chmod((staging / first).stat().st_mode)
        for old in [path for pattern in (first, *replaces) for path in folder.glob(pattern)]:
            old.unlink()
        for new in sorted(staging.iterdir(), key=lambda path: path.name == first):
            new.replace(folder / new.name)


def _stacked(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return sum(shape[0] for shape in shapes), *shapes[0][1:]


def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    try:
        hub.optional("safetensors.numpy").save_file(arrays, path, metadata={"format": "pt"})
    except hub.optional("safetensors").SafetensorError as error:
        raise OSError(f"writing {path.name} failed: {error}") from None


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

"""Finds a checkpoint and its adapter, and fills a model's parameters from them."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax

import coda_jax as coda
from coda_jax.models import freezing, layers
from coda_jax.models.config import LlamaConfig
from coda_jax.models.hf import adapter_config, checkpoint, hub
from coda_jax.models.hf.adapter_config import AdapterConfig
from coda_jax.models.hf.tensors import Placer, Stored

if TYPE_CHECKING:
    from coda_jax.models.llama import Llama


class Location(NamedTuple):
    """The folders of a base and of its adapter, if any. `base_name` finds the base again."""

    base: Path
    adapter: Path | None
    base_name: str
    adapter_config: AdapterConfig | None = None


def locate(folder_or_hub_id: str | os.PathLike[str]) -> Location:
    """Follows a checkpoint, an adapter or a folder with both. What is on the hub is downloaded."""
    folder = _fetch(folder_or_hub_id)
    is_local = Path(folder_or_hub_id).expanduser().is_dir()
    name = str(folder.resolve() if is_local else folder_or_hub_id)
    if not (folder / adapter_config.FILE).exists():
        return Location(folder, None, name)
    config = adapter_config.read(folder)
    if checkpoint.has_weights(folder):
        return Location(folder, folder, name, config)
    try:
        if config.lora.base is None:
            raise FileNotFoundError("base_model_name_or_path is not set")
        base = _fetch(config.lora.base, config.revision)
    except OSError as error:
        raise type(error)(
            f"{folder} is an adapter whose base was not found: {error}. Name the base in "
            f"{adapter_config.FILE}, or read it yourself and call load_adapter"
        ) from error
    return Location(base, folder, config.lora.base, config)


def _fetch(folder_or_hub_id: str | os.PathLike[str], revision: str | None = None) -> Path:
    """`hub.resolve`, but a model that its config rules out is refused before its weights come."""
    if not Path(folder_or_hub_id).expanduser().is_dir():
        configs = checkpoint.CONFIG, adapter_config.FILE
        folder = hub.resolve(folder_or_hub_id, configs, revision=revision)
        if (folder / checkpoint.CONFIG).exists():
            with warnings.catch_warnings(action="ignore"):  # They come when it is read again.
                checkpoint.read_config(folder)
    return hub.resolve(folder_or_hub_id, revision=revision)


def read_config(folder: Path) -> LlamaConfig:
    """The architecture of the checkpoint in `folder`, or of the base of the adapter in it."""
    has_adapter = (folder / adapter_config.FILE).exists()
    return checkpoint.read_config(locate(folder).base if has_adapter else folder)


def find_base(model: Llama, folder: Path) -> dict[str, Stored]:
    """Where the checkpoint in `folder` has each parameter of `model`, adapters aside."""
    slots = {name: slot for name, slot in layers.slots(model).items() if not slot.is_adapter}
    shapes = {name: slot.variable.get_value().shape for name, slot in slots.items()}
    return checkpoint.find_parameters(folder, model.config, shapes)


def read_base(model: Llama, folder: Path, sharding: Placer | None = None) -> None:
    """Fills all but the adapters of `model`, which may be abstract, one tensor at a time.

    Each parameter takes the form that the model holds it in, so a frozen one is never wider.
    """
    slots = layers.slots(model)
    for name, tensor in find_base(model, folder).items():
        variable = slots[name].variable
        if not isinstance(variable.get_value(), coda.Frozen):
            variable.set_value(tensor.load(variable.get_value().dtype, sharding))
            continue
        quantised = freezing.held(model, name, tensor.load(model.dtype, sharding))
        if sharding is not None:
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), quantised)
            quantised = jax.device_put(quantised, jax.tree.map(sharding, shapes))
        variable.set_value(jax.block_until_ready(quantised))

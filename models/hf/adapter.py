"""A PEFT adapter: a folder with `adapter_config.json` and `adapter_model.safetensors`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from flax import nnx

from coda_jax.models import freezing, layers, lora, naming
from coda_jax.models.architecture import family_of
from coda_jax.models.hf import adapter_config, checkpoint, hub, tensors
from coda_jax.models.hf import config as hf_config
from coda_jax.models.hf.adapter_config import AdapterConfig
from coda_jax.models.hf.tensors import Pending, Placer, Stored
from coda_jax.models.layers.holders import FACTORS
from coda_jax.models.naming import EMBEDDING, HEAD

if TYPE_CHECKING:
    from coda_jax.models.llama import Llama

_WEIGHTS = "adapter_model.safetensors"


def load_adapter(
    model: Llama, folder_or_hub_id: str | os.PathLike[str], sharding: Placer | None = None
) -> Llama:
    """Applies a PEFT adapter to `model`, in place, and returns it as `add_lora` would leave it.

    Args:
        model: The base. The one that the adapter names is not read.
        folder_or_hub_id: The adapter. Modules that it holds whole replace the model's, and are
            trained.
        sharding: As for `Llama.from_pretrained`.
    """
    folder = hub.resolve(folder_or_hub_id, (adapter_config.FILE, _WEIGHTS))
    apply(model, folder, adapter_config.read(folder), sharding)
    return model


def apply(model: Llama, folder: Path, config: AdapterConfig, sharding: Placer | None) -> None:
    """`load_adapter`, given the folder's config. A refusal leaves `model` as it was."""
    settings = lora.new_settings(model, config.lora.rank, config.lora.alpha, config.lora.rslora)
    factors, others = _find(model, folder, settings.rank)
    arrays = {name: tensor.load(np.dtype(np.float32), sharding) for name, tensor in factors.items()}
    lora.install(
        model, dataclasses.replace(settings, base=settings.base or config.lora.base), arrays
    )
    freezing.freeze(model)

    def is_own(name: str) -> bool:
        """Whether PEFT loads the tensor into a trained copy of its module, not into the base."""
        return others[name].key.rpartition(".")[0].endswith(config.modules_to_save)

    def replace(name: str, tensor: Stored) -> None:
        layers.slots(model)[name].put(nnx.Param(tensor.load(model.param_dtype, sharding)))

    # PEFT also stores the base of an adapted embedding or head, which is most often unchanged.
    for name in sorted(others, key=is_own):
        target = EMBEDDING if name == HEAD and model.config.tie_word_embeddings else name
        if not is_own(name):
            if not _equal(others[name], layers.slots(model)[target].array()):
                replace(target, others[name])
            continue
        if target == EMBEDDING and model.config.tie_word_embeddings and not _stay_tied(others):
            lora.untie(model)
            target = name
        replace(target, others[name])


def write(model: Llama, folder: Path, base: str | None) -> None:
    """Writes the adapters of `model`, and whichever other parameters of it are trained."""
    if (settings := lora.settings_of(model)) is None:
        raise ValueError("the model has no adapters: add_lora adds them")
    settings = dataclasses.replace(settings, base=base or settings.base)
    family, slots = family_of(model.config), layers.slots(model)
    multimodal = family.multimodal is not None and _is_multimodal(settings.base)
    if model.config.tie_word_embeddings:
        slots[HEAD] = slots[EMBEDDING]
    stored = naming.stored_together(slots, family)

    def modules(*, of_adapters: bool) -> set[str]:
        return {
            name.rpartition(".")[0]
            for name, parts in stored.items()
            for slot in map(slots.__getitem__, parts)
            if slot.is_adapter == of_adapters and slot.is_trained
        }

    def key(name: str) -> str:
        module, _, attribute = name.rpartition(".")
        if attribute in FACTORS:
            attribute = f"{attribute}.weight"
        elif attribute in ("weight", "bias") and module in adapted:
            attribute = f"base_layer.{attribute}"
        return f"base_model.model.{naming.qualified(module, multimodal=multimodal)}.{attribute}"

    def in_full(names: set[str]) -> list[str]:
        return sorted(naming.qualified(name, multimodal=multimodal) for name in names)

    adapted, trained = modules(of_adapters=True), modules(of_adapters=False)
    copied = trained - adapted  # PEFT trains a copy of such a module, and wants all of it.
    wanted = {
        part: Pending(slots[part].variable.get_value().shape, np.dtype("f4"), slots[part].array)
        for name, parts in stored.items()
        if name.rpartition(".")[0] in copied or any(slots[part].is_trained for part in parts)
        for part in parts
    }
    # Short names would also match a vision tower's modules, and layers that have no adapter.
    short = sorted({name.rpartition(".")[2] for name in adapted})
    is_enough = not multimodal and adapted == {
        name for name in lora.adaptable(model) if name.rpartition(".")[2] in short
    }
    targets = short if is_enough else in_full(adapted)
    document = adapter_config.to_json(settings, targets, in_full(copied))
    contents = {key(name): tensor for name, tensor in tensors.join(wanted, family).items()}
    tensors.write(folder, {_WEIGHTS: contents}, {adapter_config.FILE: document}, (_WEIGHTS,))


def _find(model: Llama, folder: Path, rank: int) -> tuple[dict[str, Stored], dict[str, Stored]]:
    """Where the adapters' factors lie, and the other parameters that the file holds."""
    if not (folder / _WEIGHTS).exists():
        raise FileNotFoundError(f"{folder} has no {_WEIGHTS}. Only safetensors weights are read")
    family, found = family_of(model.config), {}
    for name, tensor in tensors.index([folder / _WEIGHTS], family).items():
        is_factor = ".lora_" in name
        found[name.removesuffix(".weight") if is_factor else name.replace(".base_layer", "")] = (
            tensor
        )
    modules = {name.rpartition(".")[0] for name in found if ".lora_" in name}
    if not modules:
        raise ValueError(f"{folder / _WEIGHTS} holds no adapter for the language model")
    factors = lora.factor_shapes(model, modules, rank)
    shapes = {name: slot.variable.get_value().shape for name, slot in layers.slots(model).items()}
    shapes.setdefault(HEAD, shapes[EMBEDDING])
    stored = naming.stored_together(shapes, family)
    others = {part: shapes[part] for name in stored if name in found for part in stored[name]}
    located = tensors.match(folder, found, factors | others, family)
    return {name: located[name] for name in factors}, {name: located[name] for name in others}


def _stay_tied(others: Mapping[str, Stored]) -> bool:
    """Whether the file holds the embedding and the head, and they are equal."""
    has_both = EMBEDDING in others and HEAD in others
    return has_both and np.array_equal(others[EMBEDDING].read(), others[HEAD].read())


def _equal(tensor: Stored, array: jax.Array) -> bool:
    held = Pending(array.shape, array.dtype, lambda: array).to_host()
    return np.array_equal(tensor.read().astype(array.dtype), held)


def _is_multimodal(base: str | None) -> bool:
    if base is None:
        return False
    folder = hub.resolve(base, (checkpoint.CONFIG,))
    return hf_config.is_multimodal(hub.read_json(folder / checkpoint.CONFIG))

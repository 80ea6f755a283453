"""Writes a model as a checkpoint, merging its adapters on the way."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import coda_jax as coda
from coda_jax.models import layers, lora
from coda_jax.models.hf import adapter_config, checkpoint, loading
from coda_jax.models.hf.tensors import Pending
from coda_jax.models.naming import EMBEDDING, HEAD

if TYPE_CHECKING:
    from coda_jax.models.llama import Llama


def write(model: Llama, folder: Path, dtype: np.dtype | None, base: Path | None) -> None:
    """Takes the arguments of `Llama.save_pretrained`. `model` does not change."""
    if (folder / adapter_config.FILE).exists():
        raise FileExistsError(
            f"{folder} holds an adapter, which would be applied to the new weights whenever they "
            "are loaded. Write them to another folder"
        )
    config, merge = model.config, lora.merger(model)
    slots = {name: slot for name, slot in layers.slots(model).items() if not slot.is_adapter}
    originals = {} if base is None else loading.find_base(model, base)
    if lora.needs_untying(model):
        config = dataclasses.replace(config, tie_word_embeddings=False)
        slots[HEAD] = slots[EMBEDDING]
    values = {name: slot.variable.get_value() for name, slot in slots.items()}
    if base is None and any(isinstance(value, coda.Frozen) for value in values.values()):
        warnings.warn(
            "the frozen weights are written as they were rounded to FP8. To write the originals, "
            "name their checkpoint with base=",
            stacklevel=3,
        )

    def compute(name: str) -> lora.Tensor:
        if originals and not slots[name].is_trained:
            return merge(name, originals.get(name, originals[EMBEDDING]).read())
        return merge(name, slots[name].array())

    def pending(name: str) -> Pending:
        own = values[name].dtype if slots[name].is_trained else model.param_dtype
        wanted = own if dtype is None else dtype
        return Pending(values[name].shape, wanted, functools.partial(compute, name))

    checkpoint.write(folder, config, {name: pending(name) for name in slots})

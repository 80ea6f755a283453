"""Translates PEFT's `adapter_config.json`, and back."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from coda_jax.models import checks
from coda_jax.models.hf import hub
from coda_jax.models.layers import LoRA

FILE = "adapter_config.json"

# Options that change the arithmetic. PEFT names each new method `use_...` or `..._config`.
_NOT_BUILT = re.compile(
    r"use_\w+|\w+_config|fan_in_fan_out|lora_bias|rank_pattern|alpha_pattern|layer_replication|"
    r"trainable_token_indices|alora_invocation_tokens|target_parameters|ensure_weight_tying"
)
# The tensors show which modules were chosen, and nothing else here bears on the logits.
_INERT = frozenset(
    """
    auto_mapping bias eva_config exclude_modules inference_mode layers_pattern layers_to_transform
    megatron_core peft_version qalora_group_size runtime_config target_modules
    """.split()  # noqa: SIM905
)
# Other ways to initialise an adapter change the base, which PEFT repeats on loading.
_PLAIN_INITIALISERS = (True, False, "gaussian", "orthogonal", "eva")


class AdapterConfig(NamedTuple):
    """An adapter's settings, the revision of its base, and the modules that it holds whole."""

    lora: LoRA
    revision: str | None
    modules_to_save: tuple[str, ...]


def read(folder: Path) -> AdapterConfig:
    """The settings of the adapter in `folder`. What is not implemented is refused by name."""
    given = {key: value for key, value in hub.read_json(folder / FILE).items() if key not in _INERT}
    try:
        return _parse(given)
    except ValueError as error:
        raise ValueError(f"{folder / FILE}: {error}") from None


def to_json(lora: LoRA, targets: Sequence[str], modules_to_save: Sequence[str]) -> hub.Json:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": lora.base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "use_rslora": lora.rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(targets),
        "modules_to_save": list(modules_to_save) or None,
        "inference_mode": True,
    }


def _parse(given: hub.Json) -> AdapterConfig:
    for key, default, implemented in (
        ("peft_type", None, ("LORA",)),
        ("task_type", None, ("CAUSAL_LM", None)),
        ("init_lora_weights", True, _PLAIN_INITIALISERS),
    ):
        if (value := given.pop(key, default)) not in implemented:
            raise ValueError(f"{key} = {value!r} is not implemented: expected one of {implemented}")
    lora = LoRA(
        checks.positive_integer("r", given.pop("r", 8)),
        checks.positive_number("lora_alpha", given.pop("lora_alpha", 8)),
        checks.boolean("use_rslora", given.pop("use_rslora", False)),
        given.pop("base_model_name_or_path", None) or None,
    )
    config = AdapterConfig(
        lora, given.pop("revision", None), tuple(given.pop("modules_to_save", None) or ())
    )
    dropout = given.pop("lora_dropout", None)
    turned_on = sorted(key for key, value in given.items() if value)
    if refused := [f"{key} = {given[key]!r}" for key in turned_on if _NOT_BUILT.fullmatch(key)]:
        raise ValueError(f"{', '.join(refused)} is not implemented")
    if dropout:
        warnings.warn(
            f"lora_dropout = {dropout} is not implemented. It has no effect on the adapter's "
            "logits, and further training runs without it",
            stacklevel=1,
        )
    if turned_on:
        warnings.warn(f"ignoring {', '.join(turned_on)} in {FILE}: not known", stacklevel=1)
    return config

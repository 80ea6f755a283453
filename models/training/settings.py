"""What a checkpoint says about its run, and what must be the same when the run resumes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from coda_jax.models.config import LlamaConfig
from coda_jax.models.data.errors import InputError
from coda_jax.models.training.batches import IDENTITY
from coda_jax.models.training.flags import flag

type Settings = dict[str, dict[str, Any]]

_INPUTS = IDENTITY | {
    "weights": "the starting weights of --model",
    "base": "the frozen weights of --model",
    "adapter": "the starting adapter of --model",
}
# The parts of a recipe that have no bearing on the order of the data or on the arrays saved.
_CHANGEABLE = (
    "steps",
    "learning_rate",
    "warmup_steps",
    "schedule",
    "weight_decay",
    "clip_norm",
    "dtype",
    "precision",
    "head_precision",
)
# What a run of format version 1 did, having no such options.
_VERSION_1_RECIPE = {
    "optimizer": "adamw",
    "precision": "none",
    "lora_rank": None,
    "lora_alpha": None,
    "lora_targets": None,
    "rslora": False,
    "freeze": None,
    "unfreeze": None,
}


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The JSON in each checkpoint.

    Attributes:
        name: A hash of the settings with which the run began. Its exports carry it.
        settings: The `recipe` by flag, the model's `config`, and hashes of the `inputs`.
        sources: Where `coda-jax eval` finds the `model`, the `tokenizer` and the `chat_template`.
            A resume does not compare them, so files may move.
    """

    name: str
    settings: Settings
    sources: dict[str, str | None]


def make_settings(
    recipe: Mapping[str, object], config: LlamaConfig, inputs: Mapping[str, object]
) -> Settings:
    return _as_json({"recipe": recipe, "config": dataclasses.asdict(config), "inputs": inputs})


def name_of(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def from_version_1(settings: Settings) -> RunRecord:
    """The record of a checkpoint of format version 1, which held only settings."""
    return RunRecord(
        name_of(settings), settings | {"recipe": _VERSION_1_RECIPE | settings["recipe"]}, {}
    )


def check_resume(saved: Settings, current: Settings, *, override: bool) -> list[str]:
    """Refuses other settings, and returns the changes that `override` lets through."""
    # Fields that were added since the run began have their defaults.
    config = _as_json(dataclasses.asdict(LlamaConfig(**saved["config"])))
    recipe = saved["recipe"] | {"head_precision": saved["recipe"].get("head_precision", "none")}
    allowed, refused = [], []
    for group, values in (saved | {"config": config, "recipe": recipe}).items():
        for name, old in values.items():
            new = current[group].get(name)
            if new == old:
                continue
            what = flag(name) if group == "recipe" else f"the model's {name}"
            change = f"{what} was {_show(old)} and is {_show(new)}"
            if group == "inputs":
                refused.append(f"{_INPUTS[name]} changed")
            elif group != "recipe" or name not in _CHANGEABLE:
                refused.append(change)
            elif override:
                allowed.append(change)
            else:
                refused.append(f"{change} (--override allows this)")
    if refused:
        raise InputError(
            "--output holds a run that differs from this one:\n"
            + "".join(f"  {change}\n" for change in refused)
            + "Repeat that run's settings to resume it, or choose another --output."
        )
    return allowed


def _show(value: object) -> str:
    return "not set" if value is None else str(value)


def _as_json(value: Mapping[str, object]) -> dict[str, Any]:
    return json.loads(json.dumps(value))

"""What must be the same when a run resumes, and in each of its processes."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from coda_jax.models.data.errors import InputError
from coda_jax.models.training.flags import flag
from coda_jax.models.training.recipe import Recipe

_DESCRIPTIONS = {
    "tokens": "the tokens of --data (the files, the way they are read, or the tokenizer)",
    "weights": "the starting weights of --model",
    "held_out": "the number of rows held out (--eval-rows, --eval-data)",
}
# The parts of a recipe that have no bearing on the order of the data.
_CHANGEABLE = (
    "steps",
    "learning_rate",
    "warmup_steps",
    "schedule",
    "weight_decay",
    "clip_norm",
    "dtype",
)
# Options whose values may differ from one process to the next.
_LOCAL = (
    "model",
    "tokenizer",
    "data",
    "eval_data",
    "output",
    "export",
    "coordinator",
    "process_id",
)


def make_settings(
    recipe: Recipe, config: Any, *, data: dict[str, str | int], weights: str | None
) -> dict[str, Any]:
    settings = {
        "recipe": recipe.by_flag(),
        "config": dataclasses.asdict(config),
        "inputs": {**data, "weights": weights},
    }
    return json.loads(json.dumps(settings))


def check_resume(saved: dict[str, Any], current: dict[str, Any], *, override: bool) -> list[str]:
    """Refuses other settings, and returns the changes that `override` lets through.

    Settings that an earlier release did not save are not compared.
    """
    allowed, refused = [], []
    for group, values in saved.items():
        for name, old in values.items():
            new = current[group].get(name)
            if new == old:
                continue
            what = flag(name) if group == "recipe" else f"the model's {name}"
            change = f"{what} was {old} and is {new}"
            if group == "inputs":
                refused.append(f"{_DESCRIPTIONS[name]} changed")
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


def check_processes_agree(settings: dict[str, Any], flags: dict[str, Any], done: int) -> None:
    """Processes that differ would train on a mixture, or wait for each other for ever."""
    if jax.process_count() == 1:
        return
    shared = {name: value is not None if name in _LOCAL else value for name, value in flags.items()}
    digest = hashlib.sha256(json.dumps([settings, shared, done], sort_keys=True).encode()).digest()
    digests = multihost_utils.process_allgather(np.frombuffer(digest, np.uint8))
    others = [str(i) for i, other in enumerate(digests) if (other != digests[0]).any()]
    if others:
        raise InputError(
            f"The options, data or checkpoints of process {', '.join(others)} differ from those of "
            "process 0. Every process needs the same command and files, and one shared --output."
        )

"""The options of a run, and the defaults that depend on the machine and the model."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from coda_jax.models.data.errors import InputError
from coda_jax.models.data.files import Format
from coda_jax.models.data.rows import Packing

Schedule = Literal["cosine", "linear", "constant"]
DType = Literal["bfloat16", "float32"]
Implementation = Literal["mosaic", "xla"]

_MINIMA = {
    "steps": 1,
    "batch_size": 1,
    "length": 1,
    "accumulate": 1,
    "learning_rate": 0,
    "warmup_steps": 0,
    "weight_decay": 0,
    "clip_norm": 0,
    "seed": 0,
    "loss_chunk": 1,
    "eval_rows": 0,
    "eval_every": 1,
    "log_every": 1,
    "save_every": 1,
    "keep": 1,
    "num_processes": 1,
    "process_id": 0,
}
_NEEDS = {
    "save_every": "output",
    "keep": "output",
    "override": "output",
    "coordinator": "num_processes",
    "num_processes": "process_id",
    "process_id": "coordinator",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked for. `cli.py` describes each field, and None stands for its default."""

    model: str | None = None
    tokenizer: str | None = None

    data: Sequence[Path] | None = None
    data_format: Format | None = None
    text_field: str | None = None
    encoding: str | None = None
    packing: Packing = "stream"
    eval_data: Sequence[Path] | None = None
    eval_rows: int | None = None

    steps: int | None = None
    batch_size: int | None = None
    length: int | None = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    schedule: Schedule = "cosine"
    weight_decay: float = 0.1
    clip_norm: float = 1.0
    seed: int = 0

    dtype: DType | None = None
    implementation: Implementation | None = None
    accumulate: int = 1
    remat: bool = False
    loss_chunk: int | None = None
    tuning: Path | None = None
    shard_parameters: bool = False
    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None

    output: Path | None = None
    save_every: int | None = None
    keep: int | None = None
    override: bool = False
    export: Path | None = None
    log_every: int | None = None
    eval_every: int | None = None

    def __post_init__(self) -> None:
        for name, minimum in _MINIMA.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value < math.inf:
                raise InputError(f"{flag(name)} must be at least {minimum} and finite: {value}.")
        if self.seed >= 1 << 32:
            raise InputError(f"--seed must be less than 2**32: {self.seed}.")
        for name, needed in _NEEDS.items():
            if self._has(name) and not self._has(needed):
                raise InputError(f"{flag(name)} needs {flag(needed)}.")
        for name in ("data_format", "text_field", "encoding"):
            if self._has(name) and not (self.data or self.eval_data):
                raise InputError(f"{flag(name)} needs --data.")
        if self.eval_rows == 0 and (self.eval_data or self.eval_every):
            raise InputError("--eval-rows 0 leaves --eval-data and --eval-every without effect.")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise InputError("--process-id counts from 0, and must be less than --num-processes.")
        if self.coordinator is not None and not self.coordinator.partition(":")[2][-1:].isdigit():
            raise InputError(f"--coordinator must be HOST:PORT, not {self.coordinator!r}.")

    def _has(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options that decide what a run computes, with the defaults filled in."""

    steps: int
    batch_size: int
    length: int
    learning_rate: float
    warmup_steps: int
    schedule: Schedule
    weight_decay: float
    clip_norm: float
    seed: int
    packing: Packing
    dtype: DType


def make_recipe(
    options: Options, *, on_cpu: bool, learning_rate: float, max_length: int, warmup: int | None
) -> Recipe:
    """Fills in what `options` leaves open. The arguments give the model's or the run's defaults."""
    defaults: dict[str, Any] = (
        {"steps": 600, "batch_size": 8, "length": 128, "dtype": "float32"}
        if on_cpu
        else {"steps": 1000, "batch_size": 16, "length": 512, "dtype": "bfloat16"}
    )
    defaults["length"] = min(defaults["length"], max_length)
    defaults["learning_rate"] = learning_rate
    steps = options.steps or defaults["steps"]
    defaults["warmup_steps"] = min(steps // 10, 2000) if warmup is None else min(warmup, steps)
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Recipe)}
    recipe = Recipe(**defaults | {name: v for name, v in given.items() if v is not None})

    if recipe.warmup_steps > recipe.steps:
        raise InputError(f"--warmup-steps {recipe.warmup_steps} exceeds --steps {recipe.steps}.")
    if options.accumulate > recipe.batch_size:
        raise InputError(
            f"--accumulate {options.accumulate} exceeds --batch-size {recipe.batch_size}, "
            "which counts the rows of a whole step."
        )
    return recipe
